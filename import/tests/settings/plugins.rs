//! What the CoreDNS of the differential tests is too old for, and how blocks that disagree are put together.

use portolan_common::config::Config;
use portolan_import::Fate;
use serde_json::{Value, json};

use crate::{corefile, lost_lines, says};

/// The `dns` section as it is printed, which must read back.
fn dns(text: &str) -> Value {
    let imported = corefile(text).unwrap();
    assert_eq!((lost_lines(&imported), Config::parse(&imported.yaml)), (vec![], Ok(imported.config)), "{text}");
    serde_saphyr::from_str::<Value>(&imported.yaml).unwrap()["dns"].take()
}

#[test]
fn each_plugin_becomes_its_keys() {
    for (plugins, key, expected) in [
        ("kubernetes cluster.local clusterset.local {\nmulticluster clusterset.local\n}", "multicluster", json!(true)),
        ("kubernetes cluster.local clusterset.local {\nmulticluster clusterset.local\n}", "rewrites", json!(null)),
        ("multicluster set.test", "clustersetDomain", json!("set.test")),
        (
            "k8s_external a.test {\nheadless\nfallthrough\n}",
            "externalZones",
            json!([{"zone": "a.test", "ttl": "5s", "headless": true, "fallthrough": true}]),
        ),
        ("file /zones/db a.test", "zoneFiles", json!([{"zone": "a.test", "path": "/zones/db", "fallthrough": false}])),
        (
            "dns64 {\nallow_ipv4\ntranslate_all\n}",
            "dns64",
            json!({"enabled": true, "allowIPv4": true, "translateAll": true}),
        ),
        (
            "acl {\ndrop net 192.0.2.1 type *\nblock type AXFR\n}",
            "acl",
            json!([{"action": "drop", "clients": ["192.0.2.1/32"]}]),
        ),
    ] {
        assert_eq!(dns(&format!(". {{\n{plugins}\nforward . 192.0.2.1\n}}"))[key], expected, "{plugins}");
    }
}

#[test]
fn an_excepted_zone_goes_to_the_next_forward_that_takes_it() {
    let dns = dns(
        ". {\nforward a.test 192.0.2.1 {\nexcept x.a.test y.a.test\n}\nforward . 192.0.2.2 {\nexcept y.a.test\n}\n}",
    );
    assert_eq!(dns["stubZones"], json!({"a.test": ["192.0.2.1:53"], "x.a.test": ["192.0.2.2:53"]}));
    assert_eq!(dns["forwardExcept"], json!(["y.a.test"]));
}

#[test]
fn each_block_keeps_its_own_cache_settings() {
    let block = |zone, cache| format!("{zone} {{\nforward . 192.0.2.1\n{cache}\n}}\n");
    let text = [
        block(".", "cache 30 {\ndisable denial new.test\n}"),
        block("a.test", "cache 9"),
        block("x.a.test", "cache 30"),
        block("same.test", "cache 30"),
        block("none.test", ""),
    ];
    let expected = json!([
        {"zone": "a.test", "maxTtl": "9s", "maxDenialTtl": "9s"},
        {"zone": "new.test", "maxDenialTtl": "0s"},
        {"zone": "none.test", "enabled": false, "maxTtl": "7days", "maxDenialTtl": "7days"},
        {"zone": "x.a.test"},
    ]);
    assert_eq!(dns(&text.concat())["cache"]["zones"], expected);
}

#[test]
fn a_zone_file_in_the_config_map_is_copied_and_a_bad_one_is_named() {
    let config_map = |zone: &str| {
        let data = json!({"Corefile": "a.test {\nfile /etc/coredns/db\nforward . 192.0.2.1\n}", "db": zone});
        json!({"apiVersion": "v1", "kind": "ConfigMap", "data": data}).to_string()
    };
    let zone = "@ SOA ns admin 1 1 1 1 1\n  A 192.0.2.1\n";
    let good = dns(&config_map(zone));
    assert_eq!((&good["zoneFiles"][0]["text"], &good["stubZones"]), (&json!(zone), &json!(null)));
    assert!(says(&corefile(&config_map("www A 1")).unwrap(), Fate::Lost, "in /etc/coredns/db, line 1: "));
}

#[test]
fn an_unknown_type_costs_an_access_rule_only_that_type() {
    let imported = corefile(". {\nacl {\nallow type A DS\nblock\n}\n}").unwrap();
    let types: Vec<_> = imported.config.dns.acl.iter().map(|rule| json!(rule.types)).collect();
    assert_eq!((types, lost_lines(&imported)), (vec![json!(["A"]), json!([])], vec![3]));
}

#[test]
fn a_forward_that_a_zone_file_hid_does_not_start_to_work() {
    assert_eq!(dns(". {\nfile /db a.test\nforward x.a.test 192.0.2.1\n}")["stubZones"], json!(null));
}
