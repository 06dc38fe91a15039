//! Where DNS listens, and whom it answers there.

use std::net::IpAddr;

use portolan_lab::dns::{RecordType, ResponseCode};
use portolan_lab::{Addresses, Endpoint, Family, Host, Lab, POD_CIDRS, Protocol, Service, json, sealed, wait_until};

use crate::scene::{DNS, EXTERNAL, Scene, WEB, assert_serves, lookup};

/// A machine with public addresses, and a route to the cluster through the node.
fn stranger(lab: &Lab, scene: &Scene) -> Host {
    let host = lab.add_outsider("stranger", &scene.node);
    let link = host.run("ip", &["-o", "route", "show", "default"]);
    let link = link.split_whitespace().skip_while(|word| *word != "dev").nth(1).unwrap();
    for family in Family::BOTH {
        let (public, node) = (Addresses::external(99).get(family), scene.node.address(family));
        host.add_address(public, link);
        for server in [node, DNS.get(family)] {
            let via = if server == node { String::new() } else { format!("via {node}") };
            host.ip(&format!("route add {server} {via} dev {link} src {public}"));
        }
        scene.node.ip(&format!("route add {public} via {}", host.address(family)));
    }
    host
}

#[test]
fn no_listener_is_an_open_resolver() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let stranger = stranger(lab, &scene);
        let mut daemon = scene.start(json!({"proxy": {"clusterCIDRs": POD_CIDRS}, "dns": {"listen": ["[::]:5353"]}}));
        for client in [&*scene.pod, lab.gateway(), &*scene.node] {
            assert_serves(client, scene.node.addresses(), 5353);
        }
        let on_node = scene.node.addresses().into_iter().map(|address| (address, 5353));
        for server in on_node.chain(DNS.into_iter().map(|address| (address, 53))) {
            let query = portolan_lab::dns::query(EXTERNAL, RecordType::A);
            let reply = stranger.dns_exchange(Protocol::Udp, server, &query).unwrap();
            assert_eq!((reply.response_code, reply.recursion_available), (ResponseCode::Refused, false), "{server:?}");
            assert_eq!(lookup(&stranger, Protocol::Tcp, server, EXTERNAL), None);
        }
        assert_eq!(lab.upstream().asked(), []);
        daemon.wait_for_log("dns.allow");

        let shuts_pods_out = json!({"listen": ["[::]:5353"], "allow": ["198.51.100.0/24"]});
        daemon.set_config(json!({"checkEdits": false, "dns": shuts_pods_out}));
        daemon.restart();
        assert_serves(&stranger, [scene.node.address(Family::V4)], 5353);
        assert_serves(&scene.node, DNS, 53);
        assert_eq!(scene.ask(EXTERNAL, RecordType::A).response_code, ResponseCode::Refused);
    });
}

#[test]
fn a_node_of_another_subnet_is_answered_while_its_own_daemon_is_down() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let far_node = stranger(lab, &scene);
        let _daemon = scene.start(json!({"proxy": {"clusterCIDRs": POD_CIDRS}, "dns": {"endpointPort": 53}}));
        let is_answered = || lookup(&far_node, Protocol::Tcp, (scene.node.addresses().v4, 53), WEB).is_some();
        assert!(!is_answered());
        let down = Endpoint::new(Addresses::external(99)).node("far").not_ready();
        scene.cluster.apply_service(&Service::kube_dns(), &[scene.node.endpoint(), down]);
        wait_until("the far node to be known", is_answered);
        assert_serves(&far_node, [scene.node.addresses().v4], 53);
    });
}

#[test]
fn a_wildcard_listener_replies_from_the_address_that_was_asked() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let _daemon = scene.start(json!({"dns": {"listen": ["[::]:5353", "0.0.0.0:5354"], "cache": {"sizeMiB": 0}}}));
        // The client's socket is connected, so it takes no reply from any other address.
        let addresses = || scene.node.addresses().into_iter().chain(scene.node.pod_gateway());
        assert_serves(&scene.pod, addresses(), 5353);
        assert_serves(&scene.pod, addresses().filter(IpAddr::is_ipv4), 5354);
        for address in addresses() {
            assert!(lookup(&scene.pod, Protocol::Udp, (address, 5353), EXTERNAL).is_some_and(|found| found.len() == 1));
        }
    });
}

#[test]
fn kubelets_that_were_set_up_for_a_node_local_cache_are_served() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let link_local = IpAddr::from([169, 254, 20, 10]);
        let _daemon = scene.start(json!({"dns": {"extraAddresses": [link_local]}}));
        for client in [&*scene.pod, &*scene.node] {
            assert_serves(client, DNS.into_iter().chain([link_local]), 53);
        }
    });
}
