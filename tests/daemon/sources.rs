//! Where objects come from: a real API server with its faults, and a folder that someone edits.

use std::collections::BTreeMap;
use std::fs;

use portolan_common::source::Manifest;
use portolan_lab::{Addresses, Cluster, Protocol, Service, json, sealed, wait_until};

use crate::scene::{Scene, WEB, config, service, web};

#[test]
fn nothing_is_written_or_removed_from_a_partial_list() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        scene.serve_web(&[&scene.a]);
        scene.start("nftables").stop();
        scene.cluster.apply_service(&service("new", Addresses::cluster_ip(81)), &[scene.b.endpoint()]);
        let before = crate::table::elements(&scene.node, "ip", "frontends");

        let allow = |resources: &[&str]| {
            scene.cluster.apply(json!({
                "apiVersion": "rbac.authorization.k8s.io/v1",
                "kind": "ClusterRole",
                "metadata": {"name": "reader"},
                "rules": [{"apiGroups": ["*"], "resources": resources, "verbs": ["list", "watch"]}],
            }));
        };
        allow(&["services", "namespaces", "nodes"]);
        scene.cluster.apply(json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRoleBinding",
            "metadata": {"name": "reader"},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "reader"},
            "subjects": [{"kind": "User", "name": "reader"}],
        }));
        let path = scene.cluster.api().kubeconfig();
        let mut kubeconfig: serde_json::Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        kubeconfig["users"][0]["user"]["as"] = "reader".into();
        fs::write(path, kubeconfig.to_string()).unwrap();

        let mut daemon = scene.launch(config("nftables"));
        scene.wait_until_unready_because("waiting for the list of EndpointSlices\n");
        daemon.wait_for_log("cannot list resource");
        assert_eq!(scene.health("/livez").0, 200);
        assert_eq!(crate::table::elements(&scene.node, "ip", "frontends"), before);
        scene.wait_for_backends((WEB.v4, 80), &["a"]);

        // It may still not read ServiceCIDRs, as on a cluster that has none.
        allow(&["services", "namespaces", "nodes", "endpointslices"]);
        daemon.wait_ready();
        scene.wait_for_backends((Addresses::cluster_ip(81).v4, 80), &["b"]);

        // Nor does a refusal remove what was once read, even of a kind that the daemon can do without.
        allow(&["services", "namespaces", "nodes", "endpointslices", "endpoints"]);
        let old = Addresses::cluster_ip(82).v4;
        scene.cluster.apply(json!({
            "apiVersion": "v1",
            "kind": "Endpoints",
            "metadata": {"namespace": "shop", "name": "old"},
            "subsets": [{"addresses": [{"ip": scene.a.addresses().v4}], "ports": [{"name": "tcp", "port": 8080}]}],
        }));
        scene.cluster.apply(service("old", Addresses::cluster_ip(82)));
        scene.wait_for_backends((old, 80), &["a"]);
        allow(&["services", "namespaces", "nodes", "endpointslices"]);
        scene.cluster.api().restart();
        wait_until("the refusal", || scene.status()["data"]["faults"].to_string().contains("Endpoints: status 403"));
        assert_eq!(scene.client.probe(Protocol::Tcp, (old, 80)).backend(), Some("a"));
    });
}

/// The state file holds every field that is read.
#[test]
fn protobuf_from_the_api_server_reads_as_its_json_does() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        let exposed = web()
            .node_port(30080)
            .load_balancer(Addresses::load_balancer(1))
            .ingress(json!({"ip": Addresses::load_balancer(2).v4, "ipMode": "Proxy"}))
            .external_ips(Addresses::external(1))
            .source_ranges(["192.0.2.0/24", "2001:db8::/32"])
            .internal_policy_local()
            .external_policy_local()
            .health_check_node_port(30081)
            .affinity(77)
            .annotation("portolan/failover", "false")
            .annotation("portolan/ipvs-scheduler", "lc");
        let endpoints = [
            scene.a.endpoint().hostname("a").for_zone("east").for_node("node1"),
            scene.b.endpoint().node("other").terminating(),
            scene.client.endpoint().not_ready(),
        ];
        let in_shop = |text: &str| {
            let objects = Manifest::parse(text, "node1").unwrap().objects.into_iter();
            objects.filter(|it| it.id.name.starts_with("shop/")).map(|it| (it.id, it.body)).collect::<BTreeMap<_, _>>()
        };
        let saved = || {
            let text = fs::read_to_string(scene.node.path("state").join("cluster.state")).unwrap();
            let objects = text.lines().filter_map(|line| line.split_once(" {"));
            in_shop(&objects.map(|(kind, rest)| format!(r#"{{"kind":"{kind}",{rest}"#)).collect::<String>())
        };
        let watching = scene.start("off");
        scene.cluster.apply_service(&service("theirs", Addresses::cluster_ip(81)).proxy_name(""), &[]);
        scene.cluster.apply(Service::new("shop", "alias").external_name("db.corp.test"));
        scene.cluster.apply_service(&exposed, &endpoints);
        scene.cluster.apply_service(&Service::new("shop", "last").headless(), &endpoints);
        wait_until("the last Service", || scene.resolve("last.shop").len() == 2);
        assert!({ watching }.stop().success());
        let kubeconfig = scene.cluster.api().kubeconfig().to_str().unwrap();
        let get = ["--kubeconfig", kubeconfig, "get", "-A", "-o", "json", "services,endpointslices"];
        let from_json = in_shop(&lab.gateway().run("kubectl", &get));
        assert_eq!((saved(), from_json.len()), (from_json.clone(), 10), "from watches");
        fs::remove_dir_all(scene.node.path("state")).unwrap();
        scene.start("off").stop();
        assert_eq!(saved(), from_json, "from lists");
    });
}

