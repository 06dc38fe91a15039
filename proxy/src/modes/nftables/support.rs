//! Finds out which of the parts that failover uses this kernel has, and follows the sysctls that one of them copies.

use std::time::{Duration, Instant};

use portolan_common::model::Family;

use super::failover::Parts;
use crate::error::Error;
use crate::kernel::netlink::Netlink;
use crate::kernel::nftables::LAYOUT;
use crate::kernel::nftables::sets::Set;
use crate::kernel::nftables::timeout;
use crate::kernel::nftables::transaction::Transaction;

const SYSCTL_POLL: Duration = Duration::from_secs(5);

pub(super) struct Support {
    pub parts: Parts,
    /// What does not work, and why.
    pub gaps: Vec<String>,
    sysctls_read: Instant,
}

impl Support {
    pub fn full() -> Self {
        let parts = Parts { timeout: Some(timeout::name()), counters: true };
        Self { parts, gaps: Vec::new(), sysctls_read: Instant::now() }
    }

    /// Tries each part by itself. It changes nothing.
    pub fn probe(netlink: &mut Netlink, family: Family) -> Self {
        Self::where_works(|parts| {
            let mut trial = trial(family, parts);
            trial.add_chains(vec![parts.trial(family)]);
            trial.check(netlink)
        })
    }

    pub fn where_works(mut works: impl FnMut(&Parts) -> Result<(), Error>) -> Self {
        let mut support = Self::full();
        if let Err(error) = works(&Parts { counters: false, ..support.parts.clone() }) {
            support.parts.timeout = None;
            support.gaps.push(format!(
                "a connection to a silent backend goes to another only once that one is ejected, because the kernel \
                 lacks conntrack timeout policies (CONFIG_NF_CONNTRACK_TIMEOUT): {}",
                error.cause
            ));
        }
        if let Err(error) = works(&Parts { timeout: None, counters: true }) {
            support.parts.counters = false;
            support.gaps.push(format!(
                "dead backends are not ejected, because the kernel lacks counters in nftables sets (nft_counter): {}",
                error.cause
            ));
        }
        support
    }

    /// Gives whether the timeout policy must be made anew.
    pub fn follow_sysctls(&mut self) -> bool {
        self.sysctls_read = Instant::now();
        self.parts.timeout.as_mut().is_some_and(|name| std::mem::replace(name, timeout::name()) != *name)
    }

    /// [`Self::follow_sysctls`], every few seconds.
    pub fn is_outdated(&mut self) -> bool {
        self.sysctls_read.elapsed() >= SYSCTL_POLL && self.follow_sysctls()
    }
}

/// Begins a table that is never committed, with the sets and objects that rules refer to.
pub(super) fn trial(family: Family, parts: &Parts) -> Transaction {
    let mut trial = Transaction::new(family, "portolan_trial");
    trial.add_table(LAYOUT, false);
    trial.add_sets();
    declare(&mut trial, parts, &[]);
    trial
}

/// Adds what the rules refer to. `held` names the table's timeout policies, which no rule may use any longer.
pub(super) fn declare(transaction: &mut Transaction, parts: &Parts, held: &[String]) {
    Set::OF_HANDSHAKES.into_iter().for_each(|set| transaction.add_set(set));
    let Some(name) = &parts.timeout else { return };
    held.iter().filter(|old| *old != name).for_each(|old| transaction.delete_timeout(old));
    if !held.contains(name) {
        transaction.add_timeout(name, timeout::Policy::RETRY_SYN);
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use portolan_common::cache::View;
    use portolan_common::config::ProxyConfig;
    use portolan_lab::sealed;

    use super::*;
    use crate::modes::Dataplane;
    use crate::modes::nftables::Nftables;
    use crate::plan::{Host, Plans};

    /// No kernel at hand lacks a part, so the refusal is made up. The rules that remain meet the real kernel.
    #[test]
    fn a_missing_part_is_named_and_the_other_is_used_in_lab() {
        sealed(|lab| {
            let host = Host::new(&ProxyConfig::default(), &View::default(), Vec::new());
            let host = Host { service_cidrs: vec!["10.96.0.0/16".parse().expect("a range")], ..host };
            for (has_timeouts, has_counters) in [(false, true), (true, false), (false, false), (true, true)] {
                let support = Support::where_works(|parts| {
                    let works = (has_timeouts || parts.timeout.is_none()) && (has_counters || !parts.counters);
                    works.then_some(()).ok_or_else(|| Error::when("try")(io::Error::from_raw_os_error(libc::ENOENT)))
                });
                let load = || {
                    let mut mode = Nftables { support, ..Nftables::start(&host)? };
                    mode.full_sync(&host, &Plans::default())?;
                    mode.gather(&mut Default::default()).map(|()| mode.failover_gaps().concat())
                };
                let gaps = lab.gateway().enter(load).expect("the rules");
                let named = ["CONFIG_NF_CONNTRACK_TIMEOUT", "nft_counter"].map(|part| gaps.contains(part));
                assert_eq!(named, [!has_timeouts, !has_counters], "{gaps}");
                let table = lab.gateway().run("nft", &["list table ip portolan"]);
                let used = ["ct timeout set", "update @tried ", "@answering"].map(|words| table.contains(words));
                assert_eq!(used, [has_timeouts, has_counters, true], "{table}");
            }
        });
    }
}
