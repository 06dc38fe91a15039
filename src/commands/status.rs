//! `portolan status`.

use std::fmt::{self, Write};
use std::time::Duration;

use super::fleet::{self, Daemons};
use super::output;
use crate::admin::Request;
use crate::admin::report::{DataState, Problem, StatusReport, listed};
use crate::cli::Query;

/// Of problems, of ejected backends, and of clients that are held back.
const ITEMS_PRINTED: usize = 20;

pub fn main(query: &Query) -> anyhow::Result<()> {
    match Daemons::find(query, None)? {
        Daemons::One(daemon) => output::report(&daemon.ask(&Request::Status, &["status"])?, query.output, as_text),
        Daemons::Many(fleet) => fleet::status(&fleet, query.output),
    }
}

fn as_text(f: &mut String, report: &StatusReport) -> fmt::Result {
    let StatusReport { data, counts, .. } = report;
    let ready = if report.ready { "ready" } else { "NOT READY" };
    writeln!(f, "Portolan {} on {} (pid {}): {ready}", report.version, report.node.escape_debug(), report.pid)?;
    report.waiting_for.iter().try_for_each(|reason| writeln!(f, "  {reason}"))?;
    writeln!(f, "Mode:      {} ({})", report.mode, report.mode_reason)?;
    if let Some(hash) = &report.config_hash {
        let overrides =
            report.config_overrides.first().map(|_| format!(" (with {})", listed(&report.config_overrides)));
        writeln!(f, "Settings:  {hash}{}", overrides.unwrap_or_default())?;
    }
    let age = humantime::format_duration(Duration::from_secs(data.age_seconds.unwrap_or_default() as u64));
    match data.state {
        DataState::Unsynced => writeln!(f, "Data:      none yet")?,
        DataState::Restored => writeln!(f, "Data:      from the STATE FILE, current {age} ago")?,
        DataState::Live => writeln!(f, "Data:      live, last confirmed {age} ago")?,
    }
    writeln!(f, "Source:    {}", data.source)?;
    data.faults.iter().try_for_each(|fault| writeln!(f, "  {fault}"))?;
    writeln!(
        f,
        "Services:  {}, with {} of {} endpoints ready",
        counts.services, counts.ready_endpoints, counts.endpoints
    )?;
    let why_none = report.no_dns_because.as_ref().map(|reason| format!(" ({reason})"));
    let bypass = report.dns_bypassed_by.as_ref().map(|other| format!(" (but {other} takes pods' queries first)"));
    writeln!(f, "DNS:       {}{}", listed(&report.dns_addresses), why_none.or(bypass).unwrap_or_default())?;
    report.dns_paths.iter().try_for_each(|path| writeln!(f, "  {path}"))?;
    if !report.dns_held_back.is_empty() {
        writeln!(f, "Held back: {}", report.dns_held_back.len())?;
        let clients = report.dns_held_back.iter().map(|it| format!("{}, last {} s ago", it.summary, it.seconds_ago));
        some_of(f, clients, report.dns_held_back.len())?;
    }
    writeln!(f, "Repairs:   {}", report.drift_repairs)?;
    writeln!(f, "Ejected:   {}", report.ejected_count)?;
    let ejected = report.ejected.iter().map(|it| format!("{} of Service {}, {it}", it.backend, it.service));
    some_of(f, ejected, report.ejected_count)?;
    report.warnings.iter().try_for_each(|warning| writeln!(f, "Warning:   {warning}"))?;
    writeln!(f, "Problems:  {}", report.problem_count)?;
    let problems = report.problems.iter().map(|Problem { object, cause }| format!("{object}: {cause}"));
    some_of(f, problems, report.problem_count)
}

fn some_of(f: &mut String, lines: impl Iterator<Item = String>, count: usize) -> fmt::Result {
    lines.take(ITEMS_PRINTED).try_for_each(|line| writeln!(f, "  {line}"))?;
    if count > ITEMS_PRINTED {
        writeln!(f, "  and {} more: see --output json", count - ITEMS_PRINTED)?;
    }
    Ok(())
}
