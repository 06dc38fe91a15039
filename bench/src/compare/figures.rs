//! What is measured, and of whom. The names are those in results.json.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Figure {
    ClusterDns,
    PodDns,
    OutsideDns,
    UncachedDns,
    UncachedP99,
    GlibcExternal,
    MuslExternal,
    GlibcOtherNamespace,
    MuslOtherNamespace,
    IdleP99,
    ChurnP99,
    ColdStart,
    Restart,
    Update,
    Repair,
    SliceCpu,
    UpdateBeside,
    Memory,
    MemoryAfterRelist,
    PeakMemory,
    KernelMemory,
    Descriptors,
    Connections,
    RelayConnections,
    RelayThroughput,
    IpvsColdStart,
    IpvsUpdate,
    IpvsMemory,
    IpvsDescriptors,
    DeadBackendFailures,
    DeadBackendDelays,
    DeadBackendReturn,
    FailoverConnections,
    FailoverThroughput,
    FailoverRelayConnections,
    FailoverRelayThroughput,
    LookingDns,
    LookingConnections,
    LookingRelayConnections,
    ApiStartBytes,
    ApiStartCpu,
    ApiConnections,
    ApiRestartBytes,
    ApiUpgradeBytes,
    ApiWriteBytes,
    Calibration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Better {
    Higher,
    Lower,
}

