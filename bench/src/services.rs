//! The Services that a workload asks about, and reading them from a cluster.

use std::collections::HashMap;
use std::net::IpAddr;

use anyhow::Context;
use serde::Deserialize;

use crate::api::{Api, services_in};

pub struct ServiceName {
    pub namespace: String,
    pub name: String,
    pub headless: bool,
    /// The ClusterIPs, or the ready endpoints of a headless Service.
    pub addresses: Vec<IpAddr>,
    pub ports: Vec<Port>,
}

#[derive(Deserialize)]
pub struct Port {
    #[serde(default)]
    pub name: String,
    pub protocol: String,
    pub port: u16,
}

#[derive(Deserialize)]
struct Metadata {
    namespace: String,
    name: String,
    #[serde(default)]
    labels: HashMap<String, String>,
}

#[derive(Deserialize)]
struct Service {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Deserialize)]
struct Spec {
    #[serde(default, rename = "clusterIPs")]
    cluster_ips: Vec<String>,
    #[serde(default)]
    ports: Vec<Port>,
}

#[derive(Deserialize)]
struct Slice {
    metadata: Metadata,
    endpoints: Option<Vec<Endpoint>>,
}

#[derive(Deserialize)]
struct Endpoint {
    addresses: Vec<String>,
    #[serde(default)]
    conditions: HashMap<String, Option<bool>>,
}

/// A Service's first ClusterIP, and its ports. It lists, which is the right that the workloads need too.
pub fn cluster_ip(api: &Api, namespace: &str, name: &str) -> anyhow::Result<(IpAddr, Vec<Port>)> {
    let services: Vec<Service> = api.list(&services_in(namespace))?;
    let service = services.into_iter().find(|service| service.metadata.name == name);
    let Spec { cluster_ips, ports } = service.context("the cluster has no such Service")?.spec;
    let address = cluster_ips.first().and_then(|address| address.parse().ok());
    Ok((address.context("it has no ClusterIP, so no proxy serves it")?, ports))
}

/// Every Service that has an address.
pub fn from_cluster(api: &Api) -> anyhow::Result<Vec<ServiceName>> {
    let parsed = |texts: &[String]| -> Vec<IpAddr> { texts.iter().filter_map(|text| text.parse().ok()).collect() };
    let mut ready: HashMap<_, Vec<IpAddr>> = HashMap::new();
    for Slice { mut metadata, endpoints } in api.list("/apis/discovery.k8s.io/v1/endpointslices")? {
        let Some(service) = metadata.labels.remove("kubernetes.io/service-name") else { continue };
        let endpoints = endpoints.iter().flatten().filter(|it| it.conditions.get("ready") != Some(&Some(false)));
        ready.entry((metadata.namespace, service)).or_default().extend(endpoints.flat_map(|it| parsed(&it.addresses)));
    }
    let named = |Service { metadata: Metadata { namespace, name, .. }, spec }| {
        let headless = spec.cluster_ips == ["None"];
        let addresses =
            if headless { ready.remove(&(namespace.clone(), name.clone()))? } else { parsed(&spec.cluster_ips) };
        (!addresses.is_empty()).then_some(ServiceName { namespace, name, headless, addresses, ports: spec.ports })
    };
    Ok(api.list("/api/v1/services")?.into_iter().filter_map(named).collect())
}
