//! The kernel's interfaces, as typed calls. Nothing here decides what a Service should do.

pub mod conntrack;
pub mod cpu_time;
pub mod ipvs;
pub mod ipvs_link;
pub mod netlink;
pub mod nftables;
pub mod routes;
pub mod sysctl;

/// Whether another program has changed what a mode wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Drift {
    None,
    /// Some changes went unobserved.
    Possible,
    Seen,
}
