//! Times to live.

use portolan_common::config::Period;

/// A configured TTL.
pub fn seconds(Period(period): Period) -> u32 {
    period.as_secs().try_into().unwrap_or(u32::MAX)
}
