//! The reports that the daemon gathers and the commands print, as plain data.

mod config;
mod diagnosis;
mod dns_path;
mod explanation;
mod facts;
mod reach;
mod status;
mod top;

use std::fmt::Display;

use serde::{Deserialize, Serialize};

pub use self::config::{ConfigReport, WaitingKey};
pub use self::diagnosis::{Diagnosis, Finding, Severity, Skipped};
pub use self::dns_path::{DnsPath, Way};
pub use self::explanation::{
    AddressExplanation, Answer, Explanation, NameExplanation, Place, Role, RoleKind, Step, TracedQuery,
};
pub use self::facts::{BrokenFallback, DnsListener, DnsRole, Facts, HiddenDomain, LocalFacts, Upstream};
pub use self::reach::{Failure, Reached, Targets};
pub use self::status::{Counts, Data, DataState, HeldBackClient, Problem, StatusReport};
pub use self::top::{
    BackendTraffic, DnsClient, DnsName, QueryCounts, ServiceTraffic, TopDns, TopServices, UpstreamUse,
};

/// Sent unasked to whoever connects to a `--probe-socket`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProbeReport {
    pub alive: bool,
    pub waiting_for: Vec<String>,
}

/// The items with commas between them, or `none`.
pub fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".into() } else { items.join(", ") }
}

/// [`listed`], with a count in the place of those beyond the first `limit`.
pub fn some_of(items: impl IntoIterator<Item = impl Display>, limit: usize) -> String {
    let mut items = items.into_iter();
    let first = listed(items.by_ref().take(limit));
    match items.count() {
        0 => first,
        rest => format!("{first}, and {rest} more"),
    }
}
