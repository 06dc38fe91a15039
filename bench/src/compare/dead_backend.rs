//! One backend of three falls silent while the cluster calls it ready, and what it costs to be prepared for that.

use std::fmt::Write;
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use portolan_lab::{
    Addresses, Arrivals, Attempt, Fault, KubeProxyMode, Pod, Probe, Protocol, Service, Wiring, json, wait_until,
};

use super::figures::{Figure, Subject};
use super::session::Session;
use super::{relays, turns};
use crate::proxy::{CONNECTIONS, STREAMS, Work};
use crate::stage::machine::pinned;
use crate::stage::objects::TARGET_PORT;
use crate::stage::site::Site;

const FRONTEND: SocketAddr = SocketAddr::new(Addresses::cluster_ip(20).v4, 80);
const RATE: u32 = 50;
const CLIENT_PATIENCE: Duration = Duration::from_secs(5);
/// The time that a proxy gets to notice, before delays count against it.
const GRACE: Duration = Duration::from_secs(2);
const VICTIM: &str = "victim";

/// All proxies meet the same outage at the same time, each on a node of its own.
pub fn compare(session: &Session) -> anyhow::Result<()> {
    eprintln!("starting four proxies for a backend that dies");
    let home = session.lab.add_node(Wiring::Routed);
    let pods = [VICTIM, "first-survivor", "second-survivor"].map(|name| home.add_pod(name));
    pods.iter().for_each(|pod| drop(pod.serve(TARGET_PORT)));
    let service = Service::new("default", "mortal").cluster_ips([FRONTEND.ip()]);
    let service = service.port("http", Protocol::Tcp, FRONTEND.port(), TARGET_PORT);
    session.cluster.apply_service(&service, &pods.each_ref().map(Pod::endpoint));

    let subjects = [Subject::Portolan, Subject::PortolanUserspace, Subject::KubeProxy, Subject::HaProxy];
    let sites = subjects.iter().map(|_| Site::new(session)).collect::<anyhow::Result<Vec<_>>>()?;
    let _proxies = (
        session.launch_portolan(&sites[0], "nftables"),
        session.launch_portolan(&sites[1], "userspace"),
        session.launch_kube_proxy(&sites[2], KubeProxyMode::IptablesLegacy),
        relays::haproxy_with(&sites[3], &checked_backends(&pods)?)?,
    );
    let probes = Vec::from_iter(sites.iter().map(|site| impatient_client(&site.client)));
    probes.iter().for_each(|probe| wait_until("each proxy to serve", || probe.send().backend().is_some()));

    for round in 0..session.arguments.rounds {
        let traffic = Vec::from_iter(probes.iter().map(|probe| Arrivals::start(vec![probe.clone()], RATE)));
        sleep(GRACE);
        pods[0].fail(Fault::Blackout);
        let died = Instant::now();
        // Each round ends at another point between two of a proxy's checks.
        sleep(2 * GRACE + 4 * session.arguments.duration + Duration::from_millis(1100) * round);
        pods[0].recover();
        let returned = Instant::now();
        for (subject, traffic) in subjects.into_iter().zip(traffic) {
            let is_back = |it: &Attempt| it.began >= returned && it.outcome.backend() == Some(VICTIM);
            wait_until("the backend to get traffic again", || traffic.so_far().iter().any(is_back));
            let attempts = traffic.so_far();
            let percent = |from: Instant, is_bad: fn(&Attempt) -> bool| {
                let those = attempts.iter().filter(|it| (from..returned).contains(&it.began));
                100.0 * those.clone().filter(|it| is_bad(it)).count() as f64 / those.count() as f64
            };
            session.record(Figure::DeadBackendFailures, subject, percent(died, Attempt::has_failed))?;
            session.record(Figure::DeadBackendDelays, subject, percent(died + GRACE, |it| !it.was_prompt()))?;
            let back = attempts.iter().find(|it| is_back(it)).map_or(returned, |it| it.began);
            session.record(Figure::DeadBackendReturn, subject, (back - returned).as_secs_f64())?;
        }
    }
    session.cluster.delete(&service);
    Ok(())
}

/// It gets three draws of a backend, where a recent Linux would get five.
fn impatient_client(client: &Pod) -> Probe {
    client.back_off_at_once();
    Probe::new(client, Protocol::Tcp, FRONTEND).timeout(CLIENT_PATIENCE)
}

/// HAProxy's own means: checks at their default pace, and a second try elsewhere after a second.
fn checked_backends(pods: &[Pod]) -> anyhow::Result<String> {
    let mut section = format!("listen mortal\n bind {FRONTEND}\n timeout connect 1s\n option redispatch 1\n");
    for pod in pods {
        writeln!(section, " server {} {}:{TARGET_PORT} check", pod.name(), pod.addresses().v4)?;
    }
    Ok(section)
}

/// Healthy backends, with failover and without.
pub fn measure_cost(session: &Session) -> anyhow::Result<()> {
    let kernel = [Figure::FailoverConnections, Figure::FailoverThroughput];
    let relay = [Figure::FailoverRelayConnections, Figure::FailoverRelayThroughput];
    for (mode, [connections, throughput]) in [("nftables", kernel), ("userspace", relay)] {
        eprintln!("starting {mode} mode with and without failover on new nodes");
        let start = |subject, enabled| {
            let (site, settings) = (Site::new(session)?, json!({"mode": mode, "failover": {"enabled": enabled}}));
            let daemon = pinned(session.cpus.server, || session.launch_portolan_with(&site, settings))?;
            site.wait_for_targets(session)?;
            anyhow::Ok((subject, site, daemon))
        };
        let running = [start(Subject::Portolan, true)?, start(Subject::PortolanWithoutFailover, false)?];
        let mut both = running.each_ref().map(|(subject, site, _)| (*subject, site));
        turns::record_rates(session, connections, &mut both, (Work::Connections, CONNECTIONS, 1.0), mode)?;
        turns::record_rates(session, throughput, &mut both, (Work::Throughput, STREAMS, 8e-9), mode)?;
    }
    Ok(())
}
