//! Affinity, `Local` policies and hints narrow the backends that a client may have.

use std::time::Duration;

use portolan_lab::{Arrivals, Fault, Lab, PATIENCE, Probe, Protocol, json, probe_all, sealed};

use crate::in_both_modes;
use crate::scene::{
    BALANCER, POD_PORT, RATE, Scene, WEB, answerers, config, expect_no_failure, wait_for_answerers, warm, web,
};

in_both_modes!(
    a_client_that_sticks_to_a_dead_backend_moves_once,
    new_clients_do_not_stick_to_a_dead_backend,
    a_local_policy_never_leaves_the_node,
    hints_widen_while_their_backends_are_dead,
);

fn a_client_that_sticks_to_a_dead_backend_moves_once(lab: &Lab, mode: &str) {
    let scene = Scene::new(lab);
    let (sticky, away) = (web().affinity(600), scene.node.add_pod("away"));
    scene.serve(&sticky, &[&scene.b]);
    let _daemon = scene.start(mode);
    let away = Probe::new(&away, Protocol::Tcp, (WEB.v4, 80));
    let traffic = warm(vec![scene.probe()], RATE);
    assert_eq!(away.send().backend(), Some("b"));
    scene.serve(&sticky, &[&scene.a, &scene.b, &scene.c]);
    portolan_lab::wait_until("the new backends", || scene.ask(&["explain", "shop/web"]).matches("  used").count() == 6);

    scene.b.fail(Fault::Silence);
    scene.wait_for_ejected([scene.b.addresses().v4]);
    // Those that were under way have found their backends by then.
    traffic.so_far();
    let moved = traffic.next(50);
    assert!(answerers(&moved) == ["a"] || answerers(&moved) == ["c"], "{moved:?}");

    // A client that stayed away meanwhile finds its own again, once that is on trial.
    scene.b.recover();
    portolan_lab::wait_until("the trial", || scene.status()["ejected"][0]["onTrial"] == true);
    portolan_lab::wait_until("its rules", || scene.ask(&["explain", "shop/web"]).matches("  used").count() == 6);
    assert_eq!(away.send().backend(), Some("b"));
    scene.wait_for_ejected([]);
    assert_eq!(answerers(&traffic.next(50)), answerers(&moved));
    expect_no_failure(&traffic.so_far());
}

/// No client that the port knows is left to get the backend ejected.
fn new_clients_do_not_stick_to_a_dead_backend(lab: &Lab, mode: &str) {
    let scene = Scene::new(lab);
    // So many that no client draws the dead one each time.
    let more = Vec::from_iter((0..3).map(|number| scene.node.add_pod(&format!("pod{number}"))));
    more.iter().for_each(|pod| drop(pod.serve(POD_PORT)));
    scene.serve(&web().affinity(600), &Vec::from_iter(more.iter().chain([&scene.a, &scene.b, &scene.c])));
    let _daemon = scene.start(mode);
    let clients = Vec::from_iter((0..12).map(|number| scene.node.add_pod(&format!("client{number}"))));
    let both = |pod| [WEB.v4, WEB.v6].map(|ip| Probe::new(pod, Protocol::Tcp, (ip, 80)).timeout(PATIENCE / 3 * 2));
    let probes = Vec::from_iter(clients.iter().flat_map(|pod| both(pod)));
    let backends = || Vec::from_iter(probe_all(&probes).into_iter().map(|it| it.answer().unwrap().backend));
    scene.b.fail(Fault::Silence);
    let first = backends();
    scene.b.recover();

    // An answered entry holds, also once the moment in which any would has passed.
    let traffic = Arrivals::start(probes.clone(), RATE);
    for attempt in traffic.next(2 * RATE as usize) {
        assert_eq!(attempt.outcome.backend(), Some(&*first[attempt.probe]));
    }
}

#[test]
fn an_answer_while_failover_was_off_counts_too() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve(&web().affinity(600), &[&scene.a]);
        let mut daemon = scene.start("nftables");
        scene.a.fail(Fault::Refusal);
        assert_eq!(scene.probe().send().backend(), None);
        let has_newcomers = || scene.node.run("nft", &["list set ip portolan newcomers"]).contains("elements");
        for (enabled, expected) in [(true, true), (false, true), (true, false)] {
            daemon.set_config(config("nftables", json!({"enabled": enabled})));
            daemon.restart();
            assert_eq!(has_newcomers(), expected);
        }
    });
}

