//! `/livez` and `/healthz`, with kube-proxy's meanings and bodies, and `/readyz`.

use std::sync::Arc;

use hyper::StatusCode;
use jiff::Timestamp;
use portolan_common::cache::SharedView;
use serde_json::json;

use super::verdict;
use crate::daemon::state::{ProxyState, Readiness, Subscriber};
use crate::http::{self, Response};

#[derive(Clone)]
pub struct NodeHealth {
    pub readiness: Readiness,
    pub proxy: Subscriber<ProxyState>,
    pub view: SharedView,
    pub dns: Option<Arc<portolan_dnsd::Server>>,
}

impl NodeHealth {
    pub fn answer(&self, path: &str) -> Response {
        match path {
            "/livez" => self.health(None),
            "/healthz" => self.health(Some(!self.view.load().node().is_some_and(|node| node.leaving))),
            "/readyz" => match self.readiness.waiting_for() {
                waiting if waiting.is_empty() => http::text(StatusCode::OK, "ok\n".into()),
                waiting => http::text(StatusCode::SERVICE_UNAVAILABLE, waiting.join("\n") + "\n"),
            },
            _ => http::text(StatusCode::NOT_FOUND, "try /livez, /readyz or /healthz\n".into()),
        }
    }

    pub fn is_alive(&self) -> bool {
        self.proxy.read(ProxyState::is_healthy) && self.dns.as_ref().is_none_or(|dns| dns.is_alive())
    }

    fn health(&self, node_eligible: Option<bool>) -> Response {
        let proxy_is_healthy = self.proxy.read(ProxyState::is_healthy);
        // Only load balancers ask whether the node is eligible. No restart would give it rules.
        let healthy = self.is_alive() && (node_eligible.is_none() || self.proxy.read(|proxy| proxy.takes_traffic));
        let now = Timestamp::now();
        let last_updated = self.proxy.read(|proxy| proxy.last_programmed).unwrap_or(now);
        let family = json!({ "lastUpdated": last_updated, "healthy": proxy_is_healthy });
        let mut body = json!({
            "lastUpdated": last_updated,
            "currentTime": now,
            "healthy": healthy,
            "status": { "IPv4": family, "IPv6": family },
        });
        if let Some(eligible) = node_eligible {
            body["nodeEligible"] = eligible.into();
        }
        verdict(healthy && node_eligible != Some(false), &body)
    }
}
