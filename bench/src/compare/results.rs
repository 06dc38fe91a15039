//! Everything that a run has measured, as results.json holds it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::Context;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Figure {
    ClusterDns,
    OutsideDns,
    GlibcExternal,
    MuslExternal,
    GlibcOtherNamespace,
    MuslOtherNamespace,
    IdleP99,
    ChurnP99,
    ColdStart,
    Update,
    Memory,
    MemoryAfterRelist,
    Connections,
    RelayConnections,
    RelayThroughput,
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
    ApiWriteBytes,
    Calibration,
}

impl Figure {
    pub fn title(self) -> &'static str {
        self.wording().0
    }

    pub fn unit(self) -> &'static str {
        self.wording().1
    }

    fn wording(self) -> (&'static str, &'static str) {
        match self {
            Self::ClusterDns => ("Cluster DNS, ndots:5 mix", "queries per CPU-second"),
            Self::OutsideDns => ("Cached external names", "queries per CPU-second"),
            Self::GlibcExternal => ("glibc's look-up of a cached external name", "microseconds"),
            Self::MuslExternal => ("musl's look-up of a cached external name", "microseconds"),
            Self::GlibcOtherNamespace => ("glibc's look-up of a Service in another namespace", "microseconds"),
            Self::MuslOtherNamespace => ("musl's look-up of a Service in another namespace", "microseconds"),
            Self::IdleP99 => ("DNS p99, idle", "ms"),
            Self::ChurnP99 => ("DNS p99 while 200 slices change a second", "ms"),
            Self::ColdStart => ("Cold start to first right packet and answer", "s"),
            Self::Update => ("Slice write to first right packet", "ms"),
            Self::Memory => ("Resident memory", "MiB"),
            Self::MemoryAfterRelist => ("Resident memory after a relist", "MiB"),
            Self::Connections => ("New connections through the kernel", "a second"),
            Self::RelayConnections => ("New connections through userspace", "per CPU-second"),
            Self::RelayThroughput => ("Throughput through userspace", "Gbit each way per CPU-second"),
            Self::DeadBackendFailures => ("One backend of three silent: connections that fail", "%"),
            Self::DeadBackendDelays => ("One backend of three silent: delayed or failed, after 2 s", "%"),
            Self::DeadBackendReturn => ("From a backend's return to its first connection", "s"),
            Self::FailoverConnections => ("Healthy backends, nftables mode: new connections", "a second"),
            Self::FailoverThroughput => ("Healthy backends, nftables mode: throughput", "Gbit/s each way"),
            Self::FailoverRelayConnections => ("Healthy backends, userspace mode: new connections", "a second"),
            Self::FailoverRelayThroughput => ("Healthy backends, userspace mode: throughput", "Gbit/s each way"),
            Self::LookingDns => ("Looking on: cluster DNS", "queries per CPU-second"),
            Self::LookingConnections => ("Looking on, nftables mode: new connections", "a second"),
            Self::LookingRelayConnections => ("Looking on, userspace mode: new connections", "a second"),
            Self::ApiStartBytes => ("API server traffic for one node's start", "MB"),
            Self::ApiStartCpu => ("API server and etcd CPU for one node's start", "s"),
            Self::ApiWriteBytes => ("API server traffic to one node for a slice write", "bytes"),
            Self::Calibration => ("CoreDNS's rate, by load generator", "queries a second"),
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
    pub fn name(self) -> &'static str {
        match self {
            Self::Portolan => "Portolan",
            Self::PortolanWithAutopath => "Portolan with autopath",
            Self::PortolanUserspace => "Portolan in userspace mode",
            Self::PortolanWithoutFailover => "Portolan without failover",
            Self::PortolanUnderTop => "Portolan while `top` runs",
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

#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub figure: Figure,
    pub subject: Subject,
    pub services: u32,
    pub value: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Results {
    pub date: String,
    pub machine: String,
    pub versions: BTreeMap<String, String>,
    /// The size at which the peers are measured.
    pub services: u32,
    pub complete: bool,
    pub remarks: BTreeSet<String>,
    pub samples: Vec<Sample>,
}

#[derive(Clone, Copy)]
pub struct Spread {
    pub median: f64,
    pub least: f64,
    pub most: f64,
    pub count: usize,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let (least, most, count) = (*values.first()?, *values.last()?, values.len());
        Some(Self { median: values[(count - 1) / 2].midpoint(values[count / 2]), least, most, count })
    }
}

impl Results {
    pub fn new(services: u32) -> Self {
        let date = jiff::Timestamp::now().strftime("%Y-%m-%d").to_string();
        let (machine, versions, remarks, samples) = Default::default();
        Self { date, machine, versions, services, complete: false, remarks, samples }
    }

    pub fn load(file: &Path) -> anyhow::Result<Self> {
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(file)?)?);
        read().with_context(|| format!("cannot read {}", file.display()))
    }

    /// Replaces the file whole, so that a run that is killed leaves a readable one.
    pub fn save(&self, file: &Path) -> anyhow::Result<()> {
        let draft = file.with_extension("json.new");
        let written =
            fs::write(&draft, serde_json::to_string_pretty(self)? + "\n").and_then(|()| fs::rename(&draft, file));
        written.with_context(|| format!("cannot write {}", file.display()))
    }

    pub fn spread(&self, figure: Figure, subject: Subject, services: u32) -> Option<Spread> {
        let samples =
            self.samples.iter().filter(|it| (it.figure, it.subject, it.services) == (figure, subject, services));
        Spread::of(samples.map(|sample| sample.value))
    }

    /// What was measured at the main size, figure by figure.
    pub fn figures(&self) -> BTreeMap<Figure, BTreeMap<Subject, Spread>> {
        let mut figures = BTreeMap::<_, BTreeMap<_, _>>::new();
        for &Sample { figure, subject, .. } in &self.samples {
            if let Some(spread) = self.spread(figure, subject, self.services) {
                figures.entry(figure).or_default().insert(subject, spread);
            }
        }
        figures
    }

    pub fn sizes(&self) -> BTreeSet<u32> {
        self.samples.iter().map(|sample| sample.services).collect()
    }
}
