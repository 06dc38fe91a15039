//! Starting, probes, signals and restarts.

use std::collections::BTreeSet;
use std::net::{TcpListener, TcpStream};

use portolan_lab::{Cluster, Probe, Protocol, Signal, json, sealed, wait_until};

use crate::scene::{Scene, WEB, config, web};

#[test]
fn a_busy_health_port_is_retried_and_idle_clients_cannot_block_it() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve_web(&[&scene.a]);
        let squatter = scene.node.enter(|| TcpListener::bind("0.0.0.0:10256")).unwrap();
        let mut daemon = scene.launch(config("nftables"));
        daemon.wait_for_log("cannot serve health checks");
        scene.wait_for_backends((WEB.v4, 80), &["a"]);
        drop(squatter);
        daemon.wait_ready();

        let _idle: Vec<_> =
            (0..600).map(|_| scene.node.enter(|| TcpStream::connect("127.0.0.1:10256")).unwrap()).collect();
        assert_eq!(["/livez", "/healthz", "/readyz", "/"].map(|path| scene.health(path).0), [200, 200, 200, 404]);
    });
}

#[test]
fn logs_are_json_on_request_and_cluster_text_stays_text() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.cluster.apply(web().external_ips([WEB.v4]).set("spec.externalIPs", ["one\ntwo \u{1b}[31m"]));
        let mut daemon = scene.launch(json!({"log": {"format": "json"}}));
        daemon.wait_ready();
        let lines: Vec<serde_json::Value> =
            daemon.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let expected = r#"Service shop/web: externalIP "one\ntwo \u{1b}[31m" is left out"#;
        assert!(lines.iter().any(|line| line["message"].as_str().unwrap().starts_with(expected)), "{lines:?}");
    });
}

#[test]
fn a_restart_keeps_the_rules_and_moves_no_flow_or_affinity_entry() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let pods = [scene.a.endpoint(), scene.b.endpoint()];
        let sticky = portolan_lab::Addresses::cluster_ip(81);
        scene.cluster.apply_service(&crate::scene::service("sticky", sticky).affinity(600), &pods);
        scene.serve_web(&[&scene.b]);
        let mut daemon = scene.start("nftables");
        // The later backend sorts first, so a table built from nothing would have other slots.
        scene.serve_web(&[&scene.a, &scene.b]);
        WEB.into_iter().for_each(|address| scene.wait_for_backends((address, 80), &["a", "b"]));

        let flow = |number: usize| {
            let (protocol, address) = ([Protocol::Tcp, Protocol::Udp][number % 2], [WEB.v4, WEB.v6][number / 2 % 2]);
            Probe::new(&scene.client, protocol, (address, 80)).connect().unwrap()
        };
        let mut flows: Vec<_> = (0..40).map(flow).collect();
        let mut observe = || {
            let chosen = sticky.into_iter().map(|address| {
                let backend = |_| scene.client.probe(Protocol::Tcp, (address, 80)).answer().unwrap().backend;
                (0..20).map(backend).collect::<BTreeSet<_>>()
            });
            let maps = ["frontends", "backends", "members"].map(|map| crate::table::elements(&scene.node, "ip", map));
            (
                flows.iter_mut().map(|flow| flow.ask().answer().unwrap()).collect::<Vec<_>>(),
                chosen.collect::<Vec<_>>(),
                maps,
            )
        };
        let before = observe();
        assert!(before.1.iter().all(|backends| backends.len() == 1));

        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            daemon.signal(signal);
            assert_eq!(daemon.wait().success(), signal == Signal::SIGTERM);
            assert_eq!(observe(), before, "while the daemon is down");
            daemon.restart();
            assert_eq!(observe(), before, "after it has started again");
        }
    });
}

#[test]
fn what_changed_while_the_daemon_was_down_is_repaired_with_its_flows() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve_web(&[&scene.a]);
        let mut daemon = scene.start("nftables");
        let mut flow = Probe::new(&scene.client, Protocol::Udp, (WEB.v4, 80)).connect().unwrap();
        assert_eq!(flow.ask().backend(), Some("a"));
        daemon.stop();
        scene.cluster.delete(web());
        scene.node.run("nft", &["add chain ip portolan stray { type filter hook forward priority 5; policy drop; }"]);
        daemon.restart();
        assert!(!scene.node.run("nft", &["list", "ruleset"]).contains("stray"));
        assert!(!format!("{:?}", crate::table::elements(&scene.node, "ip", "frontends")).contains(&WEB.v4.to_string()));
        wait_until("the flow to be cut", || flow.ask().backend().is_none());
    });
}

#[test]
fn a_table_of_another_layout_is_replaced() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve_web(&[&scene.a]);
        scene.node.run("nft", &["add table ip portolan { comment \"layout 0\"; set frontends { type mark; }; }"]);
        let daemon = scene.start("nftables");
        assert!(daemon.log().contains("replacing IPv4 table portolan"));
        scene.wait_for_backends((WEB.v4, 80), &["a"]);
    });
}

#[test]
fn load_balancers_are_told_of_a_node_only_while_it_has_rules() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        scene.serve_web(&[&scene.a]);
        let probes = || {
            scene.wait_until_unready_because("");
            ["/livez", "/healthz"].map(|path| scene.health(path).0)
        };
        let mut daemon = scene.start("nftables");
        assert_eq!(scene.health("/healthz").0, 200);
        scene.cluster.api().stop();
        for (has_rules, expected) in [(true, [200, 200]), (false, [200, 503])] {
            daemon.stop();
            std::fs::remove_file(daemon.state_dir().join("cluster.state")).ok();
            if !has_rules {
                scene.node.run("nft", &["flush ruleset"]);
            }
            daemon.relaunch();
            assert_eq!(probes(), expected);
        }
    });
}

#[test]
fn a_link_whose_name_is_not_utf_8_costs_nothing() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.cluster.apply_service(&web().node_port(30080), &[scene.a.endpoint()]);
        let script = r"n=$(printf 'caf\351'); ip link add $n type veth peer name other; ip link set $n up alias $n;
                       ip link property add dev $n altname x$n; ip address add 203.0.113.1/32 dev $n";
        scene.node.run("sh", &["-ec", script]);
        for mode in ["nftables", "userspace"] {
            let mut daemon = scene.launch(json!({"proxy": {"mode": mode, "nodePortAddresses": ["all"]}}));
            daemon.wait_ready();
            scene.wait_for_backends(([203, 0, 113, 1], 30080), &["a"]);
            assert_eq!(scene.resolve("web.shop"), WEB.into_iter().collect());
            let said = [daemon.log(), scene.ask(&["status"]).1, crate::scene::doctor(&scene.node, &[]).1.concat()];
            assert!(!said.concat().contains("invalid"), "{said:?}");
            daemon.stop();
        }
    });
}

#[test]
fn status_says_why_dns_has_no_address() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        for (dns, reason) in [
            (json!({"enabled": false}), "dns.enabled is false"),
            (json!({"intercept": "never"}), "dns.intercept is never"),
            (json!({"service": "shop/missing"}), "there is no DNS Service"),
        ] {
            let mut daemon = scene.launch(json!({"dns": dns}));
            daemon.wait_ready();
            let printed = scene.ask(&["status"]).1;
            assert!(printed.contains(&format!("DNS:       none ({reason}")), "{printed}");
            daemon.stop();
        }
    });
}
