//! Keeps a virtual server and a route for each frontend.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use portolan_common::config::{IpvsConfig, Scheduler};
use portolan_common::model::{Protocol, ServiceKey};

use super::servers::Servers;
use crate::error::Error;
use crate::kernel::ipvs::{Kernel, Settings};
use crate::kernel::routes::{FrontendRoutes, HostAddresses, KUBE_IPVS_LINK, LOOPBACK_INDEX, Owner, Reach};
use crate::kernel::{Drift, ipvs_link};
use crate::modes::unserved::Unserved;
use crate::plan::{Address, Change, Frontend, FrontendKind, Host, Plan, Plans};

/// How long one round of periodic work may keep changes waiting.
const REAPING_TIME: Duration = Duration::from_millis(5);

pub(super) struct Frontends {
    config: IpvsConfig,
    servers: Servers,
    routes: FrontendRoutes,
    /// `None` unless the last write worked, since periodic work must not build on half of one.
    host: Option<Host>,
    addresses: HostAddresses,
    /// By the address of each frontend.
    plans: Plans,
    /// Whether the kernel has each scheduler that an annotation has named.
    schedulers: HashMap<&'static str, bool>,
    to_reap: Vec<Address>,
    unrouted: Unserved<Address, Unrouted>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
enum Unrouted {
    #[error("{0}")]
    Refused(String),
}

impl Frontends {
    pub fn new(kernel: Kernel, config: &IpvsConfig) -> Result<Self, Error> {
        Ok(Self {
            config: config.clone(),
            servers: Servers::new(kernel),
            routes: FrontendRoutes::open(Owner::Ipvs).map_err(Error::when("cannot open a routing socket"))?,
            host: None,
            addresses: HostAddresses::default(),
            plans: Plans::default(),
            schedulers: HashMap::default(),
            to_reap: Vec::new(),
            unrouted: Unserved::default(),
        })
    }

    /// `write_table` is called at the right point, as it is by [`Self::apply`].
    pub fn full_sync(
        &mut self,
        host: &Host,
        plans: &Plans,
        write_table: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.host = None;
        self.servers.kernel.set_timeouts(&self.config).map_err(Error::when("cannot set IPVS's timeouts"))?;
        self.addresses = HostAddresses::read(host)?;
        self.plans.clear();
        self.routes.forget();
        self.routes.move_to(link_for_routes()).map_err(Error::when("cannot move the routes of Services"))?;
        let places = frontends(plans.values()).flat_map(|(_, frontend)| self.addresses.places(frontend));
        let wanted: HashSet<_> = places.collect();
        let excluded = |at: Address| self.config.exclude_cidrs.iter().any(|range| range.contains(&at.ip));
        self.servers.read(|at| wanted.contains(&at) || !excluded(at))?;

        self.put(plans.values(), write_table)?;
        self.servers.refused.retain(|at| wanted.contains(&at));
        self.unrouted.retain(|frontend| self.plans.contains_key(&frontend));
        let unwanted: Vec<_> = self.servers.addresses().filter(|at| !wanted.contains(at)).collect();
        unwanted.into_iter().try_for_each(|at| self.servers.delete(at))?;
        self.routes.sweep().map_err(Error::when("cannot remove stale routes"))?;
        self.host = Some(host.clone());
        Ok(())
    }

    pub fn partial_sync(
        &mut self,
        changes: &[Change],
        write_table: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let host = self.host.take();
        let old = frontends(changes.iter().flat_map(|change| &change.old));
        for (_, frontend) in old.clone() {
            self.plans.remove(&frontend.address);
        }
        self.put(changes.iter().flat_map(|change| &change.new), write_table)?;
        for (_, frontend) in old {
            if self.plans.contains_key(&frontend.address) {
                continue;
            }
            self.unrouted.remove(frontend.address);
            self.route(frontend.address, None)?;
            for at in Vec::from_iter(self.addresses.places(frontend)) {
                match self.user_of(at) {
                    Some((plan, other)) => self.put_servers(&plan, other)?,
                    None => self.servers.delete(at)?,
                }
            }
        }
        self.host = host;
        Ok(())
    }

    pub fn drift(&mut self) -> Drift {
        self.servers.refused.log();
        self.unrouted.log();
        // After a failure, an adoption is due anyway.
        let servers = if self.host.is_some() { self.servers.audit() } else { Drift::None };
        servers.max(self.routes.drift())
    }

    pub fn unserved(&self) -> impl Iterator<Item = (ServiceKey, String)> {
        self.servers.refused.list().chain(self.unrouted.list())
    }

    /// The first virtual server of a frontend. `None` if it needs none.
    pub fn server_of(&self, frontend: Address) -> Option<Address> {
        let frontend = self.plans.get(&frontend)?.frontends.iter().find(|it| it.address == frontend)?;
        self.addresses.places(*frontend).find(|at| !at.ip.is_loopback())
    }

    pub fn read_back(&mut self, at: Address) -> Result<Option<Vec<SocketAddr>>, Error> {
        self.servers.read_back(at)
    }

