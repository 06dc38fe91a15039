//! The DNS Service's address, when others want it too and when the daemon dies.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use portolan_lab::dns::{self, RecordType};
use portolan_lab::{CoreDns, Pod, Portolan, Process, Protocol, Service, Signal, json, sealed, wait_until};

use crate::scene::{BINARY, DNS, EXTERNAL, EXTERNAL_IP, Scene, WEB, WEB_IPS, assert_serves, lookup, receive, socket};

/// What the old DNS pod says of every name, so that its answers can be told from the daemon's.
const OLD_ANSWER: [u8; 4] = [192, 0, 2, 1];

/// Puts CoreDNS behind the DNS Service.
fn old_dns(scene: &Scene) -> (Pod, Process) {
    let pod = scene.node.add_pod("coredns");
    let corefile = format!(".:53 {{\nready\nhosts /dev/null {{\n{} {WEB}\n}}\n}}\n", IpAddr::from(OLD_ANSWER));
    let process = CoreDns::start_with(&pod, &corefile);
    scene.cluster.apply_service(&Service::kube_dns(), &[pod.endpoint()]);
    (pod, process)
}

/// Asks from a socket that keeps its port.
fn ask_on(socket: &UdpSocket) -> Option<IpAddr> {
    let query = dns::query(WEB, RecordType::A);
    socket.set_read_timeout(Some(portolan_lab::reply_timeout())).unwrap();
    socket.send(&query.to_vec().unwrap()).ok()?;
    dns::addresses(&receive(socket).ok()?).pop_first()
}

#[test]
fn we_answer_even_though_dnsmasq_holds_the_wildcard_address() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let options = ["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--address=/#/192.0.2.1"];
        let dnsmasq = scene.node.spawn("dnsmasq", &options);
        dnsmasq.wait_for_log("started");
        let _daemon = scene.start(json!({}));
        for client in [&*scene.pod, &*scene.node] {
            assert_serves(client, DNS, 53);
        }
        let local = SocketAddr::from(([127, 0, 0, 1], 53));
        assert_eq!(lookup(&scene.node, Protocol::Udp, local, WEB), Some([OLD_ANSWER.into()].into()));
    });
}

#[test]
fn a_client_with_one_port_moves_from_the_old_dns_pod_to_us() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let (_pod, mut coredns) = old_dns(&scene);
        let mut daemon = scene.start(json!({"dns": {"intercept": "never"}}));
        let client = scene.pod.enter(socket);
        assert_eq!(ask_on(&client), Some(OLD_ANSWER.into()));
        daemon.set_config(json!({}));
        daemon.restart();
        coredns.kill();
        assert_eq!(ask_on(&client), Some(WEB_IPS.v4));
    });
}

#[test]
fn the_kernel_fails_over_when_the_daemon_is_killed() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let (_pod, _coredns) = old_dns(&scene);
        let mut daemon = scene.start(json!({}));
        let clients = [&*scene.pod, &*scene.node];
        let fixed_ports = clients.map(|client| client.enter(socket));
        assert_eq!(fixed_ports.each_ref().map(ask_on), [Some(WEB_IPS.v4); 2]);

        daemon.kill();
        assert_eq!(fixed_ports.each_ref().map(ask_on), [Some(OLD_ANSWER.into()); 2]);
        for (client, over) in clients.into_iter().flat_map(|client| [(client, Protocol::Udp), (client, Protocol::Tcp)])
        {
            for server in DNS {
                let found = lookup(client, over, (server, 53), WEB);
                assert_eq!(found, Some([OLD_ANSWER.into()].into()), "{} asked {server} over {over}", client.name());
            }
        }

        daemon.restart();
        wait_until("the daemon to take over again", || fixed_ports.each_ref().map(ask_on) == [Some(WEB_IPS.v4); 2]);
    });
}

