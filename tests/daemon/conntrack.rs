//! Flows follow their Service, and only stale ones are touched.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use portolan_lab::{
    Addresses, Connection, Endpoint, Host, Outcome, Probe, Protocol, probe_all, sealed, wait_for, wait_until,
};

use crate::scene::{POD_PORT, Scene, WEB, service, web};
use crate::table;

/// The addresses at which conntrack expects replies on the backends' port, in both families.
fn tracked_backends(node: &Host, protocol: &str) -> BTreeSet<IpAddr> {
    let port = POD_PORT.to_string();
    let list = |family| node.run("conntrack", &["-L", "-f", family, "-p", protocol, "--reply-port-src", &port]);
    let replier = |flow: &str| flow.rsplit_once("src=").unwrap().1.split(' ').next().unwrap().parse().unwrap();
    ["ipv4", "ipv6"].map(list).concat().lines().map(replier).collect()
}

/// Waits until the kernel has `shop/web` with exactly this many frontends and these backends, and tracks no UDP flow
/// to any other backend.
fn wait_until_applied(node: &Host, frontends: usize, backends: &BTreeSet<IpAddr>) {
    wait_for("the rules and conntrack to follow the change", || {
        for (table, is_v4) in [("ip", true), ("ip6", false)] {
            let own = backends.iter().filter(|address| address.is_ipv4() == is_v4);
            let peers: BTreeSet<_> = own.map(|address| format!("{address} {POD_PORT}")).collect();
            let mut routes = table::routes(node, table);
            routes.retain(|route| route.contains(" udp 80 ") || route.contains(" udp 30080 "));
            if routes.len() != frontends || !routes.iter().all(|route| route.ends_with(&format!("-> {peers:?}"))) {
                return Err(format!("{routes:?}"));
            }
        }
        let tracked = tracked_backends(node, "udp");
        if tracked.is_subset(backends) { Ok(()) } else { Err(format!("flows to {tracked:?}")) }
    });
}

/// All at once, so that those which get no reply share one timeout.
fn ask_all(flows: &mut [Connection]) -> Vec<Outcome> {
    std::thread::scope(|scope| {
        let asking: Vec<_> = flows.iter_mut().map(|flow| scope.spawn(|| flow.ask())).collect();
        asking.into_iter().map(|asker| asker.join().unwrap()).collect()
    })
}

#[test]
fn one_udp_socket_follows_every_change() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let _daemon = scene.start("nftables");
        let external = Addresses::external(1);
        let targets = WEB
            .into_iter()
            .chain(external)
            .map(|ip| (ip, 80))
            .chain(scene.node.addresses().into_iter().map(|ip| (ip, 30080)));
        let connect = |target| Probe::new(&scene.client, Protocol::Udp, target).connect().unwrap();
        let mut flows: Vec<_> = targets.map(connect).collect();
        // Before the Service exists, so that some flows are tracked untranslated.
        assert!(ask_all(&mut flows).iter().all(|outcome| outcome.backend().is_none()));

        let service = web().node_port(30080).external_ips(external);
        for (endpoints, expected) in [
            (vec![], None),
            (vec![scene.a.endpoint()], Some(&scene.a)),
            (vec![scene.b.endpoint(), scene.a.endpoint().conditions(false, false, false)], Some(&scene.b)),
            (vec![], None),
            (vec![scene.a.endpoint()], Some(&scene.a)),
        ] {
            scene.cluster.apply_service(&service, &endpoints);
            wait_until_applied(&scene.node, 3, &expected.iter().flat_map(|pod| pod.addresses()).collect());
            // Flows are cleared after the rules are written. Until then an untranslated one passes the rules by.
            let untranslated = |family| ["-L", "-f", family, "-p", "udp", "--reply-port-src", "80"];
            let is_clear = |family| scene.node.run("conntrack", &untranslated(family)).is_empty();
            wait_until("the untranslated flows to go", || is_clear("ipv4") && is_clear("ipv6"));
            for _ in 0..6 {
                for (outcome, flow) in ask_all(&mut flows).into_iter().zip(&flows) {
                    match expected {
                        Some(pod) => assert_eq!(outcome.backend(), Some(pod.name()), "{flow:?}: {outcome:?}"),
                        None => assert_eq!(outcome, Outcome::Refused, "{flow:?}"),
                    }
                }
            }
        }
        scene.cluster.delete(service);
        wait_until_applied(&scene.node, 0, &BTreeSet::new());
        assert!(ask_all(&mut flows).iter().all(|outcome| outcome.backend().is_none()));
    });
}

