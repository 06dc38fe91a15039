//! Settings for the nodes that have a label, and what `config` and `check` show of them.

use portolan_lab::{Cluster, Portolan, json, sealed, wait_until};
use serde_json::Value;

use crate::BINARY;
use crate::scene::{Scene, config, expect_printed};

#[test]
fn a_label_brings_a_nodes_settings_and_check_foretells_them() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        let mut config = config("nftables");
        let settings =
            json!({"dns": {"ttl": "9s"}, "proxy": {"mode": "userspace", "conntrack": {"udpTimeout": "77s"}}});
        config["nodeOverrides"] =
            json!([{"name": "canary", "nodeSelector": {"portolan/canary": true}, "settings": settings}]);
        let mut daemon = Portolan::start(BINARY, &scene.node, &scene.cluster, config);
        let (file, kubeconfig) = (
            scene.node.path("config.json").display().to_string(),
            scene.cluster.api().kubeconfig().display().to_string(),
        );
        let check = |more: &[&str]| scene.node.run(BINARY, &[&["check", &file], more].concat());
        let foretold = |more: &[&str]| {
            serde_json::from_str::<Value>(&check(&[more, &["-o", "json"]].concat())).unwrap()["configurations"][0]["node"].take()
        };
        let of_this_node = ["--node", "node1", "--kubeconfig", &kubeconfig];
        assert_eq!(foretold(&of_this_node)["hash"], scene.status()["configHash"]);

        scene.cluster.apply(scene.node.object().label("portolan/canary", "true"));
        wait_until("the override", || scene.status()["configOverrides"] == json!(["canary"]));
        let (text, report) = scene.ask_both(&["config"]);
        for line in [
            "  ttl: \"9s\"",
            "  port: 53",
            "  mode: \"nftables\"  # after a restart: \"userspace\"",
            "# With the overrides: canary",
        ] {
            assert!(text.lines().any(|it| it == line), "no {line:?}");
        }
        assert_eq!(
            report["waitingForRestart"][1],
            json!({"key": "proxy.mode", "inForce": "nftables", "inFile": "userspace"})
        );
        expect_printed(&check(&of_this_node), &["  mode: \"userspace\"  # overridden"]);
        assert_eq!(foretold(&["--labels", "a=b,portolan/canary=true"]), foretold(&of_this_node));
        assert_eq!(foretold(&["--labels", "portolan/canary=false"])["overrides"], json!([]));

        // As on a new node of a pool, with no state.
        daemon.stop();
        std::fs::remove_dir_all(daemon.state_dir()).unwrap();
        daemon.restart();
        assert_eq!(scene.status()["mode"], "userspace");
        let hash = foretold(&of_this_node)["hash"].clone();
        assert_eq!(scene.status()["configHash"], hash);

        wait_until("the labels to be kept", || daemon.state_dir().join("node-labels.json").exists());
        scene.cluster.api().stop();
        daemon.restart();
        assert_eq!(scene.status()["configHash"], hash);
    });
}

#[test]
fn prepare_sets_the_sysctls_of_its_nodes_override() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        scene.cluster.apply(scene.node.object().label("pool", "a"));
        let (file, kubeconfig) =
            (scene.node.path("config.yaml"), scene.cluster.api().kubeconfig().display().to_string());
        let text =
            "nodeOverrides: [{name: a, nodeSelector: {pool: a}, settings: {proxy: {conntrack: {udpTimeout: 77s}}}}]";
        std::fs::write(&file, text).unwrap();
        assert!(
            scene
                .ask(&[
                    "prepare",
                    "--config",
                    file.to_str().unwrap(),
                    "--node-name",
                    "node1",
                    "--kubeconfig",
                    &kubeconfig
                ])
                .0
        );
        assert_eq!(scene.node.run("cat", &["/proc/sys/net/netfilter/nf_conntrack_udp_timeout"]), "77\n");
    });
}
