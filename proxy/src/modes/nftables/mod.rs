//! nftables mode: fixed rules, with Services as set elements, written over netlink.
//!
//! `ruleset` and `failover` have the rules, and `layout` the elements.

mod evidence;
pub(super) mod failover;
mod layout;
pub(super) mod ruleset;
mod support;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use portolan_common::model::{Family, ServiceKey};

use self::evidence::Counters;
use self::failover::{FIRST_PACKET, Parts};
use self::layout::{Excess, Layout};
use self::support::Support;
use crate::error::Error;
use crate::kernel::Drift;
use crate::kernel::netlink::Netlink;
use crate::kernel::nftables::element::{Edit, Elements, Key, affinity_chain_seconds};
use crate::kernel::nftables::inherited::{boot_chain, unfinished_chain};
use crate::kernel::nftables::monitor::{self, Damage, Monitor};
use crate::kernel::nftables::read::{self, Found};
use crate::kernel::nftables::rule::Chain;
use crate::kernel::nftables::sets::{MAX_EVIDENCE, Set};
use crate::kernel::nftables::transaction::{self, BYTES_PER_EDIT, Transaction};
use crate::kernel::nftables::{LAYOUT, TABLE, open, timeout};
use crate::modes::Dataplane;
use crate::modes::unserved::Unserved;
use crate::plan::failover::Evidence;
use crate::plan::{Address, Change, Host, Plan, Plans};

/// The kernel enlarges a set on a thread that cannot run during a transaction, and until then every insertion takes a
/// slow path. So a new table is filled twice as fast in steps of this many elements.
const STEP: usize = 1024;

/// Makes the chains of a table, around the sets that [`Layout`] fills.
type Ruleset = fn(&Host, Family, Option<&Parts>) -> Vec<Chain>;

/// What a table holds besides its rules.
#[derive(Default)]
struct Held {
    elements: Elements,
    chains: Vec<String>,
    timeouts: Vec<String>,
    /// No packet depends on the table yet, so it need not be filled in one step.
    is_absent: bool,
}

impl Held {
    fn nothing() -> Self {
        Self { is_absent: true, ..Self::default() }
    }
}

pub(crate) struct Nftables {
    netlink: Netlink,
    /// The most that the socket takes at once.
    room: usize,
    ruleset: Ruleset,
    host: Option<Host>,
    /// A family gets a table only once it has a use for one.
    layouts: BTreeMap<Family, Layout>,
    support: Support,
    counters: BTreeMap<Family, Counters>,
    withdrawn: Vec<Address>,
    unserved: Unserved<Address, Excess>,
    /// Started only after the first load, which any listener makes half as slow again.
    monitor: Option<Monitor>,
    /// Whether someone else committed before the monitor started.
    unobserved: bool,
    /// For a cause of drift that the monitor does not know.
    needs_full_sync: bool,
}

impl Nftables {
    /// Fails, naming the rule, if the kernel lacks anything that we use. It changes nothing.
    pub fn start(host: &Host) -> Result<Self, Error> {
        Self::with_ruleset(host, ruleset::chains)
    }

    /// [`Self::start`], with other chains around the same sets.
    pub fn with_ruleset(host: &Host, ruleset: Ruleset) -> Result<Self, Error> {
        let (mut netlink, room) = open()?;
        let family = host.node_addresses.first().map_or(Family::V4, |address| Family::of(*address));
        let try_with = |netlink: &mut Netlink, parts: &Parts| {
            let mut trial = support::trial(family, parts);
            trial.add_chains(ruleset(host, family, Some(parts)));
            trial.add_chains(vec![ruleset::affinity_chain(family, 1)]);
            trial.check(netlink)
        };
        let mut support = Support::full();
        if try_with(&mut netlink, &support.parts).is_err() {
            support = Support::probe(&mut netlink, family);
            try_with(&mut netlink, &support.parts)?;
        }
        let (host, layouts, counters, withdrawn, unserved, monitor, unobserved, needs_full_sync) = Default::default();
        Ok(Self {
            netlink,
            room,
            ruleset,
            host,
            layouts,
            support,
            counters,
            withdrawn,
            unserved,
            monitor,
            unobserved,
            needs_full_sync,
        })
    }

