//! An old and a new daemon overlap on a node, under load.

use portolan_lab::{Lab, Portolan, Probe, Protocol, in_vm, sealed, wait_until};

use crate::scene::{Scene, WEB, config};
use crate::traffic::{self, CLIENTS};

fn upgrade_and_lose_a_successor(lab: &Lab, mode: &str) {
    let scene = Scene::new(lab);
    scene.serve_web(&[&scene.a]);
    let mut first = scene.start(mode);
    let succeed = |predecessor: &Portolan| {
        let successor = scene.launch(config(mode));
        predecessor.wait_for_log("the successor serves: standing by");
        assert_eq!(
            (scene.status()["pid"].as_u64(), scene.status()["mode"].as_str()),
            (Some(successor.id().into()), Some(mode))
        );
        successor
    };
    let follow = |pod, name| {
        scene.serve_web(&[pod]);
        scene.wait_for_backends((WEB.v4, 80), &[name]);
    };
    traffic::during(&scene, |traffic| {
        let mut connection = Probe::new(&scene.client, Protocol::Tcp, (WEB.v6, 80)).connect().unwrap();
        let none: [String; 0] = [];
        assert_eq!(traffic.failures(), none);
        let second = succeed(&first);
        assert!(first.stop().success());
        assert_eq!(traffic.failures(), none, "in an upgrade");

        let mut third = succeed(&second);
        assert_eq!(traffic.failures(), none, "in an upgrade");
        third.kill();
        second.wait_for_log("leading again");
        let lost = traffic.failures();
        println!("lost with the successor: {lost:?}");
        for client in 0..CLIENTS {
            let in_flight = usize::from(client < 4);
            assert!(
                lost.iter().filter(|it| it.starts_with(&format!("client {client}"))).count() <= in_flight,
                "{lost:?}"
            );
        }
        follow(&scene.b, "b");
        assert_eq!((connection.ask().backend(), second.is_ready()), (Some("a"), true));
        assert_eq!(scene.status()["driftRepairs"], 0, "two daemons never wrote at once");
    });
}

#[test]
fn nothing_is_lost_in_nftables_mode() {
    sealed(|lab| upgrade_and_lose_a_successor(lab, "nftables"));
}

#[test]
fn nothing_is_lost_in_ipvs_mode_in_vm() {
    in_vm(|lab| upgrade_and_lose_a_successor(lab, "ipvs"));
}

#[test]
fn a_successor_that_cannot_work_leaves_the_old_daemon_alone_and_userspace_mode_moves_over() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve_web(&[&scene.a]);
        let first = scene.start("userspace");
        let owner = crate::scene::seize_table(&scene.node, "portolan_trial");
        let mut broken = scene.launch(portolan_lab::json!({"proxy": {"mode": "nftables", "fallback": false}}));
        broken.wait_for_failure();
        assert!(!first.log().contains("handing over"));
        drop(owner);

        let second = scene.launch(config("userspace"));
        first.wait_for_log("standing by");
        scene.serve_web(&[&scene.b]);
        scene.wait_for_backends((WEB.v4, 80), &["b"]);
        drop(second);
        scene.serve_web(&[&scene.a]);
        scene.wait_for_backends((WEB.v4, 80), &["a"]);
    });
}

#[test]
fn two_successors_that_start_together_lose_nothing() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve_web(&[&scene.a]);
        let mut leader = scene.start("nftables");
        traffic::during(&scene, |traffic| {
            for _ in 0..4 {
                let mut daemons = vec![scene.launch(config("nftables")), scene.launch(config("nftables"))];
                let is_relieved = |daemon: &Portolan| daemon.log().contains("the successor serves: standing by");
                wait_until("one to succeed the other", || daemons.iter().any(is_relieved));
                assert_eq!(traffic.failures(), [""; 0]);
                leader.wait_for_log("another daemon leads: closing our listeners");
                daemons.sort_by_key(is_relieved);
                assert!(leader.stop().success() && daemons.remove(1).stop().success());
                leader = daemons.remove(0);
                assert!(leader.is_ready() && !leader.log().contains("another program holds"));
            }
        });
    });
}

#[test]
fn a_successor_that_cannot_write_the_kernel_gives_the_lead_back_and_is_not_ready() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve_web(&[&scene.a]);
        let first = scene.start("userspace");
        let owner = crate::scene::seize_table(&scene.node, "portolan");
        let probes = scene.node.path("probes.sock").display().to_string();
        let second = Portolan::launch_with(
            crate::BINARY,
            &scene.node,
            &scene.cluster,
            config("nftables"),
            &["--probe-socket", &probes],
        );
        second.wait_for_log("giving the lead back");
        first.wait_for_log("leading again");
        scene.serve_web(&[&scene.b]);
        scene.wait_for_backends((WEB.v4, 80), &["b"]);
        assert_eq!(scene.resolve("web.shop"), WEB.into_iter().collect());
        assert_eq!(scene.status()["pid"], first.id());
        let probe =
            |what| scene.node.command(crate::BINARY).args(["probe", what, "--socket", &probes]).output().unwrap();
        assert_eq!(["live", "ready"].map(|what| probe(what).status.success()), [true, false]);
        let tables = || scene.node.run("nft", &["list", "tables", "ip"]).matches("portolan_dns_").count();
        wait_until("its DNS table to go", || tables() == 1);

        drop(owner);
        first.wait_for_log("the successor serves: standing by");
    });
}
