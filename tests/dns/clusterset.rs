//! The zone of multicluster Services. The CoreDNS at hand is older than that feature, so it serves twins of the imports,
//! as ordinary Services, in that zone. The names of endpoints hold their cluster, and are checked against a table.

use portolan_lab::dns::{RecordType, ResponseCode};
use portolan_lab::{Addresses, Cluster, CoreDns, Endpoint, json, sealed, wait_for, wait_until};
use serde_json::Value;

use crate::scene::{DNS, Scene, service};

const GROUP: &str = "multicluster.x-k8s.io";

fn import(name: &str, spec: Value) -> Value {
    let metadata = json!({"namespace": "shop", "name": name});
    json!({"apiVersion": format!("{GROUP}/v1alpha1"), "kind": "ServiceImport", "metadata": metadata, "spec": spec})
}

fn imported_slices(name: &str, cluster: &str, endpoints: &[Endpoint]) -> Vec<Value> {
    let labels =
        json!({"multicluster.kubernetes.io/service-name": name, "multicluster.kubernetes.io/source-cluster": cluster});
    let slices = service("shop", name).headless().slices(endpoints).into_iter();
    slices.map(|slice| json!(slice.suffix(cluster).set("metadata.labels", &labels))).collect()
}

fn records(scene: &Scene, server: std::net::IpAddr, front: &str, kind: RecordType) -> (ResponseCode, Vec<String>) {
    let reply = scene.pod.dns_query(server, &format!("{front}.clusterset.local"), kind).unwrap();
    let mut records: Vec<_> = reply.answers.iter().map(|record| record.data.to_string()).collect();
    records.sort();
    (reply.response_code, records)
}

#[test]
fn imports_are_answered_as_coredns_answers_their_twins_and_followed() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        let (cluster, pod) = (&scene.cluster, scene.node.add_pod("coredns"));
        let ours = |front: &str, kind| records(&scene, DNS.v4, front, kind);
        let mut daemon = scene.start(json!({"dns": {"multicluster": true}}));
        wait_until("a warning", || scene.status()["warnings"].to_string().contains("is not installed"));
        assert_eq!(ours("api.shop.svc", RecordType::A).0, ResponseCode::NXDomain);

        cluster.install_kind(GROUP, "v1alpha1", "ServiceImport", true);
        let (api, ports) = (Addresses::cluster_ip(30), json!([{"name": "http", "port": 80}]));
        let [east, west, unready] = [1, 2, 3].map(|host| Endpoint::new([Addresses::pod(9, host).v4]));
        let (east, unready) = (east.hostname("db-0"), unready.not_ready());
        cluster.apply(import("api", json!({"type": "ClusterSetIP", "ips": [api.v4, api.v6], "ports": ports})));
        cluster.apply_all(["db", "idle"].map(|name| import(name, json!({"type": "Headless", "ports": ports}))));
        cluster.apply_all(imported_slices("db", "east", &[east.clone(), unready.clone()]));
        cluster.apply_all(imported_slices("db", "west.eu", std::slice::from_ref(&west)));
        daemon.restart();
        assert_eq!(ours("db.shop.svc", RecordType::A).1.len(), 2, "the first query waits for the list");

        let [one, two] = [1, 2].map(|host| Addresses::pod(9, host).v4.to_string());
        let west_name = format!("{}.west.eu.db.shop.svc", two.replace('.', "-"));
        let targets = [&west_name, "db-0.east.db.shop.svc"].map(|name| format!("0 50 8080 {name}.clusterset.local."));
        for (front, kind, code, expected) in [
            ("db-0.east.db.shop.svc", RecordType::A, ResponseCode::NoError, &[one][..]),
            (&west_name, RecordType::A, ResponseCode::NoError, &[two]),
            ("_http._tcp.db.shop.svc", RecordType::SRV, ResponseCode::NoError, &targets),
            ("east.db.shop.svc", RecordType::A, ResponseCode::NoError, &[]),
            ("db-0.west.eu.db.shop.svc", RecordType::A, ResponseCode::NXDomain, &[]),
            ("db-0.db.shop.svc", RecordType::A, ResponseCode::NXDomain, &[]),
            ("web.shop.svc", RecordType::A, ResponseCode::NXDomain, &[]),
        ] {
            assert_eq!(ours(front, kind), (code, expected.to_vec()), "{front}");
        }

        let twin = |name| service("shop", name);
        cluster.apply(twin("api").cluster_ips(api));
        cluster.apply(twin("idle").headless());
        cluster.apply_service(&twin("db").headless(), &[east, west, unready]);
        let _coredns =
            CoreDns::start_with(&pod, &CoreDns::corefile(cluster, "").replace("cluster.local", "clusterset.local"));
        let fronts = ["api.shop.svc", "db.shop.svc", "idle.shop.svc", "none.shop.svc", "shop.svc", "none.svc", "svc"];
        let addresses = fronts.into_iter().flat_map(|front| [(front, RecordType::A), (front, RecordType::AAAA)]);
        let ports =
            ["api.shop.svc", "_http._tcp.api.shop.svc", "_ftp._tcp.api.shop.svc"].map(|it| (it, RecordType::SRV));
        for (front, kind) in addresses.chain(ports) {
            assert_eq!(ours(front, kind), records(&scene, pod.addresses().v4, front, kind), "{front} {kind}");
        }

        imported_slices("db", "east", &[]).into_iter().take(1).for_each(|slice| cluster.delete(slice));
        cluster.delete(import("api", json!({})));
        wait_for("both changes", || match ["db.shop.svc", "api.shop.svc"].map(|it| ours(it, RecordType::A).1.len()) {
            [1, 0] => Ok(()),
            other => Err(other),
        });
        assert_eq!(scene.status()["warnings"], json!([]));
    });
}

#[test]
fn imports_are_read_from_manifests_too() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let member = Addresses::pod(9, 1).v4;
        scene.cluster.apply(import("db", json!({"type": "Headless"})));
        scene.cluster.apply_all(imported_slices("db", "east", &[Endpoint::new([member])]));
        let _daemon = scene.start(json!({"dns": {"multicluster": true}}));
        assert_eq!(scene.addresses("db.shop.svc.clusterset.local"), [member].into());
        assert_eq!(scene.status()["problemCount"], 0);
    });
}
