//! What `portolan explain` tells of a Service, an address or a DNS name.

use std::net::IpAddr;

use portolan_common::model::ServiceKey;
use portolan_proxy::explain::PortReport;
use serde::{Deserialize, Serialize};

use super::dns_path::DnsPath;
use crate::admin::history::Entry;

/// One Service, from its object to the kernel and DNS.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub service: ServiceKey,
    /// What the object says.
    pub summary: String,
    pub slices: Vec<String>,
    pub notes: Vec<String>,
    pub ports: Vec<PortReport>,
    /// Why the endpoints lack the names of their pods.
    #[serde(default)]
    pub no_pod_names_because: Option<String>,
    pub dns: Vec<Answer>,
    /// Empty unless it is the DNS Service.
    #[serde(default)]
    pub dns_paths: Vec<DnsPath>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
    pub name: String,
    pub r#type: String,
    pub result: String,
    pub records: Vec<String>,
}

/// An address, a port, or both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub ip: Option<IpAddr>,
    pub port: Option<u16>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AddressExplanation {
    pub address: String,
    /// The first hundred things that it is.
    pub roles: Vec<Role>,
    pub notes: Vec<String>,
    /// If it is no Service's now: the last changes on this node that name it.
    pub history: Vec<Entry>,
    /// The first three that it belongs to.
    pub services: Vec<Explanation>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Role {
    pub kind: RoleKind,
    pub service: Option<ServiceKey>,
    /// `namespace/name`.
    pub pod: Option<String>,
    /// Reads on from "ADDRESS is".
    pub summary: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RoleKind {
    #[serde(rename = "clusterIP")]
    ClusterIp,
    LoadBalancer,
    #[serde(rename = "externalIP")]
    ExternalIp,
    NodePort,
    HealthCheckNodePort,
    Backend,
    /// These are about the node that was asked.
    Pod,
    Node,
    Dns,
    Upstream,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NameExplanation {
    pub name: String,
    /// Who asks, in words.
    pub asker: String,
    pub client: IpAddr,
    pub search: Vec<String>,
    pub ndots: u8,
    /// In the order in which a resolver sends them. The last has the answer.
    pub queries: Vec<TracedQuery>,
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TracedQuery {
    pub name: String,
    pub r#type: String,
    pub steps: Vec<Step>,
    /// Such as `NXDOMAIN`, or `DROPPED` for no reply.
    pub result: String,
    pub records: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    /// After a rewrite or an alias, it is not the query's.
    pub name: String,
    /// The key that decided, such as `dns.answers[0]`.
    pub setting: Option<String>,
    pub text: String,
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.ip, self.port) {
            (Some(ip), Some(port)) => std::net::SocketAddr::new(ip, port).fmt(f),
            (Some(ip), None) => ip.fmt(f),
            (None, port) => write!(f, "Port {}", port.unwrap_or_default()),
        }
    }
}
