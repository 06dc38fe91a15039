//! Reads what the node holds: ours for `portolan explain`, and other programs' for `portolan doctor`.
//! It changes nothing.

pub mod explain;
mod firewall;
mod legacy;
mod routes;

pub use firewall::{Firewall, firewall};
pub use routes::{Route, routes};
