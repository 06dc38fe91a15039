//! Upstreams from files, from kube-dns's ConfigMap and from NodeLocal DNSCache's Corefile.

use portolan_import::{Fate, Imported, Input, import};
use serde_json::{Value, json};

use crate::{corefile, key, says};

const NODE: &str = "search corp.test\nnameserver 192.0.2.10\nnameserver 2001:db8::10\n";

fn list(maps: &[(&str, Value)]) -> String {
    let map = |(name, data): &(&str, Value)| json!({"kind": "ConfigMap", "metadata": {"name": name}, "data": data});
    json!({"apiVersion": "v1", "kind": "List", "items": maps.iter().map(map).collect::<Vec<_>>()}).to_string()
}

fn with_the_nodes_file(text: &str) -> Imported {
    import(Some(&Input::alone("Corefile", text).with_resolv_conf(Input::alone("resolv.conf", NODE))), None).unwrap()
}

fn forward(upstreams: &str) -> String {
    format!(". {{\n kubernetes cluster.local\n forward . {upstreams}\n}}\n")
}

fn node_local(blocks: &[(&str, &str)]) -> String {
    blocks.iter().map(|(zone, rest)| format!("{zone}:53 {{\n bind 169.254.20.10\n forward . {rest}\n}}\n")).collect()
}

#[test]
fn files_and_addresses_in_one_line_become_one_list_in_their_order() {
    let corefile = forward("/etc/resolv.conf /etc/coredns/corp.conf 192.0.2.30 { policy sequential }");
    let data = json!({"Corefile": corefile, "corp.conf": "nameserver 192.0.2.20\nnameserver 192.0.2.10\n"});
    let imported = with_the_nodes_file(&list(&[("coredns", data)]));
    let expected = json!(["192.0.2.10:53", "[2001:db8::10]:53", "192.0.2.20:53", "192.0.2.30:53"]);
    assert_eq!((key(&imported, "/dns/upstreams"), imported.count(Fate::Lost)), (expected, 0));
}

#[test]
fn an_upstream_that_cannot_be_kept_is_named_and_the_nodes_resolvers_stay_if_they_come_first() {
    let imported = corefile(&forward("/etc/resolv.conf /etc/corp.conf 192.0.2.30")).unwrap();
    assert_eq!(
        [key(&imported, "/dns/upstreams"), key(&imported, "/dns/resolvConf")],
        [json!([]), json!("/etc/resolv.conf")]
    );
    assert!(["/etc/corp.conf", "192.0.2.30", "--resolv-conf"].iter().all(|text| says(&imported, Fate::Lost, text)));

    let imported = corefile(&forward("192.0.2.30 /etc/resolv.conf")).unwrap();
    assert_eq!(key(&imported, "/dns/upstreams"), json!(["192.0.2.30:53"]));
    assert!(says(&imported, Fate::Lost, "/etc/resolv.conf was not given"));
}

#[test]
fn the_nodes_file_is_copied_only_where_it_cannot_be_followed() {
    let upstreams = |text: &str| key(&with_the_nodes_file(&forward(text)), "/dns/upstreams");
    assert_eq!(upstreams("/etc/resolv.conf /etc/resolv.conf"), json!([]));
    assert_eq!(upstreams("/etc/resolv.conf { force_tcp }"), json!(["tcp://192.0.2.10:53", "tcp://[2001:db8::10]:53"]));

    // The inner zone comes first, and must not fall to the outer one.
    let zones = "a.corp.test {\n forward . /etc/resolv.conf\n}\ncorp.test {\n forward . 192.0.2.30\n}\n";
    let text = forward("/etc/resolv.conf") + zones;
    assert!(says(&corefile(&text).unwrap(), Fate::Lost, "a.corp.test cannot follow a file"));
    assert_eq!(key(&with_the_nodes_file(&text), "/dns/stubZones/a.corp.test/0"), json!("192.0.2.10:53"));
}

