//! One backend of three dies.

use std::io::ErrorKind;
use std::time::Duration;

use portolan_lab::{
    Arrivals, Cluster, Fault, Lab, Outcome, PATIENCE, Probe, Protocol, Wiring, probe_all, sealed, wait_until,
};

use crate::in_both_modes;
use crate::scene::{BALANCER, POD_PORT, RATE, Scene, WEB, answerers, expect_no_failure, wait_for_answerers, warm, web};

in_both_modes!(
    a_silent_backend_costs_no_connection_and_returns,
    a_backend_that_refuses_costs_no_connection,
    where_all_refuse_clients_hear_it_at_once,
    an_ejected_backend_that_is_the_last_is_used_at_once,
);

fn a_silent_backend_costs_no_connection_and_returns(lab: &Lab, mode: &str) {
    let scene = Scene::new(lab);
    let _daemon = scene.start(mode);
    let traffic = warm(scene.every_way(), 2 * RATE);
    scene.b.fail(Fault::Silence);
    scene.wait_for_ejected(scene.b.addresses());

    // Long enough for a trial.
    let attempts = traffic.next(700);
    assert_eq!(answerers(&attempts), ["a", "c"]);
    let delayed = attempts.iter().filter(|attempt| !attempt.was_prompt()).count();
    assert!((1..70).contains(&delayed), "{delayed} of 700 were delayed");

    scene.b.recover();
    scene.wait_for_ejected([]);
    wait_for_answerers(&traffic, &["a", "b", "c"]);
    expect_no_failure(&traffic.so_far());
    assert_eq!([scene.ejections(), scene.metric("portolan_backend_readmissions_total")], [2, 2]);
}

/// The one that is on the client's node, behind a bridge.
fn a_backend_that_refuses_costs_no_connection(lab: &Lab, mode: &str) {
    let scene = Scene::with(lab, Wiring::Bridged, Cluster::manifests);
    let _daemon = scene.start(mode);
    let traffic = warm(scene.every_way(), 2 * RATE);
    for fault in [Fault::Refusal, Fault::Unreachable] {
        scene.a.fail(fault);
        scene.wait_for_ejected(scene.a.addresses());
        assert!(scene.ask(&["status"]).contains("refused"), "{fault:?}");
        scene.a.recover();
        scene.wait_for_ejected([]);
    }
    expect_no_failure(&traffic.so_far());
}

fn where_all_refuse_clients_hear_it_at_once(lab: &Lab, mode: &str) {
    let scene = Scene::new(lab);
    let _daemon = scene.start(mode);
    let traffic = warm(vec![scene.probe()], RATE);
    [&scene.a, &scene.b, &scene.c].into_iter().for_each(|pod| pod.fail(Fault::Refusal));
    // Userspace mode has accepted the connection by then.
    let refused = if mode == "userspace" { Outcome::Failed(ErrorKind::ConnectionReset) } else { Outcome::Refused };
    // Those of the first moment wait for one retransmission.
    assert!(traffic.next(50).iter().all(|it| it.outcome == refused && it.took < Duration::from_secs(3)));
    assert!(traffic.next(50).iter().all(|it| it.outcome == refused && it.took < Duration::from_secs(1)));
    assert_eq!(scene.metric("portolan_ejected_backends"), 0);

    [&scene.a, &scene.b, &scene.c].into_iter().for_each(|pod| pod.recover());
    expect_no_failure(&traffic.next(50));
}

fn an_ejected_backend_that_is_the_last_is_used_at_once(lab: &Lab, mode: &str) {
    let scene = Scene::new(lab);
    let _daemon = scene.start(mode);
    let traffic = warm(vec![scene.probe()], RATE);
    scene.b.fail(Fault::Refusal);
    scene.wait_for_ejected([scene.b.addresses().v4]);
    scene.serve(&web(), &[&scene.b]);
    scene.wait_for_ejected([]);
    for fault in [Fault::Refusal, Fault::Silence] {
        scene.b.fail(fault);
        wait_until("failures", || scene.probe().timeout(Duration::from_millis(1500)).send().backend().is_none());
        scene.b.recover();
        assert_eq!(scene.probe().send().backend(), Some("b"), "{fault:?}");
    }
    drop(traffic);
    assert_eq!(scene.ejections(), 1);
}

