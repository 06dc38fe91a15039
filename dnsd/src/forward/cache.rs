//! The cache of external names, bounded in bytes. Names that are asked only once cannot push out popular ones.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Instant;

use foldhash::quality::RandomState;
use portolan_common::config::DnsCacheConfig;
use quick_cache::sync::DefaultLifecycle;
use quick_cache::{Equivalent, Weighter};

use super::Entry;
use crate::wire::{Name, Type, name};

/// What an entry costs besides its own bytes: the allocator's headers, and the cache's tables.
const OVERHEAD: usize = 200;
const USUAL_ENTRY: u64 = 450;
/// Entries with a shorter TTL, in seconds, would be fetched all the time.
const MIN_PREFETCH_TTL: u32 = 2;

/// A question. The DNSSEC flags change the answer, so they are part of it.
#[derive(Clone)]
pub struct Key {
    pub name: Name,
    pub kind: Type,
    pub dnssec_ok: bool,
    pub checking_disabled: bool,
}

impl Key {
    pub fn new(name: &[u8], kind: Type, dnssec_ok: bool, checking_disabled: bool) -> Self {
        Self { name: Name::lower(name), kind, dnssec_ok, checking_disabled }
    }

    pub(super) fn health_probe() -> Self {
        Self::new(name::ROOT, Type::NS, false, false)
    }

    fn parts(&self) -> (&[u8], u32) {
        (&self.name, u32::from(self.kind.0) << 2 | u32::from(self.dnssec_ok) << 1 | u32::from(self.checking_disabled))
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.parts() == other.parts()
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.parts().hash(state);
    }
}

/// The parts of a key, with no room to spare. It hashes as they do.
type StoredKey = (Box<[u8]>, u32);

impl Equivalent<StoredKey> for Key {
    fn equivalent(&self, (name, rest): &StoredKey) -> bool {
        self.parts() == (name, *rest)
    }
}

#[derive(Clone)]
struct Bytes;

impl Weighter<StoredKey, Arc<Entry>> for Bytes {
    fn weight(&self, (name, _): &StoredKey, entry: &Arc<Entry>) -> u64 {
        (OVERHEAD + name.len() + entry.size()) as u64
    }
}

pub struct Cache {
    pub config: DnsCacheConfig,
    entries: quick_cache::sync::Cache<StoredKey, Arc<Entry>, Bytes, RandomState>,
}

impl Cache {
    pub fn new(config: &DnsCacheConfig) -> Self {
        let bytes = u64::from(config.size_mib) << 20;
        let mut options = quick_cache::OptionsBuilder::new();
        // The default follows the number of CPUs, and on a large node leaves shards too small for a large answer.
        options.shards(4).weight_capacity(bytes).estimated_items_capacity((bytes / USUAL_ENTRY) as usize);
        let options = options.build().expect("every required option is set");
        let entries =
            quick_cache::sync::Cache::with_options(options, Bytes, RandomState::default(), DefaultLifecycle::default());
        Self { config: config.clone(), entries }
    }

    /// An entry that is fresh, or that may be served stale. It never waits: during a write it finds nothing, and
    /// the query goes to the forwarding thread, which looks again.
    pub fn peek(&self, key: &Key, now: Instant) -> Option<Arc<Entry>> {
        self.entries.try_get(key).ok()?.filter(|entry| self.is_usable(entry, now))
    }

    pub(super) fn get(&self, key: &Key, now: Instant) -> Option<Arc<Entry>> {
        self.entries.get(key).filter(|entry| self.is_usable(entry, now))
    }

    /// Whether a fresh entry is close enough to its end to be fetched again.
    pub fn is_due(&self, entry: &Entry, now: Instant) -> bool {
        let near_end = || entry.remaining(now).is_some_and(|left| left <= entry.ttl.div_ceil(10));
        self.config.prefetch && entry.ttl >= MIN_PREFETCH_TTL && near_end()
    }

    pub(super) fn put(&self, key: &Key, entry: Arc<Entry>) {
        if !entry.is_cacheable() {
            self.entries.remove(key);
        } else {
            let (name, rest) = key.parts();
            self.entries.insert((name.into(), rest), entry);
        }
    }

    /// The number of entries, and their bytes.
    pub fn usage(&self) -> (usize, u64) {
        (self.entries.len(), self.entries.weight())
    }

    fn is_usable(&self, entry: &Entry, now: Instant) -> bool {
        now < entry.expires || (!entry.rcode.is_failure() && now < entry.expires + self.config.serve_stale.0)
    }
}
