//! Edits that are valid, and would yet cut the node's pods off from DNS.

use std::time::Duration;

use portolan_lab::dns::{self, RecordType, ResponseCode};
use portolan_lab::{
    Addresses, Clients, Cluster, DnsPod, Lab, Portolan, Service, Upstream, json, sealed, wait_for, wait_until,
};
use serde_json::Value;

use crate::BINARY;
use crate::scene::{Scene, WEB, config, expect_printed};

fn with_dns(dns: Value) -> Value {
    let mut config = config("nftables");
    config["dns"] = dns;
    config
}

/// Each external name is new, so that no cache hides an upstream that does not work.
fn during_queries(scene: &Scene, steps: impl FnOnce(&Clients) + Send) {
    let client = |number: usize| {
        move |round: usize| {
            let name = if number == 0 { "web.shop.svc.cluster.local".into() } else { format!("n{round}.outside.test") };
            let reply =
                scene.client.dns_query(Addresses::CLUSTER_DNS.v4, &name, RecordType::A).map_err(|it| it.to_string())?;
            let is_right = match number {
                0 => dns::addresses(&reply) == [WEB.v4].into(),
                _ => reply.metadata.response_code == ResponseCode::NXDomain && !reply.authorities.is_empty(),
            };
            is_right.then_some(()).ok_or_else(|| format!("{reply}"))
        }
    };
    Clients::during(2, Duration::from_millis(2), client, steps);
}

#[track_caller]
fn wait_for_warning(scene: &Scene, text: &str) {
    wait_for(text, || Some(scene.status()["warnings"].to_string()).filter(|it| !it.contains(text)).map_or(Ok(()), Err));
}

fn scene(lab: &Lab, cluster: fn(&Lab) -> Cluster) -> Scene {
    let scene = Scene::with(lab, cluster);
    scene.serve_web(&[&scene.a]);
    scene
}

#[test]
fn three_bad_edits_cost_no_query_and_show_in_status_the_log_a_metric_and_an_event() {
    sealed(|lab| {
        let scene = scene(lab, Cluster::api_server);
        let silent = Upstream::start(&scene.b, [(scene.b.addresses().v4, 53).into()]);
        silent.set_silent(true);
        let daemon = scene.start("nftables");
        let hash = scene.status()["configHash"].clone();
        during_queries(&scene, |clients| {
            for (dns, cause) in [
                (json!({"allow": ["192.0.2.0/24"]}), "dns.allow would refuse this node's pods in 10.244.1.0/24"),
                (
                    json!({"answers": [{"zone": "local", "result": "nxdomain"}]}),
                    "no longer resolve for this node's pods: dns.answers[0]",
                ),
                (
                    json!({"upstreams": [scene.b.addresses().v4]}),
                    "dns.upstreams replaces upstreams that work with none that does",
                ),
            ] {
                daemon.set_config(with_dns(dns));
                wait_for_warning(&scene, cause);
                expect_printed(
                    &scene.ask(&["status"]).1,
                    &["Warning:", "the edit is refused", cause, "checkEdits: false"],
                );
                expect_printed(&daemon.log(), &["ERROR", cause]);
                assert!(scene.metrics().contains("\nportolan_config_valid 0\n"));
                scene.wait_for_event("InvalidConfig", &[cause, "node1"]);
                assert_eq!((&scene.status()["configHash"], clients.failures()), (&hash, Vec::new()));

                daemon.set_config(config("nftables"));
                wait_until("the metric to recover", || scene.metrics().contains("\nportolan_config_valid 1\n"));
            }
        });
    });
}

