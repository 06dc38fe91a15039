//! Lets a mode do what no change in the cluster prompts: retry, follow the host's addresses, finish a drain.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::Error;

const PERIOD: Duration = Duration::from_secs(1);

/// Shares `state` with a thread that calls `work` every second, until the state is dropped.
pub(crate) fn every_second<T: Send + 'static>(
    state: T,
    work: fn(&mut T) -> Result<(), Error>,
) -> Result<Arc<Mutex<T>>, Error> {
    let state = Arc::new(Mutex::new(state));
    let watched = Arc::downgrade(&state);
    let repeat = move || {
        let mut failing = false;
        loop {
            thread::sleep(PERIOD);
            let Some(state) = watched.upgrade() else { return };
            let outcome = work(&mut state.lock());
            if let (Err(error), false) = (&outcome, failing) {
                tracing::warn!("{error}; trying again every second");
            }
            failing = outcome.is_err();
        }
    };
    let started = thread::Builder::new().name("proxy-periodic".into()).spawn(repeat);
    started.map(|_| state).map_err(Error::when("cannot start a thread"))
}
