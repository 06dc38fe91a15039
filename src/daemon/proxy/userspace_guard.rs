//! The userspace guard. In userspace mode backends see the node as their client, which NetworkPolicies always admit.
//! Nobody should get that by accident, so a fall back to it waits until the cluster has none.

use std::sync::Arc;
use std::time::Duration;

use portolan_common::config::{Config, Mode};

use crate::daemon::policies::PolicySource;
use crate::daemon::state::{Condition, Subscriber};
use crate::daemon::state_dir::{Decision, StateDir};

const RETRY: Duration = Duration::from_secs(10);

pub fn is_needed(config: &Config, mode: Mode, fell_back: bool) -> bool {
    mode == Mode::Userspace && fell_back && !config.proxy.userspace_despite_network_policies
}

/// Returns once userspace mode may run. Until then, `condition` says why it may not.
pub async fn wait(
    policies: &impl PolicySource,
    mut config: Subscriber<Arc<Config>>,
    state_dir: &StateDir,
    condition: &Condition,
) {
    while !config.latest().proxy.userspace_despite_network_policies {
        let found = match policies.network_policies().await.as_deref() {
            Ok([]) => return state_dir.record(Decision::UseUserspace, true),
            Ok([first, ..]) => format!("the cluster has NetworkPolicies, such as {}", first.name),
            Err(_) if state_dir.recalls(Decision::UseUserspace) => return,
            Err(error) => format!("the cluster's NetworkPolicies cannot be read ({error})"),
        };
        state_dir.record(Decision::UseUserspace, false);
        let reason = format!(
            "the proxy is not running: {found}, and userspace mode would let clients past them; \
             to accept that, set proxy.userspaceDespiteNetworkPolicies"
        );
        if condition.unmet(&reason) {
            tracing::error!("{reason}");
        }
        let _ = tokio::time::timeout(RETRY, config.changed()).await;
    }
}
