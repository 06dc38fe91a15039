//! One suite of Service behaviour, with real packets, for every mode of Portolan and for the real kube-proxy.
//!
//! kube-proxy checks the suite: a row that it fails is wrong, unless `differences.rs` says why we differ.

// Everything here is test code, which clippy sees only inside a #[test] function.
#![allow(clippy::unwrap_used)]

mod affinity;
mod arp;
mod case;
mod changes;
mod differences;
mod differential;
mod health;
mod main_job;
mod observe;
mod path;
mod scene;
mod settings;
mod subject;
mod table;

use portolan_lab::{Lab, Wiring};

use crate::scene::Scene;
use crate::subject::{Settings, Subject};

macro_rules! suite {
    ($name:ident, $subject:ident, $run:ident) => {
        mod $name {
            use super::*;

            #[test]
            fn serves_routed_pods() {
                portolan_lab::$run(|lab| tables(lab, Subject::$subject, Wiring::Routed));
            }

            #[test]
            fn serves_bridged_pods() {
                portolan_lab::$run(|lab| tables(lab, Subject::$subject, Wiring::Bridged));
            }

            #[test]
            fn follows_changes() {
                portolan_lab::$run(|lab| stories(lab, Subject::$subject));
            }
        }
    };
}

suite!(kube_proxy, KubeProxy, sealed);
suite!(nftables, Nftables, sealed);
suite!(userspace, Userspace, sealed);
suite!(nftables_in_vm, Nftables, in_vm);
suite!(ipvs_in_vm, Ipvs, in_vm);

/// What holds for a cluster at rest: the main table, and then a short one for each other way to set the proxy up.
fn tables(lab: &Lab, subject: Subject, wiring: Wiring) {
    let scene = Scene::new(lab, subject, wiring);
    let mut failures = Vec::new();
    let main = (Settings::default(), table::cases(&scene));
    for (settings, cases) in [main].into_iter().chain(settings::tables(&scene)) {
        cases.iter().for_each(|case| case.apply());
        if settings.masquerade_bit.is_some() {
            settings::take_the_default_mark(&scene);
        }
        let mut proxy = observe::start(&scene, &settings);
        failures.extend(observe::verify(&scene, &cases));
        proxy.stop();
        cases.iter().for_each(|case| case.delete());
    }
    assert!(failures.is_empty(), "{} rows failed:\n{}", failures.len(), failures.join("\n"));
}

/// What takes more than one step to show.
fn stories(lab: &Lab, subject: Subject) {
    let scene = Scene::new(lab, subject, Wiring::Routed);
    let mut proxy = observe::start(&scene, &Settings::default());
    arp::service_addresses_are_not_announced(&scene);
    arp::another_nodes_address_stays_with_that_node(&scene);
    health::node_port_counts_ready_local_endpoints(&scene);
    health::a_node_that_is_being_removed_fails_healthz_only(&scene);
    changes::a_service_comes_changes_hands_and_goes(&scene);
    changes::a_connection_outlives_its_endpoint(&scene);
    changes::a_udp_flow_follows_its_endpoints(&scene);
    changes::hints_follow_the_nodes_zone(&scene);
    changes::a_rollout_under_load_loses_nothing(&scene);
    affinity::an_affinity_entry_expires(&scene);
    affinity::a_client_stays_with_one_backend(&scene, &mut proxy);
}
