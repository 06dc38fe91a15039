//! Keeps DNS on the right addresses as the cluster changes, unless NetworkPolicies would cut pods off from it there.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use portolan_common::config::{Config, DnsConfig, Intercept};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::daemon::part::Switched;
use crate::daemon::policies::{PolicySource, confining_policies};
use crate::daemon::state::{Condition, DnsBinding, DnsState, Publisher, Subscriber};
use crate::daemon::state_dir::{Decision, StateDir};

/// How often a failure is tried again, and the routes are checked.
const TICK: Duration = Duration::from_millis(250);
/// How often NetworkPolicies are read again while they keep us from answering.
const POLICY_RETRY: Duration = Duration::from_secs(30);
const POLICIES_NAMED: usize = 5;

pub struct Handles<P> {
    pub config: Subscriber<Arc<Config>>,
    pub binding: Subscriber<DnsBinding>,
    pub policies: Arc<P>,
    pub state_dir: StateDir,
    pub state: Publisher<DnsState>,
    pub condition: Condition,
}

/// The sockets, routes and rules of DNS. Each call blocks, for as long as the kernel takes.
pub trait Bind: Send + 'static {
    /// Answers on exactly these addresses, as far as it can.
    fn bind(&mut self, config: &DnsConfig, binding: &DnsBinding) -> Bound;

    /// Whether an address has lost its route.
    fn has_drifted(&mut self) -> bool;

    /// Stops answering, but keeps the rules: if our successor dies, queries wait in the sockets until we are back.
    fn pause(&mut self);
}

pub struct Bound {
    pub addresses: Vec<SocketAddr>,
    /// The first thing that failed.
    pub fault: Option<String>,
    /// Whether [`Bind::bind`] must be called again, to finish leaving an address.
    pub is_leaving: bool,
}

pub struct DnsController<B, P> {
    handles: Handles<P>,
    frontends: Arc<Mutex<B>>,
    /// Once we have taken the DNS Service over, we keep it until the settings say otherwise.
    decided: bool,
}

impl<B: Bind, P: PolicySource> DnsController<B, P> {
    pub fn new(frontends: B, handles: Handles<P>) -> Self {
        Self { handles, frontends: Arc::new(Mutex::new(frontends)), decided: false }
    }

    pub async fn run(mut self, mut switched: Switched) -> anyhow::Result<()> {
        loop {
            let _stopping = switched.while_on(self.follow()).await?;
            self.blocking(B::pause).await?;
        }
    }

    async fn follow(&mut self) -> anyhow::Result<()> {
        loop {
            let (config, binding) = (self.handles.config.get(), self.handles.binding.latest());
            let retry_at = self.bind(config.clone(), binding).await?.map(|pause| Instant::now() + pause);
            // New settings are looked for only at a tick, by when the reconciler has worked out what they mean.
            while timeout(TICK, self.handles.binding.changed()).await.is_err() {
                if self.blocking(B::has_drifted).await? {
                    tracing::warn!("a DNS address has lost its route: repairing it");
                    self.handles.state.update(|state| state.drift_repairs += 1);
                    break;
                }
                if retry_at.is_some_and(|at| Instant::now() >= at) || !Arc::ptr_eq(&config, &self.handles.config.get())
                {
                    break;
                }
            }
        }
    }

    /// Says how soon it must be called again, even if nothing changes.
    async fn bind(&mut self, config: Arc<Config>, mut binding: DnsBinding) -> anyhow::Result<Option<Duration>> {
        let Handles { state, condition, .. } = &self.handles;
        let mut retry = None;
        if config.dns.intercept != Intercept::Auto {
            self.decided = config.dns.intercept == Intercept::Always;
            state.set_field(|state| &mut state.declined, None);
        }
        if binding.synced && !self.decided && !binding.addresses.is_empty() {
            self.decided = self.decide(&binding).await;
            if !self.decided {
                binding.addresses.clear();
                retry = Some(POLICY_RETRY);
            }
        }
        let synced = binding.synced;
        let Bound { addresses, fault, is_leaving } = self.blocking(move |it| it.bind(&config.dns, &binding)).await?;
        state.set_field(|state| &mut state.addresses, addresses);
        match &fault {
            None if synced => condition.met(),
            None => drop(condition.unmet("DNS is waiting for the cache")),
            Some(fault) if condition.unmet(fault) => tracing::warn!("{fault}; trying again"),
            Some(_) => {}
        }
        Ok(if is_leaving || fault.is_some() { Some(TICK) } else { retry })
    }

    /// Whether to take the DNS Service over.
    async fn decide(&self, binding: &DnsBinding) -> bool {
        let objection = self.objection(binding).await;
        if self.handles.state.set_field(|state| &mut state.declined, objection.clone())
            && let Some(why) = &objection
        {
            tracing::warn!("leaving DNS to its pods (dns.intercept: always overrides this): {why}");
        }
        self.handles.state_dir.record(Decision::InterceptDns, objection.is_none());
        objection.is_none()
    }

    async fn objection(&self, binding: &DnsBinding) -> Option<String> {
        let decided_before = self.handles.state_dir.recalls(Decision::InterceptDns);
        if !binding.has_pods || (decided_before && !binding.live) {
            return None;
        }
        let policies = match self.handles.policies.network_policies().await {
            Ok(policies) => policies,
            Err(_) if decided_before => return None,
            Err(error) => {
                return Some(format!("NetworkPolicies might forbid DNS on the host, and cannot be read: {error}"));
            }
        };
        let confining = confining_policies(binding, &policies);
        (!confining.is_empty()).then(|| {
            format!(
                "{} NetworkPolicies allow port 53 only to pods, such as {}; allow it to {:?} too, with an ipBlock",
                confining.len(),
                confining[..confining.len().min(POLICIES_NAMED)].join(", "),
                binding.addresses,
            )
        })
    }

    /// The lock is taken first, so that work whose caller was cancelled still runs before any that is asked for later.
    async fn blocking<T: Send + 'static>(&self, work: impl FnOnce(&mut B) -> T + Send + 'static) -> anyhow::Result<T> {
        let mut frontends = self.frontends.clone().lock_owned().await;
        Ok(tokio::task::spawn_blocking(move || work(&mut frontends)).await?)
    }
}

#[cfg(test)]
mod tests;
