//! Which clients a frontend admits, and which backends each of them gets.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use portolan_common::model::TrafficPolicy;

use crate::plan::{Backend, Failover, Frontend, FrontendKind, Plan};

pub(super) struct Target {
    pub plan: Arc<Plan>,
    pub frontend: Frontend,
    /// Pods and this host.
    insiders: Arc<[IpNet]>,
    /// The clients that are not dropped. `None` is everyone.
    pub admitted: Option<Box<[IpNet]>>,
}

impl Target {
    pub fn new(plan: Arc<Plan>, frontend: Frontend, insiders: Arc<[IpNet]>) -> Self {
        let listed = plan.source_ranges.as_deref().filter(|_| frontend.kind == FrontendKind::LoadBalancer);
        let starved = !plan.refuses() && plan.backends(frontend.policy).is_empty();
        let served = starved.then_some(if frontend.kind == FrontendKind::ClusterIp { &[] } else { &insiders[..] });
        let admitted = match (listed, served) {
            (Some(listed), Some(served)) => Some(intersection(listed, served)),
            (listed, served) => listed.or(served).map(Box::from),
        };
        Self { plan, frontend, insiders, admitted }
    }

    /// What the connections that outlive the frontend see: all backends have left.
    pub fn withdrawn(&self) -> Self {
        let (cluster, local, draining) = Default::default();
        let failover = Failover { is_on: self.plan.failover.is_on, ..Failover::default() };
        Self::new(
            Arc::new(Plan { cluster, local, draining, failover, ..Plan::clone(&self.plan) }),
            self.frontend,
            Arc::default(),
        )
    }

    pub fn admits(&self, client: IpAddr) -> bool {
        self.admitted.as_deref().is_none_or(|ranges| contains(ranges, client))
    }

    /// `None` for a client that gets no backend.
    pub fn backends(&self, client: IpAddr) -> Option<&[Backend]> {
        let local = self.frontend.policy == TrafficPolicy::Local
            && (self.frontend.kind == FrontendKind::ClusterIp || !contains(&self.insiders, client));
        let backends = if local { &self.plan.local } else { &self.plan.cluster };
        (!backends.is_empty() && self.admits(client)).then_some(backends)
    }
}

fn contains(ranges: &[IpNet], client: IpAddr) -> bool {
    ranges.iter().any(|range| range.contains(&client))
}

/// Two ranges are apart, or one lies inside the other.
fn intersection(first: &[IpNet], second: &[IpNet]) -> Box<[IpNet]> {
    let inside = |inner: &[IpNet], outer: &[IpNet]| -> Vec<IpNet> {
        inner.iter().copied().filter(|range| outer.iter().any(|outer| outer.contains(range))).collect()
    };
    crate::plan::merged(&[inside(first, second), inside(second, first)].concat()).into()
}
