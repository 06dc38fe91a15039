//! Decides which backends are ejected, from what real connections have met. It is pure, and serves every mode.
//!
//! A mode reports [`Counts`] a few times a second. Only ports with an unanswered attempt are remembered, so the work is
//! in proportion to the backends in use.

mod odds;
mod port;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::ops::AddAssign;
use std::time::Instant;

use foldhash::HashMap;
use jiff::Timestamp;
use portolan_common::config::FailoverConfig;
use portolan_common::model::ServiceKey;
use serde::{Deserialize, Serialize};

use self::port::Port;
use crate::plan::{Address, Plans, Refusals};

/// What one backend of one Service port has met since the last report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Connection attempts by clients that the port has answered lately, and that no policy denies therefore.
    pub known_tries: u64,
    /// Those by any other client.
    pub other_tries: u64,
    pub answers: u64,
    pub refusals: u64,
}

/// Picks one of the counts.
pub(crate) type Counter = fn(&mut Counts) -> &mut u64;

impl Counts {
    fn tries(&self) -> u64 {
        self.known_tries + self.other_tries
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        self.known_tries += more.known_tries;
        self.other_tries += more.other_tries;
        self.answers += more.answers;
        self.refusals += more.refusals;
    }
}

/// By the plan's address, and then by backend.
pub type Evidence = HashMap<Address, HashMap<SocketAddr, Counts>>;

/// Where a backend stands that has been failing for a while.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    /// Nothing shows yet that the fault is its own. It gets its share, but topology hints cannot rely on it. If it
    /// fails known clients, nor can affinity: only attempts at other backends can show whether those answer.
    Failing { known_clients: bool },
    /// It gets no new connection. With `may_yet_answer`, the attempts of its last trial are not given up yet.
    Ejected { may_yet_answer: bool },
    /// It is ejected, but gets its share until it has been tried.
    OnTrial,
}

/// What the planner is told about one port.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Verdicts {
    pub standings: BTreeMap<SocketAddr, Standing>,
    pub is_suspected: bool,
    /// Of the Cluster list and of the Local one.
    pub refusals: [Refusals; 2],
}

impl Verdicts {
    /// Sorted.
    pub fn failing_known_clients(&self) -> impl Iterator<Item = SocketAddr> {
        let standings = self.standings.iter();
        standings.filter(|(_, it)| **it == Standing::Failing { known_clients: true }).map(|(backend, _)| *backend)
    }
}

/// An ejected backend, with the evidence against it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ejection {
    pub service: ServiceKey,
    /// The ClusterIP, port and protocol.
    pub port: String,
    pub backend: SocketAddr,
    pub since: Timestamp,
    /// Connection attempts since its last answer.
    pub failures: u64,
    /// How many of those it refused. It did not answer the rest.
    pub refusals: u64,
    /// What the port's other backends have answered meanwhile.
    pub answers_by_others: u64,
    /// Whether connections are let through to it at the moment, to see whether it is back.
    pub on_trial: bool,
}

impl fmt::Display for Ejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { since, failures, refusals, answers_by_others, .. } = self;
        let how = match *refusals {
            0 => "had no answer".into(),
            refusals if refusals >= *failures => "were refused".into(),
            refusals => format!("failed, {refusals} of them refused,"),
        };
        write!(
            f,
            "ejected since {since:.0}: {failures} attempts in a row {how} while others answered {answers_by_others}"
        )
    }
}

#[derive(Default)]
pub(crate) struct Judge {
    ports: HashMap<Address, Port>,
    pub ejections: u64,
    /// Ejected backends that answered again.
    pub readmissions: u64,
}

impl Judge {
    /// Gives the Services that must be planned again.
    pub fn weigh(
        &mut self,
        now: Instant,
        evidence: &Evidence,
        plans: &Plans,
        config: &FailoverConfig,
    ) -> Vec<ServiceKey> {
        for (address, backends) in evidence {
            if backends.values().any(|counts| counts.answers == 0) {
                self.ports.entry(*address).or_default();
            }
        }
        let mut changed = Vec::new();
        self.ports.retain(|address, port| {
            let Some(plan) = plans.get(address) else { return false };
            let old = std::mem::take(&mut port.verdicts);
            if config.enabled && plan.failover.is_on {
                self.readmissions += port.take_in(now, evidence.get(address).into_iter().flatten(), plan, config);
                self.ejections += port.judge(now, plan, config);
            } else {
                *port = Port::default();
            }
            changed.extend((port.verdicts != old).then(|| plan.service.clone()));
            !port.is_clear()
        });
        changed
    }

    pub fn verdicts(&self, address: Address) -> Option<&Verdicts> {
        self.ports.get(&address).map(|port| &port.verdicts)
    }

    /// In no order. `clock` gives the time of day of an instant.
    pub fn ejected<'a>(
        &'a self,
        plans: &'a Plans,
        clock: impl Fn(Instant) -> Timestamp + Copy + 'a,
    ) -> impl Iterator<Item = Ejection> + 'a {
        let ports = self.ports.iter().filter_map(|(address, port)| Some((plans.get(address)?, port)));
        ports.flat_map(move |(plan, port)| port.ejected(plan, clock))
    }
}
