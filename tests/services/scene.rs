//! The cluster that the suite runs in. Only the first node runs a proxy, so every result is that node's doing.

use std::cell::Cell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicU32, Ordering};

use portolan_lab::{
    Addresses, Cluster, Endpoint, Family, Host, Lab, Node, NodeObject, Pod, Probe, Protocol, SERVICE_CIDRS, Wiring,
    is_emulated,
};

use crate::subject::Subject;

/// Every backend serves both ports.
pub const TARGET_PORT: u16 = 8080;
pub const OTHER_TARGET_PORT: u16 = 8081;
/// A daemon of the node's own listens on this port of the wildcard address.
pub const HOST_DAEMON_PORT: u16 = 2222;
pub const ZONE: &str = "here";

/// On the node's link, but not in its Node object.
pub const SECOND_NODE_ADDRESS: Addresses = Addresses::lan(210);
/// On the node's link, and its Node object's `ExternalIP`.
pub const PUBLIC_NODE_ADDRESS: Addresses = Addresses::lan(211);
/// An address of the node that nobody has a route to.
const UNROUTED: Addresses = Addresses {
    v4: IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)),
    v6: IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 2, 0, 0, 0, 0, 1)),
};

/// Who answered. The variants' names are the names that the backends give.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Server {
    /// Pods on the proxy's node.
    Local1,
    Local2,
    /// Pods on the other node.
    Remote1,
    Remote2,
    /// Servers on the nodes' own addresses.
    ThisNode,
    OtherNode,
    HostDaemon,
    /// The default gateway, which answers whatever the node lets through untranslated. Without it, a missing rule
    /// would look like a drop.
    Beyond,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Client {
    /// A pod on the node that is nobody's backend.
    Pod,
    /// The pod that is [`Server::Local1`].
    Itself,
    /// A pod on the other node, whose traffic is routed through this one.
    RemotePod,
    Host,
    /// The node, from an address that only masquerade can bring replies back to.
    UnroutedHost,
    Outsider,
    /// A second outsider, which source ranges leave out.
    Stranger,
}

pub struct Scene<'a> {
    pub lab: &'a Lab,
    pub subject: Subject,
    pub wiring: Wiring,
    pub cluster: Cluster,
    pub node: Node,
    pub other_node: Node,
    pub outsider: Host,
    stranger: Host,
    client: Pod,
    backends: [Pod; 4],
    services: Cell<u8>,
}

impl Server {
    pub const PODS: [Server; 4] = [Server::Local1, Server::Local2, Server::Remote1, Server::Remote2];

    pub fn named(name: &str) -> Self {
        let others = [Server::ThisNode, Server::OtherNode, Server::HostDaemon, Server::Beyond];
        Self::PODS.into_iter().chain(others).find(|server| server.name() == name).unwrap()
    }

    pub fn name(self) -> String {
        format!("{self:?}")
    }
}

impl<'a> Scene<'a> {
    pub fn new(lab: &'a Lab, subject: Subject, wiring: Wiring) -> Self {
        let cluster = if subject == Subject::KubeProxy { Cluster::api_server } else { Cluster::manifests };
        Self::with_cluster(lab, subject, wiring, cluster)
    }

    pub fn with_cluster(lab: &'a Lab, subject: Subject, wiring: Wiring, cluster: fn(&Lab) -> Cluster) -> Self {
        assert!(!is_emulated() || Protocol::available().contains(&Protocol::Sctp), "the guest should have SCTP");
        let (node, other_node) = (lab.add_node(wiring), lab.add_node(wiring));
        let backends = Server::PODS.map(|server| {
            let local = matches!(server, Server::Local1 | Server::Local2);
            let pod = if local { &node } else { &other_node }.add_pod(&server.name());
            pod.serve(TARGET_PORT);
            pod.serve(OTHER_TARGET_PORT);
            pod
        });
        for (server, host) in [(Server::ThisNode, &node), (Server::OtherNode, &other_node)] {
            host.serve_as(&server.name(), on_port(host.addresses(), TARGET_PORT));
        }
        let wildcard = Family::BOTH.map(unspecified);
        node.serve_as(&Server::HostDaemon.name(), on_port(wildcard, HOST_DAEMON_PORT));
        add_addresses_and_routes(lab, &node, &other_node);

        let scene = Self {
            lab,
            subject,
            wiring,
            cluster: cluster(lab),
            outsider: lab.add_outsider("outsider", &node),
            stranger: lab.add_outsider("stranger", &node),
            client: node.add_pod("client"),
            node,
            other_node,
            backends,
            services: Cell::new(0),
        };
        scene.cluster.apply(scene.node_object());
        scene
    }

