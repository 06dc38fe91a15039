//! What a soak reads off the node, and whether that has stayed flat.

use std::time::Duration;
use std::{fmt, fs};

use anyhow::Context;
use portolan_lab::Host;
use serde::Serialize;
use serde_json::Value;

use super::loads::Totals;
use crate::compare::Spread;
use crate::output::figure;
use crate::stage::machine::{descriptors, resident_mib};

/// The last quarter of the readings may be this much above the second, in their medians. The first is the warm-up.
const FLAT: f64 = 1.05;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Reading {
    seconds: f64,
    resident_mib: f64,
    descriptors: f64,
    conntrack_entries: f64,
    set_elements: f64,
}

type Gauge = (&'static str, fn(&Reading) -> f64);
const GAUGES: [Gauge; 4] = [
    ("memory (MiB)", |it| it.resident_mib),
    ("descriptors", |it| it.descriptors),
    ("conntrack entries", |it| it.conntrack_entries),
    ("set elements", |it| it.set_elements),
];

impl Reading {
    pub fn take(node: &Host, daemon: u32, elapsed: Duration) -> anyhow::Result<Self> {
        let entries = node.enter(|| fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count"))?;
        Ok(Self {
            seconds: elapsed.as_secs_f64(),
            resident_mib: resident_mib(daemon)?,
            descriptors: descriptors(daemon)?,
            conntrack_entries: entries.trim().parse()?,
            set_elements: set_elements(node)? as f64,
        })
    }

    pub fn head() -> String {
        GAUGES.iter().fold("seconds".into(), |line, (name, _)| format!("{line}  {name}"))
    }
}

/// Those of the proxy's tables. `nft` 1.0.6 can break its JSON off at the DNS table, which holds only a lease.
fn set_elements(node: &Host) -> anyhow::Result<usize> {
    let count = |table: &str| {
        let listed: Value = serde_json::from_str(&node.run("nft", &["--json", "list", table]))
            .with_context(|| format!("cannot read nft's listing of {table}"))?;
        let objects = listed["nftables"].as_array().into_iter().flatten();
        let sets = objects.flat_map(|object| [&object["set"], &object["map"]]);
        Ok(sets.filter_map(|set| set["elem"].as_array()).map(Vec::len).sum::<usize>())
    };
    node.run("nft", &["list", "tables"]).lines().filter(|table| table.ends_with(" portolan")).map(count).sum()
}

impl fmt::Display for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>7.0}", self.seconds)?;
        GAUGES.iter().try_for_each(|(name, read)| write!(f, "  {:>1$}", figure(read(self)), name.len()))
    }
}

#[derive(Serialize)]
pub struct Report {
    readings: Vec<Reading>,
    #[serde(flatten)]
    totals: Totals,
    /// What has grown, or failed.
    pub faults: Vec<String>,
}

impl Report {
    pub fn new(readings: Vec<Reading>, totals: Totals) -> Self {
        let quarter = readings.len() / 4;
        let growth = |(name, read): &Gauge| {
            let median = |some: &[Reading]| Some(Spread::of(some.iter().map(read))?.median);
            let (early, late) =
                (median(&readings[quarter..2 * quarter])?, median(&readings[readings.len() - quarter..])?);
            (late > FLAT * early).then(|| {
                format!("{name} grew from {} in the second quarter to {} in the last", figure(early), figure(late))
            })
        };
        let failures = [("queries", totals.failed_queries), ("connections", totals.failed_connections)];
        let failures = failures.into_iter().filter(|(_, count)| *count > 0);
        let faults =
            GAUGES.iter().filter_map(growth).chain(failures.map(|(what, count)| format!("{count} {what} failed")));
        Self { faults: faults.collect(), readings, totals }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", Reading::head())?;
        let last = self.readings.len() - 1;
        [0, last / 4, last / 2, 3 * last / 4, last].iter().try_for_each(|at| writeln!(f, "{}", self.readings[*at]))?;
        let Totals { writes, queries, connections, .. } = self.totals;
        let [writes, queries, connections] = [writes, queries, connections].map(|count| figure(count as f64));
        writeln!(f, "{writes} writes, {queries} queries and {connections} connections.")?;
        match &self.faults[..] {
            [] => writeln!(f, "Nothing grew, and nothing failed."),
            faults => writeln!(f, "FAILED: {}.", faults.join("; ")),
        }
    }
}
