//! `portolan-bench proxy`: connections, round trips and throughput through any address.

mod load;

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::value_parser;
use serde::Serialize;

pub use self::load::{Load, Run, Work};
use crate::interrupt;
use crate::output::{self, Output, figure};
use crate::target::Target;

pub const CONNECTIONS: u16 = 32;
pub const STREAMS: u16 = 4;

#[derive(clap::Args)]
pub struct Arguments {
    /// What leads to an echo, such as `portolan-bench serve`: ADDRESS:PORT, NAME:PORT or NAMESPACE/SERVICE[:PORT].
    /// Several are used in turn
    #[arg(required = true, value_name = "ADDRESS")]
    targets: Vec<Target>,
    /// The cluster to look Services up in [default: $KUBECONFIG, ~/.kube/config, or the pod's own]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// What to measure
    #[arg(long, value_enum, value_delimiter = ',', default_value = "connections,round-trips,throughput")]
    measure: Vec<Work>,
    /// How long each of them lasts
    #[arg(long, default_value = "5s", value_parser = output::duration)]
    duration: Duration,
    /// How many connections are being made at a time
    #[arg(long, default_value_t = CONNECTIONS, value_parser = value_parser!(u16).range(1..=1000))]
    connections: u16,
    /// How many streams carry the throughput
    #[arg(long, default_value_t = STREAMS, value_parser = value_parser!(u16).range(1..=1000))]
    streams: u16,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Report {
    interrupted: bool,
    runs: Vec<Run>,
}

pub fn main(arguments: &Arguments) -> anyhow::Result<()> {
    let resolve = |target: &Target| target.resolve(arguments.kubeconfig.as_deref(), None);
    let targets = arguments.targets.iter().map(resolve).collect::<anyhow::Result<Vec<_>>>()?;
    let mut runs = Vec::new();
    for &work in arguments.measure.iter().take_while(|_| !interrupt::is_requested()) {
        let parallel = match work {
            Work::Connections | Work::Handshakes => arguments.connections,
            Work::RoundTrips | Work::UdpRoundTrips => 1,
            Work::Throughput => arguments.streams,
        };
        let load = Load { targets: &targets, work, parallel, duration: arguments.duration, shows_progress: true };
        runs.push(load.run()?);
    }
    let report = Report { interrupted: interrupt::is_requested(), runs };
    arguments.output.print(&report)?;
    for Run { work, done, first_failure, .. } in &report.runs {
        ensure!(*done > 0, "no {} got through: {}", work.unit(), first_failure.as_deref().unwrap_or("time ran out"));
    }
    Ok(())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for run in &self.runs {
            match run.work {
                Work::Throughput => writeln!(f, "{} Gbit/s each way", figure(run.per_second * 8e-9))?,
                work => writeln!(f, "{} {} a second", figure(run.per_second), work.unit())?,
            }
            if let Some(latency) = run.latency {
                writeln!(f, "  latency {latency}")?;
            }
            if let Some(first) = &run.first_failure {
                writeln!(f, "  {} failures, the first at {first}", run.failures)?;
            }
            if run.generator_was_the_limit {
                writeln!(f, "  The load generator was the limit: it was {:.0}% busy.", 100.0 * run.generator_busy)?;
            }
        }
        if self.interrupted {
            writeln!(f, "Interrupted: these results are partial.")?;
        }
        Ok(())
    }
}
