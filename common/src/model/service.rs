//! A Service, alone and joined with its slices.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use smallvec::SmallVec;

use super::{Endpoint, Protocol, ServiceKey, Slice};

/// The record that the proxy and DNS both read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub spec: Arc<ServiceSpec>,
    /// In the order of their names, so that the record does not depend on the order of events.
    pub slices: SmallVec<[Arc<Slice>; 2]>,
    /// It has no EndpointSlice, and `slices` stand for its Endpoints object.
    pub from_endpoints: bool,
}

impl Service {
    /// Every endpoint of every slice. An address may come more than once.
    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.slices.iter().flat_map(|slice| slice.endpoints.iter())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceSpec {
    pub key: ServiceKey,
    /// Seconds since the epoch. The older Service wins an address that two claim.
    pub created: i64,
    pub target: Target,
    pub ports: Box<[ServicePort]>,
    pub internal_policy: TrafficPolicy,
    /// The timeout of ClientIP affinity, in seconds.
    pub affinity: Option<u32>,
    /// Labelled for another proxy: DNS serves it, and the proxy leaves it alone.
    pub other_proxy: bool,
    /// It has the label `k8s-app: kube-dns`.
    pub labelled_as_dns: bool,
    /// The IPVS scheduler that its annotation asks for. Unchecked text.
    pub scheduler: Option<Box<str>>,
    /// False if its annotation asks that its dead backends be left alone.
    pub failover: bool,
    /// `None` for the usual Service, which only the cluster can reach.
    pub exposure: Option<Box<Exposure>>,
}

impl ServiceSpec {
    pub fn cluster_ips(&self) -> &[IpAddr] {
        match &self.target {
            Target::ClusterIps(addresses) => addresses,
            Target::Headless | Target::ExternalName(_) => &[],
        }
    }
}

/// What a Service's name stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// One address, or one of each family.
    ClusterIps(SmallVec<[IpAddr; 2]>),
    Headless,
    /// Lower-case DNS labels joined by dots, with no final dot.
    ExternalName(Box<str>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePort {
    /// Empty for an unnamed port. With the protocol, it joins the port to those of the slices.
    pub name: Box<str>,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
}

/// How a Service is reached from outside the cluster. Every list holds both families.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exposure {
    pub policy: TrafficPolicy,
    pub external_ips: Vec<IpAddr>,
    /// Only those in VIP mode.
    pub load_balancer_ips: Vec<IpAddr>,
    /// Those of a load balancer in Proxy mode, which only DNS gives out.
    pub proxy_ips: Vec<IpAddr>,
    /// The first name of a load balancer that has no address, in the form of [`Target::ExternalName`].
    pub load_balancer_hostname: Option<Box<str>>,
    /// `None` admits everyone. An empty list, left when no range could be read, admits no one.
    pub source_ranges: Option<Vec<IpNet>>,
    pub health_check_port: Option<u16>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TrafficPolicy {
    #[default]
    Cluster,
    Local,
}
