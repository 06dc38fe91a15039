//! What a mode does not serve shows in `status`, in a metric, and in one line of the log.

use std::fs::File;
use std::net::Ipv4Addr;

use portolan_lab::{Addresses, Endpoint, Portolan, Protocol, Service, json, sealed, wait_for, wait_until};
use serde_json::Value;

use crate::listeners::{readiness, start_under};
use crate::stage::{PORTOLAN, Stage, TARGET_PORT, config, frontend, service};

/// Waits until `status` has this many problems, and gives each as a line.
#[track_caller]
pub fn problems(stage: &Stage, count: usize) -> Vec<String> {
    let state = stage.node.path("state");
    wait_for(&format!("{count} problems"), || {
        let mut status = stage.node.command(PORTOLAN);
        let printed = status.args(["status", "--output", "json", "--state-dir"]).arg(&state).output().unwrap().stdout;
        let status: Value = serde_json::from_slice(&printed).unwrap_or_default();
        let line = |it: &Value| format!("{}: {}", it["object"].as_str().unwrap(), it["cause"].as_str().unwrap());
        let lines = status["problems"].as_array().into_iter().flatten().map(line).collect();
        if status["problemCount"] == count { Ok(lines) } else { Err(status["problemCount"].clone()) }
    })
}

#[test]
fn frontends_and_connections_that_get_no_descriptor_are_problems() {
    sealed(|lab| {
        let stage = Stage::new(lab);
        let wide = |count: u16| {
            let service = Service::new("shop", "wide").cluster_ips([frontend(20).ip()]);
            (1..=count)
                .fold(service, |service, port| service.port(&format!("p{port}"), Protocol::Tcp, port, TARGET_PORT))
        };
        stage.serve_from(&wide(300), &[&stage.one]);
        let daemon = start_under(&stage, "userspace", "prlimit", &["--nofile=400"]);
        wait_until("readiness", || readiness(&stage) == Some(200));

        daemon.wait_for_log("Beside its 224 listeners, it has room for 8 TCP connections");
        let too_low = "the limit on open files is too low";
        let listed = problems(&stage, 76);
        assert!(listed.iter().all(|it| it.starts_with("Service shop/wide: cannot listen on") && it.ends_with(too_low)));
        wait_until("the metric", || {
            let page = stage.node.http_get((Ipv4Addr::LOCALHOST, 10249), "/metrics").unwrap();
            page.body.contains("\nportolan_problems 76\n")
        });
        assert_eq!(daemon.log().matches(too_low).count(), 1);
        assert!(daemon.log().contains("(and 75 more like it: see `portolan status`)"));

        stage.serve_from(&wide(200), &[&stage.one]);
        problems(&stage, 0);
        daemon.wait_for_log("Beside its 200 listeners, it has room for 20 TCP connections");
        let mut held: Vec<_> =
            (0..30).filter_map(|_| stage.probe(Protocol::Tcp, frontend(20)).connect().ok()).collect();
        held.retain_mut(|connection| connection.ask().backend().is_some());
        assert_eq!(held.len(), 20);
        assert!(problems(&stage, 1)[0].starts_with("Service shop/wide: connections were reset"));
    });
}

#[test]
fn nftables_mode_tells_of_its_own_limits_and_says_nothing_of_userspace_mode() {
    sealed(|lab| {
        let stage = Stage::new(lab);
        let crowd = Service::new("shop", "crowd").cluster_ips([frontend(20).ip()]);
        let crowd = crowd.port("tcp", Protocol::Tcp, 80, TARGET_PORT);
        let member = |number: u32| Endpoint::new([Ipv4Addr::from_bits(0x0af5_0001 + number).into()]).node("node2");
        stage.cluster.apply_service(&crowd.clone().affinity(60), &Vec::from_iter((0..8192).map(member)));
        let phone = Service::new("shop", "phone").cluster_ips(Addresses::cluster_ip(21));
        let phone = phone.port("sctp", Protocol::Sctp, 80, TARGET_PORT).node_port(30021);
        stage.serve_from(&phone, &[&stage.one]);
        let mut config = config("nftables", json!(null));
        config["proxy"]["nodePortAddresses"] = json!(["all", "localhost"]);
        let daemon = Portolan::start(PORTOLAN, &stage.node, &stage.cluster, config);

        let expected = [
            "Service shop/crowd: clients can stick to only 8191 of the backends of 10.96.0.20:80/TCP",
            "Service shop/phone: its SCTP NodePorts are not served on localhost",
        ];
        assert_eq!(problems(&stage, 2), expected);
        expected.iter().for_each(|line| daemon.wait_for_log(line));
        assert!(!daemon.log().contains("userspace mode") && !daemon.log().contains("userspace proxy"));

        stage.cluster.apply(crowd);
        stage.cluster.delete(phone);
        problems(&stage, 0);
    });
}

#[test]
fn a_userspace_daemon_that_never_got_to_serve_exits_cleanly() {
    sealed(|lab| {
        let stage = Stage::new(lab);
        stage.serve_from(&service("web", 20), &[&stage.one]);
        stage.start("userspace", json!({})).stop();
        let lock = File::open(stage.node.path("state").join("writer.lock")).unwrap();
        lock.lock().unwrap();
        let mut daemon = Portolan::launch(PORTOLAN, &stage.node, &stage.cluster, config("userspace", json!({})));
        daemon.wait_for_log("the proxy runs in userspace mode");
        assert!(daemon.stop().success());
    });
}
