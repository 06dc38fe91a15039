//! The proxy as the daemon drives it: views in, and the kernel kept in step.

use std::time::Instant;

use portolan_common::cache::View;
use portolan_common::config::{Mode, ProxyConfig};
use portolan_common::model::{Service, ServiceKey};

use crate::error::Error;
use crate::failover::{FailoverReport, Readings};
use crate::health_checks::{HealthCheckIndex, HealthChecks};
use crate::inspect::explain::{self, PortReport};
use crate::kernel::Drift;
use crate::kernel::conntrack::{self, Cleaner, StuckConnections};
use crate::kernel::nftables::inherited::InheritedRules;
use crate::meter::Meter;
use crate::modes::userspace::Userspace;
use crate::modes::{self, Dataplane, Flows, Started};
use crate::plan::planner::Planner;
use crate::plan::{Address, Change, Host, Plans};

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
    /// Only the kernel modes have flows in conntrack.
    conntrack: Option<(Cleaner, StuckConnections)>,
    readings: Readings,
    planner: Planner,
    health_checks: HealthCheckIndex,
    /// That of the last full sync. `None` at first and after a failure, when the kernel has to be read.
    host: Option<Host>,
    /// Since the last sync.
    has_drifted: bool,
    leftovers: Leftovers,
    has_tuned: bool,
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
        let (mut dataplanes, mut conntrack) = (vec![dataplane], None);
        if mode != Mode::Userspace {
            dataplanes.push(Box::new(Userspace::loopback_node_ports(config)));
            let started = Cleaner::start().and_then(|cleaner| Ok((cleaner, StuckConnections::start()?)));
            conntrack = Some(started.map_err(Error::when("cannot start cleaning up conntrack"))?);
        }
        Ok(Self {
            config: config.clone(),
            mode,
            fell_back,
            dataplanes,
            conntrack,
            readings: Readings::new(),
            planner: Planner::new(config),
            health_checks: HealthCheckIndex::default(),
            host: None,
            has_drifted: false,
            leftovers,
            has_tuned: false,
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

    /// The next [`Self::sync`] follows its settings for masquerade, local pods, NodePort addresses and failover.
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
        if let Some((cleaner, stuck)) = &self.conntrack {
            cleaner.expect(&changes);
            stuck.expect(&changes);
        }
        match (self.host.take().as_ref() == Some(&host), std::mem::take(&mut self.has_drifted)) {
            (true, false) => self.dataplanes.iter_mut().try_for_each(|dataplane| dataplane.partial_sync(&changes))?,
            (true, true) => self.put_right(&host, |dataplane, plans| dataplane.repair(&host, plans, &changes))?,
            (false, _) => self.put_right(&host, |dataplane, plans| dataplane.full_sync(&host, plans))?,
        }
        if let Some((cleaner, stuck)) = &self.conntrack {
            cleaner.committed();
            stuck.committed();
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
            (self.has_drifted, self.deferring) = (true, false);
        }
        drift
    }

    /// Reads what connections have met, if that is due, and gives the Services that the next [`Self::sync`] must take
    /// for changed: a backend of theirs is ejected, put on trial or readmitted.
    pub fn watch_backends(&mut self) -> Option<Vec<ServiceKey>> {
        self.host.as_ref().filter(|_| !self.has_drifted)?;
        let evidence = self.readings.take(&mut self.dataplanes)?;
        Some(self.planner.weigh(Instant::now(), &evidence, &self.config.failover))
    }

    pub fn failover_report(&self) -> FailoverReport {
        let mut report = self.readings.report(&self.planner);
        for dataplane in &self.dataplanes {
            report.stuck_resets += dataplane.stuck_resets();
            report.gaps.extend(dataplane.failover_gaps());
        }
        if let Some((_, stuck)) = &self.conntrack {
            report.stuck_resets += stuck.resets();
            report.gaps.extend(stuck.gap());
        }
        report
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

    pub fn meter(&self) -> std::io::Result<Meter> {
        Meter::start(self.mode, self.dataplanes.iter().filter_map(|dataplane| dataplane.relayed()).collect())
    }

    /// The Service of a frontend that a [`Meter`] has counted.
    pub fn service_at(&self, frontend: Address) -> Option<&ServiceKey> {
        self.planner.service_at(frontend)
    }

    pub fn explain(&mut self, service: &Service) -> Vec<PortReport> {
        let dns = self.host.as_ref().map_or(&[][..], |host| &host.dns);
        explain::ports(service, &self.planner, &mut *self.dataplanes[0], dns, &self.readings.ejected(&self.planner))
    }

    /// For a kernel that may have held anything.
    fn put_right(
        &mut self,
        host: &Host,
        sync: impl Fn(&mut dyn Dataplane, &Plans) -> Result<(), Error>,
    ) -> Result<(), Error> {
        // Before the rules, whose timeout policy copies these settings. Their trial has made the kernel load conntrack.
        if self.mode != Mode::Userspace && !std::mem::replace(&mut self.has_tuned, true) {
            conntrack::tune(&self.config.conntrack);
        }
        let plans = self.planner.plans();
        let outcome = self.dataplanes.iter_mut().try_for_each(|dataplane| sync(&mut **dataplane, plans));
        if let Some((cleaner, stuck)) = &self.conntrack {
            // Nobody knows what the kernel held until now, so every flow is checked.
            let all: Vec<_> = plans.values().map(|plan| Change { old: None, new: Some(plan.clone()) }).collect();
            cleaner.expect(&all);
            let gone: Vec<_> = self.dataplanes.iter_mut().flat_map(|it| it.take_withdrawn()).collect();
            cleaner.expect_gone(&gone);
            stuck.start_over(host.resets_stuck_connections, &all, &gone);
        }
        outcome
    }

    fn settle_in(&self) {
        if self.leftovers == Leftovers::Remove
            && let Err(error) = modes::clean_up_except(Some(self.mode), Flows::Remove)
        {
            tracing::warn!("cannot remove what another mode may have left: {error}");
        }
    }
}
