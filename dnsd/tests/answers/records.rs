//! Questions and their records. `Z` stands for the cluster domain, and `@` for the name that was asked.

use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::rdata::CNAME;
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use portolan_common::cache::View;
use portolan_common::config::Config;
use portolan_dnsd::{Offline, Transport};

use crate::oracle::Oracle;

/// A negative answer with the zone's SOA.
pub const NODATA: &str = "NODATA SOA";
pub const NXDOMAIN: &str = "NXDOMAIN SOA";
/// There is no upstream here, so this is what becomes of a name that is forwarded.
pub const FORWARDED: &str = "SERVFAIL";

fn question(text: &str) -> Query {
    let (name, kind) = text.split_once(' ').unwrap();
    Query::query(Name::from_ascii(format!("{}.", name.replace('Z', "cluster.local"))).unwrap(), kind.parse().unwrap())
}

fn describe(reply: &Message) -> String {
    let line = |record: &Record| {
        let owner = if record.name.eq_case(&reply.queries[0].name) { "@".into() } else { record.name.to_string() };
        format!("{owner} {} {} {}", record.ttl, record.record_type(), record.data).replace("cluster.local.", "Z")
    };
    let mut lines: Vec<_> = reply.answers.iter().map(line).collect();
    if reply.answers.iter().all(|record| record.record_type().is_ip_addr()) {
        lines.sort();
    }
    lines.extend(reply.additionals.iter().map(|record| format!("+{}", line(record))));
    let soa = if reply.authorities.iter().any(|record| record.record_type() == RecordType::SOA) { " SOA" } else { "" };
    match reply.response_code {
        ResponseCode::NoError if lines.is_empty() => format!("NODATA{soa}"),
        ResponseCode::NoError => lines.join(", "),
        code => format!("{code:?}{soa}").to_uppercase(),
    }
}

#[track_caller]
pub fn check(mut oracle: Oracle, table: &[(&str, &str)]) {
    for (asked, expected) in table {
        assert_eq!(describe(&oracle.ask(question(asked), None)), *expected, "{asked}");
    }
}

pub fn configured(yaml: &str) -> Oracle {
    Oracle { server: Offline::new(&Config::parse(yaml).unwrap()).unwrap(), ..Oracle::new() }
}

#[test]
fn a_cluster_ip_has_addresses_and_ports() {
    let table = [
        ("web.shop.svc.Z A", "@ 5 A 10.96.0.20"),
        ("WeB.sHop.SVC.Z AAAA", "@ 5 AAAA fd00:96::20"),
        ("kube-dns.kube-system.svc.Z AAAA", NODATA),
        ("web.shop.svc.Z HTTPS", NODATA),
        (
            "_http._tcp.web.shop.svc.Z SRV",
            "@ 5 SRV 0 50 80 web.shop.svc.Z, +web.shop.svc.Z 5 A 10.96.0.20, +web.shop.svc.Z 5 AAAA fd00:96::20",
        ),
        ("kube-dns.kube-system.svc.Z SRV", "@ 5 SRV 0 100 53 kube-dns.kube-system.svc.Z, +@ 5 A 10.96.0.10"),
        ("_http._udp.web.shop.svc.Z SRV", NXDOMAIN),
        ("10-244-1-2.web.shop.svc.Z A", "@ 5 A 10.244.1.2"),
        ("*.shop.svc.Z A", NXDOMAIN),
    ];
    check(Oracle::new(), &table);
}

