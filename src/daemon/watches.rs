//! The part that watches what the cache does not hold, and only while it is needed: the node's Pods, and the cluster
//! set. A daemon that is about to take over does so too, so that it has them by then.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use portolan_common::config::Config;
use portolan_common::model::{NodePods, Pod, Watched};
use portolan_common::source::Source;
use portolan_dnsd::Server;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::daemon::part::Tasks;
use crate::daemon::state::{Publisher, Subscriber};

/// How often the server is asked whether it holds a client back.
const TICK: Duration = Duration::from_millis(500);
/// How long the Pods stay watched after a command has asked for them.
const LINGER: Duration = Duration::from_secs(60);
/// How long a command waits for their first list.
const PATIENCE: Duration = Duration::from_secs(3);

/// Gives the node's Pods to whoever wants to name an address.
#[derive(Clone)]
pub struct Pods {
    asked_at: watch::Sender<Option<Instant>>,
    known: Subscriber<KnownPods>,
}

#[derive(Clone, Default)]
pub struct KnownPods(Arc<Watched<NodePods>>);

impl Pods {
    /// Has them watched for a while, and does not wait.
    pub fn now(&self) -> KnownPods {
        self.asked_at.send_replace(Some(Instant::now()));
        self.known.get()
    }

    pub async fn listed(&self) -> KnownPods {
        self.now();
        let _ = timeout(PATIENCE, self.known.wait_for(|pods| !pods.0.is_awaited())).await;
        self.known.get()
    }
}

impl KnownPods {
    /// The pod that a packet from this address must have come from.
    pub fn sender(&self, address: IpAddr) -> Option<&Pod> {
        self.0.known.as_ref()?.sender(address)
    }

    /// Why there are no names, if there are none.
    pub fn gap(&self) -> Option<String> {
        self.0.known.is_none().then(|| match self.0.fault.as_deref() {
            Some(fault) if fault.starts_with("status 403") => {
                "the daemon may not list Pods. The chart's value rbac.pods grants that".into()
            }
            Some(fault) => format!("the node's Pods cannot be listed: {fault}"),
            None => "the API server has not listed the node's Pods yet".into(),
        })
    }

    /// By `namespace/name`.
    pub fn named(&self, text: &str) -> anyhow::Result<&Pod> {
        let (namespace, name) = text.split_once('/').context("a pod is given as NAMESPACE/NAME, or by its address")?;
        if let Some(gap) = self.gap() {
            bail!("{gap}. Give the pod's address in place of its name");
        }
        let pod = self.0.known.as_ref().and_then(|pods| pods.named(namespace, name));
        pod.map(|pod| &**pod).with_context(|| format!("no pod {text:?} with an address runs on this node"))
    }
}

/// `server` is `None` if DNS is switched off in the configuration.
pub fn spawn(
    tasks: &mut Tasks,
    server: Option<Arc<Server>>,
    source: Arc<Source>,
    config: Subscriber<Arc<Config>>,
) -> Pods {
    let (known, asked_at) = (Publisher::default(), watch::Sender::new(None::<Instant>));
    let (handle, asked) = (Pods { asked_at: asked_at.clone(), known: known.subscribe() }, asked_at.subscribe());
    tasks.spawn(async move {
        let wants_pods = || {
            // Beyond the settings that need them, Pods give names to the clients in the query log and in `status`.
            let dns = &config.get().dns;
            let for_dns =
                |server: &Arc<Server>| dns.needs_pods() || dns.query_log.enabled || !server.held_back().is_empty();
            server.as_ref().is_some_and(for_dns) || asked_at.borrow().is_some_and(|at| at.elapsed() < LINGER)
        };
        let set_pods = |pods: Watched<NodePods>| {
            server.iter().for_each(|server| server.set_pods(pods.clone()));
            known.update(|known| *known = KnownPods(pods.into()));
        };
        let wants_clusterset = || server.is_some() && config.get().dns.multicluster;
        let set_clusterset = |clusterset| {
            if let Some(server) = &server {
                server.set_clusterset(clusterset);
            }
        };
        let wakers = Wakers { config: config.clone(), asked };
        tokio::join!(
            wakers.clone().while_wanted(wants_pods, || source.watch_pods(set_pods), || set_pods(Watched::default())),
            wakers.while_wanted(
                wants_clusterset,
                || source.watch_clusterset(set_clusterset),
                || set_clusterset(Watched::default())
            ),
        );
        Ok(())
    });
    handle
}

#[derive(Clone)]
struct Wakers {
    config: Subscriber<Arc<Config>>,
    asked: watch::Receiver<Option<Instant>>,
}

impl Wakers {
    async fn while_wanted<Watch: Future>(
        mut self,
        is_wanted: impl Fn() -> bool,
        watch: impl Fn() -> Watch,
        forget: impl Fn(),
    ) {
        loop {
            self.until(&is_wanted).await;
            tokio::select! {
                _ = watch() => {}
                () = self.until(|| !is_wanted()) => {}
            }
            forget();
        }
    }

    async fn until(&mut self, holds: impl Fn() -> bool) {
        while !holds() {
            tokio::select! {
                _ = timeout(TICK, self.config.changed()) => {}
                _ = self.asked.changed() => {}
            }
        }
    }
}
