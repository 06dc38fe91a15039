//! Decodes a Service, filling in the defaults that an API server would, since manifests may lack them.

use std::net::IpAddr;
use std::sync::Arc;

use serde::Deserialize;
use smallvec::SmallVec;

use super::{Encoded, Metadata, Problems, Text, list, text, timestamp};
use crate::model::{Body, Exposure, ServiceKey, ServicePort, ServiceSpec, Target, TrafficPolicy, is_dns_label};
use crate::source::protobuf::message;

const DEFAULT_AFFINITY_SECONDS: i64 = 10_800;
const MAX_AFFINITY_SECONDS: u32 = 86_400;
const MAX_NAME: usize = 253;

#[derive(Default, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Wire<'a> {
    metadata: Metadata<'a>,
    spec: Option<Spec<'a>>,
    status: Option<Status<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Spec<'a> {
    r#type: Option<Text<'a>>,
    #[serde(rename = "clusterIP")]
    cluster_ip: Option<Text<'a>>,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Option<Vec<Text<'a>>>,
    external_name: Option<Text<'a>>,
    ports: Option<Vec<Port<'a>>>,
    internal_traffic_policy: Option<Text<'a>>,
    external_traffic_policy: Option<Text<'a>>,
    session_affinity: Option<Text<'a>>,
    session_affinity_config: Option<AffinityConfig>,
    #[serde(rename = "externalIPs")]
    external_ips: Option<Vec<Text<'a>>>,
    load_balancer_source_ranges: Option<Vec<Text<'a>>>,
    health_check_node_port: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Port<'a> {
    name: Option<Text<'a>>,
    protocol: Option<Text<'a>>,
    port: Option<i64>,
    node_port: Option<i64>,
}

#[derive(Default, Deserialize)]
struct AffinityConfig {
    #[serde(rename = "clientIP")]
    client_ip: Option<ClientIp>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClientIp {
    timeout_seconds: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Status<'a> {
    load_balancer: Option<LoadBalancer<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct LoadBalancer<'a> {
    ingress: Option<Vec<Ingress<'a>>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Ingress<'a> {
    ip: Option<Text<'a>>,
    hostname: Option<Text<'a>>,
    ip_mode: Option<Text<'a>>,
}

message! {
    Wire<'a> { 1 => metadata, 2 => spec, 3 => status }
    Spec<'a> {
        1 => ports, 3 => cluster_ip, 4 => r#type, 5 => external_ips, 7 => session_affinity,
        9 => load_balancer_source_ranges, 10 => external_name, 11 => external_traffic_policy,
        12 => health_check_node_port, 14 => session_affinity_config, 18 => cluster_ips, 22 => internal_traffic_policy,
    }
    Port<'a> { 1 => name, 2 => protocol, 3 => port, 5 => node_port }
    AffinityConfig { 1 => client_ip }
    ClientIp { 1 => timeout_seconds }
    Status<'a> { 1 => load_balancer }
    LoadBalancer<'a> { 1 => ingress }
    Ingress<'a> { 1 => ip, 2 => hostname, 3 => ip_mode }
}

pub(super) fn decode<'a>(object: Encoded<'a>, problems: &mut Problems) -> serde_json::Result<(Metadata<'a>, Body)> {
    let Wire { metadata, spec, status } = object.decode()?;
    let ingress = status.and_then(|status| status.load_balancer?.ingress);
    let spec = service(&metadata, &spec.unwrap_or_default(), list(&ingress), problems);
    Ok((metadata, spec.map_or(Body::Unused, |spec| Body::Service(Arc::new(spec)))))
}

fn service(metadata: &Metadata, spec: &Spec, ingress: &[Ingress], problems: &mut Problems) -> Option<ServiceSpec> {
    let Some(key) = ServiceKey::new(metadata.namespace(), metadata.name()) else {
        problems.note(format_args!("it is not served: its name and namespace must be lower-case DNS labels"));
        return None;
    };
    let types = ["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"];
    let target = match choice("type", &spec.r#type, &types, problems) {
        "ExternalName" => external_name(spec, problems)?,
        _ => cluster_ips(spec, problems)?,
    };
    let ports = ports(spec, problems);
    let exposure = exposure(spec, ingress, problems);
    Some(ServiceSpec {
        key,
        created: timestamp(&metadata.creation_timestamp).unwrap_or(metadata.created.seconds),
        target,
        ports,
        internal_policy: policy("internalTrafficPolicy", &spec.internal_traffic_policy, problems),
        affinity: affinity(spec, problems),
        other_proxy: metadata.labels.as_ref().is_some_and(|labels| labels.proxy_name.is_some()),
        labelled_as_dns: metadata.labels.as_ref().is_some_and(|labels| text(&labels.app) == Some("kube-dns")),
        scheduler: metadata.annotations.as_ref().and_then(|annotations| text(&annotations.scheduler)).map(Into::into),
        failover: metadata.annotations.as_ref().is_none_or(|annotations| {
            choice("the annotation portolan/failover:", &annotations.failover, &["true", "false"], problems) == "true"
        }),
        exposure: (exposure != Exposure::default()).then(|| Box::new(exposure)),
    })
}

