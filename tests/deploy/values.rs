//! What each of the chart's values does, and which configs Helm lets through.

use std::fs;

use portolan_common::config::{Config, Document};
use portolan_lab::{Cluster, json, sealed};
use serde_json::Value;

use crate::chart::{configs, render, run};
use crate::operator::Operator;
use crate::project::source;
use crate::scene::RELEASE;

/// With values from a file, whose numbers Helm reads as floats.
fn render_file(values: &str) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, values).unwrap();
    let servers = "<(echo 'config: {apiServers: [https://192.0.2.1]}')";
    run(&format!("helm template portolan deploy/chart -n kube-system -f {servers} -f {:?}", file.path()))
}

struct Objects(Vec<Value>);

impl Objects {
    /// Our parser refuses a duplicate key, as the API server does.
    fn from(values: Value) -> Self {
        let rendered = render_file(&values.to_string()).unwrap();
        let documents = Document::parse_all(&rendered).unwrap_or_else(|fault| panic!("{fault}\n{rendered}"));
        Self(documents.iter().map(|document| document.value().clone()).filter(Value::is_object).collect())
    }

    fn find(&self, kind: &str, name: &str) -> Option<&Value> {
        self.0.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name)
    }

    fn spec(&self, kind: &str, name: &str) -> &Value {
        &self.find(kind, name).unwrap_or_else(|| panic!("no {kind} {name}"))["spec"]
    }

    fn pod(&self, kind: &str, name: &str) -> &Value {
        &self.spec(kind, name)["template"]["spec"]
    }
}

/// Every section and key that an item of a list does not hide, each with no value.
fn emptied(config: &Value) -> Value {
    let keys = config.as_object().filter(|keys| !keys.is_empty());
    keys.map_or(Value::Null, |keys| keys.iter().map(|(key, value)| (key.clone(), emptied(value))).collect())
}

#[test]
fn helm_passes_every_config_that_the_daemon_accepts() {
    let odd = json!({
        "apiServers": ["HTTPS://api.corp.test:6443/path"],
        "log": [],
        "proxy": {
            "masqueradeBit": 31,
            "nodePortAddresses": ["all", "FD00::/8"],
            "conntrack": {"min": u32::MAX, "udpTimeout": 0, "udpStreamTimeout": "0"},
            "userspace": {"connectTimeout": "1.5s", "udpIdleTimeout": " 1h 2 min ", "maxConnections": 1},
            "ipvs": [],
            "typo": null,
        },
        "dns": {
            "addresses": ["::FFFF:192.0.2.1"],
            "listen": ["[fe80::1%2]:53"],
            "upstreams": ["udp://192.0.2.1", "[2001:DB8::1]", "tcp://[fe80::1%2]:53", "tls://192.0.2.1:853#dns.test."],
            "stubZones": {"0/25.2.0.192.in-addr.arpa.": ["2001:db8::1"], "gone.test": null},
            "hosts": {"_A.test": ["192.0.2.1"]},
            "rewrites": [{"regex": "(.*)", "to": "{1}", "name": null}],
            "answers": [{"zone": ".", "types": ["AAAA"], "result": "empty", "ttl": 0, "addresses": null}],
            "maxUdpSize": 512,
            "threads": 64,
        },
    });
    let mut defaults = json!(Config::default());
    let mut empty = emptied(&defaults);
    for config in [&mut defaults, &mut empty] {
        config["apiServers"] = json!(["https://192.0.2.1"]);
    }
    for config in [odd, defaults, empty] {
        let wanted = Config::parse(&config.to_string()).unwrap();
        let rendered = render_file(&json!({"config": config, "dns": {"endpoints": "existing"}}).to_string()).unwrap();
        assert_eq!(configs(&rendered), [wanted]);
    }
    // The templates make a valid config of these.
    for values in [
        "config: {proxy: {mode: off}}",
        "config: {log: '', proxy: false}",
        "config: {dns: {endpointPort: ''}}\ndns: {endpoints: daemons}",
    ] {
        assert_eq!(configs(&render_file(values).unwrap()).len(), 1);
    }
}

