//! One upstream and its health. After a miss it is probed until it answers, and checked for a loop.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use portolan_common::config::{UpstreamAddress, UpstreamTransport};
use portolan_common::histogram::Histogram;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::datagram::Sockets;
use super::edns::{Attempt, Edns};
use super::entry::is_referral;
use super::exchange::{Exchange, Reply};
use super::{Entry, Key, Plan};
use crate::Error;
use crate::stats::{Counter, Health, Outcome, UpstreamStats};
use crate::wire::message::Message;
use crate::wire::{Name, Rcode, Type, name};

const PROBE_INTERVAL: Duration = Duration::from_millis(500);
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// One lost probe proves nothing.
const PROBES_UNTIL_DOWN: u32 = 2;
/// An upstream that is merely slow at some names sees no more loop probes than this.
const LOOP_PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// How often a question of a trial is sent, a [`PROBE_TIMEOUT`] apart.
const TRIAL_ATTEMPTS: u32 = 3;

/// What an upstream made of a trial, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fitness {
    /// It sends our queries back to us.
    Looping,
    /// Or it cannot be reached.
    Silent,
    /// It replies, but only with referrals, or errors such as REFUSED.
    Failing,
    Answering,
}

pub struct Upstream {
    pub(super) address: UpstreamAddress,
    zone: Box<[u8]>,
    exchange: Exchange,
    edns: parking_lot::Mutex<Edns>,
    /// A task is probing it.
    suspect: AtomicBool,
    down: AtomicBool,
    looping: AtomicBool,
    /// The number in the name of the loop probe that is under way, or zero.
    loop_token: AtomicU64,
    returned_token: AtomicU64,
    last_loop_probe: parking_lot::Mutex<Option<Instant>>,
    loop_found: Notify,
    queries: Counter,
    replies: Counter,
    misses: Counter,
    durations: Histogram,
    outcomes: [Counter; Outcome::ALL.len()],
}

impl Upstream {
    pub fn new(
        address: &UpstreamAddress,
        zone: &[u8],
        tls: Option<&Arc<rustls::ClientConfig>>,
        sockets: Arc<Sockets>,
    ) -> Result<Self, Error> {
        Ok(Self {
            address: address.clone(),
            zone: zone.into(),
            exchange: Exchange::new(address, tls, sockets)?,
            edns: parking_lot::Mutex::default(),
            suspect: AtomicBool::default(),
            down: AtomicBool::default(),
            looping: AtomicBool::default(),
            loop_token: AtomicU64::default(),
            returned_token: AtomicU64::default(),
            last_loop_probe: parking_lot::Mutex::default(),
            loop_found: Notify::new(),
            queries: Counter::default(),
            replies: Counter::default(),
            misses: Counter::default(),
            durations: Histogram::default(),
            outcomes: Default::default(),
        })
    }

    pub fn health(&self) -> Health {
        match [&self.looping, &self.down, &self.suspect].map(|flag| flag.load(Relaxed)) {
            [true, ..] => Health::Looping,
            [_, true, _] => Health::Down,
            [.., true] => Health::Suspect,
            _ => Health::Up,
        }
    }

    pub fn may_lose_queries(&self) -> bool {
        self.address.transport == UpstreamTransport::Udp
    }

    /// Whether an error from it might only be its way of turning EDNS down.
    pub fn may_refuse_edns(&self, key: &Key) -> bool {
        let (edns, now) = (*self.edns.lock(), Instant::now());
        let offers = |attempt| edns.is_offered(attempt, key.dnssec_ok, now);
        offers(Attempt::First) && !offers(Attempt::Repeat)
    }

    /// `None` if it cannot be reached, sends nonsense, or turns out to loop.
    pub async fn ask(self: &Arc<Self>, key: &Key, attempt: Attempt, plan: &Plan) -> Option<Entry> {
        let loop_found = self.loop_found.notified();
        if self.looping.load(Relaxed) {
            return None;
        }
        self.queries.add();
        let start = Instant::now();
        let reply = tokio::select! {
            reply = self.negotiate(key, attempt) => reply,
            () = loop_found => return None,
        };
        let now = Instant::now();
        let reply = reply.inspect_err(|error| tracing::debug!("DNS upstream {}: {error}", self.address));
        let entry = reply.as_ref().ok().and_then(|reply| Entry::new(reply, plan, now));
        if let (Some(_), Ok(reply)) = (&entry, reply) {
            self.replies.add();
            self.durations.observe(now - start);
            self.outcomes[Outcome::of(reply.rcode(), 1) as usize].add();
            self.answered();
        } else {
            self.missed();
        }
        entry
    }

    /// It has failed a query, or is slow with one. Others go first until a probe shows it alive.
    pub fn missed(self: &Arc<Self>) {
        self.misses.add();
        if !self.suspect.swap(true, Relaxed) {
            tokio::spawn(Self::examine(Arc::downgrade(self)));
        }
    }

    pub fn catch_loop_probe(&self, name: &[u8]) -> bool {
        let token = self.loop_token.load(Relaxed);
        let caught = token != 0 && self.loop_probe(token).is_some_and(|probe| *probe == *name);
        if caught {
            self.returned_token.store(token, Relaxed);
        }
        caught
    }

    pub fn stats(&self) -> UpstreamStats {
        UpstreamStats {
            zone: name::Text(&self.zone).to_string(),
            address: self.address.clone(),
            health: self.health(),
            queries: self.queries.get(),
            replies: self.replies.get(),
            misses: self.misses.get(),
            reply_time: self.durations.read().sum,
            durations: self.durations.read(),
            outcomes: Outcome::ALL.map(|outcome| (outcome, self.outcomes[outcome as usize].get())).into(),
        }
    }

