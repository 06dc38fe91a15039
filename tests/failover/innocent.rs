//! What looks like a dead backend, and is none.

use std::time::Duration;

use portolan_lab::{Arrivals, Fault, Lab, Outcome, PATIENCE, Pod, Probe, Protocol, probe_all, sealed, wait_until};

use crate::in_both_modes;
use crate::scene::{
    NODE_PORT, POD_PORT, RATE, Scene, WEB, answerers, expect_no_failure, wait_for_answerers, warm, web,
};

in_both_modes!(packet_loss_ejects_nobody, backends_behind_a_long_round_trip_are_reached);

/// `FAILOVER_SECONDS` makes it longer.
fn packet_loss_ejects_nobody(lab: &Lab, mode: &str) {
    let seconds = std::env::var("FAILOVER_SECONDS").map_or(10, |text| text.parse().unwrap());
    let scene = Scene::new(lab);
    let _daemon = scene.start(mode);
    [&scene.a, &scene.b, &scene.c].into_iter().for_each(|pod| pod.fail(Fault::Loss(1)));
    let traffic = Arrivals::start(vec![scene.probe().timeout(PATIENCE / 2)], RATE);
    let attempts = traffic.next(RATE as usize * seconds);
    let delayed = attempts.iter().filter(|attempt| !attempt.was_prompt()).count();
    println!("{delayed} of {} connections were delayed", attempts.len());
    assert!(delayed > 0, "no packet was lost");
    assert_eq!(scene.ejections(), 0);

    // Lost answers make backends seem slow, and attempts at those do not expire by themselves.
    scene.b.fail(Fault::Silence);
    scene.wait_for_ejected([scene.b.addresses().v4]);
    expect_no_failure(&traffic.so_far());
}

/// Masquerade gives each try another port, so no late answer fits a later try by luck.
fn backends_behind_a_long_round_trip_are_reached(lab: &Lab, mode: &str) {
    let scene = Scene::new(lab);
    scene.serve(&web(), &[&scene.b, &scene.c]);
    let _daemon = scene.start(mode);
    [&scene.b, &scene.c].into_iter().for_each(|pod| pod.delay(Duration::from_millis(1500)));
    let to = |address| Probe::new(&scene.outsider, Protocol::Tcp, (address, NODE_PORT)).timeout(PATIENCE / 2);
    let probes: Vec<_> = scene.node.addresses().into_iter().map(to).collect();
    assert!(probe_all(&probes).iter().all(|outcome| outcome.backend().is_some()));

    // And beside a near one, they get their share.
    scene.serve(&web(), &[&scene.a, &scene.b, &scene.c]);
    let traffic = Arrivals::start(probes, RATE);
    wait_for_answerers(&traffic, &["a", "b", "c"]);
    scene.wait_for_ejected([]);
    assert_eq!(answerers(&traffic.next(60)), ["a", "b", "c"]);
    expect_no_failure(&traffic.so_far());
}

/// The backend sends it again when the entry has just expired, and affinity takes the next SYN to the same backend.
#[test]
fn a_lost_answer_resets_no_connection() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve(&web().affinity(600), &[&scene.b, &scene.c]);
        let _daemon = scene.start("nftables");
        [&scene.b, &scene.c].into_iter().for_each(|pod| pod.fail(Fault::Loss(30)));
        let outcomes = probe_all(&vec![scene.probe(); 400]);
        assert!(outcomes.iter().all(|it| it.backend().is_some() || *it == Outcome::TimedOut), "{outcomes:?}");
        assert!(scene.node.run("nft", &["list set ip portolan slow"]).contains("8080"), "no answer came late");
    });
}

/// Userspace mode hides clients from policies.
#[test]
fn a_client_that_a_policy_denies_gets_nobody_ejected() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let _daemon = scene.start("nftables");
        let [never, no_longer] = ["never", "no-longer"].map(|name| scene.node.add_pod(name));
        let probe = |pod| Probe::new(pod, Protocol::Tcp, (WEB.v4, 80)).timeout(Duration::from_millis(1500));
        assert!(probe(&no_longer).send().backend().is_some());
        deny(&scene, &never, "drop");
        deny(&scene, &no_longer, "reject");
        let denied = Arrivals::start(vec![probe(&never), probe(&no_longer)], 2 * RATE);
        assert_eq!(answerers(&denied.next(200)), [""; 0]);
        // So few that each backend goes for seconds without answering anyone.
        let allowed = Arrivals::start(vec![scene.probe()], 2);
        expect_no_failure(&allowed.next(16));
        assert_eq!(scene.ejections(), 0);
    });
}

