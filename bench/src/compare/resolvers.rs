//! DNS servers side by side. All run on one node, behind Portolan's connection tracking, on one CPU, and are asked by
//! one pod from the same source ports.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use hickory_proto::rr::{Name, RData, Record};
use portolan_lab::{Addresses, DnsPod, Portolan, Process, Protocol, Service, json};

use super::dns_servers;
use super::figures::{Figure, Subject};
use super::session::Session;
use super::turns::{self, Entrant};
use crate::api::Write;
use crate::churn;
use crate::dns::{Load, Names, Pace, Question, Run, Workload};
use crate::services::ServiceName;
use crate::stage::machine::{self, pinned};
use crate::stage::objects::{Numbered, Side};
use crate::stage::site::{self, CLUSTER_DNS, NO_NAMES, Site};

const EXTERNAL_NAMES: u32 = 1000;
const CALIBRATION_NAMES: usize = 1000;
pub const IN_FLIGHT: u32 = 256;
/// A turn ends only when its lost queries have timed out, and all servers' idle work counts meanwhile.
const TIMEOUT: Duration = Duration::from_millis(250);
const SOCKETS: u16 = 8;
const FIRST_SOURCE_PORT: u16 = 20_000;
pub const STEADY_RATE: u32 = 2000;
const SLICES_A_SECOND: u32 = 200;
const CHURNING_SERVICES: u32 = 1000;

#[derive(Clone, Copy)]
struct Server<'a> {
    subject: Subject,
    address: SocketAddr,
    process: &'a Process,
}

pub struct Bench<'a> {
    session: &'a Session<'a>,
    pub portolan: Portolan,
    pub site: Site,
    services: Vec<ServiceName>,
    mix: Vec<Question>,
}

pub fn compare(session: &Session) -> anyhow::Result<()> {
    on_the_host(session)?;
    in_a_pod(session)
}

fn on_the_host(session: &Session) -> anyhow::Result<()> {
    let bench = Bench::new(session)?;
    let (node, upstream) = (&bench.site.node, session.lab.upstream().addresses()[0]);
    let at = |port| SocketAddr::new(bench.site.node.pod_gateway().v4, port);
    let (echo, coredns, knot, unbound) = pinned(session.cpus.server, || {
        anyhow::Ok((
            site::echo(node, at(5300))?,
            dns_servers::coredns(session, node, at(5301), upstream)?,
            dns_servers::knot(node, at(5302), &bench.services)?,
            dns_servers::unbound(node, at(5303), upstream)?,
        ))
    })??;
    let ours = bench.ours();
    let coredns = Server { subject: Subject::CoreDns, address: at(5301), process: &coredns };
    let knot = Server { subject: Subject::Knot, address: at(5302), process: &knot };
    let unbound = Server { subject: Subject::Unbound, address: at(5303), process: &unbound };
    let echo = Server { subject: Subject::Echo, address: at(5300), process: &echo };
    for server in [&coredns, &knot] {
        bench.site.first_answer(Instant::now(), server.address, Numbered(session.size() - 1))?;
    }

    let mix = &bench.mix[..];
    let echoed: Vec<_> = mix.iter().map(Question::echoed).collect();
    let outside = external_questions(session)?;
    for _ in 0..session.arguments.rounds {
        bench.saturate(Figure::ClusterDns, &[(&ours, mix), (&coredns, mix), (&knot, mix), (&echo, &echoed)])?;
        bench.saturate(Figure::OutsideDns, &[(&ours, &outside), (&coredns, &outside), (&unbound, &outside)])?;
        bench.calibrate(coredns.address)?;
    }
    Ok(())
}

/// The echo and Knot run in the DNS pod too, behind a Service of their own.
fn in_a_pod(session: &Session) -> anyhow::Result<()> {
    let mut _sockets = None;
    let bench = Bench::with(session, |site| {
        let daemon = session.launch_portolan_configured(site, json!({"dns": {"via": "pod"}}));
        _sockets = Some(DnsPod::start(&session.portolan, &site.node, &site.dns_pod, &[]));
        daemon
    })?;
    let (pod, frontend) = (&bench.site.dns_pod, Addresses::cluster_ip(21).v4);
    bench.portolan.wait_for_log("goes to this node's DNS pod");
    let service = Service::new("default", "dns-peers").cluster_ips([frontend]);
    let service = service.port("echo", Protocol::Udp, 5300, 5300).port("knot", Protocol::Udp, 5302, 5302);
    session.cluster.apply_service(&service, &[pod.endpoint()]);
    let at = |port| SocketAddr::new(pod.addresses().v4, port);
    let start = || anyhow::Ok((site::echo(pod, at(5300))?, dns_servers::knot(pod, at(5302), &bench.services)?));
    let (echo, knot) = pinned(session.cpus.server, start)??;
    let echo = Server { subject: Subject::Echo, address: (frontend, 5300).into(), process: &echo };
    let knot = Server { subject: Subject::Knot, address: (frontend, 5302).into(), process: &knot };
    bench.site.first_answer(Instant::now(), knot.address, Numbered(session.size() - 1))?;

    let echoed: Vec<_> = bench.mix.iter().map(Question::echoed).collect();
    for _ in 0..session.arguments.rounds {
        bench.saturate(Figure::PodDns, &[(&bench.ours(), &bench.mix), (&knot, &bench.mix), (&echo, &echoed)])?;
    }
    session.cluster.delete(&service);
    Ok(())
}

