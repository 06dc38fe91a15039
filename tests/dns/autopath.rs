//! `dns.autopath`, with the real resolvers and Pods in a real API server.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;
use std::path::Path;

use portolan_lab::dns::{RecordType, ResponseCode};
use portolan_lab::{Addresses, Cluster, DnsPod, Endpoint, Pod, Service, json, sealed, wait_until};
use serde_json::Value;

use crate::resolvers::musl_resolver;
use crate::scene::{BINARY, DNS, EXTERNAL, EXTERNAL_IP, Scene, WEB, WEB_IPS, service};

const NODE_DOMAIN: &str = "corp.test";

fn settings(scene: &Scene, autopath: bool, via: &str) -> Value {
    let file = scene.node.path("kubelet-resolv.conf");
    let upstream = fs::read_to_string("/etc/resolv.conf").unwrap();
    fs::write(&file, format!("{upstream}\nsearch {NODE_DOMAIN}\n")).unwrap();
    json!({"dns": {"autopath": autopath, "via": via, "resolvConf": file}})
}

/// With glibc, and with musl. Each comes with the number of queries that it took.
fn look_up(scene: &Scene, pod: &Pod, musl: &Path, name: &str) -> [(BTreeSet<IpAddr>, u64); 2] {
    let with_musl = || {
        let printed = pod.command(musl).arg(name).output().unwrap().stdout;
        String::from_utf8(printed).unwrap().lines().map(|line| line.parse().unwrap()).collect()
    };
    [&(|| pod.resolve(name)) as &dyn Fn() -> _, &with_musl].map(|resolve| {
        let before = scene.metric("portolan_dns_queries_total");
        (resolve(), scene.metric("portolan_dns_queries_total") - before)
    })
}

fn is_helped(pod: &Pod) -> bool {
    let reply = pod.dns_query(DNS.v4, "web.shop.default.svc.cluster.local", RecordType::A).unwrap();
    reply.response_code == ResponseCode::NoError
}

#[test]
fn glibc_and_musl_get_the_same_results_in_one_round_trip_on_the_host_and_through_a_pod() {
    sealed(|lab| {
        let (scene, musl) = (Scene::with(lab, Cluster::api_server), musl_resolver(lab));
        let (Scene { cluster, pod, .. }, dns_pod) = (&scene, scene.node.add_pod("dns"));
        let (api, member, outside) = (Addresses::cluster_ip(21).v4, Addresses::pod(1, 99), Addresses::external(81));
        cluster.apply_service(&Service::kube_dns(), &[dns_pod.endpoint()]);
        cluster.apply(service("default", "api").cluster_ips([api]));
        cluster.apply(service("shop", "db").external_name(EXTERNAL));
        for namespace in ["default", "shop"] {
            cluster
                .apply_service(&service(namespace, "zoo").headless(), &[Endpoint::new([member.v4]).hostname("zoo-0")]);
        }
        outside.into_iter().for_each(|address| lab.upstream().add_address("both.outside.test", address));
        lab.upstream().add_address("six.outside.test", outside.v6);
        lab.upstream().add_address("git.eu.corp.test", outside.v4);
        // What a careless walk would find in place of the nearer name.
        ["git.eu", "web.shop"].iter().for_each(|name| lab.upstream().add_address(name, EXTERNAL_IP));
        pod.search_as_in("default", DNS.v4, &[NODE_DOMAIN]);
        cluster.apply_pod(pod.object("default"));

        let web: Vec<_> = WEB_IPS.into_iter().collect();
        let names: [(&str, &[IpAddr]); 20] = [
            ("api", &[api]),
            ("api.default", &[api]),
            ("api.default.svc", &[api]),
            ("api.default.svc.cluster.local", &[api]),
            ("web.shop", &web),
            ("web.shop.svc", &web),
            (WEB, &web),
            ("zoo-0.zoo", &[member.v4]),
            ("zoo-0.zoo.shop", &[member.v4]),
            ("zoo-9.zoo", &[]),
            ("zoo-9.zoo.shop", &[]),
            ("zoo-9.zoo.default.svc.cluster.local", &[]),
            ("db.shop", &[EXTERNAL_IP]),
            (EXTERNAL, &[EXTERNAL_IP]),
            ("six.outside.test", &[outside.v6]),
            ("both.outside.test", &[outside.v4, outside.v6]),
            ("git.eu", &[outside.v4]),
            ("none.outside.test", &[]),
            ("none", &[]),
            ("shop.svc", &[]),
        ];
        for (autopath, via) in [(false, "host"), (true, "host"), (true, "pod")] {
            let _daemon = scene.start(settings(&scene, autopath, via));
            let _dns_pod = (via == "pod").then(|| DnsPod::start(BINARY, &scene.node, &dns_pod, &[]));
            wait_until("the way", || scene.status()["dnsPaths"][0]["via"] == via);
            wait_until("the pod to be known", || is_helped(pod) == autopath);
            for (name, expected) in names {
                for (found, queries) in look_up(&scene, pod, &musl, name) {
                    assert_eq!(found, expected.iter().copied().collect(), "{name}, autopath {autopath}, via {via}");
                    let is_one_trip = name == "api" || name == "zoo-0.zoo" || autopath;
                    assert!(expected.is_empty() || (queries == 2) == is_one_trip, "{name} took {queries} via {via}");
                }
            }
        }
    });
}

