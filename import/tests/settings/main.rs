//! What single settings become, and what is said about those that cannot be carried over.
#![allow(clippy::unwrap_used)]

mod plugins;
mod rewrites;
mod upstreams;

use portolan_common::config::Config;
use portolan_import::{Fate, Imported, Input, import};
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng, TestRunner};
use serde_json::{Value, json};

const SAMPLE: &str = include_str!("../../../tests/import/samples/Corefile");

fn corefile(text: &str) -> Result<Imported, String> {
    import(Some(&Input::alone("Corefile", text)), None).map_err(|error| error.to_string())
}

/// The line under test is the third.
fn plugin(line: &str) -> Imported {
    corefile(&format!(".:53 {{\n kubernetes cluster.local\n {line}\n forward . /etc/resolv.conf\n}}\n")).unwrap()
}

/// The keys start on the third line.
fn kube_proxy(keys: &str) -> Result<Imported, String> {
    let text = format!("apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n{keys}\n");
    import(None, Some(&Input::alone("config.conf", &text))).map_err(|error| error.to_string())
}

/// It goes through the YAML, which is all that the user gets.
fn key(imported: &Imported, pointer: &str) -> Value {
    json!(Config::parse(&imported.yaml).unwrap()).pointer(pointer).unwrap().clone()
}

fn says(imported: &Imported, fate: Fate, words: &str) -> bool {
    imported.notes.iter().any(|note| note.fate == fate && note.reason.contains(words))
}

fn lost_lines(imported: &Imported) -> Vec<u64> {
    imported.notes.iter().filter(|note| note.fate == Fate::Lost).map(|note| note.place.line.unwrap()).collect()
}

#[test]
fn kube_proxys_settings_keep_their_meaning() {
    for (keys, pointer, expected) in [
        ("mode: ''", "/proxy/nodePortAddresses", json!(["all", "localhost"])),
        ("iptables: {localhostNodePorts: false}", "/proxy/nodePortAddresses", json!(["all"])),
        ("mode: ipvs", "/proxy/nodePortAddresses", json!(["all"])),
        ("mode: nftables", "/proxy/nodePortAddresses", json!(["primary"])),
        ("nodePortAddresses: [10.0.0.0/8]", "/proxy/nodePortAddresses", json!(["10.0.0.0/8", "::/0"])),
        ("clusterCIDR: 10.244.0.0/16, fd00::/48", "/proxy/clusterCIDRs", json!(["10.244.0.0/16", "fd00::/48"])),
        ("mode: ipvs\niptables: {masqueradeAll: true}", "/proxy/masqueradeAll", json!(true)),
        ("mode: nftables\niptables: {masqueradeAll: true}", "/proxy/masqueradeAll", json!(false)),
        ("mode: ipvs\nipvs: {scheduler: lc}", "/proxy/ipvs/scheduler", json!("lc")),
        ("mode: ipvs\nipvs: {tcpTimeout: 15m0s}", "/proxy/ipvs/tcpTimeout", json!("15m")),
        ("conntrack: {maxPerCore: 0}", "/proxy/conntrack/maxPerCore", json!(0)),
        ("conntrack: {maxPerCore: null}", "/proxy/conntrack/maxPerCore", json!(32768)),
        ("conntrack: {tcpBeLiberal: false}", "/proxy/conntrack/tcpBeLiberal", json!(true)),
        ("metricsBindAddress: 0.0.0.0", "/metrics/address", json!("[::]:10249")),
        ("detectLocalMode: NodeCIDR", "/proxy/detectLocal/mode", json!("NodeCIDR")),
    ] {
        let imported = kube_proxy(keys).unwrap();
        assert_eq!((key(&imported, pointer), lost_lines(&imported)), (expected, vec![]), "{keys}");
    }
}

#[test]
fn whatever_is_not_carried_over_is_named_with_its_line() {
    for line in [
        "etcd corp.test",
        "file db.cluster cluster.local",
        "k8s_external in-addr.arpa",
        "acl { block type NULL }",
        "dns64 64:ff9b::/80",
        "template IN TXT corp.test { answer \"{{ .Name }} TXT {{ .Zone }}\" }",
        "made_up_plugin 1 2",
        "rewrite type AAAA A",
        "template IN TXT corp.test { rcode REFUSED }",
        "cache 30 { made_up_option }",
        "hosts /etc/missing.hosts { fallthrough }",
        "import missing/*.server",
        "bufsize many",
    ] {
        assert_eq!(lost_lines(&plugin(line)), [3], "{line}");
    }
    for keys in
        ["featureGates: {A: true}", "clusterCidr: 10.0.0.0/8", "hostnameOverride: a", "iptables: {masqueradeBit: 99}"]
    {
        assert_eq!(lost_lines(&kube_proxy(keys).unwrap()), [3], "{keys}");
    }
}

