//! The walk through a search list, held against a model of what glibc and musl do by themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::rdata::{CNAME, SOA};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use portolan_common::cache::View;
use portolan_common::config::Config;
use portolan_common::model::{Pod, Watched};
use portolan_dnsd::Offline;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngAlgorithm, TestRng, TestRunner};

use crate::oracle::Oracle;

const CLIENT: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 244, 7, 7));
const SEARCH: [&str; 5] = ["shop.svc.cluster.local", "svc.cluster.local", "cluster.local", "corp.test", "lab.test"];
const NDOTS: usize = 5;
const BOTH: &[RecordType] = &[RecordType::A, RecordType::AAAA];

/// What the upstream has for a name. It denies all others.
#[derive(Clone, Copy, Debug)]
enum Entry {
    Has(&'static [RecordType]),
    AliasOf(&'static [RecordType]),
    DanglingAlias,
    Fails(ResponseCode),
    /// It gives this code for one family, and for the other an address or NXDOMAIN.
    Splits {
        family: RecordType,
        code: ResponseCode,
        has_other: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Library {
    Glibc,
    Musl,
}

struct Resolver<'a> {
    server: Offline,
    view: &'a View,
    upstream: BTreeMap<String, Entry>,
    asked: Vec<String>,
}

/// The addresses, and the name that has them.
type Outcome = BTreeSet<(String, IpAddr)>;

pub fn pod(address: IpAddr) -> Pod {
    Pod {
        namespace: "shop".into(),
        name: "client".into(),
        addresses: [address].into_iter().collect(),
        started: None,
        is_on_host_network: false,
        is_terminating: false,
        resolver: Default::default(),
    }
}

fn name(text: &str) -> Name {
    Name::from_ascii(format!("{text}.")).unwrap()
}

fn upstream_reply(query: &[u8], entries: &BTreeMap<String, Entry>) -> Option<Vec<u8>> {
    let mut reply = Message::from_vec(query).unwrap().into_response();
    let Query { name: asked, query_type, .. } = reply.queries[0].clone();
    let text = asked.to_string();
    let target = name(&format!("{text}cdn.test"));
    let entry = entries.get(text.trim_end_matches('.')).and_then(|entry| match *entry {
        Entry::Splits { family, code, .. } if family == query_type => Some(Entry::Fails(code)),
        Entry::Splits { has_other, .. } => has_other.then_some(Entry::Has(BOTH)),
        entry => Some(entry),
    });
    if let Some(Entry::AliasOf(_) | Entry::DanglingAlias) = entry {
        reply.add_answer(Record::from_rdata(asked.clone(), 60, RData::CNAME(CNAME(target.clone()))));
    }
    let (owner, kinds) = match entry {
        Some(Entry::Has(kinds)) => (asked, kinds),
        Some(Entry::AliasOf(kinds)) => (target, kinds),
        Some(Entry::Fails(code)) => {
            reply.metadata.response_code = code;
            return reply.to_vec().ok();
        }
        _ => {
            reply.metadata.response_code = ResponseCode::NXDomain;
            (asked, &[][..])
        }
    };
    if kinds.contains(&query_type) {
        let address = if query_type == RecordType::A { "192.0.2.1" } else { "2001:db8::1" };
        reply.add_answer(Record::from_rdata(owner, 60, address.parse::<IpAddr>().unwrap().into()));
    } else {
        let soa = SOA::new(Name::root(), Name::root(), 1, 1, 1, 1, 60);
        reply.add_authority(Record::from_rdata(Name::root(), 60, RData::SOA(soa)));
    }
    reply.to_vec().ok()
}

impl<'a> Resolver<'a> {
    fn new(view: &'a View, settings: &str, upstream: BTreeMap<String, Entry>) -> Self {
        let mut server = Offline::new(&Config::parse(&format!("dns: {{{settings}}}")).unwrap()).unwrap();
        server.set_pods(Watched::current([pod(CLIENT).into()].into_iter().collect()));
        Self { server, view, upstream, asked: Vec::new() }
    }

    fn ask(&mut self, text: &str, kind: RecordType) -> Message {
        let mut query = Message::query();
        query.add_query(Query::query(name(text), kind));
        self.asked.push(text.into());
        let upstream = |query: &[u8]| upstream_reply(query, &self.upstream);
        let reply = self.server.answer_client(self.view, &query.to_vec().unwrap(), CLIENT, upstream);
        Message::from_vec(reply.unwrap()).unwrap()
    }

    fn look_up(&mut self, library: Library, stem: &str, kinds: &[RecordType]) -> Outcome {
        let mut candidates: Vec<_> = SEARCH.iter().map(|suffix| format!("{stem}.{suffix}")).collect();
        match (stem.matches('.').count() >= NDOTS, library) {
            (false, _) => candidates.push(stem.into()),
            (true, Library::Glibc) => candidates.insert(0, stem.into()),
            (true, Library::Musl) => candidates = vec![stem.into()],
        }
        let mut skips_to_the_stem = false;
        for candidate in candidates {
            if skips_to_the_stem && candidate != stem {
                continue;
            }
            let replies: Vec<_> = kinds.iter().map(|kind| self.ask(&candidate, *kind)).collect();
            let any = |code| replies.iter().any(|reply| reply.response_code == code);
            let records =
                replies.iter().filter(|it| it.response_code == ResponseCode::NoError).flat_map(|it| &it.answers);
            let found = records.clone().filter_map(|it| Some((it.name.to_string(), it.data.ip_addr()?))).collect();
            match library {
                // Any record ends its search, even a CNAME with no address behind it.
                Library::Glibc if records.count() > 0 => return found,
                Library::Glibc => skips_to_the_stem |= any(ResponseCode::Refused) && candidate != stem,
                Library::Musl if any(ResponseCode::ServFail) || any(ResponseCode::Refused) => break,
                Library::Musl if any(ResponseCode::NXDomain) => {}
                Library::Musl => return found,
            }
        }
        Outcome::new()
    }
}

#[test]
fn each_resolver_reaches_what_it_would_have_reached_by_itself() {
    let stems = [
        "web",
        "web.shop",
        "web.shop.svc",
        "web.shop.svc.cluster.local",
        "kube-dns.kube-system",
        "kube-system.svc",
        "zoo-0.zoo",
        "zoo-9.zoo",
        "zoo-0.zoo.shop",
        "zoo-9.zoo.shop",
        "db.shop",
        "alias.shop",
        "none.shop",
        "www",
        "www.outside",
        "www.outside.test",
        "a.www.outside.test",
        "a.b.c.outside.test",
        "a.b.c.d.outside.test",
    ];
    let families = || select(vec![BOTH, &BOTH[..1], &BOTH[1..]]);
    let entry = prop_oneof![
        4 => families().prop_map(Entry::Has),
        1 => Just(Entry::Has(&[])),
        2 => families().prop_map(Entry::AliasOf),
        1 => Just(Entry::DanglingAlias),
        1 => select(vec![ResponseCode::ServFail, ResponseCode::Refused]).prop_map(Entry::Fails),
        2 => (select(BOTH), select(vec![ResponseCode::ServFail, ResponseCode::NXDomain]), any::<bool>())
            .prop_map(|(family, code, has_other)| Entry::Splits { family, code, has_other }),
    ];
    let rules = select(vec![
        "",
        "",
        "answers: [{zone: corp.test, result: nxdomain}]",
        "acl: [{action: block, zones: [corp.test]}]",
        "acl: [{action: filter, zones: [lab.test]}]",
        "rewrites: [{suffix: corp.test, to: lab.test}]",
        "dns64: {enabled: true, allowIPv4: true}",
    ]);
    let entries = prop::array::uniform4(prop::option::weighted(0.4, entry));
    let cases = (select(stems.to_vec()), entries, rules, families(), select(vec![Library::Glibc, Library::Musl]));

    let (view, shortened) = (Oracle::new().view, std::cell::Cell::new(0));
    let check = |(stem, entries, rule, kinds, library): (&str, [Option<Entry>; 4], &str, &[RecordType], Library)| {
        let names = [format!("{stem}.corp.test"), format!("{stem}.lab.test"), stem.into(), "db.test".into()];
        let upstream: BTreeMap<_, _> =
            names.into_iter().zip(entries).filter_map(|(name, it)| Some((name, it?))).collect();
        let [(alone, queries_alone), (helped, queries)] = [false, true].map(|autopath| {
            let settings = format!("autopath: {autopath}, nodeSearch: [corp.test, lab.test], {rule}");
            let mut resolver = Resolver::new(&view, &settings, upstream.clone());
            (resolver.look_up(library, stem, kinds), resolver.asked.len())
        });
        prop_assert_eq!(helped, alone);
        prop_assert!(queries <= queries_alone);
        shortened.update(|count| count + usize::from(queries < queries_alone));
        Ok(())
    };
    let config = ProptestConfig { cases: 5000, failure_persistence: None, ..ProptestConfig::default() };
    TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha)).run(&cases, check).unwrap();
    assert!(shortened.get() > 1000, "only {} searches were shortened", shortened.get());
}

#[test]
fn a_rule_for_one_family_does_not_part_the_two_queries() {
    let (view, upstream) = (Oracle::new().view, BTreeMap::from([("www.outside.test".into(), Entry::Has(BOTH))]));
    for zone in ["corp.test", "cluster.local"] {
        let rule = format!("answers: [{{zone: {zone}, types: [AAAA], result: empty}}]");
        let mut resolver =
            Resolver::new(&view, &format!("autopath: true, nodeSearch: [corp.test], {rule}"), upstream.clone());
        assert_eq!((resolver.look_up(Library::Glibc, "www.outside.test", BOTH).len(), resolver.asked.len()), (2, 2));
    }
}

#[test]
fn only_a_running_pod_with_the_usual_search_list_is_helped() {
    let (view, asked) = (Oracle::new().view, "kube-dns.kube-system.shop.svc.cluster.local");
    let answer = |pods: &[Pod], fault: Option<&str>| {
        let mut resolver = Resolver::new(&view, "autopath: true", BTreeMap::new());
        let known = Some(pods.iter().cloned().map(Into::into).collect());
        resolver.server.set_pods(Watched { known, fault: fault.map(Into::into) });
        resolver.ask(asked, RecordType::A)
    };
    let usual = || pod(CLIENT);
    let records: Vec<_> = answer(&[usual()], None).answers.iter().map(ToString::to_string).collect();
    let target = "kube-dns.kube-system.svc.cluster.local.";
    assert_eq!(records, [format!("{asked}. 0 IN CNAME {target}"), format!("{target} 5 IN A 10.96.0.10")]);

    for (pods, fault) in [
        (vec![], None),
        (vec![usual()], Some("the watch is broken")),
        (vec![usual(), usual()], None),
        (vec![Pod { namespace: "other".into(), ..usual() }], None),
        (vec![Pod { is_on_host_network: true, ..usual() }], None),
        (vec![Pod { is_terminating: true, ..usual() }], None),
        (
            vec![Pod {
                resolver: portolan_common::model::Resolver { ndots: Some(2), ..Default::default() },
                ..usual()
            }],
            None,
        ),
    ] {
        let reply = answer(&pods, fault);
        assert_eq!((reply.response_code, reply.authorities.len()), (ResponseCode::NXDomain, 1), "{pods:?} {fault:?}");
    }
}

#[test]
fn the_walk_stops_at_the_cluster_while_the_nodes_search_list_is_unknown() {
    let (view, upstream) = (Oracle::new().view, BTreeMap::from([("www.outside.test".into(), Entry::Has(BOTH))]));
    let mut resolver = Resolver::new(&view, "autopath: true", upstream);
    let reply = resolver.ask("www.outside.test.shop.svc.cluster.local", RecordType::A);
    assert_eq!(reply.response_code, ResponseCode::NXDomain);
}
