//! The Service proxy. The [`Planner`] turns the view into [`plan`]s, purely, and one of the `modes` carries them out
//! through the `kernel`'s interfaces. [`Proxy`] drives both.

mod dns_intercept;
mod error;
mod failover;
mod health_checks;
pub mod inspect;
mod kernel;
mod kube_proxy;
mod meter;
mod modes;
mod node;
pub mod plan;
mod proxy;

pub use dns_intercept::lease::Lease;
pub use dns_intercept::table::{Detour, Diversion};
pub use dns_intercept::{DnsAddresses, forget_flows_to};
pub use error::Error;
pub use failover::FailoverReport;
pub use health_checks::{HealthCheck, HealthChecks};
pub use inspect::explain;
pub use kernel::Drift;
pub use kernel::nftables::has_rules;
pub use kube_proxy::{Progress, can_keep_mark_chain, keep_mark_chain, remove_kube_proxy};
pub use meter::{Meter, Reading};
pub use node::{clean_up, hand_back, prepare};
pub use plan::failover::Ejection;
pub use plan::planner::Planner;
pub use plan::traffic::{Path, Tally, Traffic};
pub use proxy::{Leftovers, Proxy};

/// The released name of a part of [`inspect`].
pub mod survey {
    pub use crate::inspect::{Firewall, Route, firewall, routes};
}