#[test]
fn a_pod_is_helped_only_while_it_runs_with_the_usual_search_list() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        let [usual, own_list, unknown, remote] = ["usual", "own", "unknown", "remote"].map(|it| scene.node.add_pod(it));
        scene.cluster.apply_pod(own_list.object("default").set("spec.dnsConfig", json!({"searches": ["a.test"]})));
        scene.cluster.apply_pod(remote.object("default").set("spec.nodeName", "other"));
        let daemon = scene.start(settings(&scene, false, "host"));
        scene.cluster.apply_pod(usual.object("default"));
        assert!(!is_helped(&usual));

        daemon.set_config(settings(&scene, true, "host"));
        wait_until("the pod to be known", || is_helped(&usual));
        assert_eq!([&own_list, &unknown, &remote].map(is_helped), [false; 3]);
        scene.cluster.apply_pod(scene.pod.object("default"));
        wait_until("a new pod to be known", || is_helped(&scene.pod));
        let ended = usual.object("default").set("status.phase", "Succeeded");
        let path = "/api/v1/namespaces/default/pods/usual/status";
        scene.cluster.api().request("PUT", path, Some(ended.json())).unwrap();
        wait_until("it to be forgotten", || !is_helped(&usual));
        assert_eq!(scene.status()["warnings"], json!([]));
    });
}

#[test]
fn without_the_right_to_watch_pods_clients_search_by_themselves_and_status_says_why() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        scene.pod.search_as_in("default", DNS.v4, &[]);
        scene.cluster.apply_pod(scene.pod.object("default"));
        let resources =
            ["services", "endpoints", "namespaces", "nodes", "endpointslices", "servicecidrs", "networkpolicies"];
        let rule = json!({"apiGroups": ["*"], "resources": resources, "verbs": ["list", "watch"]});
        fs::rename(scene.cluster.kubeconfig_with_only(rule), scene.cluster.api().kubeconfig()).unwrap();

        let daemon = scene.start(settings(&scene, true, "host"));
        wait_until("a warning", || scene.status()["warnings"].to_string().contains("need the node's Pods"));
        assert_eq!((is_helped(&scene.pod), scene.pod.resolve(EXTERNAL)), (false, [EXTERNAL_IP].into()));
        daemon.set_config(json!({"dns": {"queryLog": {"enabled": true}}}));
        wait_until("no warning where Pods only give names", || scene.status()["warnings"] == json!([]));
    });
}
