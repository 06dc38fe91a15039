//! Gathers what `portolan explain` tells of an address or a port.

use std::net::IpAddr;
use std::sync::Arc;

use futures_util::future::join_all;
use portolan_common::cache::View;
use portolan_common::model::{Service, ServiceKey};

use super::explanation::{explanation, pod_names};
use super::status::StatusSources;
use crate::admin::history;
use crate::admin::report::{AddressExplanation, Place, Role, RoleKind, listed};

const MAX_ROLES: usize = 100;
const SERVICES_EXPLAINED: usize = 3;
const CHANGES_SHOWN: usize = 5;

pub async fn address(place: Place, sources: &StatusSources) -> anyhow::Result<AddressExplanation> {
    let view = sources.inspector.reconciler.latest_view().await?;
    anyhow::ensure!(view.is_synced(), "the cache is not synced yet: `portolan status` says what it waits for");
    let mut roles = in_services(place, &view);
    let mut keys = Vec::<ServiceKey>::new();
    for key in roles.iter().filter_map(|role| role.service.as_ref()) {
        keys.extend((keys.len() < SERVICES_EXPLAINED && !keys.contains(key)).then(|| key.clone()));
    }
    let (mut notes, mut changes) = (Vec::new(), Vec::new());
    if let Some(ip) = place.ip {
        name_backends(&mut roles, ip, &view, sources).await;
        roles.extend(on_this_node(ip, &view, sources));
        if roles.is_empty() {
            let pods = sources.pods.listed().await;
            let pod = pods.sender(ip).map(ToString::to_string);
            roles.extend(pod.map(|pod| Role {
                summary: format!("the pod {pod} on this node, which is no Service's endpoint"),
                pod: Some(pod),
                ..role(RoleKind::Pod, None, String::new())
            }));
            notes.extend(pods.gap().map(|gap| format!("it may be a pod that no Service selects, but {gap}")));
        }
        if roles.is_empty() {
            notes.splice(..0, range_of(ip, &view, sources));
        }
        if keys.is_empty() {
            let (state_dir, ip) = (sources.state_dir.path().to_owned(), ip.to_string());
            let names_it = move |entry: &history::Entry| entry.service.is_some() && mentions(&entry.text, &ip);
            changes =
                tokio::task::spawn_blocking(move || history::read(&state_dir, names_it)).await?.unwrap_or_default();
            changes.drain(..changes.len().saturating_sub(CHANGES_SHOWN));
        }
    }
    let services =
        join_all(keys.into_iter().map(|key| explanation(key, sources))).await.into_iter().flatten().collect();
    Ok(AddressExplanation { address: place.to_string(), roles, notes, history: changes, services })
}

/// Frontends first.
fn in_services(place: Place, view: &View) -> Vec<Role> {
    let mut roles: Vec<_> = view.services().flat_map(|service| in_service(place, service)).collect();
    // The addresses of other nodes are not known, so any other address may be one of theirs.
    let is_own = place.ip.is_some_and(|ip| view.node().is_some_and(|node| node.addresses.contains(&ip)));
    if !is_own && roles.iter().any(|role| role.kind < RoleKind::NodePort) {
        roles.retain(|role| !matches!(role.kind, RoleKind::NodePort | RoleKind::HealthCheckNodePort));
    }
    roles.sort_by(|a, b| (a.kind, &a.service).cmp(&(b.kind, &b.service)));
    roles.truncate(MAX_ROLES);
    roles
}

