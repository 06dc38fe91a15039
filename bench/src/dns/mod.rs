//! `portolan-bench dns`: the rate and latency of any DNS server.

pub mod link;
mod load;
mod question;
mod search;
mod tally;
mod workload;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, fs};

use anyhow::{Context, ensure};
use clap::value_parser;
use serde::Serialize;

pub use self::load::{Load, Pace};
pub use self::question::{Expect, Question, Verdict, after_name};
use self::search::Search;
pub use self::tally::Run;
pub use self::workload::{Names, Workload};
use crate::api::Api;
use crate::interrupt;
use crate::output::{self, Output, figure};
use crate::services;
use crate::target::Target;

const MOST_FILE_BYTES: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    server: Server,
    /// What to ask. The names and their right answers come from the cluster
    #[arg(long, value_enum, default_value = "mix")]
    workload: Workload,
    /// A file of queries in dnsperf's format, in place of a workload
    #[arg(long, value_name = "FILE", conflicts_with_all = ["workload", "outside"])]
    queries: Option<PathBuf>,
    /// External names that have an IPv4 address
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    outside: Vec<String>,
    /// The cluster to take names from [default: $KUBECONFIG, ~/.kube/config, or the pod's own]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Ask over TCP
    #[arg(long)]
    tcp: bool,
    /// Send this many queries a second, in place of a closed loop
    #[arg(long, value_parser = value_parser!(u32).range(1..=100_000_000))]
    rate: Option<u32>,
    /// Then search for the highest rate with under 0.1% loss, in up to 12 more runs
    #[arg(long, conflicts_with = "rate")]
    search: bool,
    /// How long a run lasts
    #[arg(long, default_value = "10s", value_parser = output::duration)]
    duration: Duration,
    /// After this long, a query is lost
    #[arg(long, default_value = "2s", value_parser = output::duration)]
    timeout: Duration,
    /// How many queries the closed loop keeps unanswered
    #[arg(long, default_value_t = 128, value_parser = value_parser!(u32).range(1..=32_768))]
    in_flight: u32,
    /// How many UDP source ports or TCP connections to use
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u16).range(1..=1000))]
    sockets: u16,
    /// How many threads share them
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..=256))]
    threads: u16,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub struct Server {
    /// The DNS server: an address, a name or NAMESPACE/SERVICE, with or without :PORT [default: the first in
    /// /etc/resolv.conf]
    #[arg(long, value_name = "ADDRESS")]
    server: Option<Target>,
    /// The cluster's DNS domain
    #[arg(long, value_name = "DOMAIN", default_value = "cluster.local")]
    pub cluster_domain: String,
}

impl Server {
    pub fn address(&self, kubeconfig: Option<&Path>) -> anyhow::Result<SocketAddr> {
        let from_resolv_conf = || {
            let config = resolv_conf::Config::parse(fs::read("/etc/resolv.conf").ok()?).ok()?;
            Some(SocketAddr::new(config.nameservers.first()?.into(), 53))
        };
        match &self.server {
            Some(server) => server.resolve(kubeconfig, Some(53)),
            None => from_resolv_conf().context("/etc/resolv.conf names no server: pass --server ADDRESS"),
        }
    }
}

#[derive(Serialize)]
struct Report {
    server: SocketAddr,
    interrupted: bool,
    #[serde(flatten)]
    run: Run,
    search: Option<Search>,
}

pub fn main(arguments: &Arguments) -> anyhow::Result<()> {
    let Arguments { tcp, rate, duration, timeout, in_flight, sockets, threads, .. } = *arguments;
    let (server, questions) = (arguments.server.address(arguments.kubeconfig.as_deref())?, questions(arguments)?);
    eprintln!("asking {server} over {}, from a list of {} queries", if tcp { "TCP" } else { "UDP" }, questions.len());
    let load = Load {
        server,
        questions: &questions,
        tcp,
        pace: rate.map_or(Pace::Closed { in_flight }, |rate| Pace::Fixed { rate }),
        duration,
        timeout,
        sockets: sockets.max(threads),
        threads,
        first_port: None,
        shows_progress: true,
    };
    let run = load.run()?;
    let search = (arguments.search && run.right > 0).then(|| search::search(&load, run.right_per_second.ceil() as u32));
    let (sent, right, wrong) = (run.sent, run.right, run.wrong);
    arguments.output.print(&Report {
        server,
        run,
        search: search.transpose()?,
        interrupted: interrupt::is_requested(),
    })?;
    ensure!(wrong == 0, "{server} answered {wrong} of {sent} queries wrongly");
    ensure!(right > 0, "{server} gave no whole answer to any of {sent} queries");
    Ok(())
}

fn questions(arguments: &Arguments) -> anyhow::Result<Vec<Question>> {
    if let Some(file) = &arguments.queries {
        return read_queries(file).with_context(|| format!("cannot use {}", file.display()));
    }
    let services = match arguments.workload {
        Workload::Outside => Vec::new(),
        _ => Api::connect(arguments.kubeconfig.as_deref())
            .and_then(|api| services::from_cluster(&api))
            .context("cannot take names from the cluster (--queries FILE needs none)")?,
    };
    Names { domain: &arguments.server.cluster_domain, services: &services, outside: &arguments.outside }
        .questions(arguments.workload)
}

fn read_queries(file: &Path) -> anyhow::Result<Vec<Question>> {
    let text = std::io::read_to_string(std::io::Read::take(fs::File::open(file)?, MOST_FILE_BYTES + 1))?;
    ensure!(text.len() as u64 <= MOST_FILE_BYTES, "it is larger than {} MiB", MOST_FILE_BYTES >> 20);
    workload::parse_queries(&text)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.run)?;
        if let Some(search) = &self.search {
            match search.highest_rate {
                Some(rate) => writeln!(f, "Highest rate with under 0.1% loss: {} a second.", figure(rate.into()))?,
                None => writeln!(f, "No rate that was tried had under 0.1% loss.")?,
            }
            if search.generator_was_the_limit {
                writeln!(f, "The load generator could not go higher, so the server may do more.")?;
            }
        }
        if self.interrupted {
            writeln!(f, "Interrupted: these results are partial.")?;
        }
        Ok(())
    }
}
