use std::io::Write;
use std::net::{Shutdown, TcpListener, UdpSocket};
use std::time::Duration;

use futures_util::FutureExt;
use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::rdata::TXT;
use hickory_proto::rr::{RData, Record, RecordType};
use portolan_common::cache::SharedView;
use portolan_dnsd::{Outcome, QueryCount, Transport};
use serde_json::json;

use crate::fixture::{Fixture, WEB, cluster, config, hosts, query, read, receive, wait_until, write};
use crate::upstream::{Upstream, failure};

#[test]
fn each_datagram_of_a_burst_gets_its_own_reply_or_none() {
    let dns = Fixture::start(json!({}));
    let (client, mut query) = (dns.udp(), query(WEB));
    for id in 0..60 {
        query.metadata.id = id;
        let bytes = query.to_vec().unwrap();
        for packet in [&query.clone().into_response().to_vec().unwrap(), &bytes[..5], &bytes] {
            client.send(packet).unwrap();
        }
    }
    client.send(&[query.to_vec().unwrap(), vec![0; 3000]].concat()).unwrap();
    for id in 0..60 {
        let reply = receive(&client);
        assert_eq!((reply.id, hosts(&reply)), (id, vec![20]));
    }
    assert_eq!(receive(&client).response_code, ResponseCode::FormErr);
    let answered = QueryCount { transport: Transport::Udp, query_type: "A", outcome: Outcome::Answered, count: 60 };
    assert_eq!(dns.server.stats().queries[0], answered);
}

#[test]
fn a_slow_name_holds_up_no_other_on_its_connection() {
    let dns = Fixture::start(json!({"upstreams": [Upstream::silent().address]}));
    let stream = dns.tcp();
    write(&stream, &query("slow.test"));
    (0..200).for_each(|_| write(&stream, &query(WEB)));
    stream.shutdown(Shutdown::Write).unwrap();
    (0..200).for_each(|_| assert_eq!(hosts(&read(&stream).unwrap()), [20]));
    assert_eq!(read(&stream).unwrap().response_code, ResponseCode::ServFail);
    assert!(read(&stream).is_none());
}

#[test]
fn a_long_pipeline_of_external_names_is_answered_in_full() {
    let dns = Fixture::start(json!({"upstreams": [Upstream::answering(1, 60).address]}));
    let stream = dns.tcp();
    (0..300).for_each(|number| write(&stream, &query(&format!("n{number}.test"))));
    (0..300).for_each(|_| assert_eq!(hosts(&read(&stream).unwrap()), [1]));
}

#[test]
fn at_the_limit_the_idlest_connection_makes_room() {
    let dns = Fixture::start(json!({"maxTcpConnections": 2}));
    let is_served = |stream| {
        write(stream, &query(WEB));
        read(stream).is_some()
    };
    let (busy, idle) = (dns.tcp(), dns.tcp());
    assert!(is_served(&idle) && is_served(&busy));
    let new = dns.tcp();
    assert!(is_served(&new) && read(&idle).is_none() && is_served(&busy));
    assert_eq!(dns.server.stats().tcp_evictions, 1);
}

#[test]
fn a_connection_ends_on_an_overlong_query_or_after_an_unfinished_one() {
    let dns = Fixture::start(json!({}));
    let (mut unfinished, mut overlong) = (dns.tcp(), dns.tcp());
    unfinished.write_all(&[0, 30, 1]).unwrap();
    overlong.write_all(&[255, 255]).unwrap();
    assert!(read(&overlong).is_none());
    wait_until("only the other to be open", || dns.server.stats().tcp_connections == 1);
    assert!(read(&unfinished).is_none());
}

#[test]
fn a_cluster_query_is_held_until_the_view_syncs() {
    let view = SharedView::default();
    let dns = Fixture::with_view(json!({"forward": false}), view.clone());
    assert_eq!(dns.ask(WEB).response_code, ResponseCode::ServFail);
    let client = dns.send(&query(WEB));
    // Datagrams are read in order, so after this reply the first query is being held.
    dns.ask("a.test");
    view.publish(cluster());
    assert_eq!(hosts(&receive(&client)), [20]);
}

