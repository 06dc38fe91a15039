//! Finds out whether new settings would cut this node's pods off from the cluster's own names.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use futures_util::future::join_all;
use hickory_proto::rr::RecordType;
use ipnet::{IpAdd, IpNet};
use portolan_common::cache::View;
use portolan_common::config::Config;
use portolan_common::model::{Family, Service};
use portolan_dnsd::{Traced, Tracer};

use crate::admin::report::{LocalFacts, listed};
use crate::daemon::gather::local_facts;
use crate::daemon::state::DnsBinding;

/// Of namespaces, and of pods.
const SAMPLES: usize = 8;

/// A rule for one pod or one namespace is meant. One that costs most clients most of their names is not.
pub async fn harm(view: &View, (old, before): (&Config, &Tracer), (new, after): (&Config, &Tracer)) -> Option<String> {
    if let Some(address) = abandoned_address(view, old, new) {
        return Some(format!("nothing would answer on {address}, port {}, which pods may ask", old.dns.port));
    }
    let (local, mut refused) = (local_facts(old, view, &[]), local_facts(new, view, &[]).refused_pods);
    refused.retain(|range| !local.refused_pods.iter().any(|already| already.contains(range)));
    if !refused.is_empty() {
        return Some(format!("dns.allow would refuse this node's pods in {}", listed(refused)));
    }

    let (clients, mut samples) = (clients(view, &local), samples(old, view));
    // That setting is meant to take these names away.
    samples.retain(|(_, service)| !new.dns.ignore_empty_services || service.endpoints().any(|it| it.ready));
    let look_up = async |client: IpAddr, (name, service): &(String, &Service)| {
        let address = *service.spec.cluster_ips().first()?;
        let kind = if address.is_ipv4() { RecordType::A } else { RecordType::AAAA };
        before.ask(view, client, name, kind).await.ok().filter(|it| it.addresses.contains(&address))?;
        let now = after.ask(view, client, name, kind).await.ok()?;
        Some((client, (!now.addresses.contains(&address)).then(|| (name.clone(), now))))
    };
    let look_ups: Vec<_> =
        clients.iter().flat_map(|client| samples.iter().map(|sample| look_up(*client, sample))).collect();
    let worked: Vec<_> = join_all(look_ups).await.into_iter().flatten().collect();
    // For each client that has lost most of its names, one of them.
    let verdicts = worked
        .chunk_by(|one, other| one.0 == other.0)
        .map(|of_client| (of_client[0].0, majority(of_client.iter().map(|(_, loss)| loss.as_ref()))));
    // The made-up clients must not outvote the known pods, which tend to have the lowest addresses.
    let of_pods = verdicts.clone().filter(|(client, _)| local.pods.contains(client)).map(|(_, loss)| loss);
    let (name, traced) =
        majority(verdicts.map(|(_, loss)| loss)).or(majority(of_pods.clone()).filter(|_| of_pods.count() > 1))?;
    let cause = match old.dns.cluster_domain == new.dns.cluster_domain {
        true => cause(traced),
        false => format!("dns.clusterDomain is no longer {}", old.dns.cluster_domain),
    };
    Some(format!("cluster names such as {name} would no longer resolve for this node's pods: {cause}"))
}

/// The first loss, if more than half are losses.
fn majority<T>(votes: impl Iterator<Item = Option<T>> + Clone) -> Option<T> {
    let is_majority = 2 * votes.clone().flatten().count() > votes.clone().count();
    votes.flatten().next().filter(|_| is_majority)
}

/// One Service of each of a few namespaces, with its name. They are the same each time.
pub fn samples<'a>(config: &Config, view: &'a View) -> Vec<(String, &'a Service)> {
    let mut firsts = BTreeMap::<&str, &Service>::new();
    for service in view.services().filter(|service| !service.spec.cluster_ips().is_empty()) {
        let first = firsts.entry(service.spec.key.namespace()).or_insert(service);
        if service.spec.key < first.spec.key {
            *first = service;
        }
    }
    let named = |service: &'a Service| {
        let key = &service.spec.key;
        (format!("{}.{}.svc.{}", key.name(), key.namespace(), config.dns.cluster_domain), service)
    };
    let step = firsts.len().div_ceil(SAMPLES).max(1);
    firsts.into_values().step_by(step).map(named).collect()
}

/// Some of the node's pods, and three addresses from the range that the others are in.
fn clients(view: &View, local: &LocalFacts) -> Vec<IpAddr> {
    let of_node = view.node().map_or(&[][..], |node| &node.pod_cidrs);
    // Some CNIs take no notice of the Node's range.
    let in_use = |range: &&IpNet| local.pods.is_empty() || local.pods.iter().any(|pod| range.contains(pod));
    let ranges = if of_node.is_empty() { &local.pod_ranges } else { of_node };
    // A pod of a dual-stack cluster asks only the first address.
    let family = local.dns_listeners.first().map(|listener| Family::of(listener.address.ip()));
    let asks = |address: &IpAddr| family.is_none_or(|family| Family::of(*address) == family);
    let pods: Vec<_> = local.pods.iter().copied().filter(asks).collect();
    let pods = pods.iter().copied().step_by(pods.len().div_ceil(SAMPLES).max(1));
    let clients: Vec<_> =
        pods.chain(ranges.iter().filter(in_use).flat_map(spread).filter(asks).take(SAMPLES)).collect();
    if clients.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { clients }
}

fn spread(range: &IpNet) -> [IpAddr; 3] {
    let quarter = (1_u128 << (range.max_prefix_len() - range.prefix_len()).min(127)) / 4;
    [1, 2, 3].map(|quarters| match range.network() {
        IpAddr::V4(first) => first.saturating_add((quarter * quarters) as u32).into(),
        IpAddr::V6(first) => first.saturating_add(quarter * quarters).into(),
    })
}

/// An address that pods may have been given, on which we answer now, and neither we nor an endpoint would.
fn abandoned_address(view: &View, old: &Config, new: &Config) -> Option<IpAddr> {
    let (before, after, port) = (DnsBinding::find(&old.dns, view), DnsBinding::find(&new.dns, view), old.dns.port);
    let is_kept =
        |ip: &IpAddr| new.dns.port == port && (after.addresses.contains(ip) || new.dns.extra_addresses.contains(ip));
    // Pods are given only the Service's first address, and its ports.
    let is_unused = |ip: &IpAddr| {
        let spec = before.record.as_ref().map(|service| &service.spec);
        spec.is_some_and(|it| {
            it.cluster_ips().iter().skip(1).any(|it| it == ip) || it.ports.iter().all(|it| it.port != port)
        })
    };
    let (with_backends, mut ours) =
        (before.addresses_with_backends(port), before.addresses.iter().chain(&old.dns.extra_addresses));
    ours.find(|ip| !is_kept(ip) && !is_unused(ip) && !with_backends.contains(ip)).copied()
}

fn cause(traced: &Traced) -> String {
    let first_setting = traced.steps.iter().find_map(|step| Some(format!("{} {}", step.setting.as_ref()?, step.text)));
    first_setting.unwrap_or_else(|| format!("the answer would be {}", traced.outcome.map_or("none", |it| it.name())))
}
