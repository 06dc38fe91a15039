//! Gathers the reports that `status`, `explain` and `doctor` ask for.

mod explanation;
mod facts;
mod problems;
mod status;

pub use self::explanation::explanation;
pub use self::facts::{cluster_facts, facts};
pub use self::problems::Inspector;
pub use self::status::{StatusSources, counts, status};
