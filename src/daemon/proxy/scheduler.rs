//! Decides what the proxy thread does next. One batch is under way at a time, and what arrives meanwhile is merged by
//! Service into the next. A write that fails is tried again, after a pause that doubles.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use portolan_common::cache::{Generation, View};
use portolan_common::config::Config;
use portolan_common::model::ServiceKey;
use portolan_proxy::{Drift, FailoverReport, HealthChecks};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::failover_log::FailoverLog;
use super::thread::{Batch, Command, Event, ProxyThread};
use crate::daemon::part::until;
use crate::daemon::state::{Condition, DnsBinding, DnsState, ProxyState, Publisher, Subscriber};
use crate::daemon::sync::{self, Role, Update};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const DRIFT_WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Where the scheduler reports what the thread has done.
pub struct Outputs {
    pub reconciler: sync::Handle,
    pub state: Publisher<ProxyState>,
    pub health_checks: Publisher<HealthChecks>,
    pub condition: Condition,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Idle,
    Working,
    RestingUntil(Instant),
}

struct Scheduler<'a> {
    thread: &'a mut ProxyThread,
    outputs: &'a Outputs,
    config: Arc<Config>,
    /// Whether the DNS Service is left to its pods, so that the proxy serves it like any other.
    dns_declined: bool,
    phase: Phase,
    /// `None` until the first update.
    latest: Option<(View, Generation)>,
    /// `Some` if a batch is due, even one with no Service in it.
    queued: Option<HashSet<ServiceKey>>,
    failures: u32,
    last_drift_warning: Option<Instant>,
    failover_log: FailoverLog,
}

/// Keeps the kernel in step with the reconciler's updates. Returns only if the thread has ended.
pub async fn run(
    thread: &mut ProxyThread,
    mut config: Subscriber<Arc<Config>>,
    mut dns: Subscriber<DnsState>,
    outputs: &Outputs,
) -> anyhow::Result<()> {
    let (sender, mut updates) = mpsc::unbounded_channel();
    outputs.reconciler.set_role(Role::Proxy(sender));
    let mut scheduler = Scheduler {
        thread,
        outputs,
        config: config.get(),
        dns_declined: dns.latest().declined.is_some(),
        phase: Phase::Idle,
        latest: None,
        queued: None,
        failures: 0,
        last_drift_warning: None,
        failover_log: FailoverLog::default(),
    };
    scheduler.reconfigure(config.latest());
    loop {
        let rest_until = if let Phase::RestingUntil(instant) = scheduler.phase { Some(instant) } else { None };
        tokio::select! {
            Some(update) = updates.recv() => scheduler.merge(update),
            event = scheduler.thread.next_event() => match event? {
                Event::Synced { generation, took, outcome } => scheduler.finish(generation, took, outcome),
                Event::Drifted(drift) => scheduler.repair(drift),
                Event::Failover { stale, report } => scheduler.fail_over(stale, report),
            },
            () = config.changed() => scheduler.reconfigure(config.get()),
            () = dns.changed() => scheduler.set_dns_declined(dns.read(|dns| dns.declined.is_some())),
            () = until(rest_until) => scheduler.phase = Phase::Idle,
        }
        while let Ok(update) = updates.try_recv() {
            scheduler.merge(update);
        }
        scheduler.dispatch();
    }
}

impl Scheduler<'_> {
    fn queue(&mut self, changed: impl IntoIterator<Item = ServiceKey>) {
        self.queued.get_or_insert_default().extend(changed);
    }

    fn merge(&mut self, Update { view, changed, generation }: Update) {
        self.latest = Some((view, generation));
        self.queue(changed);
    }

    fn reconfigure(&mut self, config: Arc<Config>) {
        self.thread.send(Command::Reconfigure(Box::new(config.proxy.clone())));
        self.config = config;
        self.queue([]);
    }

    fn set_dns_declined(&mut self, declined: bool) {
        if std::mem::replace(&mut self.dns_declined, declined) != declined {
            self.queue([]);
        }
    }

    /// Sends what is queued, if the thread can take it.
    fn dispatch(&mut self) {
        let (Phase::Idle, Some((view, generation))) = (self.phase, &self.latest) else { return };
        let Some(changed) = self.queued.take() else { return };
        self.phase = Phase::Working;
        self.outputs.state.update(|state| {
            state.queued_since.get_or_insert_with(Instant::now);
            (state.busy, state.last_queued) = (true, Some(Timestamp::now()));
        });
        let dns = &self.config.dns;
        let dns = if self.dns_declined { Vec::new() } else { DnsBinding::find(dns, view).frontends(dns.port) };
        let changed = changed.into_iter().collect();
        self.thread.send(Command::Sync(Batch { view: view.clone(), changed, dns, generation: *generation }));
    }

    fn repair(&mut self, drift: Drift) {
        if drift == Drift::Seen {
            self.outputs.state.update(|state| state.drift_repairs += 1);
            if self.last_drift_warning.is_none_or(|last| last.elapsed() > DRIFT_WARNING_INTERVAL) {
                tracing::warn!("another program has changed our rules or routes: repairing them");
                self.last_drift_warning = Some(Instant::now());
            }
            // Whatever refused our last write may be what has just changed.
            if self.phase != Phase::Working {
                self.phase = Phase::Idle;
            }
        }
        self.queue([]);
    }

    fn fail_over(&mut self, stale: Vec<ServiceKey>, report: FailoverReport) {
        self.outputs.state.update(|state| {
            self.failover_log.note(&state.failover, &report, Instant::now());
            state.failover = report;
        });
        if !stale.is_empty() {
            self.queue(stale);
        }
    }

    fn finish(
        &mut self,
        generation: Generation,
        took: Duration,
        outcome: Result<Option<HealthChecks>, portolan_proxy::Error>,
    ) {
        let Outputs { reconciler, state, health_checks, condition } = self.outputs;
        state.update(|state| {
            (state.busy, state.is_failing) = (false, outcome.is_err());
            state.takes_traffic |= outcome.is_ok();
            state.sync_durations.observe(took);
        });
        match outcome {
            Ok(changed_checks) => {
                if std::mem::take(&mut self.failures) > 0 {
                    tracing::info!("the proxy is in step again");
                }
                self.phase = Phase::Idle;
                state.update(|state| (state.last_programmed, state.queued_since) = (Some(Timestamp::now()), None));
                if let Some(checks) = changed_checks {
                    health_checks.update(|old| *old = checks);
                }
                reconciler.programmed(generation);
                condition.met();
            }
            Err(error) => {
                if condition.unmet(error.to_string()) {
                    tracing::warn!("{error}; trying again");
                }
                let pause = FIRST_PAUSE.saturating_mul(1 << self.failures.min(16)).min(LONGEST_PAUSE);
                self.phase = Phase::RestingUntil(Instant::now() + pause);
                self.failures += 1;
                state.update(|state| state.sync_failures += 1);
                self.queue([]);
            }
        }
    }
}

#[cfg(test)]
mod tests;
