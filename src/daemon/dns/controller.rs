//! Keeps DNS on the right addresses, and pods' queries on the right path, as the cluster and the DNS pods change.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use portolan_common::config::{Config, Intercept, Mode, Via};
use portolan_common::model::{Locality, Policies};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::guard::{self, Verdict};
use super::paths::{self, Paths};
use crate::admin::report::{DnsPath, Way};
use crate::daemon::part::{Switch, Switched};
use crate::daemon::state::{
    Condition, DnsBinding, DnsPod, DnsState, Leadership, ProxyState, Publisher, Stopping, Subscriber,
};
use crate::daemon::state_dir::{Decision, StateDir};

/// How often a failure is tried again, and the routes are checked.
const TICK: Duration = Duration::from_millis(250);
/// How long a new daemon waits for the DNS pod to find it, before it sends queries elsewhere.
const POD_WAIT: Duration = Duration::from_millis(300);
/// How long the guard waits for its first look at the policies.
const POLICY_WAIT: Duration = Duration::from_secs(10);

pub struct Handles {
    pub config: Subscriber<Arc<Config>>,
    pub binding: Subscriber<DnsBinding>,
    pub proxy: Subscriber<ProxyState>,
    pub leadership: Subscriber<Leadership>,
    pub stopping: Subscriber<Stopping>,
    pub pods: Subscriber<Vec<DnsPod>>,
    pub serving_pods: Switch,
    /// `None` until they have been read.
    pub policies: Subscriber<Option<Policies>>,
    pub watching_policies: Switch,
    pub state_dir: StateDir,
    pub state: Publisher<DnsState>,
    pub condition: Condition,
}

/// What the sockets, routes and rules are made from.
#[derive(Clone, PartialEq)]
pub struct Wanted {
    pub config: Arc<Config>,
    /// Without its record, so that another node's DNS pod coming or going writes nothing here.
    pub binding: DnsBinding,
    pub paths: Vec<DnsPath>,
    /// New queries are left to the Service's endpoints, so that none is under way here when the daemon ends.
    pub yields: bool,
    /// The addresses at which the Service's rules lead to an endpoint, should we hang.
    pub with_fallback: Vec<IpAddr>,
}

/// The sockets, routes and rules of DNS. Each call blocks, for as long as the kernel takes.
pub trait Bind: Send + 'static {
    /// Answers on exactly these addresses, as far as it can.
    fn bind(&mut self, wanted: &Wanted) -> Bound;

    /// Whether an address has lost its route. It is asked at each tick, and also keeps the routes' sources current.
    fn has_drifted(&mut self) -> bool;

    /// Stops answering, but keeps the rules: if our successor dies, queries wait in the sockets until we are back.
    fn pause(&mut self);

    /// Removes the rules that a pause has kept.
    fn release(&mut self);
}

pub struct Bound {
    pub addresses: Vec<SocketAddr>,
    /// The first thing that failed.
    pub fault: Option<String>,
    /// Whether [`Bind::bind`] must be called again, to finish leaving an address.
    pub is_leaving: bool,
    /// Without rules, every query goes to the host.
    pub has_rules: bool,
}

pub struct DnsController<B> {
    handles: Handles,
    frontends: Arc<Mutex<B>>,
    paths: Paths,
    /// The guard's last decision, from this run or an earlier one.
    intercepted: bool,
    /// While the policies are watched: until when the guard waits for its first look at them.
    first_look_by: Option<Instant>,
}

impl<B: Bind> DnsController<B> {
    pub fn new(frontends: B, handles: Handles) -> Self {
        let frontends = Arc::new(Mutex::new(frontends));
        Self { handles, frontends, paths: Paths::default(), intercepted: false, first_look_by: None }
    }

    pub async fn run(mut self, mut switched: Switched) -> anyhow::Result<()> {
        loop {
            let stopping = switched.while_on(self.follow()).await?;
            self.blocking(B::pause).await?;
            tokio::join!(self.handles.serving_pods.off(), self.handles.watching_policies.off());
            self.first_look_by = None;
            drop(stopping);
            let holds_nothing = |it: &Leadership| matches!(it, Leadership::TakingOver | Leadership::Retired);
            tokio::select! {
                () = switched.on() => {}
                () = self.handles.leadership.wait_for(holds_nothing) => self.blocking(B::release).await?,
            }
        }
    }

    async fn follow(&mut self) -> anyhow::Result<()> {
        self.handles.serving_pods.on().await;
        self.intercepted = self.handles.state_dir.recalls(Decision::InterceptDns);
        let (mut config, mut bound, mut tick) = (self.handles.config.get(), None, Instant::now() + TICK);
        if config.dns.via == Via::Pod && self.handles.binding.read(|binding| binding.synced) {
            let _ = timeout(POD_WAIT, self.handles.pods.wait_for(|pods| !pods.is_empty())).await;
        }
        let mut is_unfinished = false;
        loop {
            let wanted = self.decide(config.clone()).await;
            if bound.as_ref() != Some(&wanted) {
                is_unfinished = self.bind(wanted.clone()).await?;
                bound = Some(wanted);
            }
            // New settings are looked for only along with the binding or at a tick, by when the reconciler has worked
            // out what they mean.
            tokio::select! {
                biased;
                () = sleep_until(tick) => {
                    (config, tick) = (self.handles.config.get(), Instant::now() + TICK);
                    if self.repairs_drift().await? || is_unfinished {
                        bound = None;
                    }
                }
                () = self.handles.binding.changed() => config = self.handles.config.get(),
                () = self.handles.pods.changed() => {}
                () = self.handles.stopping.changed() => {}
                () = self.handles.policies.changed() => {}
            }
        }
    }

