//! IPVS mode and SCTP, on an older kernel.

use portolan_lab::{Fault, Probe, Protocol, in_vm};

use crate::scene::{POD_PORT, Scene, WEB, answerers, expect_no_failure, wait_for_answerers, warm, web};

/// What a guest keeps up with.
const RATE: u32 = 12;

#[test]
fn ipvs_mode_ejects_and_sctp_fails_over() {
    in_vm(|lab| {
        let scene = Scene::new(lab);
        scene.serve(&web().port("sctp", Protocol::Sctp, 81, POD_PORT), &[&scene.a, &scene.b, &scene.c]);
        let sctp = Probe::new(&scene.client, Protocol::Sctp, (WEB.v6, 81));
        let from_outside = Probe::new(&scene.outsider, Protocol::Tcp, (scene.node.addresses().v4, 30080));
        let (v4, v6) = (scene.b.addresses().v4, scene.b.addresses().v6);
        for (mode, probes, fault, address) in [
            ("nftables", vec![sctp], Fault::Silence, v6),
            ("ipvs", vec![scene.probe(), from_outside.clone()], Fault::Silence, v4),
            ("ipvs", vec![scene.probe(), from_outside], Fault::Refusal, v4),
        ] {
            println!("{mode}, {fault:?}");
            let mut daemon = scene.start(mode);
            let traffic = warm(probes, RATE);
            scene.b.fail(fault);
            scene.wait_for_ejected([address]);
            assert_eq!(answerers(&traffic.next(30)), ["a", "c"]);
            expect_no_failure(&traffic.so_far());
            scene.b.recover();
            scene.wait_for_ejected([]);
            wait_for_answerers(&traffic, &["a", "b", "c"]);
            drop(traffic);
            daemon.stop();
        }
    });
}

#[test]
fn ipvs_mode_resets_stuck_connections() {
    in_vm(|lab| crate::stuck::only_those_that_get_no_answer_are_reset(lab, "ipvs"));
}
