//! Another program deletes what a mode wrote.

use std::collections::BTreeSet;

use portolan_lab::{Addresses, json, sealed, wait_for};

use crate::stage::{Stage, frontend, routing, service};

/// Runs each command, and waits until the kernel lists the same as before and the Service answers.
pub fn is_repaired(stage: &Stage, list: impl Fn() -> String, damage: &[&str]) {
    stage.serve_from(&service("repaired", 42).external_ips(Addresses::external(42)), &[&stage.one]);
    let answers = || {
        stage.wait_for_backend(frontend(42), "one");
        Addresses::external(42).into_iter().for_each(|ip| stage.wait_for_backend((ip, 80).into(), "one"));
    };
    let lines =
        || list().lines().filter(|line| line.contains(".42") || line.contains("ipproto")).map(String::from).collect();
    answers();
    // The last of its routes may follow the first answer.
    let before: BTreeSet<_> = wait_for("a steady state", || Some(lines()).filter(|it| *it == lines()).ok_or(()));
    for command in damage {
        let words: Vec<_> = command.split(' ').collect();
        stage.node.run(words[0], &words[1..]);
        wait_for(&format!("`{command}` to be undone"), || Some(lines()).filter(|it| *it != before).map_or(Ok(()), Err));
        answers();
    }
}

#[test]
fn userspace_mode_puts_its_routes_and_rules_back() {
    sealed(|lab| {
        let stage = Stage::new(lab);
        let _daemon = stage.start("userspace", json!({}));
        let damage = [
            "ip route del local 10.96.0.42 dev lo table local",
            "ip -6 route flush table all proto 80",
            "ip rule del priority 80",
            "ip -6 rule del priority 80",
        ];
        is_repaired(&stage, || routing(&stage.node), &damage);
    });
}
