//! `portolan-bench compare`: Portolan and its peers in turn, in a sealed lab, on the same objects and loads.

mod api_cost;
mod chart;
mod dead_backend;
mod dns_servers;
mod figures;
mod forwarding;
mod goals;
mod ipvs;
mod large_service;
mod looking;
mod lookups;
mod relays;
mod resolvers;
mod results;
mod session;
mod stack;
mod table;
mod turns;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::{ValueEnum, value_parser};
use portolan_lab::{Ending, sealed_until};

use self::results::Results;
pub use self::results::Spread;
use self::session::Session;
use crate::interrupt;
use crate::output::{self, Output};
use crate::stage::{self, objects};

const RESULTS: &str = "results.json";
const COMPILERS: [&str; 2] = ["cc", "musl-gcc"];
const PEERS: [&str; 10] = [
    "kube-apiserver",
    "etcd",
    "conntrack",
    "kube-proxy",
    "xtables-legacy-multi",
    "coredns",
    "knotd",
    "unbound",
    "haproxy",
    "dnsperf",
];

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// Cold start, update latency, memory and new connections, beside kube-proxy (iptables-legacy) and CoreDNS
    Stack,
    /// The same for kube-proxy's nftables mode, once, since it takes minutes to start
    KubeProxyNftables,
    /// What one node costs the API server
    Api,
    /// Queries per CPU-second, beside CoreDNS, Knot, Unbound and an echo, and the harness beside dnsperf
    Dns,
    /// External names that no cache holds, beside CoreDNS and Unbound
    Forwarding,
    /// What glibc and musl wait for, beside kube-proxy and CoreDNS, with and without autopath
    Lookups,
    /// DNS latency, idle and while slices change
    Churn,
    /// One endpoint's change in a Service of 5,000, beside the same in a Service of one slice
    LargeService,
    /// Userspace mode: its start, updates and memory, and its traffic beside HAProxy
    Userspace,
    /// IPVS mode beside kube-proxy's, in a VM, once
    Ipvs,
    /// Connections while one backend of three is silent, beside kube-proxy and HAProxy
    DeadBackend,
    /// Healthy backends, with failover and without
    FailoverCost,
    /// DNS and new connections, beside a daemon that `top` looks at, or beside --baseline
    Looking,
    /// Portolan alone, at the sizes of --growth
    Growth,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder for results.json, results.md and the charts
    #[arg(long, value_name = "DIR", default_value = "bench-results")]
    out: PathBuf,
    #[command(flatten)]
    daemon: stage::Daemon,
    /// Another build of the daemon, for the part `looking`
    #[arg(long, value_name = "FILE", value_parser = existing_file)]
    baseline: Option<PathBuf>,
    /// What to measure [default: everything]
    #[arg(long, value_enum, value_name = "PART", value_delimiter = ',')]
    only: Vec<Part>,
    /// What to leave out
    #[arg(long, value_enum, value_name = "PART", value_delimiter = ',')]
    skip: Vec<Part>,
    /// How many Services the cluster has, with 5 endpoints each
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u32).range(2..=objects::MOST_SERVICES))]
    services: u32,
    /// The other sizes at which Portolan is measured
    #[arg(long, value_name = "SERVICES", value_delimiter = ',', default_value = "5000,50000")]
    #[arg(value_parser = value_parser!(u32).range(2..=objects::MOST_SERVICES))]
    growth: Vec<u32>,
    /// How often each figure is measured
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..=9))]
    rounds: u32,
    /// How long each load lasts
    #[arg(long, default_value = "3s", value_parser = output::duration)]
    duration: Duration,
    /// How many slice writes a round's update latency is the median of
    #[arg(long, default_value_t = 7, value_parser = value_parser!(u32).range(1..=1000))]
    updates: u32,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub struct ReportArguments {
    /// A folder that `compare` has written
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    #[command(flatten)]
    output: Output,
}

