//! Checks that an edit leaves DNS working: before it applies, on settings that no client sees, and again after.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use portolan_common::cache::View;
use portolan_common::config::{Config, Via};
use portolan_common::model::Labels;
use portolan_dnsd::{Fitness, Server, Tracer, WorseUpstreams};
use tokio::time::{sleep, timeout};

use super::{START_CHECK, names};
use crate::admin::report::{Targets, Way, listed};
use crate::daemon::dns::Prober;
use crate::daemon::state::{DnsBinding, DnsState, Readiness, Subscriber};
use crate::daemon::sync;

const POLL: Duration = Duration::from_millis(20);
/// For the cluster's objects, and at a start for the rest of the daemon.
const PATIENCE: Duration = Duration::from_secs(5);
/// For the DNS pod to find a new daemon.
const POD_PATIENCE: Duration = Duration::from_secs(1);

pub enum Objection {
    /// The guard has waited a while for the cluster's objects.
    NoView,
    /// DNS cannot take the settings at all.
    Unusable(String),
    Harmful(String),
}

pub trait Guard: Send + Sync + 'static {
    /// What worked before an edit.
    type Baseline: Send + Sync;

    /// `None` until the cluster itself has told.
    fn node_labels(&self) -> impl Future<Output = Option<Labels>> + Send;

    /// Waits until a daemon that has just started shows what works, or has had time to.
    fn started(&self) -> impl Future<Output = ()> + Send;

    fn before(
        &self,
        running: &Arc<Config>,
        edited: &Config,
    ) -> impl Future<Output = Result<Self::Baseline, Objection>> + Send;

    /// What no longer works.
    fn after(&self, baseline: &Self::Baseline) -> impl Future<Output = Option<String>> + Send;
}

pub struct NodeGuard {
    pub dns: Option<Arc<Server>>,
    pub reconciler: sync::Handle,
    pub dns_pod: Prober,
    pub dns_state: Subscriber<DnsState>,
    pub readiness: Readiness,
    pub config: Subscriber<Arc<Config>>,
}

pub struct Baseline {
    was_ready: bool,
    /// `None` if the edit leaves DNS alone.
    dns: Option<(Arc<Config>, Tracer)>,
    /// A server and a name that the node's DNS pod had an answer for.
    from_pod: Option<(SocketAddr, String)>,
}

impl Guard for NodeGuard {
    type Baseline = Baseline;

    async fn node_labels(&self) -> Option<Labels> {
        let view = self.reconciler.latest_view().await.ok()?;
        Some(view.node().filter(|_| view.is_live())?.labels.clone())
    }

    async fn started(&self) {
        self.view_soon().await;
        within(PATIENCE, || std::future::ready(self.waiting_for().is_none().then_some(()))).await;
        if self.config.get().dns.via == Via::Pod {
            let through_pod = |dns: &DnsState| dns.paths.iter().any(|path| matches!(path.way, Way::Pod { .. }));
            let _ = timeout(POD_PATIENCE, self.dns_state.wait_for(through_pod)).await;
        }
    }

    async fn before(&self, running: &Arc<Config>, edited: &Config) -> Result<Baseline, Objection> {
        let mut baseline = Baseline { was_ready: self.waiting_for().is_none(), dns: None, from_pod: None };
        let Some(server) = self.dns.as_ref().filter(|_| touches_dns(running, edited)) else { return Ok(baseline) };
        let view = self.view_soon().await.ok_or(Objection::NoView)?;
        let old = server.tracer();
        let new = server.tracer_with(edited).map_err(|error| Objection::Unusable(error.to_string()))?;
        if let Some(harm) = compare(&view, (running, &old), (edited, &new)).await {
            return Err(Objection::Harmful(harm));
        }
        let server = DnsBinding::find(&running.dns, &view).record.and_then(|it| it.spec.cluster_ips().first().copied());
        let question = server.map(|ip| (ip, running.dns.port).into()).zip(names::samples(running, &view).pop());
        if let Some(question) = question.map(|(server, (name, _))| (server, name)) {
            baseline.from_pod = (self.pod_resolves(&question).await == Some(true)).then_some(question);
        }
        Ok(Baseline { dns: Some((running.clone(), old)), ..baseline })
    }

    async fn after(&self, Baseline { was_ready, dns, from_pod }: &Baseline) -> Option<String> {
        if let Some(reason) = self.waiting_for().filter(|_| *was_ready) {
            return Some(format!("the daemon was no longer ready: {reason}"));
        }
        if let Some(question @ (server, name)) = from_pod
            && self.pod_resolves(question).await == Some(false)
        {
            return Some(format!("the node's DNS pod no longer got an answer for {name} from {server}"));
        }
        let ((before, old), server, view) = (dns.as_ref()?, self.dns.as_ref()?, self.view().await?);
        compare(&view, (before, old), (&self.config.get(), &server.tracer())).await
    }
}

impl NodeGuard {
    async fn view(&self) -> Option<View> {
        self.reconciler.latest_view().await.ok().filter(View::is_synced)
    }

    async fn view_soon(&self) -> Option<View> {
        within(PATIENCE, || self.view()).await
    }

    /// Why the daemon is not ready, apart from this very check.
    fn waiting_for(&self) -> Option<String> {
        self.readiness.waiting_for().into_iter().find(|reason| !reason.starts_with(START_CHECK))
    }

    /// With real packets. `None` if there is no DNS pod to send them.
    async fn pod_resolves(&self, question: &(SocketAddr, String)) -> Option<bool> {
        let reached = self.dns_pod.probe(Targets { service: None, dns: Some(question.clone()) }).await.ok()?;
        Some(reached.dns? == Ok(0))
    }
}

pub fn touches_dns(old: &Config, new: &Config) -> bool {
    (&old.dns, &old.proxy.cluster_cidrs) != (&new.dns, &new.proxy.cluster_cidrs)
}

async fn within<T, Look: Future<Output = Option<T>>>(limit: Duration, look: impl Fn() -> Look) -> Option<T> {
    let found = async move {
        loop {
            if let Some(found) = look().await {
                return found;
            }
            sleep(POLL).await;
        }
    };
    timeout(limit, found).await.ok()
}

async fn compare(view: &View, old: (&Config, &Tracer), new: (&Config, &Tracer)) -> Option<String> {
    match names::harm(view, old, new).await {
        None => new.1.worse_upstreams(old.1).await.first().map(describe),
        harm => harm,
    }
}

fn describe(WorseUpstreams { setting, upstreams }: &WorseUpstreams) -> String {
    let each = upstreams.iter().map(|(address, fitness)| match fitness {
        Fitness::Looping => format!("{address} sends queries back to this server"),
        Fitness::Silent => format!("{address} does not answer"),
        Fitness::Failing => format!("{address} gives only errors or referrals"),
        Fitness::Answering => format!("{address} answers"),
    });
    let each = if upstreams.is_empty() { "it names none".into() } else { listed(each) };
    format!("{setting} replaces upstreams that work with none that does: {each}")
}
