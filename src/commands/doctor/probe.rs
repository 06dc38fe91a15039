//! Real packets to the `kubernetes` Service and to DNS, from the host and from a pod's network namespace.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::{Name, RecordType};
use nix::sched::{CloneFlags, setns};
use portolan_common::model::Family;

use super::Checked;
use super::Severity::Fault;
use crate::admin::report::{Facts, listed};

const DEADLINE: Duration = Duration::from_secs(3);
/// Longer than the forwarder waits for an upstream.
const FORWARD_DEADLINE: Duration = Duration::from_secs(6);
const EXPLAIN: &str = "`portolan explain default/kubernetes` shows its backends and rules.";

pub struct Namespace(File);

impl Namespace {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let namespace = File::open(path).map(Self).map_err(Into::into).and_then(|it| it.run(|| ()).map(|()| it));
        namespace.with_context(|| format!("--netns: cannot enter the network namespace {path:?}"))
    }

    fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> anyhow::Result<T> {
        let inside = || Ok(setns(&self.0, CloneFlags::CLONE_NEWNET).map(|()| work())?);
        std::thread::scope(|scope| scope.spawn(inside).join()).map_err(|_| anyhow!("the probe has failed"))?
    }
}

pub fn from_host(facts: &Facts) -> Checked {
    ensure!(facts.api_service.is_some() || !facts.dns_addresses.is_empty(), "there is no Service to probe");
    let mut found = Vec::new();
    if let Some((service, error)) = facts.api_service.and_then(|service| Some((service, connect(service).err()?))) {
        let fix =
            if has_no_route(&error) { "Give the host a default route, or one for the Service range." } else { EXPLAIN };
        found.push((
            Fault,
            format!("The host cannot connect to the kubernetes Service at {service}: {error}."),
            fix.into(),
        ));
    }
    if let Err(cause) = resolve(facts) {
        let fix = "`portolan status` shows where DNS listens, and what it waits for.";
        found.push((Fault, format!("On the host, {cause}."), fix.into()));
    }
    Ok(found)
}

pub fn from_pod(facts: &Facts, pod: &Namespace) -> Checked {
    ensure!(facts.api_service.is_some() || !facts.dns_addresses.is_empty(), "there is no Service to probe");
    let mut found = Vec::new();
    let (connected, resolved) =
        pod.run(|| (facts.api_service.map(|service| (service, connect(service))), resolve(facts)))?;
    if let Some((service, Err(error))) = connected {
        let outside = |backend: &SocketAddr| !facts.pod_ranges.iter().any(|range| range.contains(&backend.ip()));
        let (cause, fix) = match connect(service) {
            Err(_) => (format!("Neither the host nor the pod reaches {service}: {error}."), EXPLAIN.into()),
            Ok(()) if has_no_route(&error) => {
                let cause = format!("The host reaches the Service {service}, and the pod has no route to it: {error}.");
                let fix = "The pod network is at fault, not the proxy: check the CNI plugin, then recreate the pod.";
                return Ok(vec![(Fault, cause, fix.into())]);
            }
            Ok(()) if !facts.masquerades_outside && facts.api_backends.iter().any(outside) => (
                format!(
                    "The host connects to {service} and the pod does not: {error}. Its backends ({}) are outside \
                     the pod network, and may have no route back to pods.",
                    listed(&facts.api_backends)
                ),
                "Set proxy.masqueradeOutsideBackends: true, with proxy.clusterCIDRs.".into(),
            ),
            Ok(()) => (
                format!("The host connects to {service} and the pod does not: {error}."),
                "Check forwarding, the firewall's forward chains, and NetworkPolicies that select the pod.".into(),
            ),
        };
        found.push((Fault, cause, fix));
    }
    if let Err(cause) = resolved {
        let fix = "Check NetworkPolicies that select the pod, the host's input firewall, and dns.allow.";
        found.push((Fault, format!("In the pod, {cause}."), fix.into()));
    }
    Ok(found)
}

/// Whether the server gets an answer from its upstreams. The name is new, so no cache has it, and is reserved for tests.
pub fn forwards(server: SocketAddr) -> bool {
    let name = format!("portolan-doctor-{}.test", jiff::Timestamp::now().as_second());
    ask(server, &name, FORWARD_DEADLINE).is_ok_and(|code| code != ResponseCode::ServFail)
}

fn has_no_route(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NetworkUnreachable | ErrorKind::HostUnreachable)
}

fn connect(service: SocketAddr) -> io::Result<()> {
    TcpStream::connect_timeout(&service, DEADLINE).map(drop)
}

/// A pod of a dual-stack cluster asks only the first address.
fn resolve(facts: &Facts) -> Result<(), String> {
    let Some(&address) = facts.dns_addresses.first() else { return Ok(()) };
    let service = if facts.api_service.is_some() { "kubernetes.default." } else { "" };
    let name = format!("{service}svc.{}", facts.cluster_domain);
    match ask((address, facts.dns_port).into(), &name, DEADLINE) {
        Ok(ResponseCode::NoError) => Ok(()),
        Ok(code) => Err(format!("DNS at {address} answers \"{code}\" for {name}")),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Err(format!("DNS at {address} does not answer")),
        Err(error) => Err(format!("DNS at {address} cannot be asked: {error}")),
    }
}

fn ask(server: SocketAddr, name: &str, deadline: Duration) -> io::Result<ResponseCode> {
    let mut query = Message::query();
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(Name::from_ascii(name).map_err(io::Error::other)?, RecordType::A));
    let socket = UdpSocket::bind((Family::of(server.ip()).unspecified(), 0))?;
    socket.set_read_timeout(Some(deadline))?;
    socket.connect(server)?;
    socket.send(&query.to_vec().map_err(io::Error::other)?)?;
    let mut reply = [0; 512];
    let length = socket.recv(&mut reply)?;
    Ok(Message::from_vec(&reply[..length]).map_err(io::Error::other)?.metadata.response_code)
}
