//! Userspace mode: a route draws each frontend to a socket, and threads of ours relay to the backends.
//!
//! [`frontends`] keeps the sockets and routes in step with the plans. Everything else serves traffic.

mod affinity;
mod budget;
mod filter;
mod frontends;
mod listener;
mod refusal;
mod relay;
mod relayed;
mod shortfall;
mod stuck;
mod target;
mod tcp;
mod udp;
mod workers;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use portolan_common::config::{ProxyConfig, UserspaceConfig};
use portolan_common::model::ServiceKey;

use crate::error::Error;
use crate::kernel::Drift;
use crate::kernel::routes::{FrontendRoutes, Owner};
use crate::modes::{Dataplane, periodic};
use crate::plan::failover::Evidence;
use crate::plan::{Address, Change, Host, Plans};
use frontends::{Frontends, Scope};
pub(crate) use relayed::Relayed;

/// Dropping it ends its connections, and leaves its routes.
pub(crate) struct Userspace {
    config: UserspaceConfig,
    scope: Scope,
    relayed: Arc<Relayed>,
    /// `None` while there is nothing to serve.
    frontends: Option<Arc<Mutex<Frontends>>>,
}

impl Userspace {
    /// Needs no privilege, and looks at no route, as long as every frontend is a loopback address with a high port.
    pub fn start(config: &ProxyConfig) -> Result<Self, Error> {
        let mut mode = Self { scope: Scope::Everything, ..Self::loopback_node_ports(config) };
        mode.launch()?;
        Ok(mode)
    }

    /// Serves only the NodePorts of 127.0.0.1 and ::1, which the kernel modes cannot. It has no threads until the
    /// [`Host`] asks for those.
    pub fn loopback_node_ports(config: &ProxyConfig) -> Self {
        Self {
            config: config.userspace.clone(),
            scope: Scope::LoopbackNodePorts,
            relayed: Arc::default(),
            frontends: None,
        }
    }

    fn launch(&mut self) -> Result<(), Error> {
        let workers = workers::Workers::start(&self.config, self.relayed.clone());
        let workers = workers.map_err(Error::when("cannot start the userspace proxy"))?;
        self.frontends = Some(periodic::every_second(Frontends::new(workers, self.scope), Frontends::maintain)?);
        Ok(())
    }
}

impl Dataplane for Userspace {
    fn full_sync(&mut self, host: &Host, plans: &Plans) -> Result<(), Error> {
        if self.frontends.is_none() && host.node_ports_on_loopback {
            self.launch()?;
        }
        self.frontends.as_ref().map_or(Ok(()), |frontends| frontends.lock().full_sync(host, plans))
    }

    fn partial_sync(&mut self, changes: &[Change]) -> Result<(), Error> {
        self.frontends.as_ref().map_or(Ok(()), |frontends| frontends.lock().partial_sync(changes))
    }

    fn drift(&mut self) -> Drift {
        self.frontends.as_ref().map_or(Drift::None, |frontends| frontends.lock().drift())
    }

    fn read_back(&mut self, frontend: Address) -> Result<Option<Vec<SocketAddr>>, Error> {
        Ok(self.frontends.as_ref().and_then(|frontends| frontends.lock().read_back(frontend)))
    }

    fn unserved(&self) -> Vec<(ServiceKey, String)> {
        self.frontends.as_ref().map_or_else(Vec::new, |frontends| frontends.lock().unserved())
    }

    fn gather(&mut self, evidence: &mut Evidence) -> Result<(), Error> {
        self.frontends.iter().for_each(|frontends| frontends.lock().workers.shared.gather(evidence));
        Ok(())
    }

    fn relayed(&self) -> Option<Arc<Relayed>> {
        Some(self.relayed.clone())
    }

    fn stuck_resets(&self) -> u64 {
        self.frontends.as_ref().map_or(0, |frontends| frontends.lock().workers.shared.resets.load(Relaxed))
    }
}

/// Removes the mode's routes and rules.
pub(crate) fn clean_up() -> Result<(), Error> {
    let swept = FrontendRoutes::open(Owner::Userspace).and_then(|mut routes| routes.sweep());
    swept.map_err(Error::when("cannot remove the routes of userspace mode"))
}
