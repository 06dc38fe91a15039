//! ClientIP affinity.

use std::time::Duration;

use portolan_lab::{json, wait_for};

use crate::case::{ALL_FRONTENDS, Case, Frontend, Sight, Sights, Source, reaches};
use crate::differences::Ability;
use crate::observe::{catch_up, settle, start};
use crate::path::{Path, sample};
use crate::scene::{Client, Scene, Server};
use crate::subject::{Proxy, Settings};

pub fn a_client_stays_with_one_backend(scene: &Scene, proxy: &mut Proxy) {
    // IPVS mode keeps affinity for these two in different ways.
    for case in [Case::new(scene, "sticky"), Case::new(scene, "sticky-exposed").exposed()] {
        stays(scene, proxy, case.service(|service| service.affinity(600)).backends(&Server::PODS));
    }
}

fn stays(scene: &Scene, proxy: &mut Proxy, sticky: Case) {
    sticky.apply();
    catch_up(scene);
    let first = chosen(scene, &sticky);

    catch_up(scene);
    assert_eq!(chosen(scene, &sticky), first, "another Service's change moved a client");

    proxy.stop();
    *proxy = start(scene, &Settings::default());
    let restarted = chosen(scene, &sticky);
    if scene.subject.can(Ability::KeepAffinityOverRestart) {
        assert_eq!(restarted, first, "a restart moved a client");
    }

    let gone = restarted[0];
    let rest: Vec<_> = Server::PODS.into_iter().filter(|&server| server != gone).collect();
    let sticky = sticky.backends(&rest);
    sticky.apply();
    catch_up(scene);
    for (before, after) in restarted.into_iter().zip(chosen(scene, &sticky)) {
        assert!(if before == gone { after != gone } else { after == before }, "{gone:?} left: {before:?} to {after:?}");
    }

    let free = sticky.service(|service| service.set("spec.sessionAffinity", "None"));
    let free = free.service(|service| service.set("spec.sessionAffinityConfig", json!(null)));
    settle(scene, &free.clone().expect(&[Client::Outsider], frontends(&free), reaches(&rest, Source::Node)));

    let sticky = free.service(|service| service.affinity(600));
    sticky.apply();
    catch_up(scene);
    chosen(scene, &sticky);
}

pub fn an_affinity_entry_expires(scene: &Scene) {
    let mut cases = vec![Case::new(scene, "brief-exposed").exposed()];
    if scene.subject.can(Ability::ExpireClusterIpOnlyAffinityOnTime) {
        cases.push(Case::new(scene, "brief"));
    }
    let mut paths = Vec::new();
    for case in cases {
        let case = case.service(|service| service.affinity(1)).backends(&Server::PODS);
        case.apply();
        paths.extend(paths_to(&case, Frontend::ClusterIp, &[Client::Pod]));
    }
    catch_up(scene);
    wait_for("each affinity entry to expire and move", || {
        sample(scene, &mut paths, None);
        assert!(paths.iter().flat_map(|path| &path.seen).all(|sight| matches!(sight, Sight::Reached { .. })));
        if paths.iter().all(|path| servers(&path.seen).len() > 1) {
            return Ok(());
        }
        // Every probe renews its affinity entry, so only silence lets it expire.
        std::thread::sleep(Duration::from_millis(1200));
        Err(paths.clone())
    });
}

/// The backend of each client, family and protocol. It fails unless that is one and the same on every try.
#[track_caller]
fn chosen(scene: &Scene, case: &Case) -> Vec<Server> {
    let mut by_frontend = Vec::new();
    for &frontend in frontends(case) {
        let mut paths = paths_to(case, frontend, &[Client::Pod, Client::Outsider]);
        (0..3).for_each(|_| sample(scene, &mut paths, None));
        let only = |path: &Path| match servers(&path.seen)[..] {
            [server] if path.seen.len() == 1 => server,
            _ => panic!("{frontend:?} did not keep to one backend: {path:?}"),
        };
        by_frontend.push(paths.iter().map(only).collect::<Vec<_>>());
    }
    assert!(by_frontend.iter().all(|chosen| *chosen == by_frontend[0]), "frontends disagree: {by_frontend:?}");
    by_frontend.swap_remove(0)
}

fn frontends(case: &Case) -> &'static [Frontend] {
    if case.service.json()["spec"]["type"] == "ClusterIP" { &[Frontend::ClusterIp] } else { &ALL_FRONTENDS }
}

fn paths_to(case: &Case, frontend: Frontend, clients: &[Client]) -> Vec<Path> {
    let case = case.clone().expect(clients, &[frontend], Sights::new());
    case.rows.iter().flat_map(|row| Path::all(&case, row)).collect()
}

fn servers(seen: &Sights) -> Vec<Server> {
    seen.iter()
        .filter_map(|sight| if let Sight::Reached { server, .. } = sight { Some(*server) } else { None })
        .collect()
}
