//! CoreDNS on a Corefile, and Portolan on what was imported from it, get the same questions.

use std::fs;
use std::path::Path;

use portolan_lab::dns::{Message, RecordType, ResponseCode};
use portolan_lab::{Cluster, Lab, Service, sealed};

use crate::scene::Scene;
use crate::{import, kubeadm_add_on};

const EXTERNAL_NAMES: [&str; 6] = [
    "www.outside.test",
    "www.lab.corp.test",
    "www.qa.corp.test",
    "a.b.vm.cloud.test",
    "a.b.c.vm.cloud.test",
    "app.legacy.corp.test",
];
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
    let scene = Scene::new(lab, cluster);
    scene.publish(&EXTERNAL_NAMES);
    scene.publish_as("app.legacy.corp.test", "2001:db8::1".parse().unwrap());
    let pair = scene.start(corefile, imported.parent().unwrap(), port, import("--corefile", imported).0);
    let addresses = ADDRESS_NAMES.iter().flat_map(|name| [(name, RecordType::A), (name, RecordType::AAAA)]);
    let (mut answered, mut differences) = (0, Vec::new());
    for (name, kind) in addresses.chain(REVERSE_NAMES.iter().map(|name| (name, RecordType::PTR))) {
        let [ours, theirs] = pair.ask(name, kind).map(outcome);
        answered += usize::from(!theirs.1.is_empty());
        if ours != theirs {
            differences.push(format!("{name} {kind}\n  Portolan: {ours:?}\n  CoreDNS:  {theirs:?}"));
        }
    }
    assert!(differences.is_empty() && answered >= 10, "{answered} answered\n{}", differences.join("\n"));
}

/// The code, and the answers with their TTLs. No name is asked twice, so none has aged.
fn outcome(reply: Message) -> (ResponseCode, Vec<String>) {
    let mut answers: Vec<_> = reply.answers.iter().map(ToString::to_string).collect();
    answers.sort();
    (reply.metadata.response_code, answers)
}
