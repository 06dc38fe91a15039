//! Large and inflated manifests, read by a daemon whose memory is capped.

use std::fs;

use portolan_lab::{json, sealed, wait_for};

use crate::scene::Scene;

/// A daemon with nothing to read needs a tenth of it. Building a tree of any of these files takes more than all of it.
const CAP: usize = 128 << 20;

#[test]
fn a_manifest_takes_a_small_multiple_of_its_size_or_is_refused() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let service = |name| json!({"kind": "Service", "metadata": {"name": name}, "spec": {"clusterIP": "None"}});
        let ignored = format!(r#"{{"data": [{}0], "kind": "Widget"}}"#, r#"{"a":1},"#.repeat(5_000_000));
        let block = "    - a: 1\n".repeat(200_000);
        let levels: String =
            (1..6).map(|it| format!("a{it}: &a{it} [{}]\n", format!("*a{},", it - 1).repeat(9))).collect();
        let list =
            |kind, item: &str, count| format!(r#"{{"kind": "{kind}List", "items": [{}null]}}"#, item.repeat(count));
        let policy =
            format!(r#"{{"metadata": {{"name": "p"}}, "spec": {{"egress": [{}{{}}]}}}},"#, "{},".repeat(50_000));
        for (name, text) in [
            ("dense-objects.json", list("Service", r#"{"metadata":{"name":"a"}},"#, 200_000)),
            ("dense-values.json", list("NetworkPolicy", &policy, 30)),
            ("ignored.json", format!(r#"{{"items": [{ignored}, {}], "kind": "List"}}"#, service("json"))),
            ("ignored.yaml", format!("kind: List\nitems:\n- kind: Widget\n  data:\n{block}- {}\n", service("yaml"))),
            ("text.yaml", format!("a: &a {}\nb: [{}]\n", "x".repeat(200_000), "*a,".repeat(20_000))),
            ("values.yaml", format!("---\na0: &a0 []\n{levels}").repeat(100)),
        ] {
            fs::write(scene.cluster.manifest_folder().join(name), text).unwrap();
        }

        let config = scene.node.path("config.json");
        fs::write(&config, json!({"dns": {"enabled": false}}).to_string()).unwrap();
        let mut command = scene.node.command("prlimit");
        command.arg(format!("--data={CAP}")).args([crate::BINARY, "run", "--node-name", "node1"]);
        command.arg("--config").arg(config).arg("--state-dir").arg(scene.node.path("state"));
        command.arg("--manifests").arg(scene.cluster.manifest_folder());
        let mut daemon = scene.node.spawn_command("portolan", command);
        daemon.wait_ready(|| (scene.health("/readyz").0 == 200).then_some(()).ok_or("it unready"));

        let status = wait_for("its status", || Some(scene.status()).filter(|it| it.is_object()).ok_or("none"));
        assert_eq!(status["counts"]["services"], 3, "kube-dns, and one from each large file");
        let faults = status["data"]["faults"].as_array().unwrap();
        let refused = [
            ("dense-objects.json", "more objects than the limit"),
            ("dense-values.json", "more values than the limit"),
            ("text.yaml", "its aliases (`*name`) repeat too much"),
            ("values.yaml", "its aliases (`*name`) repeat too much"),
        ];
        assert_eq!(faults.len(), refused.len(), "{faults:?}");
        for (fault, (name, cause)) in faults.iter().map(ToString::to_string).zip(refused) {
            assert!(fault.contains(name) && fault.contains(cause), "{fault}");
        }
    });
}