#[test]
fn differences_that_follow_from_what_a_corefile_leaves_out_are_noted() {
    let kubernetes = "kubernetes cluster.local in-addr.arpa ip6.arpa { fallthrough }";
    for (text, words) in [
        (format!(". {{\n {kubernetes}\n forward 10.in-addr.arpa 192.0.2.1\n}}"), "that `kubernetes` answered first"),
        (format!(". {{\n {kubernetes}\n forward svc.cluster.local 192.0.2.1\n}}"), "that `kubernetes` answered first"),
        (format!(". {{\n {kubernetes}\n}}\nlocal {{\n forward . 192.0.2.1\n}}"), "it served no cluster domain"),
        (format!(". {{\n {kubernetes}\n}}"), "addresses are shuffled"),
        (". {\n template IN A test {\n match ^x\n fallthrough a.test\n}\n}".into(), "as with `fallthrough`"),
    ] {
        assert!(says(&corefile(&text).unwrap(), Fate::Changed, words), "{text}");
    }
}

#[test]
fn a_line_inside_a_config_map_is_counted_in_that_file() {
    let text = "apiVersion: v1\ndata:\n  Corefile: |\n    . {\n      kubernetes cluster.local\n      etcd a\n      forward . 192.0.2.1\n    }\nkind: ConfigMap\n";
    assert_eq!(lost_lines(&corefile(text).unwrap()), [6]);
}

#[test]
fn input_that_cannot_be_read_is_refused_with_its_cause() {
    for (outcome, cause) in [
        (corefile(""), "no server block"),
        (corefile("```\n. {\n}\n```\n"), "line 1: a Markdown code fence"),
        (corefile(". {\n errors\n"), "line 1: the block of `.` has no closing `}`"),
        (corefile(". {\n}\n}"), "line 3: this `}` closes no block"),
        (corefile("apiVersion: v1\nkind: Secret\n"), "neither a Corefile nor a ConfigMap"),
        (corefile("(a) {\n import a\n}\n. {\n import a\n}\n"), "import"),
        (kube_proxy("mode: kernelspace"), "line 3: mode: expected iptables, ipvs or nftables"),
        (kube_proxy("clusterCIDR: 10.244.0.0"), "line 3: clusterCIDR"),
    ] {
        let error = outcome.map(|imported| imported.yaml).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn node_local_dns_becomes_an_extra_address() {
    let block = |zone, to| format!("{zone}:53 {{\n cache 30\n bind 169.254.20.10\n forward . {to}\n}}\n");
    let imported = corefile(&(block("cluster.local", "__PILLAR__CLUSTER__DNS__") + &block(".", "192.0.2.53"))).unwrap();
    assert_eq!(key(&imported, "/dns/extraAddresses"), json!(["169.254.20.10"]));
    assert_eq!(key(&imported, "/dns/stubZones"), json!({}));
}

#[test]
fn line_ends_and_indentation_change_nothing() {
    let clean = corefile(SAMPLE).unwrap();
    for text in [SAMPLE.replace('\n', "\r\n"), SAMPLE.replace("    ", "\t"), SAMPLE.replace('\n', "  # so\n")] {
        let imported = corefile(&text).unwrap();
        assert_eq!((&imported.yaml, &imported.notes), (&clean.yaml, &clean.notes));
    }
}

/// The fuzz target checks the same.
#[test]
fn any_corefile_that_imports_gives_a_configuration_that_reads_back() {
    let words: Vec<_> = SAMPLE.split_inclusive([' ', '\n']).filter(|word| *word != " ").collect();
    let swaps = prop::collection::vec((0..words.len(), 0..words.len()), 1..4);
    let config = ProptestConfig { cases: 500, failure_persistence: None, ..ProptestConfig::default() };
    let imported_count = std::cell::Cell::new(0);
    let check = |swaps: Vec<(usize, usize)>| {
        let mut changed = words.clone();
        swaps.into_iter().for_each(|(to, from)| changed[to] = words[from]);
        if let Ok(imported) = corefile(&changed.concat()) {
            imported_count.update(|count| count + 1);
            prop_assert_eq!(Config::parse(&imported.yaml), Ok(imported.config));
        }
        Ok(())
    };
    TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha)).run(&swaps, check).unwrap();
    assert!(imported_count.get() > 50);
}
