//! Finds out whether kube-proxy runs on this node. Its process is out of our sight, so we ask its ports.

use std::net::{Ipv4Addr, SocketAddr};

use portolan_common::config::Config;

use crate::http;

const HEALTH: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 10256);
const METRICS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 10249);
const LAST_SYNC: &str = "kubeproxy_sync_proxy_rules_last_timestamp_seconds";

/// Portolan serves the same ports, but has `/readyz` and lacks `/proxyMode`. An imported `config` has kube-proxy's
/// addresses.
pub async fn runs(config: &Config) -> bool {
    let by_health =
        async |at| http::get(at, "/readyz").await.is_ok_and(|(status, _)| status == 404) && health(at).await.is_some();
    let (health, metrics) = (reachable(config.health.address), reachable(config.metrics.address));
    let signs = tokio::join!(by_health(HEALTH), by_health(health), names_its_mode(METRICS), names_its_mode(metrics));
    signs != (false, false, false, false)
}

/// Whether one of our daemons answers on the usual port, whatever its state directory.
pub async fn portolan_runs() -> bool {
    http::get(HEALTH, "/readyz").await.is_ok_and(|(status, _)| status != 404) && health(HEALTH).await.is_some()
}

fn reachable(listener: SocketAddr) -> SocketAddr {
    if listener.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, listener.port()).into() } else { listener }
}

/// Whether it has written its rules. Its health port says yes before that.
pub async fn has_synced(metrics: SocketAddr) -> bool {
    let families =
        health(HEALTH).await.and_then(|health| Some(health["status"].as_object()?.len())).unwrap_or_default();
    let Ok((_, body)) = http::get(metrics, "/metrics").await else { return false };
    let synced = body.lines().filter(|line| line.starts_with(LAST_SYNC) && !line.ends_with(" 0")).count();
    synced >= families.max(1) && names_its_mode(metrics).await
}

async fn health(at: SocketAddr) -> Option<serde_json::Value> {
    let (_, body) = http::get(at, "/healthz").await.ok()?;
    serde_json::from_str(&body).ok().filter(|health: &serde_json::Value| health.get("lastUpdated").is_some())
}

async fn names_its_mode(metrics: SocketAddr) -> bool {
    http::get(metrics, "/proxyMode").await.is_ok_and(|(_, mode)| ["iptables", "ipvs", "nftables"].contains(&&*mode))
}
