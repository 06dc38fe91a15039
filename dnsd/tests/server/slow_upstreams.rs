//! Upstreams that are slow, lose queries, or have connections that are of little use.

use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::RecordType;
use parking_lot::{Condvar, Mutex};
use portolan_common::model::Watched;
use portolan_dnsd::Source;
use serde_json::json;

use crate::fixture::{Fixture, PATIENCE, bind, hosts, own_pod, query, read, receive, wait_until, write};
use crate::upstream::{Upstream, answer};

/// A daemon whose upstream gives each connection, with its number, to `converse`.
fn over_tcp(converse: impl Fn(usize, &TcpStream) + Send + Sync + 'static) -> Fixture {
    let (listener, converse) = (bind().1, Arc::new(converse));
    let address: SocketAddr = listener.local_addr().unwrap();
    thread::spawn(move || {
        for (number, stream) in listener.incoming().enumerate() {
            let converse = converse.clone();
            thread::spawn(move || converse(number, &stream.unwrap()));
        }
    });
    Fixture::start(json!({"upstreams": [format!("tcp://{address}")]}))
}

fn queries(stream: &TcpStream) -> impl Iterator<Item = Message> {
    std::iter::from_fn(|| read(stream))
}

#[track_caller]
fn assert_all_resolve(dns: &Fixture, stem: &str, count: usize) {
    let clients: Vec<_> = (0..count).map(|number| dns.send(&query(&format!("{stem}{number}.test")))).collect();
    assert_eq!(clients.iter().filter(|client| hosts(&receive(client)) == [1]).count(), count);
}

#[test]
fn the_second_try_gets_an_answer_that_was_too_slow_for_the_first() {
    // It waits until the answer has come. One with a TTL of 0 is in no cache then.
    let waits_and_ttls = [(false, 60), (true, 60), (true, 0)];
    thread::scope(|scope| {
        for (waits, ttl) in waits_and_ttls {
            scope.spawn(move || {
                let upstream = Upstream::answering(1, ttl).delayed(Duration::from_millis(4900));
                let dns = Fixture::start(json!({"upstreams": [upstream.address]}));
                assert_eq!(dns.ask("a.test").response_code, ResponseCode::ServFail);
                wait_until("the answer", || !waits || dns.server.stats().upstreams[0].replies > 0);
                assert_eq!(hosts(&dns.ask("a.test")), [1]);
            });
        }
    });
}

#[test]
fn the_second_try_asks_again_in_case_both_queries_were_lost() {
    let upstream = Upstream::silent();
    let dns = Fixture::start(json!({"upstreams": [upstream.address]}));
    assert_eq!(dns.ask("a.test").response_code, ResponseCode::ServFail);
    upstream.rewrite(|query| vec![answer(query, [1], 60)]);
    assert_eq!(hosts(&dns.ask("a.test")), [1]);
}

#[test]
fn a_name_that_times_out_fails_at_once_for_a_while() {
    let upstream = Upstream::start(|query| {
        if query.queries[0].query_type == RecordType::A { Vec::new() } else { vec![answer(query, [], 0)] }
    });
    let dns = Fixture::start(json!({"upstreams": [upstream.address]}));
    wait_until("the failure to be cached", || {
        assert_eq!(dns.ask("a.test").response_code, ResponseCode::ServFail);
        dns.replies_from(Source::Cache) > 0
    });
    assert_eq!(upstream.asked().len(), 3);
    upstream.rewrite(|query| vec![answer(query, [1], 60)]);
    wait_until("it to be asked again", || hosts(&dns.ask("a.test")) == [1]);
}

#[test]
fn an_upstream_that_drops_edns_is_soon_asked_without() {
    let upstream = Upstream::start(|query| query.edns.is_none().then(|| answer(query, [1], 60)).into_iter().collect());
    let dns = Fixture::start(json!({"upstreams": [upstream.address]}));
    (0..10).for_each(|number| assert_eq!(hosts(&dns.ask(&format!("n{number}.test"))), [1]));
    assert_eq!(upstream.asked().iter().filter(|asked| asked.query.edns.is_some()).count(), 2);
}

#[test]
fn lost_datagrams_cost_no_large_answer_where_tcp_is_closed() {
    for lost in 1..=2 {
        let (udp, tcp) = bind();
        drop(tcp);
        let dns = Fixture::start(json!({"upstreams": [udp.local_addr().unwrap()]}));
        thread::spawn(move || {
            let (mut buffer, mut to_lose) = ([0; 512], lost);
            while let Ok((len, client)) = udp.recv_from(&mut buffer) {
                let query = Message::from_vec(&buffer[..len]).unwrap();
                if query.edns.is_some() && to_lose > 0 {
                    to_lose -= 1;
                    continue;
                }
                let is_large = query.queries[0].name.to_string().starts_with("large");
                let reply = answer(&query, 1..=if is_large { 40 } else { 1 }, 60);
                let reply = if is_large && query.edns.is_none() { reply.truncate() } else { reply };
                udp.send_to(&reply.to_vec().unwrap(), client).unwrap();
            }
        });
        (0..lost).for_each(|number| assert_eq!(hosts(&dns.ask(&format!("n{number}.test"))), [1]));
        let client = dns.tcp();
        write(&client, &query("large.test"));
        assert_eq!(hosts(&read(&client).unwrap()).len(), 40, "after {lost} lost");
    }
}