    fn fails_over(&self) -> bool {
        self.host.as_ref().is_some_and(|host| host.failover)
    }

    fn full_sync_family(&mut self, host: &Host, family: Family, plans: &[&Arc<Plan>]) -> Result<(), Error> {
        let found = read::table(&mut self.netlink, family);
        let unused = plans.is_empty() && !host.service_cidrs.iter().any(|range| Family::of(range.addr()) == family);
        let unreadable = || Error::when(format!("cannot read {family} table {TABLE}"));
        match found.map_err(unreadable())? {
            Found::Nothing if unused => return Ok(()),
            Found::Nothing => return self.load(host, Transaction::new(family, TABLE), Held::nothing(), plans),
            Found::Table { elements, chains } => {
                let timeouts = timeout::held(&mut self.netlink, family).map_err(unreadable())?;
                match self.load(
                    host,
                    Transaction::new(family, TABLE),
                    Held { elements, chains, timeouts, is_absent: false },
                    plans,
                ) {
                    // A set or chain of one of our names is not as we declare it.
                    Err(error) if matches!(error.cause.raw_os_error(), Some(libc::EEXIST | libc::EOPNOTSUPP)) => {}
                    outcome => return outcome,
                }
            }
            Found::Unusable => {}
        }
        tracing::warn!("replacing {family} table {TABLE}: it is not laid out as this version would");
        // The old rules may refuse for an instant. Removing them first would leave none for the whole load.
        let mut transaction = Transaction::new(family, TABLE);
        transaction.delete_table();
        self.load(host, transaction, Held::default(), plans)
    }

    /// Writes all rules anew, which no packet can notice, and edits the `held` elements into those of `plans`.
    fn load(
        &mut self,
        host: &Host,
        mut transaction: Transaction,
        held: Held,
        plans: &[&Arc<Plan>],
    ) -> Result<(), Error> {
        let family = transaction.family();
        let parts = host.failover.then_some(&self.support.parts);
        let mut chains = (self.ruleset)(host, family, parts);
        let (layout, mut edits) = Layout::from_kernel(held.elements, plans.iter().copied());
        let in_steps = held.is_absent && edits.len() > STEP;
        chains.extend(if in_steps { Some(unfinished_chain()) } else { boot_chain() });
        transaction.add_table(LAYOUT, false);
        transaction.add_sets();
        transaction.delete_all_rules();
        parts.iter().for_each(|parts| support::declare(&mut transaction, parts, &held.timeouts));
        // Rules without failover have not noted these clients' answers.
        if parts.is_some() && !held.chains.is_empty() && !held.chains.iter().any(|name| name == FIRST_PACKET) {
            transaction.flush_set(Set::Newcomers);
        }
        for name in held.chains.iter().filter(|name| !chains.iter().any(|chain| chain.name == **name)) {
            match affinity_chain_seconds(name).map(Key::AffinityChain) {
                Some(key) if layout.shares(key) => {}
                Some(key) => edits.push(Edit::Delete(key)),
                None => transaction.delete_chain(name),
            }
        }
        transaction.add_chains(chains);
        self.note_withdrawn(&edits);
        if in_steps {
            self.fill(transaction, &edits)?;
        } else {
            self.write(transaction, &edits)?;
        }
        plans.iter().for_each(|plan| self.unserved.set(plan.address, &plan.service, layout.excess(plan)));
        self.layouts.insert(family, layout);
        Ok(())
    }

