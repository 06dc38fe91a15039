//! What the reconciler says of the cache.

use std::time::{Duration, SystemTime};

use portolan_common::cache::View;
use portolan_common::histogram::Histogram;
use portolan_common::source::SourceHealth;

#[derive(Default)]
pub struct CacheState {
    /// Whether the source has given a complete view, published or not.
    pub live: bool,
    /// The Unix time at which the state file's view was current.
    pub restored_from: Option<u64>,
    /// Names were given out that the kernel has not acknowledged yet.
    pub names_ahead_of_rules: bool,
    /// From our hearing of a change until the kernel has it.
    pub programming: Histogram,
    /// The same, from the change of a pod or Service that led to it, by the control plane's clock.
    pub since_trigger: Histogram,
}

impl CacheState {
    /// How long ago `view` was known to be current.
    pub fn data_age(&self, view: &View, source: &SourceHealth) -> Option<Duration> {
        match self.restored_from {
            _ if view.is_live() => source.age,
            Some(then) if view.is_synced() => Some(Duration::from_secs(unix_time().saturating_sub(then))),
            _ => None,
        }
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
