use std::collections::BTreeMap;

use prost::Message;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::messages::*;
use super::{NODE, check, check_object};
use crate::model::{Body, Kind};
use crate::source::decode::{Encoded, decode};

const NAMES: &[&str] = &["web", "db", "shop", NODE.node_name, "kube-dns"];
const ADDRESSES: &[&str] = &["10.96.0.1", "10.244.0.7", "010.1.2.3", "fd00::1", "None"];
const PROTOCOLS: &[&str] = &["TCP", "UDP", "SCTP"];
const POLICIES: &[&str] = &["Cluster", "Local"];
const LABELS: &[&str] = &["k8s-app", "kubernetes.io/service-name", "service.kubernetes.io/service-proxy-name"];
const ANNOTATIONS: &[&str] =
    &["portolan/failover", "portolan/ipvs-scheduler", "endpoints.kubernetes.io/last-change-trigger-time"];

/// Makes objects that are mostly right, with some fields absent, empty or wrong.
struct Dice(StdRng);

impl Dice {
    fn word(&mut self, usual: &[&str]) -> String {
        let words = if self.0.random_bool(0.93) { usual } else { &["", "\"caf\u{e9}\"\n", "Other"] };
        words.choose(&mut self.0).unwrap().to_string()
    }

    fn maybe<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.0.random_bool(0.9).then(|| make(self))
    }

    fn some<T, C: FromIterator<T>>(&mut self, make: impl Fn(&mut Self) -> T) -> C {
        (0..self.0.random_range(0..4)).map(|_| make(self)).collect()
    }

    fn text(&mut self, usual: &[&str]) -> Option<String> {
        self.maybe(|dice| dice.word(usual))
    }

    fn number(&mut self) -> Option<i64> {
        self.maybe(|dice| *[53, 80, 127, 128, 30_080, 65_535, 0, -1, 65_536].choose(&mut dice.0).unwrap())
    }

    fn flag(&mut self) -> Option<bool> {
        self.maybe(|dice| dice.0.random())
    }

    fn map(&mut self, keys: &[&str], values: &[&str]) -> BTreeMap<String, String> {
        self.some(|dice| (dice.word(keys), dice.word(values)))
    }

    fn reference(&mut self) -> Option<Reference> {
        self.maybe(|dice| Reference { namespace: dice.text(NAMES), name: dice.text(NAMES) })
    }

    fn metadata(&mut self) -> Metadata {
        Metadata {
            name: self.text(NAMES),
            generate_name: self.text(NAMES),
            namespace: self.text(NAMES),
            uid: self.text(&[&"u".repeat(200)]),
            resource_version: self.text(&["1", "4711"]),
            generation: self.number(),
            creation_timestamp: self.maybe(|dice| Time { seconds: dice.0.random_range(-9..2_000_000_000) }),
            labels: self.map(LABELS, NAMES),
            annotations: self.map(ANNOTATIONS, &["lc", "2024-05-06T07:08:09Z"]),
        }
    }

    fn service(&mut self) -> Service {
        let port = |dice: &mut Self| ServicePort {
            name: dice.text(NAMES),
            protocol: dice.text(PROTOCOLS),
            port: dice.number(),
            node_port: dice.number(),
            app_protocol: dice.text(NAMES),
        };
        let client_ip = self.maybe(|dice| ClientIp { timeout_seconds: dice.number() });
        let spec = ServiceSpec {
            ports: self.some(port),
            selector: self.map(LABELS, NAMES),
            cluster_ip: self.text(ADDRESSES),
            kind: self.text(&["ClusterIP", "NodePort", "LoadBalancer", "LoadBalancer", "ExternalName"]),
            external_ips: self.some(|dice| dice.word(ADDRESSES)),
            session_affinity: self.text(&["None", "ClientIP"]),
            load_balancer_source_ranges: self.some(|dice| dice.word(&["192.0.2.0/24", "2001:db8::/32"])),
            external_name: self.text(&["db.corp.test."]),
            external_traffic_policy: self.text(POLICIES),
            health_check_node_port: self.number(),
            publish_not_ready_addresses: self.flag(),
            session_affinity_config: self.maybe(|_| AffinityConfig { client_ip }),
            cluster_ips: self.some(|dice| dice.word(ADDRESSES)),
            ip_families: self.some(|dice| dice.word(&["IPv4", "IPv6"])),
            internal_traffic_policy: self.text(POLICIES),
        };
        let ingress = self.some(|dice| Ingress {
            ip: dice.text(ADDRESSES),
            hostname: dice.text(NAMES),
            ip_mode: dice.text(&["VIP", "Proxy"]),
        });
        let status = ServiceStatus { load_balancer: self.maybe(|_| LoadBalancer { ingress }) };
        Service { metadata: self.metadata(), spec: self.maybe(|_| spec), status: self.maybe(|_| status) }
    }

    fn slice(&mut self) -> EndpointSlice {
        let hint = |dice: &mut Self| Hint { name: dice.text(NAMES) };
        let endpoint = |dice: &mut Self| Endpoint {
            addresses: dice.some(|dice| dice.word(ADDRESSES)),
            conditions: dice.maybe(|it| Conditions { ready: it.flag(), serving: it.flag(), terminating: it.flag() }),
            hostname: dice.text(NAMES),
            node_name: dice.text(NAMES),
            target_ref: dice.reference(),
            zone: dice.text(NAMES),
            hints: dice.maybe(|dice| Hints { for_zones: dice.some(hint), for_nodes: dice.some(hint) }),
        };
        let port = |dice: &mut Self| SlicePort {
            name: dice.text(NAMES),
            protocol: dice.text(PROTOCOLS),
            port: dice.number(),
            app_protocol: dice.text(NAMES),
        };
        let (metadata, address_type) = (self.metadata(), self.text(&["IPv4", "IPv4", "IPv6"]));
        EndpointSlice { metadata, endpoints: self.some(endpoint), ports: self.some(port), address_type }
    }

    fn endpoints(&mut self) -> Endpoints {
        let address = |it: &mut Self| Address {
            ip: it.text(ADDRESSES),
            hostname: it.text(NAMES),
            node_name: it.text(NAMES),
            target_ref: it.reference(),
        };
        let port = |dice: &mut Self| SubsetPort {
            name: dice.text(NAMES),
            port: dice.number(),
            protocol: dice.text(PROTOCOLS),
            app_protocol: dice.text(NAMES),
        };
        let subset = |dice: &mut Self| Subset {
            addresses: dice.some(address),
            not_ready_addresses: dice.some(address),
            ports: dice.some(port),
        };
        Endpoints { metadata: self.metadata(), subsets: self.some(subset) }
    }
}

fn agrees<M: Message + Default + serde::Serialize>(kind: Kind, make: fn(&mut Dice) -> M) {
    const CASES: usize = 400;
    let (mut dice, mut used) = (Dice(StdRng::seed_from_u64(12)), 0);
    for _ in 0..CASES {
        let mut bytes = make(&mut dice).encode_to_vec();
        assert!(check_object::<M>(kind, &bytes));
        used += usize::from(decode(kind, Encoded::Protobuf(&bytes), NODE).object.body != Body::Unused);

        // Two messages in a row are one, in which the second is merged into the first.
        bytes.extend(make(&mut dice).encode_to_vec());
        assert!(check_object::<M>(kind, &bytes));

        let at = dice.0.random_range(0..bytes.len());
        check(&bytes[..at]);
        bytes[at] = dice.0.random();
        check(&bytes);
    }
    assert!(used > CASES / 10, "only {used} objects could be served");
}

#[test]
fn protobuf_reads_as_json_does_and_as_prost_does_when_it_is_damaged() {
    agrees(Kind::Service, Dice::service);
    agrees(Kind::EndpointSlice, Dice::slice);
    agrees(Kind::Endpoints, Dice::endpoints);
}
