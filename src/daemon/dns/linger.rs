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

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const OLD: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 96, 0, 10));
    const NEW: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 96, 0, 11));

    #[test]
    fn an_address_is_left_two_seconds_after_the_last_daemon_stopped_diverting_to_it() {
        let (mut linger, start) = (Linger::new([OLD]), Instant::now());
        let mut leaving = |millis, diverted| linger.leaving(&[NEW], || diverted, start + Duration::from_millis(millis));
        assert_eq!([leaving(0, false), leaving(60_000, true), leaving(61_999, false)], [[OLD]; 3]);
        assert!(leaving(62_000, false).is_empty() && !linger.is_leaving());
    }

    #[test]
    fn an_address_that_is_wanted_again_starts_afresh() {
        let (mut linger, start) = (Linger::new([OLD]), Instant::now());
        linger.leaving(&[], || false, start);
        assert!(linger.is_leaving());
        assert!(linger.leaving(&[OLD], || false, start + LINGER / 2).is_empty() && !linger.is_leaving());
        assert_eq!(linger.leaving(&[], || false, start + LINGER), [OLD]);
    }
}
