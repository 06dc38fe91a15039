//! The frontends whose flows may lead to a backend that has gone, with the plans to judge those flows by.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;

use super::flows::Filter;
use crate::plan::{Address, Change, Plan};

/// Each listing walks the whole table. For more ports than this, one listing of the whole protocol is cheaper.
const MAX_LISTINGS: usize = 4;

#[derive(Default)]
pub(super) struct Suspects {
    /// Bounded by the number of frontends, since work on the same one is merged.
    frontends: HashMap<Address, Suspect>,
    pub commits: u64,
}

struct Suspect {
    /// `None` if the frontend is gone.
    plan: Option<Arc<Plan>>,
    /// Only a listing that starts after this commit is final.
    commit: u64,
}

impl Suspects {
    /// Comes before the commit, so that a listing under way does not take flows to a new backend for stale.
    pub fn expect(&mut self, changes: &[Change], is_suspicious: impl Fn(&Change) -> bool) {
        let commit = self.commits + 1;
        let changes: Vec<_> = changes.iter().map(|change| (change, is_suspicious(change))).collect();
        for old in changes.iter().filter_map(|(change, suspicious)| change.old.as_ref().filter(|_| *suspicious)) {
            self.frontends.extend(old.frontends.iter().map(|it| (it.address, Suspect { plan: None, commit })));
        }
        for (change, suspicious) in changes {
            let Some(new) = &change.new else { continue };
            for frontend in &new.frontends {
                if suspicious || self.frontends.contains_key(&frontend.address) {
                    self.frontends.insert(frontend.address, Suspect { plan: Some(new.clone()), commit });
                }
            }
        }
    }

    /// Adds frontends that no plan has.
    pub fn expect_gone(&mut self, frontends: impl Iterator<Item = Address>) {
        let commit = self.commits + 1;
        for address in frontends {
            self.frontends.entry(address).or_insert(Suspect { plan: None, commit });
        }
    }

    pub fn is_empty(&self) -> bool {
        self.frontends.is_empty()
    }

    pub fn awaits_a_commit(&self) -> bool {
        self.frontends.values().any(|suspect| suspect.commit > self.commits)
    }

    /// Those whose change is in the kernel, and came after the commit `since`.
    pub fn due(&self, since: u64) -> impl Iterator<Item = Address> {
        let due = self.frontends.iter().filter(move |(_, it)| (since + 1..=self.commits).contains(&it.commit));
        due.map(|(address, _)| *address)
    }

    /// Forgets those that a listing after `commit` has settled, unless they are still `needed`.
    pub fn settle(&mut self, commit: u64, needed: impl Fn(Address) -> bool) {
        self.frontends.retain(|address, suspect| suspect.commit > commit || needed(*address));
        self.frontends.shrink_to(64);
    }

    /// The suspect that a flow to `asked` belongs to, and its plan unless it is gone. `own` has the host's addresses.
    pub fn find(&self, asked: Address, own: &[IpAddr]) -> Option<(Address, Option<Arc<Plan>>)> {
        let node_port = Address { ip: asked.family().unspecified(), ..asked };
        let as_node_port = || self.frontends.get_key_value(&node_port).filter(|_| own.contains(&asked.ip));
        let (address, suspect) = self.frontends.get_key_value(&asked).or_else(as_node_port)?;
        Some((*address, suspect.plan.clone()))
    }
}

/// The listings that find the flows of these frontends.
pub(super) fn filters(frontends: impl Iterator<Item = Address>) -> BTreeSet<Filter> {
    let exact = |it: Address| Filter { family: it.family(), protocol: it.protocol, port: Some(it.port) };
    let filters: BTreeSet<_> = frontends.map(exact).collect();
    if filters.len() <= MAX_LISTINGS {
        return filters;
    }
    filters.into_iter().map(|filter| Filter { port: None, ..filter }).collect()
}
