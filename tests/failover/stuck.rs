//! Established connections whose backend has left the Service.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};
use std::{fs, thread};

use portolan_lab::{
    Addresses, Connection, Fault, Lab, Outcome, PATIENCE, Portolan, Probe, Protocol, Service, json, sealed, wait_for,
    wait_until,
};
use socket2::SockRef;

use crate::in_both_modes;
use crate::scene::{BINARY, POD_PORT, Scene, config, warm, web};

in_both_modes!(only_those_that_get_no_answer_are_reset);

const RESET: Outcome = Outcome::Failed(ErrorKind::ConnectionReset);

fn open(probe: Probe) -> Connection {
    let mut connection = probe.timeout(PATIENCE).connect().unwrap();
    assert!(connection.ask().backend().is_some(), "{connection:?}");
    connection
}

fn service(name: &str, number: u16, target_port: u16) -> Service {
    Service::new("shop", name).cluster_ips(Addresses::cluster_ip(number)).port("", Protocol::Tcp, 80, target_port)
}

pub fn only_those_that_get_no_answer_are_reset(lab: &Lab, mode: &str) {
    let scene = Scene::new(lab);
    let to = |number| Probe::new(&scene.client, Protocol::Tcp, (Addresses::cluster_ip(number).v4, 80));
    let opted_out = service("opted-out", 3, POD_PORT).annotation("portolan/failover", "false");
    let [deleted, listed, alive, stalled] =
        [("deleted", 4, POD_PORT), ("listed", 5, POD_PORT), ("alive", 6, POD_PORT), ("stalled", 7, 9000)]
            .map(|(name, number, port)| service(name, number, port));
    [&web(), &opted_out, &deleted, &listed].into_iter().for_each(|service| scene.serve(service, &[&scene.b]));
    [&alive, &stalled].into_iter().for_each(|service| scene.serve(service, &[&scene.c]));
    let _daemon = scene.start(mode);

    // IPVS ends the connections of a deleted Service by itself.
    let stuck: Vec<_> = scene.every_way().into_iter().chain((mode != "ipvs").then(|| to(4))).map(open).collect();
    let count = stuck.len() as u64;
    let [mut idle, mut alive_one] = [scene.probe(), to(6)].map(open);
    let left_alone = [to(3), to(5)].map(open);
    let (mut writer, mut reader) = stall(&scene, mode);

    scene.b.fail(Fault::Blackout);
    thread::scope(|scope| {
        let ask = |mut connection: Connection| scope.spawn(move || (connection.ask(), format!("{connection:?}")));
        let (stuck, left_alone) = (Vec::from_iter(stuck.into_iter().map(ask)), left_alone.map(ask));
        [&web(), &opted_out, &alive, &stalled].into_iter().for_each(|service| scene.serve(service, &[&scene.a]));
        scene.cluster.delete(&deleted);
        let left = Instant::now();
        wait_for("the resets", || {
            assert_eq!(alive_one.ask().backend(), Some("c"));
            stuck.iter().position(|asking| !asking.is_finished()).map_or(Ok(()), Err)
        });
        println!("the last reset came {:?} after the backend had left", left.elapsed());
        stuck.into_iter().map(|it| it.join().unwrap()).for_each(|(outcome, it)| assert_eq!(outcome, RESET, "{it}"));

        scene.b.recover();
        for (outcome, connection) in left_alone.map(|asking| asking.join().unwrap()) {
            assert_eq!(outcome.backend(), Some("b"), "{connection}");
        }
    });
    assert_eq!(idle.ask().backend(), Some("b"));
    thread::scope(|scope| {
        scope.spawn(move || writer.write_all(b"!").unwrap());
        let mut bytes = std::io::BufReader::new(&mut reader).bytes();
        assert!(bytes.any(|byte| byte.unwrap() == b'!'));
    });
    wait_until("the metric", || scene.metric("portolan_stuck_connection_resets_total") == count);
}

#[test]
fn a_daemon_that_cannot_ask_says_so_and_resets_nothing() {
    sealed(|lab| {
        let (scene, stalled) = (Scene::new(lab), service("stalled", 7, 9000));
        scene.serve(&stalled, &[&scene.c]);
        let script = scene.node.path("without-net-raw");
        fs::write(
            &script,
            format!("#!/bin/sh\nexec setpriv --bounding-set=-net_raw --inh-caps=-all {BINARY} \"$@\"\n"),
        )
        .unwrap();
        fs::set_permissions(&script, fs::Permissions::from_mode(0o755)).unwrap();
        let daemon = Portolan::start(script, &scene.node, &scene.cluster, config("nftables", json!({})));
        let _connection = stall(&scene, "nftables");
        scene.serve(&stalled, &[&scene.a]);
        daemon.wait_for_log("NET_RAW");
        // The traffic is the clock: a reset would have come by its end.
        warm(vec![scene.probe()], 10).next(150);
        assert!(scene.ask(&["status"]).contains("NET_RAW"));
        assert_eq!(scene.metric("portolan_stuck_connection_resets_total"), 0);
    });
}

/// A connection whose server reads nothing. Like one that is short of memory, it even drops what it is sent, and only
/// acknowledges what came before. IPVS mode cannot ask such a server, so there it merely closes its window.
fn stall(scene: &Scene, mode: &str) -> (TcpStream, TcpStream) {
    let listener = scene.c.enter(|| TcpListener::bind((scene.c.addresses().v4, 9000))).unwrap();
    let mut writer = scene.client.enter(|| TcpStream::connect((Addresses::cluster_ip(7).v4, 80))).unwrap();
    let reader = listener.accept().unwrap().0;
    reader.set_read_timeout(Some(PATIENCE)).unwrap();
    writer.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
    if mode != "ipvs" {
        SockRef::from(&reader).set_recv_buffer_size(1).unwrap();
    }
    assert!((0..10_000).any(|_| writer.write(&[0; 1 << 14]).is_err()));
    writer.set_write_timeout(Some(PATIENCE)).unwrap();
    (writer, reader)
}
