//! `history`.

use portolan_lab::{Cluster, Fault, Protocol, json, sealed, wait_for, wait_until};
use serde_json::Value;

use crate::scene::{Scene, WEB, config, expect_printed};

#[track_caller]
fn wait_for_entry(scene: &Scene, kind: &str, text: &str) -> Value {
    wait_for(text, || {
        let printed = scene.ask(&["history", "--limit=0", "--output=json"]).1;
        let report: Value = serde_json::from_str(&printed).unwrap_or_default();
        let mut entries = report["entries"].as_array().into_iter().flatten();
        entries.rfind(|it| it["kind"] == kind && it["text"].as_str().unwrap().contains(text)).cloned().ok_or(printed)
    })
}

#[test]
fn one_command_says_what_changed_at_a_time_even_after_an_upgrade_and_with_no_daemon() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        expect_printed(&scene.ask(&["history"]).1, &["no daemon has recorded a history"]);
        scene.serve_web(&[&scene.a]);
        let mut first = scene.start("nftables");
        wait_for_entry(&scene, "apiServer", "reading from https://192.168.50.1:6443");

        let b = scene.b.addresses();
        scene.serve_web(&[&scene.a, &scene.b]);
        assert_eq!(wait_for_entry(&scene, "backends", &format!("added {}", b.v4))["service"], "shop/web");
        scene.wait_for_backends((WEB.v4, 80), &["a", "b"]);
        scene.b.fail(Fault::Refusal);
        wait_until("an ejection", || {
            scene.client.probe(Protocol::Tcp, (WEB.v4, 80));
            scene.status()["ejectedCount"] == 1
        });
        wait_for_entry(&scene, "ejection", &format!("{}:8080 is ejected", b.v4));
        let mut edited = config("nftables");
        edited["dns"] = json!({"ttl": "9s"});
        first.set_config(edited.clone());
        wait_for_entry(&scene, "settings", r#"dns.ttl from "5s" to "9s""#);
        scene.node.run("nft", &["delete table ip portolan"]);
        wait_for_entry(&scene, "repair", "repaired 1 time(s)");
        scene.cluster.api().stop();
        wait_for_entry(&scene, "apiServer", "cannot read: ");
        scene.cluster.api().restart();

        let mut second = scene.launch(edited);
        wait_for_entry(&scene, "handover", &format!("pid {} takes over", second.id()));
        wait_for_entry(&scene, "handover", &format!("pid {} hands over", first.id()));
        second.wait_for_log("ready");
        scene.serve_web(&[&scene.a]);
        let removal = wait_for_entry(&scene, "backends", &format!("removed {}", b.v4));
        assert!(first.stop().success() && second.stop().success());

        let time_of_day = &removal["time"].as_str().unwrap()[11..16];
        let (text, report) = scene.ask_both(&["history", "--at", time_of_day]);
        for parts in [
            ["shop/web", "is ejected since"],
            ["settings", "dns.ttl"],
            ["API server", "cannot read"],
            ["daemon", "is told to stop"],
        ] {
            expect_printed(&text, &parts);
        }
        let entries = report["entries"].as_array().unwrap();
        assert_eq!(
            entries.iter().filter(|it| it["text"] == removal["text"]).count(),
            1,
            "the one that stands by is silent"
        );

        let (_, report) = scene.ask_both(&["history", "shop/web", "--limit=2"]);
        assert!(
            report["omitted"].as_u64() > Some(0)
                && report["entries"].as_array().unwrap().iter().all(|it| it["service"] == "shop/web")
        );
        assert!(!scene.ask_both(&["history", "--no-services"]).0.contains("shop/web"));
        expect_printed(&scene.ask_both(&["history", "--at", "1h"]).0, &["Nothing is recorded for that"]);
    });
}
