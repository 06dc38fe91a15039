//! `portolan top`: one page after another, each of which the daemon takes the interval to gather.

mod dns;
mod services;

use std::fmt::{self, Write as _};
use std::io::{ErrorKind, Write};

use serde::Serialize;

use super::fleet::Daemons;
use super::output::{self, harmless};
use super::table;
use crate::admin::Request;
use crate::cli::{Format, Paging, Top};

/// Where no terminal says how many there are.
const LINES: usize = 40;
const CLEAR: &str = "\x1b[H\x1b[2J";

/// It is given the number of lines that it may fill.
type AsText<T> = fn(&mut String, &T, usize) -> fmt::Result;

pub fn main(what: &Top) -> anyhow::Result<()> {
    let (name, pod, paging) = match what {
        Top::Services(paging) => ("services", &None, paging),
        Top::Dns { pod, paging } => ("dns", pod, paging),
    };
    let daemons = Daemons::find(&paging.query, pod.as_deref())?;
    let pod = &daemons.pod_address().map(|address| address.to_string()).or(pod.clone());
    let (daemon, span) = (daemons.one()?, paging.interval);
    let mut command = vec!["top".into(), name.into(), "--once".into(), format!("--interval={}ms", span.as_millis())];
    command.extend(pod.iter().map(|pod| format!("--pod={pod}")));
    match what {
        Top::Services(_) => show(paging, || daemon.ask(&Request::TopServices { span }, &command), services::as_text),
        Top::Dns { .. } => {
            let ask = || {
                let mut page = daemon.ask(&Request::TopDns { span, pod: pod.clone() }, &command)?;
                dns::name_pods(&mut page, &daemon);
                Ok(page)
            };
            show(paging, ask, dns::as_text)
        }
    }
}

fn show<T: Serialize>(
    Paging { once, interval, query }: &Paging,
    ask: impl Fn() -> anyhow::Result<T>,
    as_text: AsText<T>,
) -> anyhow::Result<()> {
    let lines = || table::terminal().map_or(LINES, |(_, lines)| lines.saturating_sub(1));
    let mut page = Ok(ask()?);
    if let (true, Ok(page)) = (once, &page) {
        return output::report(page, query.output, |f, page| as_text(f, page, lines()));
    }
    loop {
        let mut text = String::new();
        match (&page, query.output) {
            (Ok(page), Format::Text) => as_text(&mut text, page, lines())?,
            (Ok(page), Format::Json) => writeln!(text, "{}", serde_json::to_string(page)?)?,
            // An upgrade or a restart is just when one wants to go on looking.
            (Err(error), _) => {
                let _ = writeln!(std::io::stderr(), "{}; trying again", harmless(&format!("{error:#}")));
                std::thread::sleep(*interval);
            }
        }
        let text = match query.output {
            Format::Text if page.is_ok() && table::terminal().is_some() => [CLEAR, &harmless(&text)].concat(),
            Format::Text if page.is_ok() => harmless(&text) + "\n",
            _ => harmless(&text),
        };
        match std::io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
            written => written?,
        }
        page = ask();
    }
}

/// The lines that these notes take.
fn height(notes: &[String]) -> usize {
    let width = table::terminal().map_or(usize::MAX, |(width, _)| width.into());
    notes.iter().map(|note| ("Note: ".len() + note.len()).div_ceil(width)).sum()
}

/// For each second, in four characters or so.
fn rate(count: u64, seconds: f64) -> String {
    match count as f64 / seconds {
        0.0 => "0".into(),
        rate @ ..9.95 => format!("{:.1}", rate.max(0.1)),
        rate @ ..9999.5 => format!("{rate:.0}"),
        rate @ ..999.5e3 => format!("{:.0}k", rate / 1e3),
        rate @ ..999.95e6 => format!("{:.1}M", rate / 1e6),
        rate => format!("{:.1}G", rate / 1e9),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_short_and_never_zero_unless_nothing_happened() {
        let rates = [0, 1, 198, 199_980, 246_000, 19_990_000, 50_000_000_000].map(|count| rate(count, 20.0));
        assert_eq!(rates, ["0", "0.1", "9.9", "9999", "12k", "1.0M", "2.5G"]);
    }
}