    /// Commits the `first` transaction, and then the edits, in steps.
    fn fill(&mut self, first: Transaction, edits: &[Edit]) -> Result<(), Error> {
        let family = first.family();
        self.write(first, &[])?;
        for step in edits.chunks(STEP) {
            self.write(Transaction::new(family, TABLE), step)?;
            std::thread::yield_now();
        }
        let mut last = Transaction::new(family, TABLE);
        last.delete_chain(&unfinished_chain().name);
        last.add_chains(boot_chain().into_iter().collect());
        last.commit(&mut self.netlink)
    }

    fn note_withdrawn(&mut self, edits: &[Edit]) {
        self.withdrawn.extend(edits.iter().filter_map(|edit| match edit {
            Edit::Delete(Key::Frontend(address)) => Some(*address),
            _ => None,
        }));
    }

    /// Looks each of the elements up, and writes those that are wrong.
    fn repair_elements(&mut self, damaged: &HashSet<(Family, Key)>) -> Result<(), Error> {
        for family in Family::ALL {
            let keys = damaged.iter().filter(|(its, _)| *its == family);
            let found = keys.map(|&(_, key)| Ok((key, read::value_of(&mut self.netlink, family, key)?)));
            let found = found.collect::<std::io::Result<HashMap<_, _>>>();
            let found = found.map_err(Error::when(format!("cannot read {family} table {TABLE}")))?;
            let layout = self.layouts.get(&family).filter(|_| !found.is_empty());
            let edits = layout.map(|layout| layout.repair(found)).unwrap_or_default();
            if !edits.is_empty() {
                self.note_withdrawn(&edits);
                self.write(Transaction::new(family, TABLE), &edits)?;
            }
        }
        Ok(())
    }

    fn write(&mut self, mut transaction: Transaction, mut edits: &[Edit]) -> Result<(), Error> {
        let family = transaction.family();
        loop {
            let mut room = self.room.saturating_sub(transaction.bytes() + transaction::OVERHEAD);
            let fits = |edit: &&Edit| {
                let bytes = if edit.key().set().is_some() { BYTES_PER_EDIT } else { transaction::BYTES_PER_CHAIN };
                room.checked_sub(bytes).map(|left| room = left).is_some()
            };
            let (now, later) = edits.split_at(edits.iter().take_while(fits).count().max(edits.len().min(1)));
            transaction.edit(now, |seconds| ruleset::affinity_chain(family, seconds));
            transaction.commit(&mut self.netlink)?;
            tracing::debug!(edits = now.len(), "committed to the {family} table");
            if later.is_empty() {
                return Ok(());
            }
            (transaction, edits) = (Transaction::new(family, TABLE), later);
        }
    }
}

impl Dataplane for Nftables {
    fn full_sync(&mut self, host: &Host, plans: &Plans) -> Result<(), Error> {
        self.layouts.clear();
        self.needs_full_sync = false;
        self.monitor.as_mut().map(Monitor::take_damage);
        self.support.follow_sysctls();
        self.unserved.retain(|address| plans.contains_key(&address));
        self.host = Some(host.clone());
        let before = monitor::foreign_commits(&mut self.netlink);
        let outcomes = Family::ALL.map(|family| {
            let plans: Vec<_> = plans.values().filter(|plan| plan.family() == family).collect();
            self.full_sync_family(host, family, &plans)
        });
        outcomes.into_iter().collect::<Result<(), _>>()?;
        if self.monitor.is_none() {
            let monitor =
                Monitor::start(self.netlink.port()).map_err(Error::when("cannot watch nftables for changes"))?;
            self.monitor = Some(monitor);
            self.unobserved = monitor::foreign_commits(&mut self.netlink) != before;
        }
        Ok(())
    }

    fn drift(&mut self) -> Drift {
        self.unserved.log();
        let is_outdated = std::mem::take(&mut self.unobserved) || (self.fails_over() && self.support.is_outdated());
        self.needs_full_sync |= is_outdated;
        let earlier = if is_outdated { Drift::Possible } else { Drift::None };
        self.monitor.as_mut().map_or(Drift::None, Monitor::drift).max(earlier)
    }

