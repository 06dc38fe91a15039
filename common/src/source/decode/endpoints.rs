//! Decodes an Endpoints object into the slices that its controller would have written.

use std::sync::Arc;

use serde::Deserialize;

use super::slice::{Port, Reference, locality, pod_name, ports};
use super::{Encoded, Metadata, Problems, Scope, Text, list, text};
use crate::model::{Body, Endpoint, EndpointDetails, Family, Locality, ServiceKey, Slice, is_dns_label};
use crate::source::protobuf::{Decode, Malformed, Value, field, message};

#[derive(Default, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Wire<'a> {
    metadata: Metadata<'a>,
    subsets: Option<Vec<Subset<'a>>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Subset<'a> {
    addresses: Option<Vec<Address<'a>>>,
    not_ready_addresses: Option<Vec<Address<'a>>>,
    ports: Option<Vec<SubsetPort<'a>>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Address<'a> {
    ip: Option<Text<'a>>,
    hostname: Option<Text<'a>>,
    node_name: Option<Text<'a>>,
    target_ref: Option<Reference<'a>>,
}

message! {
    Wire<'a> { 1 => metadata, 2 => subsets }
    Subset<'a> { 1 => addresses, 2 => not_ready_addresses, 3 => ports }
    Address<'a> { 1 => ip, 2 => target_ref, 3 => hostname, 4 => node_name }
}

/// It has the fields of a slice's port, but protobuf numbers them differently.
#[derive(Default, Deserialize)]
#[serde(transparent, bound(deserialize = "'de: 'a"))]
struct SubsetPort<'a>(Port<'a>);

impl<'a> Decode<'a> for SubsetPort<'a> {
    fn merge(&mut self, value: Value<'a>) -> Result<(), Malformed> {
        let mut input = value.bytes()?;
        while !input.is_empty() {
            match field(&mut input)? {
                (1, value) => self.0.name.merge(value)?,
                (2, value) => self.0.port.merge(value)?,
                (3, value) => self.0.protocol.merge(value)?,
                _ => {}
            }
        }
        Ok(())
    }
}

pub(super) fn decode<'a>(
    object: Encoded<'a>,
    scope: Scope<'_>,
    problems: &mut Problems,
) -> serde_json::Result<(Metadata<'a>, Body)> {
    let Wire { metadata, subsets } = object.decode()?;
    // Old leader elections keep their locks in Endpoints that belong to no Service.
    let Some(service) = ServiceKey::new(metadata.namespace(), metadata.name()) else {
        return Ok((metadata, Body::Unused));
    };
    let mut slices = Vec::new();
    for (number, subset) in list(&subsets).iter().enumerate() {
        let ports = ports(list(&subset.ports).iter().map(|port| &port.0), problems);
        let ready = list(&subset.addresses).iter().map(|address| (address, true));
        let all = ready.chain(list(&subset.not_ready_addresses).iter().map(|address| (address, false)));
        let all: Vec<_> = all.filter_map(|(address, ready)| endpoint(address, ready, scope, problems)).collect();
        for family in Family::ALL {
            let endpoints: Box<[_]> = all.iter().filter(|it| Family::of(it.address) == family).cloned().collect();
            if !endpoints.is_empty() {
                let name = format!("Endpoints subset {number}, {family}").into();
                slices.push(Arc::new(Slice {
                    name,
                    service: service.clone(),
                    family,
                    ports: ports.clone(),
                    endpoints,
                    source_cluster: None,
                }));
            }
        }
    }
    Ok((metadata, Body::Endpoints(slices.into())))
}

fn endpoint(wire: &Address, ready: bool, scope: Scope<'_>, problems: &mut Problems) -> Option<Endpoint> {
    let hostname = text(&wire.hostname).filter(|hostname| is_dns_label(hostname)).map(Into::into);
    let details = EndpointDetails { hostname, pod_name: pod_name(&wire.target_ref, scope), ..Default::default() };
    Some(Endpoint {
        address: problems.address("address", text(&wire.ip)?)?,
        ready,
        serving: ready,
        terminating: false,
        node: locality(text(&wire.node_name), scope.node_name),
        node_hint: Locality::Unstated,
        details: (details != EndpointDetails::default()).then(|| Box::new(details)),
    })
}