#[test]
fn a_headless_service_has_its_ready_endpoints_once_each() {
    let table = [
        ("zoo.shop.svc.Z A", "@ 5 A 10.244.1.2, @ 5 A 10.244.1.3"),
        ("zoo-0.zoo.shop.svc.Z A", "@ 5 A 10.244.1.2"),
        ("zoo-0.zoo.shop.svc.Z AAAA", NODATA),
        ("10-244-1-2.zoo.shop.svc.Z A", NXDOMAIN),
        ("zoo-2.zoo.shop.svc.Z A", NXDOMAIN),
        ("fd00-244-1--0.zoo.shop.svc.Z AAAA", "@ 5 AAAA fd00:244:1::"),
        ("fd00-244-1-0--0.zoo.shop.svc.Z AAAA", NXDOMAIN),
        (
            "_peer._tcp.zoo.shop.svc.Z SRV",
            "@ 5 SRV 0 33 2888 zoo-0.zoo.shop.svc.Z, @ 5 SRV 0 33 2888 10-244-1-3.zoo.shop.svc.Z, \
             +zoo-0.zoo.shop.svc.Z 5 A 10.244.1.2, +10-244-1-3.zoo.shop.svc.Z 5 A 10.244.1.3",
        ),
        ("idle.shop.svc.Z A", NXDOMAIN),
    ];
    check(Oracle::new(), &table);
}

#[test]
fn a_name_with_children_exists() {
    let parents = ["Z", "svc.Z", "pod.Z", "dns.Z", "empty.svc.Z", "shop.pod.Z", "_udp.web.shop.svc.Z", "infra.Z"];
    let more = ["_http._tcp.web.shop.svc.Z", "dns-version.Z", "0.96.10.in-addr.arpa", "20.0.96.10.in-addr.arpa"];
    let missing = ["x.Z", "x.svc.Z", "x.pod.Z", "_sctp.web.shop.svc.Z", "x.db.shop.svc.Z", "9.96.10.in-addr.arpa"];
    let mut oracle = Oracle::new();
    for (names, expected) in [(&parents[..], NODATA), (&more, NODATA), (&missing, NXDOMAIN)] {
        for asked in names.iter().flat_map(|name| ["A", "AAAA", "MX", "ANY"].map(|kind| format!("{name} {kind}"))) {
            assert_eq!(describe(&oracle.ask(question(&asked), None)), expected, "{asked}");
        }
    }
}

#[test]
fn the_zone_describes_itself() {
    let table = [
        ("Z SOA", "@ 5 SOA ns.dns.Z hostmaster.Z 0 7200 1800 86400 5"),
        ("Z NS", "@ 5 NS kube-dns.kube-system.svc.Z, +kube-dns.kube-system.svc.Z 5 A 10.96.0.10"),
        ("ns.dns.Z A", "@ 5 A 10.96.0.10"),
        ("dns-version.Z TXT", "@ 28800 TXT 1.1.0"),
        ("Z AXFR", "REFUSED"),
    ];
    check(Oracle::new(), &table);
}

#[test]
fn pod_names_spell_their_address() {
    let table = [
        ("10-1-2-3.empty.pod.Z A", "@ 5 A 10.1.2.3"),
        ("fd00--1.shop.pod.Z AAAA", "@ 5 AAAA fd00::1"),
        ("10-1-2-3.shop.pod.Z AAAA", NODATA),
        ("10-1-2-300.shop.pod.Z A", NXDOMAIN),
        ("10-1-2-3.x.pod.Z A", NXDOMAIN),
    ];
    check(Oracle::new(), &table);
    check(configured("dns: {podNames: false}"), &[("10-1-2-3.shop.pod.Z A", NXDOMAIN), ("shop.pod.Z A", NXDOMAIN)]);
}

#[test]
fn reverse_names_of_the_cluster_stay_here() {
    let v6 = format!("0.2.{}6.9.0.0.0.0.d.f.ip6.arpa PTR", "0.".repeat(22));
    let table = [
        ("20.0.96.10.in-addr.arpa PTR", "@ 5 PTR web.shop.svc.Z"),
        (&v6, "@ 5 PTR web.shop.svc.Z"),
        ("2.1.244.10.in-addr.arpa PTR", "@ 5 PTR zoo-0.zoo.shop.svc.Z, @ 5 PTR 10-244-1-2.web.shop.svc.Z"),
        ("99.0.96.10.in-addr.arpa PTR", NXDOMAIN),
        ("4.1.244.10.in-addr.arpa PTR", FORWARDED),
        ("020.0.96.10.in-addr.arpa PTR", FORWARDED),
    ];
    check(Oracle::new(), &table);
}

