//! A node with a client and the backend `a`, and another node with `b` and `c`.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use portolan_lab::{
    Addresses, Arrivals, Attempt, Cluster, Host, Lab, Node, POD_CIDRS, Pod, Portolan, Probe, Protocol, Service, Wiring,
    json, wait_for,
};
use serde_json::Value;

pub const BINARY: &str = env!("CARGO_BIN_EXE_portolan");
pub const WEB: Addresses = Addresses::cluster_ip(80);
pub const BALANCER: Addresses = Addresses::load_balancer(1);
pub const NODE_PORT: u16 = 30080;
pub const POD_PORT: u16 = 8080;
pub const RATE: u32 = 50;

pub struct Scene {
    pub cluster: Cluster,
    pub node: Node,
    pub client: Pod,
    pub outsider: Host,
    pub a: Pod,
    pub b: Pod,
    pub c: Pod,
}

impl Scene {
    pub fn new(lab: &Lab) -> Self {
        Self::with(lab, Wiring::Routed, Cluster::manifests)
    }

    /// `shop/web` leads to all three backends.
    pub fn with(lab: &Lab, wiring: Wiring, cluster: fn(&Lab) -> Cluster) -> Self {
        let (node, other) = (lab.add_node(wiring), lab.add_node(Wiring::Routed));
        let ([client, a], [b, c]) =
            (["client", "a"].map(|it| node.add_pod(it)), ["b", "c"].map(|it| other.add_pod(it)));
        let (outsider, cluster) = (lab.add_outsider("outsider", &node), cluster(lab));
        cluster.apply(node.object().zone("east"));
        let scene = Self { cluster, node, client, outsider, a, b, c };
        [&scene.a, &scene.b, &scene.c].into_iter().for_each(|pod| drop(pod.serve(POD_PORT)));
        [&*scene.client, &scene.node, &scene.outsider].into_iter().for_each(Host::back_off_at_once);
        scene.serve(&web(), &[&scene.a, &scene.b, &scene.c]);
        scene
    }

    pub fn serve(&self, service: &Service, pods: &[&Pod]) {
        self.cluster.apply_service(service, &pods.iter().map(|pod| pod.endpoint()).collect::<Vec<_>>());
    }

    pub fn start(&self, mode: &str) -> Portolan {
        Portolan::start(BINARY, &self.node, &self.cluster, config(mode, json!({})))
    }

    pub fn probe(&self) -> Probe {
        Probe::new(&self.client, Protocol::Tcp, (WEB.v4, 80))
    }

    /// Each kind of client to each kind of frontend, in both families.
    pub fn every_way(&self) -> Vec<Probe> {
        let ways: [(&Host, Addresses, u16); 6] = [
            (&self.client, WEB, 80),
            (&self.client, BALANCER, 80),
            (&self.node, WEB, 80),
            (&self.node, self.node.addresses(), NODE_PORT),
            (&self.outsider, self.node.addresses(), NODE_PORT),
            (&self.outsider, BALANCER, 80),
        ];
        let both = |(client, addresses, port): (&Host, Addresses, u16)| {
            [addresses.v4, addresses.v6].map(|address| Probe::new(client, Protocol::Tcp, (address, port)))
        };
        ways.into_iter().flat_map(both).collect()
    }

    /// Runs a command that asks the daemon.
    pub fn ask(&self, words: &[&str]) -> String {
        self.node.run(BINARY, &[words, &["--state-dir", self.node.path("state").to_str().unwrap()]].concat())
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.ask(&["status", "--output", "json"])).unwrap()
    }

    pub fn metric(&self, name: &str) -> u64 {
        let page = self.node.http_get(([127, 0, 0, 1], 10249), "/metrics").unwrap().body;
        page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')).unwrap().parse().unwrap()
    }

    pub fn ejections(&self) -> u64 {
        self.metric("portolan_backend_ejections_total")
    }

    /// Waits until `status` lists exactly these addresses.
    #[track_caller]
    pub fn wait_for_ejected(&self, addresses: impl IntoIterator<Item = std::net::IpAddr>) {
        let wanted: BTreeSet<_> = addresses.into_iter().map(|ip| SocketAddr::new(ip, POD_PORT).to_string()).collect();
        wait_for(&format!("{wanted:?} to be ejected"), || {
            let status = self.status();
            let listed = status["ejected"].as_array().unwrap().iter().map(|it| it["backend"].as_str().unwrap().into());
            if listed.collect::<BTreeSet<String>>() == wanted { Ok(()) } else { Err(status["ejected"].clone()) }
        });
    }
}

pub fn config(mode: &str, failover: Value) -> Value {
    json!({"proxy": {"mode": mode, "fallback": false, "clusterCIDRs": POD_CIDRS, "failover": failover}})
}

pub fn web() -> Service {
    let service = Service::new("shop", "web").cluster_ips(WEB).port("http", Protocol::Tcp, 80, POD_PORT);
    service.node_port(NODE_PORT).load_balancer(BALANCER)
}

/// Starts traffic, and waits until each client has had an answer.
pub fn warm(probes: Vec<Probe>, per_second: u32) -> Arrivals {
    let count = probes.len().max(20);
    let traffic = Arrivals::start(probes, per_second);
    expect_no_failure(&traffic.next(count));
    traffic
}

#[track_caller]
pub fn expect_no_failure(attempts: &[Attempt]) {
    let failed: Vec<_> = attempts.iter().filter(|attempt| attempt.has_failed()).collect();
    assert!(failed.is_empty() && !attempts.is_empty(), "{} of {} failed: {failed:?}", failed.len(), attempts.len());
}

pub fn answerers(attempts: &[Attempt]) -> Vec<&str> {
    Vec::from_iter(BTreeSet::from_iter(attempts.iter().filter_map(|attempt| attempt.outcome.backend())))
}

#[track_caller]
pub fn wait_for_answerers(traffic: &Arrivals, names: &[&str]) {
    wait_for(&format!("{names:?} to answer"), || {
        let attempts = traffic.next(40);
        if answerers(&attempts) == names { Ok(()) } else { Err(answerers(&attempts).join(" ")) }
    });
}
