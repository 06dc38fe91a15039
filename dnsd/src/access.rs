//! Who gets answers. No listener is an open resolver, and no default cuts off a pod.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use foldhash::HashSet;
use ipnet::IpNet;
use nix::sys::socket::SockaddrStorage;
use portolan_common::cache::View;
use portolan_common::config::Config;
use portolan_common::model::{Family, ServiceKey};

use crate::per_service::PerService;
use crate::wire::Transport;

/// What the Internet does not route, and so what clusters take their addresses from.
const PRIVATE: [IpNet; 9] = [
    v4(10, 0, 8),
    v4(172, 16, 12),
    v4(192, 168, 16),
    v4(100, 64, 10),
    v4(198, 18, 15),
    v4(169, 254, 16),
    v4(240, 0, 4),
    v6(0xfc00, 7),
    v6(0xfe80, 10),
];
/// Cloud networks give their nodes and pods public IPv6 addresses from one range of this size.
const IPV6_SITE_PREFIX: u8 = 56;

/// Who can reach a listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    /// It is on a ClusterIP or a link-local address, which only the cluster routes.
    Cluster,
    /// It is on an address of the node, which may be public.
    Node,
}

#[derive(Clone, Copy)]
pub struct Client {
    pub address: SocketAddr,
    pub transport: Transport,
    pub audience: Audience,
}

pub struct Access {
    /// The node's own addresses, and those that we listen on, which its processes use as their source.
    own: Vec<IpAddr>,
    /// The configured list. Unless it is empty, it replaces the rest.
    allow: Vec<IpNet>,
    pods: Vec<IpNet>,
    subnets: Vec<IpNet>,
    dns_service: Option<ServiceKey>,
    dns_endpoints: PerService<HashSet<IpAddr>>,
}

impl Access {
    /// `interfaces` holds the node's addresses, each with the length of its subnet.
    pub fn new(config: &Config, interfaces: &[IpNet]) -> Self {
        let listened = config.dns.addresses.iter().chain(&config.dns.extra_addresses).copied();
        let mut own: Vec<_> = interfaces.iter().map(IpNet::addr).chain(listened).collect();
        own.sort_unstable();
        let subnets = interfaces.iter().filter(|net| (1..net.max_prefix_len()).contains(&net.prefix_len()));
        Self {
            own,
            allow: config.dns.allow.clone(),
            pods: config.proxy.cluster_cidrs.clone(),
            subnets: IpNet::aggregate(&subnets.copied().collect()),
            dns_service: config.dns.service.clone(),
            dns_endpoints: PerService::new(|service| service.endpoints().map(|endpoint| endpoint.address).collect()),
        }
    }

    pub fn admits(&self, client: IpAddr, audience: Audience, view: &View) -> bool {
        let client = client.to_canonical();
        let is_node = || client.is_loopback() || self.own.binary_search(&client).is_ok();
        if !self.allow.is_empty() {
            let is_cluster_ip = || view.services_at(client).any(|service| service.spec.cluster_ips().contains(&client));
            return within(&self.allow, client) || is_node() || is_cluster_ip();
        }
        let pods_are_known = self.pods.iter().any(|range| Family::of(range.addr()) == Family::of(client));
        let presumed = match (audience, pods_are_known) {
            // A pod may have any address, public ones included.
            (Audience::Cluster, false) => true,
            // The ranges may be incomplete: further pools and networks get added. Other nodes ask too.
            (Audience::Cluster, true) | (Audience::Node, false) => {
                within(&PRIVATE, client) || self.shares_ipv6_site(client)
            }
            (Audience::Node, true) => false,
        };
        presumed
            || within(&self.pods, client)
            || within(&self.subnets, client)
            || is_node()
            || view.node().is_some_and(|node| within(&node.pod_cidrs, client) || node.addresses.contains(&client))
            || view.first_address_from(client) == Some(client)
            || self.is_dns_endpoint(client, view)
    }

    /// Whether `dns.allow` is set.
    pub fn has_list(&self) -> bool {
        !self.allow.is_empty()
    }

