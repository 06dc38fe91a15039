//! Counts what the relay carries, while somebody looks.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::plan::Address;
use crate::plan::traffic::{Path, Tally, Traffic};

#[derive(Default)]
pub(crate) struct Relayed {
    /// A new meter may start before the last has ended.
    meters: AtomicUsize,
    tally: Mutex<Tally>,
}

impl Relayed {
    pub(super) fn count(&self, frontend: Address, backend: SocketAddr, traffic: Traffic) {
        if self.meters.load(Relaxed) > 0 {
            self.tally.lock().add(Path { frontend, backend: Some(backend) }, traffic);
        }
    }

    pub fn start_counting(&self) {
        self.meters.fetch_add(1, Relaxed);
    }

    pub fn stop_counting(&self) {
        if self.meters.fetch_sub(1, Relaxed) == 1 {
            self.take();
        }
    }

    pub fn take(&self) -> Tally {
        std::mem::take(&mut self.tally.lock())
    }
}
