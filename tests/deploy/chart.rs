//! The chart and the manifests, without a kubelet.

use std::fs;
use std::process::Command;

use portolan_common::config::{Config, Intercept, Mode, Via};
use portolan_lab::{Addresses, Cluster, Portolan, Service, Wiring, json, sealed};

use crate::operator::{self, Operator};
use crate::project::{BINARY, source};

pub fn run(script: &str) -> Result<String, String> {
    let mut shell = Command::new("bash");
    operator::outcome(shell.args(["-ec", script]).current_dir(source("")).env("PATH", operator::path()))
}

pub fn render(arguments: &str) -> Result<String, String> {
    run(&format!("helm template portolan deploy/chart --set 'config.apiServers={{https://192.0.2.1}}' {arguments}"))
}

/// The configs in rendered ConfigMaps, as the daemon reads them.
pub fn configs(rendered: &str) -> Vec<Config> {
    let texts = rendered.split("config.yaml: |\n").skip(1).map(|rest| rest.split("\n---").next().unwrap());
    texts.map(|text| Config::parse(text).unwrap()).collect()
}

#[test]
fn the_manifest_is_rendered_from_the_chart() {
    let manifest = fs::read_to_string(source("deploy/portolan.yaml")).unwrap();
    assert!(run("deploy/render").unwrap() == manifest, "run: deploy/render >deploy/portolan.yaml");
}

