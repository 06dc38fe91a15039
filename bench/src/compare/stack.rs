//! A node's whole service stack from a cold start: how soon it serves, how fast it follows, and what it holds.

use std::fs;
use std::ops::DerefMut;
use std::thread::sleep;
use std::time::{Duration, Instant};

use portolan_lab::{BlackHole, CoreDns, Host, KubeProxyMode, Process};

use super::figures::{Figure, Subject};
use super::results::Spread;
use super::session::Session;
use super::{Part, turns};
use crate::api::Write;
use crate::proxy::{CONNECTIONS, Work};
use crate::stage::machine::{descriptors, kernel_mib, peak_mib, resident_mib, settled_kernel_mib};
use crate::stage::objects::{Numbered, Side};
use crate::stage::site::{self, CLUSTER_DNS, Site};

/// kube-proxy syncs at most once a second, and that limit must delay no write.
pub const BETWEEN_WRITES: Duration = Duration::from_millis(1100);

pub fn compare(session: &Session) -> anyhow::Result<()> {
    for round in 0..session.arguments.rounds {
        for subject in [Subject::Portolan, Subject::Pair] {
            let mut stack = Stack::start(session, subject)?;
            // A relist needs the API server restarted, which is slow.
            if round + 1 == session.arguments.rounds {
                stack.relist()?;
            }
            stack.restart()?;
        }
    }
    Ok(())
}

pub fn measure_alone(session: &Session) -> anyhow::Result<()> {
    (0..session.arguments.rounds).try_for_each(|_| Stack::start(session, Subject::Portolan)?.restart())
}

pub fn measure_userspace(session: &Session) -> anyhow::Result<()> {
    (0..session.arguments.rounds).try_for_each(|_| Stack::start(session, Subject::PortolanUserspace).map(drop))
}

/// The median time from a slice's write to the first packet that follows it, in ms. An uncounted move comes first, and
/// the slice ends where it began.
pub fn update_latency(session: &Session, client: &Host, pause: Duration, counted: u32) -> anyhow::Result<f64> {
    let (service, mut times) = (Numbered(session.size() / 2), Vec::new());
    for moves in 1..=(counted + 1).next_multiple_of(2) {
        sleep(pause);
        times.push(site::follow(client, session, service, Side::after(moves))?.as_secs_f64() * 1e3);
    }
    Ok(Spread::of(times.into_iter().skip(1).take(counted as usize)).map_or(f64::NAN, |spread| spread.median))
}

/// kube-proxy's nftables mode takes minutes to start, so its one start serves all its figures.
pub fn compare_connections(session: &Session) -> anyhow::Result<()> {
    let (arguments, mut stacks) = (session.arguments, Vec::new());
    if arguments.wants(Part::KubeProxyNftables) {
        stacks.push(Stack::start(session, Subject::PairNftables)?);
    }
    if arguments.wants(Part::Stack) {
        for subject in [Subject::Portolan, Subject::Pair] {
            stacks.push(Stack::launch(session, Site::new(session)?, subject)?.0);
        }
    }
    // Each new node moves the DNS Service's endpoint. A later write shows that every proxy is done with that.
    let service = Numbered(session.size() / 2);
    for side in [Side::Second, Side::First] {
        stacks.iter().try_for_each(|stack| stack.site.follow(session, service, side).map(drop))?;
    }
    stacks.iter().try_for_each(|stack| stack.site.wait_for_targets(session))?;
    for _ in 0..arguments.rounds {
        let done = turns::take(session, &mut stacks, |stack, duration| stack.connect(duration))?;
        for (stack, done) in stacks.iter().zip(done) {
            session.record(Figure::Connections, stack.subject, done / arguments.duration.as_secs_f64())?;
        }
    }
    Ok(())
}

struct Stack<'a> {
    session: &'a Session<'a>,
    subject: Subject,
    processes: Vec<Box<dyn DerefMut<Target = Process>>>,
    site: Site,
}

impl<'a> Stack<'a> {
    /// Measures the start, the updates and the memory.
    fn start(session: &'a Session, subject: Subject) -> anyhow::Result<Self> {
        let site = Site::new(session)?;
        let kernel_before = settled_kernel_mib()?;
        let (stack, took) = Self::launch(session, site, subject)?;
        session.record(Figure::ColdStart, subject, took.as_secs_f64())?;
        let update = update_latency(session, &stack.site.client, BETWEEN_WRITES, session.arguments.updates)?;
        session.record(Figure::Update, subject, update)?;
        session.record(Figure::KernelMemory, subject, kernel_mib()? - kernel_before)?;
        stack.add_up(Figure::Memory, resident_mib)?;
        stack.add_up(Figure::PeakMemory, peak_mib)?;
        stack.add_up(Figure::Descriptors, descriptors)?;
        if subject == Subject::Portolan {
            stack.repair()?;
        }
        Ok(stack)
    }

