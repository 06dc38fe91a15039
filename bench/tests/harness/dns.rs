//! `dns`.

use std::fs;

use portolan_lab::{Addresses, Cluster, CoreDns, Portolan, Protocol, Service, Signal, Wiring, json, sealed};
use serde_json::Value;

use crate::{BENCH, bench, portolan};

fn count(report: &Value, what: &str) -> u64 {
    report[what].as_u64().unwrap_or_else(|| panic!("no {what} in {report}"))
}

#[test]
fn every_workload_gets_right_answers_from_portolan_and_from_coredns() {
    sealed(|lab| {
        let node = lab.add_node(Wiring::Routed);
        let (client, dns_pod) = (node.add_pod("client"), node.add_pod("coredns"));
        let cluster = Cluster::api_server(lab);
        let service = |name| Service::new("shop", name).port("http", Protocol::Tcp, 80, 8080);
        cluster.apply(Service::kube_dns());
        cluster.apply(service("web").cluster_ips(Addresses::cluster_ip(20)));
        cluster.apply_service(
            &service("db").headless(),
            &[client.endpoint(), dns_pod.endpoint(), node.endpoint().not_ready()],
        );
        lab.upstream().add_address("www.outside.test", Addresses::external(1).v4);
        let _servers = (CoreDns::start(&dns_pod, &cluster), Portolan::start(portolan(), &node, &cluster, json!({})));
        let kubeconfig = cluster.api().kubeconfig().display();
        for server in [String::new(), format!("--server {}", dns_pod.addresses().v4)] {
            for workload in ["mix", "mix --tcp --rate 500", "hits --rate 200", "denials", "headless", "srv", "outside"]
            {
                let common =
                    format!("--kubeconfig {kubeconfig} --outside www.outside.test --duration 200ms --timeout 30s");
                let (succeeded, report, errors) =
                    bench(&client, &format!("dns {server} {common} --workload {workload}"));
                assert!(
                    succeeded && count(&report, "right") == count(&report, "sent"),
                    "{server} {workload}: {report} {errors}"
                );
            }
        }
    });
}

#[test]
fn wrong_answers_and_dropped_queries_are_reported_and_never_count() {
    sealed(|lab| {
        let (host, queries) = (lab.gateway(), lab.folder().join("queries"));
        lab.upstream().add_address("a.test", Addresses::external(1).v4);
        let ask = |lines: &str, more: &str| {
            fs::write(&queries, lines).unwrap();
            bench(host, &format!("dns --queries {} --duration 300ms {more}", queries.display()))
        };
        let (succeeded, report, errors) = ask("a.test A 198.51.100.1\na.test A 198.51.100.2\n", "--timeout 30s");
        assert!(
            !succeeded && errors.contains("wrongly") && count(&report, "right").abs_diff(count(&report, "wrong")) <= 1
        );
        assert!(report["wrongExamples"][0].as_str().unwrap().contains("expected [198.51.100.2]"), "{report}");
        assert!(ask("a.test A\nb.test\n", "").2.contains("line 2: expected NAME TYPE"));

        let table = "add table ip lossy { chain in { type filter hook input priority 0; udp dport 53 numgen inc mod 4 0 drop; }; }";
        host.run("nft", &[table]);
        let (_, report, _) = ask("\u{feff}a.test A\r\n", "--rate 500");
        assert_eq!(
            (count(&report, "lost"), count(&report, "wrong")),
            (count(&report, "sent").div_ceil(4), 0),
            "{report}"
        );
        let (_, report, _) = ask("a.test A", "--search --timeout 100ms");
        let trials = report["search"]["trials"].as_array().unwrap();
        assert!(trials.len() > 1 && report["search"]["highestRate"].as_u64() < Some(20), "{report}");
    });
}

#[test]
fn an_interrupted_run_reports_what_it_has() {
    sealed(|lab| {
        let queries = lab.folder().join("queries");
        fs::write(&queries, "a.test A NXDOMAIN").unwrap();
        let arguments = ["dns", "--queries", queries.to_str().unwrap(), "--duration", "5m", "--rate", "100"];
        let mut run = lab.gateway().spawn(BENCH, &arguments);
        run.wait_for_log("1 s: ");
        run.signal(Signal::SIGINT);
        assert_eq!(run.wait_for_failure(), 130);
        assert!(run.log().contains("wrong          0") && run.log().contains("partial"), "{}", run.log());
    });
}

#[test]
fn a_cluster_that_is_missing_or_down_is_named_with_one_cause() {
    sealed(|lab| {
        let (host, kubeconfig) = (lab.gateway(), lab.gateway().path("kubeconfig"));
        let errors = || {
            let mut command = host.command(BENCH);
            command.args(["dns", "--server", "shop/web"]).env("KUBECONFIG", &kubeconfig);
            String::from_utf8(command.env_remove("KUBERNETES_SERVICE_HOST").output().unwrap().stderr).unwrap()
        };
        let missing = errors();
        assert!(missing.contains("no cluster found") && missing.matches("No such file").count() == 1, "{missing}");

        let down = json!({
            "clusters": [{"name": "lab", "cluster": {"server": "http://127.0.0.1:1"}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab"}}],
            "current-context": "lab",
        });
        fs::write(&kubeconfig, down.to_string()).unwrap();
        let refused = errors();
        assert!(refused.contains("cannot reach http://127.0.0.1:1/: Connection refused"), "{refused}");
    });
}
