//! A page of `top dns`.

use std::fmt::{self, Write};

use super::{height, rate};
use crate::admin::report::{DnsClient, QueryCounts, TopDns, listed};
use crate::commands::fleet::Daemon;
use crate::commands::table::Column::{Name, Number, Word};
use crate::commands::table::Table;

/// The heading, and a blank line and a heading for each table.
const FIXED_LINES: usize = 7;
const UPSTREAMS_PRINTED: usize = 4;

/// The user may well have the right that the daemon lacks.
pub fn name_pods(page: &mut TopDns, daemon: &Daemon) {
    if let (Daemon::Remote(fleet), Some(_)) = (daemon, &page.no_pod_names_because)
        && let Ok(names) = fleet.pods_on(&page.node)
    {
        page.clients.iter_mut().for_each(|it| it.pod = it.addresses.first().and_then(|it| names.get(it)).cloned());
        page.no_pod_names_because = None;
    }
}

pub fn as_text(f: &mut String, page: &TopDns, lines: usize) -> fmt::Result {
    let TopDns { node, seconds, total, clients, names, upstreams, no_pod_names_because, notes } = page;
    let unnamed = no_pod_names_because.iter().map(|why| format!("pods are shown by address, since {why}"));
    let notes = &unnamed.chain(notes.iter().cloned()).collect::<Vec<_>>();
    writeln!(
        f,
        "DNS on {}, for each second of the last {seconds:.1} s: {} queries",
        node.escape_debug(),
        rate(total.queries, *seconds)
    )?;
    notes.iter().try_for_each(|note| writeln!(f, "Note: {note}"))?;
    let mut upstreams: Vec<_> = upstreams.iter().filter(|it| it.queries > 0 || it.health != "up").collect();
    upstreams.sort_by_key(|it| std::cmp::Reverse((it.health != "up", it.queries)));
    upstreams.truncate(UPSTREAMS_PRINTED);
    let room = lines.saturating_sub(FIXED_LINES + height(notes) + upstreams.len()).max(2);
    let for_clients = clients.len().min((room / 2).max(room.saturating_sub(names.len())));

    if total.queries > 0 {
        let client = |it: &DnsClient| it.pod.clone().unwrap_or_else(|| listed(&it.addresses));
        write!(
            f,
            "\n{}",
            by_result("CLIENT", clients.iter().take(for_clients).map(|it| (client(it), &it.counts)), *seconds)
        )?;
        let names = names.iter().take(room - for_clients).map(|it| (it.name.clone(), &it.counts));
        write!(f, "\n{}", by_result("NAME", names, *seconds))?;
    }
    let mut table =
        Table::new(&[Name("UPSTREAM"), Name("ZONE"), Word("STATE"), Number("QUERIES"), Number("MISSES"), Number("MS")]);
    for it in &upstreams {
        let (queries, misses) = (rate(it.queries, *seconds), rate(it.misses, *seconds));
        table.row([
            it.address.clone(),
            it.zone.clone(),
            it.health.clone(),
            queries,
            misses,
            milliseconds(it.milliseconds),
        ]);
    }
    upstreams.first().iter().try_for_each(|_| write!(f, "\n{table}"))
}

fn by_result<'a>(heading: &'static str, rows: impl Iterator<Item = (String, &'a QueryCounts)>, seconds: f64) -> Table {
    let mut table = Table::new(&[
        Name(heading),
        Number("ALL"),
        Number("OK"),
        Number("EMPTY"),
        Number("NXDOM"),
        Number("FAIL"),
        Number("REFUSED"),
        Number("MS"),
    ]);
    for (name, counts) in rows {
        let with = |result: &str| counts.results.get(result).copied().unwrap_or(0);
        let [ok, empty, missing, refused] = ["NOERROR", "NODATA", "NXDOMAIN", "REFUSED"].map(with);
        let failed = counts.queries.saturating_sub(ok + empty + missing + refused);
        let rates = [counts.queries, ok, empty, missing, failed, refused].map(|count| rate(count, seconds));
        table.row([name].into_iter().chain(rates).chain([milliseconds(counts.upstream_milliseconds)]));
    }
    table
}

fn milliseconds(time: Option<f64>) -> String {
    time.map_or("-".into(), |time| if time < 10.0 { format!("{time:.1}") } else { format!("{time:.0}") })
}
