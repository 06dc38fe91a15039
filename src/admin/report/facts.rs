//! What `portolan doctor` must know of the cluster.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use portolan_common::config::Mode;
use portolan_common::model::ServiceKey;
use serde::{Deserialize, Serialize};

use super::status::StatusReport;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Facts {
    pub status: Option<StatusReport>,
    pub synced: bool,
    /// Each API server's URL, and what is wrong if it does not answer.
    pub api_servers: Vec<(String, Option<String>)>,
    pub served_from_endpoints: Vec<ServiceKey>,
    /// The `kubernetes` Service, which every cluster has and which minds no probe.
    pub api_service: Option<SocketAddr>,
    pub api_backends: Vec<SocketAddr>,
    pub pod_ranges: Vec<IpNet>,
    pub masquerades_outside: bool,
    pub dns_addresses: Vec<IpAddr>,
    pub dns_port: u16,
    pub cluster_domain: String,
    pub confining_policies: Result<Vec<String>, String>,
    pub upstreams: Vec<Upstream>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Upstream {
    pub address: SocketAddr,
    pub looping: bool,
    pub down: bool,
}

impl Facts {
    pub fn mode(&self) -> Option<Mode> {
        self.status.as_ref().map(|status| status.mode)
    }
}
