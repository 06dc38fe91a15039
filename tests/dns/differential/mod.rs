//! Portolan and the real CoreDNS watch one API server and get the same questions. They may differ only in the ways
//! that docs/dns.md lists. `PORTOLAN_DNS_CLUSTERS` asks for more random clusters, up to 150.

mod cluster;
mod differences;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use portolan_lab::dns::{self, Message, RData, Record, RecordType, ResponseCode};
use portolan_lab::{Cluster, CoreDns, Family, Host, Protocol, Service, json, sealed, wait_until};

use self::cluster::{RandomCluster, Shape, ZONE};
use crate::scene::{DNS, Scene, lookup, service};

const TYPES: [RecordType; 11] = {
    use RecordType::*;
    [A, AAAA, SRV, PTR, CNAME, TXT, NS, SOA, MX, HTTPS, ANY]
};

/// A reply, less what is free to vary: order, case, and the SOA's serial.
#[derive(Clone, Debug, PartialEq)]
struct Said {
    code: ResponseCode,
    answers: Vec<String>,
    additionals: BTreeSet<String>,
    /// The SOA of a negative answer in the cluster domain.
    authority: Option<String>,
}

struct Comparison<'a> {
    name: &'a str,
    shape: Shape,
    kind: RecordType,
    ours: &'a Said,
    theirs: &'a Said,
    /// Whether CoreDNS has records of any type for the name, or for one below it.
    has_records: bool,
}

#[test]
fn portolan_and_coredns_differ_only_as_listed() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        let (pod, cluster) = (scene.node.add_pod("coredns"), &scene.cluster);
        cluster.apply_service(&Service::kube_dns(), &[pod.endpoint()]);
        let _coredns = CoreDns::start(&pod, cluster);
        let _daemon = scene.start(json!({"dns": {"ttl": "30s"}}));
        let servers = [DNS.v4, pod.address(Family::V4)];

        let clusters = std::env::var("PORTOLAN_DNS_CLUSTERS").map_or(2, |count| count.parse().unwrap());
        let (mut tally, mut unlisted) = (BTreeMap::<_, usize>::new(), Vec::new());
        for number in 1..=clusters {
            let names = RandomCluster::create(cluster, number.into(), number);
            // Each watch keeps its order, and this name needs the newest object of all three.
            cluster.apply_service(&service(&format!("last{number}"), "last").headless(), &[scene.pod.endpoint()]);
            for server in servers {
                let last = || lookup(&scene.pod, Protocol::Udp, (server, 53), &format!("last.last{number}.svc.{ZONE}"));
                wait_until("both to know the cluster", || last().is_some_and(|found| !found.is_empty()));
            }
            let ask_both = |name| TYPES.map(|kind| servers.map(|server| ask(&scene.pod, server, name, kind)));
            let said: BTreeMap<_, _> = names.keys().map(|name| (name.as_str(), ask_both(name))).collect();
            let known: Vec<_> =
                said.iter().filter(|(_, all)| all.iter().any(|[_, theirs]| !theirs.answers.is_empty())).collect();
            for (name, &shape) in &names {
                let has_records = known.iter().any(|(other, _)| *other == name || other.ends_with(&format!(".{name}")));
                for (kind, [ours, theirs]) in TYPES.into_iter().zip(&said[name.as_str()]) {
                    let comparison = Comparison { name, shape, kind, ours, theirs, has_records };
                    match if ours == theirs { Some("alike") } else { comparison.listed_difference() } {
                        Some(verdict) => *tally.entry(verdict).or_default() += 1,
                        None => unlisted.push(format!("{name} {kind}\n  Portolan: {ours:?}\n  CoreDNS:  {theirs:?}")),
                    }
                }
            }
        }
        println!("{tally:#?}");
        assert!(unlisted.is_empty(), "{} unlisted differences:\n{}", unlisted.len(), unlisted.join("\n"));
    });
}

fn ask(client: &Host, server: IpAddr, name: &str, kind: RecordType) -> Said {
    // Only SRV replies outgrow a datagram.
    let over = if kind == RecordType::SRV { Protocol::Tcp } else { Protocol::Udp };
    let mut query = dns::query(name, kind);
    query.edns.insert(Default::default()).set_max_payload(1232);
    let Message { metadata, answers, authorities, additionals, .. } =
        client.dns_exchange(over, (server, 53), &query).unwrap();
    assert!(!metadata.truncation);
    let is_negative = answers.is_empty() && name.ends_with(ZONE);
    Said {
        code: metadata.response_code,
        authority: lines(authorities).pop().filter(|_| is_negative),
        answers: lines(answers),
        // CoreDNS repeats the addresses of its name server.
        additionals: lines(additionals).into_iter().collect(),
    }
}

fn lines(records: Vec<Record>) -> Vec<String> {
    let line = |Record { name, ttl, data, .. }| {
        // Only Portolan caches here, and so cuts the upstream's TTLs.
        let ttl = if name.to_string().ends_with(".test.") { 0 } else { ttl };
        match data {
            RData::SOA(soa) => format!("{name} {ttl} SOA {} {} {}", soa.mname, soa.rname, soa.minimum),
            data => format!("{name} {ttl} {} {data}", data.record_type()),
        }
    };
    let mut lines: Vec<_> = records.into_iter().map(line).collect();
    lines.sort();
    lines
}