#[test]
fn kube_dnss_stub_domains_and_upstreams_are_carried_over() {
    let kube_dns = (
        "kube-dns",
        json!({
            "stubDomains": r#"{"Corp.test": ["192.0.2.20", "192.0.2.21:5300"]}"#,
            "upstreamNameservers": r#"["192.0.2.30"]"#,
        }),
    );
    let cache = node_local(&[
        ("cluster.local", "__PILLAR__CLUSTER__DNS__"),
        (".", "__PILLAR__UPSTREAM__SERVERS__ { force_tcp }"),
    ]);
    for maps in [vec![kube_dns.clone()], vec![("node-local-dns", json!({"Corefile": cache})), kube_dns.clone()]] {
        let imported = corefile(&list(&maps)).unwrap();
        assert_eq!(key(&imported, "/dns/stubZones"), json!({"corp.test": ["192.0.2.20:53", "192.0.2.21:5300"]}));
        assert_eq!((key(&imported, "/dns/upstreams"), imported.count(Fate::Lost)), (json!(["192.0.2.30:53"]), 0));
    }

    let imported = corefile(&list(&[("coredns", json!({"Corefile": forward("192.0.2.1")})), kube_dns])).unwrap();
    assert_eq!(key(&imported, "/dns/upstreams"), json!(["192.0.2.1:53"]));
    assert!(says(&imported, Fate::Lost, ". has its upstreams from") && says(&imported, Fate::Changed, "does not read"));
}

#[test]
fn what_else_kube_dnss_config_map_holds_is_named() {
    let kube_dns = |data: Value| corefile(&list(&[("kube-dns", data)]));
    assert!(says(&kube_dns(json!({})).unwrap(), Fate::Changed, "the flags of kube-dns"));
    let data = json!({"stubDomains": r#"{"corp.test": ["ns.corp.test"]}"#, "federations": r#"{"a": "a.test"}"#});
    let imported = kube_dns(data).unwrap();
    assert!(
        says(&imported, Fate::Lost, "\"ns.corp.test\" is not an address") && says(&imported, Fate::Lost, "has only")
    );
    let error = kube_dns(json!({"upstreamNameservers": "192.0.2.30"})).unwrap_err();
    assert!(error.contains("upstreamNameservers: ") && error.ends_with(r#"JSON such as ["192.0.2.53"]"#), "{error}");
}

#[test]
fn the_first_zone_of_node_local_dns_is_not_taken_for_the_cluster_domain() {
    let (dns, with_health) = ("10.96.0.10", "10.96.0.10\n health 169.254.20.10:8080");
    for (blocks, domain, fate) in [
        ([("site.test", dns), ("cluster.local", dns), (".", "192.0.2.1")], "cluster.local", None),
        ([("site.test", dns), ("k8s.test", with_health), (".", "192.0.2.1")], "k8s.test", Some(Fate::Changed)),
        ([("site.test", "192.0.2.2"), ("k8s.test", dns), (".", "192.0.2.1")], "k8s.test", Some(Fate::Changed)),
        ([("site.test", dns), ("ip6.arpa", dns), (".", dns)], "cluster.local", None),
        ([("site.test", dns), ("k8s.test", dns), (".", "192.0.2.1")], "cluster.local", Some(Fate::Lost)),
        ([("__PILLAR__DNS__DOMAIN__", dns), ("ip6.arpa", dns), (".", "192.0.2.1")], "cluster.local", Some(Fate::Lost)),
    ] {
        let imported = corefile(&(node_local(&blocks) + &node_local(&[("in-addr.arpa", dns)]))).unwrap();
        let noted = imported.notes.iter().find(|note| note.reason.contains("the cluster domain")).map(|note| note.fate);
        assert_eq!((key(&imported, "/dns/clusterDomain"), noted), (json!(domain), fate), "{blocks:?}");
    }
}

#[test]
fn names_that_node_local_dns_kept_from_coredns_are_noted() {
    let coredns = ("coredns", json!({"Corefile": forward("192.0.2.1\n rewrite name a.test b.test")}));
    for (root, is_noted) in [("192.0.2.1", true), ("10.96.0.10", false)] {
        let cache = json!({"Corefile": node_local(&[("cluster.local", "10.96.0.10"), (".", root)])});
        let imported = corefile(&list(&[("node-local-dns", cache), coredns.clone()])).unwrap();
        assert_eq!(says(&imported, Fate::Changed, "that this cache kept from it"), is_noted);
    }
}
