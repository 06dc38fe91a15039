//! A host that saves all that `nft` lists, and loads it at boot.

use std::fs;

use portolan_lab::{Addresses, BlackHole, Cluster, Endpoint, Firewalld, Outcome, Protocol, sealed};

use crate::scene::{POD_PORT, Scene, WEB, service, web};

#[test]
fn the_saved_ruleset_loads_and_its_old_backends_give_way_to_the_state_file() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        let remote = Addresses::cluster_ip(82);
        lab.gateway().serve(POD_PORT);
        scene.node.run("nft", &["add table inet firewall; add chain inet firewall own"]);
        scene.cluster.apply_service(&web().affinity(600), &[scene.a.endpoint()]);
        let mut daemon = scene.start("nftables");
        WEB.into_iter().for_each(|address| scene.wait_for_backends((address, 80), &["a"]));
        let saved = scene.node.run("nft", &["list ruleset"]);
        assert!(saved.contains("table ip6 portolan {") && saved.contains("portolan_dns_"), "{saved}");
        fs::write(scene.node.path("saved.nft"), saved).unwrap();

        scene.cluster.apply_service(&service("remote", remote), &[Endpoint::new(lab.gateway().addresses())]);
        scene.wait_for_backends((remote.v4, 80), &["gateway"]);
        daemon.stop();

        let boot = lab.folder().join("boot_id");
        fs::write(&boot, "another\n").unwrap();
        lab.gateway().run("mount", &["--bind", boot.to_str().unwrap(), "/proc/sys/kernel/random/boot_id"]);
        scene.node.run("nft", &["flush ruleset"]);
        scene.node.run("nft", &["-f", scene.node.path("saved.nft").to_str().unwrap()]);
        let tables = scene.node.run("nft", &["list tables"]);
        assert_eq!(tables, "table inet firewall\ntable ip portolan\ntable ip6 portolan\n");

        // The node's pods ended with it, and `a` stands for another that has got the address.
        let _hole = BlackHole::new(lab, &scene.node, true);
        daemon.restart();
        for (remote, web) in remote.into_iter().zip(WEB) {
            assert_eq!(scene.client.probe(Protocol::Tcp, (remote, 80)).backend(), Some("gateway"));
            assert_eq!(scene.client.probe(Protocol::Tcp, (web, 80)), Outcome::Refused);
        }
        assert!(!daemon.log().contains("replacing"));
    });
}

/// `nft -j list ruleset` of 1.0.6 can break off at a table that belongs to a process, as our DNS table does.
#[test]
fn firewalld_and_readers_of_one_table_work_beside_the_dns_table() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let _daemon = scene.start("nftables");
        assert!(scene.node.run("nft", &["list tables"]).contains("portolan_dns_"));
        let firewalld = Firewalld::enable(&scene.node);
        firewalld.run("firewall-cmd --permanent --add-port=4711/tcp; firewall-cmd --reload");
        let listed = scene.node.run("nft", &["-j", "list table inet firewalld"]);
        assert!(serde_json::from_str::<serde_json::Value>(&listed).unwrap().to_string().contains(r#""right":4711"#));
    });
}
