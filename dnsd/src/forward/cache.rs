//! The cache of external names, bounded in bytes.
//!
//! Each entry is charged to a client that has asked for it. A full cache takes from the clients that have gone, and
//! then from the one that holds most. Within one client's part, names that were asked for only once go first.

use std::collections::{BinaryHeap, VecDeque};
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use foldhash::HashMap;
use foldhash::quality::RandomState;
use parking_lot::Mutex;

use super::{Entry, Key};

/// What an entry costs besides its own bytes: the allocator's headers, and the cache's tables.
const OVERHEAD: usize = 200;
const SHARDS: usize = 8;
/// A client that has not been seen to use the cache for this long is taken to have gone.
const ABSENCE: Duration = Duration::from_secs(600);
/// One part in so many is freed at a time, since choosing whose costs a look at every client.
const FREED_PART: usize = 64;
/// In a large cache, that much would hold up the forwarding thread.
const MAX_FREED: usize = 256 << 10;
/// One part in so many of a client's entries is kept for new names, which need time to be asked for again.
const TRIAL_PART: usize = 10;

/// A hash of its address, which fits an atomic.
type ClientId = u64;
const NOBODY: ClientId = 0;

pub struct Cache {
    capacity: usize,
    slots: DashMap<Arc<[u8]>, Slot, RandomState>,
    /// Only the forwarding thread changes it, or the slots.
    ledger: Mutex<Ledger>,
}

struct Slot {
    entry: Arc<Entry>,
    owner: ClientId,
    /// Who has asked for it since it last came up for eviction. Another client counts before the owner.
    asker: AtomicU64,
}

#[derive(Default)]
struct Ledger {
    accounts: HashMap<ClientId, Account>,
    bytes: usize,
}

struct Account {
    /// The keys, oldest first.
    on_trial: VecDeque<Arc<[u8]>>,
    proven: VecDeque<Arc<[u8]>>,
    bytes: usize,
    active: Instant,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        let slots = DashMap::with_hasher_and_shard_amount(RandomState::default(), SHARDS);
        Self { capacity, slots, ledger: Mutex::default() }
    }

    /// An entry that is fresh, or that may be served stale. It never waits: during a write it finds nothing, and
    /// the query goes to the forwarding thread, which looks again.
    pub fn peek(&self, key: &Key, client: IpAddr, now: Instant) -> Option<Arc<Entry>> {
        let slot = self.slots.try_get(&*key.bytes()).try_unwrap()?;
        let asker = slot.asker.load(Relaxed);
        if asker == NOBODY || asker == slot.owner {
            slot.asker.store(self.id(client), Relaxed);
        }
        slot.entry.is_usable(now).then(|| slot.entry.clone())
    }

    pub(super) fn get(&self, key: &Key, now: Instant) -> Option<Arc<Entry>> {
        self.slots.get(&*key.bytes()).map(|slot| slot.entry.clone()).filter(|entry| entry.is_usable(now))
    }

    /// An entry that cannot be cached still takes the place of an older one.
    pub(super) fn put(&self, key: &Key, entry: Arc<Entry>, client: IpAddr, now: Instant) {
        let (mut ledger, key, client) = (self.ledger.lock(), key.bytes(), self.id(client));
        let size = weight(&key, &entry);
        if let Some(mut slot) = self.slots.get_mut(&*key) {
            let old = std::mem::replace(&mut slot.entry, entry);
            ledger.charge(slot.owner, size, now);
            ledger.refund(slot.owner, weight(&key, &old));
        } else if entry.is_usable(now) && size <= self.capacity {
            let key: Arc<[u8]> = key[..].into();
            ledger.charge(client, size, now).on_trial.push_back(key.clone());
            self.slots.insert(key, Slot { entry, owner: client, asker: NOBODY.into() });
        }
        ledger.accounts.entry(client).and_modify(|account| account.active = now);
        while ledger.bytes > self.capacity {
            self.make_room(&mut ledger, now);
        }
    }

    /// The number of entries, and their bytes.
    pub fn usage(&self) -> (usize, u64) {
        (self.slots.len(), self.ledger.lock().bytes as u64)
    }

    fn make_room(&self, ledger: &mut Ledger, now: Instant) {
        let rank = |(id, account): (&ClientId, &Account)| (now >= account.active + ABSENCE, account.bytes, *id);
        let mut debtors: BinaryHeap<_> = ledger.accounts.iter().map(rank).collect();
        while ledger.bytes > self.capacity - MAX_FREED.min(self.capacity / FREED_PART)
            && let Some((.., debtor)) = debtors.pop()
        {
            self.review_oldest(ledger, debtor, now);
            debtors.extend(ledger.accounts.get_key_value(&debtor).map(rank));
        }
    }

    /// Evicts one entry of the client. If it has been asked for meanwhile, it is charged to the asker instead.
    fn review_oldest(&self, ledger: &mut Ledger, debtor: ClientId, now: Instant) -> Option<()> {
        let Account { on_trial, proven, .. } = ledger.accounts.get_mut(&debtor)?;
        let key = if on_trial.len() * TRIAL_PART > proven.len() { on_trial } else { proven }.pop_front()?;
        let mut slot = self.slots.get_mut(&key)?;
        let (size, asker) = (weight(&key, &slot.entry), slot.asker.swap(NOBODY, Relaxed));
        if asker != NOBODY && slot.entry.is_usable(now) {
            slot.owner = asker;
            let account = ledger.charge(asker, size, now);
            account.active = now;
            account.proven.push_back(key);
        } else {
            drop(slot);
            self.slots.remove(&key);
        }
        ledger.refund(debtor, size);
        Some(())
    }

    fn id(&self, client: IpAddr) -> ClientId {
        self.slots.hasher().hash_one(client) | 1
    }
}

