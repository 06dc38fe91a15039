//! IPVS mode beside kube-proxy's. They take turns in one VM, since the machine's own kernel may lack IPVS. Its CPU is
//! emulated, so only the ratios mean anything.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use portolan_lab::{Guest, Host, NodeObject, POD_CIDRS, json, quote, tool};

use super::figures::{Figure, Subject};
use super::session::Session;
use super::stack::{BETWEEN_WRITES, update_latency};
use crate::api::Write;
use crate::stage::machine::number_after;
use crate::stage::objects::{Numbered, Side};
use crate::stage::site;

const MODULES: &str = "/guest/modprobe -a dummy ip_vs ip_vs_rr ip_vs_wrr ip_vs_sh ip_set ip_set_hash_ipport \
    ip_set_hash_ipportip ip_set_hash_ipportnet ip_set_hash_ip ip_set_bitmap_port xt_set nft_compat";
/// kube-proxy serves before its first sync ends. It then runs `ipset` once for each Service, which is slow in the VM.
const FIRST_SYNC: Duration = Duration::from_secs(180);

pub fn compare(session: &Session) -> anyhow::Result<()> {
    if !Guest::is_available() {
        return session.remark("IPVS mode was not measured: it needs the VM that `tests/run` installs.".into());
    }
    eprintln!("starting a VM for IPVS mode");
    let (folder, kubeconfig) = (session.lab.folder(), session.cluster.api().kubeconfig());
    let [ours, theirs] = ["ipvs-portolan.json", "ipvs-kube-proxy.json"].map(|name| folder.join(name));
    let proxy = json!({"mode": "ipvs", "fallback": false, "clusterCIDRs": [POD_CIDRS[0]]});
    fs::write(&ours, json!({"apiVersion": "portolan/v1alpha1", "kind": "Config", "proxy": proxy}).to_string())?;
    let settings = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "mode": "ipvs",
        "clusterCIDR": POD_CIDRS[0], "clientConnection": {"kubeconfig": kubeconfig},
    });
    fs::write(&theirs, settings.to_string())?;

    let guest = Guest::boot(session.lab);
    session.cluster.apply(NodeObject::new(Guest::NAME).addresses("InternalIP", [guest.address()]));
    let (client, mut echoes) = (guest.add_outer_pod("guest-client"), Vec::new());
    for (side, name) in Side::BOTH.into_iter().zip(["guest-first", "guest-second"]) {
        let (echo, route) = site::serve_side(&guest.add_outer_pod(name), side)?;
        guest.run(&format!("ip {route}"));
        echoes.push(echo);
    }
    guest.run(MODULES);

    let run = format!("run --kubeconfig {} --config {}", quote(kubeconfig), quote(&ours));
    measure(session, &guest, &client, Subject::Portolan, &session.portolan, &run)?;
    guest.run(&format!("{} cleanup", quote(&session.portolan)));
    measure(session, &guest, &client, Subject::KubeProxy, &tool("kube-proxy"), &format!("--config {}", quote(&theirs)))
}

fn measure(
    session: &Session,
    guest: &Guest,
    client: &Host,
    subject: Subject,
    program: &Path,
    arguments: &str,
) -> anyhow::Result<()> {
    // Reading the program from the machine is no part of its start.
    guest.run(&format!("cat {} >/dev/null", quote(program)));
    let started = Instant::now();
    let process = guest.run(&format!("{} {arguments} >/guest/log 2>&1 & printf $!", quote(program)));
    // Neither proxy writes all Services in one step, so one alone would tell little.
    for service in site::targets(session) {
        let served = site::first_packet(client, started, service, Side::First);
        served.with_context(|| guest.run("tail -n 20 /guest/log"))?;
    }
    session.record(Figure::IpvsColdStart, subject, started.elapsed().as_secs_f64())?;
    if ends_its_first_sync(session, client)? {
        let update = update_latency(session, client, BETWEEN_WRITES, session.arguments.updates.min(3))?;
        session.record(Figure::IpvsUpdate, subject, update)?;
    } else {
        session.remark(format!(
            "In IPVS mode, {} followed no write in the {FIRST_SYNC:?} after its start. Fewer --services give a figure.",
            subject.name()
        ))?;
    }

    let status = guest.run(&format!("cat /proc/{process}/status; printf 'Open: '; ls /proc/{process}/fd | wc -l"));
    let number = |label| number_after::<f64>(&status, label).with_context(|| format!("no {label} in:\n{status}"));
    session.record(Figure::IpvsMemory, subject, number("VmRSS:")? / 1024.0)?;
    session.record(Figure::IpvsDescriptors, subject, number("Open:")?)?;
    guest.run(&format!("kill -KILL {process}; while [ -e /proc/{process}/fd/0 ]; do sleep 0.1; done"));
    Ok(())
}

/// Whether the proxy follows a write in time. The slice ends where it began.
fn ends_its_first_sync(session: &Session, client: &Host) -> anyhow::Result<bool> {
    let service = Numbered(1);
    session.api.write(&Write::replace(service.slice(Side::Second)))?;
    let followed = site::first_packet_within(FIRST_SYNC, client, Instant::now(), service, Side::Second);
    session.api.write(&Write::replace(service.slice(Side::First)))?;
    Ok(followed.is_some())
}
