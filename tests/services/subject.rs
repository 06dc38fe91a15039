//! The proxies that the suite runs against, and their settings in each one's own words.

use portolan_lab::{Cluster, KubeProxy, KubeProxyMode, Node, POD_CIDRS, Portolan, Process, json, wait_until};
use serde_json::Value;

pub const PORTOLAN: &str = env!("CARGO_BIN_EXE_portolan");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// In its nftables mode.
    KubeProxy,
    Nftables,
    Ipvs,
    Userspace,
}

#[derive(Clone, Copy, Debug, Default)]
pub enum Detector {
    None,
    #[default]
    ClusterCidr,
    NodeCidr,
    Bridge(&'static str),
    InterfacePrefix(&'static str),
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub detector: Detector,
    pub masquerade_all: bool,
    pub masquerade_bit: Option<u8>,
    /// By default, the node's primary addresses.
    pub node_port_ranges: Option<Vec<String>>,
}

pub enum Proxy {
    KubeProxy(Process),
    Portolan(Portolan),
}

impl Proxy {
    pub fn stop(&mut self) {
        match self {
            Proxy::KubeProxy(process) => process.kill(),
            Proxy::Portolan(daemon) => assert!(daemon.stop().success(), "SIGTERM should end the daemon cleanly"),
        }
    }
}

impl Subject {
    /// Returns once the proxy has written its rules.
    pub fn start(self, node: &Node, cluster: &Cluster, settings: &Settings) -> Proxy {
        if self != Subject::KubeProxy {
            return Proxy::Portolan(Portolan::start(PORTOLAN, node, cluster, self.config(settings)));
        }
        let process = KubeProxy::start(node, cluster, KubeProxyMode::Nftables, settings.for_kube_proxy());
        // Its first sync may come before it has heard of the ServiceCIDR.
        for family in ["ip", "ip6"] {
            let rules = || node.run("nft", &["list", "chain", family, "kube-proxy", "cluster-ips-check"]);
            wait_until("kube-proxy's rule for the ServiceCIDR", || rules().contains("drop"));
        }
        Proxy::KubeProxy(process)
    }

    /// Portolan's config. With fallback off, a pass is the named mode's own.
    pub fn config(self, settings: &Settings) -> Value {
        let (mode, mut detect_local, cluster_cidrs) = settings.detection();
        detect_local["mode"] = mode.into();
        json!({"proxy": {
            "mode": format!("{self:?}").to_lowercase(),
            "fallback": false,
            "clusterCIDRs": cluster_cidrs,
            "detectLocal": detect_local,
            "masqueradeAll": settings.masquerade_all,
            "masqueradeBit": settings.masquerade_bit.unwrap_or(14),
            "nodePortAddresses": settings.node_port_addresses(),
        }})
    }
}

impl Settings {
    fn for_kube_proxy(&self) -> Value {
        let (mode, detect_local, cluster_cidrs) = self.detection();
        json!({
            "clusterCIDR": cluster_cidrs.join(","),
            "detectLocalMode": mode,
            "detectLocal": detect_local,
            "nodePortAddresses": self.node_port_addresses(),
            "nftables": {
                "masqueradeAll": self.masquerade_all,
                "masqueradeBit": self.masquerade_bit,
                "minSyncPeriod": "10ms",
                "syncPeriod": "5s",
            },
        })
    }

    fn detection(&self) -> (&'static str, Value, &'static [&'static str]) {
        match self.detector {
            Detector::None => ("ClusterCIDR", json!({}), &[]),
            Detector::ClusterCidr => ("ClusterCIDR", json!({}), &POD_CIDRS),
            Detector::NodeCidr => ("NodeCIDR", json!({}), &[]),
            Detector::Bridge(name) => ("BridgeInterface", json!({"bridgeInterface": name}), &[]),
            Detector::InterfacePrefix(prefix) => ("InterfaceNamePrefix", json!({"interfaceNamePrefix": prefix}), &[]),
        }
    }

    fn node_port_addresses(&self) -> Vec<String> {
        self.node_port_ranges.clone().unwrap_or_else(|| vec!["primary".into()])
    }
}