impl Arguments {
    fn wants(&self, part: Part) -> bool {
        (self.only.is_empty() || self.only.contains(&part)) && !self.skip.contains(&part)
    }
}

fn existing_file(path: &str) -> std::io::Result<PathBuf> {
    fs::canonicalize(path)
}

pub fn main(arguments: &Arguments) -> anyhow::Result<()> {
    let portolan = arguments.daemon.find()?;
    stage::require(&PEERS)?;
    stage::require(if arguments.wants(Part::Lookups) { &COMPILERS } else { &[] })?;
    let out = &arguments.out;
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    // An earlier run's results must not pass for this one's.
    Results::new(arguments.services).save(&out.join(RESULTS))?;

    let ending = sealed_until(interrupt::is_requested, |lab| {
        // The lab's waits end in a panic.
        let (file, report) = (out.join(RESULTS), std::panic::take_hook());
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            note_failure(&file, panic.to_string());
        }));
        if let Err(error) = Session::start(lab, arguments, portolan).and_then(|session| run(&session)) {
            note_failure(&out.join(RESULTS), format!("{error:#}"));
            std::process::exit(1);
        }
    });
    let results = render(out, &arguments.output)?;
    match ending {
        Ending::Finished => ensure!(results.complete, "the run ended early"),
        Ending::Stopped => eprintln!("Interrupted: {} holds what was measured so far.", out.display()),
        Ending::Failed => {
            let cause = results.failure.as_deref().unwrap_or("its cause is above the logs");
            bail!("the run failed, and {} holds what was measured until then: {cause}", out.display())
        }
    }
    Ok(())
}

/// Only the first is kept, since it causes the others.
fn note_failure(file: &Path, cause: String) {
    let noted = Results::load(file).and_then(|mut results| {
        results.failure.get_or_insert_with(|| cause.clone());
        results.save(file)
    });
    if noted.is_err() {
        eprintln!("{cause}");
    }
}

pub fn report(arguments: &ReportArguments) -> anyhow::Result<()> {
    render(&arguments.folder, &arguments.output).map(drop)
}

fn render(folder: &Path, output: &Output) -> anyhow::Result<Results> {
    let results = Results::load(&folder.join(RESULTS))?;
    fs::write(folder.join("results.md"), results.to_string()).context("cannot write the table")?;
    chart::draw_all(&results, folder).context("cannot draw the charts")?;
    output.print(&results)?;
    Ok(results)
}

/// The cluster only grows, so the sizes are taken in rising order.
fn run(session: &Session) -> anyhow::Result<()> {
    let arguments = session.arguments;
    let mut sizes = if arguments.wants(Part::Growth) { arguments.growth.clone() } else { Vec::new() };
    sizes.extend((arguments.only != [Part::Growth]).then_some(arguments.services));
    sizes.sort_unstable();
    sizes.dedup();
    for size in sizes {
        session.grow_to(size)?;
        if size != arguments.services || arguments.only == [Part::Growth] {
            stack::measure_alone(session)?;
            resolvers::measure_alone(session)?;
            continue;
        }
        type Measure = fn(&Session) -> anyhow::Result<()>;
        let parts: [(Part, Measure); 13] = [
            (Part::Stack, stack::compare),
            (Part::Api, api_cost::compare),
            (Part::Dns, resolvers::compare),
            (Part::Forwarding, forwarding::compare),
            (Part::Lookups, lookups::compare),
            (Part::Churn, resolvers::measure_under_churn),
            (Part::LargeService, large_service::measure),
            (Part::Userspace, stack::measure_userspace),
            (Part::Userspace, relays::compare),
            (Part::Ipvs, ipvs::compare),
            (Part::DeadBackend, dead_backend::compare),
            (Part::FailoverCost, dead_backend::measure_cost),
            (Part::Looking, looking::compare),
        ];
        parts.iter().filter(|(part, _)| arguments.wants(*part)).try_for_each(|(_, measure)| measure(session))?;
        stack::compare_connections(session)?;
    }
    session.finish()
}
