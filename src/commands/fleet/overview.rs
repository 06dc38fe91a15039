//! `status` and `doctor` for all nodes: one table, with the odd ones first.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::time::Duration;

use anyhow::ensure;
use portolan_common::config::Mode;
use serde::Serialize;

use super::oddities::{Norm, Rank, age};
use super::{Fleet, Silence};
use crate::admin::report::{Diagnosis, Finding, Severity, StatusReport, listed, some_of};
use crate::cli::Format;
use crate::commands::output::{self, one_line};
use crate::commands::table::Column::{Number, Text, Word};
use crate::commands::table::Table;

/// JSON has them all.
const USUAL_PRINTED: usize = 10;
const NODES_NAMED: usize = 5;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Overview {
    /// The odd ones first.
    nodes: Vec<Row>,
    notes: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    node: String,
    #[serde(skip)]
    rank: Rank,
    /// In what it stands out, the worst first.
    oddities: Vec<String>,
    /// Why there is no report.
    error: Option<String>,
    #[serde(flatten)]
    summary: Option<Summary>,
    #[serde(skip_serializing_if = "Option::is_none")]
    diagnosis: Option<Diagnosis>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Summary {
    ready: bool,
    version: String,
    mode: Mode,
    config_hash: Option<String>,
    config_overrides: Vec<String>,
    data_age_seconds: Option<f64>,
    problem_count: usize,
    warnings: Vec<String>,
}

type Report = (StatusReport, Option<Result<Diagnosis, Silence>>);

pub fn status(fleet: &Fleet, format: Format) -> anyhow::Result<()> {
    let answers = fleet.ask_all(async |pod| Ok((fleet.run(pod, &["status"], Duration::ZERO).await?, None)))?;
    output::report(&overview(fleet, answers), format, as_text)
}

/// `more` is the time that a diagnosis may take beyond the usual.
pub fn doctor(fleet: &Fleet, command: &[String], more: Duration, format: Format) -> anyhow::Result<()> {
    let answers = fleet.ask_all(async |pod| {
        Ok((fleet.run(pod, &["status"], Duration::ZERO).await?, Some(fleet.run(pod, command, more).await)))
    })?;
    let overview = overview(fleet, answers);
    output::report(&overview, format, |f, overview| as_text(f, overview).and_then(|()| findings(f, overview)))?;
    let faulty = overview.nodes.iter().filter(|row| row.rank == Rank::Broken).count();
    ensure!(faulty == 0, "faults found on {faulty} node(s)");
    Ok(())
}

fn overview(fleet: &Fleet, answers: Vec<(&str, Result<Report, Silence>)>) -> Overview {
    let (nodes, reports): (Vec<_>, Vec<_>) = answers.into_iter().unzip();
    let statuses: Vec<_> = reports.iter().flatten().map(|(status, _)| status).collect();
    let norm = Norm::of(&statuses);
    let warnings = norm.widespread_warnings().map(|(warning, count)| format!("{count} node(s) warn: {warning}"));
    let notes = warnings.chain(fleet.notes.iter().cloned()).collect();
    let oddities: Vec<_> =
        reports.iter().map(|it| it.iter().flat_map(|(status, _)| norm.oddities(status)).collect()).collect();
    let mut nodes: Vec<_> =
        nodes.into_iter().zip(reports).zip(oddities).map(|((node, report), odd)| row(node, report, odd)).collect();
    nodes.sort_by_key(|row| row.rank);
    Overview { nodes, notes }
}

fn row(node: &str, report: Result<Report, Silence>, mut oddities: Vec<(Rank, String)>) -> Row {
    let (status, diagnosis, silence) = match report {
        Ok((status, Some(Err(silence)))) => (Some(status), None, Some(silence)),
        Ok((status, diagnosis)) => (Some(status), diagnosis.and_then(Result::ok), None),
        Err(silence) => (None, None, Some(silence)),
    };
    oddities.extend(silence.iter().map(|silence| match silence {
        Silence::NoDaemon => (Rank::NoDaemon, silence.to_string()),
        Silence::Unreachable(_) => (Rank::Silent, format!("unreachable: {silence}")),
        Silence::Unable(_) | Silence::Failed(_) => (Rank::Broken, silence.to_string()),
    }));
    for (severity, rank) in [(Severity::Fault, Rank::Broken), (Severity::Warning, Rank::Warned)] {
        let findings = diagnosis.iter().flat_map(|it| &it.findings).filter(|it| it.severity == severity);
        let mut checks: Vec<_> = findings.map(|finding| &finding.check).collect();
        checks.dedup();
        oddities.extend((!checks.is_empty()).then(|| (rank, format!("{severity} {}", listed(checks)))));
    }
    oddities.sort_by_key(|(rank, _)| *rank);
    let summary = status.map(|status| Summary {
        ready: status.ready,
        version: status.version,
        mode: status.mode,
        config_hash: status.config_hash,
        config_overrides: status.config_overrides,
        data_age_seconds: status.data.age_seconds,
        problem_count: status.problem_count,
        warnings: status.warnings,
    });
    Row {
        node: node.into(),
        rank: oddities.first().map_or(Rank::Usual, |(rank, _)| *rank),
        oddities: oddities.into_iter().map(|(_, text)| text).collect(),
        error: silence.map(|silence| silence.to_string()),
        summary,
        diagnosis,
    }
}

fn as_text(f: &mut String, Overview { nodes, notes }: &Overview) -> fmt::Result {
    let columns = [
        Text("NODE"),
        Word("VERSION"),
        Word("MODE"),
        Word("SETTINGS"),
        Number("AGE"),
        Number("PROBLEMS"),
        Text("NOTE"),
    ];
    let (mut table, odd) = (Table::new(&columns), nodes.iter().filter(|row| row.rank != Rank::Usual).count());
    // Nodes with an override are few, and worth seeing.
    let mut usual: Vec<_> = nodes[odd..].iter().collect();
    usual.sort_by_key(|row| row.summary.as_ref().is_none_or(|it| it.config_overrides.is_empty()));
    for Row { node, oddities, summary, .. } in nodes[..odd].iter().chain(usual.into_iter().take(USUAL_PRINTED)) {
        let cells = summary.as_ref().map(|it| {
            let (hash, age) = (it.config_hash.clone(), it.data_age_seconds.map(age));
            [Some(it.version.clone()), Some(it.mode.to_string()), hash, age, Some(it.problem_count.to_string())]
        });
        let overrides = summary.iter().filter(|it| !it.config_overrides.is_empty());
        let note: Vec<_> = oddities
            .iter()
            .cloned()
            .chain(overrides.map(|it| format!("with {}", listed(&it.config_overrides))))
            .collect();
        let cells = cells.unwrap_or_default().map(|cell| cell.unwrap_or_else(|| "-".into()));
        table.row([node.clone()].into_iter().chain(cells).chain([note.join("; ")]));
    }
    write!(f, "{table}")?;
    if let more @ 1.. = (nodes.len() - odd).saturating_sub(USUAL_PRINTED) {
        writeln!(f, "and {more} more with nothing odd: see --output json")?;
    }
    let silent = nodes.iter().filter(|row| row.error.is_some()).count();
    writeln!(
        f,
        "\n{} node(s): {} odd, {silent} with no report, {} with nothing odd",
        nodes.len(),
        odd - silent,
        nodes.len() - odd
    )?;
    notes.iter().try_for_each(|note| writeln!(f, "Note: {}", one_line(note)))
}

/// Each check once, in the words of its first node.
fn findings(f: &mut String, Overview { nodes, .. }: &Overview) -> fmt::Result {
    let (mut found, mut skipped) =
        (BTreeMap::<_, (&Finding, Vec<&str>)>::new(), BTreeMap::<_, (&str, Vec<&str>)>::new());
    for (node, diagnosis) in nodes.iter().filter_map(|row| Some((&*row.node, row.diagnosis.as_ref()?))) {
        for finding in &diagnosis.findings {
            found.entry((finding.severity, &finding.check)).or_insert((finding, Vec::new())).1.push(node);
        }
        for it in &diagnosis.skipped {
            skipped.entry(&it.check).or_insert((&it.reason, Vec::new())).1.push(node);
        }
    }
    for (finding, mut nodes) in found.into_values() {
        nodes.dedup();
        writeln!(
            f,
            "\n{} {} on {}\n{}",
            finding.severity,
            finding.check,
            some_of(nodes, NODES_NAMED),
            finding.advice()
        )?;
    }
    writeln!(f, "\nNot checked:")?;
    let silent: Vec<_> = nodes.iter().filter(|row| row.error.is_some()).map(|row| &row.node).collect();
    silent.first().iter().try_for_each(|_| writeln!(f, "  anything on {}", some_of(&silent, NODES_NAMED)))?;
    for (check, (reason, mut nodes)) in skipped {
        nodes.dedup();
        writeln!(f, "  {check}, on {} node(s): {reason}", nodes.len())?;
    }
    writeln!(f, "  what `doctor --node NAME` lists for each node")
}