/// As after hours without a connection, or an upgrade.
#[test]
fn an_affinity_entry_alone_makes_its_client_known() {
    sealed(|lab| {
        let (scene, sticky) = (Scene::new(lab), web().affinity(600));
        scene.serve(&sticky, &[&scene.b]);
        let _daemon = scene.start("nftables");
        assert_eq!(scene.probe().send().backend(), Some("b"));
        scene.serve(&sticky, &[&scene.a, &scene.b, &scene.c]);
        portolan_lab::wait_until("the new backends", || {
            scene.ask(&["explain", "shop/web"]).matches("  used").count() == 6
        });
        assert!(!scene.node.run("nft", &["list set ip portolan known_clients"]).contains("elements"));
        scene.b.fail(Fault::Silence);
        let traffic = Arrivals::start(vec![scene.probe()], RATE);
        scene.wait_for_ejected([scene.b.addresses().v4]);
        expect_no_failure(&traffic.so_far());
    });
}

fn a_local_policy_never_leaves_the_node(lab: &Lab, mode: &str) {
    let scene = Scene::new(lab);
    let near = scene.node.add_pod("near");
    near.serve(POD_PORT);
    scene.serve(&web().external_policy_local().internal_policy_local(), &[&scene.a, &near, &scene.b]);
    let _daemon = scene.start(mode);
    let from_outside = Probe::new(&scene.outsider, Protocol::Tcp, (BALANCER.v4, 80));
    let traffic = warm(vec![scene.probe(), from_outside.clone()], RATE);
    scene.a.fail(Fault::Refusal);
    scene.wait_for_ejected([scene.a.addresses().v4]);
    assert_eq!(answerers(&traffic.next(50)), ["near"]);
    expect_no_failure(&traffic.so_far());

    // A pod may use the load balancer's other backends, and their answers leave no local one in good standing.
    let from_a_pod = Arrivals::start(vec![Probe::new(&scene.client, Protocol::Tcp, (BALANCER.v4, 80))], RATE);
    near.fail(Fault::Refusal);
    scene.wait_for_ejected([scene.a.addresses().v4, near.addresses().v4]);
    assert_eq!(answerers(&traffic.next(50)), [""; 0]);
    assert_eq!(answerers(&from_a_pod.next(50)), ["b"]);
    near.recover();
    wait_for_answerers(&traffic, &["near"]);
    assert!(!answerers(&traffic.so_far()).contains(&"b"));
}

fn hints_widen_while_their_backends_are_dead(lab: &Lab, mode: &str) {
    let scene = Scene::new(lab);
    let hinted = [(&scene.a, "east"), (&scene.b, "west"), (&scene.c, "west")];
    scene.cluster.apply_service(&web(), &hinted.map(|(pod, zone)| pod.endpoint().for_zone(zone)));
    let _daemon = scene.start(mode);
    let traffic = warm(vec![scene.probe().timeout(Duration::from_secs(20))], RATE);
    assert_eq!(answerers(&traffic.so_far()), ["a"]);
    scene.a.fail(Fault::Silence);
    scene.wait_for_ejected([scene.a.addresses().v4]);
    assert_eq!(answerers(&traffic.next(50)), ["b", "c"]);
    scene.a.recover();
    wait_for_answerers(&traffic, &["a"]);
    expect_no_failure(&traffic.so_far());
}

/// Attempts that still wait for it then find it alone in the list.
#[test]
fn a_hinted_backend_that_returns_at_once_costs_no_relayed_connection() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene
            .cluster
            .apply_service(&web(), &[scene.a.endpoint().for_zone("east"), scene.b.endpoint().for_zone("west")]);
        let _daemon = scene.start("userspace");
        let traffic = warm(vec![scene.probe().timeout(PATIENCE / 2)], RATE);
        scene.a.fail(Fault::Silence);
        scene.wait_for_ejected([scene.a.addresses().v4]);
        scene.a.recover();
        scene.wait_for_ejected([]);
        expect_no_failure(&traffic.so_far());
    });
}

/// No answer has ever shown that a policy lets it in.
#[test]
fn hints_widen_for_a_first_client() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene
            .cluster
            .apply_service(&web(), &[scene.a.endpoint().for_zone("east"), scene.b.endpoint().for_zone("west")]);
        let _daemon = scene.start("nftables");
        scene.a.fail(Fault::Silence);
        wait_for_answerers(&Arrivals::start(vec![scene.probe()], RATE), &["b"]);
    });
}
