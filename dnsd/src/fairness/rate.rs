//! The limit on each client's rate of queries.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use portolan_common::config::RateLimitConfig;

/// Those who have asked within about a second. Any further client is not limited.
const MAX_CLIENTS: usize = 16_384;
const PRUNE_INTERVAL: Duration = Duration::from_secs(1);

pub struct RateLimit {
    /// What one query costs.
    interval: Duration,
    /// How far a client may be in debt.
    credit: Duration,
    clients: Mutex<Clients>,
}

#[derive(Default)]
struct Clients {
    paid_off: HashMap<IpAddr, Instant>,
    pruned: Option<Instant>,
}

impl RateLimit {
    pub fn new(config: &RateLimitConfig) -> Option<Self> {
        let interval = Duration::from_secs(1).checked_div(config.queries_per_second)?;
        let burst = if config.burst == 0 { config.queries_per_second } else { config.burst };
        Some(Self { interval, credit: interval * burst, clients: Mutex::default() })
    }

    pub fn admits(&self, client: IpAddr, now: Instant) -> bool {
        let mut clients = self.clients.lock();
        if clients.pruned.is_none_or(|pruned| now >= pruned + PRUNE_INTERVAL) {
            clients.paid_off.retain(|_, paid_off| *paid_off > now);
            clients.pruned = Some(now);
        }
        if clients.paid_off.len() >= MAX_CLIENTS && !clients.paid_off.contains_key(&client) {
            return true;
        }
        let paid_off = clients.paid_off.entry(client).or_insert(now);
        let next = now.max(*paid_off) + self.interval;
        let is_within = next <= now + self.credit;
        if is_within {
            *paid_off = next;
        }
        is_within
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_gets_its_burst_and_then_its_rate_whatever_others_do() {
        let limit = RateLimit::new(&RateLimitConfig { queries_per_second: 10, burst: 30 }).unwrap();
        let start = Instant::now();
        let admitted = |client: u8, millis| {
            let now = start + Duration::from_millis(millis);
            (0..100).filter(|_| limit.admits([10, 0, 0, client].into(), now)).count()
        };
        assert_eq!([admitted(1, 0), admitted(2, 0), admitted(1, 99), admitted(1, 1500)], [30, 30, 0, 15]);
        assert_eq!((admitted(1, 60_000), limit.clients.lock().paid_off.len()), (30, 1));
        assert!(RateLimit::new(&RateLimitConfig::default()).is_none());
    }
}