    fn repair(&mut self, host: &Host, plans: &Plans, changes: &[Change]) -> Result<(), Error> {
        match self.monitor.as_mut().map(Monitor::take_damage) {
            Some(Damage::Elements(damaged))
                if !self.needs_full_sync && damaged.iter().all(|(family, _)| self.layouts.contains_key(family)) =>
            {
                self.repair_elements(&damaged)?;
                self.partial_sync(changes)
            }
            _ => self.full_sync(host, plans),
        }
    }

    fn read_back(&mut self, frontend: Address) -> Result<Option<Vec<SocketAddr>>, Error> {
        read::backends(&mut self.netlink, frontend).map_err(Error::when(format!("cannot read table {TABLE}")))
    }

    fn partial_sync(&mut self, changes: &[Change]) -> Result<(), Error> {
        let gone = changes.iter().filter(|change| change.new.is_none()).flat_map(|change| &change.old);
        gone.for_each(|plan| self.unserved.remove(plan.address));
        for family in Family::ALL {
            let of_family = |plan: &&Arc<Plan>| plan.family() == family;
            let old = changes.iter().filter_map(|change| change.old.as_ref()).filter(of_family);
            let new: Vec<_> = changes.iter().filter_map(|change| change.new.as_ref()).filter(of_family).collect();
            if let Some(layout) = self.layouts.get_mut(&family) {
                let edits = layout.update(old.map(|plan| plan.address), new.iter().copied());
                new.iter().for_each(|plan| self.unserved.set(plan.address, &plan.service, layout.excess(plan)));
                if !edits.is_empty() {
                    self.write(Transaction::new(family, TABLE), &edits)?;
                }
            } else if let Some(host) = self.host.clone().filter(|_| !new.is_empty()) {
                self.full_sync_family(&host, family, &new)?;
            }
        }
        Ok(())
    }

    fn unserved(&self) -> Vec<(ServiceKey, String)> {
        self.unserved.list().collect()
    }

    fn gather(&mut self, evidence: &mut Evidence) -> Result<(), Error> {
        if !self.fails_over() || !self.support.parts.counters {
            self.counters.clear();
            return Ok(());
        }
        let read = self.layouts.iter().try_for_each(|(family, layout)| {
            self.counters.entry(*family).or_default().read(&mut self.netlink, *family, layout, evidence)
        });
        read.map_err(Error::when(format!("cannot read the counters of table {TABLE}")))
    }

    fn failover_gaps(&self) -> Vec<String> {
        let full = self.counters.iter().filter(|(_, counters)| counters.is_full).map(|(family, _)| {
            format!(
                "dead {family} backends are not ejected, because nearly {MAX_EVIDENCE} are in use, which is the limit"
            )
        });
        self.support.gaps.iter().filter(|_| self.fails_over()).cloned().chain(full).collect()
    }

    fn take_withdrawn(&mut self) -> Vec<Address> {
        std::mem::take(&mut self.withdrawn)
    }
}

/// Removes our tables, and gives the frontends that they held. A kernel without nftables has none.
pub(crate) fn clean_up() -> Result<Vec<Address>, Error> {
    let Ok((mut netlink, _)) = open() else { return Ok(Vec::new()) };
    let mut frontends = Vec::new();
    for family in Family::ALL {
        match read::table(&mut netlink, family) {
            Ok(Found::Nothing) => continue,
            Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP)) => continue,
            Err(cause) => return Err(Error { action: format!("cannot read {family} table {TABLE}"), cause }),
            Ok(Found::Unusable) => {}
            Ok(Found::Table { elements, .. }) => frontends.extend(elements.into_keys().filter_map(|key| match key {
                Key::Frontend(address) => Some(address),
                _ => None,
            })),
        }
        transaction::remove_table(&mut netlink, family, TABLE)?;
    }
    Ok(frontends)
}
