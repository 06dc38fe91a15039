//! One client at its limit, and another that must not notice. Each has its own address on loopback.

use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use hickory_proto::op::{Message, ResponseCode};
use portolan_dnsd::{Limit, Source};
use serde_json::json;
use socket2::{Domain, Socket, Type};

use crate::cache::negative_answer;
use crate::fixture::{Fixture, PATIENCE, WEB, hosts, query, read, receive, wait_until, write};
use crate::upstream::{Upstream, answer};

const GREEDY: [u8; 4] = [127, 0, 0, 2];

fn greedy<T: From<Socket>>(dns: &Fixture, kind: Type) -> T {
    let socket = Socket::new(Domain::IPV4, kind, None).unwrap();
    socket.bind(&SocketAddr::from((GREEDY, 0)).into()).unwrap();
    socket.connect(&dns.address.into()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.into()
}

fn exchange(socket: &UdpSocket, name: &str) -> Message {
    socket.send(&query(name).to_vec().unwrap()).unwrap();
    receive(socket)
}

#[track_caller]
fn assert_only_the_greedy_one_is_held_back(dns: &Fixture, limit: Limit) {
    let named: Vec<_> = dns.server.held_back().into_iter().map(|it| (it.client, it.limit)).collect();
    assert_eq!(named, [(GREEDY.into(), limit)]);
}

fn is_flood(query: &Message) -> bool {
    !query.queries[0].name.to_string().starts_with("good")
}

#[test]
fn names_that_never_resolve_leave_room_for_another_client_even_if_the_upstream_seems_down() {
    // It ignores the probes too.
    let upstream = Upstream::start(|query| Vec::from_iter((!is_flood(query)).then(|| answer(query, [1], 60))));
    let dns = Fixture::start(json!({"upstreams": [upstream.address], "maxConcurrent": 100}));
    let (flood, mut round) = (greedy::<UdpSocket>(&dns, Type::DGRAM), 0);
    let mut flood_and_ask = |asks: bool| {
        round += 1;
        (0..30).for_each(|n| _ = flood.send(&query(&format!("n{round}-{n}.test")).to_vec().unwrap()).unwrap());
        assert!(!asks || hosts(&dns.ask(&format!("good{round}.test"))) == [1]);
    };
    (0..20).for_each(|_| flood_and_ask(true));
    wait_until("the upstream to seem down", || {
        flood_and_ask(false);
        dns.server.stats().upstreams[0].health == portolan_dnsd::Health::Down
    });
    (0..20).for_each(|_| flood_and_ask(true));
    assert_only_the_greedy_one_is_held_back(&dns, Limit::Waiting);
}

#[test]
fn a_flood_that_has_the_places_for_late_questions_costs_another_client_no_slow_answer() {
    let upstream = Upstream::start(|query| Vec::from_iter((!is_flood(query)).then(|| answer(query, [1], 60))));
    let upstream = upstream.delayed(Duration::from_millis(3500));
    let dns = Fixture::start(json!({"upstreams": [upstream.address], "maxConcurrent": 100}));
    let flood = greedy::<UdpSocket>(&dns, Type::DGRAM);
    (0..60).for_each(|number| _ = flood.send(&query(&format!("n{number}.test")).to_vec().unwrap()).unwrap());
    let clients: Vec<_> = (0..8).map(|number| dns.send(&query(&format!("good{number}.test")))).collect();
    assert!(clients.iter().all(|client| hosts(&receive(client)) == [1]));
}

#[test]
fn a_flood_of_denials_pushes_no_other_clients_name_out_of_the_cache() {
    let upstream =
        Upstream::start(|query| vec![if is_flood(query) { negative_answer(query) } else { answer(query, [1], 600) }]);
    let dns = Fixture::start(json!({"upstreams": [upstream.address], "cache": {"sizeMiB": 1, "maxTtl": "10m"}}));
    let ask_good = || (0..500).for_each(|number| assert_eq!(hosts(&dns.ask(&format!("good{number}.test"))), [1]));
    ask_good();
    let flood = greedy(&dns, Type::DGRAM);
    (0..6000).for_each(|number| drop(exchange(&flood, &format!("n{number}.test"))));
    assert!(dns.server.stats().cache_entries < 3000);
    ask_good();
    assert_eq!(dns.replies_from(Source::Cache), 500);
}

#[test]
fn the_client_with_most_connections_loses_one_however_idle_anothers_is() {
    let dns = Fixture::start(json!({"maxTcpConnections": 5}));
    let ask = |stream: &TcpStream| {
        write(stream, &query(WEB));
        read(stream).is_some()
    };
    let modest = dns.tcp();
    assert!(ask(&modest));
    let many: Vec<TcpStream> = (0..20).map(|_| greedy(&dns, Type::STREAM)).inspect(|it| assert!(ask(it))).collect();
    assert!(ask(&modest) && read(&many[0]).is_none());
    assert_only_the_greedy_one_is_held_back(&dns, Limit::Connections);
}

#[test]
fn a_client_beyond_its_rate_gets_servfail_and_a_query_that_waits_counts_once() {
    let upstream = Upstream::answering(1, 60);
    let dns =
        Fixture::start(json!({"upstreams": [upstream.address], "rateLimit": {"queriesPerSecond": 1, "burst": 5}}));
    let flood = greedy(&dns, Type::DGRAM);
    (0..5).for_each(|number| assert_eq!(hosts(&exchange(&flood, &format!("n{number}.test"))), [1]));
    wait_until("the limit", || exchange(&flood, WEB).response_code == ResponseCode::ServFail);
    assert_eq!(hosts(&dns.ask(WEB)), [20]);
    assert_only_the_greedy_one_is_held_back(&dns, Limit::Rate);
}