#[test]
fn every_way_to_do_such_harm_is_refused_even_across_an_upgrade_and_what_is_meant_applies() {
    sealed(|lab| {
        let scene = scene(lab, Cluster::manifests);
        scene
            .cluster
            .apply(crate::scene::service("other", Addresses::cluster_ip(81)).set("metadata.namespace", "blog"));
        let (closed, referring) = (scene.b.addresses().v4, scene.a.addresses().v4);
        Upstream::start(&scene.a, [(referring, 53).into()]).refer_to_the_root();
        // A second endpoint shows where this node's pods are.
        scene.serve_web(&[&scene.a, &scene.b]);
        let mut first = scene.start("nftables");
        wait_until("the settings to be kept", || first.state_dir().join("config.last-good").exists());
        let mut second = None;
        during_queries(&scene, |clients| {
            for (dns, cause) in [
                (json!({"allow": ["10.244.1.0/25"]}), "dns.allow would refuse"),
                (json!({"acl": [{"action": "drop", "clients": ["10.244.0.0/16"]}]}), "dns.acl[0] drops it"),
                (
                    json!({"rewrites": [{"suffix": "cluster.local", "to": "outside.test"}]}),
                    "dns.rewrites[0] rewrites it",
                ),
                (
                    json!({"records": [{"name": "*.local", "type": "A", "value": "192.0.2.1"}]}),
                    "dns.records has a wildcard",
                ),
                (
                    json!({"stubZones": {"svc.cluster.local": ["192.168.50.53"]}}),
                    "dns.stubZones[svc.cluster.local] sends it",
                ),
                (json!({"clusterDomain": "cluster.lcoal"}), "dns.clusterDomain is no longer cluster.local"),
                (json!({"acl": [{"action": "block", "clients": ["10.244.1.0/28"]}]}), "dns.acl[0] refuses it"),
                (json!({"upstreams": [referring]}), "gives only errors or referrals"),
                (json!({"port": 5353}), "nothing would answer on 10.96.0.10, port 53"),
                (
                    json!({"resolvConf": "/run/none"}),
                    "dns.resolvConf replaces upstreams that work with none that does: it names none",
                ),
                (json!({"upstreams": [Addresses::CLUSTER_DNS.v4]}), "10.96.0.10:53 sends queries back to this server"),
                (json!({"stubZones": {"outside.test": [closed]}}), "dns.stubZones[outside.test] replaces upstreams"),
            ] {
                first.set_config(with_dns(dns));
                wait_for_warning(&scene, cause);
                assert_eq!(clients.failures(), [""; 0], "{cause}");
            }
            let successor = second.insert(scene.launch(with_dns(json!({"allow": ["192.0.2.0/24"], "threads": 2}))));
            first.wait_for_log("the successor serves");
            assert!(first.stop().success());
            successor.wait_for_log("dns.allow would refuse");
            assert_eq!(clients.failures(), [""; 0]);
        });
        let daemon = second.unwrap();
        let in_force = |key: &str| scene.ask_both(&["config"]).1["settings"]["dns"][key].clone();
        assert_eq!((in_force("threads"), in_force("allow")), (json!(2), json!([])));

        let one_pod = json!([{"action": "block", "clients": [format!("{}/32", scene.a.addresses().v4)]}]);
        let one_namespace = json!([{"zone": "blog.svc.cluster.local", "result": "nxdomain"}]);
        let upstreams = json!([closed, "192.168.50.53"]);
        daemon.set_config(with_dns(
            json!({"threads": 2, "acl": one_pod, "answers": one_namespace, "upstreams": upstreams}),
        ));
        wait_until("what is meant to apply", || scene.metrics().contains("\nportolan_config_valid 1\n"));
        assert_ne!(in_force("acl"), json!([]));

        let mut meant = with_dns(json!({"threads": 2, "allow": ["192.0.2.0/24"]}));
        meant["checkEdits"] = false.into();
        daemon.set_config(meant);
        daemon.wait_for_log("with no check, since checkEdits is false");
        let reply = scene.client.dns_query(Addresses::CLUSTER_DNS.v4, "web.shop.svc.cluster.local", RecordType::A);
        assert_eq!(reply.unwrap().metadata.response_code, ResponseCode::Refused);
    });
}

#[test]
fn an_extra_address_is_not_given_up_by_a_slip() {
    sealed(|lab| {
        let scene = scene(lab, Cluster::manifests);
        let [right, wrong] = ["169.254.20.10", "169.254.20.1"].map(|it| with_dns(json!({"extraAddresses": [it]})));
        let daemon = Portolan::start(BINARY, &scene.node, &scene.cluster, right);
        daemon.set_config(wrong);
        wait_for_warning(&scene, "nothing would answer on 169.254.20.10");
        let reply = scene.client.dns_query([169, 254, 20, 10].into(), "web.shop.svc.cluster.local", RecordType::A);
        assert_eq!(dns::addresses(&reply.unwrap()), [WEB.v4].into());
    });
}

#[test]
fn upstreams_that_are_dead_already_may_be_replaced_by_any() {
    sealed(|lab| {
        let scene = scene(lab, Cluster::manifests);
        let [a, b] = [&scene.a, &scene.b].map(|pod| with_dns(json!({"upstreams": [pod.addresses().v4]})));
        let daemon = Portolan::start(BINARY, &scene.node, &scene.cluster, a);
        daemon.set_config(b);
        daemon.wait_for_log("applied the changed configuration");
    });
}

#[test]
fn an_edit_whose_harm_only_real_packets_show_is_undone() {
    sealed(|lab| {
        let scene = scene(lab, Cluster::manifests);
        let pod = scene.node.add_pod("dns");
        scene.cluster.apply_service(&Service::kube_dns(), &[pod.endpoint()]);
        let firewall = "add table inet filter { chain input { type filter hook input priority 0; \
                        ip saddr 10.244.0.0/16 th dport 53 reject; }; }";
        scene.node.run("nft", &[firewall]);
        let mut daemon = Portolan::start(BINARY, &scene.node, &scene.cluster, with_dns(json!({"via": "pod"})));
        let _pod = DnsPod::start(BINARY, &scene.node, &pod, &[]);
        let resolves =
            || scene.client.dns_query(Addresses::CLUSTER_DNS.v4, "web.shop.svc.cluster.local", RecordType::A).is_ok();
        wait_until("DNS through the pod", resolves);

        daemon.set_config(with_dns(json!({"via": "host"})));
        wait_for_warning(
            &scene,
            "the edit is undone, because once it applied, the node's DNS pod no longer got an answer",
        );
        wait_until("DNS to work again", resolves);
        assert_eq!(scene.ask_both(&["config"]).1["settings"]["dns"]["via"], "pod");

        // A restart remembers that, or with another text finds it out again.
        wait_until("the verdict to be kept", || daemon.state_dir().join("config.undone").exists());
        for (edit, is_tried) in [(json!({"via": "host"}), false), (json!({"via": "host", "threads": 2}), true)] {
            daemon.stop();
            daemon.set_config(with_dns(edit));
            daemon.restart();
            wait_for_warning(&scene, "the edit is undone");
            wait_until("DNS to work", resolves);
            assert_eq!(daemon.log().contains("applied the changed configuration"), is_tried);
        }
    });
}
