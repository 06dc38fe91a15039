//! Seeded random packets, well formed and damaged, against hickory.

use std::cell::RefCell;

use hickory_proto::op::{Edns, Message, Query};
use hickory_proto::rr::rdata::opt::EdnsOption;
use hickory_proto::rr::rdata::{A, CNAME, MX, NS, SOA, SRV, TXT};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::oracle::Oracle;

fn run(packets: impl Strategy<Value = Vec<u8>>, check: fn(&mut Oracle, &[u8])) {
    let config = Config { cases: 2000, rng_seed: RngSeed::Fixed(53), failure_persistence: None, ..Config::default() };
    let oracle = RefCell::new(Oracle::new());
    let outcome = TestRunner::new(config).run(&packets, |packet| {
        check(&mut oracle.borrow_mut(), &packet);
        Ok(())
    });
    outcome.unwrap();
}

fn names() -> impl Strategy<Value = Name> {
    let fronts = ["", "", "", "zoo-0.", "10-244-1-3.", "_http._tcp.", "_peer._tcp.", "_tcp.", "2.", "a.b.c."];
    let services = ["web", "zoo", "big", "idle", "alias", "dangling", "circle", "db", "x"];
    let others = ["cluster.local", "shop.pod.cluster.local", "1.244.10.in-addr.arpa", "zoo.old.test", "preview.test"];
    let ends = prop_oneof![
        3 => select(services.to_vec()).prop_map(|service| format!("{service}.shop.svc.cluster.local")),
        1 => select(others.to_vec()).prop_map(str::to_owned),
    ];
    (select(fronts.to_vec()), ends, prop_oneof![Just(0), any::<u64>()]).prop_map(|(front, end, capitals)| {
        let case =
            |(at, letter): (usize, char)| if capitals >> at & 1 == 1 { letter.to_ascii_uppercase() } else { letter };
        Name::from_ascii(format!("{front}{end}.").char_indices().map(case).collect::<String>()).unwrap()
    })
}

fn queries() -> impl Strategy<Value = Vec<u8>> {
    let kinds = prop_oneof![9 => select(vec![1, 1, 1, 28, 33, 12, 5, 2, 6, 16, 255]), 1 => any::<u16>()];
    let options = vec((select(vec![10, 12, 65001]), vec(any::<u8>(), 0..12)), 0..3);
    let edns = proptest::option::of((0..5000u16, any::<bool>(), options));
    (names(), kinds, any::<(u16, bool, bool)>(), edns).prop_map(|(name, kind, (id, recursion, unchecked), edns)| {
        let mut query = Message::query();
        (query.metadata.id, query.metadata.recursion_desired, query.metadata.checking_disabled) =
            (id, recursion, unchecked);
        query.add_query(Query::query(name, kind.into()));
        if let Some((size, dnssec_ok, options)) = edns {
            let edns = query.edns.insert(Edns::new()).set_max_payload(size).set_dnssec_ok(dnssec_ok);
            options.into_iter().for_each(|(code, data)| edns.options_mut().insert(EdnsOption::Unknown(code, data)));
        }
        query.to_vec().unwrap()
    })
}

/// So few that records often have to do with each other.
fn external_names() -> impl Strategy<Value = Name> {
    let all = vec!["a.test.", "A.Test.", "b.test.", "c.b.test.", "test.", "web.shop.svc.cluster.local."];
    select(all).prop_map(|name| Name::from_ascii(name).unwrap())
}

fn records() -> impl Strategy<Value = Record> {
    (external_names(), external_names(), 0..10, any::<u32>()).prop_map(|(owner, name, kind, number)| {
        let data = match kind {
            0 | 6 | 7 => RData::CNAME(CNAME(name)),
            1 => RData::NS(NS(name)),
            2 => RData::MX(MX::new(10, name)),
            3 => RData::SRV(SRV::new(1, 2, 3, name)),
            4 => RData::SOA(SOA::new(name, owner.clone(), 1, 2, 3, 4, number)),
            5 => RData::TXT(TXT::try_new(name.iter()).unwrap()),
            _ => RData::A(A(number.into())),
        };
        Record::from_rdata(owner, number, data)
    })
}

fn upstream_replies() -> impl Strategy<Value = Vec<u8>> {
    (external_names(), vec(records(), 0..8), vec(records(), 0..2)).prop_map(|(name, answers, authorities)| {
        let mut reply = Message::query().into_response();
        reply.add_query(Query::query(name, RecordType::A)).add_answers(answers).add_authorities(authorities);
        reply.to_vec().unwrap()
    })
}

/// With some bytes overwritten, and perhaps cut short or extended.
fn damaged(packets: impl Strategy<Value = Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let bytes = prop_oneof![select(vec![0, 1, 12, 0x40, 0xc0]), any::<u8>()];
    let length = proptest::option::weighted(0.2, 0..100usize);
    (packets, vec((any::<Index>(), bytes), 0..3), length).prop_map(|(mut packet, changes, length)| {
        changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut packet) = byte);
        packet.resize(length.unwrap_or(packet.len()), 0);
        packet
    })
}

#[test]
fn the_fast_path_answers_as_hickory_encodes_it() {
    run(queries(), Oracle::check_query);
}

#[test]
fn a_damaged_query_is_read_as_hickory_reads_it() {
    run(damaged(queries()), Oracle::check_query);
}

#[test]
fn an_upstreams_records_reach_the_client_as_hickory_reads_them() {
    run(damaged(upstream_replies()), Oracle::check_upstream_reply);
}
