//! The Services of a view, by name. Copies share all but the buckets that have changed.
//!
//! A general persistent map takes about twice as many steps through memory to reach a record. Those steps miss the
//! CPU's caches, and were the largest cost of a DNS answer outside the kernel.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::RandomState;

use crate::model::{Service, ServiceKey};

/// Two levels of this make 4,096 buckets: a dozen Services in each at 50,000.
const FAN_OUT: usize = 64;

/// Each record follows the hash of its name.
type Bucket = Arc<[(u64, Arc<Service>)]>;

#[derive(Clone, Debug)]
pub(super) struct ServiceTable {
    branches: Arc<[Arc<[Bucket; FAN_OUT]>; FAN_OUT]>,
    hasher: RandomState,
    len: usize,
}

impl Default for ServiceTable {
    fn default() -> Self {
        let branch = Arc::new(std::array::repeat(Bucket::default()));
        Self { branches: Arc::new(std::array::repeat(branch)), hasher: RandomState::default(), len: 0 }
    }
}

impl PartialEq for ServiceTable {
    fn eq(&self, other: &Self) -> bool {
        self.len == other.len && self.iter().all(|service| other.get(service.spec.key.as_bytes()) == Some(service))
    }
}

fn place(hash: u64) -> (usize, usize) {
    (hash as usize % FAN_OUT, hash as usize / FAN_OUT % FAN_OUT)
}

impl ServiceTable {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn get(&self, key: &[u8]) -> Option<&Arc<Service>> {
        let hash = self.hasher.hash_one(key);
        let (branch, bucket) = place(hash);
        let mut records = self.branches[branch][bucket].iter();
        records.find(|(its, service)| *its == hash && service.spec.key.as_bytes() == key).map(|(_, service)| service)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Service>> {
        let buckets = self.branches.iter().flat_map(|branch| branch.iter());
        buckets.flat_map(|bucket| bucket.iter().map(|(_, service)| service))
    }

    /// `None` removes the record.
    pub fn set(&mut self, key: &ServiceKey, service: Option<Arc<Service>>) {
        let hash = self.hasher.hash_one(key.as_bytes());
        let (branch, bucket) = place(hash);
        let bucket = &mut Arc::make_mut(&mut Arc::make_mut(&mut self.branches)[branch])[bucket];
        let others = bucket.iter().filter(|(its, other)| *its != hash || other.spec.key != *key).cloned();
        let changed: Bucket = others.chain(service.map(|service| (hash, service))).collect();
        self.len = self.len + changed.len() - bucket.len();
        *bucket = changed;
    }
}