#[test]
fn an_external_name_is_followed() {
    let table = [
        ("alias.shop.svc.Z A", "@ 5 CNAME web.shop.svc.Z, web.shop.svc.Z 5 A 10.96.0.20"),
        ("alias.shop.svc.Z CNAME", "@ 5 CNAME web.shop.svc.Z"),
        ("alias.shop.svc.Z ANY", "@ 5 CNAME web.shop.svc.Z"),
        ("alias.shop.svc.Z TXT", "@ 5 CNAME web.shop.svc.Z"),
        (
            "alias.shop.svc.Z SRV",
            "@ 5 CNAME web.shop.svc.Z, web.shop.svc.Z 5 SRV 0 25 80 web.shop.svc.Z, \
             web.shop.svc.Z 5 SRV 0 25 443 web.shop.svc.Z, \
             +web.shop.svc.Z 5 A 10.96.0.20, +web.shop.svc.Z 5 AAAA fd00:96::20",
        ),
        ("dangling.shop.svc.Z A", "@ 5 CNAME gone.shop.svc.Z"),
        ("db.shop.svc.Z A", "@ 5 CNAME db.test."),
        ("circle.shop.svc.Z A", "SERVFAIL"),
        ("ip.shop.svc.Z A", NXDOMAIN),
    ];
    check(Oracle::new(), &table);

    let [db, host] = ["db.test.", "host.test."].map(|name| Name::from_ascii(name).unwrap());
    let mut upstream = Message::query().into_response();
    upstream.add_query(Query::query(db.clone(), RecordType::A));
    upstream.add_answer(Record::from_rdata(db, 900, RData::CNAME(CNAME(host.clone()))));
    upstream.add_answer(Record::from_rdata(host, 20, RData::A("192.0.2.7".parse().unwrap())));
    let reply = Oracle::new().ask(question("db.shop.svc.Z A"), Some(&upstream.to_vec().unwrap()));
    assert_eq!(describe(&reply), "@ 5 CNAME db.test., db.test. 20 CNAME host.test., host.test. 20 A 192.0.2.7");
}

#[test]
fn hosts_rewrites_and_fixed_answers_come_first() {
    let table = [
        ("GIT.corp.test A", "@ 30 A 192.0.2.9"),
        ("git.corp.test AAAA", "NODATA"),
        ("9.2.0.192.in-addr.arpa PTR", "@ 30 PTR git.corp.test."),
        ("vault.infra.Z A", "@ 30 A 192.0.2.10"),
        ("shop.corp.test A", "@ 5 A 10.96.0.20"),
        ("x.shop.corp.test A", FORWARDED),
        ("zoo-0.zoo.old.test A", "@ 5 A 10.244.1.2"),
        ("web.bold.test A", FORWARDED),
        ("Web--shop.apps.test A", "@ 5 A 10.96.0.20"),
        ("web--shop.apps.test.corp.test A", FORWARDED),
        ("a.b.preview.test A", "@ 60 A 192.0.2.80"),
        ("a.preview.test AAAA", "NODATA"),
        ("a.v4.test AAAA", "NODATA"),
        ("a.v4.test A", FORWARDED),
        ("a.b.vm.test A", "NXDOMAIN"),
        ("a.vm.test A", FORWARDED),
        ("x.legacy.svc.Z A", FORWARDED),
    ];
    check(Oracle::new(), &table);
}

#[test]
fn any_cluster_domain_will_do_even_inside_a_stub_zone() {
    let config = "dns: {clusterDomain: K8s.corp.test., ttl: 30s, stubZones: {corp.test: [192.0.2.53]}}";
    check(
        configured(config),
        &[("web.shop.svc.k8s.corp.test A", "@ 30 A 10.96.0.20"), ("web.shop.svc.Z A", FORWARDED)],
    );
}

