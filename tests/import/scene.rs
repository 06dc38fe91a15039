//! A node on which CoreDNS runs a Corefile in a pod, while Portolan runs what was imported from it.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use portolan_lab::dns::{self, Message, RecordType};
use portolan_lab::{
    Addresses, Cluster, Endpoint, Family, Lab, Node, Pod, Portolan, Process, Protocol, Service, Upstream, Wiring, json,
    wait_until,
};
use serde_json::Value;

use crate::{BINARY, save};

pub struct Scene<'a> {
    cluster: &'a Cluster,
    node: Node,
    pub client: Pod,
    pod: Pod,
    upstreams: Vec<Upstream>,
    _tls_upstream: Process,
    /// The file of the certificate that the TLS upstream shows.
    roots: String,
}

/// Both servers, while they run.
pub struct Pair<'a> {
    client: &'a Pod,
    /// The addresses and port of each.
    servers: [(Addresses, u16); 2],
    _daemon: Portolan,
    _coredns: Process,
}

impl<'a> Scene<'a> {
    pub fn new(lab: &Lab, cluster: &'a Cluster) -> Self {
        let node = lab.add_node(Wiring::Routed);
        let (client, pod) = (node.add_pod("client"), node.add_pod("coredns"));
        pod.set_resolv_conf(&fs::read_to_string("/etc/resolv.conf").unwrap());
        let service = |namespace, name| Service::new(namespace, name).port("http", Protocol::Tcp, 80, 8080);
        cluster.apply(node.object());
        cluster.apply(Service::kube_dns());
        cluster.apply(service("shop", "web").cluster_ips(Addresses::cluster_ip(20)));
        cluster.apply(service("edge", "ingress").cluster_ips(Addresses::cluster_ip(21)));
        cluster.apply_service(&service("shop", "db").headless(), &[Endpoint::new(Addresses::pod(1, 99))]);

        let host = lab.gateway();
        host.ip(
            "address add 192.0.2.53/32 dev lan\naddress add 192.0.2.54/32 dev lan\naddress add 192.0.2.85/32 dev lan",
        );
        let start = |address: &str| Upstream::start(host, [address.parse().unwrap()]);
        let upstreams =
            vec![lab.upstream().clone(), start("192.0.2.53:53"), start("192.0.2.54:5300"), start("192.0.2.85:53")];
        for upstream in &upstreams {
            let name = |text: &str| dns::Name::from_ascii(text).unwrap();
            let own = upstream.addresses()[0].ip();
            let pointer = dns::RData::PTR(hickory_proto::rr::rdata::PTR(name(&format!("{own}.test."))));
            upstream.add_record(dns::Record::from_rdata(name("7.100.51.198.in-addr.arpa."), 60, pointer));
        }
        let (_tls_upstream, roots) = tls_upstream(lab);
        Self { cluster, node, client, pod, upstreams, _tls_upstream, roots }
    }

    /// Each upstream gives each name an address of its own, so that an answer tells who was asked for what.
    pub fn publish(&self, names: &[&str]) {
        for (own, upstream) in (0..).zip(&self.upstreams) {
            (1..).zip(names).for_each(|(index, name)| upstream.add_address(name, [198, 18, own, index].into()));
        }
    }

    pub fn publish_as(&self, name: &str, address: IpAddr) {
        self.upstreams.iter().for_each(|upstream| upstream.add_address(name, address));
    }

    pub fn was_asked(&self, name: &str) -> bool {
        self.upstreams.iter().flat_map(Upstream::asked).any(|question| question.name.to_string() == format!("{name}."))
    }

    /// CoreDNS runs in `folder`, and listens on `port`.
    pub fn start(&self, corefile: &str, folder: &Path, port: u16, mut config: Value) -> Pair<'_> {
        // This CoreDNS is older than `disable`.
        let access = format!("kubeconfig {} lab\npods ", self.cluster.api().kubeconfig().display());
        let lines = corefile.lines().filter(|line| !line.trim_start().starts_with("disable "));
        let corefile = lines.collect::<Vec<_>>().join("\n").replace("pods ", &access);
        let corefile = corefile.replace("import custom", &format!("import {}/custom", folder.display()));
        let mut command = self.pod.command("coredns");
        command.arg("-conf").arg(save(&self.pod, "Corefile", &corefile));
        command.current_dir(folder).env("SSL_CERT_FILE", &self.roots);
        let coredns = self.pod.spawn_command("coredns", command);

        config["dns"]["caFile"] = json!(self.roots);
        let daemon = Portolan::start(BINARY, &self.node, self.cluster, config);
        let servers = [(Addresses::CLUSTER_DNS, 53), (self.pod.addresses(), port)];
        wait_until("CoreDNS to sync", || {
            let query = dns::query("dns-version.cluster.local", RecordType::TXT);
            self.client.dns_exchange(Protocol::Tcp, (servers[1].0.v4, port), &query).is_ok()
                && coredns.log().contains("CoreDNS-")
        });
        Pair { client: &self.client, servers, _daemon: daemon, _coredns: coredns }
    }
}

impl Pair<'_> {
    /// Portolan's reply, and CoreDNS's.
    pub fn ask(&self, name: &str, kind: RecordType) -> [Message; 2] {
        self.ask_over(Family::V4, name, kind)
    }

    pub fn ask_over(&self, family: Family, name: &str, kind: RecordType) -> [Message; 2] {
        self.servers.map(|(Addresses { v4, v6 }, port)| {
            let server = (if family == Family::V4 { v4 } else { v6 }, port);
            self.client.dns_exchange(Protocol::Udp, server, &dns::query(name, kind)).unwrap()
        })
    }
}

fn tls_upstream(lab: &Lab) -> (Process, String) {
    let host = lab.gateway();
    let [key, certificate] = ["tls.key", "tls.crt"].map(|name| host.path(name).display().to_string());
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=dns.corp.test \
                   -addext subjectAltName=DNS:dns.corp.test -addext basicConstraints=CA:FALSE";
    host.run(
        "openssl",
        &[&request.split_whitespace().collect::<Vec<_>>()[..], &["-keyout", &key, "-out", &certificate]].concat(),
    );
    let corefile = format!("tls://.:853 {{\ntls {certificate} {key}\nforward . 192.0.2.85\n}}\n");
    let process = host.spawn("coredns", &["-conf".as_ref(), save(host, "Corefile", &corefile).as_os_str()]);
    process.wait_for_log("CoreDNS-");
    (process, certificate)
}