#[test]
fn nor_does_one_whose_attempts_leave_affinity_entries() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve(&web().affinity(600), &[&scene.a, &scene.b, &scene.c]);
        let _daemon = scene.start("nftables");
        let denied = scene.node.add_pod("denied");
        deny(&scene, &denied, "drop");
        let allowed = warm(vec![scene.probe()], RATE);
        let probe = Probe::new(&denied, Protocol::Tcp, (WEB.v4, 80)).timeout(Duration::from_millis(1500));
        assert_eq!(answerers(&Arrivals::start(vec![probe], RATE).next(300)), [""; 0]);
        assert_eq!((answerers(&allowed.so_far()).len(), scene.ejections()), (1, 0));
    });
}

#[test]
fn an_outage_of_all_backends_moves_no_affinity_entry() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve(&web().affinity(600), &[&scene.a, &scene.b, &scene.c]);
        let _daemon = scene.start("nftables");
        let traffic = warm(vec![scene.probe().timeout(PATIENCE / 2)], 10);
        let before = traffic.so_far();
        let rule = format!(
            "chain forward {{ type filter hook forward priority 0; tcp dport {POD_PORT} tcp flags syn drop; }}"
        );
        scene.node.run("nft", &[&format!("add table ip outage {{ {rule}; }}")]);
        let is_doubted = || scene.node.run("nft", &["list set ip portolan doubted"]).contains("elements");
        wait_until("the doubt", is_doubted);
        assert!(scene.ask(&["explain", "shop/web"]).contains("its last attempts failed"));
        scene.node.run("nft", &["delete table ip outage"]);
        wait_until("its end", || !is_doubted());
        expect_no_failure(&traffic.so_far());
        assert_eq!((answerers(&traffic.next(20)), scene.ejections()), (answerers(&before), 0));
    });
}

/// Only the backend's packets pass the node, so its answers look like late ones.
#[test]
fn a_direct_connection_with_an_asymmetric_route_gets_through() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let _daemon = scene.start("nftables");
        let (direct, backend) = (scene.node.add_pod("direct"), scene.a.addresses().v4);
        direct.ip(&format!("link add side up type veth peer name side netns a\nroute add {backend} dev side"));
        scene.a.ip("link set side up");
        for (pod, link) in [&direct, &scene.a].into_iter().flat_map(|pod| ["all", "eth0", "side"].map(|it| (pod, it))) {
            pod.sysctl(&format!("net.ipv4.conf.{link}.rp_filter"), "0");
        }
        wait_until("the link", || !direct.run("ip", &["route"]).contains("linkdown"));
        let traffic = warm(vec![scene.probe()], RATE);
        wait_for_answerers(&traffic, &["a", "b", "c"]);
        let probe = Probe::new(&direct, Protocol::Tcp, (backend, POD_PORT)).timeout(Duration::from_secs(8));
        assert_eq!(probe.send().backend(), Some("a"));
        assert!(scene.node.run("nft", &["list set ip portolan slow"]).contains(&backend.to_string()));
        assert_eq!(probe.timeout(Duration::from_millis(900)).send().backend(), Some("a"));
    });
}

fn deny(scene: &Scene, pod: &Pod, verdict: &str) {
    let rule = format!("ip saddr {} tcp dport {POD_PORT} {verdict}", pod.addresses().v4);
    let chain = format!("chain forward {{ type filter hook forward priority 0; {rule}; }}");
    scene.node.run("nft", &[&format!("add table ip policy_{verdict} {{ {chain}; }}")]);
}

#[test]
fn full_evidence_sets_cost_no_connection_and_eject_nobody() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let _daemon = scene.start("nftables");
        let keys = |key: fn(u32) -> String| Vec::from_iter((0..1 << 16).map(key)).join(" timeout 1h, ") + " timeout 1h";
        let counted = keys(|number| format!("0:4000 . 192.0.2.1 . {number}"));
        let clients = keys(|number| format!("198.18.{}.{} . 0:4000", number >> 8, number & 255));
        let elements = [("answered", &counted), ("tried", &counted), ("known_clients", &clients)];
        let commands = elements.map(|(set, keys)| format!("add element ip portolan {set} {{ {keys} }}\n"));
        std::fs::write(scene.node.path("fill.nft"), commands.concat()).unwrap();
        scene.node.run("nft", &["-f", scene.node.path("fill.nft").to_str().unwrap()]);

        let traffic = warm(vec![scene.probe()], RATE);
        wait_until("the warning", || scene.ask(&["status"]).contains("dead IPv4 backends are not ejected"));
        assert_eq!(answerers(&traffic.next(150)), ["a", "b", "c"]);
        expect_no_failure(&traffic.so_far());
        assert_eq!([scene.ejections(), scene.metric("portolan_failover_impaired")], [0, 1]);
    });
}
