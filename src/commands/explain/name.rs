//! The explanation of a DNS name.

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use crate::admin::report::{NameExplanation, Step, TracedQuery};
use crate::commands::fleet::Facts;
use crate::commands::output::one_line;

const RECORDS_PRINTED: usize = 20;
/// What these lead to may rightly differ from node to node, and from one moment to the next.
const FORWARDING: [&str; 3] = ["dns.upstreams", "dns.resolvConf", "dns.stubZones"];

pub fn as_text(f: &mut String, explanation: &NameExplanation) -> fmt::Result {
    let NameExplanation { name, asker, client, search, ndots, queries, notes } = explanation;
    writeln!(f, "{name}, as {asker} asks it from {client}")?;
    if !search.is_empty() {
        writeln!(f, "Search list: {} (ndots:{ndots})", search.join(" "))?;
    }
    notes.iter().try_for_each(|note| writeln!(f, "Note: {note}"))?;
    for (index, query) in queries.iter().enumerate() {
        writeln!(f, "\n{}. {} {}: {}", index + 1, query.name, query.r#type, query.result)?;
        for step in &query.steps {
            let about = if step.name == query.name { String::new() } else { format!("{}: ", step.name) };
            writeln!(f, "   {about}{}", sentence(step))?;
        }
    }
    let Some(TracedQuery { result, records, .. }) = outcome(queries) else { return Ok(()) };
    writeln!(f, "\nAnswer: {result}")?;
    records.iter().take(RECORDS_PRINTED).try_for_each(|record| writeln!(f, "   {}", one_line(record)))?;
    match records.len().saturating_sub(RECORDS_PRINTED) {
        0 => Ok(()),
        more => writeln!(f, "   and {more} more: see --output json"),
    }
}

fn sentence(Step { setting, text, .. }: &Step) -> String {
    setting.as_ref().map_or_else(|| text.clone(), |setting| format!("{setting} {text}"))
}

/// Where all names of a search fail, a resolver tells of one that exists with no such record.
fn outcome(queries: &[TracedQuery]) -> Option<&TracedQuery> {
    let last = queries.last()?;
    queries.iter().find(|query| last.result == "NXDOMAIN" && query.result == "NODATA").or(Some(last))
}

impl Facts for NameExplanation {
    fn facts(&self) -> BTreeSet<String> {
        let Some(query) = outcome(&self.queries) else { return BTreeSet::new() };
        let settings: Vec<_> = query.steps.iter().filter_map(|step| step.setting.as_deref()).collect();
        let is_forwarded = settings.iter().any(|setting| FORWARDING.iter().any(|key| setting.starts_with(key)));
        let records = query.records.iter().filter(|_| !is_forwarded).map(|record| format!("the record {record}"));
        let deciding = settings.iter().map(|setting| format!("a step by {setting}"));
        records.chain(deciding).chain([format!("the answer {} for {}", query.result, query.name)]).collect()
    }
}
