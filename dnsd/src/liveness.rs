//! Notices a thread that is stuck or dead.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Long enough for a starved node, where a restart would help nobody.
const STUCK_AFTER: Duration = Duration::from_secs(10);
const UNRESPONSIVE_AFTER: Duration = Duration::from_millis(1500);
const WAITING: u64 = u64::MAX;

pub struct Liveness {
    start: Instant,
    /// For each thread, the milliseconds from `start` to when it took up its current work.
    threads: Mutex<Vec<Arc<AtomicU64>>>,
}

/// A thread's sign of life. Unless it is retired, its end counts as a death.
pub struct Pulse {
    liveness: Arc<Liveness>,
    busy_since: Arc<AtomicU64>,
}

impl Liveness {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { start: Instant::now(), threads: Mutex::default() })
    }

    pub fn register(self: &Arc<Self>) -> Pulse {
        let busy_since = Arc::new(AtomicU64::new(WAITING));
        self.threads.lock().push(busy_since.clone());
        Pulse { liveness: self.clone(), busy_since }
    }

    pub fn is_alive(&self, now: Instant) -> bool {
        self.none_is_busy_for(STUCK_AFTER, now)
    }

    pub fn is_responsive(&self, now: Instant) -> bool {
        self.none_is_busy_for(UNRESPONSIVE_AFTER, now)
    }

    fn none_is_busy_for(&self, limit: Duration, now: Instant) -> bool {
        let earliest = self.millis(now).saturating_sub(limit.as_millis() as u64);
        self.threads.lock().iter().all(|since| Arc::strong_count(since) > 1 && since.load(Relaxed) >= earliest)
    }

    fn millis(&self, now: Instant) -> u64 {
        now.saturating_duration_since(self.start).as_millis() as u64
    }
}

impl Pulse {
    pub fn busy(&self, now: Instant) {
        self.busy_since.store(self.liveness.millis(now), Relaxed);
    }

    /// The thread may now wait for as long as it likes.
    pub fn waiting(&self) {
        self.busy_since.store(WAITING, Relaxed);
    }

    pub fn retire(self) {
        self.liveness.threads.lock().retain(|other| !Arc::ptr_eq(other, &self.busy_since));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_may_wait_for_ever_but_not_work_for_ever() {
        let liveness = Liveness::new();
        let (pulse, now) = (liveness.register(), Instant::now());
        assert!(liveness.is_alive(now + 100 * STUCK_AFTER));
        pulse.busy(now);
        assert!(liveness.is_responsive(now + UNRESPONSIVE_AFTER / 2));
        assert!(liveness.is_alive(now + STUCK_AFTER / 2) && !liveness.is_responsive(now + STUCK_AFTER / 2));
        assert!(!liveness.is_alive(now + 2 * STUCK_AFTER));
    }

    #[test]
    fn a_thread_that_ends_unasked_is_dead() {
        let liveness = Liveness::new();
        liveness.register().retire();
        assert!(liveness.is_alive(Instant::now()));
        drop(liveness.register());
        assert!(!liveness.is_alive(Instant::now()));
    }
}
