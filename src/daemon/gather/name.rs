//! Gathers what `portolan explain` tells of a DNS name. It goes through a search list as a pod's resolver does.

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use hickory_proto::rr::RecordType;
use portolan_common::cache::View;
use portolan_common::config::Config;
use portolan_common::model::{DnsPolicy, Family, Pod, Resolver};
use portolan_dnsd::{Error, Outcome, Server, TraceStep, Traced};

use super::status::StatusSources;
use crate::admin::report::{NameExplanation, Step, TracedQuery};
use crate::daemon::state::DnsBinding;

/// The kubelet's for cluster DNS, and that of resolvers.
const CLUSTER_NDOTS: u8 = 5;
const DEFAULT_NDOTS: u8 = 1;
/// After this, no further name of a search is asked.
const DEADLINE: Duration = Duration::from_secs(8);

struct Asker {
    words: String,
    client: IpAddr,
    namespace: String,
    resolver: Resolver,
    notes: Vec<String>,
}

pub async fn name(
    name: String,
    (pod, from): (Option<&str>, Option<IpAddr>),
    kind: Option<String>,
    sources: &StatusSources,
) -> anyhow::Result<NameExplanation> {
    let server = sources.dns_server()?;
    let kind = kind.map(|text| {
        text.to_uppercase().parse::<RecordType>().ok().with_context(|| format!("{text:?} is no record type"))
    });
    let (kind, config, view) = (kind.transpose()?, sources.published.config.get(), sources.view.load().clone());
    let Asker { words, client, namespace, resolver, mut notes } = asker(pod, from, &config, &view, sources).await?;

    let (domain, name) = (config.dns.cluster_domain.to_string(), name.to_lowercase());
    let node_search = tokio::task::spawn_blocking({
        let config = config.clone();
        move || Server::node_search(&config)
    });
    let node_search: Vec<_> = node_search.await?.iter().map(ToString::to_string).collect();
    let (mut search, ndots) = search_list(&resolver, &namespace, &domain, &node_search);
    if name.ends_with('.') || (pod.is_none() && name.ends_with(&format!(".{domain}"))) {
        search.clear();
    }

    let (tracer, started, mut queries) = (server.tracer(), Instant::now(), Vec::new());
    'search: for candidate in candidates(&name, &search, ndots) {
        for kind in kind.map_or(vec![RecordType::A, RecordType::AAAA], |kind| vec![kind]) {
            let traced = match tracer.ask(&view, client, &candidate, kind).await {
                // A resolver passes over a name that its suffix makes too long.
                Err(Error::NoName(_)) if candidate.trim_end_matches('.') != name.trim_end_matches('.') => break,
                traced => traced?,
            };
            let outcome = traced.outcome;
            queries.push(report(&candidate, kind, traced));
            match outcome {
                Some(Outcome::NoData) => {}
                Some(Outcome::NxDomain) => break,
                _ => break 'search,
            }
        }
        if started.elapsed() > DEADLINE {
            notes.push("the upstreams are so slow that the rest of the search was not tried".into());
            break;
        }
    }
    ensure!(!queries.is_empty(), "{name:?} is no DNS name");
    notes.extend(
        server
            .held_back()
            .iter()
            .filter(|it| it.client == client)
            .map(|it| format!("DNS holds this client back: {it}")),
    );
    let declined = sources.published.dns.get().declined;
    notes.extend(declined.map(|why| format!("pods do not get these answers, since DNS is left to its pods: {why}")));
    Ok(NameExplanation { name, asker: words, client, search, ndots, queries, notes })
}

async fn asker(
    pod: Option<&str>,
    from: Option<IpAddr>,
    config: &Config,
    view: &View,
    sources: &StatusSources,
) -> anyhow::Result<Asker> {
    let family = DnsBinding::find(&config.dns, view).addresses.first().map_or(Family::V4, |it| Family::of(*it));
    let usual = |namespace: &str| Asker {
        words: format!("a pod in the namespace {}", namespace.escape_debug()),
        client: from.unwrap_or_else(|| stand_in(family, config, view)),
        namespace: namespace.into(),
        resolver: Resolver::default(),
        notes: Vec::new(),
    };
    let text = match (pod, from) {
        (None, None) => return Ok(usual("default")),
        (None, Some(client)) => {
            return Ok(sources
                .pods
                .listed()
                .await
                .sender(client)
                .map_or_else(|| usual("default"), |pod| of_pod(pod, client)));
        }
        (Some(text), _) => text,
    };
    let (namespace, _) = text.split_once('/').context("--pod takes NAMESPACE/NAME. For an address, use --from")?;
    let pods = sources.pods.listed().await;
    if let Some(gap) = pods.gap() {
        let unknown =
            if from.is_some() { "dnsConfig is" } else { "address, which --from gives, and its dnsConfig are" };
        return Ok(Asker { notes: vec![format!("the pod's {unknown} not known, since {gap}")], ..usual(namespace) });
    }
    let pod = pods.named(text)?;
    let own = pod.addresses.iter().find(|it| Family::of(**it) == family).or(pod.addresses.first());
    Ok(of_pod(pod, from.or(own.copied()).context("the pod has no address")?))
}

