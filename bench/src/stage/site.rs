//! A node that no proxy has touched yet, with a client and the two backends, and the waits that run from that client.

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, bail};
use hickory_proto::rr::RecordType;
use portolan_lab::{Addresses, Host, Node, Pod, Process, Service, Wiring};

use super::Stage;
use super::machine::{self, pinned};
use super::objects::{Numbered, Side, TARGET_PORT};
use crate::api::Write;
use crate::converge::{answers_rightly, backend_behind, first_success};
use crate::dns::Names;
use crate::proxy::{Load, Run, Work};

pub const CLUSTER_DNS: SocketAddr = SocketAddr::new(Addresses::CLUSTER_DNS.v4, 53);
pub const NO_NAMES: Names = Names { domain: "cluster.local", services: &[], outside: &[] };
const LIMIT: Duration = Duration::from_secs(900);
/// How many Services a load of connections is spread over.
const TARGETS: u32 = 100;

pub struct Site {
    pub node: Node,
    pub client: Pod,
    /// The one endpoint of the DNS Service.
    pub dns_pod: Pod,
    pub echoes: Vec<Process>,
}

impl Site {
    pub fn new(stage: &Stage) -> anyhow::Result<Self> {
        let node = stage.lab.add_node(Wiring::Routed);
        let pod = |role: &str| node.add_pod(&format!("{}-{role}", node.name()));
        let mut echoes = Vec::new();
        for (side, role) in Side::BOTH.into_iter().zip(["first", "second"]) {
            let (echo, route) = serve_side(&pod(role), side)?;
            node.ip(&route);
            echoes.push(echo);
        }
        let (client, dns_pod) = (pod("client"), pod("dns"));
        stage.cluster.apply(node.object());
        stage.cluster.apply_service(&Service::kube_dns(), &[dns_pod.endpoint()]);
        Ok(Self { node, client, dns_pod, echoes })
    }

    pub fn first_packet(&self, started: Instant, service: Numbered, side: Side) -> anyhow::Result<Duration> {
        first_packet(&self.client, started, service, side)
    }

    /// Waits until each Service that [`Self::load`] uses is served.
    pub fn wait_for_targets(&self, stage: &Stage) -> anyhow::Result<()> {
        targets(stage).try_for_each(|service| self.first_packet(Instant::now(), service, Side::First).map(drop))?;
        // A try from before the rules can leave an entry with no translation. For two minutes, that would fail any
        // connection which draws the same port.
        self.node.run("conntrack", &["--flush"]);
        Ok(())
    }

    pub fn first_answer(&self, started: Instant, server: SocketAddr, service: Numbered) -> anyhow::Result<Duration> {
        let question = NO_NAMES.hit(&service.in_dns(), RecordType::A)?;
        let attempt = |patience| answers_rightly(server, &question, patience);
        let took = self.client.enter(|| first_success(started, LIMIT, attempt));
        took.with_context(|| format!("{server} gave no right answer in {LIMIT:?}"))
    }

    pub fn follow(&self, stage: &Stage, service: Numbered, side: Side) -> anyhow::Result<Duration> {
        follow(&self.client, stage, service, side)
    }

    /// Runs a load from the client, with the echoes on `echo_cpu`. Any failure makes it an error.
    pub fn load(
        &self,
        stage: &Stage,
        work: Work,
        parallel: u16,
        duration: Duration,
        echo_cpu: usize,
    ) -> anyhow::Result<Run> {
        self.echoes.iter().try_for_each(|echo| machine::pin(echo.id(), &[echo_cpu]))?;
        let targets: Vec<_> = targets(stage).map(Numbered::frontend).collect();
        let load = Load { targets: &targets, work, parallel, duration, shows_progress: false };
        let run = pinned(stage.cpus.load, || self.client.enter(|| load.run()))??;
        if let Some(first) = &run.first_failure {
            bail!("{} of the {} on {} failed, the first at {first}", run.failures, work.unit(), self.node.name());
        }
        Ok(run)
    }

    /// How many bytes the node has received from the cluster's network.
    pub fn received(&self) -> anyhow::Result<u64> {
        let table = self.node.enter(|| fs::read_to_string("/proc/thread-self/net/dev"))?;
        machine::number_after(&table, "eth0:").context("the node has no eth0")
    }
}

/// The time from `started` until a connection to the Service reaches one of its own backends on `side`.
pub fn first_packet(client: &Host, started: Instant, service: Numbered, side: Side) -> anyhow::Result<Duration> {
    let took = first_packet_within(LIMIT, client, started, service, side);
    took.with_context(|| format!("{} reached no right backend in {LIMIT:?}", service.frontend()))
}

pub fn first_packet_within(
    limit: Duration,
    client: &Host,
    started: Instant,
    service: Numbered,
    side: Side,
) -> Option<Duration> {
    let is_right = |found| service.backends(side).any(|backend| backend == found);
    let attempt = |patience| backend_behind(service.frontend(), patience).is_some_and(is_right);
    client.enter(|| first_success(started, limit, attempt))
}

/// The time from just before a write that moves a slice to the first packet that follows it.
pub fn follow(client: &Host, stage: &Stage, service: Numbered, side: Side) -> anyhow::Result<Duration> {
    let (write, started) = (Write::replace(service.slice(side)), Instant::now());
    stage.api.write(&write)?;
    first_packet(client, started, service, side)
}

/// Makes `pod` every backend of one side. Also gives the `ip` command with which its node routes them there.
pub fn serve_side(pod: &Host, side: Side) -> anyhow::Result<(Process, String)> {
    let range = format!("{}/{}", side.range(), Side::PREFIX);
    pod.ip(&format!("route add local {range} dev lo"));
    Ok((echo(pod, ([0, 0, 0, 0], TARGET_PORT).into())?, format!("route add {range} via {}", pod.addresses().v4)))
}

/// Answers every name at once, as a resolver with all of them in its cache would.
pub fn fast_upstream(host: &Host, address: SocketAddr) -> anyhow::Result<Process> {
    let process = host.spawn(env::current_exe()?, &["serve", &address.to_string(), "--dns", "--duration=24h"]);
    process.wait_for_log("answering");
    Ok(process)
}

/// Services from all over the cluster.
pub fn targets(stage: &Stage) -> impl Iterator<Item = Numbered> {
    (0..stage.size()).step_by(stage.size().div_ceil(TARGETS) as usize).map(Numbered)
}

pub fn echo(host: &Host, address: SocketAddr) -> anyhow::Result<Process> {
    let process = host.spawn(env::current_exe()?, &["serve", &address.to_string(), "--duration=24h"]);
    process.wait_for_log("echoing");
    Ok(process)
}
