//! A limited number of places, of which no client can take the last ones away from another.

use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

/// A client may hold this many times the places that are free. So one gets four fifths at most, and several greedy
/// ones end up with equal parts, and still leave room.
const GREED: usize = 4;

pub struct Shares {
    limit: usize,
    taken: Mutex<Taken>,
}

#[derive(Default)]
struct Taken {
    all: usize,
    by_client: HashMap<IpAddr, usize>,
}

/// One place.
pub struct Share {
    shares: Arc<Shares>,
    client: IpAddr,
}

impl Shares {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, taken: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, client: IpAddr) -> Option<Share> {
        let mut taken = self.taken.lock();
        if taken.by_client.get(&client).copied().unwrap_or(0) >= GREED * (self.limit - taken.all) {
            return None;
        }
        taken.all += 1;
        *taken.by_client.entry(client).or_default() += 1;
        Some(Share { shares: self.clone(), client })
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn in_use(&self) -> usize {
        self.taken.lock().all
    }

    pub fn held_by(&self, client: IpAddr) -> usize {
        self.taken.lock().by_client.get(&client).copied().unwrap_or(0)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut taken = self.shares.taken.lock();
        taken.all -= 1;
        match taken.by_client.entry(self.client) {
            Entry::Occupied(last) if *last.get() == 1 => drop(last.remove()),
            held => drop(held.and_modify(|count| *count -= 1)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn greedy_clients_end_up_equal_and_leave_room_for_a_modest_one() {
        let (shares, client) = (Shares::new(1000), |number| IpAddr::from([10, 0, 0, number]));
        let mut held: VecDeque<_> = std::iter::from_fn(|| shares.take(client(0))).collect();
        assert_eq!(held.len(), 800);
        for _ in 0..2000 {
            held.pop_front();
            held.extend((0..10).filter_map(|number| shares.take(client(number))));
        }
        let parts: Vec<_> = (0..10).map(|number| shares.held_by(client(number))).collect();
        assert!(parts.iter().all(|part| (90..=100).contains(part)), "{parts:?}");
        held.extend(std::iter::from_fn(|| shares.take(client(99))));
        assert!(shares.held_by(client(99)) >= 16);
        drop(held);
        assert_eq!((shares.in_use(), shares.taken.lock().by_client.len()), (0, 0));
    }
}