/// Nothing ejects the backend, so each try is a draw. Eight backends make it certain enough that one of them wins.
#[test]
fn rules_alone_retry_while_the_daemon_is_down() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let more: Vec<_> = (0..5).map(|number| scene.node.add_pod(&format!("pod{number}"))).collect();
        more.iter().for_each(|pod| drop(pod.serve(POD_PORT)));
        scene.serve(&web(), &Vec::from_iter(more.iter().chain([&scene.a, &scene.b, &scene.c])));
        scene.start("nftables").kill();
        let ways = || scene.every_way().into_iter().map(|probe| probe.timeout(PATIENCE / 3 * 2));
        let _keeps_answering = warm(vec![ways().next().unwrap(), ways().nth(1).unwrap()], RATE);
        for fault in [Fault::Silence, Fault::Refusal, Fault::Unreachable] {
            scene.b.fail(fault);
            let outcomes = probe_all(&Vec::from_iter((0..6).flat_map(|_| ways())));
            assert!(outcomes.iter().all(|outcome| outcome.backend().is_some()), "{fault:?}: {outcomes:?}");
        }
    });
}

/// Its attempts do not expire, so their clients repeat their SYNs to it until it is ejected.
#[test]
fn a_slow_backend_that_dies_is_ejected_and_its_attempts_move() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let _daemon = scene.start("nftables");
        let element = format!("{} . {POD_PORT} timeout 1h", scene.b.addresses().v4);
        scene.node.run("nft", &[&format!("add element ip portolan slow {{ {element} }}")]);
        let traffic = warm(vec![scene.probe().timeout(Duration::from_secs(9))], RATE);
        scene.b.fail(Fault::Silence);
        scene.wait_for_ejected([scene.b.addresses().v4]);
        expect_no_failure(&traffic.so_far());
    });
}

/// As behind a load balancer on the internet.
#[test]
fn clients_that_each_connect_only_once_get_a_backend_ejected() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.outsider.ip("route add local 198.18.0.0/15 dev lo");
        scene.node.ip(&format!("route add 198.18.0.0/15 via {}", scene.outsider.addresses().v4));
        let _daemon = scene.start("nftables");
        let source = |number: u16| ([198, 18, (number >> 8) as u8, number as u8], 0);
        let probe = |number| Probe::new(&scene.outsider, Protocol::Tcp, (BALANCER.v4, 80)).source(source(number));
        let traffic = Arrivals::start((1..5000).map(probe).collect(), RATE);
        scene.b.fail(Fault::Silence);
        scene.wait_for_ejected([scene.b.addresses().v4]);
        expect_no_failure(&traffic.next(100));
    });
}

/// The reset that answers a segment of an unknown connection is no refusal, and must reach the client.
#[test]
fn a_connection_that_conntrack_has_forgotten_is_still_reset() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve(&web(), &[&scene.a]);
        let _daemon = scene.start("nftables");
        let mut connection = Probe::new(&scene.client, Protocol::Tcp, (WEB.v4, 80)).connect().unwrap();
        assert_eq!(connection.ask().backend(), Some("a"));
        scene.serve(&web(), &[&scene.b, &scene.c]);
        let traffic = warm(vec![scene.probe()], RATE);
        wait_for_answerers(&traffic, &["b", "c"]);
        scene.node.run("conntrack", &["-D", "--reply-src", &scene.a.addresses().v4.to_string()]);
        assert_eq!(connection.ask(), Outcome::Failed(ErrorKind::ConnectionReset));
    });
}
