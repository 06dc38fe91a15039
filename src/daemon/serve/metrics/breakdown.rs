//! The metrics for each Service and namespace. No label is called `namespace` or `service`, which Prometheus gives to
//! the daemon's own pod.

use std::fmt;

use portolan_common::model::ServiceKey;

use super::page::{Labels, Page, labels};
use crate::daemon::state::Breakdown;

/// No Service or namespace can be called this.
const OTHER: &str = "(other)";

pub(super) fn write(page: &mut Page<'_>, Breakdown { services, namespaces, has_bytes }: &Breakdown) -> fmt::Result {
    let service = |key: Option<&ServiceKey>| {
        let (namespace, name) = key.map_or((OTHER, OTHER), |key| (key.namespace(), key.name()));
        labels([("service_namespace", &namespace), ("service_name", &name)])
    };
    let with = |labels: Labels, name, value: &str| [labels, vec![(name, value.to_owned())]].concat();
    let rows = || services.rows().map(|(key, traffic)| (service(key), traffic));
    let help = "New connections from this node to each Service";
    page.counter("portolan_service_connections", help, rows().map(|(labels, it)| (labels, it.connections)))?;
    let help = "Connections to each Service that were refused or had no answer";
    page.counter("portolan_service_connection_failures", help, rows().map(|(labels, it)| (labels, it.failures)))?;
    let bytes = rows().filter(|_| *has_bytes).flat_map(|(labels, it)| {
        [("sent", it.bytes_sent), ("received", it.bytes_received)]
            .map(|(direction, count)| (with(labels.clone(), "direction", direction), count))
    });
    page.counter("portolan_service_bytes", "Bytes that clients sent to each Service, and received", bytes)?;

    let rows =
        |label| namespaces.rows().map(move |(name, it)| (labels([(label, &name.map_or(OTHER, |name| name))]), it));
    let traffic = || rows("service_namespace").map(|(labels, it)| (labels, it.traffic));
    let help = "New connections from this node to the Services of each namespace";
    page.counter("portolan_namespace_connections", help, traffic().map(|(labels, it)| (labels, it.connections)))?;
    let help = "Those that were refused or had no answer";
    page.counter("portolan_namespace_connection_failures", help, traffic().map(|(labels, it)| (labels, it.failures)))?;
    let queries = rows("client_namespace").flat_map(|(labels, it)| {
        let results = ["success", "denial", "error"].into_iter().zip(it.queries);
        results.map(move |(result, count)| (with(labels.clone(), "result", result), count))
    });
    page.counter("portolan_namespace_dns_queries", "DNS queries from the pods of each namespace", queries)
}
