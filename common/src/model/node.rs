//! The Node that this daemon runs on.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

/// Unchecked text.
pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// Internal addresses, then external ones.
    pub addresses: Vec<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
    pub labels: Labels,
    pub zone: Option<Box<str>>,
    /// Being deleted, or tainted for deletion by the autoscaler: load balancers should turn away.
    pub leaving: bool,
}
