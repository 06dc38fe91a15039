//! The pods of this node, by the addresses that their queries come from.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

/// A pod that has not ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    /// A DNS label.
    pub namespace: Box<str>,
    /// Unchecked text.
    pub name: Box<str>,
    pub addresses: SmallVec<[IpAddr; 2]>,
    /// When the kubelet took it on, in seconds since the epoch.
    pub started: Option<i64>,
    pub is_on_host_network: bool,
    pub is_terminating: bool,
    pub resolver: Resolver,
}

/// What a pod's spec says about its resolv.conf. The default is the kubelet's for cluster DNS.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resolver {
    pub policy: DnsPolicy,
    /// Those of `dnsConfig`. Unchecked text.
    pub searches: Box<[Box<str>]>,
    pub ndots: Option<u8>,
    /// A container mounts its own file, or has a variable that glibc lets override it.
    pub is_overridden: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DnsPolicy {
    #[default]
    ClusterFirst,
    /// The node's resolv.conf.
    Default,
    None,
}

impl Resolver {
    /// It has the kubelet's search list for cluster DNS, and `ndots:5`.
    pub fn searches_as_usual(&self) -> bool {
        self.policy == DnsPolicy::ClusterFirst
            && self.searches.is_empty()
            && self.ndots.is_none()
            && !self.is_overridden
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name.escape_debug())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodePods(HashMap<IpAddr, SmallVec<[Arc<Pod>; 1]>>);

impl NodePods {
    /// There are several on the host's network, and for a moment when an address is given out again.
    pub fn at(&self, address: IpAddr) -> &[Arc<Pod>] {
        self.0.get(&address).map_or(&[], |pods| pods)
    }

    pub fn named(&self, namespace: &str, name: &str) -> Option<&Arc<Pod>> {
        self.0.values().flatten().find(|pod| *pod.namespace == *namespace && *pod.name == *name)
    }

    /// The pod that a packet from this address must have come from.
    pub fn sender(&self, address: IpAddr) -> Option<&Pod> {
        if let [pod] = self.at(address) { Some(&**pod).filter(|pod| !pod.is_on_host_network) } else { None }
    }
}

impl FromIterator<Arc<Pod>> for NodePods {
    fn from_iter<I: IntoIterator<Item = Arc<Pod>>>(pods: I) -> Self {
        let mut all = Self::default();
        for pod in pods {
            pod.addresses.iter().for_each(|address| all.0.entry(*address).or_default().push(pod.clone()));
        }
        all
    }
}