#[test]
fn helm_refuses_a_config_with_a_fault_and_names_the_key() {
    for (set, cause) in [
        ("dns.stubZones.corp.example[0]=10.0.0.53", "/config/dns/stubZones/corp"),
        ("dns.tll=5s", "'tll' not allowed"),
        ("prxy.mode=ipvs", "'prxy' not allowed"),
        ("proxy.mode=iptables", "/config/proxy/mode"),
        ("proxy.clusterCIDRs=10.244.0.0/16", "/config/proxy/clusterCIDRs"),
        ("proxy.masqueradeBit=32", "/config/proxy/masqueradeBit"),
        ("dns.ttl=30", "/config/dns/ttl"),
        ("dns.maxUdpSize=511", "/config/dns/maxUdpSize"),
        ("dns.upstreams[0]=dns.corp.test", "/config/dns/upstreams/0"),
        ("dns.extraAddresses[0]=10.0.0.0/8", "/config/dns/extraAddresses/0"),
        ("dns.rewrites[0].name=a.test", "missing property 'to'"),
    ] {
        let error = render(&format!("--set 'config.{set}'")).unwrap_err();
        assert!(error.contains(cause), "{set}: {error}");
        let unchecked = render(&format!("--set 'config.{set}' --skip-schema-validation | portolan check -"));
        assert!(unchecked.unwrap_err().starts_with("standard input: line "), "{set} is no fault");
    }
}

#[test]
fn check_reads_what_helm_prints_and_finds_what_the_schema_cannot() {
    let checked =
        render("--set dns.endpoints=pods,serviceMonitor.enabled=true,prometheusRule.enabled=true | portolan check -");
    let passed =
        ["portolan", "portolan-dns"].map(|name| format!("standard input: no fault found in the ConfigMap {name}\n"));
    assert_eq!(checked.unwrap(), passed.concat());
    let error = render("--set-file configFile=<(echo 'dns: {tll: 5s}') | portolan check -").unwrap_err();
    assert!(error.contains("dns.tll: unknown key"), "{error}");
}

#[test]
fn a_numeric_tag_renders_as_written() {
    for tag in ["20260131", "1234567", "20260131120000", "7", "0"] {
        for rendered in [render_file(&format!("image: {{tag: {tag}}}")), render(&format!("--set image.tag={tag}"))] {
            assert_eq!(rendered.unwrap().matches(&format!("image: localhost/portolan:{tag}\n")).count(), 3, "{tag}");
        }
    }
    assert!(render_file("image: {tag: 123456789012345678}").unwrap_err().contains("put it in quotes"));
}

#[test]
fn a_key_that_the_chart_sets_too_comes_once() {
    let selector = json!({"kubernetes.io/os": "linux", "portolan/proxy": "portolan", "role": ""});
    let labels = json!({"app.kubernetes.io/name": "other", "k8s-app": "kube-dns", "team": "net"});
    for (endpoints, kind, name) in [
        ("daemons", "DaemonSet", "portolan"),
        ("nodePods", "DaemonSet", "portolan-dns-pod"),
        ("pods", "Deployment", "portolan-dns"),
    ] {
        let objects = Objects::from(json!({
            "dns": {"endpoints": endpoints, "pods": {"nodeSelector": selector}},
            "migration": {"byLabel": true},
            "nodeSelector": selector,
            "podLabels": labels,
            "commonLabels": labels,
            "podAnnotations": {"kubectl.kubernetes.io/default-container": "prepare", "portolan/restart-keys": "x"},
            "extraEnv": [{"name": "NODE_NAME", "value": "a"}],
        }));
        let spec = objects.spec(kind, name);
        let own = &spec["template"]["metadata"]["labels"];
        assert!(spec["selector"]["matchLabels"].as_object().unwrap().iter().all(|(key, value)| own[key] == *value));
        assert_eq!([&own["k8s-app"], &own["team"]], ["kube-dns", "net"]);
        assert_eq!(objects.pod(kind, name)["nodeSelector"], selector);
        assert_eq!(
            objects.pod("DaemonSet", "portolan")["containers"][0]["env"],
            json!([{"name": "NODE_NAME", "value": "a"}])
        );
    }
    let error = render(r"--set 'dns.labels.app\.kubernetes\.io/name=coredns'").unwrap_err();
    assert!(error.contains("dns.labels cannot set app.kubernetes.io/name"), "{error}");
}

#[test]
fn the_charts_rule_for_nodes_joins_each_term_of_an_affinity() {
    let rule = |key| json!({"key": key, "operator": "Exists"});
    let required = |terms| json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
    let apart = json!({"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone"}]});
    let terms = json!([{"matchExpressions": [rule("a")]}, {"matchFields": [rule("b")]}]);
    let objects = Objects::from(json!({"affinity": {"nodeAffinity": required(terms), "podAntiAffinity": apart}}));
    for (name, values) in [("portolan", json!(["kube-proxy", "static"])), ("portolan-dns-pod", json!(["kube-proxy"]))] {
        let own = json!({"key": "portolan/proxy", "operator": "NotIn", "values": values});
        let terms =
            json!([{"matchExpressions": [rule("a"), own]}, {"matchFields": [rule("b")], "matchExpressions": [own]}]);
        let expected = json!({"nodeAffinity": required(terms), "podAntiAffinity": apart});
        assert_eq!(objects.pod("DaemonSet", name)["affinity"], expected);
    }
}