pub fn measure_alone(session: &Session) -> anyhow::Result<()> {
    let bench = Bench::new(session)?;
    (0..session.arguments.rounds).try_for_each(|_| bench.saturate(Figure::ClusterDns, &[(&bench.ours(), &bench.mix)]))
}

/// The API server shares the generator's CPU, and the generator goes first, so that the latency is the daemon's.
pub fn measure_under_churn(session: &Session) -> anyhow::Result<()> {
    let (bench, cpus) = (Bench::new(session)?, &session.cpus);
    let others = [session.cluster.api().process_ids(), vec![std::process::id()]].concat();
    others.iter().try_for_each(|process| machine::pin(*process, &[cpus.load]))?;
    let steady = |figure| {
        let ask = || bench.ask(CLUSTER_DNS, &bench.mix, Pace::Fixed { rate: STEADY_RATE }, session.arguments.duration);
        let (run, went_first) = machine::ahead_of_others(ask);
        if !went_first {
            session.remark(
                "Without root the generator could not go before the API server, which adds to the p99.".into(),
            )?;
        }
        run?.latency.map_or(Ok(()), |latency| session.record(figure, Subject::Portolan, latency.p99_ms))
    };
    let (churning, mut turn) = (CHURNING_SERVICES.min(session.size()), 0);
    for _ in 0..session.arguments.rounds {
        steady(Figure::IdleP99)?;
        // Each write moves a slice to the side that it is not on.
        let moved = move |turn: u32| Write::replace(Numbered(turn % churning).slice(Side::after(turn / churning + 1)));
        let mut turns = turn..;
        let next = move || moved(turns.next().unwrap_or_default());
        let (outcome, churned) = churn::during(&session.api, SLICES_A_SECOND, next, || steady(Figure::ChurnP99))?;
        outcome?;
        turn += churned.writes as u32;
        if let Some(shortfall) = churned.shortfall(SLICES_A_SECOND) {
            session.remark(format!("Under churn, {shortfall}."))?;
        }
    }
    others.iter().try_for_each(|process| machine::pin(*process, &cpus.all))?;
    (0..churning.min(turn))
        .try_for_each(|number| session.api.write(&Write::replace(Numbered(number).slice(Side::First))).map(drop))
}

fn external_questions(session: &Session) -> anyhow::Result<Vec<Question>> {
    let outside: Vec<_> = (0..EXTERNAL_NAMES).map(|number| format!("host-{number}.example.com.")).collect();
    for name in &outside {
        let address = RData::A(Ipv4Addr::new(192, 0, 2, 1).into());
        session.lab.upstream().add_record(Record::from_rdata(Name::from_ascii(name)?, 3600, address));
    }
    Names { outside: &outside, ..NO_NAMES }.questions(Workload::Outside)
}

impl<'a> Bench<'a> {
    fn new(session: &'a Session) -> anyhow::Result<Self> {
        Self::with(session, |site| session.launch_portolan(site, "auto"))
    }

    pub fn with(session: &'a Session, launch: impl FnOnce(&Site) -> Portolan) -> anyhow::Result<Self> {
        eprintln!("starting DNS on a new node");
        let site = Site::new(session)?;
        let portolan = pinned(session.cpus.server, || launch(&site))?;
        let services: Vec<_> = (0..session.size()).map(|number| Numbered(number).in_dns()).collect();
        let mix = Names { services: &services, ..NO_NAMES }.questions(Workload::Mix)?;
        let last = Numbered(session.size() - 1);
        site.first_packet(Instant::now(), last, Side::First)?;
        site.first_answer(Instant::now(), CLUSTER_DNS, last)?;
        // The work that follows a start is no query's.
        std::thread::sleep(session.arguments.duration);
        Ok(Self { session, portolan, site, services, mix })
    }