fn in_service(Place { ip, port }: Place, service: &Service) -> Vec<Role> {
    let (spec, key, mut roles) = (&service.spec, &service.spec.key, Vec::new());
    let mut add = |kind, summary| roles.push(role(kind, Some(key), summary));
    let unless_served = |ports: Vec<u16>| match port.filter(|port| !ports.contains(port)) {
        Some(port) => format!(", but {port} is none of its ports: {}", listed(ports)),
        None => String::new(),
    };
    let mut frontends = vec![(RoleKind::ClusterIp, "the ClusterIP", spec.cluster_ips())];
    if let Some(exposure) = &spec.exposure {
        frontends.push((RoleKind::LoadBalancer, "a load balancer's address", &exposure.load_balancer_ips));
        frontends.push((RoleKind::LoadBalancer, "the address of a load balancer in Proxy mode", &exposure.proxy_ips));
        frontends.push((RoleKind::ExternalIp, "an external IP", &exposure.external_ips));
        if port.is_some() && exposure.health_check_port == port {
            add(RoleKind::HealthCheckNodePort, format!("the healthCheckNodePort of Service {key}"));
        }
    }
    for (kind, words, _) in frontends.into_iter().filter(|(.., addresses)| ip.is_some_and(|ip| addresses.contains(&ip)))
    {
        let mut ports: Vec<_> = spec.ports.iter().map(|it| it.port).collect();
        ports.dedup();
        add(kind, format!("{words} of Service {key}{}", unless_served(ports)));
    }
    if let Some(own) = spec.ports.iter().find(|it| port.is_some() && it.node_port == port) {
        let on = if ip.is_some() { ", if the address is a node's" } else { "" };
        add(RoleKind::NodePort, format!("the NodePort for port {} of Service {key}{on}", own.port));
    }
    let mut endpoints = service.slices.iter().flat_map(|slice| slice.endpoints.iter().map(move |it| (slice, it)));
    if let Some((slice, endpoint)) = ip.and_then(|ip| endpoints.find(|(_, it)| it.addresses().any(|it| it == ip))) {
        let state = match (endpoint.ready, endpoint.terminating) {
            (true, _) => "a ready backend",
            (false, true) => "a terminating backend",
            (false, false) => "an unready backend",
        };
        let mut ports: Vec<_> = slice.ports.iter().map(|it| it.port).collect();
        ports.dedup();
        add(RoleKind::Backend, format!("{state} of Service {key}{}", unless_served(ports)));
    }
    roles
}

/// An address is one pod's, whichever Service lists it.
async fn name_backends(roles: &mut [Role], ip: IpAddr, view: &View, sources: &StatusSources) {
    let mut backends = roles.iter_mut().filter(|role| role.kind == RoleKind::Backend).take(SERVICES_EXPLAINED);
    let lookups = backends.by_ref().map(async |role| {
        let service: &Arc<Service> = view.service(role.service.as_ref()?)?;
        let name = pod_names(&sources.source, service).await.ok()?.remove(&ip)?;
        let pod = format!("{}/{}", service.spec.key.namespace(), name.escape_debug());
        (role.summary, role.pod) = (format!("the pod {pod}, {}", role.summary), Some(pod));
        Some(())
    });
    join_all(lookups.collect::<Vec<_>>()).await;
}

fn on_this_node(
    ip: IpAddr,
    view: &View,
    StatusSources { node_name, published, lookout, .. }: &StatusSources,
) -> Vec<Role> {
    let mut roles = Vec::new();
    if view.node().is_some_and(|node| node.addresses.contains(&ip)) {
        roles.push(role(RoleKind::Node, None, format!("an address of the node {}", node_name.escape_debug())));
    }
    if published.dns.get().addresses.iter().any(|address| address.ip() == ip) {
        roles.push(role(RoleKind::Dns, None, "an address on which Portolan answers DNS".into()));
    }
    for upstream in lookout.upstreams().into_iter().filter(|upstream| upstream.address.ip() == ip) {
        let state = if upstream.down || upstream.looping { ", which does not work" } else { "" };
        roles.push(role(RoleKind::Upstream, None, format!("a DNS upstream for the zone {}{state}", upstream.zone)));
    }
    roles
}

fn range_of(ip: IpAddr, view: &View, sources: &StatusSources) -> Option<String> {
    let config = sources.published.config.get();
    let ranges = [
        (view.service_cidrs(), "the Service range", "so its Service has been deleted, or never existed"),
        (view.node().map_or(&[][..], |node| &node.pod_cidrs), "this node's pod range", "so its pod may have ended"),
        (&config.proxy.cluster_cidrs, "the pod range", "so its pod has ended, or no Service selects it"),
    ];
    ranges.into_iter().find_map(|(ranges, name, guess)| {
        ranges.iter().find(|range| range.contains(&ip)).map(|range| format!("it is in {name} {range}, {guess}"))
    })
}

fn role(kind: RoleKind, service: Option<&ServiceKey>, summary: String) -> Role {
    Role { kind, service: service.cloned(), pod: None, summary }
}

/// Alone, or with a port.
fn mentions(text: &str, ip: &str) -> bool {
    let mut words = text.split([' ', ',', ';', '[', ']']).map(|word| word.trim_end_matches('.'));
    words.any(|word| word == ip || (ip.contains('.') && word.split_once(':').is_some_and(|(host, _)| host == ip)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_not_found_inside_a_longer_one() {
        let text = "added 10.0.0.12, fd00::12; 10.0.0.3:80 and [fd00::3]:80 are ejected. It was: 10.0.0.4.";
        let found = ["10.0.0.12", "fd00::12", "10.0.0.3", "fd00::3", "10.0.0.4", "10.0.0.1", "fd00::1"]
            .map(|it| mentions(text, it));
        assert_eq!(found, [true, true, true, true, true, false, false]);
    }
}
