//! What one pod's look-ups cost the node, and the other pods.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use portolan_lab::dns::{self, Message, RecordType};
use portolan_lab::{DnsPod, PATIENCE, Protocol, Service, json, sealed, wait_until};

use crate::scene::{BINARY, DNS, EXTERNAL, EXTERNAL_IP, Scene, WEB, socket};

fn flows_are_gone_in_seven_seconds_and_a_slow_answer_arrives(via: &str) {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let pod = scene.node.add_pod("dns");
        scene.cluster.apply_service(&Service::kube_dns(), &[pod.endpoint()]);
        let _daemon = scene.start(json!({"dns": {"via": via}}));
        let _dns_pod = (via == "pod").then(|| DnsPod::start(BINARY, &scene.node, &pod, &[]));
        wait_until("the way", || scene.status()["dnsPaths"][0]["via"] == via);
        let flows = || {
            let listed = |family| scene.node.run("conntrack", &["-L", "-f", family]);
            ["ipv4", "ipv6"].map(listed).concat().lines().filter(|line| line.contains("dport=53 ")).count()
        };

        let query = dns::query(WEB, RecordType::A);
        for round in 0..1000 {
            let client = if round % 10 == 0 { &*scene.node } else { &*scene.pod };
            let over = if round % 4 == 0 { Protocol::Tcp } else { Protocol::Udp };
            client.dns_exchange(over, (if round % 3 == 0 { DNS.v6 } else { DNS.v4 }, 53), &query).unwrap();
        }
        let done = Instant::now();
        assert!(flows() > 100, "conntrack sees them");

        lab.upstream().set_delay(Duration::from_secs(4));
        let query = dns::query(EXTERNAL, RecordType::A).to_vec().unwrap();
        let reply = scene.pod.dns_exchange_bytes(Protocol::Udp, (DNS.v4, 53), &query, PATIENCE).unwrap();
        assert_eq!(dns::addresses(&Message::from_vec(&reply).unwrap()), [EXTERNAL_IP].into());

        thread::sleep(Duration::from_secs(7).saturating_sub(done.elapsed()));
        let left = flows();
        println!("{left} flows are left");
        assert!(left < 50, "{left} flows are left");
    });
}

#[test]
fn flows_to_the_host_are_gone_in_seven_seconds_and_a_slow_answer_arrives() {
    flows_are_gone_in_seven_seconds_and_a_slow_answer_arrives("host");
}

#[test]
fn flows_to_the_dns_pod_are_gone_in_seven_seconds_and_a_slow_answer_arrives() {
    flows_are_gone_in_seven_seconds_and_a_slow_answer_arrives("pod");
}

/// About 1,000 new names a second, for a minute at most.
fn flood(socket: &UdpSocket, stop: &AtomicBool) {
    for number in (0..60_000).take_while(|_| !stop.load(Relaxed)) {
        socket.send(&dns::query(&format!("n{number}.void.test"), RecordType::A).to_vec().unwrap()).unwrap();
        if number % 10 == 0 {
            thread::sleep(Duration::from_millis(10));
        }
    }
}

#[test]
fn a_pod_that_floods_costs_another_no_look_up_and_no_cached_name_and_is_named() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let flooder = scene.node.add_pod("flooder");
        scene.cluster.apply_pod(flooder.object("shop"));
        lab.upstream().ignore_zone("void.test");
        // The flood's failures alone fill this cache several times.
        let daemon = scene.start(json!({"dns": {"cache": {"sizeMiB": 1, "maxTtl": "1m"}}}));
        let resolve = |name: String| {
            lab.upstream().add_address(&name, EXTERNAL_IP);
            assert_eq!(scene.addresses(&name), [EXTERNAL_IP].into(), "{name}");
        };
        (0..200).for_each(|number| resolve(format!("cached{number}.test")));

        let (socket, stop, started) = (flooder.enter(socket), AtomicBool::new(false), Instant::now());
        thread::scope(|scope| {
            scope.spawn(|| flood(&socket, &stop));
            for number in (0..).take_while(|_| started.elapsed() < Duration::from_secs(15)) {
                resolve(format!("new{number}.test"));
                thread::sleep(Duration::from_millis(30));
            }
            stop.store(true, Relaxed);
        });
        assert!(scene.metric("portolan_dns_cache_bytes") > 1_000_000, "the cache is full");
        (0..200).for_each(|number| assert_eq!(scene.addresses(&format!("cached{number}.test")), [EXTERNAL_IP].into()));
        let fetched = lab.upstream().asked().into_iter().filter(|it| it.name.to_string().starts_with("cached"));
        assert_eq!(fetched.count(), 200);

        let held_back = scene.status()["dnsHeldBack"].clone();
        assert_eq!((&held_back[0]["pod"], &held_back[1]), (&json!("shop/flooder"), &json!(null)), "{held_back}");
        println!("{}", scene.node.run(BINARY, &["status", "--state-dir", daemon.state_dir().to_str().unwrap()]));
        daemon.wait_for_log("DNS holds a client back: pod shop/flooder");
    });
}
