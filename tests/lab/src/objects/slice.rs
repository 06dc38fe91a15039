//! EndpointSlices and their endpoints.

use std::net::IpAddr;

use serde::Serialize;
use serde_json::{Value, json};

use super::{Service, field, items, object, push};
use crate::{Family, Protocol};

#[derive(Clone, Debug, Serialize)]
pub struct EndpointSlice(Value);
object!(EndpointSlice);

impl EndpointSlice {
    /// An empty slice named `SERVICE-ipv4` or `SERVICE-ipv6`, with the Service's target ports.
    pub fn new(service: &Service, family: Family) -> Self {
        let (metadata, spec) = (&service.json()["metadata"], &service.json()["spec"]);
        let name = metadata["name"].as_str().expect("a Service has a name");
        let ports = items(&spec["ports"]).iter();
        let ports =
            ports.map(|port| json!({"name": port["name"], "protocol": port["protocol"], "port": port["targetPort"]}));
        let slice = Self(json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"namespace": metadata["namespace"], "name": format!("{name}-{family}").to_lowercase()},
            "addressType": family.to_string(),
            "ports": ports.collect::<Vec<_>>(),
            "endpoints": [],
        }))
        .label("kubernetes.io/service-name", name);
        if spec["clusterIP"] == "None" { slice.label("service.kubernetes.io/headless", "") } else { slice }
    }

    /// Extends its name, so that a Service can have several slices of one family.
    pub fn suffix(self, suffix: &str) -> Self {
        let name = format!("{}-{suffix}", self.0["metadata"]["name"].as_str().unwrap_or_default());
        self.set("metadata.name", name)
    }

    /// Replaces the ports.
    pub fn ports<'a>(self, ports: impl IntoIterator<Item = (&'a str, Protocol, u16)>) -> Self {
        let port = |(name, protocol, port): (&str, Protocol, u16)| json!({"name": name, "protocol": protocol.to_string(), "port": port});
        self.set("ports", ports.into_iter().map(port).collect::<Vec<_>>())
    }

    /// Adds the endpoints that have addresses of this slice's family, with those addresses.
    pub fn endpoints(mut self, endpoints: &[Endpoint]) -> Self {
        let family = if self.0["addressType"] == "IPv6" { Family::V6 } else { Family::V4 };
        for Endpoint { addresses, fields } in endpoints {
            let addresses: Vec<_> = addresses.iter().filter(|&&address| Family::of(address) == family).collect();
            if !addresses.is_empty() {
                let mut endpoint = fields.clone();
                endpoint["addresses"] = json!(addresses);
                push(&mut self.0, "endpoints", endpoint);
            }
        }
        self
    }
}

/// An endpoint, with addresses of either family. [`crate::Pod::endpoint`] gives one that matches a pod.
#[derive(Clone, Debug)]
pub struct Endpoint {
    addresses: Vec<IpAddr>,
    fields: Value,
}

impl Endpoint {
    /// A ready endpoint on no node.
    pub fn new(addresses: impl IntoIterator<Item = IpAddr>) -> Self {
        Self { addresses: addresses.into_iter().collect(), fields: json!({}) }.conditions(true, true, false)
    }

    pub fn node(self, name: &str) -> Self {
        self.set("nodeName", name)
    }

    pub fn pod(self, name: &str) -> Self {
        self.set("targetRef", json!({"kind": "Pod", "name": name}))
    }

    pub fn hostname(self, hostname: &str) -> Self {
        self.set("hostname", hostname)
    }

    pub fn conditions(self, ready: bool, serving: bool, terminating: bool) -> Self {
        self.set("conditions", json!({"ready": ready, "serving": serving, "terminating": terminating}))
    }

    pub fn not_ready(self) -> Self {
        self.conditions(false, false, false)
    }

    /// Shutting down, and still serving.
    pub fn terminating(self) -> Self {
        self.conditions(false, true, true)
    }

    pub fn for_zone(mut self, zone: &str) -> Self {
        push(&mut self.fields, "hints.forZones", json!({"name": zone}));
        self
    }

    pub fn for_node(mut self, node: &str) -> Self {
        push(&mut self.fields, "hints.forNodes", json!({"name": node}));
        self
    }

    /// Sets any field, named by a path such as `targetRef.name`.
    pub fn set(mut self, path: &str, value: impl Serialize) -> Self {
        *field(&mut self.fields, path) = json!(value);
        self
    }
}
