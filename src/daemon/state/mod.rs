//! What the daemon's parts publish. Each type here travels on a channel of its own, which one part writes.

mod breakdown;
mod cache;
mod channel;
mod dns_binding;
mod journal;
mod proxy;
mod readiness;
#[cfg(test)]
pub mod testdata;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use portolan_common::config::{Config, Difference};
use portolan_common::model::ServiceKey;

pub use self::breakdown::Breakdown;
pub use self::cache::{CacheState, unix_time};
pub use self::channel::{Publisher, Subscriber};
pub use self::dns_binding::DnsBinding;
pub use self::journal::{Journal, Record, ServiceChange};
pub use self::proxy::{Heartbeat, ProxyState};
pub use self::readiness::{Condition, Readiness};
use crate::admin::report::DnsPath;

/// Where this daemon stands among the daemons of its node. The leader publishes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Leadership {
    #[default]
    Starting,
    /// Another daemon leads, and we will ask for its place once we can fill it.
    TakingOver,
    Leading,
    /// We stop writing the Service rules, but answer until the successor does.
    HandingOver,
    /// The successor serves. We keep the listeners and the DNS table, in case it ends.
    StandingBy,
    /// A daemon that is not our successor leads. We hold nothing.
    Retired,
}

/// Whether the daemon has been told to stop, and only finishes what it has begun.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stopping(pub bool);

/// How the configuration file differs from the settings in force. Config reload publishes it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConfigFileState {
    pub path: Option<PathBuf>,
    /// The names of those of `nodeOverrides` that are in force.
    pub overrides: Vec<String>,
    /// What is wrong with the file, while its last good settings stand in.
    pub fault: Option<String>,
    /// Keys whose new values are not in force.
    pub needs_restart: Vec<Difference>,
}

impl ConfigFileState {
    pub fn restart_warning(&self) -> Option<String> {
        let keys = self.needs_restart.iter().map(|it| &*it.key).collect::<Vec<_>>().join(", ");
        (!keys.is_empty()).then(|| format!("a change of {keys} takes effect only after a restart"))
    }
}

/// The DNS part publishes it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DnsState {
    /// Where DNS listens.
    pub addresses: Vec<SocketAddr>,
    /// Why the DNS Service is left to its pods.
    pub declined: Option<String>,
    /// Which way pods' queries take, for each address that we took over.
    pub paths: Vec<DnsPath>,
    /// Why some pods may get no answers, although DNS works.
    pub warning: Option<String>,
    pub drift_repairs: u64,
}

/// A DNS pod whose sockets the daemon serves. The DNS part publishes a list of them, oldest first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DnsPod {
    /// Each has both UDP and TCP.
    pub listeners: Vec<SocketAddr>,
    pub is_leaving: bool,
}

/// Each Service whose health check cannot be served, and why. The `serve` part publishes it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UnservedChecks(pub Vec<(ServiceKey, String)>);

/// The state file's part publishes it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StateFileState {
    /// Why the last save failed.
    pub fault: Option<String>,
}

/// How many problems the cluster's objects had a few seconds ago. The Events part publishes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProblemCount(pub usize);

/// The reading ends that `status` and the metrics report from.
#[derive(Clone)]
pub struct Published {
    pub readiness: Readiness,
    /// The settings in force.
    pub config: Subscriber<Arc<Config>>,
    pub config_file: Subscriber<ConfigFileState>,
    pub cache: Subscriber<CacheState>,
    pub proxy: Subscriber<ProxyState>,
    pub dns: Subscriber<DnsState>,
    pub dns_pods: Subscriber<Vec<DnsPod>>,
    pub state_file: Subscriber<StateFileState>,
    pub problems: Subscriber<ProblemCount>,
    pub breakdown: Subscriber<Breakdown>,
    pub leadership: Subscriber<Leadership>,
}

impl Published {
    /// How often another program changed our rules or routes, and they were repaired.
    pub fn drift_repairs(&self) -> u64 {
        self.proxy.read(|proxy| proxy.drift_repairs) + self.dns.read(|dns| dns.drift_repairs)
    }
}
