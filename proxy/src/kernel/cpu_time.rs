//! Measures what a piece of work costs. Time spent waiting for a CPU is no cost, and no reason to rest for longer.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// What the calling thread has used, in the kernel too.
pub(crate) fn of_thread() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