#[test]
fn an_upstream_that_answers_in_order_works_on_many_names_at_once() {
    // It answers nothing until it has read 16 queries, and reads only one at a time from each connection.
    let read_so_far = Arc::new((Mutex::new(0), Condvar::new()));
    let dns = over_tcp(move |_, stream| {
        for query in queries(stream) {
            let mut count = read_so_far.0.lock();
            *count += 1;
            read_so_far.1.notify_all();
            read_so_far.1.wait_while_for(&mut count, |count| *count < 16, PATIENCE);
            write(stream, &answer(&query, [1], 60));
        }
    });
    assert_all_resolve(&dns, "n", 24);
}

#[test]
fn connections_that_die_in_silence_are_replaced_together() {
    let (opened, alive_from, swallowed) = [0; 3].map(|start| Arc::new(AtomicUsize::new(start))).into();
    let counters = [&opened, &alive_from, &swallowed].map(Arc::<AtomicUsize>::clone);
    let dns = over_tcp(move |number, stream| {
        let [opened, alive_from, swallowed] = &counters;
        opened.fetch_max(number + 1, SeqCst);
        for query in queries(stream) {
            if number < alive_from.load(SeqCst) {
                swallowed.fetch_add(usize::from(query.queries[0].query_type == RecordType::A), SeqCst);
            } else {
                wait_until("several connections", || opened.load(SeqCst) >= 8);
                write(stream, &answer(&query, [1], 60));
            }
        }
    });
    assert_all_resolve(&dns, "before", 8);
    alive_from.store(opened.load(SeqCst), SeqCst);
    (0..8).for_each(|number| assert_eq!(hosts(&dns.ask(&format!("after{number}.test"))), [1]));
    assert_eq!(swallowed.load(SeqCst), 1);
}

#[test]
fn an_upstream_that_takes_one_query_on_each_connection_answers_a_burst() {
    let dns = over_tcp(|_, stream| {
        queries(stream).take(1).for_each(|query| write(stream, &answer(&query, [1], 60)));
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        queries(stream).for_each(drop);
    });
    assert_all_resolve(&dns, "n", 150);
}

#[test]
fn an_upstream_that_takes_one_connection_answers_a_burst_whichever_it_takes() {
    for taken in [0, 8] {
        let dns = over_tcp(move |number, stream| {
            if number != taken {
                // One after the other, so that a query can be lost on each.
                return thread::sleep(Duration::from_millis(20) * number.min(taken) as u32);
            }
            thread::sleep(Duration::from_millis(20) * taken as u32);
            for query in queries(stream) {
                thread::sleep(Duration::from_millis(10));
                write(stream, &answer(&query, [1], 60));
            }
        });
        assert_all_resolve(&dns, "n", 24);
    }
}

#[test]
fn connections_that_were_open_together_count_as_one_failure_on_a_retry_too() {
    let accepted = Arc::new(AtomicUsize::new(0));
    let (count, third_has_ended) = (accepted.clone(), AtomicBool::new(false));
    // The first query is lost on three connections, of which the second and third were open together.
    let dns = over_tcp(move |number, stream| {
        count.fetch_add(1, SeqCst);
        match number {
            0 => {}
            1 => wait_until("the last connection", || count.load(SeqCst) >= 4),
            2 => {
                queries(stream).take(2).for_each(drop);
                third_has_ended.store(true, SeqCst);
            }
            _ => {
                wait_until("the third connection's end", || third_has_ended.load(SeqCst));
                queries(stream).for_each(|query| write(stream, &answer(&query, [1], 60)));
            }
        }
    });
    let clients = [2, 3, 4].map(|connections| {
        let client = dns.send(&query(&format!("n{connections}.test")));
        wait_until("its connection", || accepted.load(SeqCst) >= connections);
        client
    });
    assert_eq!(clients.map(|client| hosts(&receive(&client))), [[1]; 3]);
}

#[test]
fn a_search_is_left_to_its_client_long_before_an_upstream_that_drops_one_family_times_out() {
    let upstream = Upstream::start(|query| {
        if query.queries[0].query_type == RecordType::AAAA { Vec::new() } else { vec![answer(query, [1], 60)] }
    });
    let dns = Fixture::start(json!({"upstreams": [upstream.address], "autopath": true, "nodeSearch": []}));
    dns.server.set_pods(Watched::current([own_pod().into()].into_iter().collect()));
    let mut for_ipv6 = query("a.test");
    for_ipv6.queries[0].query_type = RecordType::AAAA;
    let timing_out = dns.send(&for_ipv6);
    assert_eq!(dns.ask("a.test.shop.svc.cluster.local").response_code, ResponseCode::NXDomain);
    timing_out.set_nonblocking(true).unwrap();
    assert!(timing_out.recv(&mut [0; 512]).is_err(), "the search waited as long as a plain query");
}
