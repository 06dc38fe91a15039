//! The part that answers probes, load balancers' health checks and `/metrics`.

mod health;
mod listener;
mod metrics;

use std::sync::Arc;

use portolan_common::cache::SharedView;
use portolan_common::source::Source;
use portolan_dnsd::Server;
use portolan_proxy::HealthChecks;
use tokio::net::UnixListener;

use self::health::node::NodeHealth;
use self::listener::Listener;
use self::metrics::Metrics;
use crate::daemon::listeners::Listeners;
use crate::daemon::part::{self, Switch, Tasks};
use crate::daemon::state::{Published, Publisher, Subscriber, UnservedChecks};

pub struct Handles {
    pub published: Published,
    pub health_checks: Subscriber<HealthChecks>,
    pub unserved_checks: Publisher<UnservedChecks>,
    pub source: Arc<Source>,
    pub view: SharedView,
    pub dns: Option<Arc<Server>>,
    pub listeners: Listeners,
    /// The `--probe-socket`.
    pub probes: Option<UnixListener>,
}

/// The switch is for the HTTP ports, which the daemons of a node share. The probe socket is always answered.
pub fn spawn(tasks: &mut Tasks, handles: Handles) -> Switch {
    let Handles { published, health_checks, unserved_checks, source, view, dns, listeners, probes } = handles;
    let (readiness, proxy) = (published.readiness.clone(), published.proxy.clone());
    let node = NodeHealth { readiness, proxy: proxy.clone(), view: view.clone(), dns: dns.clone() };
    if let Some(listener) = probes {
        tasks.spawn(health::probe::serve(listener, node.clone()));
    }
    let config = published.config.get();
    let metrics = Metrics { published, view, source, dns };
    let (switch, mut switched) = part::switch();
    tasks.spawn(async move {
        loop {
            let (node, metrics) = (node.clone(), metrics.clone());
            let open = |address, purpose| Listener::open_when_free(&listeners, address, purpose);
            let serve = async {
                tokio::join!(
                    async { open(config.health.address, "health checks").await.serve(move |it| node.answer(it)).await },
                    async { open(config.metrics.address, "metrics").await.serve(move |it| metrics.answer(it)).await },
                    health::services::serve(health_checks.clone(), &listeners, &proxy, &unserved_checks),
                );
                Ok(())
            };
            switched.while_on(serve).await?;
        }
    });
    switch
}
