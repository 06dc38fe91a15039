//! Small random clusters for property tests. They draw on few names and addresses, so that objects often collide.

use portolan_common::model::Object;
use portolan_common::source::Manifest;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

pub const NODE: &str = "node1";

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0x706f_7274), failure_persistence: None, ..Config::default() }
}

pub fn objects(yaml: &str) -> Vec<Object> {
    Manifest::parse(yaml, NODE).unwrap().objects
}

pub fn object() -> impl Strategy<Value = Object> {
    let namespace = select(vec!["a", "b"]).prop_map(|name| json!({"kind": "Namespace", "metadata": {"name": name}}));
    let cidr = (select(vec!["x", "y"]), subsequence(vec!["10.96.0.0/16", "10.97.0.0/16"], 0..=2))
        .prop_map(|(name, cidrs)| json!({"kind": "ServiceCIDR", "metadata": {"name": name}, "spec": {"cidrs": cidrs}}));
    let node = (select(vec!["east", "west"]), select(vec!["192.0.2.1", "203.0.113.1"])).prop_map(|(zone, address)| {
        json!({
            "kind": "Node",
            "metadata": {"name": NODE, "labels": {"topology.kubernetes.io/zone": zone}},
            "status": {"addresses": [{"type": "InternalIP", "address": address}]},
        })
    });
    let endpoints = (key(), 1..10).prop_map(|((namespace, name), host)| {
        json!({
            "kind": "Endpoints",
            "metadata": {"namespace": namespace, "name": name},
            "subsets": [{"addresses": [{"ip": format!("10.244.0.{host}")}], "ports": [{"name": "http", "port": 8080}]}],
        })
    });
    prop_oneof![6 => service(), 8 => slice(), 2 => endpoints, 1 => namespace, 1 => cidr, 1 => node]
        .prop_map(|json| objects(&json.to_string()).remove(0))
}

fn key() -> impl Strategy<Value = (&'static str, &'static str)> {
    (select(vec!["a", "b"]), select(vec!["web", "db"]))
}

fn service() -> impl Strategy<Value = Value> {
    let cluster_ips = select(vec![
        json!(["10.96.0.1"]),
        json!(["10.96.0.2"]),
        json!(["10.96.0.3", "fd00:96::3"]),
        json!(["10.96.0.4"]),
        json!(["None"]),
        json!(7),
    ]);
    let ports = vec![
        json!({"name": "http", "port": 80, "nodePort": 30080}),
        json!({"name": "dns", "port": 53, "protocol": "UDP"}),
        json!({"name": "admin", "port": 81, "nodePort": 30081}),
    ];
    let addresses = || subsequence(vec!["198.51.100.1", "198.51.100.2", "10.96.0.1", "2001:db8::1"], 0..=2);
    let policy = || select(vec!["Cluster", "Local"]);
    let ranges = subsequence(vec!["192.0.2.0/24", "192.0.2.0/25", "203.0.113.0/24", "2001:db8:1::/48"], 0..=2);
    let affinity = proptest::option::of(select(vec![10, 20]));
    (key(), 1..3, cluster_ips, subsequence(ports, 1..=3), addresses(), addresses(), (policy(), policy()), ranges, affinity)
        .prop_map(|((namespace, name), year, cluster_ips, ports, external, balanced, policies, ranges, affinity)| {
            let ingress: Vec<_> = balanced.iter().map(|ip| json!({"ip": ip})).collect();
            json!({
                "kind": "Service",
                "metadata": {"namespace": namespace, "name": name, "creationTimestamp": format!("202{year}-01-01T00:00:00Z")},
                "spec": {
                    "type": "LoadBalancer", "clusterIPs": cluster_ips, "ports": ports, "externalIPs": external,
                    "internalTrafficPolicy": policies.0, "externalTrafficPolicy": policies.1,
                    "loadBalancerSourceRanges": ranges,
                    "sessionAffinity": affinity.map(|_| "ClientIP"),
                    "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": affinity}},
                },
                "status": {"loadBalancer": {"ingress": ingress}},
            })
        })
}

pub fn slice() -> impl Strategy<Value = Value> {
    let often = || proptest::bool::weighted(0.8);
    let endpoint = (1..10u8, often(), often(), often(), select(vec![NODE, "node2"]), select(vec!["east", "west"]));
    (key(), 0..3, often(), 8080..8082, proptest::collection::vec(endpoint, 0..7)).prop_map(
        |((namespace, service), number, v4, port, endpoints)| {
            let endpoint = |(host, ready, serving, staying, node, zone): (u8, bool, bool, bool, &str, &str)| {
                json!({
                    "addresses": [if v4 { format!("10.244.0.{host}") } else { format!("fd00:244::{host}") }],
                    "conditions": {"ready": ready, "serving": serving, "terminating": !staying},
                    "nodeName": node,
                    "hints": {"forZones": [{"name": zone}]},
                })
            };
            json!({
                "kind": "EndpointSlice",
                "metadata": {"namespace": namespace, "name": format!("s{number}"), "labels": {"kubernetes.io/service-name": service}},
                "addressType": if v4 { "IPv4" } else { "IPv6" },
                "ports": [{"name": "http", "port": port}, {"name": "dns", "port": 53, "protocol": "UDP"}],
                "endpoints": endpoints.into_iter().map(endpoint).collect::<Vec<_>>(),
            })
        },
    )
}
