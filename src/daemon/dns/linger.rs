//! When DNS may stop answering on an address: only after queries that were on their way to it have arrived.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

/// How long an address is still answered on once no rule brings new queries to it.
const LINGER: Duration = Duration::from_secs(2);

/// Each address that has a route, and since when it has been neither wanted nor diverted to.
pub struct Linger(BTreeMap<IpAddr, Option<Instant>>);

impl Linger {
    pub fn new(routed: impl IntoIterator<Item = IpAddr>) -> Self {
        Self(routed.into_iter().map(|ip| (ip, None)).collect())
    }

    /// The addresses that are not `wanted`, but that queries may still be on their way to.
    pub fn leaving(&mut self, wanted: &[IpAddr], diverted_by_another: impl Fn() -> bool, now: Instant) -> Vec<IpAddr> {
        self.0.extend(wanted.iter().map(|ip| (*ip, None)));
        self.0.retain(|ip, unwanted_since| {
            if !wanted.contains(ip) && (unwanted_since.is_none() || diverted_by_another()) {
                *unwanted_since = Some(now);
            }
            unwanted_since.is_none_or(|since| now - since < LINGER)
        });
        self.0.keys().copied().filter(|ip| !wanted.contains(ip)).collect()
    }

    pub fn is_leaving(&self) -> bool {
        self.0.values().any(Option::is_some)
    }
}
