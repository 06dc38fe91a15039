//! New connections at a fixed rate, whatever becomes of the earlier ones.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{Outcome, Probe, RUNTIME, wait_until};

const MAX_CONNECTIONS: u32 = 1_000_000;
/// TCP repeats a SYN after a second.
const FIRST_TRY: Duration = Duration::from_millis(900);

/// They stop when this is dropped.
pub struct Arrivals {
    attempts: Arc<Mutex<Vec<Option<Attempt>>>>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Clone, Debug)]
pub struct Attempt {
    /// Its probe's position among those that take turns.
    pub probe: usize,
    pub began: Instant,
    pub took: Duration,
    pub outcome: Outcome,
}

impl Attempt {
    pub fn has_failed(&self) -> bool {
        self.outcome.backend().is_none()
    }

    /// Whether it was answered before its client would have sent its SYN again.
    pub fn was_prompt(&self) -> bool {
        !self.has_failed() && self.took < FIRST_TRY
    }
}

impl Arrivals {
    /// The probes take turns.
    pub fn start(probes: Vec<Probe>, per_second: u32) -> Self {
        let mut arrivals = Self { attempts: Arc::default(), stop: Arc::default(), thread: None };
        let (attempts, stop) = (arrivals.attempts.clone(), arrivals.stop.clone());
        arrivals.thread = Some(thread::spawn(move || {
            let mut due = Instant::now();
            for number in (0..MAX_CONNECTIONS as usize).take_while(|_| !stop.load(Relaxed)) {
                let (probe, began, attempts) = (number % probes.len(), Instant::now(), attempts.clone());
                attempts.lock().push(None);
                let outcome = probes[probe].start();
                RUNTIME.spawn(async move {
                    let outcome = outcome.await;
                    attempts.lock()[number] = Some(Attempt { probe, began, took: began.elapsed(), outcome });
                });
                // A thread that was held up does not catch up in a burst.
                due = began.max(due + Duration::from_secs(1) / per_second);
                thread::sleep(due.saturating_duration_since(Instant::now()));
            }
        }));
        arrivals
    }

    /// The next `count` connections, once they have ended.
    pub fn next(&self, count: usize) -> Vec<Attempt> {
        let first = self.attempts.lock().len();
        self.ended(first..first + count)
    }

    /// All that have begun, once they have ended.
    pub fn so_far(&self) -> Vec<Attempt> {
        let count = self.attempts.lock().len();
        self.ended(0..count)
    }

    fn ended(&self, range: std::ops::Range<usize>) -> Vec<Attempt> {
        let ended = |number| self.attempts.lock().get::<usize>(number).cloned().flatten();
        range.clone().for_each(|number| wait_until("a connection to end", || ended(number).is_some()));
        range.filter_map(ended).collect()
    }
}

impl Drop for Arrivals {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        // If it has panicked, it has said why.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