#[test]
fn a_paged_list_is_served_whole_and_a_lost_api_server_removes_nothing() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        let last = Service::new("shop", "zz").headless();
        let filler =
            (0..520).map(|number| json!({"metadata": {"name": format!("s{number}")}, "spec": {"clusterIP": "None"}}));
        scene.cluster.apply_service(&last, &[scene.b.endpoint()]);
        for service in filler {
            scene.cluster.api().request("POST", "/api/v1/namespaces/shop/services", Some(&service)).unwrap();
        }
        scene.serve_web(&[&scene.a]);
        let daemon = scene.start("nftables");
        assert!(scene.resolve("zz.shop").contains(&scene.b.addresses().v4));

        scene.cluster.api().stop();
        daemon.wait_for_log("cannot follow services");
        assert_eq!((scene.health("/livez").0, scene.health("/readyz").0), (200, 200));
        assert_eq!(scene.resolve("web.shop"), WEB.into_iter().collect());
        scene.wait_for_backends((WEB.v4, 80), &["a"]);

        scene.cluster.api().restart();
        scene.cluster.delete(last);
        wait_until("the deleted Service to go", || {
            assert_eq!(scene.client.probe(Protocol::Tcp, (WEB.v4, 80)).backend(), Some("a"));
            scene.resolve("zz.shop").is_empty()
        });
        scene.serve_web(&[&scene.b]);
        scene.wait_for_backends((WEB.v4, 80), &["b"]);
    });
}

#[test]
fn the_output_of_kubectl_serves_as_manifests() {
    sealed(|lab| {
        let mut scene = Scene::with(lab, Cluster::api_server);
        scene.serve_web(&[&scene.a]);
        let kubeconfig = format!("--kubeconfig={}", scene.cluster.api().kubeconfig().display());
        let cache = format!("--cache-dir={}", lab.folder().join("kubectl").display());
        let get =
            |kinds, format| lab.gateway().run("kubectl", &[&kubeconfig, &cache, "get", kinds, "-A", "-o", format]);
        let (yaml, json) = (get("services,namespaces", "yaml"), get("endpointslices", "json"));
        scene.cluster = Cluster::manifests(lab);
        fs::write(scene.cluster.manifest_folder().join("services.yaml"), yaml).unwrap();
        fs::write(scene.cluster.manifest_folder().join("slices.json"), json).unwrap();
        let _daemon = scene.start("nftables");
        assert_eq!(scene.resolve("web.shop"), WEB.into_iter().collect());
        scene.wait_for_backends((WEB.v6, 80), &["a"]);
    });
}

#[test]
fn a_manifest_that_breaks_keeps_its_last_objects_and_holds_up_no_other() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let file = scene.cluster.manifest_folder().join("web.yml");
        fs::write(&file, format!("---\r\n{}\r\n", web().json())).unwrap();
        scene.cluster.apply_all(web().slices(&[scene.a.endpoint()]));
        let daemon = scene.start("nftables");

        fs::write(&file, "kind: Service\nmetadata: {name: web\nspec: [\n").unwrap();
        daemon.wait_for_log("web.yml\", so its objects stay as they were: line ");
        scene.cluster.apply_all(web().slices(&[scene.b.endpoint()]));
        scene.wait_for_backends((WEB.v4, 80), &["b"]);

        fs::remove_file(&file).unwrap();
        wait_until("the name to go with its file", || scene.resolve("web.shop").is_empty());
    });
}