    fn ours(&self) -> Server<'_> {
        Server { subject: Subject::Portolan, address: CLUSTER_DNS, process: &self.portolan }
    }

    pub fn with_the_mix(
        &self,
        subject: Subject,
    ) -> anyhow::Result<Entrant<'_, impl FnMut(Duration) -> anyhow::Result<f64>>> {
        self.entrant(Server { subject, ..self.ours() }, &self.mix)
    }

    fn saturate(&self, figure: Figure, loads: &[(&Server, &[Question])]) -> anyhow::Result<()> {
        let entrants = loads.iter().map(|(server, questions)| self.entrant(**server, questions));
        turns::record_per_cpu_second(self.session, figure, &mut entrants.collect::<anyhow::Result<Vec<_>>>()?)
    }

    /// A shorter run comes first, to fill the caches.
    fn entrant<'s>(
        &'s self,
        server: Server<'s>,
        questions: &[Question],
    ) -> anyhow::Result<Entrant<'s, impl FnMut(Duration) -> anyhow::Result<f64> + use<'s, 'a>>> {
        let (session, pace) = (self.session, Pace::Closed { in_flight: IN_FLIGHT });
        self.ask(server.address, questions, pace, session.arguments.duration / 3)?;
        let mut questions = questions.to_vec();
        let turn = move |duration| {
            let run = self.ask(server.address, &questions, pace, duration)?;
            // The next turn goes on from here, or a small cache would hold all that it is asked.
            let next = run.sent as usize % questions.len();
            questions.rotate_left(next);
            if run.generator_was_the_limit {
                let name = server.subject.name();
                session.remark(format!(
                    "The DNS load generator was the limit for {name}. Figures count the server's CPU time."
                ))?;
            }
            Ok(run.right as f64)
        };
        Ok(Entrant { subject: server.subject, process: server.process, turn })
    }

    /// The harness and dnsperf take turns to ask a server that both can saturate, for names that its cache holds.
    fn calibrate(&self, server: SocketAddr) -> anyhow::Result<()> {
        let (session, pace) = (self.session, Pace::Closed { in_flight: IN_FLIGHT });
        let services = &self.services[..self.services.len().min(CALIBRATION_NAMES)];
        let hits = Names { services, ..NO_NAMES }.questions(Workload::Hits)?;
        let file = self.site.client.path("queries");
        fs::write(&file, services.iter().map(|service| NO_NAMES.full_name(service) + " A\n").collect::<String>())?;
        self.ask(server, &hits, pace, session.arguments.duration / 3)?;

        let mut generators = [Subject::Harness, Subject::Dnsperf];
        let done = turns::take(session, &mut generators, |generator, duration| {
            let rate = match generator {
                Subject::Harness => self.ask(server, &hits, pace, duration)?.right_per_second,
                _ => self.dnsperf(server, &file, duration)?,
            };
            Ok(rate * duration.as_secs_f64())
        })?;
        let seconds = session.arguments.duration.as_secs_f64();
        generators
            .into_iter()
            .zip(done)
            .try_for_each(|(who, done)| session.record(Figure::Calibration, who, done / seconds))
    }

    /// Its queries a second.
    fn dnsperf(&self, server: SocketAddr, queries: &Path, duration: Duration) -> anyhow::Result<f64> {
        let (ip, port, seconds) = (server.ip(), server.port(), duration.as_secs_f64());
        let flags = format!("-s {ip} -p {port} -c {SOCKETS} -q {IN_FLIGHT} -l {seconds} -d");
        let queries = queries.to_string_lossy();
        let arguments: Vec<_> = flags.split(' ').chain([&*queries]).collect();
        let report = pinned(self.session.cpus.load, || self.site.client.run("dnsperf", &arguments))?;
        machine::number_after(&report, "Queries per second:").with_context(|| format!("no rate in:\n{report}"))
    }

    pub fn ask(
        &self,
        server: SocketAddr,
        questions: &[Question],
        pace: Pace,
        duration: Duration,
    ) -> anyhow::Result<Run> {
        let load = Load {
            server,
            questions,
            tcp: false,
            pace,
            duration,
            timeout: TIMEOUT,
            sockets: SOCKETS,
            threads: 1,
            first_port: Some(FIRST_SOURCE_PORT),
            shows_progress: false,
        };
        let run = pinned(self.session.cpus.load, || self.site.client.enter(|| load.run()))??;
        ensure!(run.wrong == 0 && run.right > 0, "{server} did not answer rightly:\n{run}");
        if !run.is_clean() {
            self.session.remark(format!("Over 0.1% of one run's queries to {server} got no answer."))?;
        }
        Ok(run)
    }
}