#[test]
fn the_pods_take_a_priority_arguments_a_strategy_and_no_privileged_container() {
    let objects = Objects::from(json!({
        "priorityClassName": "high",
        "update": {"strategy": "OnDelete", "preempt": false},
        "prepare": {"enabled": false},
        "extraArgs": ["--log-format=json", "a, b"],
    }));
    for name in ["portolan", "portolan-dns-pod"] {
        assert_eq!(objects.spec("DaemonSet", name)["updateStrategy"], json!({"type": "OnDelete"}));
        assert_eq!(objects.pod("DaemonSet", name)["priorityClassName"], "high");
    }
    assert!(
        objects.find("PriorityClass", "portolan").is_none() && !json!(objects.0).to_string().contains("\"privileged\"")
    );
    let arguments = objects.pod("DaemonSet", "portolan")["containers"][0]["args"].as_array().unwrap();
    assert_eq!(arguments[3..], ["--log-format=json", "a, b"]);

    let pods = json!({"priorityClassName": "low", "affinity": {"podAffinity": {}}});
    let objects = Objects::from(json!({"dns": {"endpoints": "pods", "pods": pods}}));
    assert!(
        pods.as_object().unwrap().iter().all(|(key, value)| objects.pod("Deployment", "portolan-dns")[key] == *value)
    );
}

#[test]
fn other_names_and_common_labels_reach_every_object() {
    for endpoints in ["nodePods", "pods"] {
        let objects = Objects::from(json!({
            "nameOverride": "net",
            "fullnameOverride": "net-a",
            "commonLabels": {"team": "core"},
            "dns": {"endpoints": endpoints},
            "update": {"preempt": false},
            "serviceMonitor": {"enabled": true},
            "prometheusRule": {"enabled": true},
        }));
        for metadata in objects.0.iter().map(|object| &object["metadata"]) {
            assert!(metadata["name"].as_str().unwrap().starts_with("net-a"), "{metadata}");
            assert_eq!(metadata["labels"], json!({"app.kubernetes.io/name": "net", "team": "core"}));
        }
        let pod = objects.pod("DaemonSet", "net-a");
        let binding = objects.find("ClusterRoleBinding", "net-a").unwrap();
        let references = [
            &pod["serviceAccountName"],
            &pod["priorityClassName"],
            &pod["volumes"][0]["configMap"]["name"],
            &binding["roleRef"]["name"],
            &binding["subjects"][0]["name"],
        ];
        assert_eq!(references, ["net-a"; 5]);
        assert_eq!(objects.spec("Service", "net-a-metrics")["selector"], json!({"app.kubernetes.io/name": "net"}));
        let job = &objects.spec("ServiceMonitor", "net-a")["endpoints"][0]["relabelings"][1];
        assert_eq!([&job["targetLabel"], &job["replacement"]], ["job", "portolan"]);
    }
}

#[test]
fn an_existing_service_account_gets_the_permissions_unless_it_has_its_own() {
    let account = json!({"create": false, "name": "ours"});
    let objects = Objects::from(json!({"serviceAccount": account}));
    assert!(objects.0.iter().all(|object| object["kind"] != "ServiceAccount"));
    assert_eq!(objects.find("ClusterRoleBinding", "portolan").unwrap()["subjects"][0]["name"], "ours");
    assert_eq!(objects.pod("DaemonSet", "portolan")["serviceAccountName"], "ours");
    let objects = Objects::from(json!({"serviceAccount": account, "rbac": {"create": false}}));
    assert!(objects.0.iter().all(|object| object["apiVersion"] != "rbac.authorization.k8s.io/v1"));
    assert!(render("--set serviceAccount.create=false").unwrap_err().contains("serviceAccount.name"));
}

fn canary(settings: Value) -> Value {
    json!({"nodeOverrides": [{"name": "canary", "nodeSelector": {"canary": true, "pool": 2}, "settings": settings}]})
}

#[test]
fn overrides_and_the_choice_not_to_check_reach_the_daemon_and_restart_it_only_if_they_must() {
    let rendered = |config: Value| render_file(&json!({"config": config}).to_string()).unwrap();
    assert!(!configs(&rendered(json!({"checkEdits": false})))[0].check_edits);
    let off = rendered(canary(json!({"proxy": {"mode": false}})));
    let labels = [("canary".into(), "true".into()), ("pool".into(), "2".into())].into();
    assert_eq!(configs(&off)[0].for_node(&labels).unwrap().config.proxy.mode.to_string(), "off");

    let misspelt = render_file(&json!({"config": canary(json!({"dns": {"tll": "9s"}}))}).to_string()).unwrap_err();
    assert!(misspelt.contains("'tll' not allowed"), "{misspelt}");

    let checksum = |text: &str| text.lines().find(|it| it.contains("restart-keys")).unwrap().to_owned();
    let usual = checksum(&rendered(json!({})));
    assert_eq!(checksum(&rendered(canary(json!({"dns": {"ttl": "9s"}})))), usual);
    assert_ne!(checksum(&off), usual);
}

