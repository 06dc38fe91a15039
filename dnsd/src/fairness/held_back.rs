//! The clients that have lately run into a limit.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use portolan_common::model::NodePods;

/// How long a client is named after it last ran into a limit, and how often it is logged while it does.
const MEMORY: Duration = Duration::from_secs(60);
const MAX_CLIENTS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Limit {
    /// Its share of the places for queries that wait.
    Waiting,
    Connections,
    Rate,
}

impl Limit {
    pub const ALL: [Self; 3] = [Self::Waiting, Self::Connections, Self::Rate];

    /// The key under `dns` that sets it.
    pub fn name(self) -> &'static str {
        ["maxConcurrent", "maxTcpConnections", "rateLimit"][self as usize]
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeldBack {
    pub client: IpAddr,
    /// `namespace/name`, if the node's Pods are known.
    pub pod: Option<String>,
    pub limit: Limit,
    /// Queries that failed, or connections that were closed, since it last kept within the limit for a minute.
    pub count: u64,
    /// Since the last of those.
    pub idle: Duration,
}

impl fmt::Display for HeldBack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { client, count, .. } = self;
        match &self.pod {
            Some(pod) => write!(f, "pod {pod} ({client}) "),
            None => write!(f, "{client} "),
        }?;
        match self.limit {
            Limit::Waiting => write!(f, "has too many queries waiting for an answer, and {count} got SERVFAIL"),
            Limit::Connections => write!(f, "has the most TCP connections, and {count} were closed"),
            Limit::Rate => write!(f, "asks too fast, and {count} queries got SERVFAIL"),
        }?;
        write!(f, " (dns.{})", self.limit.name())
    }
}

#[derive(Default)]
pub struct Register(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    recent: BTreeMap<(IpAddr, Limit), Spell>,
    totals: [u64; Limit::ALL.len()],
}

struct Spell {
    count: u64,
    last: Instant,
    /// When it is next worth a line in the log.
    due: Instant,
}

impl Register {
    pub fn note(&self, client: IpAddr, limit: Limit, now: Instant) {
        let mut entries = self.0.lock();
        entries.totals[limit as usize] += 1;
        if entries.recent.len() < MAX_CLIENTS || entries.recent.contains_key(&(client, limit)) {
            // By then its pod is known, if Pods are watched only now.
            let due = now + Duration::from_secs(2);
            let spell = entries.recent.entry((client, limit)).or_insert(Spell { count: 0, last: now, due });
            (spell.count, spell.last) = (spell.count + 1, now);
        }
    }

    pub fn totals(&self) -> Vec<(Limit, u64)> {
        Limit::ALL.into_iter().zip(self.0.lock().totals).collect()
    }

    /// The worst first.
    pub fn recent(&self, pods: Option<&NodePods>, now: Instant) -> Vec<HeldBack> {
        self.select(pods, now, |_| true)
    }

    /// Those that have not been logged for a minute.
    pub fn news(&self, pods: Option<&NodePods>, now: Instant) -> Vec<HeldBack> {
        self.select(pods, now, |spell| {
            let is_due = now >= spell.due;
            if is_due {
                spell.due = now + MEMORY;
            }
            is_due
        })
    }

    fn select(&self, pods: Option<&NodePods>, now: Instant, wanted: impl Fn(&mut Spell) -> bool) -> Vec<HeldBack> {
        let mut entries = self.0.lock();
        entries.recent.retain(|_, spell| now < spell.last + MEMORY);
        let describe = |(&(client, limit), spell): (&(IpAddr, Limit), &mut Spell)| {
            let pod = || pods?.sender(client).map(ToString::to_string);
            wanted(spell).then(|| HeldBack { client, pod: pod(), limit, count: spell.count, idle: now - spell.last })
        };
        let mut all: Vec<_> = entries.recent.iter_mut().filter_map(describe).collect();
        all.sort_by_key(|it| std::cmp::Reverse(it.count));
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_is_logged_once_a_minute_and_forgotten_after_a_quiet_one() {
        let (register, start) = (Register::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        let is_logged = |second: &u64| {
            if *second < 90 {
                register.note([10, 0, 0, 1].into(), Limit::Rate, at(*second));
            }
            assert_eq!(register.recent(None, at(*second)).len(), usize::from(*second < 149));
            !register.news(None, at(*second)).is_empty()
        };
        assert_eq!((0..200).filter(is_logged).collect::<Vec<_>>(), [2, 62, 122]);
        assert_eq!(register.totals()[Limit::Rate as usize], (Limit::Rate, 90));
    }
}
