//! What `portolan status` tells.

use std::net::{IpAddr, SocketAddr};

use portolan_common::config::Mode;
use portolan_proxy::Ejection;
use serde::{Deserialize, Serialize};

use super::dns_path::DnsPath;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusReport {
    pub version: String,
    pub node: String,
    pub pid: u32,
    pub ready: bool,
    pub waiting_for: Vec<String>,
    pub mode: Mode,
    pub mode_reason: String,
    /// Of the settings in force. `None` from a daemon of the last release.
    #[serde(default)]
    pub config_hash: Option<String>,
    /// The names of those of `nodeOverrides` that apply here.
    #[serde(default)]
    pub config_overrides: Vec<String>,
    pub data: Data,
    pub counts: Counts,
    pub drift_repairs: u64,
    pub dns_addresses: Vec<SocketAddr>,
    /// Why there are no such addresses.
    #[serde(default)]
    pub no_dns_because: Option<String>,
    /// A program that takes pods' queries before they get to those addresses.
    #[serde(default)]
    pub dns_bypassed_by: Option<String>,
    #[serde(default)]
    pub dns_paths: Vec<DnsPath>,
    /// The clients that ran into a limit in the last minute, the worst first.
    #[serde(default)]
    pub dns_held_back: Vec<HeldBackClient>,
    #[serde(default)]
    pub ejected_count: usize,
    /// The first thousand backends that are ready, but get no traffic from this node because they fail.
    #[serde(default)]
    pub ejected: Vec<Ejection>,
    pub warnings: Vec<String>,
    pub problem_count: usize,
    /// The first thousand.
    pub problems: Vec<Problem>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Data {
    pub state: DataState,
    /// The API server in use, or the folder.
    pub source: String,
    pub age_seconds: Option<f64>,
    pub faults: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum DataState {
    Unsynced,
    Restored,
    Live,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Counts {
    pub services: usize,
    pub endpoints: usize,
    pub ready_endpoints: usize,
    /// Services that have no EndpointSlice, and are served from their Endpoints.
    pub served_from_endpoints: usize,
    #[serde(default)]
    pub without_backends: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Problem {
    pub object: String,
    pub cause: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldBackClient {
    pub address: IpAddr,
    /// `namespace/name`, if the daemon may watch Pods.
    pub pod: Option<String>,
    /// The key that sets it.
    pub limit: String,
    /// Of the queries that failed, or the connections that were closed.
    pub count: u64,
    /// When that last happened.
    pub seconds_ago: u64,
    pub summary: String,
}
