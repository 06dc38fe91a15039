//! Cluster names, as the cluster changes.

use std::net::Ipv4Addr;

use portolan_lab::dns::{self, RecordType, ResponseCode};
use portolan_lab::{Addresses, Cluster, Endpoint, Family, Portolan, Protocol, json, sealed, wait_until};

use crate::scene::{BINARY, DNS, EXTERNAL, EXTERNAL_IP, Scene, WEB, WEB_IPS, lookup, service};

#[test]
fn the_first_query_after_a_change_is_right() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let _daemon = scene.start(json!({}));
        let name = "new.shop.svc.cluster.local";
        assert_eq!(scene.ask(name, RecordType::A).response_code, ResponseCode::NXDomain);
        for number in [30, 31] {
            let address = Addresses::cluster_ip(number).v4;
            let reverse = dns::Name::from(address).to_string();
            scene.cluster.apply(service("shop", "new").cluster_ips([address]));
            // Another name shows when the change has arrived, so this one is not asked in between.
            wait_until("the change to arrive", || !scene.ask(&reverse, RecordType::PTR).answers.is_empty());
            assert_eq!(scene.addresses(name), [address].into());
        }
        assert_eq!(lab.upstream().asked(), [], "cluster names never go upstream");
    });
}

#[test]
fn no_cluster_name_is_denied_while_slices_cannot_be_listed() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        let zoo = service("shop", "zoo").headless();
        scene.cluster.apply_service(&zoo, &[scene.pod.endpoint()]);
        let rbac = "rbac.authorization.k8s.io";
        let role = |resources: &[&str]| {
            let rule = json!({"apiGroups": ["*"], "resources": resources, "verbs": ["get", "list", "watch"]});
            json!({
                "apiVersion": format!("{rbac}/v1"),
                "kind": "ClusterRole",
                "metadata": {"name": "dns"},
                "rules": [rule],
            })
        };
        scene.cluster.apply(role(&["services", "namespaces", "nodes", "servicecidrs", "networkpolicies"]));
        scene.cluster.apply(json!({
            "apiVersion": format!("{rbac}/v1"),
            "kind": "ClusterRoleBinding",
            "metadata": {"name": "dns"},
            "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "dns"},
            "subjects": [{"apiGroup": rbac, "kind": "User", "name": "dns"}],
        }));
        let path = scene.cluster.api().kubeconfig();
        let mut kubeconfig: serde_json::Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        kubeconfig["users"][0]["user"]["as"] = "dns".into();
        std::fs::write(path, kubeconfig.to_string()).unwrap();

        let mut daemon = Portolan::launch(BINARY, &scene.node, &scene.cluster, json!({}));
        let outside = || lookup(&scene.pod, Protocol::Udp, (DNS.v4, 53), EXTERNAL);
        wait_until("external names to resolve", || outside() == Some([EXTERNAL_IP].into()));
        let name = "zoo.shop.svc.cluster.local";
        assert_eq!(scene.ask(name, RecordType::A).response_code, ResponseCode::ServFail);
        assert!(!daemon.is_ready());

        scene.cluster.apply(role(&["*"]));
        daemon.wait_ready();
        assert_eq!(scene.addresses(name), [scene.pod.address(Family::V4)].into());
    });
}

#[test]
fn a_large_headless_service_fills_a_datagram_and_comes_whole_over_tcp() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let endpoints: Vec<_> = (0..250).map(|n| Endpoint::new([Ipv4Addr::new(10, 244, 9, n).into()])).collect();
        scene.cluster.apply_service(&service("default", "headless").headless(), &endpoints);
        let _daemon = scene.start(json!({}));
        let ask = |over, kind, size: Option<u16>| {
            let mut query = dns::query("headless.default.svc.cluster.local", kind);
            size.inspect(|size| _ = query.edns.insert(Default::default()).set_max_payload(*size));
            let reply = scene.pod.dns_exchange(over, (DNS.v4, 53), &query).unwrap();
            (reply.truncation, reply.answers.len(), dns::addresses(&reply).len())
        };
        assert_eq!(ask(Protocol::Udp, RecordType::A, None), (true, 28, 28));
        assert_eq!(ask(Protocol::Udp, RecordType::A, Some(4096)), (true, 73, 73));
        assert_eq!(ask(Protocol::Tcp, RecordType::A, None), (false, 250, 250));
        assert_eq!(ask(Protocol::Tcp, RecordType::SRV, None), (false, 250, 0));
        assert_eq!(scene.pod.resolve("headless").len(), 250);
    });
}

#[test]
fn the_ptr_of_a_hostname_always_comes_first() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let endpoint = || Endpoint::new([Addresses::pod(1, 77).v4]);
        scene.cluster.apply_service(&service("shop", "all").headless(), &[endpoint()]);
        scene.cluster.apply_service(&service("shop", "zoo").headless(), &[endpoint().hostname("zoo-0")]);
        let _daemon = scene.start(json!({}));
        for _ in 0..50 {
            let reply = scene.ask("77.1.244.10.in-addr.arpa", RecordType::PTR);
            let targets: Vec<_> = reply.answers.iter().map(|record| record.data.to_string()).collect();
            assert_eq!(targets, ["zoo-0.zoo.shop.svc.cluster.local.", "10-244-1-77.all.shop.svc.cluster.local."]);
        }
    });
}

#[test]
fn the_query_log_keeps_to_its_zones_and_results() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let log = json!({"enabled": true, "zones": ["shop.svc.cluster.local"], "results": ["denial"]});
        let daemon = scene.start(json!({"dns": {"queryLog": log}}));
        assert_eq!(scene.addresses(WEB), [WEB_IPS.v4].into());
        scene.ask("other.default.svc.cluster.local", RecordType::A);
        scene.ask("gone.shop.svc.cluster.local", RecordType::A);
        daemon.wait_for_log("name=gone.shop.svc.cluster.local. type=A result=NXDOMAIN source=cluster");
        assert_eq!(daemon.log().matches("DNS query").count(), 1);
    });
}