    async fn repairs_drift(&self) -> anyhow::Result<bool> {
        let has_drifted = self.blocking(B::has_drifted).await?;
        if has_drifted {
            tracing::warn!("a DNS address has lost its route: repairing it");
            self.handles.state.update(|state| state.drift_repairs += 1);
        }
        Ok(has_drifted)
    }

    async fn decide(&mut self, config: Arc<Config>) -> Wanted {
        let mut binding = self.handles.binding.latest();
        let Verdict { declined, warning } = self.guard(&config, &binding).await;
        if declined.is_some() {
            binding.addresses.clear();
        }
        let state = &self.handles.state;
        if state.set_field(|state| &mut state.declined, declined.clone()) {
            declined
                .inspect(|why| tracing::warn!("leaving DNS to its pods (dns.intercept: always overrides this): {why}"));
        }
        if state.set_field(|state| &mut state.warning, warning.clone()) {
            warning.inspect(|warning| tracing::warn!("{warning}"));
        }

        let (port, pods) = (config.dns.port, &self.handles.pods.latest());
        let paths = match config.dns.via {
            _ if !binding.synced => Vec::new(),
            Via::Host => {
                binding.addresses.iter().map(|ip| to_host(SocketAddr::new(*ip, port), "dns.via is host")).collect()
            }
            Via::Pod => {
                let has_service_rules = self.handles.proxy.read(|proxy| proxy.mode) != Some(Mode::Userspace);
                let inputs = paths::Inputs { binding: &binding, config: &config, pods, has_service_rules };
                self.paths.choose(&inputs, Instant::now().into_std())
            }
        };
        let yields = self.handles.stopping.latest().0
            && binding.backends(port).any(|endpoint| endpoint.ready && endpoint.node != Locality::Here);
        let with_fallback = binding.addresses_with_backends(port);
        Wanted { config, binding: DnsBinding { record: None, ..binding }, paths, yields, with_fallback }
    }

    /// The policies are watched only while they can matter.
    async fn guard(&mut self, config: &Config, binding: &DnsBinding) -> Verdict {
        let Handles { policies, watching_policies, state_dir, .. } = &self.handles;
        if config.dns.via == Via::Pod || config.dns.intercept != Intercept::Auto {
            if self.first_look_by.take().is_some() {
                watching_policies.off().await;
            }
            return Verdict::default();
        }
        if !binding.synced || binding.addresses.is_empty() {
            return Verdict::default();
        }
        if self.first_look_by.is_none() {
            watching_policies.on().await;
        }
        let deadline = *self.first_look_by.get_or_insert(Instant::now() + POLICY_WAIT);
        if binding.has_pods(config) && (binding.live || !self.intercepted) {
            let _ = timeout_at(deadline, policies.wait_for(Option::is_some)).await;
        }
        let verdict = policies.read(|policies| guard::judge(config, binding, policies.as_ref(), self.intercepted));
        if std::mem::replace(&mut self.intercepted, verdict.declined.is_none()) != self.intercepted {
            state_dir.record(Decision::InterceptDns, self.intercepted);
        }
        verdict
    }

    /// Says whether it must be called again, even if nothing changes.
    async fn bind(&self, wanted: Wanted) -> anyhow::Result<bool> {
        let Handles { state, condition, state_dir, .. } = &self.handles;
        let (synced, via, mut paths) = (wanted.binding.synced, wanted.config.dns.via, wanted.paths.clone());
        if let Some(Err(error)) = (via == Via::Pod).then(|| state_dir.let_others_pass()) {
            tracing::warn!("the DNS pod may not be able to enter {:?}: {error}", state_dir.path());
        }
        let Bound { addresses, fault, is_leaving, has_rules } = self.blocking(move |it| it.bind(&wanted)).await?;
        for path in paths.iter_mut().filter(|path| !has_rules && path.way != Way::Host) {
            *path = to_host(path.address, "any other way needs nftables");
        }
        state.set_field(|state| &mut state.addresses, addresses);
        if state.set_field(|state| &mut state.paths, paths.clone()) && via == Via::Pod {
            paths.iter().for_each(|path| tracing::info!("DNS at {path}"));
        }
        match &fault {
            None if synced => condition.met(),
            None => drop(condition.unmet("DNS is waiting for the cache")),
            Some(fault) if condition.unmet(fault) => tracing::warn!("{fault}; trying again"),
            Some(_) => {}
        }
        Ok(is_leaving || fault.is_some())
    }

    /// The lock is taken first, so that work whose caller was cancelled still runs before any that is asked for later.
    async fn blocking<T: Send + 'static>(&self, work: impl FnOnce(&mut B) -> T + Send + 'static) -> anyhow::Result<T> {
        let mut frontends = self.frontends.clone().lock_owned().await;
        Ok(tokio::task::spawn_blocking(move || work(&mut frontends)).await?)
    }
}

fn to_host(address: SocketAddr, reason: &str) -> DnsPath {
    DnsPath { address, way: Way::Host, reason: reason.into() }
}

#[cfg(test)]
mod tests;
