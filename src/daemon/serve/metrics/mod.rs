//! `/metrics`. Values are read when they are asked for, so that busy paths keep nothing but counters.

mod breakdown;
mod dns;
mod page;
mod process;
mod proxy;

use std::fmt;
use std::sync::Arc;

use hyper::StatusCode;
use portolan_common::cache::SharedView;
use portolan_common::source::{Source, Traffic};
use portolan_dnsd::Server;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::registry::Registry;

use self::page::{Page, labels, one};
use crate::daemon::gather;
use crate::daemon::state::Published;
use crate::http::{self, Response};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(Clone)]
pub struct Metrics {
    pub published: Published,
    pub view: SharedView,
    pub source: Arc<Source>,
    pub dns: Option<Arc<Server>>,
}

impl Metrics {
    pub fn answer(&self, path: &str) -> Response {
        if path != "/metrics" {
            return http::text(StatusCode::NOT_FOUND, "try /metrics\n".into());
        }
        let (mut registry, mut body) = (Registry::default(), String::new());
        registry.register_collector(Box::new(self.clone()));
        match prometheus_client::encoding::text::encode(&mut body, &registry) {
            Ok(()) => http::respond(StatusCode::OK, OPEN_METRICS, body),
            Err(error) => http::text(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
        }
    }

    fn daemon(&self, page: &mut Page<'_>) -> fmt::Result {
        let Published { readiness, config_file, proxy, .. } = &self.published;
        let config_file = config_file.get();
        let mode = proxy.read(|proxy| proxy.mode).map(|mode| mode.to_string()).unwrap_or_default();
        let build =
            labels([("version", &env!("CARGO_PKG_VERSION")), ("commit", &crate::process::COMMIT), ("mode", &mode)]);
        page.gauge("portolan_build_info", "The version and commit, and the proxy's mode", [(build, 1.0)])?;
        page.flag("portolan_ready", "Whether /readyz succeeds", readiness.is_ready())?;
        page.flag(
            "portolan_config_valid",
            "Whether the file is good, and no copy stands in",
            config_file.fault.is_none(),
        )?;
        page.flag(
            "portolan_config_needs_restart",
            "Whether an edit waits for a restart",
            !config_file.needs_restart.is_empty(),
        )
    }

    fn cache(&self, page: &mut Page<'_>) -> fmt::Result {
        let (view, source) = (self.view.load(), self.source.health());
        let age = self.published.cache.read(|cache| cache.data_age(&view, &source)).map(|age| age.as_secs_f64());
        let help = "Time since the source last showed that the data is current";
        page.gauge("portolan_data_age_seconds", help, age.into_iter().flat_map(one))?;
        let help = "Whether the data is from the cluster, and not from the state file or missing";
        page.flag("portolan_data_live", help, view.is_live())?;

        let counts = gather::counts(&view);
        for (name, help, count) in [
            ("portolan_services", "Services in the cache", counts.services),
            ("portolan_services_without_backends", "Services with no ready endpoint", counts.without_backends),
            ("portolan_services_without_slices", "Services served from Endpoints", counts.served_from_endpoints),
            ("portolan_problems", "Reasons why objects are not served in full", self.published.problems.get().0),
        ] {
            page.gauge(name, help, one(count as f64))?;
        }
        let by_readiness = [(true, counts.ready_endpoints), (false, counts.endpoints - counts.ready_endpoints)];
        let by_readiness = by_readiness.map(|(ready, count)| (labels([("ready", &ready)]), count as f64));
        page.gauge("portolan_endpoints", "Endpoints in the cache", by_readiness)
    }
}

/// Under client-go's names.
fn api_requests(page: &mut Page<'_>, traffic: &[Traffic]) -> fmt::Result {
    let responses = traffic.iter().flat_map(|it| {
        it.responses.iter().map(|(status, count)| {
            let code = status.map_or("<error>".into(), |status| status.to_string());
            (labels([("code", &code), ("method", &it.method)]), *count)
        })
    });
    page.counter("rest_client_requests", "Requests to the API server", responses)?;
    let durations = traffic.iter().map(|it| (labels([("verb", &it.method)]), &it.durations));
    page.histogram("rest_client_request_duration_seconds", "Time until the API server begins to answer", durations)
}

impl Collector for Metrics {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let page = &mut Page(encoder);
        self.daemon(page)?;
        self.cache(page)?;
        proxy::write(page, &self.published)?;
        self.published.breakdown.read(|counts| breakdown::write(page, counts))?;
        if let Some(server) = &self.dns {
            dns::write(page, &server.stats())?;
            dns::paths(page, &self.published)?;
        }
        if let Source::Api(api) = &*self.source {
            api_requests(page, &api.traffic())?;
        }
        process::write(page)
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Metrics").finish_non_exhaustive()
    }
}