    pub fn node_object(&self) -> NodeObject {
        self.node.object().addresses("ExternalIP", PUBLIC_NODE_ADDRESS).zone(ZONE)
    }

    /// A number for a new Service, from which its addresses and ports follow.
    pub fn next_number(&self) -> u8 {
        self.services.set(self.services.get() + 1);
        self.services.get()
    }

    pub fn endpoint(&self, server: Server) -> Endpoint {
        match server {
            Server::ThisNode => self.node.endpoint(),
            Server::OtherNode => self.other_node.endpoint(),
            pod => self.backends[pod as usize].endpoint(),
        }
    }

    pub fn host(&self, client: Client) -> &Host {
        match client {
            Client::Pod => &self.client,
            Client::Itself => &self.backends[Server::Local1 as usize],
            Client::RemotePod => &self.backends[Server::Remote2 as usize],
            Client::Host | Client::UnroutedHost => &self.node,
            Client::Outsider => &self.outsider,
            Client::Stranger => &self.stranger,
        }
    }

    pub fn addresses(&self, client: Client) -> Addresses {
        if client == Client::UnroutedHost { UNROUTED } else { self.host(client).addresses() }
    }

    /// Whether a backend that sees `source` sees the node.
    pub fn is_node(&self, source: IpAddr) -> bool {
        self.node.addresses().contains(source) || self.node.pod_gateway().contains(source)
    }

    /// A probe from a port that has not been used lately, so that it meets no earlier flow's state.
    pub fn probe(&self, client: Client, protocol: Protocol, target: SocketAddr) -> Probe {
        static SENT: AtomicU32 = AtomicU32::new(0);
        let port = 11_000 + (SENT.fetch_add(1, Ordering::Relaxed) % 19_000) as u16;
        let family = Family::of(target.ip());
        // Unbound, SCTP would use every address that its host has.
        let bound = client == Client::UnroutedHost || (protocol == Protocol::Sctp && !target.ip().is_loopback());
        let source = if bound { self.addresses(client).get(family) } else { unspecified(family) };
        Probe::new(self.host(client), protocol, target).source((source, port)).abortive()
    }
}

fn add_addresses_and_routes(lab: &Lab, node: &Node, other_node: &Node) {
    // Deprecated, so that IPv6 does not pick them as a source. IPv4 never picks a secondary address.
    for (Addresses { v4, v6 }, link, v4_reach) in
        [(SECOND_NODE_ADDRESS, "eth0", "24"), (PUBLIC_NODE_ADDRESS, "eth0", "24"), (UNROUTED, "lo", "32 scope host")]
    {
        node.ip(&format!("address add {v4}/{v4_reach} dev {link}\naddress add {v6} dev {link} nodad preferred_lft 0"));
    }

    let (balancers, external) = (Addresses::load_balancer(0), Addresses::external(0));
    let v4 = [SERVICE_CIDRS[0].into(), format!("{}/24", balancers.v4), format!("{}/24", external.v4)];
    let v6 = [SERVICE_CIDRS[1].into(), format!("{}/64", balancers.v6), format!("{}/64", external.v6)];
    for (ranges, via) in [v4, v6].into_iter().zip(node.addresses()) {
        other_node.ip(&ranges.clone().map(|range| format!("route add {range} via {via}\n")).concat());
        lab.gateway().ip(&ranges.map(|range| format!("route add local {range} dev lo\n")).concat());
    }
    lab.gateway().sysctl("net.ipv6.ip_nonlocal_bind", "1");
}

pub fn on_port(addresses: impl IntoIterator<Item = IpAddr>, port: u16) -> impl Iterator<Item = SocketAddr> {
    addresses.into_iter().map(move |address| (address, port).into())
}

fn unspecified(family: Family) -> IpAddr {
    if family == Family::V4 { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}
