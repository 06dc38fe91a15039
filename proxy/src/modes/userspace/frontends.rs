//! Keeps a socket and a route for each frontend, and tries again those that failed.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use portolan_common::model::{Protocol, ServiceKey, TrafficPolicy};

use super::listener::{Listener, Role};
use super::shortfall::{Shortfall, TURNED_AWAY, Trouble};
use super::target::Target;
use super::workers::Workers;
use crate::error::Error;
use crate::kernel::Drift;
use crate::kernel::routes::{FrontendRoutes, HostAddresses, Owner, Reach};
use crate::modes::unserved::Unserved;
use crate::plan::{Address, Change, Frontend, FrontendKind, Host, LocalPods, Plan, Plans, merged};

/// For this long after the start, what failed is tried again ten times a second.
const EAGER_RETRIES: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    Everything,
    LoopbackNodePorts,
}

pub(super) struct Frontends {
    scope: Scope,
    /// `None` before the first adoption.
    host: Option<Host>,
    addresses: HostAddresses,
    insiders: Arc<[IpNet]>,
    slots: HashMap<Address, Slot>,
    /// ClusterIP frontends that are gone, but whose open connections need the route. Each of those holds the target.
    lingering: Vec<(Address, Weak<ArcSwap<Target>>)>,
    /// The frontends to try again.
    troubled: Unserved<Address, Trouble>,
    shortfalls: Unserved<Address, Shortfall>,
    /// The room for connections that was last logged.
    promised: Option<usize>,
    /// `None` until a frontend needs a route.
    routes: Option<FrontendRoutes>,
    /// Whether routes may be left from an earlier daemon or state.
    unswept: bool,
    /// The first failure that is not one Service's own.
    failure: Option<Error>,
    started: Instant,
    pub workers: Workers,
}

struct Slot {
    target: Arc<ArcSwap<Target>>,
    listeners: Vec<Listener>,
    shortfall: Option<Shortfall>,
}

impl Frontends {
    pub fn new(workers: Workers, scope: Scope) -> Self {
        Self {
            scope,
            host: None,
            addresses: HostAddresses::default(),
            insiders: Arc::default(),
            slots: HashMap::default(),
            lingering: Vec::new(),
            troubled: Unserved::default(),
            shortfalls: Unserved::default(),
            promised: None,
            routes: None,
            unswept: true,
            failure: None,
            started: Instant::now(),
            workers,
        }
    }

    pub fn full_sync(&mut self, host: &Host, plans: &Plans) -> Result<(), Error> {
        let addresses = HostAddresses::read(host)?;
        self.host = Some(host.clone());
        self.workers.shared.follow(host);
        self.start_over(addresses, plans.values())
    }

    pub fn partial_sync(&mut self, changes: &[Change]) -> Result<(), Error> {
        let old = changes.iter().flat_map(|change| &change.old).flat_map(|plan| &plan.frontends);
        self.replace(old.map(|frontend| frontend.address), changes.iter().flat_map(|change| &change.new))
    }

    pub fn drift(&mut self) -> Drift {
        // The daemon that we replace may be just about to close its sockets.
        if self.started.elapsed() < EAGER_RETRIES {
            self.retry();
        }
        self.log();
        self.routes.as_mut().map_or(Drift::None, FrontendRoutes::drift)
    }

    /// The backends that the frontend's sockets use now. `None` if it is not served.
    pub fn read_back(&self, frontend: Address) -> Option<Vec<SocketAddr>> {
        let slot = self.slots.get(&frontend).filter(|_| !self.troubled.contains(frontend))?;
        let target = slot.target.load();
        let backends = target.plan.backends(target.frontend.policy).iter().map(|backend| backend.socket());
        (target.plan.refuses() || !slot.listeners.is_empty()).then(|| backends.collect())
    }

    pub fn unserved(&self) -> Vec<(ServiceKey, String)> {
        let turned_away = self.workers.shared.turned_away.iter().map(|it| (it.key().clone(), TURNED_AWAY.into()));
        self.troubled.list().chain(self.shortfalls.list()).chain(turned_away).collect()
    }

    fn log(&mut self) {
        self.troubled.log();
        self.shortfalls.log();
        let (listeners, room) = self.workers.shared.budget.room();
        let is_news = self.promised.is_none_or(|promised| promised.abs_diff(room) > promised / 4);
        if is_news && self.host.is_some() && self.scope == Scope::Everything {
            self.promised = Some(room);
            tracing::info!(
                "userspace mode may open {} files. Beside its {listeners} listeners, it has room for {room} TCP \
                 connections and {} UDP sessions",
                self.workers.files,
                self.workers.shared.sessions.limit,
            );
        }
    }

