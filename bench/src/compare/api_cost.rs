//! What one node costs the API server: to start, to restart or upgrade, and for each slice that is written.

use std::ops::DerefMut;
use std::time::{Duration, Instant};

use anyhow::Context;
use portolan_lab::{KubeProxyMode, Process};

use super::figures::{Figure, Subject};
use super::session::Session;
use crate::api::Write;
use crate::stage::machine::number_after;
use crate::stage::objects::{Numbered, Side};
use crate::stage::site::Site;
use crate::sys::clock::process_cpu;

const WRITES: u32 = 100;

pub fn compare(session: &Session) -> anyhow::Result<()> {
    for _ in 0..session.arguments.rounds {
        for subject in [Subject::Portolan, Subject::KubeProxy] {
            measure(session, subject)?;
        }
    }
    Ok(())
}

fn measure(session: &Session, subject: Subject) -> anyhow::Result<()> {
    let (site, service) = (Site::new(session)?, Numbered(session.size() - 1));
    let launch = || -> Box<dyn DerefMut<Target = Process>> {
        match subject {
            Subject::Portolan => Box::new(session.launch_portolan(&site, "auto")),
            _ => Box::new(Box::new(session.launch_kube_proxy(&site, KubeProxyMode::IptablesLegacy))),
        }
    };
    let cpu = || session.cluster.api().process_ids().into_iter().map(process_cpu).sum::<std::io::Result<Duration>>();
    let mut counted = site.received()?;
    let mut received = || site.received().map(|now| (now - std::mem::replace(&mut counted, now)) as f64);

    let (server, node) = (session.lab.gateway(), site.node.addresses().v4);
    let count = format!("type filter hook input priority 0; ip saddr {node} tcp dport 6443 tcp flags == syn counter");
    server.run("nft", &[&format!("add table ip opened {{ chain input {{ {count}; }}; }}")]);

    let (cpu_before, mut proxy) = (cpu()?, launch());
    site.first_packet(Instant::now(), service, Side::First)?;
    session.record(Figure::ApiStartCpu, subject, (cpu()? - cpu_before).as_secs_f64())?;
    session.record(Figure::ApiStartBytes, subject, received()? / 1e6)?;

    // Another Service moves last, which shows that every write has arrived.
    for moves in 1..=WRITES - 2 {
        session.api.write(&Write::replace(Numbered(0).slice(Side::after(moves))))?;
    }
    for side in [Side::Second, Side::First] {
        site.follow(session, service, side)?;
    }
    session.record(Figure::ApiWriteBytes, subject, received()? / f64::from(WRITES))?;
    let opened = number_after(&server.run("nft", &["list table ip opened"]), "packets").context("nft has no count")?;
    server.run("nft", &["delete table ip opened"]);
    session.record(Figure::ApiConnections, subject, opened)?;

    proxy.stop();
    received()?;
    let proxy = launch();
    site.follow(session, service, Side::Second)?;
    session.record(Figure::ApiRestartBytes, subject, received()? / 1e6)?;

    // kube-proxy cannot run twice on a node, so its upgrade is a restart.
    let successor = (subject == Subject::Portolan).then(launch);
    successor.iter().for_each(|_| proxy.wait_for_log("the successor serves"));
    site.follow(session, service, Side::First)?;
    successor.map_or(Ok(()), |_| session.record(Figure::ApiUpgradeBytes, subject, received()? / 1e6))
}
