//! Many queries, none lost. The times are printed and not checked, since a busy machine can stall any process.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use portolan_lab::dns::{self, Message, RecordType, ResponseCode};
use portolan_lab::{PATIENCE, json, sealed};

use crate::scene::{DNS, Scene, WEB, WEB_IPS, receive, socket};

#[test]
fn ten_thousand_pairs_of_a_and_aaaa_lose_no_race_in_conntrack() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let _daemon = scene.start(json!({}));
        let failed_inserts = || -> u64 {
            let counters = scene.node.run("conntrack", &["--stats"]);
            let failed = counters.split_whitespace().filter_map(|word| word.strip_prefix("insert_failed="));
            failed.map(|count| count.parse::<u64>().unwrap()).reduce(|a, b| a + b).unwrap()
        };
        let before = failed_inserts();
        let pair = [RecordType::A, RecordType::AAAA].map(|kind| dns::query(WEB, kind).to_vec().unwrap());
        let ask = |_| {
            let (socket, start) = (socket(), Instant::now());
            pair.iter().for_each(|query| _ = socket.send(query).unwrap());
            let found = [(); 2].map(|()| dns::addresses(&receive(&socket).unwrap()).pop_first().unwrap());
            assert_eq!(found, [WEB_IPS.v4, WEB_IPS.v6]);
            start.elapsed()
        };
        println!("the slowest pair took {:?}", scene.pod.enter(|| (0..10_000).map(ask).max().unwrap()));
        assert_eq!(failed_inserts(), before);
    });
}

#[test]
fn a_flood_for_a_silent_upstream_and_idle_connections_leave_cluster_names_and_memory_alone() {
    const NAMES: usize = 100_000;
    const BURST: usize = 100;
    const CONNECTION_LIMIT: usize = 1000;
    sealed(|lab| {
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
        let scene = Scene::new(lab);
        let daemon = scene.start(json!({}));
        lab.upstream().set_silent(true);
        let idle = daemon.kibibytes("RssAnon");

        let (mut slowest, mut peak, mut failed) = ([Duration::ZERO; 2], 0, 0);
        scene.pod.enter(|| {
            let mut connections: Vec<_> = (0..CONNECTION_LIMIT).map(|_| ask_over_tcp()).collect();
            println!("data grew from {idle} to {} KiB with the connections", daemon.kibibytes("RssAnon"));
            let (flood, client) = (socket(), socket());
            flood.set_nonblocking(true).unwrap();
            let (web, mut outside) =
                [WEB, "000000.flood.test"].map(|name| dns::query(name, RecordType::A).to_vec().unwrap()).into();
            for burst in 0..NAMES / BURST {
                for number in burst * BURST..(burst + 1) * BURST {
                    outside[13..19].copy_from_slice(format!("{number:06}").as_bytes());
                    flood.send(&outside).unwrap();
                }
                let start = Instant::now();
                client.send(&web).unwrap();
                assert_eq!(dns::addresses(&receive(&client).unwrap()), [WEB_IPS.v4].into());
                let middle = Instant::now();
                // Each new connection stays open, so the daemon is at its limit throughout.
                connections.push(ask_over_tcp());
                slowest = [slowest[0].max(middle - start), slowest[1].max(middle.elapsed())];

                let mut reply = [0; 512];
                while flood.recv(&mut reply).is_ok() {
                    assert_eq!(reply[3] & 0xf, ResponseCode::ServFail.low(), "overload is never REFUSED");
                    failed += 1;
                }
                peak = peak.max(daemon.kibibytes("RssAnon"));
            }
            let open = connections.iter().filter(|connection| is_open(connection)).count();
            println!("{open} connections are open, and {failed} of the names have failed so far");
            assert!((1..=CONNECTION_LIMIT).contains(&open) && failed > NAMES / 2);
        });
        println!("the slowest cluster query took {:?} over UDP, and {:?} over TCP", slowest[0], slowest[1]);
        println!("data grew to {peak} KiB in the flood. With code, the peak was {} KiB", daemon.kibibytes("VmHWM"));
        // The code of a debug build is many times that of a release, which has less than 16 MiB.
        assert!(peak < (64 - 16) << 10);
    });
}

fn ask_over_tcp() -> TcpStream {
    let mut stream = TcpStream::connect((DNS.v4, 53)).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let query = dns::query(WEB, RecordType::A).to_vec().unwrap();
    stream.write_all(&[&[0, query.len() as u8], &*query].concat()).unwrap();
    let mut len = [0; 2];
    stream.read_exact(&mut len).unwrap();
    let mut reply = vec![0; u16::from_be_bytes(len).into()];
    stream.read_exact(&mut reply).unwrap();
    assert_eq!(dns::addresses(&Message::from_vec(&reply).unwrap()), [WEB_IPS.v4].into());
    stream
}

fn is_open(stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    stream.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}