#[tokio::test]
async fn dropping_answers_what_was_taken_and_then_closes_the_sockets() {
    let upstream = Upstream::silent();
    let mut dns = Fixture::start(json!({"upstreams": [upstream.address]}));
    let (stream, waiting) = (dns.tcp(), dns.send(&query("slow.test")));
    wait_until("both to be taken", || !upstream.asked().is_empty() && dns.server.stats().tcp_connections == 1);
    dns.serving = None;
    write(&stream, &query(WEB));
    assert_eq!(hosts(&read(&stream).unwrap()), [20]);
    assert_eq!(receive(&waiting).response_code, ResponseCode::ServFail);
    drop(stream);
    wait_until("the ports to be free", || {
        UdpSocket::bind(dns.address).is_ok() && TcpListener::bind(dns.address).is_ok()
    });
    assert!(dns.server.is_alive());
}

#[test]
fn new_settings_lose_no_query_and_bad_ones_change_nothing() {
    let with_host = |host: u8| json!({"hosts": {"a.test": [format!("192.0.2.{host}")]}});
    let dns = Fixture::start(with_host(0));
    for host in 1..50 {
        let under_way = dns.send(&query("a.test"));
        dns.server.reconfigure(&config(with_host(host))).unwrap();
        assert_eq!((hosts(&receive(&under_way)).len(), hosts(&dns.ask("a.test"))), (1, vec![host]));
    }
    let error = dns.server.reconfigure(&config(json!({"upstreams": ["tls://127.0.0.1:1"], "caFile": "/dev/null"})));
    assert!(error.unwrap_err().to_string().starts_with("dns.caFile: no certificate"));
    assert_eq!(hosts(&dns.ask("a.test")), [49]);
}

#[test]
fn the_hosts_file_is_followed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("hosts");
    let dns = Fixture::start(json!({"hostsFile": path, "forward": false}));
    for host in [1, 22] {
        std::fs::write(&path, format!("\u{feff}192.0.2.{host} a.test\r\n")).unwrap();
        wait_until("the new address", || hosts(&dns.ask("a.test")) == [host]);
    }
}

#[test]
fn a_tcp_client_that_reads_late_gets_all_its_replies() {
    let big = |query: &Message| {
        let mut reply = failure(query, ResponseCode::NoError);
        let text = RData::TXT(TXT::try_new(std::iter::repeat_n([b'x'; 255], 200)).unwrap());
        reply.add_answer(Record::from_rdata(query.queries[0].name.clone(), 60, text));
        vec![reply]
    };
    let dns = Fixture::start(json!({"upstreams": [Upstream::start(big).address]}));
    let stream = dns.tcp();
    for number in 0..200 {
        let mut query = query(&format!("n{}.test", number % 50));
        query.queries[0].query_type = RecordType::TXT;
        write(&stream, &query);
    }
    // Nothing is read until the daemon has had no query for longer than an idle connection lives.
    std::thread::sleep(Duration::from_secs(11));
    (0..200).for_each(|_| assert_eq!(read(&stream).unwrap().answers.len(), 1));
}

#[tokio::test]
async fn the_server_is_finished_once_the_queries_that_it_took_are_answered() {
    let upstream = Upstream::answering(1, 60).delayed(Duration::from_secs(1));
    let dns = Fixture::start(json!({"upstreams": [upstream.address]}));
    let (stream, socket) = (dns.tcp(), dns.send(&query("udp.test")));
    write(&stream, &query("tcp.test"));
    wait_until("both to be taken", || upstream.names().len() == 2);
    dns.server.finished().await;
    drop(dns);
    assert_eq!([receive(&socket), read(&stream).unwrap()].map(|reply| hosts(&reply)), [[1], [1]]);
}

#[test]
fn a_file_that_hangs_holds_up_no_external_name() {
    let folder = tempfile::tempdir().unwrap();
    let (path, pipe) = (folder.path().join("hosts"), folder.path().join("pipe"));
    let dns = Fixture::start(json!({"hostsFile": path, "upstreams": [Upstream::answering(1, 60).address]}));
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    std::fs::rename(pipe, &path).unwrap();
    // This returns once the server has opened the other end, which it then reads for as long as ours is open.
    let _writer = std::fs::File::options().write(true).open(&path).unwrap();
    assert_eq!(hosts(&dns.ask("a.test")), [1]);
}

#[tokio::test]
async fn the_server_is_not_finished_before_a_new_connection_has_had_its_first_answer() {
    let dns = Fixture::start(json!({}));
    let stream = dns.tcp();
    wait_until("it to be accepted", || dns.server.stats().tcp_connections == 1);
    assert!(dns.server.finished().now_or_never().is_none());
    write(&stream, &query(WEB));
    dns.server.finished().await;
    drop(dns);
    assert_eq!(read(&stream).unwrap().answers.len(), 1);
}
