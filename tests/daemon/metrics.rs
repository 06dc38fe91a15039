//! `/metrics`, and the dashboard, the alerts and the page that read it.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use portolan_lab::dns::RecordType;
use portolan_lab::{Addresses, Cluster, Portolan, json, sealed, tool, wait_until};
use serde_json::Value;

use crate::BINARY;
use crate::scene::{Scene, WEB, config, web};

fn source(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

fn promtool(arguments: &[&str]) {
    let output =
        Command::new(tool("promtool")).args(arguments).current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}

/// The metrics that a text names, without the endings of a histogram's series.
fn names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    let prefixes = ["portolan_", "kubeproxy_", "coredns_", "rest_client_", "process_"];
    let names =
        words.filter(|word| prefixes.iter().any(|prefix| word.len() > prefix.len() && word.starts_with(prefix)));
    names
        .map(|name| ["_bucket", "_sum", "_count"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name))
        .collect()
}

#[test]
fn metrics_count_what_happened_and_are_those_that_the_docs_the_dashboard_and_the_alerts_name() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        scene.serve_web(&[&scene.a]);
        lab.upstream().add_address("www.outside.test", Addresses::external(1).v4);
        scene.node.sysctl("net.netfilter.nf_conntrack_acct", "1");
        let mut config = config("nftables");
        config["metrics"] = json!({"perService": true, "perNamespace": true});
        let _daemon = Portolan::start(BINARY, &scene.node, &scene.cluster, config);
        let ask = |name: &str| scene.client.dns_query(Addresses::CLUSTER_DNS.v4, name, RecordType::A).unwrap();
        for name in ["web.shop.svc.cluster.local", "www.outside.test", "www.outside.test", "none.svc.cluster.local"] {
            ask(name);
        }
        let triggered = jiff::Timestamp::now().to_string();
        let slice = web().slices(&[scene.b.endpoint()]).remove(0);
        scene.cluster.apply(slice.annotation("endpoints.kubernetes.io/last-change-trigger-time", &triggered));
        scene.wait_for_backends((WEB.v4, 80), &["b"]);
        scene.node.run("nft", &["delete table ip portolan"]);

        for line in [
            "portolan_drift_repairs_total 1",
            "kubeproxy_network_programming_duration_seconds_count 1",
            r#"portolan_dns_queries_total{proto="udp",type="A",result="NOERROR"} 3"#,
            r#"coredns_dns_responses_total{server="dns://:53",zone=".",rcode="NXDOMAIN"} 1"#,
            r#"coredns_cache_hits_total{server="dns://:53",zone="."} 1"#,
            r#"coredns_forward_requests_total{to="192.168.50.53:53",zone="."} 1"#,
            "portolan_services 3",
            "portolan_services_without_backends 1",
        ] {
            portolan_lab::wait_for(line, || {
                Some(scene.metrics()).filter(|page| !page.lines().any(|it| it == line)).map_or(Ok(()), Err)
            });
        }
        wait_until("the Service's series", || {
            scene.wait_for_backends((WEB.v4, 80), &["b"]);
            scene.metrics().contains(r#"service_name="web",direction="sent""#)
        });
        let series = || scene.metrics().lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join("\n");
        let before = series();
        (0..200).for_each(|number| drop(ask(&format!("name{number}.svc.cluster.local"))));
        wait_until("the queries to be counted", || series().contains(r#"rcode="NXDOMAIN"} 201"#));
        assert_eq!(series().lines().count(), before.lines().count(), "no name makes a series");

        assert_eq!(names(&source("docs/metrics.md")), names(&before));
        for file in ["deploy/monitoring/dashboard.json", "deploy/monitoring/alerts.yaml"] {
            assert_eq!(&names(&source(file)) - &names(&before), BTreeSet::new(), "{file}");
        }
    });
}

#[test]
fn the_alerts_fire_when_they_should() {
    promtool(&["test", "rules", "deploy/monitoring/alerts-test.yaml"]);
}

#[test]
fn the_dashboards_queries_are_valid() {
    let dashboard: Value = serde_json::from_str(&source("deploy/monitoring/dashboard.json")).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rule = |target: &Value| json!({"record": "a", "expr": target["expr"].as_str().unwrap().replace("$__rate_interval", "1m")});
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, json!({"groups": [{"name": "a", "rules": targets.map(rule).collect::<Vec<_>>()}]}).to_string())
        .unwrap();
    promtool(&["check", "rules", file.path().to_str().unwrap()]);
}
