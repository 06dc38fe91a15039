//! Logs ejections and their ends. When a node dies, hundreds come at once, so one line stands for all of a moment.

use std::collections::HashSet;
use std::time::Duration;

use portolan_proxy::{Ejection, FailoverReport};
use tokio::time::Instant;

/// So many lines in each `PERIOD` at the most.
const LINES: u32 = 20;
const PERIOD: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct FailoverLog {
    period_ends: Option<Instant>,
    lines: u32,
}

impl FailoverLog {
    pub fn note(&mut self, old: &FailoverReport, new: &FailoverReport, now: Instant) {
        if let Some((first, more)) = only_in(new, old).filter(|_| self.allows(now)) {
            tracing::warn!("Service {}: the backend {} is {first}{more}", first.service, first.backend);
        }
        if let Some((first, more)) = only_in(old, new).filter(|_| self.allows(now)) {
            tracing::info!("Service {}: the backend {} is no longer ejected{more}", first.service, first.backend);
        }
        for gap in new.gaps.iter().filter(|gap| !old.gaps.contains(gap) && self.allows(now)) {
            tracing::warn!("{gap}");
        }
    }

    fn allows(&mut self, now: Instant) -> bool {
        if self.period_ends.is_none_or(|end| now >= end) {
            *self = Self { period_ends: Some(now + PERIOD), lines: 0 };
        }
        self.lines = self.lines.saturating_add(1);
        self.lines <= LINES
    }
}

/// The first backend that `other` does not list, and words for the rest.
fn only_in<'a>(report: &'a FailoverReport, other: &FailoverReport) -> Option<(&'a Ejection, String)> {
    let listed: HashSet<_> = other.ejected.iter().map(|it| (&it.port, it.backend)).collect();
    let mut only = report.ejected.iter().filter(|it| !listed.contains(&(&it.port, it.backend)));
    let (first, more) = (only.next()?, only.count());
    Some((first, if more == 0 { String::new() } else { format!(" (and {more} more: see `portolan status`)") }))
}
