//! What `portolan top` tells. Each count is of one span of time.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use portolan_common::model::ServiceKey;
use portolan_proxy::Traffic;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TopServices {
    pub node: String,
    pub seconds: f64,
    /// If not, all bytes are 0.
    pub counts_bytes: bool,
    /// Of those that had traffic.
    pub service_count: usize,
    /// The first thousand, by failures and then by connections.
    pub services: Vec<ServiceTraffic>,
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceTraffic {
    pub service: ServiceKey,
    #[serde(flatten)]
    pub traffic: Traffic,
    pub backend_count: usize,
    /// The first hundred, in the same order.
    pub backends: Vec<BackendTraffic>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackendTraffic {
    /// `None` for the connections that the Service had no backend for.
    pub address: Option<SocketAddr>,
    #[serde(flatten)]
    pub traffic: Traffic,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TopDns {
    pub node: String,
    pub seconds: f64,
    pub total: QueryCounts,
    /// The busiest 200, as are the next.
    pub clients: Vec<DnsClient>,
    pub names: Vec<DnsName>,
    pub upstreams: Vec<UpstreamUse>,
    /// Why the clients have only addresses.
    pub no_pod_names_because: Option<String>,
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct QueryCounts {
    pub queries: u64,
    /// By result, such as `NXDOMAIN`. A query that is dropped counts as `REFUSED`.
    pub results: BTreeMap<String, u64>,
    /// Those that waited for an upstream, and how long on average.
    pub forwarded: u64,
    pub upstream_milliseconds: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DnsClient {
    /// `namespace/name`.
    pub pod: Option<String>,
    pub addresses: Vec<IpAddr>,
    #[serde(flatten)]
    pub counts: QueryCounts,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DnsName {
    pub name: String,
    #[serde(flatten)]
    pub counts: QueryCounts,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UpstreamUse {
    pub address: String,
    pub zone: String,
    /// `up`, `suspect`, `down` or `looping`.
    pub health: String,
    pub queries: u64,
    /// Those that failed, or were slow enough for another to be sent.
    pub misses: u64,
    /// The mean time of a reply.
    pub milliseconds: Option<f64>,
}
