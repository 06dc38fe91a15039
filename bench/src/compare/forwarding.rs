//! External names that no cache holds. The servers run as in `resolvers`, and share an upstream that answers at once.

use std::cell::Cell;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use portolan_lab::json;

use super::dns_servers;
use super::figures::{Figure, Subject};
use super::resolvers::{Bench, IN_FLIGHT, STEADY_RATE};
use super::session::Session;
use super::turns::{self, Entrant};
use crate::dns::{Pace, Question, Run};
use crate::stage::machine::pinned;
use crate::stage::objects::Numbered;
use crate::stage::site::{self, CLUSTER_DNS};

/// No forwarder gets near this many a second, so a turn never comes round to its first name.
const MOST_A_SECOND: f64 = 300_000.0;

pub fn compare(session: &Session) -> anyhow::Result<()> {
    let upstream = SocketAddr::new(session.lab.gateway().addresses().v4, 5353);
    let _upstream = pinned(session.cpus.load, || site::fast_upstream(session.lab.gateway(), upstream))??;
    let settings = json!({"dns": {"upstreams": [upstream]}});
    let bench = Bench::with(session, |site| session.launch_portolan_configured(site, settings))?;
    let node = &bench.site.node;
    let at = |port| SocketAddr::new(node.pod_gateway().v4, port);
    let (coredns, unbound) = pinned(session.cpus.server, || {
        let coredns = dns_servers::coredns(session, node, at(5301), upstream)?;
        anyhow::Ok((coredns, dns_servers::unbound(node, at(5303), upstream)?))
    })??;
    bench.site.first_answer(Instant::now(), at(5301), Numbered(session.size() - 1))?;
    let servers = [
        (Subject::Portolan, CLUSTER_DNS, &*bench.portolan),
        (Subject::CoreDns, at(5301), &coredns),
        (Subject::Unbound, at(5303), &unbound),
    ];

    let asked = Cell::new(0);
    let ask = |server, pace, duration: Duration| -> anyhow::Result<Run> {
        let rate = if let Pace::Fixed { rate } = pace { 2.0 * f64::from(rate) } else { MOST_A_SECOND };
        let questions = Question::never_asked(asked.get(), (rate * duration.as_secs_f64()) as usize + 1000)?;
        let run = bench.ask(server, &questions, pace, duration)?;
        ensure!(run.sent <= questions.len() as u64, "{server} was asked some names twice");
        asked.set(asked.get() + run.sent);
        Ok(run)
    };
    let saturate = |server, duration| Ok(ask(server, Pace::Closed { in_flight: IN_FLIGHT }, duration)?.right as f64);
    // Once its cache is full, a server also pays for making room.
    servers.iter().try_for_each(|(_, server, _)| saturate(*server, session.arguments.duration).map(drop))?;
    for _ in 0..session.arguments.rounds {
        let mut entrants = servers.map(|(subject, server, process)| Entrant {
            subject,
            process,
            turn: move |duration| saturate(server, duration),
        });
        turns::record_per_cpu_second(session, Figure::UncachedDns, &mut entrants)?;
        let latencies = turns::medians(session, &servers, |(_, server, _), duration| {
            let latency = ask(*server, Pace::Fixed { rate: STEADY_RATE }, duration)?.latency;
            Ok(latency.context("no query was answered")?.p99_ms)
        })?;
        for ((subject, ..), p99) in servers.into_iter().zip(latencies) {
            session.record(Figure::UncachedP99, subject, p99)?;
        }
    }
    Ok(())
}
