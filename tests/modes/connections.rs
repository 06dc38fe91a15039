//! TCP through userspace mode.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use portolan_lab::{Addresses, Endpoint, Lab, Outcome, Portolan, Protocol, Service, json, sealed, wait_until};
use rand::{Rng, SeedableRng};
use socket2::SockRef;

use crate::stage::{Stage, frontend, listen, open_files, routing, service, wait_for_outcome};

/// The Service at `frontend(20)` leads to a listener that the test holds.
fn with_own_server(lab: &Lab) -> (Stage, TcpListener, Portolan) {
    let stage = Stage::new(lab);
    let listener = listen(&stage.one, (stage.one.addresses().v4, 9000));
    let service = Service::new("shop", "raw").cluster_ips(Addresses::cluster_ip(20));
    stage.serve_from(&service.port("tcp", Protocol::Tcp, 80, 9000), &[&stage.one]);
    let daemon = stage.start("userspace", json!({}));
    (stage, listener, daemon)
}

fn read_to_end(mut stream: &TcpStream) -> Result<Vec<u8>, ErrorKind> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).map(|_| bytes).map_err(|error| error.kind())
}

#[test]
fn either_side_can_close_its_half_and_still_hear_the_other() {
    sealed(|lab| {
        let (stage, listener, daemon) = with_own_server(lab);
        let idle = open_files(&daemon);
        for client_first in [true, false] {
            let (client, server) = stage.connect(frontend(20), &listener);
            let (first, second) = if client_first { (&client, &server) } else { (&server, &client) };
            for (mut speaker, hearer, words) in [(first, second, b"question"), (second, first, b"response")] {
                speaker.write_all(words).unwrap();
                speaker.shutdown(Shutdown::Write).unwrap();
                assert_eq!(read_to_end(hearer), Ok(words.into()));
            }
        }
        wait_until("the sockets to be closed", || open_files(&daemon) <= idle);
    });
}

#[test]
fn long_streams_arrive_intact_in_both_directions_at_once() {
    sealed(|lab| {
        let (stage, listener, _daemon) = with_own_server(lab);
        let connections = [(); 3].map(|()| stage.connect(frontend(20), &listener));
        let directions = connections.iter().flat_map(|(client, server)| [(client, server), (server, client)]);
        thread::scope(|scope| {
            for (seed, (mut from, to)) in (0..).zip(directions) {
                scope.spawn(move || {
                    let mut block = vec![0; 99_991];
                    rand::rngs::StdRng::seed_from_u64(seed).fill_bytes(&mut block);
                    let sent = block.repeat(120);
                    // Slower than the sender, so that the proxy has to hold back.
                    SockRef::from(to).set_recv_buffer_size(64 << 10).unwrap();
                    let received = scope.spawn(move || read_to_end(to));
                    from.write_all(&sent).unwrap();
                    from.shutdown(Shutdown::Write).unwrap();
                    assert!(received.join().unwrap().unwrap() == sent, "stream {seed} was changed");
                });
            }
        });
    });
}

#[test]
fn a_reset_is_passed_on_as_a_reset() {
    sealed(|lab| {
        let (stage, listener, _daemon) = with_own_server(lab);
        for by_client in [true, false] {
            let (client, server) = stage.connect(frontend(20), &listener);
            let (mut leaver, mut other) = if by_client { (client, server) } else { (server, client) };
            leaver.write_all(b"half").unwrap();
            other.read_exact(&mut [0; 4]).unwrap();
            SockRef::from(&leaver).set_linger(Some(Duration::ZERO)).unwrap();
            drop(leaver);
            assert_eq!(read_to_end(&other), Err(ErrorKind::ConnectionReset));
        }
    });
}

#[test]
fn a_backend_that_refuses_or_is_silent_gives_way_to_the_next() {
    sealed(|lab| {
        let mut stage = Stage::new(lab);
        // The gateway drops what is sent there.
        let silent = Endpoint::new(Addresses::external(9));
        let endpoints = [stage.one.endpoint(), stage.two.endpoint(), silent];
        stage.cluster.apply_service(&service("web", 20), &endpoints);
        stage.cluster.apply_service(&service("sticky", 21).affinity(600), &endpoints);
        stage.servers[0].stop();
        let daemon = stage.start("userspace", json!({"connectTimeout": "500ms"}));

        let probes = [frontend(20), frontend(21)].map(|target| vec![stage.probe(Protocol::Tcp, target); 30]).concat();
        for outcome in portolan_lab::probe_all(&probes) {
            assert_eq!(outcome.backend(), Some("two"), "{outcome:?}");
        }
        assert!(daemon.log().contains("cannot connect to the backend"));

        stage.servers[1].stop();
        assert_eq!(stage.probe(Protocol::Tcp, frontend(20)).send(), Outcome::Failed(ErrorKind::ConnectionReset));
    });
}

#[test]
fn services_that_are_each_others_backends_do_not_loop() {
    sealed(|lab| {
        let stage = Stage::new(lab);
        for (name, own, other) in [("ping", 20, 21), ("pong", 21, 20)] {
            let service = Service::new("shop", name).cluster_ips(Addresses::cluster_ip(own));
            let other = Endpoint::new(Addresses::cluster_ip(other));
            stage.cluster.apply_service(&service.port("tcp", Protocol::Tcp, 80, 80), &[other]);
        }
        let daemon = stage.start("userspace", json!({}));
        assert!(stage.probe(Protocol::Tcp, frontend(20)).send().answer().is_err());
        daemon.wait_for_log("Service shop/ping: cannot connect to the backend 10.96.0.21:80: it is a Service's own");
    });
}

#[test]
fn connections_beyond_the_limit_are_reset_and_the_others_go_on() {
    sealed(|lab| {
        let stage = Stage::new(lab);
        stage.serve_from(&service("web", 20), &[&stage.one]);
        let daemon = stage.start("userspace", json!({"maxConnections": 5}));
        let probe = stage.probe(Protocol::Tcp, frontend(20));
        let mut held = Vec::from([(); 5].map(|()| probe.connect().unwrap()));
        assert_eq!(probe.send(), Outcome::Failed(ErrorKind::ConnectionReset));
        daemon.wait_for_log("raise proxy.userspace.maxConnections");
        assert!(held.iter_mut().all(|connection| connection.ask().backend() == Some("one")));

        held.pop();
        wait_for_outcome("room for another", || probe.send(), |outcome| outcome.backend().is_some());
    });
}

#[test]
fn a_connection_outlives_its_service_and_takes_the_route_with_it() {
    sealed(|lab| {
        let stage = Stage::new(lab);
        stage.serve_from(&service("web", 20), &[&stage.one]);
        let _daemon = stage.start("userspace", json!({}));
        let probe = stage.probe(Protocol::Tcp, frontend(20));
        let mut connection = probe.connect().unwrap();
        assert_eq!(connection.ask().backend(), Some("one"));

        stage.cluster.delete(service("web", 20));
        wait_for_outcome("the frontend to go", || probe.send(), |outcome| *outcome == Outcome::Refused);
        stage.node.ip("route del local 10.96.0.20 dev lo table local");
        wait_until("the repair", || routing(&stage.node).contains("10.96.0.20"));
        assert_eq!(connection.ask().backend(), Some("one"));
        drop(connection);
        wait_until("the route to go", || !routing(&stage.node).contains("10.96.0.20"));
    });
}