    /// Also gives the time until the first right packet and answer.
    fn launch(session: &'a Session, site: Site, subject: Subject) -> anyhow::Result<(Self, Duration)> {
        eprintln!("starting {} on a new node", subject.name());
        fs::write(site.dns_pod.path("Corefile"), CoreDns::corefile(&session.cluster, "cache 30"))?;
        let mut stack = Self { session, subject, processes: Vec::new(), site };
        let took = stack.run(Side::First)?;
        Ok((stack, took))
    }

    /// Starts the programs, and gives the time until Services work, and the last one leads to `side` and resolves.
    fn run(&mut self, side: Side) -> anyhow::Result<Duration> {
        let (Self { session, site, .. }, last) = (&*self, Numbered(self.session.size() - 1));
        let pair = |mode| -> Vec<Box<dyn DerefMut<Target = Process>>> {
            let coredns = site.dns_pod.spawn("coredns", &["-conf".as_ref(), site.dns_pod.path("Corefile").as_os_str()]);
            vec![Box::new(Box::new(session.launch_kube_proxy(site, mode))), Box::new(Box::new(coredns))]
        };
        let started = Instant::now();
        self.processes = match self.subject {
            Subject::Pair => pair(KubeProxyMode::IptablesLegacy),
            Subject::PairNftables => pair(KubeProxyMode::Nftables),
            Subject::PortolanUserspace => vec![Box::new(session.launch_portolan(site, "userspace")) as _],
            _ => vec![Box::new(session.launch_portolan(site, "auto")) as _],
        };
        // A proxy may write its rules in several steps and in any order, so one Service alone would tell too little.
        for service in site::targets(self.session).filter(|service| service.0 != last.0) {
            self.site.first_packet(started, service, Side::First)?;
        }
        self.site.first_packet(started, last, side)?;
        self.site.first_answer(started, CLUSTER_DNS, last)
    }

    /// A slice moves while the programs are down, since their rules would serve an unchanged one anyway.
    fn restart(&mut self) -> anyhow::Result<()> {
        let last = Numbered(self.session.size() - 1);
        for mut process in self.processes.drain(..) {
            process.stop();
        }
        self.session.api.write(&Write::replace(last.slice(Side::Second)))?;
        let took = self.run(Side::Second)?;
        self.session.record(Figure::Restart, self.subject, took.as_secs_f64())?;
        self.site.follow(self.session, last, Side::First).map(drop)
    }

    /// It counts from the end of `nft`, which may take seconds to read the table before it deletes.
    fn repair(&self) -> anyhow::Result<()> {
        let service = Numbered(self.session.size() / 3);
        let (address, port) = (service.frontend().ip(), service.frontend().port());
        self.site.node.run("nft", &[&format!("delete element ip portolan frontends {{ {address} . tcp . {port} }}")]);
        let took = self.site.first_packet(Instant::now(), service, Side::First)?;
        self.session.record(Figure::Repair, self.subject, took.as_secs_f64() * 1e3)
    }

    fn add_up(&self, figure: Figure, of_process: fn(u32) -> anyhow::Result<f64>) -> anyhow::Result<()> {
        let total = self.processes.iter().map(|process| of_process(process.id())).sum::<anyhow::Result<f64>>()?;
        self.session.record(figure, self.subject, total)
    }

    /// How many connections it makes in that time.
    fn connect(&self, duration: Duration) -> anyhow::Result<f64> {
        let run = self.site.load(self.session, Work::Connections, CONNECTIONS, duration, self.session.cpus.server)?;
        if run.generator_was_the_limit {
            self.session.remark(
                "The load generator's CPU was the limit on new connections. The kernel runs a proxy's rules on that \
                 CPU, so their cost shows."
                    .into(),
            )?;
        }
        Ok(run.per_second * duration.as_secs_f64())
    }

    /// A restarted API server has no history, so a watch that missed a write must list again.
    fn relist(&self) -> anyhow::Result<()> {
        let (service, before) = (Numbered(self.session.size() / 2), self.site.received()?);
        let hole = BlackHole::new(self.session.lab, &self.site.node, true);
        self.session.api.write(&Write::replace(service.slice(Side::Second)))?;
        self.session.cluster.api().restart();
        drop(hole);
        self.site.first_packet(Instant::now(), service, Side::Second)?;
        self.site.follow(self.session, service, Side::First)?;
        sleep(self.session.arguments.duration);
        if self.site.received()? - before < before / 4 {
            let name = self.subject.name();
            self.session
                .remark(format!("{name} read little after the API server's restart, so it may not have relisted."))?;
        }
        self.add_up(Figure::MemoryAfterRelist, resident_mib)
    }
}
