//! CoreDNS on a Corefile, and Portolan on what was imported from it, get the same questions.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use portolan_lab::dns::{self, RecordType, ResponseCode};
use portolan_lab::{
    Addresses, Cluster, Endpoint, Host, Lab, Portolan, Process, Protocol, Service, Upstream, Wiring, json, sealed,
    wait_until,
};

use crate::{BINARY, import, kubeadm_add_on, save};

const ADDRESS_NAMES: [&str; 24] = [
    "web.shop.svc.cluster.local",
    "db.shop.svc.cluster.local",
    "none.shop.svc.cluster.local",
    "10-1-2-3.shop.pod.cluster.local",
    "www.outside.test",
    "none.outside.test",
    "shop.corp.test",
    "below.shop.corp.test",
    "status.corp.test",
    "web.old.corp.test",
    "none.old.corp.test",
    "preview.corp.test",
    "a.b.preview.corp.test",
    "app.legacy.corp.test",
    "a.b.vm.cloud.test",
    "a.b.c.vm.cloud.test",
    "git.corp.test",
    "node1",
    "node2",
    "node2.corp.test",
    "node3",
    "www.lab.corp.test",
    "www.qa.corp.test",
    "lab.corp.test.outside.test",
];
const REVERSE_NAMES: [&str; 4] =
    ["20.0.96.10.in-addr.arpa", "11.2.0.192.in-addr.arpa", "7.100.51.198.in-addr.arpa", "7.113.0.203.in-addr.arpa"];

#[test]
fn kubeadms_corefile_is_answered_alike() {
    sealed(|lab| {
        let cluster = Cluster::api_server(lab);
        let corefile =
            fs::read_to_string(kubeadm_add_on(lab, &cluster, "coredns", "jsonpath={.data.Corefile}")).unwrap();
        cluster.delete(Service::kube_dns());
        let config_map = kubeadm_add_on(lab, &cluster, "coredns", "yaml");
        cluster.delete(Service::kube_dns());
        compare(lab, &cluster, &corefile, &config_map, 53);
    });
}

/// `PORTOLAN_COREFILE` names another one, which may use the same port and upstreams.
#[test]
fn a_customised_corefile_is_answered_alike() {
    let own = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/import/samples/Corefile");
    let file = std::env::var("PORTOLAN_COREFILE").unwrap_or(own.into());
    sealed(|lab| compare(lab, &Cluster::api_server(lab), &fs::read_to_string(&file).unwrap(), file.as_ref(), 5353));
}

fn compare(lab: &Lab, cluster: &Cluster, corefile: &str, imported: &Path, port: u16) {
    let node = lab.add_node(Wiring::Routed);
    let (client, pod) = (node.add_pod("client"), node.add_pod("coredns"));
    let (_tls_upstream, roots) = upstreams(lab);
    let service = |namespace, name| Service::new(namespace, name).port("http", Protocol::Tcp, 80, 8080);
    cluster.apply(node.object());
    cluster.apply(Service::kube_dns());
    cluster.apply(service("shop", "web").cluster_ips(Addresses::cluster_ip(20)));
    cluster.apply(service("edge", "ingress").cluster_ips(Addresses::cluster_ip(21)));
    cluster.apply_service(&service("shop", "db").headless(), &[Endpoint::new(Addresses::pod(1, 99))]);

    // This CoreDNS is older than `disable`.
    let access = format!("pods insecure\nkubeconfig {} lab", cluster.api().kubeconfig().display());
    let lines = corefile.lines().filter(|line| !line.trim_start().starts_with("disable "));
    let corefile = lines.collect::<Vec<_>>().join("\n").replace("pods insecure", &access);
    let folder = imported.parent().unwrap();
    let corefile = corefile.replace("import custom", &format!("import {}/custom", folder.display()));
    pod.set_resolv_conf(&fs::read_to_string("/etc/resolv.conf").unwrap());
    let mut command = pod.command("coredns");
    command.arg("-conf").arg(save(&pod, "Corefile", &corefile)).current_dir(folder).env("SSL_CERT_FILE", &roots);
    let coredns = pod.spawn_command("coredns", command);

    let (mut config, _) = import("--corefile", imported);
    config["dns"]["caFile"] = json!(roots);
    let _daemon = Portolan::start(BINARY, &node, cluster, config);

    let servers = [SocketAddr::new(Addresses::CLUSTER_DNS.v4, 53), SocketAddr::new(pod.addresses().v4, port)];
    wait_until("CoreDNS to sync", || {
        let reply =
            client.dns_exchange(Protocol::Tcp, servers[1], &dns::query("dns-version.cluster.local", RecordType::TXT));
        reply.is_ok() && coredns.log().contains("CoreDNS-")
    });
    let addresses = ADDRESS_NAMES.iter().flat_map(|name| [(name, RecordType::A), (name, RecordType::AAAA)]);
    let (mut answered, mut differences) = (0, Vec::new());
    for (name, kind) in addresses.chain(REVERSE_NAMES.iter().map(|name| (name, RecordType::PTR))) {
        let [ours, theirs] = servers.map(|server| ask(&client, server, name, kind));
        answered += usize::from(!theirs.1.is_empty());
        if ours != theirs {
            differences.push(format!("{name} {kind}\n  Portolan: {ours:?}\n  CoreDNS:  {theirs:?}"));
        }
    }
    assert!(differences.is_empty() && answered >= 10, "{answered} answered\n{}", differences.join("\n"));
}

/// The code, and the answers with their TTLs. No name is asked twice, so none has aged.
fn ask(client: &Host, server: SocketAddr, name: &str, kind: RecordType) -> (ResponseCode, Vec<String>) {
    let reply = client.dns_exchange(Protocol::Udp, server, &dns::query(name, kind)).unwrap();
    let mut answers: Vec<_> = reply.answers.iter().map(ToString::to_string).collect();
    answers.sort();
    (reply.metadata.response_code, answers)
}

/// Each upstream gives its own address for the external names, so that an answer tells which one was asked.
fn upstreams(lab: &Lab) -> (Process, String) {
    let host = lab.gateway();
    host.ip("address add 192.0.2.53/32 dev lan\naddress add 192.0.2.54/32 dev lan\naddress add 192.0.2.85/32 dev lan");
    let start = |address: &str| Upstream::start(host, [address.parse().unwrap()]);
    for upstream in [lab.upstream().clone(), start("192.0.2.53:53"), start("192.0.2.54:5300"), start("192.0.2.85:53")] {
        let own: IpAddr = upstream.addresses()[0].ip();
        for name in
            ["www.outside.test", "www.lab.corp.test", "www.qa.corp.test", "a.b.vm.cloud.test", "a.b.c.vm.cloud.test"]
        {
            upstream.add_address(name, own);
        }
        upstream.add_address("app.legacy.corp.test", own);
        upstream.add_address("app.legacy.corp.test", "2001:db8::1".parse().unwrap());
        let name = |text: &str| dns::Name::from_ascii(text).unwrap();
        let pointer = dns::RData::PTR(hickory_proto::rr::rdata::PTR(name(&format!("{own}.test."))));
        upstream.add_record(dns::Record::from_rdata(name("7.100.51.198.in-addr.arpa."), 60, pointer));
    }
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