#[test]
fn the_kernel_fails_over_when_the_leader_hangs_even_if_its_predecessor_stands_by() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let predecessor = scene.start(json!({}));
        let mut daemon = Portolan::launch(BINARY, &scene.node, &scene.cluster, json!({}));
        predecessor.wait_for_log("standing by");
        let rules = || scene.node.run("nft", &["list", "ruleset"]);
        let holds = |rules: &str| rules.lines().any(|rule| rule.contains("dnat to") && !rule.contains("@lease"));
        assert!(holds(&rules()));
        // Only now, so that the predecessor's rules are from a time when there was no endpoint.
        let (pod, _coredns) = old_dns(&scene);
        wait_until("the rules to follow the endpoint", || {
            let rules = rules();
            !holds(&rules) && pod.addresses().into_iter().all(|ip| rules.contains(&ip.to_string()))
        });
        let fixed_port = scene.pod.enter(socket);
        let everyone_gets = |answer: IpAddr| {
            let ways = [Protocol::Udp, Protocol::Tcp].map(|over| DNS.into_iter().map(move |server| (over, server)));
            let query = dns::query(WEB, RecordType::A).to_vec().unwrap();
            ways.into_iter().flatten().all(|(over, server)| {
                [&*scene.pod, &*scene.node].iter().all(|client| {
                    let reply = client.dns_exchange_bytes(over, (server, 53), &query, Duration::from_millis(100));
                    reply.is_ok_and(|reply| dns::addresses(&dns::Message::from_vec(&reply).unwrap()) == [answer].into())
                })
            })
        };
        let commits = || scene.node.run("sh", &["-c", "timeout 5 nft monitor || true"]);
        assert_eq!(commits(), "", "the lease is renewed, for longer than its term, without a transaction");
        assert_eq!(ask_on(&fixed_port), Some(WEB_IPS.v4));

        daemon.signal(Signal::SIGSTOP);
        let start = Instant::now();
        wait_until("the Service's endpoint to answer", || everyone_gets(OLD_ANSWER.into()));
        println!("the endpoint answers after {:?}", start.elapsed());
        assert_eq!(ask_on(&fixed_port), Some(OLD_ANSWER.into()));

        daemon.signal(Signal::SIGCONT);
        wait_until("the daemon to answer again", || everyone_gets(WEB_IPS.v4));
        assert_eq!(ask_on(&fixed_port), Some(WEB_IPS.v4));
    });
}

#[test]
fn queries_wait_for_a_hung_daemon_if_the_service_has_no_endpoint() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let mut daemon = scene.start(json!({}));
        let has_lease = || scene.node.run("nft", &["list", "sets"]).contains("expires");
        assert!(has_lease());
        daemon.signal(Signal::SIGSTOP);
        wait_until("the lease to run out", || !has_lease());
        let clients = [&*scene.pod, &*scene.node].map(|client| client.enter(socket));
        for client in &clients {
            client.set_read_timeout(Some(portolan_lab::reply_timeout())).unwrap();
            client.send(&dns::query(WEB, RecordType::A).to_vec().unwrap()).unwrap();
        }
        daemon.signal(Signal::SIGCONT);
        for client in &clients {
            assert_eq!(dns::addresses(&receive(client).unwrap()), [WEB_IPS.v4].into());
        }
    });
}

#[test]
fn a_new_daemon_answers_although_a_hung_one_has_the_port_and_a_table() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let mut predecessor = scene.start(json!({}));
        let mut daemon = Portolan::launch(BINARY, &scene.node, &scene.cluster, json!({}));
        predecessor.wait_for_log("standing by");
        predecessor.signal(Signal::SIGSTOP);
        daemon.kill();
        // The hung daemon has the health port too, so this one cannot be asked whether it is ready.
        let _new = Portolan::launch(BINARY, &scene.node, &scene.cluster, json!({}));
        let fixed_port = scene.pod.enter(socket);
        wait_until("the new daemon to answer", || ask_on(&fixed_port) == Some(WEB_IPS.v4));
        for client in [&*scene.pod, &*scene.node] {
            assert_serves(client, DNS, 53);
        }
    });
}

#[test]
fn a_daemon_that_is_stopped_finishes_forwarded_queries_and_sends_new_ones_to_other_nodes() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let (pod, _coredns) = old_dns(&scene);
        scene.cluster.apply_service(&Service::kube_dns(), &[pod.endpoint().node("node2")]);
        let address = SocketAddr::new(lab.gateway().addresses().v4, 5300);
        let upstream = lab.gateway().enter(|| UdpSocket::bind(address)).unwrap();
        let mut daemon = scene.start(json!({"dns": {"upstreams": [address]}}));
        let client = scene.pod.enter(socket);
        client.send(&dns::query(EXTERNAL, RecordType::A).to_vec().unwrap()).unwrap();
        let mut buffer = [0; 512];
        let (len, forwarder) = upstream.recv_from(&mut buffer).unwrap();

        daemon.signal(Signal::SIGTERM);
        wait_until("new queries to go elsewhere", || {
            lookup(&scene.pod, Protocol::Udp, (DNS.v4, 53), WEB) == Some([OLD_ANSWER.into()].into())
        });
        let mut reply = dns::Message::from_vec(&buffer[..len]).unwrap().into_response();
        reply.add_answer(dns::Record::from_rdata(reply.queries[0].name.clone(), 60, EXTERNAL_IP.into()));
        upstream.send_to(&reply.to_vec().unwrap(), forwarder).unwrap();
        assert_eq!(dns::addresses(&receive(&client).unwrap()), [EXTERNAL_IP].into());
        assert!(daemon.wait().success());
    });
}
