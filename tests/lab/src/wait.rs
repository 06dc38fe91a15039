//! Waiting for a condition, with a deadline.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// How long a wait lasts by default. It is long because a passing test never uses it up.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The same, for what runs under emulation.
pub const EMULATED_PATIENCE: Duration = Duration::from_secs(240);

/// This variable is set for a test that runs in a VM.
pub(crate) const GUEST: &str = "PORTOLAN_LAB_GUEST";

/// Whether this is the guest, where everything takes ten to fifty times as long.
pub fn is_emulated() -> bool {
    std::env::var_os(GUEST).is_some()
}

pub(crate) fn patience() -> Duration {
    if is_emulated() { EMULATED_PATIENCE } else { PATIENCE }
}

/// How long a client waits for one reply before it counts as lost. A guest is slow to work off a queue.
pub fn reply_timeout() -> Duration {
    Duration::from_secs(if is_emulated() { 20 } else { 5 })
}

/// Repeats `attempt` until it gives `Ok`. At the deadline it panics with `what` and the last error.
#[track_caller]
pub fn wait_for<T, E: Debug>(what: &str, attempt: impl FnMut() -> Result<T, E>) -> T {
    wait_within(patience(), what, attempt)
}

/// [`wait_for`], for a plain condition.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()).ok_or(false));
}

/// [`wait_for`], with a deadline of the caller's.
#[track_caller]
pub fn wait_within<T, E: Debug>(limit: Duration, what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(last) if start.elapsed() > limit => panic!("waited {limit:?} for {what}; last saw {last:?}"),
            Err(_) => {}
        }
        std::thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(200)));
    }
}