#[test]
fn a_terminating_backend_keeps_its_flows_and_a_removed_one_its_connections() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve_web(&[&scene.a]);
        let _daemon = scene.start("nftables");
        let [mut tcp, mut udp] =
            [Protocol::Tcp, Protocol::Udp].map(|it| Probe::new(&scene.client, it, (WEB.v4, 80)).connect().unwrap());
        assert_eq!((tcp.ask().backend(), udp.ask().backend()), (Some("a"), Some("a")));

        scene.cluster.apply_service(&web(), &[scene.a.endpoint().terminating(), scene.b.endpoint()]);
        scene.wait_for_backends((WEB.v4, 80), &["b"]);
        assert_eq!((tcp.ask().backend(), udp.ask().backend()), (Some("a"), Some("a")));

        scene.serve_web(&[&scene.b]);
        wait_until("the UDP flow to move", || udp.ask().backend() == Some("b"));
        assert_eq!(tcp.ask().backend(), Some("a"));
    });
}

#[test]
fn a_tcp_client_with_a_fixed_port_gets_past_a_dead_backend_once_it_is_replaced() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let dead = Addresses::pod(9, 9);
        scene.cluster.apply_service(&web(), &[Endpoint::new(dead).node("node9")]);
        let _daemon = scene.start("nftables");
        let probe = |(vip, own)| Probe::new(&scene.client, Protocol::Tcp, (vip, 80)).source((own, 7000)).abortive();
        let probes: Vec<_> = WEB.into_iter().zip(scene.client.addresses()).map(probe).collect();
        assert_eq!(probe_all(&probes), [Outcome::TimedOut, Outcome::TimedOut]);
        assert_eq!(tracked_backends(&scene.node, "tcp"), dead.into_iter().collect());
        scene.serve_web(&[&scene.a]);
        // Left alone, the kernel keeps them for two minutes, which is longer than this waits.
        wait_until("the unanswered flows to go", || tracked_backends(&scene.node, "tcp").is_empty());
        assert!(probe_all(&probes).iter().all(|outcome| outcome.backend() == Some("a")));
    });
}

fn flows_to(node: &Host, backend: &Host) -> usize {
    let address = backend.addresses().v4.to_string();
    node.run("conntrack", &["-L", "-p", "udp", "--reply-src", &address]).lines().count()
}

#[test]
fn of_a_hundred_thousand_udp_flows_only_those_of_the_removed_backend_go() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let vips = [WEB, Addresses::cluster_ip(81)];
        let both = [scene.a.endpoint(), scene.b.endpoint()];
        scene.cluster.apply_service(&service("other", vips[1]), &both);
        scene.cluster.apply_service(&web(), &both);
        let mut config = crate::scene::config("nftables");
        config["proxy"]["conntrack"] = portolan_lab::json!({"udpTimeout": "10m"});
        let mut daemon = scene.launch(config);
        daemon.wait_ready();
        let timeouts = ["udp_timeout", "tcp_timeout_established", "tcp_timeout_close_wait"]
            .map(|name| scene.node.run("cat", &[&format!("/proc/sys/net/netfilter/nf_conntrack_{name}")]));
        assert_eq!(timeouts, ["600\n", "86400\n", "3600\n"]);

        scene.client.enter(|| {
            for port in 10_000..60_000 {
                let socket = UdpSocket::bind(SocketAddr::new(scene.client.addresses().v4, port)).unwrap();
                vips.iter().for_each(|vip| drop(socket.send_to(b"?", (vip.v4, 80))));
            }
        });
        let of = |vip: Addresses, pod: &Host| {
            let (vip, pod) = (vip.v4.to_string(), pod.addresses().v4.to_string());
            scene.node.run("conntrack", &["-L", "-p", "udp", "--orig-dst", &vip, "--reply-src", &pod]).lines().count()
        };
        let (to_a, to_b, stale) = (flows_to(&scene.node, &scene.a), flows_to(&scene.node, &scene.b), of(WEB, &scene.b));
        assert!(to_a + to_b > 99_000 && stale > 20_000, "{to_a} {to_b} {stale}");
        let heap_kib = || daemon.kibibytes("RssAnon").cast_signed();
        let before = heap_kib();

        scene.serve_web(&[&scene.a]);
        scene.wait_for_backends((WEB.v4, 80), &["a"]);
        wait_until("the stale flows to go", || {
            assert!(heap_kib() - before < 1024, "memory grew from {before} to {} KiB", heap_kib());
            of(WEB, &scene.b) == 0
        });
        assert_eq!((flows_to(&scene.node, &scene.a), flows_to(&scene.node, &scene.b)), (to_a, to_b - stale));
    });
}
