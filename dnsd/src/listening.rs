//! Puts a tap on the listeners, and takes it off again.

use std::sync::Arc;

use crate::activity::{Activity, Interest, Tap};
use crate::answer::Beside;
use crate::engine::Engine;

/// Queries are counted until this is dropped.
pub struct Listening {
    engine: Arc<Engine>,
    tap: Arc<Tap>,
}

impl Listening {
    pub(crate) fn start(engine: Arc<Engine>, interest: Interest) -> Self {
        let tap = Arc::new(Tap::new(interest));
        engine.change_beside(|old| Beside { taps: old.taps.iter().chain([&tap]).cloned().collect(), ..old.clone() });
        Self { engine, tap }
    }

    /// What has been asked since the start, or the last call.
    pub fn take(&self) -> Activity {
        self.tap.take()
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        let others = |old: &Beside| old.taps.iter().filter(|tap| !Arc::ptr_eq(tap, &self.tap)).cloned().collect();
        self.engine.change_beside(|old| Beside { taps: others(old), ..old.clone() });
    }
}
