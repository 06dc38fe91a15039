//! `top services` and the metrics for each Service, in every mode.

use std::fs;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use portolan_lab::{
    Clients, Fault, Portolan, Probe, Process, Protocol, json, sealed, wait_for, wait_until, wait_within,
};
use serde_json::Value;

use crate::stage::{PORTOLAN, Stage, TARGET_PORT, config, frontend, listen, service};

const NODE_PORT: u16 = 30021;

fn top(stage: &Stage, format: &str) -> String {
    let state = stage.node.path("state").display().to_string();
    stage.node.run(PORTOLAN, &["top", "services", "--once", "--interval=3s", "--output", format, "--state-dir", &state])
}

fn has_meter(daemon: &Process) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{}/task", daemon.id())).unwrap().flatten();
    threads.any(|thread| fs::read_to_string(thread.path().join("comm")).is_ok_and(|name| name == "meter\n"))
}

/// With default settings. `shop/good` answers on a NodePort, `shop/dead` refuses, and `shop/none` has no endpoint.
pub fn top_shows_each_service_and_backend(stage: &Stage, mode: &str) {
    stage.serve_from(&service("good", 21).node_port(NODE_PORT), &[&stage.one]);
    stage.serve_from(&service("dead", 22), &[&stage.two]);
    stage.serve_from(&service("none", 23), &[]);
    stage.two.fail(Fault::Refusal);
    let daemon = stage.start(mode, Value::Null);
    stage.wait_for_backend(frontend(21), "one");
    assert!(!has_meter(&daemon));

    let targets: [SocketAddr; 3] = [(stage.node.addresses().v4, NODE_PORT).into(), frontend(22), frontend(23)];
    let client = |number: usize| {
        move |_| {
            stage.probe(Protocol::Tcp, targets[number]).send();
            Ok(())
        }
    };
    Clients::during(3, Duration::from_millis(50), client, |_| {
        let page: Value = serde_json::from_str(&top(stage, "json")).unwrap();
        let row = |name: &str| page["services"].as_array().unwrap().iter().find(|it| it["service"] == name);
        let count = |row: &Value, key: &str| row[key].as_u64().unwrap();
        let (good, dead) = (row("shop/good").unwrap(), row("shop/dead").unwrap());
        assert!(count(good, "connections") > 0 && count(good, "failures") == 0, "{page:#}");
        assert!(
            count(dead, "failures") > 0 && count(dead, "failures").abs_diff(count(dead, "connections")) <= 1,
            "{page:#}"
        );
        assert_eq!(good["backends"][0]["address"], format!("{}:{TARGET_PORT}", stage.one.addresses().v4));
        assert_eq!(page["services"].as_array().unwrap().last(), Some(good), "failures come first");
        // Only conntrack must be told to count them.
        assert_eq!(
            (&page["countsBytes"], count(good, "bytesReceived") > 0),
            (&json!(mode != "nftables"), mode != "nftables")
        );
        match row("shop/none") {
            Some(none) => assert!(count(none, "failures") > 0 && none["backends"][0]["address"].is_null()),
            None => {
                assert!(mode == "userspace" && page["notes"].to_string().contains("no usable endpoint"), "{page:#}")
            }
        }
        let text = top(stage, "text");
        println!("{text}");
        assert!(
            text.contains("\nshop/dead ") && text.contains(&format!("\n  {}:{TARGET_PORT} ", stage.two.addresses().v4))
        );
    });
    wait_until("the meter to end once nobody looks", || !has_meter(&daemon));
    stage.two.recover();
}

#[test]
fn top_shows_each_service_and_backend_in_nftables_mode() {
    sealed(|lab| top_shows_each_service_and_backend(&Stage::new(lab), "nftables"));
}

#[test]
fn top_shows_each_service_and_backend_in_userspace_mode() {
    sealed(|lab| top_shows_each_service_and_backend(&Stage::new(lab), "userspace"));
}

fn the_metrics_count_exactly(stage: &Stage, mode: &str) {
    const SIZE: usize = 1 << 20;
    // Other tests' meters switch the kernel's events off for a moment as they end, unless those are always on.
    ["events", "acct"]
        .into_iter()
        .for_each(|name| stage.node.sysctl(&format!("net.netfilter.nf_conntrack_{name}"), "1"));
    let bulk = service("bulk", 22).set("spec.ports.0.targetPort", 9000);
    stage.serve_from(&service("web", 21), &[&stage.one]);
    stage.serve_from(&bulk, &[&stage.one]);
    stage.serve_from(&service("silent", 23), &[&stage.two]);
    stage.serve_from(&service("late", 24), &[&stage.one]);
    stage.two.fail(Fault::Silence);
    let mut config = config(mode, Value::Null);
    config["metrics"] = json!({"perService": true, "maxSeries": 16});
    let daemon = Portolan::start(PORTOLAN, &stage.node, &stage.cluster, config);
    let page = || stage.node.http_get(([127, 0, 0, 1], 10249), "/metrics").unwrap().body;
    let count = |metric: &str, name: &str, more: &str| {
        let is_it = |line: &&str| {
            line.starts_with(&format!("portolan_service_{metric}_total{{"))
                && line.contains(&format!("name=\"{name}\"{more}}}"))
        };
        page().lines().find(is_it).map_or(0, |line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap())
    };
    let expect = |metric: &str, name: &str, wanted: usize| {
        wait_for(&format!("{wanted} {metric} of {name}"), || {
            Some(count(metric, name, "")).filter(|it| *it != wanted).map_or(Ok(()), Err)
        });
    };
    wait_until("the meter", || has_meter(&daemon) && page().contains("portolan_service_bytes_total{"));

    stage.answerers(frontend(21), 25);
    stage.probe(Protocol::Udp, frontend(21)).send().answer().unwrap();
    expect("connections", "web", 26);
    expect("connection_failures", "web", 0);

    let (mut client, mut server) = stage.connect(frontend(22), &listen(&stage.one, (stage.one.addresses().v4, 9000)));
    std::thread::scope(|scope| {
        scope.spawn(|| server.write_all(&vec![0; SIZE]).unwrap());
        client.read_exact(&mut vec![0; SIZE]).unwrap();
    });
    // The connection is still open. The kernel counts headers too.
    let received = || count("bytes", "bulk", ",direction=\"received\"");
    wait_for("the bytes", || Some(received()).filter(|it| !(SIZE..SIZE * 11 / 10).contains(it)).map_or(Ok(()), Err));
    assert!(count("bytes", "bulk", ",direction=\"sent\"") < SIZE / 10);

    Probe::timeout(stage.probe(Protocol::Tcp, frontend(23)), Duration::from_millis(300)).send();
    wait_within(Duration::from_secs(30), "silence to count", || {
        (count("connection_failures", "silent", "") == 1).then_some(()).ok_or(())
    });

    stage.answerers(frontend(24), 4);
    expect("connections", "(other)", 4);
    assert_eq!(page().lines().filter(|line| line.starts_with("portolan_service_")).count(), 16);
}

#[test]
fn the_metrics_for_each_service_count_exactly_in_nftables_mode() {
    sealed(|lab| the_metrics_count_exactly(&Stage::new(lab), "nftables"));
}

#[test]
fn the_metrics_for_each_service_count_exactly_in_userspace_mode() {
    sealed(|lab| the_metrics_count_exactly(&Stage::new(lab), "userspace"));
}
