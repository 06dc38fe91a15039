//! The steps of the demo. Each prints what it saw, and fails if that is wrong.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use portolan_proxy::Ejection;

use super::client::{fetch, resolve};
use super::shop::{HEADLESS_NAME, PODS, SERVICE_NAME, Shop};
use crate::admin::report::StatusReport;
use crate::admin::{self, Request};
use crate::daemon::state::Readiness;

/// So many that a backend gets none by chance less than once in 10^15 tours.
const REQUESTS: usize = 90;
const PATIENCE: Duration = Duration::from_secs(30);
const VISIT_PAUSE: Duration = Duration::from_millis(200);
const POLL: Duration = Duration::from_millis(10);

pub async fn give(shop: &mut Shop, dns: SocketAddr, readiness: &Readiness, state_dir: &Path) -> anyhow::Result<()> {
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

    let victim = ready - 1;
    println!("\n4. {} crashes, and the cluster still calls it ready. No request fails.", PODS[victim].0);
    shop.crash(victim).await;
    let (requests, ejected) = request_until(shop, state_dir, |ejected| !ejected.is_empty()).await?;
    ejected.iter().for_each(|it| println!("   {} is {it}", PODS[victim].0));
    println!("   {requests} requests, all answered");

    println!("\n5. {} starts again, and gets its share back after a trial.", PODS[victim].0);
    shop.restart(victim).await?;
    request_until(shop, state_dir, <[Ejection]>::is_empty).await?;
    show_spread(&eventually(async || expect_spread(shop, ready).await).await?);
    Ok(())
}

/// Sends requests until the ejected backends are as wanted, and counts them. Each must be answered.
async fn request_until(
    shop: &Shop,
    state_dir: &Path,
    is_wanted: impl Fn(&[Ejection]) -> bool,
) -> anyhow::Result<(usize, Vec<Ejection>)> {
    let (started, mut requests) = (Instant::now(), 0);
    loop {
        for _ in 0..10 {
            fetch(shop.service).await?;
            requests += 1;
            tokio::time::sleep(POLL).await;
        }
        let state_dir = state_dir.to_owned();
        let status: StatusReport =
            tokio::task::spawn_blocking(move || admin::ask(&state_dir, &Request::Status)).await??;
        if is_wanted(&status.ejected) {
            return Ok((requests, status.ejected));
        }
        ensure!(started.elapsed() < PATIENCE, "the wrong backends are ejected: {:?}", status.ejected);
    }
}

pub fn invite(shop: &Shop, dns: SocketAddr, state_dir: &Path) -> anyhow::Result<()> {
    println!("\nIt keeps serving until you press Ctrl-C. In another terminal, try:\n");
    println!("  dig @{} -p {} +short {SERVICE_NAME}", dns.ip(), dns.port());
    println!("  dig @{} -p {} +short {HEADLESS_NAME}", dns.ip(), dns.port());
    println!("  curl --noproxy '*' http://{}/", shop.service);
    println!("\nEdit {}, or add files beside it, and ask again.", shop.manifest.display());
    println!("\nIt sends a few requests a second itself. See those, and how a name gets its answer:\n");
    // It may have been started by `cargo run`, and so be on no PATH.
    let (program, state_dir) = (quoted(&std::env::current_exe()?), quoted(state_dir));
    println!("  {program} top services --state-dir {state_dir}");
    println!("  {program} explain web.shop --state-dir {state_dir}");
    Ok(())
}

/// Gives `top` something to show. What becomes of the requests is now up to whoever edits the manifest.
pub async fn keep_visiting(shop: &Shop, dns: SocketAddr) {
    loop {
        let _ = tokio::join!(resolve(dns, SERVICE_NAME), fetch(shop.service));
        tokio::time::sleep(VISIT_PAUSE).await;
    }
}

fn quoted(path: &Path) -> String {
    let text = path.display().to_string();
    let is_plain = text.chars().all(|character| character.is_ascii_alphanumeric() || "/._-".contains(character));
    if is_plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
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
