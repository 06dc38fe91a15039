//! `cluster`, with the rights that deploy/bench-job.yaml gives it.

use std::fs;

use portolan_lab::{Addresses, Cluster, Portolan, Protocol, Service, Wiring, json, sealed, wait_until};
use serde_json::Value;

use crate::{BENCH, bench, portolan};

#[test]
fn it_measures_a_running_proxy_names_a_missing_one_and_leaves_no_service() {
    sealed(|lab| {
        let node = lab.add_node(Wiring::Routed);
        let (pod, cluster) = (node.add_pod("bench"), Cluster::api_server(lab));
        cluster.apply(Service::kube_dns());
        let admin = cluster.api().kubeconfig().to_str().unwrap();
        let kubectl =
            |arguments: &[&str]| lab.gateway().run("kubectl", &[&["--kubeconfig", admin], arguments].concat());
        let deploy = |name| format!("{}/../deploy/{name}.yaml", env!("CARGO_MANIFEST_DIR"));
        kubectl(&["apply", "-f", &deploy("bench-job"), "-f", &deploy("bench-cluster-job")]);
        let mut kubeconfig: Value = serde_json::from_slice(&fs::read(admin).unwrap()).unwrap();
        let mut as_account = |name: &str| {
            kubeconfig["users"][0]["user"]["as"] = format!("system:serviceaccount:{name}:bench").into();
            fs::write(pod.path(name), kubeconfig.to_string()).unwrap();
            format!("--kubeconfig {}", pod.path(name).display())
        };
        let command = format!("cluster {} --samples 2 --pause 10ms", as_account("portolan-bench-cluster"));

        let (succeeded, _, errors) = bench(&pod, &format!("{command} --limit 200ms"));
        assert!(!succeeded && errors.contains("is a proxy running"), "{errors}");
        let _daemon = Portolan::start(portolan(), &node, &cluster, json!({}));
        let (succeeded, report, errors) = bench(&pod, &command);
        let phases = report["phases"].as_array().unwrap();
        let counts = |phase: &Value| ["newServiceToAnswer", "sliceWriteToPacket"].map(|it| phase[it]["count"].as_u64());
        assert!(succeeded && phases.iter().map(counts).eq([[Some(2); 2]; 2]), "{report} {errors}");
        assert_eq!(kubectl(&["get", "services", "-A", "-o", "name"]), "service/kubernetes\nservice/kube-dns\n");
        assert!(kubectl(&["get", "namespace", report["namespace"].as_str().unwrap()]).contains("Terminating"));

        let reader = format!("{} --duration 200ms", as_account("portolan-bench"));
        let (succeeded, report, errors) = bench(&pod, &format!("dns --server kube-system/kube-dns {reader}"));
        assert!(succeeded && report["server"] == "10.96.0.10:53", "{report} {errors}");

        let _echo = pod.spawn(BENCH, &["serve", "0.0.0.0:7000"]);
        let echo = Service::new("default", "echo").cluster_ips([Addresses::cluster_ip(30).v4]);
        let echo = echo.port("main", Protocol::Tcp, 80, 7000).port("closed", Protocol::Tcp, 81, 1);
        cluster.apply_service(&echo, &[pod.endpoint()]);
        let measure = |target: &str| bench(&pod, &format!("proxy {target} --measure connections {reader}"));
        for target in ["default/echo:main", "default/echo:80", "echo.default.svc.cluster.local:80"] {
            wait_until(target, || measure(target).0);
        }
        for (target, cause) in [
            ("default/echo", "name one of its ports after a colon: 80/TCP \"main\", 81/TCP \"closed\""),
            ("default/other", "cannot use default/other: the cluster has no such Service"),
            ("10.96.0.30", "it needs a port"),
            ("10.96.0:80", "expected an IP address"),
        ] {
            let (succeeded, _, errors) = measure(target);
            assert!(!succeeded && errors.contains(cause), "{target}: {errors}");
        }
    });
}
