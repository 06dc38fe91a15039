//! IPVS mode, read back through `ipvsadm`. A boot is dear, so each test tells several stories.

use std::collections::BTreeMap;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use portolan_lab::{Addresses, Endpoint, Host, Lab, Outcome, Portolan, Protocol, in_vm, json, wait_for, wait_until};

use crate::drift::is_repaired;
use crate::external_ips::external_ips_go_once_they_are_turned_off;
use crate::listeners::{node_ports_follow_the_hosts_addresses, readiness, start_under};
use crate::masquerade::a_plugins_chain_comes_second;
use crate::sessions::a_flow_follows_each_change;
use crate::stage::{PORTOLAN, Stage, TARGET_PORT, config, frontend, routing, service, wait_for_outcome};
use crate::tcp_window::connections_survive_a_stray_segment;
use crate::unserved::problems;

/// The lines that would make each virtual server again, such as `-t 10.96.0.20:80 -s rr`.
pub fn servers(node: &Host) -> Vec<String> {
    node.run("ipvsadm", &["-Sn"]).lines().filter_map(|line| line.strip_prefix("-A ")).map(String::from).collect()
}

/// The weight of each real server of a TCP frontend.
pub fn reals(node: &Host, frontend: SocketAddr) -> BTreeMap<SocketAddr, u32> {
    let real = |line: &str| {
        let (address, weight) = line.strip_prefix(&format!("-a -t {frontend} -r "))?.split_once(" -m -w ").unwrap();
        Some((address.parse().unwrap(), weight.trim().parse().unwrap()))
    };
    node.run("ipvsadm", &["-Sn"]).lines().filter_map(real).collect()
}

#[track_caller]
fn wait_for_server(stage: &Stage, line: &str) {
    wait_for(line, || Some(servers(&stage.node)).filter(|all| !all.iter().any(|it| it == line)).map_or(Ok(()), Err));
}

/// The weights of `one` and `two`.
#[track_caller]
fn wait_for_weights(stage: &Stage, frontend: SocketAddr, expected: [Option<u32>; 2]) {
    wait_for(&format!("the weights {expected:?}"), || {
        let reals = reals(&stage.node, frontend);
        let found = [&stage.one, &stage.two].map(|pod| reals.get(&(pod.addresses().v4, TARGET_PORT).into()).copied());
        if found == expected { Ok(()) } else { Err(reals) }
    });
}

fn sysctl(node: &Host, name: &str) -> String {
    node.enter(|| fs::read_to_string(format!("/proc/sys/net/ipv4/{name}"))).unwrap().trim().into()
}

#[test]
fn settings_reach_the_kernel() {
    in_vm(|lab| {
        let stage = Stage::new(lab);
        it_is_unready_while_it_cannot_make_ipvs_track_connections(&stage);
        assert_eq!(sysctl(&stage.node, "conf/all/arp_ignore"), "0");

        // What kube-proxy and another program might have left.
        let old_pod = format!("{}:{TARGET_PORT}", stage.two.addresses().v4);
        for server in ["10.96.0.20:80", "10.96.0.99:80", "192.0.2.7:80"] {
            stage.node.run("ipvsadm", &["-A", "-t", server, "-s", "wlc"]);
            stage.node.run("ipvsadm", &["-a", "-t", server, "-r", &old_pod, "-m", "-w", "5"]);
        }
        stage.serve_from(&service("web", 20), &[&stage.one]);

        let settings = json!({
            "scheduler": "lc", "strictARP": true, "excludeCIDRs": ["192.0.2.0/24"],
            "tcpTimeout": "1h", "tcpFinTimeout": "30s", "udpTimeout": "40s",
        });
        let mut daemon = stage.start("ipvs", settings);
        assert!(stage.node.run("ipvsadm", &["-L", "--timeout"]).contains("3600 30 40"));
        assert_eq!(["arp_ignore", "arp_announce"].map(|it| sysctl(&stage.node, &format!("conf/all/{it}"))), ["1", "2"]);
        wait_for_server(&stage, "-t 10.96.0.20:80 -s lc -b flag-3");
        wait_for_weights(&stage, frontend(20), [Some(1), None]);
        assert!(!servers(&stage.node).concat().contains("10.96.0.99"));

        annotations_choose_schedulers(&stage, &daemon);
        affinity_is_persistence(&stage);

        daemon.stop();
        stage.node.expect_our_table_to_reload();
        stage.node.run(PORTOLAN, &["cleanup"]);
        assert_eq!(servers(&stage.node), ["-t 192.0.2.7:80 -s wlc"]);
        assert_eq!(reals(&stage.node, "192.0.2.7:80".parse().unwrap()).into_values().collect::<Vec<_>>(), [5]);
    });
}

