//! The sockets and routes of userspace mode.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use portolan_lab::dns::{self, RecordType};
use portolan_lab::{
    Addresses, NodeObject, Outcome, Probe, Process, Protocol, Service, json, sealed, wait_for, wait_until,
};

use crate::stage::{
    PORTOLAN, Stage, TARGET_PORT, config, frontend, listen, open_files, routing, service, wait_for_outcome,
};

/// Runs the daemon through a program that takes something away from it.
pub fn start_under(stage: &Stage, mode: &str, wrapper: &str, options: &[&str]) -> Process {
    let mut config = config(mode, json!({}));
    (config["apiVersion"], config["kind"]) = ("portolan/v1alpha1".into(), "Config".into());
    config["dns"] = json!({"enabled": false});
    fs::write(stage.node.path("config.json"), config.to_string()).unwrap();
    let mut command = stage.node.command(wrapper);
    command.args(options).args([PORTOLAN, "run", "--node-name", stage.node.name()]);
    command.arg("--config").arg(stage.node.path("config.json")).arg("--state-dir").arg(stage.node.path("state"));
    command.arg("--manifests").arg(stage.cluster.manifest_folder());
    stage.node.spawn_command("portolan", command)
}

pub fn readiness(stage: &Stage) -> Option<u16> {
    stage.node.http_get((Ipv4Addr::LOCALHOST, 10256), "/readyz").ok().map(|response| response.status)
}

#[test]
fn a_port_that_is_taken_harms_no_other_and_is_bound_once_it_is_free() {
    sealed(|lab| {
        let stage = Stage::new(lab);
        let host_daemon = listen(&stage.node, (Ipv4Addr::UNSPECIFIED, 80));
        stage.serve_from(&service("web", 20).port("admin", Protocol::Tcp, 81, TARGET_PORT), &[&stage.one]);
        let daemon = stage.start("userspace", json!({}));
        let complaint = "Service shop/web: cannot listen on 10.96.0.20:80/TCP: Address";
        daemon.wait_for_log(complaint);
        let ips = Addresses::cluster_ip(20);
        for (protocol, target) in
            [(Protocol::Tcp, (ips.v4, 81)), (Protocol::Udp, (ips.v4, 80)), (Protocol::Tcp, (ips.v6, 80))]
        {
            assert_eq!(stage.probe(protocol, target).send().backend(), Some("one"), "{protocol} {target:?}");
        }

        drop(host_daemon);
        stage.wait_for_backend(frontend(20), "one");
        assert_eq!(daemon.log().matches(complaint).count(), 1);
    });
}

#[test]
fn a_flood_of_connections_leaves_descriptors_for_everything_else() {
    sealed(|lab| {
        let stage = Stage::new(lab);
        stage.serve_from(&service("web", 20), &[&stage.one]);
        let daemon = start_under(&stage, "userspace", "prlimit", &["--nofile=100:400"]);
        wait_until("readiness", || readiness(&stage) == Some(200));

        let probe = stage.probe(Protocol::Tcp, frontend(20));
        let mut held: Vec<_> = (0..300).filter_map(|_| probe.connect().ok()).collect();
        held.retain_mut(|connection| connection.ask().backend().is_some());
        assert!((100..150).contains(&held.len()), "{} connections fit 400 files", held.len());
        assert!(open_files(&daemon) < 350);

        stage.serve_from(&service("late", 21), &[&stage.two]);
        let late = stage.probe(Protocol::Udp, frontend(21)).timeout(std::time::Duration::from_millis(500));
        wait_for_outcome("a new Service", || late.send(), |outcome| outcome.backend() == Some("two"));
        assert_eq!(readiness(&stage), Some(200));
        assert!(!daemon.log().contains("Too many open files"));
        drop(held);
        stage.wait_for_backend(frontend(21), "two");
    });
}

#[test]
fn loopback_frontends_need_no_privilege_and_any_other_makes_it_unready() {
    sealed(|lab| {
        let stage = Stage::new(lab);
        let target = SocketAddr::from(([127, 96, 0, 20], 8000));
        let web = Service::new("shop", "web").cluster_ips([target.ip()]);
        stage.serve_from(&web.port("tcp", Protocol::Tcp, target.port(), TARGET_PORT), &[&stage.one]);
        let daemon = start_under(&stage, "userspace", "setpriv", &["--bounding-set=-all", "--inh-caps=-all"]);
        wait_until("readiness", || readiness(&stage) == Some(200));
        assert_eq!(stage.node.probe(Protocol::Tcp, target).backend(), Some("one"));

        stage.serve_from(&service("routed", 21), &[&stage.one]);
        daemon.wait_for_log("without NET_ADMIN");
        wait_until("it to say that it is unready", || readiness(&stage) == Some(503));
        assert_eq!(stage.node.probe(Protocol::Tcp, target).backend(), Some("one"));
    });
}

#[test]
fn routes_go_with_their_services_even_while_the_daemon_is_down() {
    sealed(|lab| {
        let stage = Stage::new(lab);
        let exposed = |name, number| service(name, number).external_ips(Addresses::external(number as u8));
        let services = [exposed("stays", 20), exposed("goes", 21), exposed("goes-unseen", 22)];
        stage.serve_from(&services[0], &[&stage.one]);
        let mut daemon = stage.start("userspace", json!({}));
        let at_first = routing(&stage.node);
        for (service, number) in services[1..].iter().zip(21..) {
            stage.serve_from(service, &[&stage.one]);
            Addresses::external(number).into_iter().for_each(|ip| stage.wait_for_backend((ip, 80).into(), "one"));
        }

        stage.cluster.delete(&services[1]);
        wait_until("its routes to go", || !routing(&stage.node).contains(".21 "));
        daemon.stop();
        stage.cluster.delete(&services[2]);
        daemon.restart();
        let sorted = |text: &str| text.lines().map(String::from).collect::<std::collections::BTreeSet<_>>();
        assert_eq!(sorted(&routing(&stage.node)), sorted(&at_first));
        Addresses::external(20).into_iter().for_each(|ip| stage.wait_for_backend((ip, 80).into(), "one"));
    });
}

