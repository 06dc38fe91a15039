//! The server's answers without a server: no socket, no file and no cache.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Instant;

use portolan_common::cache::View;
use portolan_common::config::Config;
use tokio::sync::Semaphore;

use crate::access::Client;
use crate::answer::{Context, Need, NodeFacts, Settings, Step, Waited};
use crate::forward::Entry;
use crate::stats::Counters;
use crate::wire::message::Message;
use crate::wire::{Rcode, Shuffler};
use crate::{Audience, Error, Transport};

/// Runs the very function that the listeners run, for a client on the node.
pub struct Offline {
    settings: Settings,
    counters: Counters,
    held: Arc<Semaphore>,
    shuffler: Shuffler,
    out: Vec<u8>,
}

impl Offline {
    pub fn new(config: &Config) -> Result<Self, Error> {
        let settings = Settings::new(config, &NodeFacts::default(), None)?;
        Ok(Self {
            settings,
            counters: Counters::default(),
            held: Arc::new(Semaphore::new(1)),
            shuffler: Shuffler::default(),
            out: vec![0; u16::MAX.into()],
        })
    }

    /// The reply to `packet`, or `None` for silence. If it takes an upstream, `upstream` is that one's reply.
    pub fn answer(
        &mut self,
        view: &View,
        packet: &[u8],
        transport: Transport,
        upstream: Option<&[u8]>,
    ) -> Option<&[u8]> {
        let now = Instant::now();
        let context = Context { settings: &self.settings, view, counters: &self.counters, held: &self.held, now };
        let client = Client { address: (Ipv4Addr::LOCALHOST, 0).into(), transport, audience: Audience::Node };
        let mut waited = Waited::default();
        loop {
            match context.answer(packet, client, &waited, &mut self.shuffler, &mut self.out) {
                Step::Send { len, .. } => return Some(&self.out[..len]),
                Step::Silence => return None,
                Step::Wait(Need::Sync(_)) => {}
                Step::Wait(Need::Upstream(lookup)) => {
                    let reply = upstream.and_then(|reply| Message::read(reply.to_vec()));
                    let entry = reply.and_then(|reply| Entry::new(&reply, &self.settings.forwarder.plan, now));
                    let entry = entry.unwrap_or_else(|| Entry::failure(Rcode::SERVFAIL, now));
                    waited.fetched.push((lookup.key, Arc::new(entry)));
                }
            }
            waited.in_vain = true;
        }
    }
}
