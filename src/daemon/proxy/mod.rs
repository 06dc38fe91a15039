//! The proxy part. It chooses the mode at start. While this daemon leads, it waits until the proxy may run, and then
//! keeps the proxy thread at work.

mod failover_log;
mod scheduler;
mod thread;
mod userspace_guard;

use std::sync::Arc;
use std::time::Duration;

use portolan_common::cache::SharedView;
use portolan_common::config::{Config, Mode, ProxyConfig};
use portolan_common::source::Source;
use portolan_proxy::{FailoverReport, Leftovers, Proxy};

pub use self::scheduler::Outputs;
pub use self::thread::Handle;
use self::thread::{Inbox, ProxyThread};
use crate::daemon::kube_proxy;
use crate::daemon::part::{self, Switch, Switched, Tasks};
use crate::daemon::state::{CacheState, DnsState, Heartbeat, Leadership, Publisher, Subscriber};
use crate::daemon::state_dir::StateDir;
use crate::daemon::sync::Role;

const KUBE_PROXY_POLL: Duration = Duration::from_millis(250);
const STANDING_BY: &str = "the proxy stands by, because kube-proxy still runs on this node";

pub struct Handles {
    pub config: Subscriber<Arc<Config>>,
    pub leadership: Subscriber<Leadership>,
    pub cache: Subscriber<CacheState>,
    pub dns: Subscriber<DnsState>,
    pub view: SharedView,
    /// For its NetworkPolicies.
    pub source: Arc<Source>,
    pub state_dir: StateDir,
    pub leftovers: Leftovers,
    pub outputs: Outputs,
}

pub fn spawn(tasks: &mut Tasks, handles: Handles) -> (Switch, Handle) {
    let ((switch, switched), inbox) = (part::switch(), Publisher::default());
    let handle = Handle(inbox.subscribe());
    tasks.spawn(ProxyPart { handles, inbox }.run(switched));
    (switch, handle)
}

struct ProxyPart {
    handles: Handles,
    inbox: Publisher<Inbox>,
}

impl ProxyPart {
    async fn run(self, mut switched: Switched) -> anyhow::Result<()> {
        let Handles { config, outputs, .. } = &self.handles;
        let mut unused = self.start(config.get().proxy.clone()).await?;
        let mode = self.announce(unused.as_ref());
        let fell_back = unused.as_ref().is_some_and(|proxy| proxy.fell_back().is_some());
        tokio::select! {
            () = switched.on() => {}
            () = self.allow_takeover(mode, fell_back) => {}
        }
        loop {
            let mut thread = None;
            let work = async {
                let proxy = match unused.take() {
                    Some(proxy) => Some(proxy),
                    // A mode that has worked never falls back.
                    None => self.start(ProxyConfig { mode, fallback: false, ..config.get().proxy.clone() }).await?,
                };
                self.program(proxy, &mut thread).await
            };
            let _stopping = switched.while_on(work).await?;
            outputs.reconciler.set_role(Role::Waiting);
            if let Some(thread) = thread {
                thread.stop().await;
                outputs.state.update(|state| {
                    (state.heartbeat, state.queued_since) = (None, None);
                    (state.busy, state.is_failing) = (false, false);
                    state.failover = FailoverReport::default();
                });
            }
        }
    }

    /// `None` if the proxy is off. Nothing is written to the kernel yet.
    async fn start(&self, config: ProxyConfig) -> anyhow::Result<Option<Proxy>> {
        if config.mode == Mode::Off {
            return Ok(None);
        }
        let leftovers = self.handles.leftovers;
        Ok(Some(tokio::task::spawn_blocking(move || Proxy::start(&config, leftovers)).await??))
    }

    fn announce(&self, proxy: Option<&Proxy>) -> Mode {
        let (mode, fell_back) = proxy.map_or((Mode::Off, None), |proxy| (proxy.mode(), proxy.fell_back()));
        match fell_back {
            Some(why) => tracing::warn!("falling back to {mode} mode: {why}"),
            None if mode != Mode::Off => tracing::info!("the proxy runs in {mode} mode"),
            None if portolan_proxy::has_rules() => tracing::warn!(
                "the proxy is off, but its old rules still take traffic: `portolan cleanup` removes them"
            ),
            None => {}
        }
        let fell_back = fell_back.map(str::to_owned);
        self.handles.outputs.state.update(|state| (state.mode, state.fell_back) = (Some(mode), fell_back));
        mode
    }

    /// A daemon that the userspace guard would stop must not take the place of one that works.
    async fn allow_takeover(&self, mode: Mode, fell_back: bool) {
        let Handles { config, leadership, cache, outputs, .. } = &self.handles;
        leadership.wait_for(|leadership| *leadership == Leadership::TakingOver).await;
        cache.wait_for(|cache| cache.live).await;
        if userspace_guard::is_needed(&config.get(), mode, fell_back) {
            self.pass_guard().await;
        }
        outputs.state.update(|state| state.can_take_over = true);
    }

    /// The thread is left in `thread`, for the caller to stop.
    async fn program(&self, proxy: Option<Proxy>, thread: &mut Option<ProxyThread>) -> anyhow::Result<()> {
        let Handles { config, dns, outputs, .. } = &self.handles;
        let Some(mut proxy) = proxy else {
            outputs.state.update(|state| state.takes_traffic = true);
            outputs.condition.met();
            outputs.reconciler.set_role(Role::DnsOnly);
            return Ok(());
        };
        let takes_traffic = proxy.inherits_rules();
        outputs.state.update(|state| state.takes_traffic = takes_traffic);
        self.stand_by_for_kube_proxy().await;
        if userspace_guard::is_needed(&config.get(), proxy.mode(), proxy.fell_back().is_some()) {
            outputs.reconciler.set_role(Role::Waiting);
            self.pass_guard().await;
        }
        let heartbeat = Heartbeat::start();
        let thread = thread.insert(ProxyThread::start(proxy, heartbeat.clone())?);
        self.inbox.update(|inbox| *inbox = thread.inbox());
        outputs.state.update(|state| state.heartbeat = Some(heartbeat));
        scheduler::run(thread, config.clone(), dns.clone(), outputs).await
    }

    /// Rules of ours that are in the kernel already outrank kube-proxy's. They must not go stale, so then we go on.
    async fn stand_by_for_kube_proxy(&self) {
        let Handles { config, leftovers, outputs, .. } = &self.handles;
        while *leftovers == Leftovers::Remove && !portolan_proxy::has_rules() && kube_proxy::runs(&config.get()).await {
            if outputs.condition.unmet(STANDING_BY) {
                tracing::warn!("{STANDING_BY}");
            }
            outputs.reconciler.set_role(Role::DnsOnly);
            tokio::time::sleep(KUBE_PROXY_POLL).await;
        }
    }

    async fn pass_guard(&self) {
        let Handles { config, cache, view, source, state_dir, outputs, .. } = &self.handles;
        // Manifests must have been read before they can be asked.
        tokio::select! {
            () = cache.wait_for(|cache| cache.live) => {}
            () = view.synced() => {}
        }
        userspace_guard::wait(&**source, config.clone(), state_dir, &outputs.condition).await;
    }
}
