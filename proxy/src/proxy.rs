//! The proxy as the daemon drives it: views in, and the kernel kept in step.

use portolan_common::cache::View;
use portolan_common::config::{Mode, ProxyConfig};
use portolan_common::model::{Service, ServiceKey};

use crate::error::Error;
use crate::health_checks::{HealthCheckIndex, HealthChecks};
use crate::inspect::explain::{self, PortReport};
use crate::kernel::Drift;
use crate::kernel::conntrack::{self, Cleaner};
use crate::kernel::nftables::inherited::InheritedRules;
use crate::modes::userspace::Userspace;
use crate::modes::{self, Dataplane, Flows, Started};
use crate::plan::planner::Planner;
use crate::plan::{Address, Change, Host};

/// What to do about the rules and routes of other modes, once this one works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leftovers {
    Remove,
    /// They may be another daemon's.
    Keep,
}

/// Every call blocks, for as long as the kernel takes.
pub struct Proxy {
    config: ProxyConfig,
    mode: Mode,
    fell_back: Option<String>,
    /// The mode's own, and beside a kernel mode a second one for NodePorts on loopback.
    dataplanes: Vec<Box<dyn Dataplane>>,
    cleaner: Option<Cleaner>,
    planner: Planner,
    health_checks: HealthCheckIndex,
    /// That of the last full sync. `None` at first and after a failure, when the kernel has to be read.
    host: Option<Host>,
    leftovers: Leftovers,
    has_worked: bool,
    /// The view is from the state file, and the kernel has rules that may be newer.
    deferring: bool,
    inherited: InheritedRules,
}

impl Proxy {
    /// Chooses the mode. Nothing is written before [`Self::sync`].
    pub fn start(config: &ProxyConfig, leftovers: Leftovers) -> Result<Self, Error> {
        let Started { mode, dataplane, fell_back } =
            modes::start(config, &Host::new(config, &View::default(), Vec::new()))?;
        let (mut dataplanes, mut cleaner) = (vec![dataplane], None);
        if mode != Mode::Userspace {
            dataplanes.push(Box::new(Userspace::loopback_node_ports(config)));
            cleaner = Some(Cleaner::start().map_err(Error::when("cannot start cleaning up conntrack"))?);
        }
        Ok(Self {
            config: config.clone(),
            mode,
            fell_back,
            dataplanes,
            cleaner,
            planner: Planner::new(config),
            health_checks: HealthCheckIndex::default(),
            host: None,
            leftovers,
            has_worked: false,
            deferring: false,
            inherited: InheritedRules::default(),
        })
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Why the mode is not the first choice, if it is not.
    pub fn fell_back(&self) -> Option<&str> {
        self.fell_back.as_deref()
    }

    /// The next [`Self::sync`] follows its settings for masquerade, local pods and NodePort addresses.
    pub fn reconfigure(&mut self, config: &ProxyConfig) {
        self.config = config.clone();
    }

    /// Programs `view`, in which the `changed` Services differ from the view before. `dns` lists where our DNS
    /// listens. After an error nothing is lost: the next call repairs whatever is missing.
    ///
    /// Gives the health checks, if they changed.
    pub fn sync(
        &mut self,
        view: &View,
        changed: Vec<ServiceKey>,
        dns: Vec<Address>,
    ) -> Result<Option<HealthChecks>, Error> {
        self.health_checks.update(view, &changed);
        let dns_services = self.planner.set_own_dns(&dns);
        let changes = self.planner.update(view, changed.into_iter().chain(dns_services));
        let host = Host::new(&self.config, view, dns);
        self.deferring = !view.is_live() && !self.has_worked && self.inherits_rules();
        if self.deferring {
            return Ok(self.health_checks.take_changed(&host));
        }
        if let Some(cleaner) = &self.cleaner {
            cleaner.expect(&changes);
        }
        if self.host.take().as_ref() == Some(&host) {
            self.dataplanes.iter_mut().try_for_each(|dataplane| dataplane.partial_sync(&changes))?;
        } else {
            self.full_sync(&host)?;
        }
        if let Some(cleaner) = &self.cleaner {
            cleaner.committed();
        }
        if !std::mem::replace(&mut self.has_worked, true) {
            self.settle_in();
        }
        Ok(self.health_checks.take_changed(self.host.insert(host)))
    }

    /// Whether another program has changed our rules. Unless it has not, the next [`Self::sync`] repairs them.
    pub fn drift(&mut self) -> Drift {
        let drift = match self.deferring {
            true if self.inherited.exist() => Drift::None,
            true => Drift::Seen,
            false => self.dataplanes.iter_mut().map(|dataplane| dataplane.drift()).max().unwrap_or(Drift::None),
        };
        if drift != Drift::None {
            (self.host, self.deferring) = (None, false);
        }
        drift
    }

    /// Each Service that does not get an address which it asks for, and why.
    pub fn conflicts(&self) -> Vec<(ServiceKey, String)> {
        self.planner.conflicts().map(|(service, cause)| (service.clone(), cause)).collect()
    }

    /// Whether rules that an earlier daemon wrote since the host started carry this mode's traffic.
    pub fn inherits_rules(&mut self) -> bool {
        self.mode != Mode::Userspace && self.inherited.exist()
    }

    /// The [`Self::conflicts`], and each Service that the mode does not serve in full, with why.
    pub fn problems(&self) -> Vec<(ServiceKey, String)> {
        let mut problems = self.conflicts();
        problems.extend(self.dataplanes.iter().flat_map(|dataplane| dataplane.unserved()));
        // Several frontends of a Service may have the same one.
        problems.sort_unstable();
        problems.dedup();
        problems
    }

    pub fn explain(&mut self, service: &Service) -> Vec<PortReport> {
        let dns = self.host.as_ref().map_or(&[][..], |host| &host.dns);
        explain::ports(service, &self.planner, &mut *self.dataplanes[0], dns)
    }

    fn full_sync(&mut self, host: &Host) -> Result<(), Error> {
        let plans = self.planner.plans();
        let outcome = self.dataplanes.iter_mut().try_for_each(|dataplane| dataplane.full_sync(host, plans));
        if let Some(cleaner) = &self.cleaner {
            // Nobody knows what the kernel held until now, so every flow is checked.
            let all: Vec<_> = plans.values().map(|plan| Change { old: None, new: Some(plan.clone()) }).collect();
            cleaner.expect(&all);
            cleaner.expect_gone(self.dataplanes.iter_mut().flat_map(|it| it.take_withdrawn()).collect());
        }
        outcome
    }

    fn settle_in(&self) {
        // Only now, because the settings exist only once rules have made the kernel load conntrack.
        if self.mode != Mode::Userspace {
            conntrack::tune(&self.config.conntrack);
        }
        if self.leftovers == Leftovers::Remove
            && let Err(error) = modes::clean_up_except(Some(self.mode), Flows::Remove)
        {
            tracing::warn!("cannot remove what another mode may have left: {error}");
        }
    }
}
