//! The DNS metrics, under our names and CoreDNS's. No label comes from a query's name or client.

use std::collections::BTreeMap;
use std::fmt;

use portolan_dnsd::{Health, Outcome, QueryCount, Source, Stats, Transport, UpstreamStats};

use super::page::{Labels, Page, labels, one};
use crate::admin::report::Way;
use crate::daemon::state::Published;

pub(super) fn write(page: &mut Page<'_>, stats: &Stats) -> fmt::Result {
    ours(page, stats)?;
    as_coredns(page, stats)?;
    upstreams(page, &stats.upstreams)
}

pub(super) fn paths(page: &mut Page<'_>, published: &Published) -> fmt::Result {
    let name = |way| match way {
        Way::Pod { .. } => "pod",
        Way::Endpoints => "endpoints",
        Way::Host => "host",
    };
    let paths = published.dns.get().paths;
    let counts = ["pod", "endpoints", "host"]
        .map(|via| (labels([("via", &via)]), paths.iter().filter(|path| name(path.way) == via).count() as f64));
    page.gauge("portolan_dns_paths", "DNS addresses, by where pods' queries for them go", counts)?;
    page.gauge("portolan_dns_pods", "DNS pods that this daemon serves", one(published.dns_pods.read(Vec::len) as f64))
}

fn ours(page: &mut Page<'_>, stats: &Stats) -> fmt::Result {
    let queries = stats.queries.iter().map(|it| {
        (labels([("proto", &protocol(it)), ("type", &it.query_type), ("result", &it.outcome.name())]), it.count)
    });
    page.counter("portolan_dns_queries", "Queries that were answered", queries)?;
    let sources = stats.sources.iter().map(|(source, count)| (labels([("source", &source.name())]), *count));
    page.counter("portolan_dns_replies", "Replies by where they came from", sources)?;
    for (name, help, count) in [
        ("portolan_dns_truncated", "Replies that did not fit", stats.truncated),
        ("portolan_dns_shed", "Queries that got SERVFAIL because too many were waiting", stats.shed),
        ("portolan_dns_turned_away", "Queries and connections from clients that are not allowed", stats.turned_away),
        ("portolan_dns_denied", "Queries that a rule of dns.acl blocked, filtered or dropped", stats.denied),
        ("portolan_dns_autopath", "Queries that were answered for a later name of their search", stats.searches),
        ("portolan_dns_unsent", "Replies that the kernel would not take", stats.unsent),
        ("portolan_dns_unlogged", "Lines that the query log had no room for", stats.unlogged),
        ("portolan_dns_cache_refreshes", "Entries fetched again with no client waiting", stats.refreshes),
        ("portolan_dns_tcp_evictions", "Connections closed to make room for new ones", stats.tcp_evictions),
    ] {
        page.counter(name, help, one(count))?;
    }
    let limits = stats.limits.iter().map(|(limit, count)| (labels([("limit", &limit.name())]), *count));
    page.counter("portolan_dns_held_back", "Queries and connections that went beyond their client's share", limits)?;
    page.gauge("portolan_dns_cache_bytes", "The size of the cache", one(stats.cache_bytes as f64))?;
    page.gauge("portolan_dns_tcp_connections", "Open connections", one(stats.tcp_connections as f64))
}

/// The labels are those of CoreDNS's usual server block.
fn as_coredns(page: &mut Page<'_>, stats: &Stats) -> fmt::Result {
    let in_block = |more: Labels| [labels([("server", &"dns://:53"), ("zone", &".")]), more].concat();
    let summed = |pick: fn(&QueryCount) -> Labels| {
        let mut sums = BTreeMap::<Labels, u64>::new();
        stats.queries.iter().for_each(|it| *sums.entry(in_block(pick(it))).or_default() += it.count);
        sums
    };
    let requests = summed(|it| labels([("proto", &protocol(it)), ("type", &it.query_type)]));
    page.counter("coredns_dns_requests", "Queries that were answered", requests)?;
    page.counter("coredns_dns_responses", "Replies by code", summed(|it| labels([("rcode", &rcode(it.outcome))])))?;
    let durations = [(in_block(Labels::new()), &stats.durations)];
    page.histogram("coredns_dns_request_duration_seconds", "From reading a query until it is answered", durations)?;

    let from = |wanted: &[Source]| stats.sources.iter().filter(|it| wanted.contains(&it.0)).map(|it| it.1).sum::<u64>();
    let (hits, misses) = (from(&[Source::Cache, Source::Stale]), from(&[Source::Upstream]));
    for (name, help, count) in [
        ("coredns_cache_requests", "Queries for external names", hits + misses),
        ("coredns_cache_hits", "Those that the cache answered", hits),
        ("coredns_cache_misses", "Those that an upstream answered", misses),
        ("coredns_cache_served_stale", "Those that got an expired answer", from(&[Source::Stale])),
    ] {
        page.counter(name, help, [(in_block(Labels::new()), count)])?;
    }
    page.gauge("coredns_cache_entries", "Entries in the cache", [(in_block(Labels::new()), stats.cache_entries as f64)])
}

fn upstreams(page: &mut Page<'_>, upstreams: &[UpstreamStats]) -> fmt::Result {
    // An upstream that is listed twice must not give one series twice.
    let named: BTreeMap<_, _> =
        upstreams.iter().map(|it| (labels([("to", &it.address), ("zone", &it.zone)]), it)).collect();
    let each = || named.iter().map(|(labels, upstream)| (labels.clone(), *upstream));
    let up = each().map(|(labels, it)| (labels, f64::from(u8::from(it.health < Health::Down))));
    page.gauge("portolan_dns_upstream_up", "Whether it answers, and does not send queries back", up)?;
    let misses = each().map(|(labels, it)| (labels, it.misses));
    page.counter("portolan_dns_upstream_misses", "Queries that it failed, or was slow with", misses)?;
    page.counter("coredns_forward_requests", "Queries sent to it", each().map(|(labels, it)| (labels, it.queries)))?;
    let responses = each().flat_map(|(upstream, it)| {
        let outcomes = it.outcomes.iter().filter(|(_, count)| *count > 0);
        outcomes
            .map(move |(outcome, count)| ([upstream.clone(), labels([("rcode", &rcode(*outcome))])].concat(), *count))
    });
    page.counter("coredns_forward_responses", "Its replies by code", responses)?;
    let durations = each().map(|(labels, it)| (labels, &it.durations));
    page.histogram("coredns_forward_request_duration_seconds", "Time until it replies", durations)
}

fn protocol(queries: &QueryCount) -> &'static str {
    if queries.transport == Transport::Udp { "udp" } else { "tcp" }
}

fn rcode(outcome: Outcome) -> &'static str {
    if outcome == Outcome::NoData { Outcome::Answered.name() } else { outcome.name() }
}
