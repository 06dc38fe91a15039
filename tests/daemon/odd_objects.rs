//! An odd object is served or reported by name, and every other Service goes on updating.

use portolan_lab::{Addresses, EndpointSlice, Family, Outcome, Probe, Protocol, Service, json, sealed, wait_until};

use crate::scene::{POD_PORT, Scene, WEB, service, web};

fn odd_objects_hold_up_no_other(lab: &portolan_lab::Lab, mode: &str) {
    let scene = Scene::new(lab);
    let (a, b) = ([scene.a.endpoint()], [scene.b.endpoint()]);
    let vip = Addresses::cluster_ip;
    let (long, balancer, shared) = ("x".repeat(63), Addresses::load_balancer(1), Addresses::external(1));
    let one_family =
        |name, number| Service::new("shop", name).cluster_ips([vip(number).v4]).port("", Protocol::Tcp, 80, POD_PORT);
    let created = |service: Service, year| service.set("metadata.creationTimestamp", format!("{year}-01-01T00:00:00Z"));
    let older = created(service("older", vip(4)).external_ips(shared), 2020);
    let ranges = [format!(" {}/32 ", scene.client.addresses().v4), "10.244.0.0/16".into(), "10.244.1.7/24".into()];
    for (service, endpoints) in [
        (Service::new(&long, &long).cluster_ips(vip(11)).port(&long, Protocol::Tcp, 80, POD_PORT), &a),
        (one_family("ranges", 3).load_balancer(balancer).source_ranges(ranges), &a),
        (older.clone(), &a),
        (created(service("newer", vip(5)).external_ips(shared), 2024), &b),
        (one_family("zeros", 6).set("spec.clusterIPs", ["010.096.000.006"]), &a),
        (service("future", vip(7)).set("spec.internalTrafficPolicy", "Nearby").set("spec.type", "Mesh"), &a),
        (service("broken", vip(8)).set("spec.ports", json!([{"port": "http"}])), &a),
    ] {
        scene.cluster.apply_service(&service, endpoints);
    }
    scene.cluster.apply(EndpointSlice::new(&web(), Family::V4).suffix("broken").set("endpoints", "none"));
    scene.serve_web(&[&scene.a]);
    let daemon = scene.start(mode);

    for address in [vip(11).v6, balancer.v4, shared.v4, shared.v6, vip(6).v4, vip(7).v4, WEB.v4] {
        scene.wait_for_backends((address, 80), &["a"]);
    }
    assert_eq!(scene.resolve(&format!("{long}.{long}")), vip(11).into_iter().collect());
    let other_family = Probe::new(&scene.client, Protocol::Tcp, (balancer.v6, 80));
    assert_eq!(other_family.timeout(std::time::Duration::from_millis(300)).send(), Outcome::TimedOut);
    for report in [
        "Service shop/newer: 203.0.113.1:80/TCP is left out, because Service shop/older has it"
            .replace("203.0.113.1", &shared.v4.to_string()),
        "Service shop/future: internalTrafficPolicy \"Nearby\" is unknown".into(),
        "Service shop/broken: it is not served, because it cannot be decoded: spec.ports[0].port".into(),
        "broken: it is not served, because it cannot be decoded: endpoints".into(),
    ] {
        assert!(daemon.log().contains(&report), "no {report:?}");
    }

    scene.serve_web(&[&scene.b]);
    scene.cluster.delete(older);
    scene.wait_for_backends((WEB.v4, 80), &["b"]);
    scene.wait_for_backends((shared.v4, 80), &["b"]);
    wait_until("the deleted name to go", || scene.resolve("older.shop").is_empty());
}

#[test]
fn in_nftables_mode() {
    sealed(|lab| odd_objects_hold_up_no_other(lab, "nftables"));
}

#[test]
fn in_userspace_mode() {
    sealed(|lab| odd_objects_hold_up_no_other(lab, "userspace"));
}

#[test]
fn faulty_objects_and_a_taken_health_check_port_are_all_problems_and_few_log_lines() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let faulty = |number: u16| {
            let service = service(&format!("s{number}"), Addresses::cluster_ip(100 + number));
            service.set("spec.externalIPs", ["nonsense"])
        };
        scene.cluster.apply_all((0..100).map(faulty));
        let balanced = web().node_port(30080).load_balancer(Addresses::load_balancer(1));
        let balanced = balanced.external_policy_local().set("spec.healthCheckNodePort", 30999);
        scene.cluster.apply_service(&balanced, &[scene.a.endpoint()]);
        let squatter = scene.node.enter(|| std::net::TcpListener::bind((scene.node.addresses().v4, 30999))).unwrap();
        let daemon = scene.start("nftables");
        wait_until("every problem to be listed", || scene.status()["problemCount"] == 101);
        assert!(scene.status()["problems"].to_string().contains("cannot serve its health check"));
        assert_eq!(daemon.log().matches("nonsense").count(), 10);
        assert!(daemon.log().contains("objects have 90 more faults"));
        drop(squatter);
        wait_until("the health check to be served", || scene.status()["problemCount"] == 100);
    });
}
