//! What most tests start from: one node, one pod, the DNS Service with no backend, and `shop/web`.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use portolan_lab::dns::{self, Message, RecordType};
use portolan_lab::{Addresses, Cluster, Host, Lab, Node, PATIENCE, Pod, Portolan, Protocol, Service, Wiring};
use serde_json::Value;

pub const BINARY: &str = env!("CARGO_BIN_EXE_portolan");
pub const DNS: Addresses = Addresses::CLUSTER_DNS;
pub const WEB: &str = "web.shop.svc.cluster.local";
pub const WEB_IPS: Addresses = Addresses::cluster_ip(20);
pub const EXTERNAL: &str = "www.outside.test";
pub const EXTERNAL_IP: IpAddr = Addresses::external(80).v4;

pub struct Scene {
    pub node: Node,
    pub pod: Pod,
    pub cluster: Cluster,
}

impl Scene {
    pub fn new(lab: &Lab) -> Self {
        Self::with(lab, Cluster::manifests)
    }

    pub fn with(lab: &Lab, cluster: fn(&Lab) -> Cluster) -> Self {
        let node = lab.add_node(Wiring::Routed);
        let cluster = cluster(lab);
        cluster.apply_all([Service::kube_dns(), service("shop", "web").cluster_ips(WEB_IPS)]);
        lab.upstream().add_address(EXTERNAL, EXTERNAL_IP);
        Self { pod: node.add_pod("client"), node, cluster }
    }

    pub fn start(&self, config: Value) -> Portolan {
        Portolan::start(BINARY, &self.node, &self.cluster, config)
    }

    pub fn status(&self) -> Value {
        let state = self.node.path("state");
        serde_json::from_str(&self.node.run(BINARY, &["status", "-o", "json", "--state-dir", state.to_str().unwrap()]))
            .unwrap()
    }

    /// The sum of its series.
    pub fn metric(&self, name: &str) -> u64 {
        let page = self.node.http_get(([127, 0, 0, 1], 10249), "/metrics").unwrap().body;
        let values = page.lines().filter(|line| line.starts_with(name)).map(|line| line.rsplit(' ').next().unwrap());
        values.map(|value| value.parse::<f64>().unwrap() as u64).sum()
    }

    /// Asks cluster DNS from the pod, once, over UDP.
    #[track_caller]
    pub fn ask(&self, name: &str, kind: RecordType) -> Message {
        self.pod.dns_query(DNS.v4, name, kind).unwrap()
    }

    #[track_caller]
    pub fn addresses(&self, name: &str) -> BTreeSet<IpAddr> {
        dns::addresses(&self.ask(name, RecordType::A))
    }
}

pub fn service(namespace: &str, name: &str) -> Service {
    Service::new(namespace, name).port("http", Protocol::Tcp, 80, 8080)
}

/// The IPv4 addresses that `server` gives `client` for a name. `None` if no reply comes.
pub fn lookup(client: &Host, over: Protocol, server: impl Into<SocketAddr>, name: &str) -> Option<BTreeSet<IpAddr>> {
    client.dns_exchange(over, server, &dns::query(name, RecordType::A)).ok().map(|reply| dns::addresses(&reply))
}

/// Requires the right answer for `shop/web`, over both protocols, from each of the addresses.
#[track_caller]
pub fn assert_serves(client: &Host, addresses: impl IntoIterator<Item = IpAddr>, port: u16) {
    for address in addresses {
        for over in [Protocol::Udp, Protocol::Tcp] {
            let found = lookup(client, over, (address, port), WEB);
            assert_eq!(found, Some([WEB_IPS.v4].into()), "{} asked {address} over {over}", client.name());
        }
    }
}

/// A socket in the calling thread's namespace, connected to cluster DNS.
pub fn socket() -> UdpSocket {
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    socket.connect((DNS.v4, 53)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

pub fn receive(socket: &UdpSocket) -> std::io::Result<Message> {
    let mut buffer = [0; 1500];
    socket.recv(&mut buffer).map(|len| Message::from_vec(&buffer[..len]).unwrap())
}
