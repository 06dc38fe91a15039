//! ClientIP affinity: which backend each client had last.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use dashmap::{DashMap, Entry};
use foldhash::fast::RandomState;

use crate::plan::{Address, Backend, Plan};

/// Beyond this, new clients go unpinned.
const MAX_PINS: usize = 262_144;

#[derive(Default)]
pub(super) struct Pins {
    /// By the plan's address, so that one pin serves all its frontends.
    pins: DashMap<(Address, IpAddr), Pin, RandomState>,
    /// Asking the map would lock all of it.
    count: AtomicUsize,
}

struct Pin {
    backend: SocketAddr,
    expires: Instant,
}

impl Pins {
    /// The position in `backends`, which is sorted and not empty, for a new flow. It pins the client there.
    pub fn choose(&self, plan: &Plan, backends: &[Backend], client: IpAddr) -> usize {
        let drawn = rand::random_range(..backends.len());
        let Some(seconds) = plan.affinity else { return drawn };
        let now = Instant::now();
        let pin = |index: usize| Pin {
            backend: backends[index].socket(),
            expires: now + Duration::from_secs(seconds.into()),
        };
        match self.pins.entry((plan.address, client)) {
            Entry::Occupied(mut held) => {
                let Pin { backend, expires } = *held.get();
                let found = backends.binary_search_by_key(&(backend.ip(), backend.port()), |it| (it.ip, it.port));
                let index = found.ok().filter(|_| now < expires).unwrap_or(drawn);
                held.insert(pin(index));
                index
            }
            Entry::Vacant(free) => {
                if self.count.load(Ordering::Relaxed) < MAX_PINS {
                    self.count.fetch_add(1, Ordering::Relaxed);
                    free.insert(pin(drawn));
                }
                drawn
            }
        }
    }

    /// The client's own backend failed it, and `backend` took over.
    pub fn moved(&self, plan: &Plan, client: IpAddr, backend: SocketAddr) {
        if let Some(mut pin) = self.pins.get_mut(&(plan.address, client)) {
            pin.backend = backend;
        }
    }

    pub fn expire(&self, now: Instant) {
        self.pins.retain(|_, pin| {
            let expired = pin.expires <= now;
            if expired {
                self.count.fetch_sub(1, Ordering::Relaxed);
            }
            !expired
        });
    }
}
