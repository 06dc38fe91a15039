use hickory_proto::op::{Edns, Message, ResponseCode};
use hickory_proto::rr::rdata::{NS, SOA};
use hickory_proto::rr::{Name, RData, Record};
use portolan_dnsd::Source;
use serde_json::json;

use crate::fixture::{Fixture, config, hosts, query, receive, wait_until};
use crate::upstream::{Upstream, answer, failure};

pub fn negative_answer(query: &Message) -> Message {
    let mut reply = failure(query, ResponseCode::NXDomain);
    let soa = SOA::new(Name::root(), Name::root(), 1, 1, 1, 1, 20);
    reply.add_authority(Record::from_rdata(Name::root(), 900, RData::SOA(soa)));
    reply
}

#[test]
fn answers_are_cached_in_any_case_with_their_ttl_cut() {
    let upstream = Upstream::answering(1, 900);
    let dns = Fixture::start(json!({"upstreams": [upstream.address]}));
    assert_eq!(dns.ask("a.test").answers[0].ttl, 30);
    let hit = dns.ask("A.tEst");
    assert_eq!((hit.answers[0].name.to_string(), hit.authoritative), ("A.tEst.".into(), false));
    assert_eq!(dns.replies_from(Source::Cache), 1);
    wait_until("the TTL to count down", || dns.ask("a.test").answers[0].ttl < 30);
}

#[test]
fn negative_answers_are_cached_for_as_long_as_their_soa_says() {
    let upstream = Upstream::start(|query| vec![negative_answer(query)]);
    let dns = Fixture::start(json!({"upstreams": [upstream.address]}));
    assert_eq!(dns.ask("a.test").authorities[0].ttl, 20);
    assert_eq!((dns.ask("a.test").response_code, dns.replies_from(Source::Cache)), (ResponseCode::NXDomain, 1));
}

#[test]
fn dnssec_flags_keep_answers_apart() {
    let upstream = Upstream::start(|query| {
        let dnssec_ok = query.edns.as_ref().is_some_and(|edns| edns.flags().dnssec_ok);
        let mut reply = answer(query, [2 * u8::from(dnssec_ok) + u8::from(query.checking_disabled)], 60);
        reply.metadata.authentic_data = true;
        vec![reply]
    });
    let dns = Fixture::start(json!({"upstreams": [upstream.address]}));
    for flags in [0, 1, 2, 3, 0, 1, 2, 3] {
        let mut query = query("a.test");
        query.metadata.checking_disabled = flags & 1 != 0;
        query.edns.insert(Edns::new()).set_dnssec_ok(flags & 2 != 0);
        let reply = receive(&dns.send(&query));
        assert_eq!((hosts(&reply), reply.authentic_data), (vec![flags], flags & 2 != 0));
    }
    assert_eq!(dns.replies_from(Source::Cache), 4);
}

#[test]
fn a_name_in_use_is_fetched_again_before_it_expires() {
    let dns = Fixture::start(json!({"upstreams": [Upstream::answering(1, 2).address]}));
    wait_until("a prefetch", || hosts(&dns.ask("a.test")) == [1] && dns.server.stats().refreshes > 0);
    assert_eq!(dns.replies_from(Source::Stale), 0);
}

#[test]
fn an_expired_answer_is_served_only_while_upstreams_fail() {
    let upstream = Upstream::answering(1, 1);
    let dns = Fixture::start(json!({"upstreams": [upstream.address]}));
    let strict = Fixture::start(json!({"upstreams": [upstream.address], "cache": {"serveStale": "0s"}}));
    assert_eq!([&dns, &strict].map(|dns| hosts(&dns.ask("a.test"))), [[1], [1]]);
    upstream.rewrite(|query| vec![failure(query, ResponseCode::ServFail)]);
    wait_until("the answer to expire", || strict.ask("a.test").response_code == ResponseCode::ServFail);
    assert_eq!((hosts(&dns.ask("a.test")), dns.replies_from(Source::Stale)), (vec![1], 1));
    upstream.rewrite(|query| vec![answer(query, [2], 1)]);
    wait_until("the new answer", || hosts(&dns.ask("a.test")) == [2]);
}

#[test]
fn the_cache_is_bounded_in_bytes() {
    let upstream = Upstream::start(|query| vec![answer(query, 0..60, 60)]);
    let dns = Fixture::start(json!({"upstreams": [upstream.address], "cache": {"sizeMiB": 1}}));
    (0..900).for_each(|number| assert!(dns.ask(&format!("n{number}.test")).truncation));
    let stats = dns.server.stats();
    assert!(stats.cache_bytes <= 1 << 20 && (300..900).contains(&stats.cache_entries), "{stats:?}");
}

#[test]
fn the_cache_survives_new_settings_unless_the_upstreams_change() {
    let [old, new] = [1, 2].map(|host| Upstream::answering(host, 60));
    let dns = Fixture::start(json!({"upstreams": [old.address]}));
    dns.ask("a.test");
    dns.server.reconfigure(&config(json!({"upstreams": [old.address], "ttl": "9s"}))).unwrap();
    assert_eq!((hosts(&dns.ask("a.test")), dns.replies_from(Source::Cache)), (vec![1], 1));
    dns.server.reconfigure(&config(json!({"upstreams": [new.address]}))).unwrap();
    assert_eq!(hosts(&dns.ask("a.test")), [2]);
}

#[test]
fn only_the_additional_records_that_the_answer_names_pass_and_none_outlives_its_ttl() {
    let upstream = Upstream::start(|query| {
        let name = |text| Name::from_ascii(text).unwrap();
        let address = |owner, ttl| Record::from_rdata(name(owner), ttl, RData::A("192.0.2.1".parse().unwrap()));
        let server = |zone| Record::from_rdata(name(zone), 60, RData::NS(NS(name("ns.test."))));
        let mut reply = answer(query, [1], 60);
        reply.add_authorities([server("test."), server("bank.")]);
        reply.add_additionals([address("ns.test.", 0), address("www.bank.", 60)]);
        vec![reply]
    });
    let dns = Fixture::start(json!({"upstreams": [upstream.address]}));
    let first = dns.ask("a.test");
    let records: Vec<_> = first.all_sections().map(|record| format!("{} {}", record.name, record.ttl)).collect();
    assert_eq!(records, ["a.test. 30", "test. 30", "ns.test. 0"]);
    assert_eq!((hosts(&dns.ask("a.test")), dns.replies_from(Source::Cache)), (vec![1], 1));
}

#[test]
fn the_longest_zone_with_settings_of_its_own_says_how_a_name_is_cached() {
    let zones = json!([{"zone": "brief.test", "maxTtl": "7s"}, {"zone": "off.brief.test", "enabled": false}]);
    let upstream = Upstream::answering(1, 900);
    let dns = Fixture::start(json!({"upstreams": [upstream.address], "cache": {"zones": zones}}));
    let names = ["a.test", "a.Brief.test", "a.off.brief.test"];
    assert_eq!(names.map(|name| dns.ask(name).answers[0].ttl), [30, 7, 30]);
    names.iter().for_each(|name| drop(dns.ask(name)));
    assert_eq!((dns.replies_from(Source::Cache), upstream.asked().len()), (2, 4));
}
