//! The kernel says no: at start the daemon falls back, and later it tries again.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use portolan_lab::{Addresses, Probe, Protocol, in_vm, json, sealed, wait_until};

use crate::scene::{Scene, WEB, config, seize_table, service};

#[test]
fn auto_falls_back_to_userspace_and_says_why() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve_web(&[&scene.a]);
        let _owner = seize_table(&scene.node, "portolan_trial");
        let daemon = scene.start("auto");
        let why = "falling back to userspace mode: nftables mode does not work here: nftables cannot create the table";
        assert!(daemon.log().contains(why));
        scene.wait_for_backends((WEB.v4, 80), &["a"]);
        drop(daemon);

        let mut daemon = scene.launch(json!({"proxy": {"mode": "nftables", "fallback": false}}));
        assert_eq!(daemon.wait_for_failure(), 1);
        assert!(daemon.log().contains("proxy.fallback is off"));
    });
}

#[test]
fn with_network_policies_the_fall_to_userspace_is_guarded() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve_web(&[&scene.a]);
        let deny_all = json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": {"namespace": "shop", "name": "deny-all"},
            "spec": {"podSelector": {}},
        });
        scene.cluster.apply(deny_all.clone());
        let _owner = seize_table(&scene.node, "portolan_trial");
        let mut daemon = scene.launch(config("auto"));
        scene.wait_until_unready_because("NetworkPolicies, such as shop/deny-all");
        assert_eq!(["/livez", "/healthz"].map(|path| scene.health(path).0), [200, 503]);
        assert_eq!(scene.client.probe(Protocol::Tcp, (WEB.v4, 80)).backend(), None);

        scene.cluster.apply(json!({
            "apiVersion": "crd.projectcalico.org/v1",
            "kind": "GlobalNetworkPolicy",
            "metadata": {"name": "closed"},
            "spec": {"types": ["Ingress"]},
        }));
        scene.cluster.delete(deny_all);
        daemon.stop();
        let mut daemon = scene.launch(config("auto"));
        scene.wait_until_unready_because("such as Calico GlobalNetworkPolicy closed");

        daemon.set_config(json!({"proxy": {"userspaceDespiteNetworkPolicies": true}}));
        daemon.restart();
        scene.wait_for_backends((WEB.v4, 80), &["a"]);
    });
}

#[test]
fn a_refused_transaction_is_tried_again_with_its_conntrack_clean_up_while_dns_goes_on() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve_web(&[&scene.a]);
        let mut daemon = scene.start("nftables");
        let mut flow = Probe::new(&scene.client, Protocol::Udp, (WEB.v4, 80)).connect().unwrap();
        assert_eq!(flow.ask().backend(), Some("a"));

        let owner = seize_table(&scene.node, "portolan");
        scene.serve_web(&[&scene.b]);
        scene.wait_until_unready_because("IPv4 table portolan");
        let late = Addresses::cluster_ip(81);
        scene.cluster.apply_service(&service("late", late), &[scene.a.endpoint()]);
        wait_until("the new name to resolve", || scene.resolve("late.shop").contains(&late.v4));
        assert!(daemon.log().contains("DNS goes on without it") && !daemon.log().contains("falling back"));
        assert_eq!(flow.ask().backend(), Some("a"));

        drop(owner);
        daemon.wait_ready();
        scene.wait_for_backends((late.v4, 80), &["a"]);
        wait_until("the flow to move", || flow.ask().backend() == Some("b"));
    });
}

#[test]
fn a_kernel_without_one_expression_is_told_apart_in_vm() {
    in_vm(|lab| {
        // This is the guest's kernel. It loses one module, and loads any other on demand as before.
        let loader = lab.folder().join("modprobe");
        fs::write(&loader, "#!/bin/sh\ncase $* in *numgen*) exit 1 ;; esac\nexec /guest/modprobe \"$@\"\n").unwrap();
        fs::set_permissions(&loader, fs::Permissions::from_mode(0o755)).unwrap();
        fs::write("/proc/sys/kernel/modprobe", loader.to_str().unwrap()).unwrap();
        lab.gateway().run("/guest/busybox", &["rmmod", "nft_numgen"]);
        let scene = Scene::new(lab);
        scene.serve_web(&[&scene.a]);
        let daemon = scene.start("nftables");
        assert!(daemon.log().contains("cannot add rule 1 of chain draw1 (it uses numgen, lookup, nat)"));
        assert!(daemon.log().contains("falling back to userspace mode"));
        scene.wait_for_backends((WEB.v4, 80), &["a"]);
    });
}