impl Ledger {
    fn charge(&mut self, client: ClientId, size: usize, now: Instant) -> &mut Account {
        let new = || Account { on_trial: VecDeque::new(), proven: VecDeque::new(), bytes: 0, active: now };
        let account = self.accounts.entry(client).or_insert_with(new);
        account.bytes += size;
        self.bytes += size;
        account
    }

    fn refund(&mut self, client: ClientId, size: usize) {
        self.bytes -= size;
        let Some(account) = self.accounts.get_mut(&client) else { return };
        account.bytes -= size;
        if account.bytes == 0 {
            self.accounts.remove(&client);
        } else {
            // A client that once held the whole cache must not keep the room for it.
            for keys in [&mut account.on_trial, &mut account.proven] {
                if keys.capacity() > 4 * keys.len() {
                    keys.shrink_to(2 * keys.len());
                }
            }
        }
    }
}

fn weight(key: &[u8], entry: &Entry) -> usize {
    OVERHEAD + key.len() + entry.size()
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::wire::{Name, Type};

    /// It holds about 1,000 entries.
    struct Scene {
        cache: Cache,
        now: Instant,
    }

    impl Scene {
        fn new() -> Self {
            Self { cache: Cache::new(1000 * (OVERHEAD + 15 + size_of::<Entry>())), now: Instant::now() }
        }

        /// Gives how many were cached.
        fn ask(&self, client: u8, names: Range<u32>) -> usize {
            let (Self { cache, now }, client) = (self, [10, 0, 0, client].into());
            let is_hit = |number: &u32| {
                let key = Key::new(&Name::parse(&format!("{number:010}")).unwrap(), Type::A, false, false);
                let is_hit = cache.peek(&key, client, *now).is_some();
                if !is_hit {
                    cache.put(&key, Entry::timeout(86_400, *now).into(), client, *now);
                }
                assert!(cache.usage().1 as usize <= cache.capacity);
                is_hit
            };
            names.filter(is_hit).count()
        }
    }

    #[test]
    fn a_flood_pushes_out_no_name_of_a_modest_client_however_often_it_repeats_its_own() {
        let scene = Scene::new();
        // The flood fetched some of them first.
        scene.ask(2, 0..100);
        scene.ask(1, 0..400);
        for start in (1000..20_000).step_by(10) {
            assert_eq!([0; 3].map(|_| scene.ask(2, start..start + 10)), [0, 10, 10]);
        }
        assert_eq!(scene.ask(1, 0..400), 400);
    }

    #[test]
    fn a_clients_names_that_are_asked_once_do_not_push_out_its_popular_ones() {
        let scene = Scene::new();
        assert_eq!([scene.ask(1, 0..800), scene.ask(1, 0..800), scene.ask(1, 1000..20_000)], [0, 800, 0]);
        assert_eq!(scene.ask(1, 0..800), 800);
    }

    #[test]
    fn a_client_whose_names_are_all_cached_has_not_gone() {
        let mut scene = Scene::new();
        scene.ask(1, 0..400);
        scene.now += ABSENCE;
        assert_eq!([scene.ask(1, 0..400), scene.ask(2, 1000..5000), scene.ask(1, 0..400)], [400, 0, 400]);
    }

    #[test]
    fn clients_that_have_gone_leave_their_room_to_those_that_ask() {
        let mut scene = Scene::new();
        (0..200).for_each(|client| _ = scene.ask(client, u32::from(client) * 5..u32::from(client) * 5 + 5));
        scene.now += ABSENCE;
        assert_eq!([scene.ask(255, 5000..5900), scene.ask(255, 5000..5900)], [0, 900]);
        assert!(scene.cache.ledger.lock().accounts.len() < 200);
    }
}