impl Figure {
    pub fn title(self) -> &'static str {
        self.wording().0
    }

    pub fn unit(self) -> &'static str {
        self.wording().1
    }

    pub fn better(self) -> Better {
        self.wording().2
    }

    fn wording(self) -> (&'static str, &'static str, Better) {
        use Better::{Higher, Lower};
        match self {
            Self::ClusterDns => ("Cluster DNS, ndots:5 mix", "queries per CPU-second", Higher),
            Self::PodDns => ("Cluster DNS from a pod on the node", "queries per CPU-second", Higher),
            Self::OutsideDns => ("Cached external names", "queries per CPU-second", Higher),
            Self::UncachedDns => ("Uncached external names", "queries per CPU-second", Higher),
            Self::UncachedP99 => ("Uncached external names: p99", "ms", Lower),
            Self::GlibcExternal => ("glibc's look-up of a cached external name", "microseconds", Lower),
            Self::MuslExternal => ("musl's look-up of a cached external name", "microseconds", Lower),
            Self::GlibcOtherNamespace => ("glibc's look-up of a Service in another namespace", "microseconds", Lower),
            Self::MuslOtherNamespace => ("musl's look-up of a Service in another namespace", "microseconds", Lower),
            Self::IdleP99 => ("DNS p99, idle", "ms", Lower),
            Self::ChurnP99 => ("DNS p99 while 200 slices change a second", "ms", Lower),
            Self::ColdStart => ("Cold start to first right packet and answer", "s", Lower),
            Self::Restart => ("Restart to the first packet that follows a change", "s", Lower),
            Self::Update => ("Slice write to first right packet", "ms", Lower),
            Self::Repair => ("Deleted element to first right packet", "ms", Lower),
            Self::SliceCpu => ("CPU for one changed endpoint", "ms", Lower),
            Self::UpdateBeside => ("A small Service's update while another's slices change", "ms", Lower),
            Self::Memory => ("Resident memory", "MiB", Lower),
            Self::MemoryAfterRelist => ("Resident memory after a relist", "MiB", Lower),
            Self::PeakMemory => ("Peak of resident memory", "MiB", Lower),
            Self::KernelMemory => ("The kernel's memory", "MiB", Lower),
            Self::Descriptors => ("Open descriptors", "files and sockets", Lower),
            Self::Connections => ("New connections through the kernel", "a second", Higher),
            Self::RelayConnections => ("New connections through userspace", "per CPU-second", Higher),
            Self::RelayThroughput => ("Throughput through userspace", "Gbit each way per CPU-second", Higher),
            Self::IpvsColdStart => ("IPVS mode, emulated: cold start", "s", Lower),
            Self::IpvsUpdate => ("IPVS mode, emulated: slice write to first right packet", "ms", Lower),
            Self::IpvsMemory => ("IPVS mode, emulated: resident memory", "MiB", Lower),
            Self::IpvsDescriptors => ("IPVS mode, emulated: open descriptors", "files and sockets", Lower),
            Self::DeadBackendFailures => ("One backend of three silent: connections that fail", "%", Lower),
            Self::DeadBackendDelays => ("One backend of three silent: delayed or failed, after 2 s", "%", Lower),
            Self::DeadBackendReturn => ("From a backend's return to its first connection", "s", Lower),
            Self::FailoverConnections => ("Healthy backends, nftables mode: new connections", "a second", Higher),
            Self::FailoverThroughput => ("Healthy backends, nftables mode: throughput", "Gbit/s each way", Higher),
            Self::FailoverRelayConnections => ("Healthy backends, userspace mode: new connections", "a second", Higher),
            Self::FailoverRelayThroughput => {
                ("Healthy backends, userspace mode: throughput", "Gbit/s each way", Higher)
            }
            Self::LookingDns => ("Looking on: cluster DNS", "queries per CPU-second", Higher),
            Self::LookingConnections => ("Looking on, nftables mode: new connections", "a second", Higher),
            Self::LookingRelayConnections => ("Looking on, userspace mode: new connections", "a second", Higher),
            Self::ApiStartBytes => ("API server traffic for one node's start", "MB", Lower),
            Self::ApiStartCpu => ("API server and etcd CPU for one node's start", "s", Lower),
            Self::ApiConnections => ("Connections to the API server for one node's start", "opened", Lower),
            Self::ApiRestartBytes => ("API server traffic for one node's restart", "MB", Lower),
            Self::ApiUpgradeBytes => ("API server traffic for one node's upgrade", "MB", Lower),
            Self::ApiWriteBytes => ("API server traffic to one node for a slice write", "bytes", Lower),
            Self::Calibration => ("CoreDNS's rate, by load generator", "queries a second", Higher),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Subject {
    Portolan,
    PortolanWithAutopath,
    PortolanUserspace,
    PortolanWithoutFailover,
    PortolanUnderTop,
    InLargeService,
    InOneSlice,
    Baseline,
    /// kube-proxy in iptables-legacy mode, and CoreDNS.
    Pair,
    PairWithAutopath,
    PairNftables,
    KubeProxy,
    #[serde(rename = "coredns")]
    CoreDns,
    Knot,
    Unbound,
    #[serde(rename = "haproxy")]
    HaProxy,
    Echo,
    Harness,
    Dnsperf,
}

impl Subject {
    /// Another program that an operator might run for the same job. The echo is none.
    pub fn is_peer(self) -> bool {
        use Subject::*;
        matches!(self, Pair | PairWithAutopath | PairNftables | KubeProxy | CoreDns | Knot | Unbound | HaProxy)
    }

    /// Whether it does the same job as the `peer`, and so is held against it.
    pub fn competes_with(self, peer: Self) -> bool {
        match peer {
            Self::PairWithAutopath => self == Self::PortolanWithAutopath,
            _ => peer.is_peer() && matches!(self, Self::Portolan | Self::PortolanUserspace),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portolan => "Portolan",
            Self::PortolanWithAutopath => "Portolan with autopath",
            Self::PortolanUserspace => "Portolan in userspace mode",
            Self::PortolanWithoutFailover => "Portolan without failover",
            Self::PortolanUnderTop => "Portolan while `top` runs",
            Self::InLargeService => "Portolan, 5,000 endpoints in 50 slices",
            Self::InOneSlice => "Portolan, 100 endpoints in one slice",
            Self::Baseline => "the baseline build",
            Self::Pair => "kube-proxy (iptables) and CoreDNS",
            Self::PairWithAutopath => "kube-proxy and CoreDNS with autopath",
            Self::PairNftables => "kube-proxy (nftables) and CoreDNS",
            Self::KubeProxy => "kube-proxy",
            Self::CoreDns => "CoreDNS with its cache",
            Self::Knot => "Knot",
            Self::Unbound => "Unbound",
            Self::HaProxy => "HAProxy",
            Self::Echo => "bare UDP echo",
            Self::Harness => "portolan-bench",
            Self::Dnsperf => "dnsperf",
        }
    }
}
