//! What each `healthCheckNodePort` tells a load balancer: how many ready endpoints its Service has on this node.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use portolan_common::cache::View;
use portolan_common::model::{Family, Locality, Service, ServiceKey};

use crate::kernel::routes::host_addresses;
use crate::plan::Host;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub service: ServiceKey,
    pub family: Family,
    pub port: u16,
    /// Terminating ones do not count although they get traffic, so that the load balancer drains the node.
    pub local_endpoints: usize,
}

#[derive(Clone, Debug, Default)]
pub struct HealthChecks {
    /// In the order of their Services.
    pub checks: Vec<HealthCheck>,
    ranges: Vec<IpNet>,
}

impl HealthChecks {
    /// Where they are served: on the addresses of NodePorts. The answer changes with the host's addresses.
    pub fn addresses(&self) -> io::Result<Vec<IpAddr>> {
        let mut addresses = Vec::new();
        for range in &self.ranges {
            if range.prefix_len() == 0 || range.prefix_len() == range.max_prefix_len() {
                addresses.push(range.addr());
            } else {
                addresses.extend(host_addresses()?.into_iter().filter(|address| range.contains(address)));
            }
        }
        Ok(addresses)
    }
}

#[derive(Default)]
pub(crate) struct HealthCheckIndex {
    by_service: BTreeMap<ServiceKey, Vec<HealthCheck>>,
    ranges: Vec<IpNet>,
    changed: bool,
}

impl HealthCheckIndex {
    pub fn update(&mut self, view: &View, changed: &[ServiceKey]) {
        for key in changed {
            let new = view.service(key).and_then(|service| checks(service));
            self.changed |= self.by_service.remove(key) != new;
            self.by_service.extend(new.map(|checks| (key.clone(), checks)));
        }
    }

    pub fn take_changed(&mut self, host: &Host) -> Option<HealthChecks> {
        if !std::mem::take(&mut self.changed) && self.ranges == host.node_port_ranges {
            return None;
        }
        self.ranges.clone_from(&host.node_port_ranges);
        Some(HealthChecks {
            checks: self.by_service.values().flatten().cloned().collect(),
            ranges: self.ranges.clone(),
        })
    }
}

fn checks(service: &Service) -> Option<Vec<HealthCheck>> {
    let spec = &service.spec;
    let port = spec.exposure.as_ref()?.health_check_port.filter(|_| !spec.other_proxy)?;
    let ready_here = service.endpoints().filter(|endpoint| endpoint.ready && endpoint.node == Locality::Here);
    let addresses: BTreeSet<_> = ready_here.map(|endpoint| endpoint.address).collect();
    let check = |cluster_ip: &IpAddr| {
        let family = Family::of(*cluster_ip);
        let local_endpoints = addresses.iter().filter(|address| Family::of(**address) == family).count();
        HealthCheck { service: spec.key.clone(), family, port, local_endpoints }
    };
    Some(spec.cluster_ips().iter().map(check).collect())
}