/// As in a container that is not privileged.
fn it_is_unready_while_it_cannot_make_ipvs_track_connections(stage: &Stage) {
    let read_only = r#"mount --bind -o ro /proc/sys /proc/sys && exec "$@""#;
    let daemon = start_under(stage, "ipvs", "unshare", &["--mount", "sh", "-c", read_only, "sh"]);
    daemon.wait_for_log("cannot set net.ipv4.vs.conntrack to 1");
    assert_eq!(wait_for("the health port", || readiness(stage).ok_or(())), 503);
    stage.node.sysctl("net.ipv4.vs.conntrack", "1");
    wait_until("readiness", || readiness(stage) == Some(200));
}

fn annotations_choose_schedulers(stage: &Stage, daemon: &Portolan) {
    let asking = |scheduler| service("picky", 21).annotation("portolan/ipvs-scheduler", scheduler);
    stage.serve_from(&asking("rr"), &[&stage.one, &stage.two]);
    wait_for_server(stage, "-t 10.96.0.21:80 -s rr -b flag-3");
    stage.wait_for_backend(frontend(21), "two");
    (0..4).for_each(|_| assert_eq!(stage.answerers(frontend(21), 2).len(), 2));

    stage.cluster.apply(asking("sh"));
    wait_for_server(stage, "-t 10.96.0.21:80 -s sh -b sh-fallback");
    assert_eq!(stage.answerers(frontend(21), 8).len(), 1);

    stage.cluster.apply(asking("ftp"));
    daemon.wait_for_log(r#"Service shop/picky: its scheduler is not used for 10.96.0.21:80/TCP: "ftp" is not"#);
    assert!(problems(stage, 4).iter().all(|it| it.starts_with("Service shop/picky: its scheduler is not used")));
    wait_for_server(stage, "-t 10.96.0.21:80 -s lc -b flag-3");

    // ipvsadm hides our flag beside a hashing scheduler's, so this is left for the clean-up to find.
    stage.cluster.apply(asking("mh"));
    wait_until("mh", || servers(&stage.node).concat().contains("10.96.0.21:80 -s mh"));
    problems(stage, 0);
}

fn affinity_is_persistence(stage: &Stage) {
    let sticky = service("sticky", 22).affinity(300);
    stage.serve_from(&sticky, &[&stage.one, &stage.two]);
    wait_for_server(stage, "-t 10.96.0.22:80 -s lc -p 300 -b flag-3");
    wait_for("an answer", || stage.probe(Protocol::Tcp, frontend(22)).send().answer());
    let chosen = stage.answerers(frontend(22), 8);
    assert_eq!(chosen.len(), 1);
    let other = if chosen.contains("one") { &stage.two } else { &stage.one };
    stage.serve_from(&sticky, &[other]);
    stage.wait_for_backend(frontend(22), other.name());
}

#[test]
fn flows_follow_changes() {
    in_vm(|lab| {
        let stage = Stage::new(lab);
        let mut config = config("ipvs", json!({"tcpFinTimeout": "1s"}));
        config["proxy"]["nodePortAddresses"] = json!(["all"]);
        config["proxy"]["masqueradeOutsideBackends"] = true.into();
        let mut daemon = Portolan::start(PORTOLAN, &stage.node, &stage.cluster, config);
        only_backends_outside_the_pod_network_see_the_node(lab, &stage);
        the_host_is_refused_by_an_empty_external_address(&stage);
        what_is_deleted_comes_back(&stage);
        a_flow_follows_each_change(&stage);
        node_ports_follow_the_hosts_addresses(&stage);
        reused_ports_never_reach_the_old_pod(&stage);
        a_client_that_retries_a_dead_backend_reaches_its_replacement(&stage);
        a_drain_outlasts_a_restart(&stage, &mut daemon);
        a_plugins_chain_comes_second(&stage);
        connections_survive_a_stray_segment(&stage);
        daemon.stop();
        external_ips_go_once_they_are_turned_off(lab, &stage, "ipvs");
    });
}

fn only_backends_outside_the_pod_network_see_the_node(lab: &Lab, stage: &Stage) {
    let database = lab.add_outsider("database", &stage.node);
    database.serve(TARGET_PORT);
    stage.cluster.apply_service(&service("outside", 23), &[Endpoint::new(database.addresses())]);
    stage.serve_from(&service("inside", 24), &[&stage.one]);
    for (number, seen) in [(23, stage.node.addresses()), (24, stage.client.addresses())] {
        for ip in Addresses::cluster_ip(number) {
            stage.wait_for_backend((ip, 80).into(), if number == 23 { "database" } else { "one" });
            let source = stage.probe(Protocol::Tcp, (ip, 80)).send().answer().unwrap().source;
            assert!(seen.contains(source.ip()), "{ip} saw {source}");
        }
    }
}

fn the_host_is_refused_by_an_empty_external_address(stage: &Stage) {
    stage.serve_from(&service("empty", 25).external_ips(Addresses::external(25)), &[]);
    for protocol in [Protocol::Tcp, Protocol::Udp] {
        let refusal = || stage.node.probe(protocol, (Addresses::external(25).v4, 80));
        wait_for_outcome("a refusal", refusal, |outcome| *outcome == Outcome::Refused);
    }
}

fn what_is_deleted_comes_back(stage: &Stage) {
    let real = format!("ipvsadm -d -t 10.96.0.42:80 -r {}:{TARGET_PORT}", stage.one.addresses().v4);
    let damage = [
        &real,
        "ipvsadm -C",
        "ip route del local 10.96.0.42 dev kube-ipvs0 table local",
        "ip link set kube-ipvs0 down",
        "ip link delete kube-ipvs0",
    ];
    is_repaired(stage, || stage.node.run("ipvsadm", &["-Sn"]) + &routing(&stage.node), &damage);
    // The link's last address takes the IPv4 routes with it, and the kernel does not report that.
    stage.node.ip("address add 192.0.2.9/32 dev kube-ipvs0");
    is_repaired(stage, || routing(&stage.node), &["ip address del 192.0.2.9/32 dev kube-ipvs0"]);
}

fn reused_ports_never_reach_the_old_pod(stage: &Stage) {
    let web = service("rollout", 20);
    stage.serve_from(&web, &[&stage.one]);
    stage.wait_for_backend(frontend(20), "one");
    let round = |backend| {
        for port in (20_000..20_004).cycle().take(20) {
            let probe = stage.probe(Protocol::Tcp, frontend(20)).source((Ipv4Addr::UNSPECIFIED, port)).abortive();
            let outcome = probe.send();
            assert_eq!(outcome.backend(), Some(backend), "from port {port}: {outcome:?}");
        }
    };
    round("one");
    stage.serve_from(&web, &[&stage.two]);
    wait_for_weights(stage, frontend(20), [Some(0), Some(1)]);
    round("two");
}

fn a_client_that_retries_a_dead_backend_reaches_its_replacement(stage: &Stage) {
    let web = service("revived", 21);
    stage.cluster.apply_service(&web, &[Endpoint::new(Addresses::external(9))]);
    wait_for_server(stage, "-t 10.96.0.21:80 -s rr -b flag-3");
    let probe = stage.probe(Protocol::Tcp, frontend(21)).source((Ipv4Addr::UNSPECIFIED, 20_010));
    let probe = probe.timeout(Duration::from_secs(2)).abortive();
    assert_eq!(probe.send(), Outcome::TimedOut);
    stage.serve_from(&web, &[&stage.one]);
    wait_for_outcome("the replacement", || probe.send(), |outcome| outcome.backend() == Some("one"));
}

fn a_drain_outlasts_a_restart(stage: &Stage, daemon: &mut Portolan) {
    let web = service("drain", 22);
    stage.serve_from(&web, &[&stage.one]);
    wait_for_weights(stage, frontend(22), [Some(1), None]);
    let probe = stage.probe(Protocol::Tcp, frontend(22)).abortive();
    let mut held = wait_for("a connection", || probe.connect());
    assert_eq!(held.ask().backend(), Some("one"));
    stage.serve_from(&web, &[&stage.two]);
    wait_for_weights(stage, frontend(22), [Some(0), Some(1)]);

    daemon.restart();
    wait_for_weights(stage, frontend(22), [Some(0), Some(1)]);
    assert_eq!(held.ask().backend(), Some("one"));

    daemon.stop();
    stage.serve_from(&web, &[&stage.one, &stage.two]);
    daemon.restart();
    wait_for_weights(stage, frontend(22), [Some(1), Some(1)]);

    stage.serve_from(&web, &[&stage.two]);
    wait_for_weights(stage, frontend(22), [Some(0), Some(1)]);
    assert_eq!(held.ask().backend(), Some("one"));
    drop(held);
    wait_for_weights(stage, frontend(22), [None, Some(1)]);
}

#[test]
fn top_shows_each_service_and_backend() {
    in_vm(|lab| crate::top::top_shows_each_service_and_backend(&Stage::new(lab), "ipvs"));
}