    /// Follows the host's addresses, and tries again what failed.
    pub fn maintain(&mut self) -> Result<(), Error> {
        let Some(host) = &self.host else { return Ok(()) };
        let addresses = HostAddresses::read(host)?;
        if addresses != self.addresses {
            let plans = self.slots.values().map(|slot| slot.target.load().plan.clone());
            let plans: Plans = plans.map(|plan| (plan.address, plan)).collect();
            return self.start_over(addresses, plans.values());
        }
        self.retry();
        let ended = self.lingering.extract_if(.., |(_, target)| target.strong_count() == 0);
        let ended = ended.map(|(frontend, _)| frontend).collect();
        self.release(ended);
        self.finish()
    }

    fn retry(&mut self) {
        for frontend in Vec::from_iter(self.troubled.keys()) {
            self.settle(frontend);
        }
    }

    /// Trusts nothing that it remembers of the kernel. Sockets that are right stay open.
    fn start_over<'a>(
        &mut self,
        addresses: HostAddresses,
        plans: impl Iterator<Item = &'a Arc<Plan>> + Clone,
    ) -> Result<(), Error> {
        let mut insiders: Vec<_> = addresses.own.iter().copied().map(IpNet::from).collect();
        if let Some(LocalPods::Ranges(pods)) = self.host.as_ref().map(|host| &host.local_pods) {
            insiders.extend(pods);
        }
        (self.insiders, self.addresses, self.unswept) = (merged(&insiders).into(), addresses, true);
        self.routes.iter_mut().for_each(FrontendRoutes::forget);
        for (frontend, target) in self.lingering.clone() {
            let reach = target.upgrade().and_then(|target| self.addresses.reach(&target.load().frontend));
            // At worst, the connections of a Service that is gone are lost.
            let _ = self.route(frontend, reach);
        }
        self.replace(Vec::from_iter(self.slots.keys().copied()).into_iter(), plans)
    }

    fn replace<'a>(
        &mut self,
        old: impl Iterator<Item = Address>,
        new: impl Iterator<Item = &'a Arc<Plan>> + Clone,
    ) -> Result<(), Error> {
        let scope = self.scope;
        let wanted = new.flat_map(|plan| plan.frontends.iter().map(move |frontend| (plan, *frontend)));
        let wanted = wanted.filter(|(_, it)| scope == Scope::Everything || it.kind == FrontendKind::NodePort);
        let staying: HashSet<_> = wanted.clone().map(|(_, frontend)| frontend.address).collect();
        let leaving: Vec<_> = old.filter(|frontend| !staying.contains(frontend)).collect();
        for frontend in &leaving {
            self.troubled.remove(*frontend);
            self.shortfalls.remove(*frontend);
            if let Some(Slot { target, listeners, .. }) = self.slots.remove(frontend) {
                listeners.into_iter().for_each(|listener| listener.close(&self.workers));
                target.store(Arc::new(target.load().withdrawn()));
                if Arc::strong_count(&target) > 1 && target.load().frontend.kind == FrontendKind::ClusterIp {
                    self.lingering.push((*frontend, Arc::downgrade(&target)));
                }
            }
        }
        for (plan, frontend) in wanted {
            self.retarget(plan, frontend);
            self.settle(frontend.address);
        }
        // Last, so that a ClusterIP whose port changed keeps its route throughout.
        self.release(leaving);
        self.finish()
    }

    /// Removes the routes of those that nothing needs any longer.
    fn release(&mut self, frontends: Vec<Address>) {
        let lingering: HashSet<_> = self.lingering.iter().map(|(frontend, _)| *frontend).collect();
        for frontend in frontends.into_iter().filter(|frontend| !lingering.contains(frontend)) {
            if !self.slots.contains_key(&frontend)
                && let Err(cause) = self.route(frontend, None)
            {
                self.failure.get_or_insert(Error { action: format!("cannot remove the route to {frontend}"), cause });
            }
        }
    }

    fn finish(&mut self) -> Result<(), Error> {
        let failure = self.failure.take();
        if let Some(routes) = self.routes.as_mut().filter(|_| self.unswept) {
            routes.sweep().map_err(Error::when("cannot remove stale routes"))?;
            self.unswept = false;
        }
        failure.map_or(Ok(()), Err)
    }

    fn retarget(&mut self, plan: &Arc<Plan>, frontend: Frontend) {
        let shortfall = self.shortfall(plan, frontend);
        let target = Arc::new(Target::new(plan.clone(), frontend, self.insiders.clone()));
        let slot = self.slots.entry(frontend.address).or_insert_with(|| Slot {
            target: Arc::new(ArcSwap::new(target.clone())),
            listeners: Vec::new(),
            shortfall: None,
        });
        if slot.target.swap(target.clone()).admitted != target.admitted {
            slot.listeners.iter().for_each(|listener| listener.admit(&target));
        }
        slot.shortfall = shortfall;
        self.shortfalls.set(frontend.address, &plan.service, shortfall);
    }

    fn shortfall(&self, plan: &Plan, frontend: Frontend) -> Option<Shortfall> {
        let external = frontend.kind != FrontendKind::ClusterIp;
        if frontend.address.protocol == Protocol::Sctp {
            Some(if self.scope == Scope::Everything { Shortfall::Sctp } else { Shortfall::SctpOnLoopback })
        } else if external && plan.keeps(frontend.address.socket()) {
            Some(Shortfall::OwnBackend(frontend.address))
        } else if external && frontend.policy == TrafficPolicy::Local && self.scope == Scope::Everything {
            let by_range = self.host.as_ref().is_some_and(|host| matches!(host.local_pods, LocalPods::Ranges(_)));
            Some(if by_range { Shortfall::HiddenClients } else { Shortfall::HiddenClientsAndPods })
        } else {
            None
        }
    }

    /// Opens and closes what the frontend's target asks for, and notes whether that worked.
    fn settle(&mut self, frontend: Address) {
        let Some(target) = self.slots.get(&frontend).map(|slot| slot.target.load_full()) else { return };
        let trouble = self.try_settle(&target).err();
        self.troubled.set(frontend, &target.plan.service, trouble);
    }

    fn try_settle(&mut self, target: &Target) -> Result<(), Trouble> {
        let address = target.frontend.address;
        let Some(slot) = self.slots.get_mut(&address) else { return Ok(()) };
        let served =
            !matches!(slot.shortfall, Some(Shortfall::Sctp | Shortfall::SctpOnLoopback | Shortfall::OwnBackend(_)));
        let reach = self.addresses.reach(&target.frontend).filter(|reach| served || *reach == Reach::Address);
        let role = match (target.plan.refuses(), reach == Some(Reach::Port) && address.ip.is_ipv4()) {
            _ if !served => None,
            (false, false) => Some(Role::Relay),
            (false, true) => Some(Role::RelayTransparently),
            (true, true) => Some(Role::Refuse),
            (true, false) => None,
        };
        let in_scope = |at: &Address| self.scope == Scope::Everything || at.ip.is_loopback();
        let mut wanted: Vec<_> = self.addresses.places(target.frontend).filter(in_scope).collect();

        let unwanted = |listener: &mut Listener| Some(listener.role) != role || !wanted.contains(&listener.address);
        slot.listeners.extract_if(.., unwanted).for_each(|listener| listener.close(&self.workers));
        wanted.retain(|at| slot.listeners.iter().all(|listener| listener.address != *at));
        let mut bound = Ok(());
        if let Some(role) = role {
            slot.listeners.reserve_exact(wanted.len());
            for at in wanted {
                match Listener::open(at, role, &slot.target, &self.workers) {
                    Ok(listener) => slot.listeners.push(listener),
                    Err(cause) => bound = Err(Trouble::listening(at, &cause)),
                }
            }
        }

        // An external address that we cannot serve is better left to whoever else may.
        let reach = reach.filter(|reach| bound.is_ok() || *reach == Reach::Address);
        if let Err(cause) = self.route(address, reach) {
            if cause.raw_os_error() == Some(libc::EPERM) {
                let action = format!("cannot route {address} to this host without NET_ADMIN");
                self.failure.get_or_insert_with(|| Error::when(action)(cause.kind()));
            }
            return Err(Trouble::Route(address, cause.to_string()));
        }
        bound
    }

    fn route(&mut self, frontend: Address, reach: Option<Reach>) -> io::Result<()> {
        match (&mut self.routes, reach) {
            (None, None) => Ok(()),
            (Some(routes), None) => routes.release(frontend),
            (Some(routes), Some(reach)) => routes.draw(frontend, reach, &self.addresses),
            (routes @ None, Some(reach)) => {
                routes.insert(FrontendRoutes::open(Owner::Userspace)?).draw(frontend, reach, &self.addresses)
            }
        }
    }
}