#[test]
fn values_become_a_config_that_the_daemon_accepts() {
    let file = "--set-file configFile=<(echo '{proxy: {mode: off, conntrack: {min: 2000000}}, dns: {port: 1}}')";
    let resolv_conf = "/run/systemd/resolve/resolv.conf";
    let rendered = render(&format!("{file} --set config.dns.port=54,hostPaths.resolvConf={resolv_conf}")).unwrap();
    let config = &configs(&rendered)[0];
    assert_eq!((config.proxy.mode, config.proxy.conntrack.min), (Mode::Off, 2_000_000));
    let dns = json!(config.dns);
    assert_eq!([&dns["port"], &dns["endpointPort"], &dns["resolvConf"]], [&json!(54), &json!(53), &json!(resolv_conf)]);
    assert!(rendered.contains(r#"{path: "/run/systemd/resolve", type: Directory}"#), "{rendered}");

    let rendered = render("--set dns.endpoints=pods,serviceMonitor.enabled=true,config.dns.port=54").unwrap();
    let [daemons, pods] = &configs(&rendered)[..] else { panic!("{rendered}") };
    assert!(!daemons.dns.enabled && daemons.dns.port == 54 && daemons.metrics.address.ip().is_unspecified());
    assert_eq!((pods.proxy.mode, pods.dns.intercept, pods.dns.port), (Mode::Off, Intercept::Never, 54));
    assert_eq!(rendered.matches("k8s-app: kube-dns").count(), 1, "only the pods are endpoints");
}

#[test]
fn by_default_queries_go_through_a_pod_on_each_node_and_the_nodes_address_still_answers() {
    let dns = |values: &str| {
        let rendered = render(values).unwrap();
        let dns = configs(&rendered).remove(0).dns;
        (dns.via, dns.endpoint_port, rendered.contains("[dns-pod,"), rendered.matches("k8s-app: kube-dns").count())
    };
    assert_eq!(dns(""), (Via::Pod, 53, true, 1));
    assert_eq!(dns("--set config.dns.endpointPort=0,config.dns.via=host"), (Via::Host, 0, true, 1));
    assert_eq!(dns("--set dns.endpoints=daemons"), (Via::Host, 53, false, 1));
    assert_eq!(dns("--set dns.endpoints=existing"), (Via::Host, 0, false, 0));
}

#[test]
fn variables_reach_the_daemon() {
    let rendered = render("--set extraEnv[0].name=NO_PROXY,extraEnv[0].value=.corp.test").unwrap();
    let indent = " ".repeat(12);
    assert!(rendered.contains(&format!("spec.nodeName}}\n{indent}- name: NO_PROXY\n{indent}  value: .corp.test\n")));
}

/// As after `helm upgrade --reuse-values` from the release, whose chart lacks them.
#[test]
fn the_newer_values_may_be_missing() {
    for endpoints in ["nodePods", "pods"] {
        let chosen = format!("--set dns.endpoints={endpoints},serviceMonitor.enabled=true");
        let newer = "dns.nodePods dns.portNames dns.pods.affinity dns.pods.priorityClassName update.preempt \
                     update.strategy nameOverride fullnameOverride commonLabels serviceAccount rbac prepare affinity \
                     priorityClassName extraArgs extraEnv prometheusRule serviceMonitor.relabelings \
                     serviceMonitor.metricRelabelings";
        let without = render(&newer.split_whitespace().fold(chosen.clone(), |all, key| format!("{all},{key}=null")));
        assert_eq!(without.unwrap(), render(&chosen).unwrap());
    }
}

#[test]
fn the_dns_pods_config_serves_with_no_privilege() {
    let config = json!(configs(&render("--set dns.endpoints=pods").unwrap())[1]);
    sealed(|lab| {
        let node = lab.add_node(Wiring::Routed);
        let (client, pod, cluster) = (node.add_pod("client"), node.add_pod("dns"), Cluster::manifests(lab));
        cluster.apply_service(&Service::kube_dns(), &[pod.endpoint()]);
        pod.sysctl("net.ipv4.ip_unprivileged_port_start", "53");
        pod.set_resolv_conf(&fs::read_to_string("/etc/resolv.conf").unwrap());
        fs::write(pod.path("config"), config.to_string()).unwrap();
        let mut command = pod.command("setpriv");
        command.args(["--bounding-set=-all", "--inh-caps=-all", BINARY, "run", "--node-name", node.name()]);
        command.arg("--config").arg(pod.path("config")).arg("--state-dir").arg(pod.path("state"));
        command.arg("--manifests").arg(cluster.manifest_folder());
        let dns = pod.spawn_command("portolan", command);
        dns.wait_for_log("INFO ready");
        let _daemon = Portolan::start(BINARY, &node, &cluster, json!({"dns": {"enabled": false}}));
        assert_eq!(client.resolve("kube-dns.kube-system"), Addresses::CLUSTER_DNS.into_iter().collect());
        assert!(!dns.log().contains("WARN"), "{}", dns.log());
    });
}

#[test]
fn only_a_key_that_needs_a_restart_replaces_the_pods() {
    let checksum = |values| render(values).unwrap().lines().find(|it| it.contains("restart-keys")).unwrap().to_owned();
    assert_eq!(
        checksum("--set config.dns.ttl=9s,config.proxy.masqueradeAll=true,config.log.level=debug"),
        checksum("")
    );
    for values in [
        "--set config.proxy.mode=ipvs",
        "--set config.dns.endpointPort=54",
        "--set config.log.format=json",
        "--set config.proxy.fallback=false",
        "--set config.proxy.ipvs.scheduler=lc",
        "--set config.state.maxAge=1h",
    ] {
        assert_ne!(checksum(values), checksum(""), "{values}");
    }
}

#[test]
fn bad_values_are_refused_with_their_cause() {
    for (arguments, cause) in [
        ("--set dns.endpoint=pods", "'endpoint' not allowed"),
        ("--set dns.endpoints=coredns", "/dns/endpoints"),
        ("--set update.maxSurge=0", "/update/maxSurge"),
        ("--set hostPaths.state=state", "/hostPaths/state"),
        ("--set 'configFile=a: b: c'", "configFile is not a YAML mapping"),
        ("--set config.apiServers=null", "cannot look the API server up"),
        ("--set config.dns.enabled=false", "set dns.endpoints=existing"),
        ("--set serviceMonitor.enabled=true,config.metrics.address=127.0.0.1:1", "Prometheus cannot reach"),
    ] {
        let error = render(arguments).unwrap_err();
        assert!(error.contains(cause), "{arguments}: {error}");
    }
}

#[test]
fn the_chart_finds_the_api_server_and_that_accepts_every_manifest() {
    sealed(|lab| {
        let cluster = Cluster::api_server(lab);
        let operator = Operator::new(lab, &cluster);
        let found = || {
            let rendered = operator.run("helm install portolan deploy/chart -n kube-system --dry-run=server");
            configs(&rendered)[0].api_servers.iter().map(|url| url.to_string()).collect::<Vec<_>>()
        };
        let publish_in = |namespace: &str, name: &str, server: &str| {
            let kubeconfig = format!("clusters:\n- cluster:\n    server: {server}\n  name: ''\n");
            let (metadata, data) = (json!({"namespace": namespace, "name": name}), json!({"kubeconfig": kubeconfig}));
            cluster.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}));
        };
        let publish = |server| publish_in("kube-public", "cluster-info", server);
        assert_eq!(found(), ["https://192.168.50.1:6443/"]);
        publish("https://api.corp.test:8443");
        assert_eq!(found(), ["https://api.corp.test:8443/"]);
        publish("https://127.0.0.1:6443");
        assert_eq!(found(), ["https://192.168.50.1:6443/"]);
        // As on EKS, where only kube-proxy's ConfigMap has the name. An upgrade keeps it once that has gone.
        publish_in("kube-system", "kube-proxy", "https://abc.eks.test");
        assert_eq!(found(), ["https://abc.eks.test/"]);
        let install = "helm upgrade --install portolan deploy/chart -n kube-system";
        assert!(operator.run(install).contains("Found no DNS Service"));
        operator.run("kubectl -n kube-system delete configmap kube-proxy");

        let service = Service::new("kube-system", "resolver").cluster_ips([Addresses::CLUSTER_DNS.v4]);
        let ports = json!([{"port": 53, "protocol": "UDP", "targetPort": "udp-53"}]);
        let service = service.label("k8s-app", "kube-dns").set("spec.ports", ports);
        cluster.apply(service.set("spec.selector", json!({"app": "dns"})));
        let notes = operator.run(install);
        assert!(notes.contains("selects app=dns.") && notes.contains("Set dns.portNames.udp to that"), "{notes}");
        let notes = operator.run(&format!("{install} --set dns.labels.app=dns,dns.portNames.udp=udp-53"));
        assert!(!notes.contains("DNS Service"), "{notes}");
        let pod = &operator.get("daemonset portolan-dns-pod")["spec"]["template"]["spec"];
        assert_eq!(pod["containers"][0]["ports"][0], json!({"name": "udp-53", "containerPort": 53, "protocol": "UDP"}));
        assert!(operator.get("configmap portolan").to_string().contains("https://abc.eks.test"));
        operator.run(&format!("{install} --set update.preempt=false"));
        let class = &operator.get("daemonset portolan")["spec"]["template"]["spec"]["priorityClassName"];
        assert_eq!(operator.get(&format!("priorityclass {class}"))["preemptionPolicy"], "Never");
        operator.run("helm uninstall portolan -n kube-system");

        operator.run(
            "kubectl -n kube-system create serviceaccount default
             kubectl apply --dry-run=server --validate=strict -f deploy/node \
                 --filename=deploy/{portolan,dns-service,rollback,kube-proxy-cleanup}.yaml
             helm template portolan deploy/chart -n kube-system --set 'config.apiServers={https://192.0.2.1}' \
                 --set dns.endpoints=pods,migration.byLabel=true,'image.pullSecrets={one}',podLabels.a=b |
                 kubectl apply --dry-run=server --validate=strict -f -",
        );
    });
}