#[test]
fn what_sockets_cannot_do_is_said_by_service() {
    sealed(|lab| {
        let stage = Stage::new(lab);
        stage.serve_from(&service("phone", 20).port("sctp", Protocol::Sctp, 80, TARGET_PORT), &[&stage.one]);
        stage.serve_from(&service("edge", 21).node_port(30021).external_policy_local(), &[&stage.one]);
        let daemon = stage.start("userspace", json!({}));
        daemon.wait_for_log("Service shop/phone: its SCTP ports are not served");
        daemon.wait_for_log("Service shop/edge: despite externalTrafficPolicy: Local, its backends see the node");
        assert_eq!(daemon.log().matches("shop/edge").count(), 1);
        stage.wait_for_backend(frontend(20), "one");
    });
}

#[test]
fn a_tentative_address_is_no_source_for_the_routes_of_dns_and_frontends() {
    sealed(|lab| {
        let stage = Stage::new(lab);
        // As a container runtime's idle bridge: without a carrier, duplicate detection never ends.
        stage.node.ip("link add idle type veth peer name unplugged");
        stage.node.sysctl("net.ipv6.conf.idle.accept_dad", "1");
        // It sorts before the host's other addresses, and the Node lists it, so it is the first choice twice over.
        let tentative: IpAddr = "2001:db8::1".parse().unwrap();
        stage.node.ip(&format!("link set idle up\naddress add {tentative}/64 dev idle"));
        let (web, server) = (Addresses::cluster_ip(20).v6, Addresses::CLUSTER_DNS.v6);
        // Nor does a tentative address bring in any packets, so this one needs its route as well.
        stage.node.ip(&format!("address add {server}/128 dev idle"));
        let listed = [stage.node.addresses().v4, tentative];
        stage.cluster.apply(NodeObject::new(stage.node.name()).addresses("InternalIP", listed));
        stage.cluster.apply(Service::kube_dns());
        stage.serve_from(&service("web", 20), &[&stage.one]);

        let _daemon = stage.start("userspace", json!({}));
        stage.wait_for_backend((web, 80).into(), "one");
        let reply = stage.node.dns_query(server, "web.shop.svc.cluster.local", RecordType::AAAA);
        assert_eq!(dns::addresses(&reply.unwrap()), [web].into());
        assert!(stage.node.run("ip", &["address", "show", "tentative"]).contains(&tentative.to_string()));

        let routes = || stage.node.run("ip", &["-6", "route", "show", "table", "all", "proto", "80"]);
        let has_source = |route: &str| route.contains(&format!(" src {tentative} "));
        let wait_for_source = || {
            wait_for("every route to have the Node's address as its source", || match routes() {
                routes if routes.contains(&server.to_string()) && routes.lines().all(has_source) => Ok(()),
                routes => Err(routes),
            });
        };
        stage.node.ip(&format!("address delete {server}/128 dev idle\nlink set unplugged up"));
        wait_for_source();

        stage.node.ip(&format!("address delete {tentative}/64 dev idle"));
        wait_until("the frontend to have another source", || {
            routes()
                .lines()
                .any(|route| route.contains(&web.to_string()) && route.contains(" src ") && !has_source(route))
        });
        assert!(!routes().lines().any(has_source));
        stage.node.add_address(tentative, "idle");
        wait_for_source();
    });
}

/// With `all`, NodePorts answer on an address that the node gets later.
pub fn node_ports_follow_the_hosts_addresses(stage: &Stage) {
    stage.serve_from(&service("nodeport", 41).node_port(30041), &[&stage.one]);
    stage.wait_for_backend((stage.node.addresses().v4, 30041).into(), "one");
    let late = Addresses::lan(220).v4;
    stage.node.ip(&format!("address add {late}/24 dev eth0"));
    stage.wait_for_backend((late, 30041).into(), "one");
    assert_eq!(stage.probe(Protocol::Tcp, (frontend(41).ip(), 30041)).send(), Outcome::Refused);
    stage.node.ip(&format!("address del {late}/24 dev eth0"));
}

#[test]
fn node_ports_answer_on_new_addresses_and_on_loopback_if_asked() {
    sealed(|lab| {
        let stage = Stage::new(lab);
        for mode in ["userspace", "nftables"] {
            let mut config = config(mode, json!(null));
            config["proxy"]["nodePortAddresses"] = json!(["all", "localhost"]);
            let _daemon = portolan_lab::Portolan::start(PORTOLAN, &stage.node, &stage.cluster, config);
            node_ports_follow_the_hosts_addresses(&stage);
            for target in ["127.0.0.1:30041", "[::1]:30041"].map(|text| text.parse::<SocketAddr>().unwrap()) {
                for protocol in [Protocol::Tcp, Protocol::Udp] {
                    let answer = wait_for("loopback", || Probe::new(&stage.node, protocol, target).send().answer());
                    assert_eq!(answer.backend, "one");
                }
            }
        }
    });
}