    /// Follows the host's addresses, and finishes drains.
    pub fn maintain(&mut self) -> Result<(), Error> {
        let Some(host) = self.host.clone() else { return Ok(()) };
        if HostAddresses::read(&host)? != self.addresses {
            let plans: Plans = self.plans.values().map(|plan| (plan.address, plan.clone())).collect();
            return self.full_sync(&host, &plans, || Ok(())).inspect_err(|_| {
                // Nobody else knows of this failure, so the next round must try again.
                self.plans = frontends(plans.values()).map(|(plan, it)| (it.address, plan.clone())).collect();
                (self.host, self.addresses) = (Some(host.clone()), HostAddresses::default());
            });
        }
        if self.to_reap.is_empty() {
            self.to_reap.extend(self.servers.draining());
        }
        let started = Instant::now();
        while started.elapsed() < REAPING_TIME
            && let Some(at) = self.to_reap.pop()
        {
            self.servers.reap(at)?;
        }
        Ok(())
    }

    /// The table hands flows to virtual servers, so those come first. It also checks source ranges, so external
    /// addresses are drawn in last.
    fn put<'a>(
        &mut self,
        plans: impl Iterator<Item = &'a Arc<Plan>> + Clone,
        write_table: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.plans.extend(frontends(plans.clone()).map(|(plan, frontend)| (frontend.address, plan.clone())));
        let mut external = Vec::new();
        for (plan, frontend) in frontends(plans) {
            self.put_servers(plan, frontend)?;
            match self.addresses.reach(&frontend) {
                // The table could not refuse this host's UDP or SCTP: the error would come from an address not its own.
                Some(Reach::Port) if plan.refuses() && frontend.address.protocol != Protocol::Tcp => {
                    self.route_for(plan, frontend.address, None)?;
                }
                Some(Reach::Port) => external.push((plan, frontend.address)),
                reach => self.route_for(plan, frontend.address, reach)?,
            }
        }
        write_table()?;
        external.into_iter().try_for_each(|(plan, frontend)| self.route_for(plan, frontend, Some(Reach::Port)))
    }

    fn put_servers(&mut self, plan: &Plan, frontend: Frontend) -> Result<(), Error> {
        let settings = Settings { scheduler: self.scheduler(plan), persistence: plan.affinity };
        for at in self.addresses.places(frontend) {
            // As in the table, an external address that is the node's own beats a NodePort of the same number.
            let shadowed = frontend.kind == FrontendKind::NodePort && self.plans.contains_key(&at);
            if !shadowed && !at.ip.is_loopback() {
                self.servers.put(at, settings, plan.backends(frontend.policy), plan)?;
            }
        }
        Ok(())
    }

    /// The frontend that is served at an address.
    fn user_of(&self, at: Address) -> Option<(Arc<Plan>, Frontend)> {
        [at, Address { ip: at.family().unspecified(), ..at }].into_iter().find_map(|address| {
            let plan = self.plans.get(&address)?;
            let frontend = *plan.frontends.iter().find(|frontend| frontend.address == address)?;
            self.addresses.places(frontend).any(|place| place == at).then(|| (plan.clone(), frontend))
        })
    }

    fn scheduler(&mut self, plan: &Plan) -> Scheduler {
        let asked = plan.scheduler.as_deref().and_then(|name| name.parse::<Scheduler>().ok());
        let usable = |scheduler: &Scheduler| {
            let trial = || self.servers.kernel.try_scheduler(*scheduler).is_ok();
            *self.schedulers.entry(scheduler.name()).or_insert_with(trial)
        };
        asked.filter(usable).unwrap_or(self.config.scheduler)
    }

    /// Why the scheduler that a Service asks for is not the one in use.
    pub fn scheduler_fault(&self, plan: &Plan) -> Option<String> {
        match plan.scheduler.as_deref()?.parse::<Scheduler>() {
            Ok(asked) if self.schedulers.get(asked.name()) == Some(&true) => None,
            Ok(asked) => Some(format!("the kernel lacks the module ip_vs_{asked}")),
            Err(fault) => Some(fault),
        }
    }

    /// A kernel without IPv6 or policy routing fails only the Services that need those.
    fn route_for(&mut self, plan: &Plan, frontend: Address, reach: Option<Reach>) -> Result<(), Error> {
        use libc::{EACCES, EAFNOSUPPORT, EINVAL, EOPNOTSUPP};
        let refusal = match self.route(frontend, reach) {
            Err(error) if matches!(error.cause.raw_os_error(), Some(EACCES | EAFNOSUPPORT | EINVAL | EOPNOTSUPP)) => {
                Some(Unrouted::Refused(error.to_string()))
            }
            outcome => outcome.map(|()| None)?,
        };
        self.unrouted.set(frontend, &plan.service, refusal);
        Ok(())
    }

    fn route(&mut self, frontend: Address, reach: Option<Reach>) -> Result<(), Error> {
        let outcome = match reach {
            Some(reach) => self.routes.draw(frontend, reach, &self.addresses),
            None => self.routes.release(frontend),
        };
        outcome.map_err(|cause| Error { action: format!("cannot write the route for {frontend}"), cause })
    }
}

fn link_for_routes() -> u32 {
    ipvs_link::ensure().unwrap_or_else(|cause| {
        tracing::warn!(
            "cannot set up the dummy link {KUBE_IPVS_LINK}: {cause}. Without it, Calico applies no ingress policy to \
             the traffic of Services: load the module dummy, or use nftables mode"
        );
        LOOPBACK_INDEX
    })
}

fn frontends<'a>(
    plans: impl Iterator<Item = &'a Arc<Plan>> + Clone,
) -> impl Iterator<Item = (&'a Arc<Plan>, Frontend)> + Clone {
    plans.flat_map(|plan| plan.frontends.iter().map(move |frontend| (plan, *frontend)))
}
