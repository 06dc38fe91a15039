//! Gathers the reports that the commands ask for.

mod address;
mod config;
mod dns_fallback;
mod dns_settings;
mod explanation;
mod facts;
mod local;
mod lookout;
mod name;
pub mod obstacles;
mod problems;
mod status;
mod top_dns;

pub use self::address::address;
pub use self::config::config;
pub use self::explanation::{explanation, summary};
pub use self::facts::{cluster_facts, facts};
pub use self::local::local_facts;
pub use self::lookout::Lookout;
pub use self::name::name;
pub use self::problems::Inspector;
pub use self::status::{StatusSources, counts, status};
pub use self::top_dns::top_dns;