    /// Asks about its zone, and for a name in it that nobody has. A denial is as good an answer as any.
    pub async fn try_out(&self) -> Fitness {
        let unknown = Name::join([b"portolan-trial".as_slice()], &self.zone);
        let questions = [Some((&*self.zone, Type::SOA)), unknown.as_deref().map(|name| (name, Type::A))];
        let questions: Vec<_> =
            questions.into_iter().flatten().map(|(name, kind)| Key::new(name, kind, false, false)).collect();
        let ask = async |key: &Key, attempt: u32| {
            tokio::time::sleep(PROBE_TIMEOUT * attempt).await;
            let reply = timeout(PROBE_TIMEOUT * (TRIAL_ATTEMPTS - attempt), self.exchange.ask(key, false)).await;
            match reply.ok().and_then(Result::ok).map(|it| it.message.rcode().is_failure() || is_referral(&it.message))
            {
                None => Fitness::Silent,
                Some(true) => Fitness::Failing,
                Some(false) => Fitness::Answering,
            }
        };
        let attempts = (0..TRIAL_ATTEMPTS).flat_map(|attempt| questions.iter().map(move |key| (key, attempt)));
        let mut attempts: FuturesUnordered<_> = attempts.map(|(key, attempt)| ask(key, attempt)).collect();
        let best = async {
            let mut best = Fitness::Silent;
            while best < Fitness::Answering
                && let Some(fitness) = attempts.next().await
            {
                best = best.max(fitness);
            }
            best
        };
        let (best, ()) = tokio::join!(best, self.probe_loop());
        if self.looping.load(Relaxed) { Fitness::Looping } else { best }
    }

    /// Asks with EDNS or without, and learns from the reply which the upstream takes.
    async fn negotiate(&self, key: &Key, attempt: Attempt) -> io::Result<Message> {
        let mut offer = self.edns.lock().is_offered(attempt, key.dnssec_ok, Instant::now());
        let mut is_fallback = attempt != Attempt::First;
        loop {
            let Reply { message: reply, with_edns } = self.exchange.ask(key, offer).await?;
            match reply.rcode() {
                // Whether or not it echoes our OPT record, this is how a server from before EDNS turns it down.
                Rcode::FORMERR | Rcode::NOTIMP | Rcode::BADVERS if with_edns => {
                    (offer, is_fallback) = (false, true);
                    continue;
                }
                _ if with_edns && reply.opt.is_some() => *self.edns.lock() = Edns::Works,
                rcode if !with_edns && is_fallback && !rcode.is_failure() => {
                    self.edns.lock().plain_did_better(Instant::now());
                }
                _ => {}
            }
            return Ok(reply);
        }
    }

    fn answered(&self) {
        if self.down.swap(false, Relaxed) {
            tracing::info!("DNS upstream {} answers again", self.address);
        }
    }

    /// Probes until the upstream is well, or no longer configured.
    async fn examine(this: Weak<Self>) {
        let mut failures = 0;
        while let Some(upstream) = this.upgrade() {
            let next = tokio::time::Instant::now() + PROBE_INTERVAL;
            let replies = upstream.replies.get();
            let (probe, ()) = tokio::join!(upstream.probe_health(), upstream.probe_loop());
            match probe {
                _ if upstream.looping.load(Relaxed) => failures = 0,
                // Some servers ignore the probe's question, and answer real ones.
                Err(cause) if upstream.replies.get() == replies => {
                    failures += 1;
                    if failures >= PROBES_UNTIL_DOWN && !upstream.down.swap(true, Relaxed) {
                        tracing::warn!("DNS upstream {} is down: {cause}", upstream.address);
                    }
                }
                _ => {
                    upstream.answered();
                    return upstream.suspect.store(false, Relaxed);
                }
            }
            drop(upstream);
            tokio::time::sleep_until(next).await;
        }
    }

    /// Any reply will do, even a refusal.
    async fn probe_health(&self) -> Result<(), String> {
        match timeout(PROBE_TIMEOUT, self.exchange.ask(&Key::health_probe(), false)).await {
            Ok(reply) => reply.map(drop).map_err(|error| error.to_string()),
            Err(_) => Err("it does not answer".into()),
        }
    }

    /// Asks for a name that nobody else would. If that query reaches us, the upstream loops.
    async fn probe_loop(&self) {
        let recent = self.last_loop_probe.lock().is_some_and(|last| last.elapsed() < LOOP_PROBE_INTERVAL);
        let token = rand::random::<u64>() | 1;
        let Some(probe) = self.loop_probe(token).filter(|_| !recent) else { return };
        *self.last_loop_probe.lock() = Some(Instant::now());
        self.loop_token.store(token, Relaxed);
        let _ = timeout(PROBE_TIMEOUT, self.exchange.ask(&Key::new(&probe, Type::HINFO, false, false), false)).await;
        self.loop_token.store(0, Relaxed);
        let looping = self.returned_token.load(Relaxed) == token;
        match (self.looping.swap(looping, Relaxed), looping) {
            (false, true) => {
                tracing::error!(
                    "DNS forwarding loop: upstream {} sends queries in zone \"{}\" back to this server, and is not \
                     used until that ends. Point dns.upstreams, dns.stubZones or resolv.conf at a real resolver",
                    self.address,
                    name::Text(&self.zone),
                );
                self.loop_found.notify_waiters();
            }
            (true, false) => tracing::info!("DNS upstream {} no longer sends queries back", self.address),
            _ => {}
        }
    }

    fn loop_probe(&self, token: u64) -> Option<Name> {
        Name::join([format!("{token:016x}").as_bytes(), b"portolan-loop-probe"], &self.zone)
    }
}
