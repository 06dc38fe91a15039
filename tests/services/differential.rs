//! Random Services behave under Portolan as they do under kube-proxy.

use portolan_lab::{Addresses, Cluster, Endpoint, Family, Protocol, Wiring, sealed};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::case::{ALL_FRONTENDS, Case, EVERYONE, Sights, dropped};
use crate::observe::{catch_up, start, start_kube_proxy};
use crate::path::{Path, sample, silence};
use crate::scene::{Client, OTHER_TARGET_PORT, Scene, Server, ZONE};
use crate::subject::{Settings, Subject};

const SERVICES: usize = 40;
/// A path has four backends at most. One of them is missed once in ten million paths.
const TRIES: usize = 60;

#[test]
fn random_services_reach_the_same_backends_from_the_same_sources_as_under_kube_proxy() {
    sealed(|lab| {
        let seed = std::env::var("PORTOLAN_SEED").map_or(1, |seed| seed.parse().expect("PORTOLAN_SEED is a number"));
        let mut random = StdRng::seed_from_u64(seed);
        let wiring = if seed % 2 == 1 { Wiring::Routed } else { Wiring::Bridged };
        let scene = Scene::with_cluster(lab, Subject::Nftables, wiring, Cluster::api_server);
        let blanks: Vec<_> = (0..SERVICES).map(|n| Case::new(&scene, &format!("random-{n}")).exposed()).collect();
        blanks.iter().for_each(|case| case.serve_beyond(&ALL_FRONTENDS));

        // Portolan gets to the final objects by way of others. kube-proxy reads only the final ones.
        let mut portolan = start(&scene, &Settings::default());
        let mut cases = Vec::new();
        for _ in 0..2 {
            cases = blanks.iter().map(|blank| random_case(&scene, blank.clone(), &mut random)).collect();
            cases.iter().for_each(Case::apply);
            catch_up(&scene);
        }
        let ours = survey(&scene, &cases);
        portolan.stop();
        scene.node.run("nft", &["flush", "ruleset"]);
        scene.node.run("conntrack", &["--flush"]);

        let _kube_proxy = start_kube_proxy(&scene, &Settings::default());
        let theirs = survey(&scene, &cases);

        let kinds: std::collections::BTreeSet<_> = theirs.iter().map(|(_, path)| &path.seen).collect();
        assert!(kinds.len() >= 10, "seed {seed} compares too little: {kinds:?}");
        let mut differences = ours.iter().zip(&theirs).filter(|((_, ours), (_, theirs))| ours.seen != theirs.seen);
        if let Some(((case, ours), (_, theirs))) = differences.next() {
            let objects = serde_json::json!([cases[*case].service, cases[*case].slices]);
            let more = differences.count();
            panic!(
                "seed {seed}: Portolan gave {ours:?}\nkube-proxy gave {theirs:?}\nfor {objects}\nand {more} more differ"
            );
        }
        println!("{} paths agree, with {} different results", ours.len(), kinds.len());
    });
}

/// All that can be seen on each path, with the index of its case.
fn survey(scene: &Scene, cases: &[Case]) -> Vec<(usize, Path)> {
    let mut paths = Vec::new();
    for (index, case) in cases.iter().enumerate() {
        paths.extend(case.rows.iter().flat_map(|row| Path::all(case, row)).map(|path| (index, path)));
    }
    sample(scene, paths.iter_mut().map(|(_, path)| path), Some(silence()));
    // Here a late answer would pass for a difference, so silence is tried again with more patience.
    let mut silent: Vec<_> = paths.iter_mut().map(|(_, path)| path).filter(|path| path.seen == dropped()).collect();
    silent.iter_mut().for_each(|path| path.seen.clear());
    sample(scene, silent, Some(4 * silence()));
    for _ in 0..TRIES {
        sample(scene, paths.iter_mut().map(|(_, path)| path).filter(|path| path.is_answered()), None);
    }
    paths
}

fn random_case<'a>(scene: &Scene, mut case: Case<'a>, random: &mut StdRng) -> Case<'a> {
    if random.random_bool(0.3) {
        case = case.internal_local();
    }
    if random.random_bool(0.5) {
        case = case.external_local();
    }
    if random.random_bool(0.3) {
        let Addresses { v4, v6 } =
            scene.addresses(*[Client::Pod, Client::Host, Client::Outsider].choose(random).unwrap());
        case = case.service(|service| service.source_ranges([format!("{v4}/32"), format!("{v6}/128")]));
    }

    let (zone_hints, node_hints) = (random.random_bool(0.5), random.random_bool(0.3));
    let mut slices = [Vec::new(), Vec::new()];
    for server in Server::PODS {
        if random.random_bool(0.65) {
            let endpoint = random_endpoint(scene, server, zone_hints, node_hints, random);
            slices[random.random_range(0..2)].push(endpoint);
        }
    }
    let [first, second] = slices;
    let moved_port = random.random_bool(0.3);
    case = case.endpoints(first).slice(second, |slice| match moved_port {
        true => slice.set("ports.0.port", OTHER_TARGET_PORT).set("ports.1.port", OTHER_TARGET_PORT),
        false => slice,
    });

    let (family, protocol) = (*Family::BOTH.choose(random).unwrap(), *Protocol::available().choose(random).unwrap());
    case.expect_in(&[family], &[protocol], &EVERYONE, &ALL_FRONTENDS, Sights::new())
}

fn random_endpoint(scene: &Scene, server: Server, zone_hints: bool, node_hints: bool, random: &mut StdRng) -> Endpoint {
    let mut endpoint = scene.endpoint(server);
    if random.random_bool(0.5) {
        endpoint = endpoint.conditions(random.random_bool(0.2), random.random_bool(0.7), random.random_bool(0.7));
    }
    if zone_hints && random.random_bool(0.9) {
        endpoint = endpoint.for_zone([ZONE, "far"].choose(random).unwrap());
    }
    if node_hints && random.random_bool(0.9) {
        endpoint = endpoint.for_node([&scene.node, &scene.other_node].choose(random).unwrap().name());
    }
    endpoint
}
