//! Adds samples up into one page of `top services`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use portolan_common::model::ServiceKey;
use portolan_proxy::Traffic;
use tokio::time::Instant;

use super::Sample;
use crate::admin::report::{BackendTraffic, ServiceTraffic, TopServices};

const MAX_SERVICES: usize = 1000;
const MAX_BACKENDS: usize = 100;

/// It has no more rows than the cluster has backends.
pub(super) struct Span {
    start: Instant,
    rows: BTreeMap<ServiceKey, BTreeMap<Option<SocketAddr>, Traffic>>,
    has_bytes: bool,
    gaps: BTreeSet<String>,
}

impl Span {
    pub fn starting(start: Instant) -> Self {
        Self { start, rows: BTreeMap::new(), has_bytes: false, gaps: BTreeSet::new() }
    }

    pub fn add(&mut self, Sample { rows, has_bytes, gaps }: &Sample) {
        for (service, backend, traffic) in rows {
            *self.rows.entry(service.clone()).or_default().entry(*backend).or_default() += *traffic;
        }
        self.has_bytes = *has_bytes;
        self.gaps.extend(gaps.iter().cloned());
    }

    pub fn finish(self, node: &str, now: Instant) -> TopServices {
        let rank = |it: &Traffic| Reverse((it.failures, it.connections, it.bytes_sent + it.bytes_received));
        let service = |(service, rows): (ServiceKey, BTreeMap<_, _>)| {
            let mut traffic = Traffic::default();
            rows.values().for_each(|more| traffic += *more);
            let mut backends: Vec<_> =
                rows.into_iter().map(|(address, traffic)| BackendTraffic { address, traffic }).collect();
            backends.sort_by_key(|it| rank(&it.traffic));
            let backend_count = backends.len();
            backends.truncate(MAX_BACKENDS);
            ServiceTraffic { service, traffic, backend_count, backends }
        };
        let mut services: Vec<_> = self.rows.into_iter().map(service).collect();
        services.sort_by_key(|it| rank(&it.traffic));
        let service_count = services.len();
        services.truncate(MAX_SERVICES);
        let (seconds, notes) = ((now - self.start).as_secs_f64(), self.gaps.into_iter().collect());
        TopServices { node: node.into(), seconds, counts_bytes: self.has_bytes, service_count, services, notes }
    }
}
