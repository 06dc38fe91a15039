//! Decodes an EndpointSlice.

use std::sync::Arc;

use serde::Deserialize;

use super::{Encoded, Metadata, Problems, Scope, Text, from_json, list, text};
use crate::model::{Body, Endpoint, EndpointDetails, Family, Locality, ServiceKey, Slice, SlicePort, is_dns_label};
use crate::source::protobuf::message;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Wire<'a> {
    metadata: Metadata<'a>,
    address_type: Option<Text<'a>>,
    ports: Option<Vec<Port<'a>>>,
    endpoints: Option<Vec<WireEndpoint<'a>>>,
}

#[derive(Default, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub(super) struct Port<'a> {
    pub(super) name: Option<Text<'a>>,
    pub(super) protocol: Option<Text<'a>>,
    pub(super) port: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct WireEndpoint<'a> {
    addresses: Option<Vec<Text<'a>>>,
    conditions: Option<Conditions>,
    hostname: Option<Text<'a>>,
    node_name: Option<Text<'a>>,
    target_ref: Option<Reference<'a>>,
    hints: Option<Hints<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub(super) struct Reference<'a> {
    name: Option<Text<'a>>,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Conditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Hints<'a> {
    for_zones: Option<Vec<Hint<'a>>>,
    for_nodes: Option<Vec<Hint<'a>>>,
}

#[derive(Default, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Hint<'a> {
    name: Option<Text<'a>>,
}

message! {
    Wire<'a> { 1 => metadata, 2 => endpoints, 3 => ports, 4 => address_type }
    Port<'a> { 1 => name, 2 => protocol, 3 => port }
    WireEndpoint<'a> { 1 => addresses, 2 => conditions, 3 => hostname, 4 => target_ref, 6 => node_name, 8 => hints }
    Reference<'a> { 3 => name }
    Conditions { 1 => ready, 2 => serving, 3 => terminating }
    Hints<'a> { 1 => for_zones, 2 => for_nodes }
    Hint<'a> { 1 => name }
}

pub(super) fn decode<'a>(
    object: Encoded<'a>,
    scope: Scope<'_>,
    problems: &mut Problems,
) -> serde_json::Result<(Metadata<'a>, Body)> {
    let wire: Wire = object.decode()?;
    let labels = wire.metadata.labels.as_ref();
    let owner = labels.and_then(|labels| text(&labels.service_name));
    // Other controllers keep slices of their own. One written by hand has most likely lost its label.
    if owner.is_none() && wire.metadata.resource_version.is_none() && labels.is_none_or(|it| it.import_name.is_none()) {
        problems.note(format_args!("it is not used: no kubernetes.io/service-name label names its Service"));
    }
    let slice = owner.and_then(|owner| slice(&wire, owner, scope, problems));
    Ok((wire.metadata, slice.map_or(Body::Unused, |slice| Body::Slice(Arc::new(slice)))))
}

/// The slice as one of the ServiceImport that its label names.
pub(super) fn of_import(json: &str) -> Option<Slice> {
    let wire: Wire = from_json(json).ok()?;
    let labels = wire.metadata.labels.as_ref()?;
    // A cluster's id may be two labels (KEP-1645).
    let cluster = text(&labels.source_cluster).map(str::to_ascii_lowercase);
    let source_cluster = cluster.filter(|id| id.split('.').count() <= 2 && id.split('.').all(is_dns_label));
    let slice = slice(&wire, text(&labels.import_name)?, Scope::whole(""), &mut Problems::default())?;
    Some(Slice { source_cluster: source_cluster.map(Into::into), ..slice })
}

fn slice(wire: &Wire, owner: &str, scope: Scope<'_>, problems: &mut Problems) -> Option<Slice> {
    let Some(service) = ServiceKey::new(wire.metadata.namespace(), owner) else {
        problems.note(format_args!("it is not used: no Service can be called {owner:?} in its namespace"));
        return None;
    };
    let family = match text(&wire.address_type).unwrap_or_default() {
        "IPv4" => Family::V4,
        "IPv6" => Family::V6,
        other => {
            problems.note(format_args!("it is not used: its addressType is {other:?}, not IPv4 or IPv6"));
            return None;
        }
    };
    let ports = ports(list(&wire.ports), problems);
    let mut endpoints = Vec::with_capacity(list(&wire.endpoints).len());
    endpoints.extend(list(&wire.endpoints).iter().filter_map(|wire| endpoint(wire, family, scope, problems)));
    let name = wire.metadata.name().into();
    Some(Slice { name, service, family, ports, endpoints: endpoints.into(), source_cluster: None })
}

/// A port without a number means all ports, which no proxy serves.
pub(super) fn ports<'a>(wire: impl IntoIterator<Item = &'a Port<'a>>, problems: &mut Problems) -> Box<[SlicePort]> {
    let port = |wire: &Port| {
        let (protocol, port) = problems.port(&wire.protocol, wire.port.filter(|port| *port != 0)?)?;
        Some(SlicePort { name: text(&wire.name).unwrap_or_default().into(), protocol, port })
    };
    wire.into_iter().filter_map(port).collect()
}

fn endpoint(wire: &WireEndpoint, family: Family, scope: Scope<'_>, problems: &mut Problems) -> Option<Endpoint> {
    let mut addresses = list(&wire.addresses).iter().filter_map(|Text(text)| {
        let address = problems.address("address", text)?;
        if Family::of(address) != family {
            problems.note(format_args!("address {address} is left out: the slice is for {family}"));
            return None;
        }
        Some(address)
    });
    let address = addresses.next()?;
    let more_addresses = addresses.collect();

    let hostname = text(&wire.hostname).filter(|hostname| {
        if !is_dns_label(hostname) {
            problems.note(format_args!("hostname {hostname:?} is left out: it is not a lower-case DNS label"));
        }
        is_dns_label(hostname)
    });
    let (zones, nodes) =
        wire.hints.as_ref().map(|hints| (list(&hints.for_zones), list(&hints.for_nodes))).unwrap_or_default();
    let details = EndpointDetails {
        hostname: hostname.map(Into::into),
        pod_name: pod_name(&wire.target_ref, scope),
        more_addresses,
        zone_hints: zones.iter().filter_map(|hint| text(&hint.name)).map(Into::into).collect(),
    };
    let conditions = wire.conditions.unwrap_or_default();
    Some(Endpoint {
        address,
        ready: conditions.ready.unwrap_or(true),
        serving: conditions.serving.unwrap_or(true),
        terminating: conditions.terminating.unwrap_or(false),
        node: locality(text(&wire.node_name), scope.node_name),
        node_hint: locality(nodes.iter().filter_map(|hint| text(&hint.name)), scope.node_name),
        details: (details != EndpointDetails::default()).then(|| Box::new(details)),
    })
}

pub(super) fn pod_name(target: &Option<Reference>, scope: Scope<'_>) -> Option<Box<str>> {
    text(&target.as_ref().filter(|_| scope.pod_names)?.name).filter(|name| is_dns_label(name)).map(Into::into)
}

pub(super) fn locality<'a>(names: impl IntoIterator<Item = &'a str>, node_name: &str) -> Locality {
    let place = |name| if name == node_name { Locality::Here } else { Locality::Elsewhere };
    names.into_iter().map(place).min().unwrap_or(Locality::Unstated)
}
