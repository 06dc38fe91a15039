//! `portolan history`. It reads the daemon's files, and so works while none runs.

use std::fmt::{self, Write};
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::fleet::{Daemon, Daemons};
use super::output;
use super::table::Column::{Text, Word};
use super::table::Table;
use crate::admin::history::{self, Entry};
use crate::cli::History;

/// On each side of `--at`.
const AROUND: SignedDuration = SignedDuration::from_mins(5);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    /// The span that was asked for.
    since: Option<Timestamp>,
    until: Option<Timestamp>,
    /// Oldest first.
    entries: Vec<Entry>,
    /// How many more there are beyond `--limit`.
    omitted: usize,
    /// The times of the oldest entries that are still kept.
    node_since: Option<Timestamp>,
    services_since: Option<Timestamp>,
}

pub fn main(arguments: &History) -> anyhow::Result<()> {
    let report = match Daemons::find(&arguments.query, None)?.one()? {
        Daemon::Here(state_dir) => read(&state_dir, arguments)?,
        Daemon::Remote(fleet) => fleet.ask_one(&command(arguments), Duration::ZERO)?,
    };
    output::report(&report, arguments.query.output, as_text)
}

fn command(arguments @ History { service, at, no_services, limit, .. }: &History) -> Vec<String> {
    let (at, (since, until)) = (at.map(|at| at.time), arguments.span());
    let times = [("at", at), ("since", since), ("until", until)].into_iter();
    let mut command = vec!["history".into(), format!("--limit={limit}")];
    command.extend(times.filter_map(|(flag, time)| Some(format!("--{flag}={}", time?))));
    command
        .extend(no_services.then(|| "--no-services".into()).into_iter().chain(service.iter().map(ToString::to_string)));
    command
}

fn read(
    state_dir: &Path,
    arguments @ History { service, at, no_services, limit, .. }: &History,
) -> anyhow::Result<Report> {
    let (at, (since, until)) = (at.map(|at| at.time), arguments.span());
    let near = |offset| at.and_then(|at| at.checked_add(offset).ok());
    let (since, until) = (near(-AROUND).or(since), near(AROUND).or(until));
    let span = since.unwrap_or(Timestamp::MIN)..=until.unwrap_or(Timestamp::MAX);
    ensure!(!span.is_empty(), "--until is {:.0}, which is before --since, {:.0}", span.end(), span.start());
    let mut oldest = [None::<Timestamp>; 2];
    let is_wanted = |entry: &Entry| {
        oldest[usize::from(entry.service.is_some())].get_or_insert(entry.time);
        span.contains(&entry.time) && (entry.service == *service || (service.is_none() && !no_services))
    };
    let mut entries = history::read(state_dir, is_wanted).map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => {
            anyhow!("only the daemon's owner may read the history in {state_dir:?}: {error}")
        }
        _ => anyhow!("cannot read the history in {state_dir:?}: {error}"),
    })?;
    let [node_since, services_since] = oldest;
    node_since
        .or(services_since)
        .with_context(|| format!("no daemon has recorded a history in {state_dir:?} (see --state-dir)"))?;

    let omitted = if *limit == 0 { 0 } else { entries.len().saturating_sub(*limit) };
    if let Some(at) = at {
        // In a busy cluster, the node's own few events must not be the ones to go.
        entries.sort_by_key(|entry| std::cmp::Reverse((entry.service.is_some(), entry.time.duration_since(at).abs())));
    }
    entries.drain(..omitted);
    entries.sort_by_key(|entry| entry.time);
    Ok(Report { since, until, entries, omitted, node_since, services_since })
}

fn as_text(
    f: &mut String,
    Report { since, until, entries, omitted, node_since, services_since }: &Report,
) -> fmt::Result {
    if entries.is_empty() {
        let or = |time: &Option<Timestamp>, otherwise: &str| time.map_or(otherwise.into(), |time| format!("{time:.0}"));
        writeln!(f, "Nothing is recorded for that, from {} to {}.", or(since, "the start"), or(until, "now"))?;
        return writeln!(
            f,
            "Oldest entry of the node: {}. Of a Service: {}.",
            or(node_since, "none"),
            or(services_since, "none")
        );
    }
    let mut table = Table::new(&[Word("TIME (UTC)"), Text("ABOUT"), Text("CHANGE")]);
    for Entry { time, kind, service, text } in entries {
        let kind = serde_json::json!(kind).as_str().unwrap_or_default().replace("apiServer", "API server");
        let about = service.as_ref().map_or(kind, ToString::to_string);
        table.row([time.strftime("%Y-%m-%d %H:%M:%S").to_string(), about, text.clone()]);
    }
    write!(f, "{table}")?;
    if *omitted > 0 { writeln!(f, "and {omitted} more: see --limit") } else { Ok(()) }
}
