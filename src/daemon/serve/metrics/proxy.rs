//! The proxy's metrics, under our names and kube-proxy's.

use std::fmt;

use portolan_proxy::FailoverReport;

use super::page::{Page, one};
use crate::daemon::state::{CacheState, ProxyState, Published};

pub(super) fn write(page: &mut Page<'_>, published: &Published) -> fmt::Result {
    let help = "Times that another program changed our rules or routes, and they were repaired";
    page.counter("portolan_drift_repairs", help, one(published.drift_repairs()))?;
    published.proxy.read(|proxy| published.cache.read(|cache| syncs(page, proxy, cache)))?;
    published.proxy.read(|proxy| failover(page, &proxy.failover))
}

fn failover(page: &mut Page<'_>, report: &FailoverReport) -> fmt::Result {
    let help = "Backends that are ready, but ejected from a Service port because they fail";
    page.gauge("portolan_ejected_backends", help, one(report.ejected_count as f64))?;
    page.flag("portolan_failover_impaired", "Whether a part of failover does not work", !report.gaps.is_empty())?;
    for (name, help, count) in [
        ("portolan_backend_ejections", "Times that a backend was ejected", report.ejections),
        ("portolan_backend_readmissions", "Times that an ejected backend answered again", report.readmissions),
        (
            "portolan_stuck_connection_resets",
            "Connections reset, whose backend had left and was silent",
            report.stuck_resets,
        ),
    ] {
        page.counter(name, help, one(count))?;
    }
    Ok(())
}

fn syncs(page: &mut Page<'_>, proxy: &ProxyState, cache: &CacheState) -> fmt::Result {
    page.counter("portolan_sync_failures", "Writes that the kernel refused", one(proxy.sync_failures))?;
    page.flag("portolan_fell_back", "Whether the mode is not the first choice", proxy.fell_back.is_some())?;
    for (name, help, histogram) in [
        ("portolan_programming_duration_seconds", "From hearing of a change until it is served", &cache.programming),
        ("kubeproxy_sync_proxy_rules_duration_seconds", "Time of each write of the kernel", &proxy.sync_durations),
        (
            "kubeproxy_network_programming_duration_seconds",
            "From a pod's change until it is served",
            &cache.since_trigger,
        ),
    ] {
        page.histogram(name, help, one(&histogram.read()))?;
    }
    for (name, help, time) in [
        (
            "kubeproxy_sync_proxy_rules_last_timestamp_seconds",
            "When the kernel last took a change",
            proxy.last_programmed,
        ),
        ("kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds", "When one was last sent to it", proxy.last_queued),
    ] {
        page.gauge(name, help, time.into_iter().flat_map(|time| one(time.as_duration().as_secs_f64())))?;
    }
    Ok(())
}
