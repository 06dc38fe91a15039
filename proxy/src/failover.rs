//! Paces the reading of what connections have met, and reports what has come of it.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::error::Error;
use crate::kernel::cpu_time;
use crate::modes::Dataplane;
use crate::plan::failover::{Ejection, Evidence};
use crate::plan::planner::Planner;

const PERIOD: Duration = Duration::from_millis(200);
/// With very many backends in use, the thread rests this many times as long as a reading takes.
const REST: u32 = 20;
const MAX_LISTED: usize = 1000;

/// What has been done about dead backends on this node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FailoverReport {
    pub ejected_count: usize,
    /// The first thousand, by Service.
    pub ejected: Vec<Ejection>,
    pub ejections: u64,
    pub readmissions: u64,
    /// Established connections that were reset, because their backend had left and did not answer.
    pub stuck_resets: u64,
    /// What does not work here, and why.
    pub gaps: Vec<String>,
}

pub(crate) struct Readings {
    due: Instant,
    /// Why the last one failed.
    pub fault: Option<Error>,
    /// One moment on both clocks, so that an ejection's time of day does not waver.
    epoch: (Instant, Timestamp),
}

impl Readings {
    pub fn new() -> Self {
        Self { due: Instant::now(), fault: None, epoch: (Instant::now(), Timestamp::now()) }
    }

    /// `None` if none is due. A mode that cannot be read has nothing in it.
    pub fn take(&mut self, dataplanes: &mut [Box<dyn Dataplane>]) -> Option<Evidence> {
        let (started, mut evidence) = (Instant::now(), Evidence::default());
        if started < self.due {
            return None;
        }
        let used = cpu_time::of_thread();
        self.fault = dataplanes.iter_mut().try_for_each(|dataplane| dataplane.gather(&mut evidence)).err();
        self.due = started + PERIOD.max(cpu_time::of_thread().saturating_sub(used) * REST);
        // The time of day can be set.
        if self.time_of(Instant::now()).duration_until(Timestamp::now()).unsigned_abs() > Duration::from_secs(1) {
            self.epoch = (Instant::now(), Timestamp::now());
        }
        Some(evidence)
    }

    /// Sorted.
    pub fn ejected(&self, planner: &Planner) -> Vec<Ejection> {
        let mut ejected: Vec<_> = planner.judge().ejected(planner.plans(), |at| self.time_of(at)).collect();
        ejected.sort_unstable_by(|a, b| (&a.service, &a.port, a.backend).cmp(&(&b.service, &b.port, b.backend)));
        ejected
    }

    pub fn report(&self, planner: &Planner) -> FailoverReport {
        let (mut ejected, judge) = (self.ejected(planner), planner.judge());
        let ejected_count = ejected.len();
        ejected.truncate(MAX_LISTED);
        FailoverReport {
            ejected_count,
            ejected,
            ejections: judge.ejections,
            readmissions: judge.readmissions,
            stuck_resets: 0,
            gaps: self.fault.iter().map(|error| format!("dead backends are not ejected: {error}")).collect(),
        }
    }

    fn time_of(&self, at: Instant) -> Timestamp {
        let (instant, time) = self.epoch;
        time + at.saturating_duration_since(instant) - instant.saturating_duration_since(at)
    }
}
