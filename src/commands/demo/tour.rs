//! The steps of the demo. Each prints what it saw, and fails if that is wrong.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};

use super::client::{fetch, resolve};
use super::shop::{HEADLESS_NAME, PODS, SERVICE_NAME, Shop};
use crate::daemon::state::Readiness;

/// So many that a backend gets none by chance less than once in 10^15 tours.
const REQUESTS: usize = 90;
const PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(10);

pub async fn give(shop: &Shop, dns: SocketAddr, readiness: &Readiness) -> anyhow::Result<()> {
    println!("Portolan is starting on loopback, in userspace mode, with three sample pods behind one Service.");
    eventually(async || match readiness.waiting_for() {
        waiting if waiting.is_empty() => Ok(()),
        waiting => bail!("the daemon is not ready: {}", waiting.join("; ")),
    })
    .await?;

    println!("\n1. Names resolve: the Service to its ClusterIP, and its headless twin to the pods.");
    show(SERVICE_NAME, &expect_addresses(dns, SERVICE_NAME, &[shop.service.ip()]).await?);
    show(HEADLESS_NAME, &expect_addresses(dns, HEADLESS_NAME, &pod_addresses(PODS.len())).await?);

    println!("\n2. {REQUESTS} requests to {} spread over the pods.", shop.service);
    show_spread(&expect_spread(shop, PODS.len()).await?);

    let ready = PODS.len() - 1;
    println!("\n3. {} stops being ready, and leaves both DNS and the proxy.", PODS[ready].0);
    shop.write_manifest(ready)?;
    show(HEADLESS_NAME, &eventually(async || expect_addresses(dns, HEADLESS_NAME, &pod_addresses(ready)).await).await?);
    show_spread(&eventually(async || expect_spread(shop, ready).await).await?);
    Ok(())
}

pub fn invite(shop: &Shop, dns: SocketAddr) {
    println!("\nIt keeps serving until you press Ctrl-C. In another terminal, try:\n");
    println!("  dig @{} -p {} +short {SERVICE_NAME}", dns.ip(), dns.port());
    println!("  dig @{} -p {} +short {HEADLESS_NAME}", dns.ip(), dns.port());
    println!("  curl --noproxy '*' http://{}/", shop.service);
    println!("\nEdit {}, or add files beside it, and ask again.", shop.manifest.display());
}

fn pod_addresses(count: usize) -> Vec<IpAddr> {
    PODS[..count].iter().map(|(_, address)| (*address).into()).collect()
}

async fn expect_addresses(dns: SocketAddr, name: &str, expected: &[IpAddr]) -> anyhow::Result<Vec<IpAddr>> {
    let found = resolve(dns, name).await?;
    ensure!(found == expected, "{name} resolved to {found:?}, not {expected:?}");
    Ok(found)
}

/// Fails unless exactly the first `ready` pods answer.
async fn expect_spread(shop: &Shop, ready: usize) -> anyhow::Result<BTreeMap<String, usize>> {
    let mut counts = BTreeMap::new();
    for _ in 0..REQUESTS {
        *counts.entry(fetch(shop.service).await?).or_default() += 1;
    }
    ensure!(counts.keys().eq(PODS[..ready].iter().map(|(name, _)| name)), "the wrong pods answered: {counts:?}");
    Ok(counts)
}

fn show(name: &str, addresses: &[IpAddr]) {
    println!("   {name:<32} {}", addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" "));
}

fn show_spread(counts: &BTreeMap<String, usize>) {
    for (name, _) in PODS {
        let count = counts.get(name).copied().unwrap_or(0);
        println!("{}", format!("   {name} {count:>3} {}", "#".repeat(count)).trim_end());
    }
}

async fn eventually<T>(attempt: impl AsyncFn() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let started = Instant::now();
    loop {
        match attempt().await {
            Err(_) if started.elapsed() < PATIENCE => tokio::time::sleep(POLL).await,
            outcome => return outcome,
        }
    }
}
