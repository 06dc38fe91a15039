//! The topology: a gateway, nodes and outside clients on one link, and pods behind the nodes.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::Mutex;

use crate::{Addresses, Endpoint, Host, NodeObject, Outcome, PodObject, Probe, Protocol, RUNTIME, Upstream, wait_for};

pub(crate) const GATEWAY: Addresses = Addresses::lan(1);
pub(crate) const UPSTREAM: Addresses = Addresses::lan(53);
const FIRST_NODE: u8 = 11;
const FIRST_OUTSIDER: u8 = 100;

/// The cluster's network. It starts with a gateway, which drops what is not for itself, and an upstream resolver.
pub struct Lab {
    folder: PathBuf,
    gateway: Host,
    upstream: Upstream,
    nodes: Mutex<Vec<Node>>,
    outsiders: AtomicU8,
}

/// How a node attaches its pods. Either way the node's end of each link has a name that starts with `veth`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wiring {
    /// A link and a host route for each pod, as Calico does it.
    Routed,
    /// The bridge `cni0`, with hairpin mode and bridge netfilter, as flannel does it.
    Bridged,
}

impl Lab {
    pub(crate) fn new(folder: PathBuf) -> Self {
        LazyLock::force(&RUNTIME);
        fs::create_dir(folder.join("logs")).expect("create the log folder");
        let gateway = Host::adopt(&folder, "gateway", GATEWAY);
        gateway.ip(&format!(
            "link set lo up
             link add lan address 02:00:00:00:00:01 up type bridge mcast_snooping 0
             {}
             address add {}/32 dev lan
             address add {}/128 dev lan nodad preferred_lft 0
             route add blackhole 0.0.0.0/0
             route add blackhole ::/0",
            assign(GATEWAY, "lan", 24, 64),
            UPSTREAM.v4,
            UPSTREAM.v6,
        ));
        let upstream = Upstream::start(&gateway, UPSTREAM.into_iter().map(|address| (address, 53).into()));
        Self { folder, gateway, upstream, nodes: Mutex::default(), outsiders: AtomicU8::new(FIRST_OUTSIDER) }
    }

    /// A folder for the test's own files, removed when it ends.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The namespace that the test's threads start in, and the API server's. It has routes to all pods.
    pub fn gateway(&self) -> &Host {
        &self.gateway
    }

    /// The resolver that /etc/resolv.conf names on every host but the pods.
    pub fn upstream(&self) -> &Upstream {
        &self.upstream
    }

    pub fn nodes(&self) -> Vec<Node> {
        self.nodes.lock().clone()
    }

    /// Adds `node1` at `192.168.50.11`, then `node2` and so on, with routes between all their pods.
    pub fn add_node(&self, wiring: Wiring) -> Node {
        let mut nodes = self.nodes.lock();
        assert!(nodes.len() < 80, "the lab has room for 80 nodes");
        let number = nodes.len() as u8 + 1;
        let mut free = (FIRST_NODE..FIRST_OUTSIDER).filter(|last| Addresses::lan(*last) != UPSTREAM);
        let host = self.join_lan(&format!("node{number}"), free.nth(nodes.len()).expect("an address"), GATEWAY);
        host.sysctl("net.ipv4.ip_forward", "1");
        host.sysctl("net.ipv6.conf.all.forwarding", "1");
        let node = Node { host, number, wiring, lab_folder: self.folder.clone(), next_pod: Arc::new(AtomicU8::new(2)) };
        if wiring == Wiring::Bridged {
            let addresses = assign(node.pod_gateway(), "cni0", 24, 64);
            node.ip(&format!("link add cni0 address 02:00:00:00:00:02 up type bridge mcast_snooping 0\n{addresses}"));
            let loaded = node.enter(|| Path::new("/proc/sys/net/bridge").exists());
            assert!(loaded, "bridged pods need the br_netfilter module: run tests/run, which loads it");
            node.sysctl("net.bridge.bridge-nf-call-iptables", "1");
            node.sysctl("net.bridge.bridge-nf-call-ip6tables", "1");
        }
        self.gateway.ip(&node.routes_to_pods());
        for other in nodes.iter() {
            other.ip(&node.routes_to_pods());
            node.ip(&other.routes_to_pods());
        }
        nodes.push(node.clone());
        node
    }

    /// Adds a machine on the nodes' link that is no part of the cluster. Its default route is `via`, so that node
    /// gets what it sends to load balancer and external addresses.
    pub fn add_outsider(&self, name: &str, via: &Node) -> Host {
        let number = self.outsiders.fetch_add(1, Ordering::Relaxed);
        assert!(number < 200, "the lab has room for 100 outsiders");
        self.join_lan(name, number, via.addresses())
    }