#[test]
fn without_forwarding_external_names_do_not_exist() {
    check(configured("dns: {forward: false, stubZones: {a.test: [192.0.2.53]}}"), &[("x.a.test A", "NXDOMAIN")]);
}

#[test]
fn an_unsynced_view_denies_no_cluster_name() {
    let oracle = Oracle { view: View::default(), ..configured("dns: {forward: false}") };
    check(
        oracle,
        &[("x.shop.svc.Z A", "SERVFAIL"), ("20.0.96.10.in-addr.arpa PTR", "SERVFAIL"), ("a.test A", "NXDOMAIN")],
    );
}

#[test]
fn every_address_gets_to_come_first() {
    let mut oracle = Oracle::new();
    let firsts = (0..64).map(|_| oracle.ask(question("zoo.shop.svc.Z A"), None).answers[0].data.to_string());
    assert_eq!(firsts.collect::<std::collections::BTreeSet<_>>().len(), 2);
}

#[test]
fn class_any_is_answered_like_class_in() {
    let mut asked = question("web.shop.svc.Z A");
    asked.query_class = DNSClass::ANY;
    let reply = Oracle::new().ask(asked, None);
    assert_eq!((describe(&reply), reply.queries[0].query_class), ("@ 5 A 10.96.0.20".into(), DNSClass::ANY));
}

#[test]
fn a_mapped_ipv4_address_gives_an_a_record() {
    let config =
        "dns: {hosts: {a.test: ['::ffff:192.0.2.1']}, answers: [{zone: b.test, addresses: ['::ffff:192.0.2.2']}]}";
    let table = [
        ("a.test A", "@ 30 A 192.0.2.1"),
        ("a.test AAAA", "NODATA"),
        ("1.2.0.192.in-addr.arpa PTR", "@ 30 PTR a.test."),
        ("b.test A", "@ 30 A 192.0.2.2"),
    ];
    check(configured(config), &table);
}

fn over_udp(oracle: &mut Oracle, query: &[u8]) -> Message {
    Message::from_vec(oracle.server.answer(&oracle.view, query, Transport::Udp, None).unwrap()).unwrap()
}

#[test]
fn every_endpoint_gets_into_a_truncated_srv_answer() {
    let (mut oracle, mut query) = (Oracle::new(), Message::query());
    query.add_query(question("big.shop.svc.Z SRV"));
    let replies: Vec<_> = (0..400).map(|_| over_udp(&mut oracle, &query.to_vec().unwrap())).collect();
    assert!(replies.iter().all(|reply| reply.truncation && reply.answers.len() == 8));
    let targets = replies.iter().flat_map(|reply| &reply.answers).map(|record| record.data.to_string());
    assert_eq!(targets.collect::<std::collections::BTreeSet<_>>().len(), 100);
}

#[test]
fn a_malformed_query_with_edns_gets_formerr_with_edns() {
    let mut query = Message::query();
    query.edns.insert(Default::default()).set_dnssec_ok(true);
    let no_question = query.to_vec().unwrap();
    let one = query.add_query(question("a.test A")).to_vec().unwrap();
    let two_questions = query.add_query(question("b.test A")).to_vec().unwrap();
    let overlong_opt = [&one[..one.len() - 1], &[9]].concat();
    let two_opts = [&one[..11], &[2], &one[12..], &one[one.len() - 11..]].concat();
    for packet in [no_question, two_questions, overlong_opt, two_opts] {
        let reply = over_udp(&mut Oracle::new(), &packet);
        let dnssec_ok = reply.edns.as_ref().map(|edns| edns.flags().dnssec_ok);
        assert_eq!((reply.response_code, dnssec_ok), (ResponseCode::FormErr, Some(true)), "{packet:?}");
    }
}

#[test]
fn a_query_that_ends_inside_its_opt_record_gets_no_reply_longer_than_itself() {
    let mut query = Message::query();
    query.edns = Some(Default::default());
    let (packet, mut oracle) = (query.to_vec().unwrap(), Oracle::new());
    (0..=packet.len()).for_each(|len| oracle.check_query(&packet[..len]));
}
