//! The function that answers a packet. It does no I/O and never waits: it says what it would have to wait for.

mod acl;
mod autopath;
mod cluster;
mod dns64;
mod external;
mod hosts;
mod records;
mod rules;
mod search;
mod settings;
mod trace;
mod zone_file;
mod zones;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use portolan_common::cache::View;
use portolan_common::config::AclAction;
use portolan_common::model::{Clusterset, NodePods, Watched};

pub use self::autopath::NodeSearch;
use self::search::{Found, Search};
pub use self::settings::{NodeFacts, Settings};
use self::trace::Decision;
pub use self::trace::{Trace, TraceStep};
pub use self::zone_file::ZoneData;
use crate::access::Client;
use crate::activity::Tap;
use crate::fairness::{Limit, Register, Share, Shares};
use crate::forward::{Entry, Forwarder, Key, Lookup};
use crate::stats::{Counters, Outcome, Source};
use crate::wire::{CLASS_ANY, CLASS_IN, Query, Rcode, Reply, Shuffler, Type, Unreadable, flag};

/// How long a query waits in all. Below the 5 s of resolvers, so that they get an error rather than silence, and below
/// the time for which conntrack keeps its flow.
pub const PATIENCE: Duration = Duration::from_millis(4500);
/// Enough for both families at each name of the longest search list.
const MAX_WAITS: usize = 80;

/// What changes apart from the settings and the view.
#[derive(Clone, Default)]
pub struct Beside {
    pub pods: Arc<Watched<NodePods>>,
    pub clusterset: Arc<Watched<Clusterset>>,
    /// Empty unless somebody listens in.
    pub taps: Vec<Arc<Tap>>,
    /// That of settings which are being tried.
    pub candidate: Option<Arc<Forwarder>>,
}

/// What all queries of a batch are answered from.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub settings: &'a Settings,
    pub view: &'a View,
    pub beside: &'a Beside,
    pub counters: &'a Counters,
    /// The places for queries that wait for a first list.
    pub held: &'a Arc<Shares>,
    pub held_back: &'a Register,
    pub now: Instant,
}

/// What a query has already waited for.
#[derive(Default)]
pub struct Waited {
    pub rounds: usize,
    /// It can wait no more: what is still missing makes it fail.
    pub in_vain: bool,
    pub fetched: Vec<(Box<Key>, Arc<Entry>)>,
    pub time: Duration,
    /// Only for a query that is no client's, and is asked to be explained.
    pub trace: Option<Trace>,
}

impl Waited {
    pub fn next_round(&mut self, started: Instant) {
        (self.rounds, self.time) = (self.rounds + 1, started.elapsed());
        self.in_vain |= self.rounds == MAX_WAITS || self.time >= PATIENCE;
    }

    /// Whether a client has just sent it.
    fn is_new(&self) -> bool {
        self.rounds == 0 && self.trace.is_none()
    }
}

pub enum Need {
    Sync(Awaited, Share),
    Upstream(Lookup),
}

/// A first complete list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Awaited {
    View,
    Pods,
    Clusterset,
}

pub enum Step {
    /// The reply is in the buffer. It may have come from a cache entry that should be fetched again.
    Send {
        len: usize,
        refresh: Option<Lookup>,
    },
    Silence,
    Wait(Need),
}

impl Context<'_> {
    pub fn answer(
        self,
        packet: &[u8],
        client: Client,
        waited: &Waited,
        shuffler: &mut Shuffler,
        out: &mut [u8],
    ) -> Step {
        let query = match Query::read(packet) {
            Ok(query) => query,
            Err(Unreadable::Ignored) => return Step::Silence,
            Err(Unreadable::Malformed(query)) => {
                self.counters.count(client.transport, Type(0), Outcome::of(query.rcode, 0), Source::Server, false);
                return Step::Send { len: Reply::bare(&query, self.settings.max_udp_size, out), refresh: None };
            }
        };
        let reply = Reply::new(&query, client.transport, self.settings.max_udp_size, out);
        let (sender, source) = (client.address.ip().to_canonical(), Source::Server);
        let mut search = Search {
            context: self,
            query: &query,
            client: sender,
            waited,
            reply,
            shuffler,
            source,
            refresh: None,
            denied: None,
        };
        let admitted = self.settings.access.admits(sender, client.audience, self.view);
        let rcode = if !admitted {
            self.counters.turned_away(sender);
            search.note(&query.name, Decision::NotAdmitted);
            Rcode::REFUSED
        } else if let Some(rcode) = objection(&query) {
            search.note(&query.name, Decision::Unsupported);
            rcode
        } else if self.settings.rate_limit.as_ref().is_some_and(|it| waited.is_new() && !it.admits(sender, self.now)) {
            self.held_back.note(sender, Limit::Rate, self.now);
            Rcode::SERVFAIL
        } else {
            match search.run() {
                Ok(rcode) => rcode,
                Err(need) if !waited.in_vain => return Step::Wait(need),
                Err(_) => {
                    search.start_over();
                    Rcode::SERVFAIL
                }
            }
        };

        let Search { mut reply, source, refresh, denied, .. } = search;
        if let Some(action) = denied {
            self.counters.denied.add();
            if action == AclAction::Drop {
                self.tell_taps(sender, &query, Outcome::Refused, waited);
                return Step::Silence;
            }
        }
        if admitted {
            reply.set(flag::RECURSION_AVAILABLE);
        }
        let outcome = Outcome::of(rcode, reply.answers() + u16::from(reply.is_truncated()));
        self.counters.count(client.transport, query.kind, outcome, source, reply.is_truncated());
        self.tell_taps(sender, &query, outcome, waited);
        if let Some(log) = self.settings.query_log.as_ref().filter(|_| waited.trace.is_none()) {
            log.note(&query, client, &self.beside.pods, outcome, source, self.counters);
        }
        Step::Send { len: reply.finish(rcode), refresh }
    }

    #[inline]
    fn tell_taps(self, client: IpAddr, query: &Query, outcome: Outcome, waited: &Waited) {
        for tap in self.beside.taps.iter().filter(|_| waited.trace.is_none()) {
            tap.note(client, &query.name, outcome, (!waited.fetched.is_empty()).then_some(waited.time));
        }
    }
}

fn objection(query: &Query) -> Option<Rcode> {
    if query.flags & flag::OPCODE != 0 {
        Some(Rcode::NOTIMP)
    } else if query.edns.is_some_and(|edns| edns.version > 0) {
        Some(Rcode::BADVERS)
    } else if !matches!(query.class, CLASS_IN | CLASS_ANY) || matches!(query.kind, Type::AXFR | Type::IXFR) {
        Some(Rcode::REFUSED)
    } else {
        None
    }
}

/// Configured addresses, as [`Reply::addresses`] takes them. An IPv4 address that is written as IPv6 counts as IPv4.
fn sorted(addresses: &[IpAddr]) -> Vec<IpAddr> {
    addresses.iter().map(IpAddr::to_canonical).collect::<BTreeSet<_>>().into_iter().collect()
}
