//! What the modes need to know besides Services: the configuration, resolved against this node.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use portolan_common::cache::View;
use portolan_common::config::{DetectLocalMode, NodePortAddress, ProxyConfig};
use portolan_common::model::Family;

use crate::plan::Address;

/// Every list of ranges holds both families, is sorted, and has no overlaps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    pub local_pods: LocalPods,
    pub masquerade_all: bool,
    /// Traffic from these ranges to a backend outside them is masqueraded.
    pub masquerade_outside: Vec<IpNet>,
    /// The packet mark, a single bit, that asks for masquerade.
    pub masquerade_mark: u32,
    /// The Node's addresses, internal ones first. Empty if there is no Node.
    pub node_addresses: Vec<IpAddr>,
    /// NodePorts answer on the host's own addresses in these ranges, loopback apart.
    pub node_port_ranges: Vec<IpNet>,
    /// Whether NodePorts answer on 127.0.0.1 and ::1 as well.
    pub node_ports_on_loopback: bool,
    /// Addresses in these ranges that are no ClusterIP are dropped.
    pub service_cidrs: Vec<IpNet>,
    /// Frontends on which this daemon's own DNS listens. A mode that binds sockets must leave them free.
    pub dns: Vec<Address>,
    /// Whether connections are retried and counted, for the plans that ask for it.
    pub failover: bool,
    pub resets_stuck_connections: bool,
}

/// How to tell that a packet comes from a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LocalPods {
    /// By its source. A family without a range has no way to tell.
    Ranges(Vec<IpNet>),
    Interface(String),
    InterfacePrefix(String),
}

impl Host {
    pub fn new(config: &ProxyConfig, view: &View, dns: Vec<Address>) -> Self {
        let node = view.node().cloned().unwrap_or_default();
        let local_pods = match config.detect_local.mode {
            DetectLocalMode::ClusterCidr => LocalPods::Ranges(merged(&config.cluster_cidrs)),
            DetectLocalMode::NodeCidr => LocalPods::Ranges(merged(&node.pod_cidrs)),
            DetectLocalMode::BridgeInterface => LocalPods::Interface(config.detect_local.bridge_interface.clone()),
            DetectLocalMode::InterfaceNamePrefix => {
                LocalPods::InterfacePrefix(config.detect_local.interface_name_prefix.clone())
            }
        };
        let everything = Family::ALL.map(|family| IpNet::new_assert(family.unspecified(), 0));
        let mut node_port_ranges = Vec::new();
        let mut node_ports_on_loopback = false;
        for entry in &config.node_port_addresses {
            match entry {
                // A Node that lists no address says nothing of which ones are meant.
                NodePortAddress::Primary if node.addresses.is_empty() => node_port_ranges.extend(everything),
                NodePortAddress::Primary => node_port_ranges.extend(node.addresses.iter().copied().map(IpNet::from)),
                NodePortAddress::All => node_port_ranges.extend(everything),
                NodePortAddress::Range(range) if !range.addr().is_loopback() => node_port_ranges.push(*range),
                NodePortAddress::Localhost | NodePortAddress::Range(_) => node_ports_on_loopback = true,
            }
        }
        Self {
            local_pods,
            masquerade_all: config.masquerade_all,
            masquerade_outside: if config.masquerade_outside_backends {
                merged(&config.cluster_cidrs)
            } else {
                Vec::new()
            },
            masquerade_mark: 1 << config.masquerade_bit,
            node_addresses: node.addresses,
            node_port_ranges: merged(&node_port_ranges),
            node_ports_on_loopback,
            service_cidrs: merged(view.service_cidrs()),
            dns,
            failover: config.failover.enabled,
            resets_stuck_connections: config.failover.enabled && config.failover.reset_stuck_connections,
        }
    }

    /// Whether NodePorts answer on `address`, which is one of the host's own.
    pub fn serves_node_ports_on(&self, address: IpAddr) -> bool {
        if address.is_loopback() {
            self.node_ports_on_loopback && (address == Ipv4Addr::LOCALHOST || address == Ipv6Addr::LOCALHOST)
        } else {
            self.node_port_ranges.iter().any(|range| range.contains(&address))
        }
    }
}

/// Sorted, and without any range that lies inside another.
pub(crate) fn merged(ranges: &[IpNet]) -> Vec<IpNet> {
    let mut ranges: Vec<_> = ranges.iter().map(IpNet::trunc).collect();
    ranges.sort_unstable();
    ranges.dedup_by(|later, earlier| earlier.contains(&*later));
    ranges
}