/// One of the `known` values, of which the first is the default. A newer API server may send others.
fn choice(field: &str, value: &Option<Text>, known: &[&'static str], problems: &mut Problems) -> &'static str {
    let Some(value) = text(value) else { return known[0] };
    known.iter().copied().find(|known| *known == value).unwrap_or_else(|| {
        problems.note(format_args!("{field} {value:?} is unknown, and is taken as {}", known[0]));
        known[0]
    })
}

fn policy(field: &str, value: &Option<Text>, problems: &mut Problems) -> TrafficPolicy {
    match choice(field, value, &["Cluster", "Local"], problems) {
        "Local" => TrafficPolicy::Local,
        _ => TrafficPolicy::Cluster,
    }
}

fn external_name(spec: &Spec, problems: &mut Problems) -> Option<Target> {
    let written = text(&spec.external_name).unwrap_or_default();
    let name = host_name(written);
    if name.is_none() {
        problems.note(format_args!("it is not served: externalName {written:?} is not a DNS name"));
    }
    name.map(Target::ExternalName)
}

fn host_name(written: &str) -> Option<Box<str>> {
    let name = written.strip_suffix('.').unwrap_or(written).to_ascii_lowercase();
    (name.len() <= MAX_NAME && name.split('.').all(is_dns_label)).then(|| name.into())
}

fn cluster_ips(spec: &Spec, problems: &mut Problems) -> Option<Target> {
    let written = Some(list(&spec.cluster_ips)).filter(|all| !all.is_empty()).unwrap_or(spec.cluster_ip.as_slice());
    let mut addresses = SmallVec::<[IpAddr; 2]>::new();
    for Text(text) in written.iter().filter(|text| !text.0.is_empty()) {
        if text == "None" {
            return Some(Target::Headless);
        }
        match problems.address("clusterIP", text) {
            Some(address) if addresses.iter().any(|other| other.is_ipv4() == address.is_ipv4()) => {
                problems.note(format_args!("clusterIP {address} is left out: it is the second of its family"));
            }
            address => addresses.extend(address),
        }
    }
    if addresses.is_empty() {
        problems.note(format_args!("it is not served: set spec.clusterIP to an address, or to None for headless"));
        return None;
    }
    Some(Target::ClusterIps(addresses))
}

fn ports(spec: &Spec, problems: &mut Problems) -> Box<[ServicePort]> {
    let mut seen = foldhash::HashSet::default();
    let decode = |wire: &Port| {
        let (protocol, port) = problems.port(&wire.protocol, wire.port.unwrap_or(0))?;
        if !seen.insert((protocol, port)) {
            problems.note(format_args!("port {port}/{protocol} is listed twice, and the first is served"));
            return None;
        }
        let node_port =
            wire.node_port.filter(|port| *port != 0).and_then(|port| problems.port_number("nodePort", port));
        Some(ServicePort { name: text(&wire.name).unwrap_or_default().into(), protocol, port, node_port })
    };
    list(&spec.ports).iter().filter_map(decode).collect()
}

fn affinity(spec: &Spec, problems: &mut Problems) -> Option<u32> {
    if choice("sessionAffinity", &spec.session_affinity, &["None", "ClientIP"], problems) != "ClientIP" {
        return None;
    }
    let config = spec.session_affinity_config.as_ref().and_then(|config| config.client_ip.as_ref());
    let asked = config.and_then(|config| config.timeout_seconds).unwrap_or(DEFAULT_AFFINITY_SECONDS);
    let seconds = u32::try_from(asked.max(1)).unwrap_or(u32::MAX).min(MAX_AFFINITY_SECONDS);
    if i64::from(seconds) != asked {
        problems.note(format_args!("the affinity timeout {asked} is out of range, and is taken as {seconds}"));
    }
    Some(seconds)
}

fn exposure(spec: &Spec, ingress: &[Ingress], problems: &mut Problems) -> Exposure {
    let policy = policy("externalTrafficPolicy", &spec.external_traffic_policy, problems);
    let external_ips = list(&spec.external_ips).iter().filter_map(|ip| problems.address("externalIP", &ip.0)).collect();
    if text(&spec.r#type) != Some("LoadBalancer") {
        return Exposure { policy, external_ips, ..Exposure::default() };
    }
    let (mut load_balancer_ips, mut proxy_ips) = (Vec::new(), Vec::new());
    for ingress in ingress {
        let is_vip = choice("ipMode", &ingress.ip_mode, &["VIP", "Proxy"], problems) == "VIP";
        let address = text(&ingress.ip).and_then(|address| problems.address("load balancer address", address));
        (if is_vip { &mut load_balancer_ips } else { &mut proxy_ips }).extend(address);
    }
    let mut hostnames = ingress.iter().filter(|it| text(&it.ip).is_none()).filter_map(|it| text(&it.hostname));
    let ranges = list(&spec.load_balancer_source_ranges);
    let health_check_port = spec.health_check_node_port.filter(|port| *port != 0 && policy == TrafficPolicy::Local);
    Exposure {
        policy,
        external_ips,
        load_balancer_ips,
        proxy_ips,
        load_balancer_hostname: hostnames.find_map(host_name),
        source_ranges: (!ranges.is_empty()).then(|| problems.ranges("source range", ranges)),
        health_check_port: health_check_port.and_then(|port| problems.port_number("healthCheckNodePort", port)),
    }
}
