//! IPVS mode: a virtual server for each frontend, with a route that draws its packets to the host.
//!
//! The table of nftables mode stands in front, with other rules. It filters, refuses and masquerades, and balances the
//! few flows that a virtual server's one list of backends cannot serve rightly.

mod frontends;
mod ruleset;
mod servers;

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use portolan_common::config::ProxyConfig;
use portolan_common::model::ServiceKey;

use self::frontends::Frontends;
use crate::error::Error;
use crate::kernel::ipvs::Kernel;
use crate::kernel::routes::{FrontendRoutes, Owner};
use crate::kernel::{Drift, ipvs_link, sysctl};
use crate::modes::nftables::Nftables;
use crate::modes::unserved::Unserved;
use crate::modes::{Dataplane, periodic};
use crate::plan::failover::Evidence;
use crate::plan::{Address, Change, Host, Plan, Plans};

/// Without it nothing is masqueraded, and replies are lost.
const CONNTRACK: &str = "net/ipv4/vs/conntrack";
const SETTINGS: [(&str, u64); 4] = [
    // A new connection from a port that was used before is balanced afresh, and never sent to a draining backend.
    ("net/ipv4/vs/conn_reuse_mode", 1),
    ("net/ipv4/vs/expire_nodest_conn", 1),
    ("net/ipv4/vs/expire_quiescent_template", 1),
    ("net/ipv4/ip_forward", 1),
];
const STRICT_ARP: [(&str, u64); 2] = [("net/ipv4/conf/all/arp_ignore", 1), ("net/ipv4/conf/all/arp_announce", 2)];

pub(crate) struct Ipvs {
    strict_arp: bool,
    table: Nftables,
    frontends: Arc<Mutex<Frontends>>,
    schedulers: Unserved<Address, UnusedScheduler>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
enum UnusedScheduler {
    #[error("its scheduler is not used for {0}: {1}")]
    Unusable(Address, String),
    #[error("its scheduler is not used for {0}: nftables keeps one affinity entry for all its frontends")]
    Overruled(Address),
}

impl Ipvs {
    /// Fails, naming the part, if the kernel lacks anything that we use.
    pub fn start(config: &ProxyConfig, host: &Host) -> Result<Self, Error> {
        let mut kernel = Kernel::open().map_err(lacking("IPVS (the module ip_vs)"))?;
        let scheduler = config.ipvs.scheduler;
        kernel.try_scheduler(scheduler).map_err(lacking(&format!("the IPVS scheduler ip_vs_{scheduler}")))?;
        let table = Nftables::with_ruleset(host, ruleset::chains)?;
        let frontends = periodic::every_second(Frontends::new(kernel, &config.ipvs)?, Frontends::maintain)?;
        Ok(Self { strict_arp: config.ipvs.strict_arp, table, frontends, schedulers: Unserved::default() })
    }

    fn check_scheduler(&mut self, plan: &Plan) {
        let overruled = plan.scheduler.is_some() && needs_shared_affinity(plan);
        let fault = match self.frontends.lock().scheduler_fault(plan) {
            Some(fault) => Some(UnusedScheduler::Unusable(plan.address, fault)),
            None => overruled.then_some(UnusedScheduler::Overruled(plan.address)),
        };
        self.schedulers.set(plan.address, &plan.service, fault);
    }
}

impl Dataplane for Ipvs {
    fn full_sync(&mut self, host: &Host, plans: &Plans) -> Result<(), Error> {
        tune(self.strict_arp)?;
        let table_plans = plans.iter().map(|(address, plan)| (*address, for_table(plan))).collect();
        self.frontends.lock().full_sync(host, plans, || self.table.full_sync(host, &table_plans))?;
        self.schedulers.retain(|address| plans.contains_key(&address));
        plans.values().for_each(|plan| self.check_scheduler(plan));
        Ok(())
    }

    fn partial_sync(&mut self, changes: &[Change]) -> Result<(), Error> {
        let convert = |it: &Change| Change { old: it.old.as_ref().map(for_table), new: it.new.as_ref().map(for_table) };
        let table_changes: Vec<_> = changes.iter().map(convert).collect();
        self.frontends.lock().partial_sync(changes, || self.table.partial_sync(&table_changes))?;
        for Change { old, new } in changes {
            match new {
                Some(plan) => self.check_scheduler(plan),
                None => old.iter().for_each(|plan| self.schedulers.remove(plan.address)),
            }
        }
        Ok(())
    }

    fn drift(&mut self) -> Drift {
        self.schedulers.log();
        self.table.drift().max(self.frontends.lock().drift())
    }

    fn read_back(&mut self, frontend: Address) -> Result<Option<Vec<SocketAddr>>, Error> {
        let Some(in_table) = self.table.read_back(frontend)? else { return Ok(None) };
        let mut frontends = self.frontends.lock();
        match frontends.server_of(frontend) {
            Some(at) => frontends.read_back(at),
            None => Ok(Some(in_table)),
        }
    }

    fn unserved(&self) -> Vec<(ServiceKey, String)> {
        self.schedulers.list().chain(self.table.unserved()).chain(self.frontends.lock().unserved()).collect()
    }

    fn gather(&mut self, evidence: &mut Evidence) -> Result<(), Error> {
        self.table.gather(evidence)
    }

    fn failover_gaps(&self) -> Vec<String> {
        self.table.failover_gaps()
    }

    fn take_withdrawn(&mut self) -> Vec<Address> {
        self.table.take_withdrawn()
    }
}

/// Has the kernel load IPVS, and then sets it up.
pub(crate) fn prepare(config: &ProxyConfig) -> Result<(), Error> {
    Kernel::open().map_err(lacking("IPVS (the module ip_vs)"))?;
    tune(config.ipvs.strict_arp)
}

fn tune(strict_arp: bool) -> Result<(), Error> {
    sysctl::ensure(CONNTRACK, 1)?;
    for (key, value) in SETTINGS.into_iter().chain(STRICT_ARP.into_iter().filter(|_| strict_arp)) {
        if let Err(error) = sysctl::ensure(key, value) {
            tracing::warn!("{error}");
        }
    }
    Ok(())
}

/// IPVS keeps a client's affinity for each virtual server apart.
fn needs_shared_affinity(plan: &Plan) -> bool {
    plan.affinity.is_some() && plan.frontends.len() > 1
}

/// The table balances a plan with affinity by itself, so it is told of affinity only where IPVS would not do.
fn for_table(plan: &Arc<Plan>) -> Arc<Plan> {
    if plan.affinity.is_none() || needs_shared_affinity(plan) {
        return plan.clone();
    }
    Arc::new(Plan { affinity: None, ..Plan::clone(plan) })
}

fn lacking(part: &str) -> impl FnOnce(io::Error) -> Error {
    move |cause| {
        let problem = if cause.kind() == io::ErrorKind::NotFound { "the kernel lacks" } else { "cannot use" };
        Error { action: format!("{problem} {part}"), cause }
    }
}

/// Removes our virtual servers, routes and link. The table is left to nftables mode, to take over or to remove.
pub(crate) fn clean_up() -> Result<(), Error> {
    // Asking over netlink would load the module.
    if !Path::new("/proc/net/ip_vs").exists() {
        return Ok(());
    }
    let remove = || {
        FrontendRoutes::open(Owner::Ipvs)?.sweep()?;
        let mut kernel = Kernel::open()?;
        for server in kernel.servers()?.into_iter().filter(|server| server.ours) {
            kernel.delete_server(server.address)?;
        }
        ipvs_link::remove()
    };
    remove().map_err(Error::when("cannot remove what IPVS mode left"))
}
