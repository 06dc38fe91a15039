//! Gathers what `portolan status` tells.

use std::sync::Arc;

use anyhow::Context;
use portolan_common::cache::{SharedView, View};
use portolan_common::config::{Intercept, Mode};
use portolan_common::model::Target;
use portolan_common::source::Source;
use portolan_dnsd::{HeldBack, Server};

use super::lookout::{Lookout, Sight};
use super::problems::{Inspector, Problems};
use crate::admin::report::{Counts, Data, DataState, HeldBackClient, Problem, StatusReport};
use crate::daemon::state::{DnsBinding, Published};
use crate::daemon::state_dir::StateDir;
use crate::daemon::watches::Pods;

const MAX_PROBLEMS: usize = 1000;

pub struct StatusSources {
    pub node_name: String,
    pub source: Arc<Source>,
    pub view: SharedView,
    pub published: Published,
    pub inspector: Inspector,
    pub lookout: Lookout,
    pub dns: Option<Arc<Server>>,
    pub pods: Pods,
    pub state_dir: StateDir,
}

impl StatusSources {
    pub(super) fn dns_server(&self) -> anyhow::Result<&Server> {
        self.dns.as_deref().context("this daemon answers no DNS, since dns.enabled is false")
    }
}

pub async fn status(sources: &StatusSources) -> anyhow::Result<StatusReport> {
    let StatusSources { node_name, source, view, published, inspector, lookout, dns, .. } = sources;
    let latest = inspector.reconciler.latest_view().await?;
    let (counts, no_dns_because) = (counts(&latest), no_dns_because(published, &latest));
    let Sight { warnings: obstacles, dns_bypassed_by } = lookout.look(latest).await;
    let Problems { objects, proxy_answered } = inspector.problems().await?;
    let problem_count = objects.len();
    let listed = objects.into_iter().take(MAX_PROBLEMS);
    let problems = listed.map(|it| Problem { object: it.object.to_string(), cause: it.cause }).collect();

    let (source, view) = (source.health(), view.load());
    let state = match (view.is_synced(), view.is_live()) {
        (false, _) => DataState::Unsynced,
        (true, false) => DataState::Restored,
        (true, true) => DataState::Live,
    };
    let age_seconds = published.cache.read(|cache| cache.data_age(&view, &source)).map(|age| age.as_secs_f64());
    let (mode, fell_back) = published.proxy.read(|proxy| (proxy.mode, proxy.fell_back.clone()));
    let failover = published.proxy.read(|proxy| proxy.failover.clone());
    let waiting_for = published.readiness.waiting_for();
    let (held_back, dns_warnings) = dns.as_ref().map(|dns| (dns.held_back(), dns.warnings())).unwrap_or_default();
    Ok(StatusReport {
        version: env!("CARGO_PKG_VERSION").into(),
        node: node_name.clone(),
        pid: std::process::id(),
        ready: waiting_for.is_empty(),
        waiting_for,
        mode: mode.unwrap_or(Mode::Off),
        mode_reason: fell_back.unwrap_or_else(|| format!("proxy.mode is {}", published.config.get().proxy.mode)),
        config_hash: Some(published.config.get().hash()),
        config_overrides: published.config_file.get().overrides,
        data: Data { state, source: source.location, age_seconds, faults: source.faults },
        counts,
        drift_repairs: published.drift_repairs(),
        dns_addresses: published.dns.get().addresses,
        no_dns_because,
        dns_paths: if dns_bypassed_by.is_some() { Vec::new() } else { published.dns.get().paths },
        dns_bypassed_by,
        dns_held_back: held_back.into_iter().map(held_back_client).collect(),
        ejected_count: failover.ejected_count,
        ejected: failover.ejected,
        warnings: [warnings(published, proxy_answered), dns_warnings, failover.gaps, obstacles].concat(),
        problem_count,
        problems,
    })
}

fn held_back_client(client: HeldBack) -> HeldBackClient {
    HeldBackClient {
        summary: client.to_string(),
        address: client.client,
        pod: client.pod,
        limit: format!("dns.{}", client.limit.name()),
        count: client.count,
        seconds_ago: client.idle.as_secs(),
    }
}

fn no_dns_because(published: &Published, view: &View) -> Option<String> {
    let (config, state) = (&published.config.get().dns, published.dns.get());
    let reason = if !state.addresses.is_empty() {
        return None;
    } else if !config.enabled {
        "dns.enabled is false"
    } else if state.declined.is_some() {
        "DNS is left to its pods: see the warning"
    } else if config.intercept == Intercept::Never && config.listen.is_empty() && config.endpoint_port == 0 {
        "dns.intercept is never, and dns.listen is empty"
    } else if !view.is_synced() {
        "the DNS Service is not known yet"
    } else if config.intercept != Intercept::Never && DnsBinding::find(config, view).addresses.is_empty() {
        "there is no DNS Service with a ClusterIP: create kube-system/kube-dns, or set dns.service or dns.addresses"
    } else {
        "it cannot listen yet"
    };
    Some(reason.into())
}

fn warnings(published: &Published, proxy_answered: bool) -> Vec<String> {
    let config_file = published.config_file.get();
    let names_ahead = published.cache.read(|cache| cache.names_ahead_of_rules);
    let warnings = [
        (!proxy_answered).then(|| "the proxy thread is busy or stuck".into()),
        config_file.fault.as_ref().map(|fault| format!("the last good settings stand in: {fault}")),
        config_file.restart_warning(),
        names_ahead.then(|| "the proxy is behind, and DNS gives out addresses that may have no rule yet".into()),
        published.dns.get().declined.map(|why| format!("DNS is left to its pods: {why}")),
        published.dns.get().warning,
        published.state_file.get().fault,
    ];
    warnings.into_iter().flatten().collect()
}

pub fn counts(view: &View) -> Counts {
    let mut counts = Counts { services: view.service_count(), ..Counts::default() };
    for service in view.services() {
        let ready = service.endpoints().filter(|endpoint| endpoint.ready).count();
        counts.endpoints += service.endpoints().count();
        counts.ready_endpoints += ready;
        counts.served_from_endpoints += usize::from(service.from_endpoints);
        counts.without_backends += usize::from(ready == 0 && !matches!(service.spec.target, Target::ExternalName(_)));
    }
    counts
}
