//! Sends the probes that rows call for, and compares what comes back.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use portolan_lab::{Protocol, is_emulated, wait_for, wait_until};

use crate::case::{Case, Frontend, Sights, dropped};
use crate::differences;
use crate::path::{Path, sample, silence};
use crate::scene::{Client, Scene, Server, ZONE};
use crate::subject::{Proxy, Settings, Subject};

/// Each path is tried this often at least, to show backends that should get nothing. A row has four paths or six.
const LEAST_TRIES: usize = 4;
const LEAST_TRIES_EMULATED: usize = 2;
/// By now, each of four equal backends has had a turn in all but one of 10^12 runs.
const MOST_TRIES: usize = 100;

struct Check {
    title: String,
    expected: Sights,
    path: Path,
}

/// Checks every row once, and describes those that fail. Nothing is retried: one wrong probe fails its row.
pub fn verify(scene: &Scene, cases: &[Case]) -> Vec<String> {
    for case in cases {
        case.serve_beyond(&case.rows.iter().map(|row| row.frontend).collect::<Vec<_>>());
    }
    let checks: Vec<_> = cases.iter().flat_map(|case| checks(scene, case)).collect();
    let (paths, start) = (checks.len(), Instant::now());
    let failures = failures(scene, checks, None);
    println!("checked {paths} paths of {} Services in {:.1?}", cases.len(), start.elapsed());
    failures
}

/// Applies a change, and waits until its rows hold.
#[track_caller]
pub fn settle(scene: &Scene, case: &Case) {
    case.apply();
    wait_for_rows(scene, case);
}

#[track_caller]
pub fn wait_for_rows(scene: &Scene, case: &Case) {
    catch_up(scene);
    // kube-proxy takes a second to refuse TCP over IPv6.
    wait_for("a change to take effect", || match failures(scene, checks(scene, case), Some(4 * silence())) {
        failures if failures.is_empty() => Ok(()),
        failures => Err(failures),
    });
}

pub fn start(scene: &Scene, settings: &Settings) -> Proxy {
    if scene.subject == Subject::KubeProxy {
        return start_kube_proxy(scene, settings);
    }
    // Portolan is held to its word that it is ready.
    scene.subject.start(&scene.node, &scene.cluster, settings)
}

pub fn start_kube_proxy(scene: &Scene, settings: &Settings) -> Proxy {
    // A race in its start can make kube-proxy 1.34 miss the node's zone until that changes.
    scene.cluster.apply(scene.node_object().zone("unset"));
    let proxy = Subject::KubeProxy.start(&scene.node, &scene.cluster, settings);
    scene.cluster.apply(scene.node_object());
    let endpoints = [scene.endpoint(Server::Remote1).for_zone(ZONE), scene.endpoint(Server::Remote2).for_zone("unset")];
    let marker = Case::new(scene, &format!("marker-{}", scene.next_number())).endpoints(endpoints);
    marker.apply();
    for target in marker.targets(Frontend::ClusterIp) {
        let answer = || scene.probe(Client::Host, Protocol::Udp, target).timeout(silence() / 5).send().answer();
        wait_until("kube-proxy to follow the zone", || answer().is_ok_and(|it| it.backend == Server::Remote1.name()));
    }
    proxy
}

/// Waits until the proxy has seen every Service and slice written so far.
pub fn catch_up(scene: &Scene) {
    // Only nftables takes a batch in one step. Elsewhere a second marker shows that the first one's batch is done.
    for _ in 0..if matches!(scene.subject, Subject::Ipvs | Subject::Userspace) { 2 } else { 1 } {
        let marker = Case::new(scene, &format!("marker-{}", scene.next_number())).backends(&[Server::Remote1]);
        marker.apply();
        for target in marker.targets(Frontend::ClusterIp) {
            let probe = || scene.probe(Client::Host, Protocol::Udp, target).timeout(silence() / 5);
            wait_for("the proxy to catch up", || probe().send().answer());
        }
    }
}

fn checks(scene: &Scene, case: &Case) -> Vec<Check> {
    let mut checks = Vec::new();
    for row in &case.rows {
        let title = format!("{}: {:?} to {:?}", case.name, row.client, row.frontend);
        for path in Path::all(case, row) {
            if let Some(expected) = differences::expected(scene, case, row, &path) {
                checks.push(Check { title: title.clone(), expected, path });
            }
        }
    }
    checks
}

fn failures(scene: &Scene, mut checks: Vec<Check>, timeout: Option<Duration>) -> Vec<String> {
    let silent = checks.iter_mut().filter(|check| check.expected == dropped());
    sample(scene, silent.map(|check| &mut check.path), Some(silence()));
    let least = if is_emulated() { LEAST_TRIES_EMULATED } else { LEAST_TRIES };
    for tries in 0..MOST_TRIES {
        let open = checks.iter_mut().filter(|Check { expected, path, .. }| {
            let more_to_see = path.seen != *expected || (tries < least && path.is_answered());
            more_to_see && path.seen.is_subset(expected)
        });
        sample(scene, open.map(|check| &mut check.path), timeout);
    }

    // A fault usually shows on all of a row's paths, so they share a line.
    let mut lines = BTreeMap::<_, Vec<_>>::new();
    for Check { title, expected, path } in checks.into_iter().filter(|check| check.path.seen != check.expected) {
        let line = format!("{title}: expected {expected:?}, saw {:?}", path.seen);
        lines.entry(line).or_default().push(format!("{} {}", path.protocol, path.target));
    }
    lines.into_iter().map(|(line, paths)| format!("{line} on {}", paths.join(", "))).collect()
}