fn of_pod(pod: &Pod, client: IpAddr) -> Asker {
    let notes = [
        (
            pod.resolver.policy == DnsPolicy::Default,
            "its dnsPolicy sends its queries to the node's resolvers, and not here",
        ),
        (
            pod.resolver.policy == DnsPolicy::None,
            "its dnsPolicy is None, so it asks here only if its dnsConfig says so",
        ),
        (
            pod.resolver.is_overridden,
            "a container has its own resolv.conf, LOCALDOMAIN or RES_OPTIONS, and may search otherwise",
        ),
    ];
    let notes = notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.into()).collect();
    Asker {
        words: format!("the pod {pod}"),
        client,
        namespace: pod.namespace.to_string(),
        resolver: pod.resolver.clone(),
        notes,
    }
}

/// The first address of the pods' range, which is no pod's.
fn stand_in(family: Family, config: &Config, view: &View) -> IpAddr {
    let ranges = view.node().into_iter().flat_map(|node| &node.pod_cidrs).chain(&config.proxy.cluster_cidrs);
    let mut addresses =
        ranges.map(|range| range.network()).chain(view.node().into_iter().flat_map(|it| it.addresses.clone()));
    addresses.find(|address| Family::of(*address) == family).unwrap_or(Ipv4Addr::LOCALHOST.into())
}

/// As the kubelet writes it, with its `ndots`.
fn search_list(resolver: &Resolver, namespace: &str, domain: &str, of_node: &[String]) -> (Vec<String>, u8) {
    let of_cluster = [format!("{namespace}.svc.{domain}"), format!("svc.{domain}"), domain.to_owned()];
    let (inherited, ndots) = match resolver.policy {
        DnsPolicy::ClusterFirst => ([&of_cluster[..], of_node].concat(), CLUSTER_NDOTS),
        DnsPolicy::Default => (of_node.to_vec(), DEFAULT_NDOTS),
        DnsPolicy::None => (Vec::new(), DEFAULT_NDOTS),
    };
    let mut search = Vec::new();
    for suffix in inherited.iter().map(String::as_str).chain(resolver.searches.iter().map(|it| &**it)) {
        let suffix = suffix.trim_end_matches('.').escape_debug().to_string();
        search.extend((!suffix.is_empty() && !search.contains(&suffix)).then_some(suffix));
    }
    (search, resolver.ndots.unwrap_or(ndots))
}

/// In glibc's order.
fn candidates(name: &str, search: &[String], ndots: u8) -> Vec<String> {
    let mut all: Vec<_> = search.iter().map(|suffix| format!("{name}.{suffix}.")).collect();
    let position = if name.matches('.').count() >= ndots.into() { 0 } else { all.len() };
    all.insert(position, format!("{}.", name.strip_suffix('.').unwrap_or(name)));
    all
}

fn report(name: &str, kind: RecordType, Traced { steps, outcome, records, .. }: Traced) -> TracedQuery {
    TracedQuery {
        name: name.into(),
        r#type: kind.to_string(),
        steps: steps.into_iter().map(|TraceStep { name, setting, text }| Step { name, setting, text }).collect(),
        result: outcome.map_or("DROPPED", Outcome::name).into(),
        records,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_tried_in_the_order_of_the_pods_resolver() {
        let own = |policy, ndots| Resolver {
            policy,
            ndots,
            searches: ["own.".into(), "node".into()].into(),
            is_overridden: false,
        };
        for (resolver, expected) in [
            (Resolver::default(), "a.b.shop.svc.k. a.b.svc.k. a.b.k. a.b.node. a.b."),
            (own(DnsPolicy::ClusterFirst, Some(1)), "a.b. a.b.shop.svc.k. a.b.svc.k. a.b.k. a.b.node. a.b.own."),
            (own(DnsPolicy::Default, Some(2)), "a.b.node. a.b.own. a.b."),
            (own(DnsPolicy::None, None), "a.b. a.b.own. a.b.node."),
        ] {
            let (search, ndots) = search_list(&resolver, "shop", "k", &["node".into()]);
            assert_eq!(candidates("a.b", &search, ndots).join(" "), expected);
        }
    }
}
