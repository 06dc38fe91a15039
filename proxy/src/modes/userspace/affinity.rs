//! ClientIP affinity: which backend each client had last.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use dashmap::{DashMap, Entry};
use foldhash::fast::RandomState;

use crate::plan::{Address, Backend, Plan};

/// Beyond this, new clients get no affinity entry.
const MAX_AFFINITY_ENTRIES: usize = 262_144;

#[derive(Default)]
pub(super) struct Affinity {
    /// By the plan's address, so that one entry serves all its frontends.
    entries: DashMap<(Address, IpAddr), AffinityEntry, RandomState>,
    /// Asking the map would lock all of it.
    count: AtomicUsize,
}

struct AffinityEntry {
    backend: SocketAddr,
    expires: Instant,
}

impl Affinity {
    /// The position in `backends`, which is sorted and not empty, for a new flow. The client then stays there.
    pub fn choose(&self, plan: &Plan, backends: &[Backend], client: IpAddr) -> usize {
        let drawn = rand::random_range(..backends.len());
        let Some(seconds) = plan.affinity else { return drawn };
        let now = Instant::now();
        let entry = |index: usize| AffinityEntry {
            backend: backends[index].socket(),
            expires: now + Duration::from_secs(seconds.into()),
        };
        match self.entries.entry((plan.address, client)) {
            Entry::Occupied(mut held) => {
                let AffinityEntry { backend, expires } = *held.get();
                let found = backends.binary_search_by_key(&(backend.ip(), backend.port()), |it| (it.ip, it.port));
                let index = found.ok().filter(|_| now < expires).unwrap_or(drawn);
                held.insert(entry(index));
                index
            }
            Entry::Vacant(free) => {
                if self.count.load(Ordering::Relaxed) < MAX_AFFINITY_ENTRIES {
                    self.count.fetch_add(1, Ordering::Relaxed);
                    free.insert(entry(drawn));
                }
                drawn
            }
        }
    }

    /// The client's own backend failed it, and `backend` took over.
    pub fn moved(&self, plan: &Plan, client: IpAddr, backend: SocketAddr) {
        if let Some(mut entry) = self.entries.get_mut(&(plan.address, client)) {
            entry.backend = backend;
        }
    }

    pub fn expire(&self, now: Instant) {
        self.entries.retain(|_, entry| {
            let expired = entry.expires <= now;
            if expired {
                self.count.fetch_sub(1, Ordering::Relaxed);
            }
            !expired
        });
    }
}
