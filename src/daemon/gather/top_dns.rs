//! Gathers one page of `portolan top dns`.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use portolan_dnsd::{Activity, Interest, Outcome, Queries, UpstreamStats};

use super::status::StatusSources;
use crate::admin::report::{DnsClient, DnsName, QueryCounts, TopDns, UpstreamUse};
use crate::daemon::watches::KnownPods;

const MAX_ROWS: usize = 200;

/// `pod` narrows it to one client: `namespace/name`, or an address.
pub async fn top_dns(span: Duration, pod: Option<String>, sources: &StatusSources) -> anyhow::Result<TopDns> {
    let server = sources.dns_server()?;
    let clients = match pod.as_deref().map(|text| (text, text.parse())) {
        None => Vec::new(),
        Some((_, Ok(address))) => vec![address],
        Some((name, Err(_))) => sources.pods.listed().await.named(name)?.addresses.to_vec(),
    };
    // The Pods are listed meanwhile.
    sources.pods.now();
    let (listening, before, started) =
        (server.listen_in(Interest { names: true, clients }), server.stats(), Instant::now());
    tokio::time::sleep(span).await;
    let (Activity { total, clients, names, undercount }, seconds) = (listening.take(), started.elapsed().as_secs_f64());
    drop(listening);

    let upstreams = server.stats().upstreams.iter().map(|now| upstream(now, &before.upstreams)).collect();
    let pods = sources.pods.now();
    let too_many = "there were too many different names or clients to keep: rare ones are left out";
    let notes =
        Vec::from_iter((undercount > 0).then(|| format!("{too_many}, and a count may be {undercount} too low")));
    let names = names.into_iter().take(MAX_ROWS).map(|(name, queries)| DnsName { name, counts: counts(&queries) });
    let (node, total, clients) = (sources.node_name.clone(), counts(&total), by_pod(clients, &pods));
    Ok(TopDns {
        node,
        seconds,
        total,
        clients,
        names: names.collect(),
        upstreams,
        no_pod_names_because: pods.gap(),
        notes,
    })
}

/// A pod may ask from an address of each family.
fn by_pod(clients: Vec<(IpAddr, Queries)>, pods: &KnownPods) -> Vec<DnsClient> {
    let mut merged = BTreeMap::<Result<String, IpAddr>, (Vec<IpAddr>, Queries)>::new();
    for (address, queries) in clients {
        let row = merged.entry(pods.sender(address).map(ToString::to_string).ok_or(address)).or_default();
        row.0.push(address);
        row.1 += queries;
    }
    let client = |(pod, (addresses, queries)): (Result<_, _>, _)| DnsClient {
        pod: pod.ok(),
        addresses,
        counts: counts(&queries),
    };
    let mut clients: Vec<_> = merged.into_iter().map(client).collect();
    clients.sort_by_key(|client| std::cmp::Reverse(client.counts.queries));
    clients.truncate(MAX_ROWS);
    clients
}

fn counts(queries: &Queries) -> QueryCounts {
    let results = Outcome::ALL.into_iter().map(|outcome| (outcome.name().to_owned(), queries.with(outcome)));
    QueryCounts {
        queries: queries.count(),
        results: results.filter(|(_, count)| *count > 0).collect(),
        forwarded: queries.forwarded,
        upstream_milliseconds: mean_milliseconds(queries.waited, queries.forwarded),
    }
}

/// Its counts begin again when the forwarding settings change.
fn upstream(now: &UpstreamStats, earlier: &[UpstreamStats]) -> UpstreamUse {
    let before =
        earlier.iter().find(|it| (&it.zone, &it.address) == (&now.zone, &now.address) && it.queries <= now.queries);
    let more = |count: fn(&UpstreamStats) -> u64| count(now).saturating_sub(before.map_or(0, count));
    let time = now.reply_time.saturating_sub(before.map_or(Duration::ZERO, |it| it.reply_time));
    UpstreamUse {
        address: now.address.to_string(),
        zone: now.zone.clone(),
        health: format!("{:?}", now.health).to_lowercase(),
        queries: more(|it| it.queries),
        misses: more(|it| it.misses),
        milliseconds: mean_milliseconds(time, more(|it| it.replies)),
    }
}

fn mean_milliseconds(sum: Duration, count: u64) -> Option<f64> {
    (count > 0).then(|| sum.as_secs_f64() * 1000.0 / count as f64)
}
