//! External names, with upstreams that fail, loop, move or speak TLS.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use portolan_lab::dns::{Name, Record, RecordType, ResponseCode};
use portolan_lab::{Addresses, CoreDns, Family, Upstream, json, sealed, wait_until};

use crate::scene::{DNS, EXTERNAL, EXTERNAL_IP, Scene, WEB, WEB_IPS};

#[test]
fn a_loop_is_named_and_kills_nothing() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let mirror = scene.node.add_pod("mirror");
        let _coredns = CoreDns::start_with(&mirror, &format!(".:53 {{\nready\nforward . {}\n}}\n", DNS.v4));
        let upstream = mirror.address(Family::V4);
        let mut daemon = scene.start(json!({"dns": {"upstreams": [upstream]}}));
        for attempt in ["first", "second"] {
            let start = Instant::now();
            assert_eq!(scene.ask(&format!("{attempt}.test"), RecordType::A).response_code, ResponseCode::ServFail);
            println!("the {attempt} external name failed after {:?}", start.elapsed());
        }
        daemon.wait_for_log(&format!("forwarding loop: upstream {upstream}:53"));
        assert_eq!(scene.addresses(WEB), [WEB_IPS.v4].into());
        assert!(daemon.is_running() && daemon.is_ready());
    });
}

#[test]
fn resolv_conf_is_followed_and_its_loopback_resolver_is_no_loop() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let stub = Upstream::start(&scene.node, [SocketAddr::from(([127, 0, 0, 53], 53))]);
        stub.add_address(EXTERNAL, Addresses::external(81).v4);
        scene.node.set_resolv_conf("nameserver 127.0.0.53\noptions edns0 trust-ad\n");
        let daemon = scene.start(json!({}));
        // A miss makes the daemon look for a loop.
        stub.set_silent(true);
        assert_eq!(scene.ask("slow.test", RecordType::A).response_code, ResponseCode::ServFail);
        assert!(stub.asked().iter().any(|question| question.query_type == RecordType::HINFO));
        stub.set_silent(false);
        assert_eq!(scene.addresses(EXTERNAL), [Addresses::external(81).v4].into());

        scene.node.set_resolv_conf(&format!("nameserver {}\n", lab.upstream().addresses()[1].ip()));
        wait_until("the new resolver to be used", || scene.addresses(EXTERNAL) == [EXTERNAL_IP].into());
        assert!(!daemon.log().contains("loop"));
    });
}

#[test]
fn a_silent_upstream_is_passed_over_and_with_all_silent_expired_names_are_served() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let address = |port| SocketAddr::new(lab.gateway().address(Family::V4), port);
        let [first, second] = [5301, 5302].map(|port| Upstream::start(lab.gateway(), [address(port)]));
        second.add_record(Record::from_rdata(Name::from_ascii("brief.test.").unwrap(), 1, EXTERNAL_IP.into()));
        first.set_silent(true);
        let daemon = scene.start(json!({"dns": {"upstreams": [address(5301), address(5302)]}}));
        for number in 0..40 {
            assert_eq!(scene.ask(&format!("n{number}.test"), RecordType::A).response_code, ResponseCode::NXDomain);
        }
        let real_queries = first.asked().iter().filter(|question| question.query_type == RecordType::A).count();
        assert!(real_queries < 5, "the silent upstream delayed {real_queries} of 40 queries");

        assert_eq!(scene.addresses("brief.test"), [EXTERNAL_IP].into());
        second.set_silent(true);
        wait_until("the answer to be stale", || {
            let start = Instant::now();
            let record = scene.ask("brief.test", RecordType::A).answers.remove(0);
            assert_eq!(record.data.ip_addr(), Some(EXTERNAL_IP));
            let is_stale = record.ttl == 5;
            is_stale.then(|| println!("the first stale answer took {:?}", start.elapsed())).is_some()
        });
        daemon.wait_for_log(&format!("{} is down", address(5302)));
        assert_eq!(scene.addresses("brief.test"), [EXTERNAL_IP].into());
    });
}

#[test]
fn tls_is_spoken_only_to_a_server_with_the_right_certificate() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let server = scene.node.add_pod("tls");
        let [key, certificate] = ["key.pem", "cert.pem"].map(|name| server.path(name).display().to_string());
        let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=dns \
                       -addext subjectAltName=DNS:dns.corp.test -addext basicConstraints=CA:false";
        let arguments = request.split(' ').chain(["-keyout", &key, "-out", &certificate]);
        server.run("openssl", &arguments.collect::<Vec<_>>());
        let hosts = server.path("hosts");
        fs::write(&hosts, "192.0.2.7 a.right.test a.wrong.test a.unnamed.test\n").unwrap();
        let corefile = format!("tls://.:853 {{\nready\ntls {certificate} {key}\nhosts {}\n}}\n", hosts.display());
        let _coredns = CoreDns::start_with(&server, &corefile);

        let upstream = |name| [format!("tls://{}{name}", server.address(Family::V4))];
        let zones = json!({
            "right.test": upstream("#dns.corp.test"),
            "wrong.test": upstream("#other.test"),
            "unnamed.test": upstream(""),
        });
        let daemon = scene.start(json!({"dns": {"stubZones": zones, "caFile": certificate}}));
        assert_eq!(scene.addresses("a.right.test"), [IpAddr::from([192, 0, 2, 7])].into());
        for name in ["a.wrong.test", "a.unnamed.test"] {
            assert_eq!(scene.ask(name, RecordType::A).response_code, ResponseCode::ServFail);
        }
        daemon.wait_for_log("certificate not valid for name");
    });
}
