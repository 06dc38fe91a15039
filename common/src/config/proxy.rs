//! The `proxy` section.

use std::fmt;
use std::str::FromStr;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{ranges, serde_as_text};
use super::{FailoverConfig, Faults, IpvsConfig, Period, UserspaceConfig, needs_restart, schema};

/// The kernel's `IFNAMSIZ`, less its terminator.
const MAX_INTERFACE_NAME: usize = 15;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ProxyConfig {
    /// What carries the traffic of Services. `auto` is nftables, or userspace on a kernel without it.
    #[schemars(transform = needs_restart)]
    pub mode: Mode,
    /// Whether a named mode that the kernel lacks gives way at start: IPVS to nftables, and that to userspace.
    #[schemars(transform = needs_restart)]
    pub fallback: bool,
    /// Allows a fall back to userspace mode in a cluster with NetworkPolicies. Backends then see the node as the
    /// client, which policies always admit.
    pub userspace_despite_network_policies: bool,
    /// The ranges of all pods. Traffic to a ClusterIP from anywhere else is masqueraded.
    #[serde(rename = "clusterCIDRs", deserialize_with = "ranges")]
    #[schemars(with = "Vec<schema::Range>")]
    pub cluster_cidrs: Vec<IpNet>,
    pub detect_local: DetectLocal,
    /// Masquerade all traffic to ClusterIPs, that of pods too.
    pub masquerade_all: bool,
    /// Masquerade pods' traffic to backends outside `clusterCIDRs`, for a pod network that does not do so itself.
    pub masquerade_outside_backends: bool,
    /// The bit of the packet mark that asks for masquerade.
    pub masquerade_bit: u8,
    /// The node's addresses on which NodePorts answer. `primary` is the Node's internal and external addresses, and
    /// `all` is every address but loopback.
    pub node_port_addresses: Vec<NodePortAddress>,
    /// Serve the `externalIPs` of Services. Whoever can write a Service can take the traffic for any address with them.
    #[serde(rename = "externalIPs")]
    #[schemars(transform = needs_restart)]
    pub external_ips: bool,
    pub failover: FailoverConfig,
    #[schemars(transform = needs_restart)]
    pub conntrack: ConntrackConfig,
    #[schemars(transform = needs_restart)]
    pub ipvs: IpvsConfig,
    #[schemars(transform = needs_restart)]
    pub userspace: UserspaceConfig,
}

impl Default for ProxyConfig {
    fn default() -> Self {
        Self {
            mode: Mode::Auto,
            fallback: true,
            userspace_despite_network_policies: false,
            cluster_cidrs: Vec::new(),
            detect_local: DetectLocal::default(),
            masquerade_all: false,
            masquerade_outside_backends: false,
            masquerade_bit: 14,
            node_port_addresses: vec![NodePortAddress::Primary],
            external_ips: true,
            failover: FailoverConfig::default(),
            conntrack: ConntrackConfig::default(),
            ipvs: IpvsConfig::default(),
            userspace: UserspaceConfig::default(),
        }
    }
}

impl ProxyConfig {
    pub(super) fn validate(&self, faults: &mut Faults) {
        if self.masquerade_bit > 31 {
            faults.add("proxy.masqueradeBit", "a packet mark has bits 0 to 31");
        }
        if self.masquerade_outside_backends && self.cluster_cidrs.is_empty() {
            faults.add("proxy.masqueradeOutsideBackends", "this needs proxy.clusterCIDRs, to tell what is outside");
        }
        if self.node_port_addresses.is_empty() {
            faults.add("proxy.nodePortAddresses", "an empty list is ambiguous: write [all], or [primary]");
        }
        let (key, name) = match self.detect_local.mode {
            DetectLocalMode::BridgeInterface => ("bridgeInterface", Some(&self.detect_local.bridge_interface)),
            DetectLocalMode::InterfaceNamePrefix => {
                ("interfaceNamePrefix", Some(&self.detect_local.interface_name_prefix))
            }
            DetectLocalMode::ClusterCidr | DetectLocalMode::NodeCidr => ("", None),
        };
        let usable = |name: &String| {
            (1..=MAX_INTERFACE_NAME).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_graphic())
        };
        if name.is_some_and(|name| !usable(name)) {
            faults.add(format!("proxy.detectLocal.{key}"), "this mode needs a name of 1 to 15 characters, no spaces");
        }
        self.failover.validate(faults);
        self.ipvs.validate(faults);
        self.userspace.validate(faults);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Mode {
    /// nftables, or userspace on a kernel without it.
    Auto,
    Nftables,
    Ipvs,
    Userspace,
    Off,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// How to tell that a packet comes from a pod.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct DetectLocal {
    /// By its source in `clusterCIDRs` or in the Node's `podCIDRs`, or by the interface that it arrives on.
    pub mode: DetectLocalMode,
    /// The pods' bridge, for `BridgeInterface`.
    pub bridge_interface: String,
    /// How the names of the pods' interfaces start, for `InterfaceNamePrefix`.
    pub interface_name_prefix: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum DetectLocalMode {
    /// Its source is in `clusterCIDRs`.
    #[default]
    #[serde(rename = "ClusterCIDR")]
    ClusterCidr,
    /// Its source is in the Node's `podCIDRs`.
    #[serde(rename = "NodeCIDR")]
    NodeCidr,
    /// It arrives on `bridgeInterface`.
    BridgeInterface,
    /// It arrives on an interface whose name starts with `interfaceNamePrefix`.
    InterfaceNamePrefix,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodePortAddress {
    /// The internal and external addresses in the Node's status.
    Primary,
    /// Every address but loopback.
    All,
    Localhost,
    Range(IpNet),
}

impl FromStr for NodePortAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "primary" => Ok(Self::Primary),
            "all" => Ok(Self::All),
            "localhost" => Ok(Self::Localhost),
            range => range
                .parse()
                .map(Self::Range)
                .map_err(|_| format!("{text:?} is not primary, all, localhost or a range such as 192.0.2.0/24")),
        }
    }
}

impl fmt::Display for NodePortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Primary => f.write_str("primary"),
            Self::All => f.write_str("all"),
            Self::Localhost => f.write_str("localhost"),
            Self::Range(range) => range.fmt(f),
        }
    }
}

serde_as_text!(NodePortAddress);

/// The kernel's connection tracking. Zero leaves a setting as it is.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ConntrackConfig {
    /// Entries in the table for each of the machine's CPUs.
    pub max_per_core: u32,
    /// Entries in the table at the least.
    pub min: u32,
    /// How long an idle TCP connection is remembered.
    pub tcp_established_timeout: Period,
    /// How long a TCP connection is remembered once one side has closed.
    pub tcp_close_wait_timeout: Period,
    /// Keep tracking TCP packets that lie outside the window. Otherwise they are not translated, and whoever gets one
    /// resets the connection. `false` leaves the kernel's setting as it is.
    pub tcp_be_liberal: bool,
    /// How long an idle UDP flow is remembered.
    pub udp_timeout: Period,
    /// How long an idle UDP flow is remembered once it has lasted in both directions.
    pub udp_stream_timeout: Period,
}

impl Default for ConntrackConfig {
    fn default() -> Self {
        Self {
            max_per_core: 32_768,
            min: 131_072,
            tcp_established_timeout: Period::seconds(24 * 3600),
            tcp_close_wait_timeout: Period::seconds(3600),
            tcp_be_liberal: true,
            udp_timeout: Period::default(),
            udp_stream_timeout: Period::default(),
        }
    }
}
