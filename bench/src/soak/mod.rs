//! `portolan-bench soak`: one daemon that is never restarted, under churn, queries and connections.

mod loads;
mod readings;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::value_parser;
use portolan_lab::{Ending, Lab, json, sealed_until};

use self::loads::Loads;
use self::readings::{Reading, Report};
use crate::interrupt;
use crate::output::{self, Output};
use crate::stage::objects::{self, Numbered};
use crate::stage::site::{self, CLUSTER_DNS, Site};
use crate::stage::{self, Stage};

/// One a minute, but never so few that a quarter of them has no middle.
const FEWEST_READINGS: u32 = 12;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    daemon: stage::Daemon,
    /// How many Services the cluster has, with 5 endpoints each
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u32).range(2..=objects::MOST_SERVICES))]
    services: u32,
    /// How long it lasts. Caches and the kernel's sets take ten minutes to fill, so much less than this shows growth
    #[arg(long, default_value = "1h", value_parser = output::duration)]
    duration: Duration,
    /// The daemon's proxy.mode
    #[arg(long, default_value = "nftables", value_parser = ["nftables", "userspace"])]
    mode: String,
    #[command(flatten)]
    output: Output,
}

pub fn main(arguments: &Arguments) -> anyhow::Result<()> {
    arguments.daemon.find()?;
    stage::require(&["kube-apiserver", "etcd", "nft", "conntrack"])?;
    let ending = sealed_until(interrupt::is_requested, |lab| {
        if let Err(error) = run(lab, arguments) {
            eprintln!("{error:#}");
            std::process::exit(1);
        }
    });
    ensure!(ending != Ending::Failed, "the soak failed: its report and its cause are above the logs");
    Ok(())
}

fn run(lab: &Lab, arguments: &Arguments) -> anyhow::Result<()> {
    let stage = Stage::start(lab, arguments.daemon.find()?)?;
    stage.grow_to(arguments.services)?;
    let (site, upstream) = (Site::new(&stage)?, SocketAddr::new(lab.gateway().addresses().v4, 5353));
    let _upstream = site::fast_upstream(lab.gateway(), upstream)?;
    let settings = json!({"proxy": {"mode": arguments.mode}, "dns": {"upstreams": [upstream]}});
    let daemon = stage.launch_portolan_configured(&site, settings);
    site.wait_for_targets(&stage)?;
    site.first_answer(Instant::now(), CLUSTER_DNS, Numbered(0))?;

    let count = FEWEST_READINGS.max((arguments.duration.as_secs() / 60) as u32);
    let (mut loads, mut readings, started) = (Loads::new(&stage, &site)?, Vec::new(), Instant::now());
    eprintln!("{}", Reading::head());
    for _ in 0..count {
        loads.run(arguments.duration / count)?;
        let reading = Reading::take(&site.node, daemon.id(), started.elapsed())?;
        eprintln!("{reading}");
        readings.push(reading);
    }
    let report = Report::new(readings, loads.totals);
    arguments.output.print(&report)?;
    ensure!(report.faults.is_empty(), "{}", report.faults.join("\n"));
    Ok(())
}
