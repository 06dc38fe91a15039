//! Serves each Service's `healthCheckNodePort`.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use portolan_common::model::Family;
use portolan_proxy::{HealthCheck, HealthChecks};
use serde_json::json;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};

use super::verdict;
use crate::daemon::listeners::{Listeners, Wildcard};
use crate::daemon::serve::listener::{Listener, RETRY};
use crate::daemon::state::{ProxyState, Publisher, Subscriber, UnservedChecks};
use crate::http::Response;

struct Open {
    check: watch::Sender<HealthCheck>,
    server: AbortHandle,
}

/// Keeps a listener for each check in `wanted`, which changes only after the rules have.
pub async fn serve(
    mut wanted: Subscriber<HealthChecks>,
    listeners: &Listeners,
    proxy: &Subscriber<ProxyState>,
    unserved: &Publisher<UnservedChecks>,
) {
    let mut servers = JoinSet::new();
    let mut open = BTreeMap::<SocketAddr, Open>::new();
    loop {
        let checks = wanted.latest();
        match by_address(&checks) {
            Err(error) => tracing::warn!("cannot list this host's addresses for health checks: {error}"),
            Ok(placed) => {
                open.extract_if(.., |address, _| !placed.contains_key(address)).for_each(|(_, it)| it.server.abort());
                let mut failing = Vec::new();
                for (address, check) in placed {
                    if let Some(open) = open.get(&address) {
                        open.check.send_replace(check.clone());
                        continue;
                    }
                    match Listener::open(listeners, address, Wildcard::OwnFamily) {
                        Ok(listener) => {
                            let ((check, current), proxy) = (watch::channel(check.clone()), proxy.clone());
                            let server = listener.serve(move |_| answer(&current.borrow(), &proxy));
                            open.insert(address, Open { check, server: servers.spawn(server) });
                        }
                        Err(error) => {
                            let cause = format!("cannot serve its health check on {address}: {error}");
                            failing.push((check.service.clone(), cause));
                        }
                    }
                }
                if let Some((service, cause)) = failing.iter().find(|it| !unserved.read(|old| old.0.contains(it))) {
                    let others = (failing.len() > 1).then(|| format!(" (and {} more like it)", failing.len() - 1));
                    tracing::warn!("Service {service}: {cause}{}", others.unwrap_or_default());
                }
                unserved.set(UnservedChecks(failing));
            }
        }
        while servers.try_join_next().is_some() {}
        tokio::select! {
            () = wanted.changed() => {}
            () = tokio::time::sleep(RETRY), if !checks.checks.is_empty() => {}
        }
    }
}

/// Of two Services with one port, which only manifests can give, the first has it.
fn by_address(checks: &HealthChecks) -> std::io::Result<BTreeMap<SocketAddr, &HealthCheck>> {
    let mut placed = BTreeMap::new();
    for address in checks.addresses()? {
        for check in checks.checks.iter().filter(|check| check.family == Family::of(address)) {
            placed.entry(SocketAddr::new(address, check.port)).or_insert(check);
        }
    }
    Ok(placed)
}

fn answer(check: &HealthCheck, proxy: &Subscriber<ProxyState>) -> Response {
    let proxy_is_healthy = proxy.read(ProxyState::is_healthy);
    let body = json!({
        "service": { "namespace": check.service.namespace(), "name": check.service.name() },
        "localEndpoints": check.local_endpoints,
        "serviceProxyHealthy": proxy_is_healthy,
    });
    let mut response = verdict(proxy_is_healthy && check.local_endpoints > 0, &body);
    response.headers_mut().insert("x-load-balancing-endpoint-weight", check.local_endpoints.into());
    response
}