    fn join_lan(&self, name: &str, number: u8, router: Addresses) -> Host {
        let host = Host::create(&self.folder, name, Addresses::lan(number));
        self.gateway.ip(&format!("link add lan{number} master lan up type veth peer name eth0 netns {name}"));
        bring_up(&host, 24, 64, router);
        host
    }
}

/// A node. It is a [`Host`] too.
#[derive(Clone, Debug)]
pub struct Node {
    host: Host,
    number: u8,
    wiring: Wiring,
    lab_folder: PathBuf,
    next_pod: Arc<AtomicU8>,
}

impl Node {
    /// Adds a pod with the resolv.conf that a kubelet gives to the namespace `default`. Names are unique in a lab.
    pub fn add_pod(&self, name: &str) -> Pod {
        let number = self.next_pod.fetch_add(1, Ordering::Relaxed);
        assert!(number < 255, "a node has room for 253 pods");
        let addresses = Addresses::pod(self.number, number);
        let host = Host::create(&self.lab_folder, name, addresses);
        let link = format!("veth{number}");
        let create = format!("link add {link} up type veth peer name eth0 netns {name}");
        match self.wiring {
            Wiring::Routed => {
                let gateway = assign(self.pod_gateway(), &link, 32, 128);
                let Addresses { v4, v6 } = addresses;
                self.ip(&format!("{create}\n{gateway}\nroute add {v4} dev {link}\nroute add {v6} dev {link}"));
                bring_up(&host, 32, 128, self.pod_gateway());
            }
            Wiring::Bridged => {
                self.ip(&format!(
                    "{create}\nlink set {link} master cni0\nlink set {link} type bridge_slave hairpin on"
                ));
                bring_up(&host, 24, 64, self.pod_gateway());
            }
        }
        host.set_resolv_conf(&format!(
            "search default.svc.cluster.local svc.cluster.local cluster.local\nnameserver {}\noptions ndots:5\n",
            Addresses::CLUSTER_DNS.v4
        ));
        Pod { host, node: self.name().into() }
    }

    /// The node's addresses on its pods' links. Local pods see masqueraded traffic come from these.
    pub fn pod_gateway(&self) -> Addresses {
        Addresses::pod(self.number, 1)
    }

    pub fn pod_cidrs(&self) -> [String; 2] {
        let Addresses { v4, v6 } = Addresses::pod(self.number, 0);
        [format!("{v4}/24"), format!("{v6}/64")]
    }

    /// The Node object, with this node's addresses and pod ranges.
    pub fn object(&self) -> NodeObject {
        NodeObject::new(self.name()).addresses("InternalIP", self.addresses()).pod_cidrs(self.pod_cidrs())
    }

    /// An endpoint for a server on the node's own network.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint::new(self.addresses()).node(self.name())
    }

    fn routes_to_pods(&self) -> String {
        let ([v4, v6], via) = (self.pod_cidrs(), self.addresses());
        format!("route add {v4} via {}\nroute add {v6} via {}", via.v4, via.v6)
    }
}

/// A pod. It is a [`Host`] too.
#[derive(Clone, Debug)]
pub struct Pod {
    host: Host,
    node: String,
}

impl Pod {
    /// A ready endpoint with this pod's addresses and node.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint::new(self.addresses()).node(&self.node)
    }

    pub fn object(&self, namespace: &str) -> PodObject {
        PodObject::running(namespace, self.name(), &self.node, self.addresses())
    }

    /// Gives it the resolv.conf that a kubelet writes for a pod in this namespace.
    pub fn search_as_in(&self, namespace: &str, server: std::net::IpAddr, node_domains: &[&str]) {
        let search =
            format!("{namespace}.svc.cluster.local svc.cluster.local cluster.local {}", node_domains.join(" "));
        self.set_resolv_conf(&format!("search {search}\nnameserver {server}\noptions ndots:5\n"));
    }
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

fn assign(Addresses { v4, v6 }: Addresses, link: &str, v4_prefix: u8, v6_prefix: u8) -> String {
    format!("address add {v4}/{v4_prefix} dev {link}\naddress add {v6}/{v6_prefix} dev {link} nodad")
}

/// Configures `eth0`, and returns once the router answers: a new link loses packets until the kernel notices it.
fn bring_up(host: &Host, v4_prefix: u8, v6_prefix: u8, router: Addresses) {
    host.ip(&format!(
        "link set lo up
         link set eth0 up
         {}
         route add 0.0.0.0/0 via {} dev eth0 onlink
         route add ::/0 via {} dev eth0 onlink",
        assign(host.addresses(), "eth0", v4_prefix, v6_prefix),
        router.v4,
        router.v6,
    ));
    for address in router {
        let discard_port = Probe::new(host, Protocol::Udp, (address, 9)).timeout(Duration::from_millis(200));
        wait_for(&format!("{} to reach {address}", host.name()), || match discard_port.send() {
            Outcome::Refused => Ok(()),
            other => Err(other),
        });
    }
}
