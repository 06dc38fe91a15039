//! Finds DNS settings that are valid by themselves, and yet cut this cluster's pods off.

use std::net::IpAddr;

use hickory_proto::op::{Message, Query};
use hickory_proto::rr::{Name, RecordType};
use ipnet::IpNet;
use portolan_common::cache::View;
use portolan_common::config::{Config, DnsConfig};
use portolan_common::model::{Family, Service};
use portolan_dnsd::{Offline, Transport};

use crate::admin::report::HiddenDomain;

/// A rule for one Service or one namespace is meant. One that hides all of these is not.
const SAMPLES: usize = 8;

/// The node's pod ranges that `allow` does not cover, or else its pods that it leaves out.
pub fn refused_pods(allow: &[IpNet], family: Family, node_ranges: &[IpNet], pods: &[IpAddr]) -> Vec<IpNet> {
    let allow = IpNet::aggregate(&allow.to_vec());
    let is_refused = |range: &IpNet| {
        Family::of(range.addr()) == family && !allow.is_empty() && !allow.iter().any(|allowed| allowed.contains(range))
    };
    // Some CNIs take no notice of the Node's range.
    let in_use = |range: &IpNet| pods.is_empty() || pods.iter().any(|pod| range.contains(pod));
    let ranges = node_ranges.iter().copied().filter(in_use);
    IpNet::aggregate(&ranges.chain(pods.iter().copied().map(IpNet::from)).filter(is_refused).collect())
}

/// Asks the function that the listeners ask, for a few Services of different namespaces.
pub fn hidden_domain(dns: &DnsConfig, view: &View) -> Option<HiddenDomain> {
    if dns.rewrites.is_empty() && dns.answers.is_empty() && dns.records.is_empty() {
        return None;
    }
    let mut samples = Vec::<&Service>::new();
    let with_address = view.service_named(b"default", b"kubernetes").into_iter().chain(view.services());
    for service in with_address.filter(|service| !service.spec.cluster_ips().is_empty()) {
        if samples.len() < SAMPLES && samples.iter().all(|it| it.spec.key.namespace() != service.spec.key.namespace()) {
            samples.push(service);
        }
    }
    let name = |service: &Service| {
        format!("{}.{}.svc.{}", service.spec.key.name(), service.spec.key.namespace(), dns.cluster_domain)
    };
    let hides = |rewrites: &[_], answers: &[_], records: &[_]| {
        let (cluster_domain, rewrites, answers) = (dns.cluster_domain.clone(), rewrites.to_vec(), answers.to_vec());
        let dns = DnsConfig { cluster_domain, rewrites, answers, records: records.to_vec(), ..DnsConfig::default() };
        Offline::new(&Config { dns, ..Config::default() }).is_ok_and(|mut server| {
            samples.iter().all(|it| resolves(&mut server, view, &name(it), it.spec.cluster_ips()[0]) == Some(false))
        })
    };
    let first = samples.first().filter(|_| hides(&dns.rewrites, &dns.answers, &dns.records))?;
    let rewrite =
        || dns.rewrites.chunks(1).position(|one| hides(one, &[], &[])).map(|at| format!("dns.rewrites[{at}]"));
    let answer = || dns.answers.chunks(1).position(|one| hides(&[], one, &[])).map(|at| format!("dns.answers[{at}]"));
    let wildcards = || dns.records.chunks(1).enumerate().filter(|(_, one)| one[0].name.is_wildcard);
    let record = || wildcards().find(|(_, one)| hides(&[], &[], one)).map(|(at, _)| format!("dns.records[{at}]"));
    let setting = rewrite().or_else(answer).or_else(record).unwrap_or_else(|| "dns.rewrites with dns.answers".into());
    Some(HiddenDomain { setting, name: name(first) })
}

fn resolves(server: &mut Offline, view: &View, name: &str, address: IpAddr) -> Option<bool> {
    let kind = if address.is_ipv4() { RecordType::A } else { RecordType::AAAA };
    let mut query = Message::query();
    query.add_query(Query::query(Name::from_ascii(name).ok()?.append_domain(&Name::root()).ok()?, kind));
    let reply = Message::from_vec(server.answer(view, &query.to_vec().ok()?, Transport::Tcp, None)?).ok()?;
    Some(reply.answers.iter().any(|record| record.data.ip_addr() == Some(address)))
}

#[cfg(test)]
mod tests {
    use portolan_common::source::Manifest;

    use super::*;
    use crate::admin::report::listed;

    #[test]
    fn an_allow_list_must_cover_the_range_that_the_nodes_pods_are_in() {
        let ranges = ["10.244.1.0/24", "fd00:244:1::/64"].map(|range| range.parse().unwrap());
        for (allow, pods, expected) in [
            ("", "10.244.1.2", "none"),
            ("10.244.0.0/16", "10.244.1.2 fd00:244:1::2", "none"),
            ("10.244.1.0/25 10.244.1.128/25", "", "none"),
            ("10.244.1.0/25", "10.244.1.2", "10.244.1.0/24"),
            ("192.0.2.0/24", "10.244.1.2", "10.244.1.0/24"),
            ("192.0.2.0/24", "", "10.244.1.0/24"),
            ("172.16.0.0/16", "172.16.9.2", "none"),
            ("10.244.0.0/16", "172.16.9.2", "172.16.9.2/32"),
        ] {
            let allow: Vec<_> = allow.split_whitespace().map(|range| range.parse().unwrap()).collect();
            let pods: Vec<_> = pods.split_whitespace().map(|pod| pod.parse().unwrap()).collect();
            assert_eq!(listed(refused_pods(&allow, Family::V4, &ranges, &pods)), expected, "{allow:?} with {pods:?}");
        }
    }

    #[test]
    fn a_rule_is_named_if_it_hides_every_service() {
        let service = |(namespace, name, address)| {
            let metadata = format!("{{namespace: {namespace}, name: {name}}}");
            let yaml = format!("{{kind: Service, metadata: {metadata}, spec: {{clusterIP: {address}}}}}");
            Manifest::parse(&yaml, "node1").unwrap().objects
        };
        let services = [("default", "kubernetes", "10.96.0.1"), ("shop", "web", "10.96.0.80")];
        let view: View = services.into_iter().flat_map(service).collect();
        for (settings, expected) in [
            ("", None),
            ("answers: [{zone: test, result: empty}, {zone: local, result: nxdomain}]", Some("dns.answers[1]")),
            ("answers: [{zone: ., addresses: [192.0.2.1]}]", Some("dns.answers[0]")),
            ("answers: [{zone: ., types: [AAAA], result: empty}]", None),
            ("answers: [{zone: shop.svc.cluster.local, result: nxdomain}]", None),
            ("rewrites: [{suffix: cluster.local, to: example.org}]", Some("dns.rewrites[0]")),
            ("records: [{name: '*.local', type: A, value: 192.0.2.1}]", Some("dns.records[0]")),
            ("rewrites: [{suffix: example.org, to: cluster.local}]", None),
            ("rewrites: [{name: kubernetes.default.svc.cluster.local, to: api.example.org}]", None),
        ] {
            let config = Config::parse(&format!("dns: {{{settings}}}")).unwrap();
            assert_eq!(hidden_domain(&config.dns, &view).map(|it| it.setting).as_deref(), expected, "{settings}");
        }
    }
}
