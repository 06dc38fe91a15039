//! The results as Markdown, which reads in a terminal too.

use std::fmt;

use super::figures::{Better, Figure, Subject};
use super::goals::goals;
use super::results::{Results, Spread};
use crate::output::figure;

const GROWING: [Figure; 8] = {
    use Figure::*;
    [ColdStart, Restart, Update, Repair, Memory, PeakMemory, KernelMemory, ClusterDns]
};

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let versions: Vec<_> = self.versions.iter().map(|(name, version)| format!("{name} {version}")).collect();
        writeln!(f, "# Results of {}\n", self.date)?;
        if !self.complete {
            writeln!(f, "The run did not finish, so these results are partial.\n")?;
        }
        self.failure.iter().try_for_each(|cause| writeln!(f, "It failed: {}\n", cause.replace('\n', " ")))?;
        writeln!(f, "- Cluster: {} Services with 5 endpoints each.", figure(self.services.into()))?;
        writeln!(f, "- Machine: {}.\n- Versions: {}.", self.machine, versions.join(", "))?;
        self.remarks.iter().try_for_each(|remark| writeln!(f, "- {remark}"))?;

        let goals = goals(self);
        let misses = goals.iter().filter_map(|goal| Some(format!("{}: {}.", goal.what, goal.miss()?)));
        list(f, "Where Portolan is behind a peer", self.behind(), "Nowhere among the figures of this run.")?;
        list(f, "Goals that are missed", misses.collect(), "None of those that this run measured.")?;
        let rows = goals.iter().map(|goal| {
            let verdict = if goal.miss().is_none() { "met" } else { "MISSED" };
            vec![goal.what.clone(), figure(goal.value()), goal.bound.to_string(), verdict.into()]
        });
        table(
            f,
            "Goals",
            &["Portolan's median, over the other's if there is one", "Value", "Goal", ""],
            rows.collect(),
        )?;

        let mut rows = Vec::new();
        for (measured, subjects) in self.figures() {
            let mut label = heading(measured);
            for (subject, Spread { median, least, most, count }) in subjects {
                let range = if count > 1 { format!("{} to {}", figure(least), figure(most)) } else { String::new() };
                rows.push(vec![
                    std::mem::take(&mut label),
                    subject.name().into(),
                    figure(median),
                    range,
                    count.to_string(),
                ]);
            }
        }
        table(f, "Figures", &["Work", "Who", "Median", "Range", "Runs"], rows)?;

        let sizes = self.sizes();
        if sizes.iter().all(|size| *size == self.services) {
            return Ok(());
        }
        let row = |grown| {
            let median = |size: &u32| self.spread(grown, Subject::Portolan, *size).map(|spread| figure(spread.median));
            [heading(grown)].into_iter().chain(sizes.iter().map(|size| median(size).unwrap_or_default())).collect()
        };
        let sizes: Vec<_> = sizes.iter().map(|size| figure((*size).into())).collect();
        let head: Vec<_> = ["Services"].into_iter().chain(sizes.iter().map(String::as_str)).collect();
        table(f, "Portolan by size", &head, GROWING.map(row).into())
    }
}

impl Results {
    /// Each median that is worse than a peer's.
    fn behind(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (measured, subjects) in self.figures() {
            let pairs = subjects.iter().flat_map(|ours| subjects.iter().map(move |theirs| (ours, theirs)));
            for ((us, ours), (peer, theirs)) in pairs.filter(|((us, _), (peer, _))| us.competes_with(**peer)) {
                let (lower, higher) = if measured.better() == Better::Higher { (ours, theirs) } else { (theirs, ours) };
                if lower.median < higher.median {
                    let doubt = if lower.most < higher.least { "" } else { " Their ranges overlap." };
                    let [ours, theirs] = [ours, theirs].map(|spread| figure(spread.median));
                    let (what, us, peer) = (heading(measured), us.name(), peer.name());
                    lines.push(format!("{what}: {ours} for {us}, and {theirs} for {peer}.{doubt}"));
                }
            }
        }
        lines
    }
}

pub fn heading(measured: Figure) -> String {
    let better = if measured.better() == Better::Higher { "higher" } else { "lower" };
    format!("{} ({}, {better} is better)", measured.title(), measured.unit())
}

fn list(f: &mut fmt::Formatter<'_>, title: &str, items: Vec<String>, if_none: &str) -> fmt::Result {
    writeln!(f, "\n## {title}\n")?;
    if items.is_empty() { writeln!(f, "{if_none}") } else { items.iter().try_for_each(|item| writeln!(f, "- {item}")) }
}

fn table(f: &mut fmt::Formatter<'_>, title: &str, head: &[&str], mut rows: Vec<Vec<String>>) -> fmt::Result {
    if rows.is_empty() {
        return Ok(());
    }
    rows.insert(0, head.iter().map(|cell| (*cell).to_owned()).collect());
    let widths: Vec<_> =
        (0..head.len()).map(|column| rows.iter().map(|row| row[column].len()).fold(1, usize::max)).collect();
    rows.insert(1, widths.iter().map(|width| "-".repeat(*width)).collect());
    writeln!(f, "\n## {title}\n")?;
    for row in rows {
        let cells: Vec<_> = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        writeln!(f, "| {} |", cells.join(" | "))?;
    }
    Ok(())
}