    /// A node asks the others just when its own daemon is down, and so is not a ready endpoint.
    fn is_dns_endpoint(&self, client: IpAddr, view: &View) -> bool {
        let service = view.dns_service(self.dns_service.as_ref());
        service.is_some_and(|service| self.dns_endpoints.of(service).contains(&client))
    }

    /// Whether a Service or pod may have this address, as far as can be told without a view.
    pub fn may_be_internal(&self, address: IpAddr) -> bool {
        within(&PRIVATE, address) || within(&self.pods, address)
    }

    fn shares_ipv6_site(&self, client: IpAddr) -> bool {
        let site = IpNet::new(client, IPV6_SITE_PREFIX);
        site.is_ok_and(|site| self.own.iter().any(|own| !own.is_loopback() && site.contains(own)))
    }
}

fn within(ranges: &[IpNet], address: IpAddr) -> bool {
    ranges.iter().any(|range| range.contains(&address))
}

const fn v4(first: u8, second: u8, len: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(first, second, 0, 0)), len)
}

const fn v6(first: u16, len: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(first, 0, 0, 0, 0, 0, 0, 0)), len)
}

/// The node's addresses with the lengths of their subnets, sorted.
pub fn interfaces() -> nix::Result<Vec<IpNet>> {
    let ip = |address: Option<SockaddrStorage>| {
        let address = address?;
        let v4 = address.as_sockaddr_in().map(|v4| IpAddr::V4(v4.ip()));
        v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    };
    // IPVS keeps every ClusterIP on that link.
    let interfaces = nix::ifaddrs::getifaddrs()?.filter(|interface| interface.interface_name != "kube-ipvs0");
    let mut all: Vec<_> =
        interfaces.filter_map(|one| IpNet::with_netmask(ip(one.address)?, ip(one.netmask)?).ok()).collect();
    all.sort_unstable();
    all.dedup();
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a cluster listener, and a node listener, answer the client.
    fn admitted(config: &str, client: &str) -> (bool, bool) {
        let interfaces = ["198.51.100.7/24", "2001:db8:0:1::7/64"].map(|net| net.parse().unwrap());
        let access = Access::new(&Config::parse(config).unwrap(), &interfaces);
        [Audience::Cluster, Audience::Node]
            .map(|to| access.admits(client.parse().unwrap(), to, &View::default()))
            .into()
    }

    #[test]
    fn with_unknown_pod_ranges_no_pod_is_cut_off_and_the_node_is_closed_to_the_internet() {
        for client in ["10.1.2.3", "100.64.0.9", "::ffff:10.1.2.3", "198.51.100.9", "2001:db8:0:2::9", "::1"] {
            assert_eq!(admitted("", client), (true, true), "{client}");
        }
        for client in ["203.0.113.9", "::ffff:203.0.113.9", "2001:db8:1::9"] {
            assert_eq!(admitted("", client), (true, false), "{client}");
        }
    }

    #[test]
    fn known_pod_ranges_narrow_their_own_family() {
        let config = "proxy: {clusterCIDRs: [10.244.0.0/16]}";
        assert_eq!(admitted(config, "10.244.1.2"), (true, true));
        assert_eq!(admitted(config, "198.51.100.9"), (true, true));
        assert_eq!(admitted(config, "10.1.2.3"), (true, false));
        assert_eq!(admitted(config, "203.0.113.9"), (false, false));
        assert_eq!(admitted(config, "2001:db8:1::9"), (true, false));
    }

    #[test]
    fn a_dns_pod_answers_nodes_of_other_subnets_unless_they_could_be_anybody() {
        let config = "proxy: {clusterCIDRs: [10.244.0.0/16, 'fd00:244::/32']}";
        for (node, expected) in
            [("172.20.3.4", true), ("2001:db8:0:2::9", true), ("203.0.113.9", false), ("2001:db8:1::9", false)]
        {
            assert_eq!(admitted(config, node), (expected, false), "{node}");
        }
    }

    #[test]
    fn a_list_replaces_everything_but_the_node_itself() {
        let config = "dns: {allow: [203.0.113.0/24]}";
        for (client, expected) in
            [("203.0.113.9", true), ("198.51.100.7", true), ("198.51.100.9", false), ("10.1.2.3", false)]
        {
            assert_eq!(admitted(config, client), (expected, expected), "{client}");
        }
    }
}
