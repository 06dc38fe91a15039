//! The `proxy.failover` section.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Faults, Period};

/// What happens to a backend that is dead while Kubernetes still calls it ready.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct FailoverConfig {
    /// Send a connection to another backend if its first is silent or refuses, and eject a backend that keeps failing.
    /// The annotation `portolan/failover: "false"` turns all of this section off for one Service.
    pub enabled: bool,
    /// How many connection attempts in a row a backend must fail at the least, before it is ejected.
    pub min_failures: u32,
    /// How long it must have answered nobody at the least, before it is ejected.
    pub min_silence: Period,
    /// How long an ejected backend gets no connection, before a few are let through to see whether it is back.
    pub trial_interval: Period,
    /// Reset an established connection whose backend has left the Service and no longer acknowledges its data.
    pub reset_stuck_connections: bool,
}

impl Default for FailoverConfig {
    fn default() -> Self {
        Self {
            enabled: true,
            min_failures: 3,
            min_silence: Period::seconds(1),
            trial_interval: Period::seconds(5),
            reset_stuck_connections: true,
        }
    }
}

impl FailoverConfig {
    pub(super) fn validate(&self, faults: &mut Faults) {
        if self.min_failures == 0 {
            faults.add("proxy.failover.minFailures", "it must be above 0");
        }
        for (key, period) in [("minSilence", self.min_silence), ("trialInterval", self.trial_interval)] {
            if !(Duration::from_secs(1)..=Duration::from_secs(3600)).contains(&period.0) {
                faults.add(format!("proxy.failover.{key}"), "it must be between 1s and 1h");
            }
        }
    }
}
