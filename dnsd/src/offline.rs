//! The server's answers without a server: no socket, no file and no cache.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Instant;

use portolan_common::cache::View;
use portolan_common::config::Config;
use portolan_common::model::{NodePods, Watched};

use crate::access::Client;
use crate::answer::{Beside, Context, Need, NodeFacts, Settings, Step, Waited};
use crate::fairness::{Register, Shares};
use crate::forward::{Entry, Key};
use crate::stats::Counters;
use crate::wire::message::Message;
use crate::wire::{Rcode, Shuffler};
use crate::{Audience, Error, Transport};

/// Runs the very function that the listeners run.
pub struct Offline {
    settings: Settings,
    counters: Counters,
    beside: Beside,
    shuffler: Shuffler,
    out: Vec<u8>,
}

impl Offline {
    pub fn new(config: &Config) -> Result<Self, Error> {
        let settings = Settings::new(config, &NodeFacts::default(), None)?;
        Ok(Self {
            settings,
            counters: Counters::default(),
            beside: Beside::default(),
            shuffler: Shuffler::default(),
            out: vec![0; u16::MAX.into()],
        })
    }

    pub fn set_pods(&mut self, pods: Watched<NodePods>) {
        self.beside.pods = pods.into();
    }

    /// The reply to a client on the node, or `None` for silence. If it takes an upstream, `upstream` is that one's reply.
    pub fn answer(
        &mut self,
        view: &View,
        packet: &[u8],
        transport: Transport,
        upstream: Option<&[u8]>,
    ) -> Option<&[u8]> {
        let client = Client { address: (Ipv4Addr::LOCALHOST, 0).into(), transport, audience: Audience::Node };
        let mut upstream = upstream.map(<[u8]>::to_vec);
        self.run(view, packet, client, |_| upstream.take())
    }

    /// The reply to `client`, over TCP. `upstream` gives the reply to each query that would be forwarded, if any comes.
    pub fn answer_client(
        &mut self,
        view: &View,
        packet: &[u8],
        client: IpAddr,
        mut upstream: impl FnMut(&[u8]) -> Option<Vec<u8>>,
    ) -> Option<&[u8]> {
        let client = Client { address: (client, 0).into(), transport: Transport::Tcp, audience: Audience::Cluster };
        self.run(view, packet, client, |key| upstream(&key.query(false)))
    }

    fn run(
        &mut self,
        view: &View,
        packet: &[u8],
        client: Client,
        mut upstream: impl FnMut(&Key) -> Option<Vec<u8>>,
    ) -> Option<&[u8]> {
        let Self { settings, beside, counters, shuffler, out } = self;
        let (held, held_back, now) = (&Shares::new(1), &Register::default(), Instant::now());
        let (context, mut waited) =
            (Context { settings, view, beside, counters, held, held_back, now }, Waited::default());
        loop {
            match context.answer(packet, client, &waited, shuffler, out) {
                Step::Send { len, .. } => return Some(&out[..len]),
                Step::Silence => return None,
                Step::Wait(Need::Sync(..)) => waited.in_vain = true,
                Step::Wait(Need::Upstream(lookup)) => {
                    let reply = upstream(&lookup.key).and_then(Message::read);
                    let entry = reply.and_then(|reply| Entry::new(&reply, &settings.forwarder.plan, now));
                    let entry = entry.unwrap_or_else(|| Entry::failure(Rcode::SERVFAIL, now));
                    waited.fetched.push((lookup.key, Arc::new(entry)));
                }
            }
            waited.rounds += 1;
        }
    }
}