#[test]
fn pods_and_service_imports_may_be_watched_only_where_a_setting_or_a_value_asks() {
    for (values, expected) in [
        (json!({}), [false, false]),
        (json!({"config": {"dns": {"autopath": false, "queryLog": {"enabled": true}}}}), [false, false]),
        (json!({"config": {"dns": {"autopath": true}}}), [true, false]),
        (json!({"configFile": "dns: {verifyPodNames: true}"}), [true, false]),
        (json!({"rbac": {"pods": true}}), [true, false]),
        (json!({"config": {"metrics": {"perService": true}}}), [false, false]),
        (json!({"config": {"metrics": {"perNamespace": true}}}), [true, false]),
        (json!({"config": canary(json!({"dns": {"autopath": true, "multicluster": true}}))}), [true, true]),
        (json!({"config": {"dns": {"multicluster": true}}}), [false, true]),
    ] {
        let rules = Objects::from(values.clone()).find("ClusterRole", "portolan").unwrap()["rules"].to_string();
        assert_eq!(["\"pods\"", "\"serviceimports\""].map(|resource| rules.contains(resource)), expected, "{values}");
    }
}

#[test]
fn prometheus_gets_the_alerts_and_the_relabelings() {
    let alerts = fs::read_to_string(source("deploy/monitoring/alerts.yaml")).unwrap();
    let copy = fs::read_to_string(source("deploy/chart/files/alerts.yaml")).unwrap();
    assert!(alerts == copy, "run: cp deploy/monitoring/alerts.yaml deploy/chart/files/");

    let rule = json!({"action": "labeldrop", "regex": "pod"});
    let objects = Objects::from(json!({
        "prometheusRule": {"enabled": true, "labels": {"release": "monitoring"}},
        "serviceMonitor": {"enabled": true, "relabelings": [rule], "metricRelabelings": [rule]},
    }));
    let object = objects.find("PrometheusRule", "portolan").unwrap();
    assert_eq!(object["metadata"]["labels"]["release"], "monitoring");
    assert_eq!(object["spec"], *Document::parse_all(&alerts).unwrap()[0].value());
    let endpoint = &objects.spec("ServiceMonitor", "portolan")["endpoints"][0];
    assert_eq!(endpoint["relabelings"][0]["targetLabel"], "node");
    assert_eq!([&endpoint["relabelings"][1], &endpoint["metricRelabelings"][0]], [&rule; 2]);
}

#[test]
fn the_released_charts_values_are_reused_and_the_api_server_accepts_the_newer_ones() {
    sealed(|lab| {
        let cluster = Cluster::api_server(lab);
        let operator = Operator::new(lab, &cluster);
        operator.run(&format!(
            "mkdir released; git -c safe.directory='*' -C {:?} archive {RELEASE} deploy/chart |
                 tar -x --no-same-owner -C released
             helm install portolan released/deploy/chart -n kube-system \
                 --set image.tag=20260131,config.proxy.conntrack.min=2000000,config.dns.ttl=0",
            source("")
        ));
        let daemons = || operator.get("daemonset portolan")["spec"].clone();
        let before = daemons();
        let upgrade = "helm upgrade portolan deploy/chart -n kube-system --reuse-values";
        operator.run(upgrade);
        let mut after = daemons();
        // More keys need a restart than in the release.
        after["template"]["metadata"]["annotations"] = before["template"]["metadata"]["annotations"].clone();
        // `prepare` has learnt its node's name since, for the overrides.
        let env = after["template"]["spec"]["initContainers"][0].as_object_mut().unwrap().remove("env").unwrap();
        assert_eq!(env, json!([before["template"]["spec"]["containers"][0]["env"][0]]));
        assert_eq!(after, before);
        operator.run("kubectl -n kube-system get configmap portolan -o yaml | portolan check -");

        let notes = operator.run(&format!(
            "{upgrade} --set update.strategy=OnDelete,prepare.enabled=false,commonLabels.team=core \
                 --set dns.endpoints=nodePods \
                 --set 'extraArgs={{--log-format=json}}',serviceAccount.name=other,priorityClassName=high"
        ));
        assert!(daemons()["updateStrategy"]["type"] == "OnDelete" && !notes.contains("rollout status"), "{notes}");
    });
}
