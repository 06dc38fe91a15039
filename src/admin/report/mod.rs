//! The reports that the daemon gathers and the commands print, as plain data.

mod dns_path;
mod explanation;
mod facts;
mod reach;
mod status;

use std::fmt::Display;

use serde::{Deserialize, Serialize};

pub use self::dns_path::{DnsPath, Way};
pub use self::explanation::{Answer, Explanation};
pub use self::facts::{BrokenFallback, DnsListener, DnsRole, Facts, HiddenDomain, LocalFacts, Upstream};
pub use self::reach::{Failure, Reached, Targets};
pub use self::status::{Counts, Data, DataState, HeldBackClient, Problem, StatusReport};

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
