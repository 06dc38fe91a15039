//! Objects change while the proxy runs.

use portolan_lab::{Connection, Outcome, Protocol, json, wait_for};

use crate::case::Frontend::{Balancer, ClusterIp, ExternalIp, NodePort};
use crate::case::Source::{Kept, Node};
use crate::case::{ALL_FRONTENDS, Case, EVERYONE, Sight, Sights, dropped, reaches, refused, untouched};
use crate::differences::Ability;
use crate::observe::{catch_up, settle, wait_for_rows};
use crate::path::{Path, sample, silence};
use crate::scene::Client::{Outsider, Pod};
use crate::scene::Server::{Local1, Local2, Remote1, Remote2};
use crate::scene::{Scene, ZONE};

pub fn a_service_comes_changes_hands_and_goes(scene: &Scene) {
    let case = Case::new(scene, "passing").exposed().backends(&[Remote1]);
    case.serve_beyond(&ALL_FRONTENDS);
    let served = case.clone().expect(&[Outsider], &ALL_FRONTENDS, reaches(&[Remote1], Node));
    let absent = case
        .service(|service| service.proxy_name("other"))
        .expect(&[Pod], &[ClusterIp], dropped())
        .expect(&[Pod], &[ExternalIp, Balancer], untouched())
        .expect(&[Outsider], &[NodePort], refused());

    settle(scene, &served);
    settle(scene, &absent);
    settle(scene, &served);
    absent.delete();
    wait_for_rows(scene, &absent);
}

pub fn a_connection_outlives_its_endpoint(scene: &Scene) {
    let case = Case::new(scene, "lasting").exposed();
    settle(scene, &case.clone().backends(&[Remote1]).expect(&[Outsider], &[ClusterIp], reaches(&[Remote1], Node)));
    let mut connections = connect(scene, &case, Protocol::Tcp);
    for (backends, for_new_ones) in
        [(&[Remote1][..], reaches(&[Remote1], Node)), (&[Local1], reaches(&[Local1], Node)), (&[], refused())]
    {
        settle(scene, &case.clone().backends(backends).expect(&[Outsider], &[ClusterIp], for_new_ones));
        for connection in &mut connections {
            let outcome = connection.ask();
            assert_eq!(outcome.backend(), Some("Remote1"), "with backends {backends:?}: {outcome:?} on {connection:?}");
        }
    }
}

pub fn a_udp_flow_follows_its_endpoints(scene: &Scene) {
    let case = Case::new(scene, "flowing").exposed();
    let mut flows = connect(scene, &case, Protocol::Udp);
    let follow = |flows: &mut [Connection], backend: Option<&str>| {
        for flow in flows {
            wait_for(&format!("{flow:?} to reach {backend:?}"), || match flow.ask() {
                Outcome::Refused if backend.is_none() => Ok(()),
                Outcome::Answered(answer) if backend == Some(&answer.backend) => Ok(()),
                other => Err(other),
            });
        }
    };

    // These flows are older than the Service, so the node has tracked them untranslated.
    case.serve_beyond(&[ClusterIp, Balancer]);
    std::thread::scope(|scope| flows.iter_mut().for_each(|flow| drop(scope.spawn(|| flow.ask()))));
    for (backends, name) in [(&[Local1], "Local1"), (&[Remote1], "Remote1")] {
        case.clone().backends(backends).apply();
        catch_up(scene);
        follow(&mut flows, Some(name));
    }

    case.clone().backends(&[]).apply();
    catch_up(scene);
    if scene.subject.can(Ability::EndUdpFlowsWithTheLastEndpoint) {
        follow(&mut flows, None);
    }
    case.clone().backends(&[Local2]).apply();
    catch_up(scene);
    follow(&mut flows, Some("Local2"));
}

pub fn hints_follow_the_nodes_zone(scene: &Scene) {
    let endpoints = [scene.endpoint(Remote1).for_zone(ZONE), scene.endpoint(Remote2).for_zone("far")];
    let case = Case::new(scene, "zoned").endpoints(endpoints);
    case.apply();
    for (node, backends) in [
        (scene.node_object().zone("far"), &[Remote2][..]),
        (scene.node_object().set("metadata.labels", json!({})), &[Remote1, Remote2]),
        (scene.node_object(), &[Remote1]),
    ] {
        scene.cluster.apply(node);
        wait_for_rows(scene, &case.clone().expect(&[Pod], &[ClusterIp], reaches(backends, Kept)));
    }
}

/// New flows arrive all the time while the list of backends grows, shrinks and is replaced.
pub fn a_rollout_under_load_loses_nothing(scene: &Scene) {
    let pods = [Local1, Remote1, Local2, Remote2];
    let case = Case::new(scene, "rolling").exposed().expect(&EVERYONE, &[ClusterIp, NodePort], Sights::new());
    let fresh: Vec<_> = case.rows.iter().flat_map(|row| Path::all(&case, row)).collect();
    case.clone().backends(&pods[..1]).apply();
    catch_up(scene);

    // Pods that leave go on serving, as in a real rollout, so that replies on their way are not cut off.
    for ready in [0..2, 0..3, 3..4, 0..4, 1..3, 0..1, 0..4] {
        let endpoint = |(index, &pod)| match scene.endpoint(pod) {
            endpoint if ready.contains(&index) => endpoint,
            endpoint => endpoint.terminating(),
        };
        let next = case.clone().endpoints(pods.iter().enumerate().map(endpoint).collect::<Vec<_>>());
        next.apply();
        wait_for("the rollout's next step", || {
            let mut paths = fresh.clone();
            (0..2).for_each(|_| sample(scene, &mut paths, None));
            let mut reached = std::collections::BTreeSet::new();
            for path in &paths {
                for sight in &path.seen {
                    let Sight::Reached { server, .. } = sight else { panic!("lost during a rollout: {path:?}") };
                    reached.insert(*server);
                }
            }
            if reached == pods[ready.clone()].iter().copied().collect() { Ok(()) } else { Err(reached) }
        });
    }
}

/// A flow to each family of three kinds of frontend.
fn connect(scene: &Scene, case: &Case, protocol: Protocol) -> Vec<Connection> {
    let routes = [(Pod, ClusterIp), (Outsider, NodePort), (Outsider, Balancer)];
    let targets = routes.into_iter().flat_map(|(client, frontend)| case.targets(frontend).map(move |t| (client, t)));
    let probes = targets.map(|(client, target)| scene.probe(client, protocol, target));
    probes
        .map(|probe| if protocol == Protocol::Udp { probe.timeout(silence()) } else { probe }.connect().unwrap())
        .collect()
}
