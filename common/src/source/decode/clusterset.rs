//! Decodes a ServiceImport, and the EndpointSlices that belong to one.

use std::sync::Arc;

use serde::Deserialize;
use smallvec::SmallVec;

use super::slice::{Port, ports};
use super::{Aside, Metadata, Problems, Text, from_json, list, slice, text};
use crate::model::{ServiceKey, ServicePort, ServiceSpec, Slice, Target, TrafficPolicy};

pub(in crate::source) const GROUP: &str = "multicluster.x-k8s.io";
/// The label that names a slice's ServiceImport.
pub(in crate::source) const IMPORT_LABEL: &str = "multicluster.kubernetes.io/service-name";

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Wire<'a> {
    metadata: Metadata<'a>,
    spec: Spec<'a>,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Spec<'a> {
    r#type: Option<Text<'a>>,
    ips: Option<Vec<Text<'a>>>,
    ports: Option<Vec<Port<'a>>>,
}

/// One whose controller has given it no address yet has no name yet.
pub(in crate::source) fn import(json: &str) -> Aside<Arc<ServiceSpec>> {
    Aside::new(json, from_json(json).ok().and_then(as_service).map(Arc::new))
}

pub(in crate::source) fn slice(json: &str) -> Aside<Arc<Slice>> {
    Aside::new(json, slice::of_import(json).map(Arc::new))
}

fn as_service(Wire { metadata, spec }: Wire) -> Option<ServiceSpec> {
    let mut problems = Problems::default();
    let addresses = list(&spec.ips).iter().filter_map(|address| problems.address("ip", &address.0));
    let target = match text(&spec.r#type) {
        Some("Headless") => Target::Headless,
        _ => Target::ClusterIps(Some(addresses.collect()).filter(|all: &SmallVec<_>| !all.is_empty())?),
    };
    let ports = ports(list(&spec.ports), &mut problems).into_iter();
    Some(ServiceSpec {
        key: ServiceKey::new(metadata.namespace(), metadata.name())?,
        created: 0,
        target,
        ports: ports
            .map(|it| ServicePort { name: it.name, protocol: it.protocol, port: it.port, node_port: None })
            .collect(),
        internal_policy: TrafficPolicy::Cluster,
        affinity: None,
        other_proxy: true,
        labelled_as_dns: false,
        scheduler: None,
        failover: false,
        exposure: None,
    })
}
