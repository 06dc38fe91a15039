//! What another program deletes comes back, and what it does elsewhere costs nothing.

use std::time::{Duration, Instant};

use portolan_lab::{Addresses, Probe, Protocol, sealed, wait_until};

use crate::scene::{Scene, WEB};

#[test]
fn a_flushed_ruleset_and_a_deleted_element_rule_or_route_come_back_and_are_counted() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve_web(&[&scene.a]);
        let _daemon = scene.start("nftables");
        let probe =
            |protocol, address| Probe::new(&scene.client, protocol, (address, 80)).timeout(Duration::from_millis(50));
        let repairs = || scene.status()["driftRepairs"].as_u64().unwrap();
        for (port, (program, damage)) in (7000..).zip([
            ("nft", "flush ruleset"),
            ("nft", "delete element ip portolan frontends { 10.96.0.80 . udp . 80 }"),
            ("nft", "flush map ip6 portolan backends"),
            ("nft", "flush chain ip portolan lookup"),
            ("nft", "add table ip portolan { flags dormant; }"),
            ("ip", "route delete local 10.96.0.10 dev lo table local"),
        ]) {
            let before = repairs();
            scene.node.run(program, &damage.split(' ').collect::<Vec<_>>());
            let damaged = Instant::now();
            // Its first packet finds no rule, and so is tracked untranslated.
            let mut flow = probe(Protocol::Udp, WEB.v4).source((scene.client.addresses().v4, port)).connect().unwrap();
            wait_until(&format!("the repair of {damage:?}"), || {
                flow.ask().backend().is_some()
                    && WEB.into_iter().all(|address| probe(Protocol::Tcp, address).send().backend().is_some())
                    && probe(Protocol::Tcp, Addresses::CLUSTER_DNS.v4).send() == portolan_lab::Outcome::Refused
                    && scene.node.run("ip", &["route", "get", "10.96.0.10"]).starts_with("local")
            });
            println!("{damage}: repaired in {:?}", damaged.elapsed());
            assert!(repairs() > before, "{damage}");
        }
        assert_eq!(scene.resolve("web.shop"), WEB.into_iter().collect());
    });
}

#[test]
fn changes_to_other_tables_cause_no_read_and_no_write() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve_web(&[&scene.a]);
        let _daemon = scene.start("nftables");
        // A repair writes every rule anew, which gives it a new handle.
        let handles = || scene.node.run("nft", &["--handle", "list", "chain", "ip", "portolan", "lookup"]);
        let settle = |pod, name| {
            scene.serve_web(&[pod]);
            scene.wait_for_backends((WEB.v4, 80), &[name]);
        };
        settle(&scene.b, "b");
        let before = handles();
        for number in 0..50 {
            scene.node.run("nft", &[&format!("add table ip portolan2 {{ chain c{number} {{ counter; }}; }}")]);
        }
        settle(&scene.a, "a");
        assert_eq!((handles(), scene.status()["driftRepairs"].as_u64()), (before, Some(0)));
    });
}

#[test]
fn deleted_changed_and_added_elements_are_put_right_one_by_one() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve_web(&[&scene.a]);
        let _daemon = scene.start("nftables");
        let nft = |command: &str| scene.node.run("nft", &[command]);
        // A full sync writes every rule anew, which gives it a new handle.
        let handles = || scene.node.run("nft", &["--handle", "list", "chain", "ip", "portolan", "lookup"]);
        let elements = || {
            let listed = ["map ip portolan frontends", "map ip6 portolan backends", "set ip portolan clusterips"];
            let listed = listed.map(|set| nft(&format!("list {set}"))).join(",");
            let mut words: Vec<_> = listed.split([',', '{', '}']).map(|it| it.trim().to_owned()).collect();
            words.sort();
            words
        };
        // The last of these syncs is a partial one, and so comes after any full sync that the start still owed.
        for (pod, name) in [(&scene.b, "b"), (&scene.a, "a")] {
            scene.serve_web(&[pod]);
            scene.wait_for_backends((WEB.v4, 80), &[name]);
        }
        let (rules, right) = (handles(), elements());
        const WEBS: &str = "element ip portolan frontends { 10.96.0.80 . tcp . 80";
        for damage in [
            format!("delete {WEBS} }}"),
            format!("delete {WEBS} }}; add {WEBS} : 0:7 }}"),
            "add element ip portolan clusterips { 10.96.7.7 }".into(),
            "flush map ip6 portolan backends".into(),
        ] {
            nft(&damage);
            wait_until(&format!("the repair of {damage:?}"), || elements() == right);
            assert_eq!(handles(), rules, "{damage}");
        }
        scene.wait_for_backends((WEB.v6, 80), &["a"]);
    });
}
