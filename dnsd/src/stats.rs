//! Counters that threads raise without contending, and the snapshot that adds them up.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use portolan_common::config::UpstreamAddress;
use portolan_common::histogram::{Durations, Histogram};

use crate::fairness::Limit;
use crate::wire::{Rcode, Transport, Type};

/// The types that are counted apart. The last stands for all others.
const TYPES: [(u16, &str); 12] = [
    (1, "A"),
    (28, "AAAA"),
    (33, "SRV"),
    (12, "PTR"),
    (65, "HTTPS"),
    (16, "TXT"),
    (5, "CNAME"),
    (6, "SOA"),
    (2, "NS"),
    (15, "MX"),
    (255, "ANY"),
    (0, "other"),
];

/// Counts run from the start of the server. Those of upstreams start again when the forwarding settings change.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Only the combinations that have occurred.
    pub queries: Vec<QueryCount>,
    /// Replies by where they came from. `Cache` and `Stale` are the cache's hits, and `Upstream` its misses.
    pub sources: Vec<(Source, u64)>,
    /// From reading a query until its reply is written.
    pub durations: Durations,
    pub truncated: u64,
    /// Queries that got SERVFAIL at once, because too many were waiting.
    pub shed: u64,
    /// Queries and connections from clients that are not allowed.
    pub turned_away: u64,
    /// Queries that an access rule blocked, filtered or dropped.
    pub denied: u64,
    /// Queries that `dns.autopath` answered for a later name of the search list.
    pub searches: u64,
    /// How often any client ran into each limit.
    pub limits: Vec<(Limit, u64)>,
    /// Replies that the kernel would not take.
    pub unsent: u64,
    /// Lines that the query log had no room for.
    pub unlogged: u64,
    /// Cache entries that were fetched again with no client waiting.
    pub refreshes: u64,
    pub cache_entries: usize,
    pub cache_bytes: u64,
    pub tcp_connections: usize,
    /// Connections that were closed to make room for new ones.
    pub tcp_evictions: u64,
    pub upstreams: Vec<UpstreamStats>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueryCount {
    pub transport: Transport,
    /// Such as `AAAA`, or `other`.
    pub query_type: &'static str,
    pub outcome: Outcome,
    pub count: u64,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct UpstreamStats {
    /// With its final dot.
    pub zone: String,
    pub address: UpstreamAddress,
    pub health: Health,
    pub queries: u64,
    pub replies: u64,
    /// Queries that failed, or were slow enough for another to be sent.
    pub misses: u64,
    /// The sum over all replies.
    pub reply_time: Duration,
    pub durations: Durations,
    /// Replies by result. An empty answer counts as `Answered`.
    pub outcomes: Vec<(Outcome, u64)>,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Up,
    /// It has missed a query, and is being probed.
    Suspect,
    Down,
    /// It sends our queries back to us.
    Looping,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Answered,
    NoData,
    NxDomain,
    ServFail,
    Refused,
    FormErr,
    /// An operation or EDNS version that is not supported.
    NotImp,
}

impl Outcome {
    pub const ALL: [Self; 7] =
        [Self::Answered, Self::NoData, Self::NxDomain, Self::ServFail, Self::Refused, Self::FormErr, Self::NotImp];

    pub fn name(self) -> &'static str {
        ["NOERROR", "NODATA", "NXDOMAIN", "SERVFAIL", "REFUSED", "FORMERR", "NOTIMP"][self as usize]
    }

    pub(crate) fn of(rcode: Rcode, answers: u16) -> Self {
        match rcode {
            Rcode::NOERROR if answers > 0 => Self::Answered,
            Rcode::NOERROR => Self::NoData,
            Rcode::NXDOMAIN => Self::NxDomain,
            Rcode::REFUSED => Self::Refused,
            Rcode::FORMERR => Self::FormErr,
            Rcode::NOTIMP | Rcode::BADVERS => Self::NotImp,
            _ => Self::ServFail,
        }
    }
}

/// Where a reply came from. For an ExternalName, that is where its target's did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Cluster,
    /// Hosts, records, zone files and fixed answers.
    Config,
    Cache,
    Stale,
    Upstream,
    /// The server itself turned the query down.
    Server,
}

impl Source {
    const ALL: [Self; 6] = [Self::Cluster, Self::Config, Self::Cache, Self::Stale, Self::Upstream, Self::Server];

    pub fn name(self) -> &'static str {
        ["cluster", "config", "cache", "stale", "upstream", "server"][self as usize]
    }
}

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// One thread's counters, on cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
pub struct Counters {
    queries: [[[Counter; Outcome::ALL.len()]; TYPES.len()]; 2],
    sources: [Counter; Source::ALL.len()],
    truncated: Counter,
    turned_away: Counter,
    /// The latest client that was, until it has been logged.
    pub stranger: Mutex<Option<IpAddr>>,
    pub durations: Histogram,
    pub shed: Counter,
    pub denied: Counter,
    pub searches: Counter,
    pub unsent: Counter,
    pub unlogged: Counter,
    pub refreshes: Counter,
    pub tcp_evictions: Counter,
}

impl Counters {
    pub fn count(&self, transport: Transport, kind: Type, outcome: Outcome, source: Source, truncated: bool) {
        let kind = TYPES.iter().position(|(number, _)| *number == kind.0).unwrap_or(TYPES.len() - 1);
        self.queries[transport as usize][kind][outcome as usize].add();
        self.sources[source as usize].add();
        if truncated {
            self.truncated.add();
        }
    }

    pub fn turned_away(&self, client: IpAddr) {
        self.turned_away.add();
        if let Some(mut stranger) = self.stranger.try_lock() {
            *stranger = Some(client.to_canonical());
        }
    }
}

impl Stats {
    pub(crate) fn sum(all: &[Counters]) -> Self {
        let sum = |pick: &dyn Fn(&Counters) -> &Counter| all.iter().map(|counters| pick(counters).get()).sum();
        let mut queries = Vec::new();
        for transport in [Transport::Udp, Transport::Tcp] {
            for (kind, (_, query_type)) in TYPES.into_iter().enumerate() {
                for outcome in Outcome::ALL {
                    let count = sum(&|one| &one.queries[transport as usize][kind][outcome as usize]);
                    queries.extend((count > 0).then_some(QueryCount { transport, query_type, outcome, count }));
                }
            }
        }
        Self {
            queries,
            sources: Source::ALL.map(|source| (source, sum(&|one| &one.sources[source as usize]))).into(),
            durations: all.iter().map(|one| &one.durations).sum(),
            truncated: sum(&|one| &one.truncated),
            shed: sum(&|one| &one.shed),
            denied: sum(&|one| &one.denied),
            searches: sum(&|one| &one.searches),
            turned_away: sum(&|one| &one.turned_away),
            unsent: sum(&|one| &one.unsent),
            unlogged: sum(&|one| &one.unlogged),
            refreshes: sum(&|one| &one.refreshes),
            tcp_evictions: sum(&|one| &one.tcp_evictions),
            ..Self::default()
        }
    }
}
