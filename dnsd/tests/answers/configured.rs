//! What the configuration adds, where CoreDNS is no oracle: it has no such setting, or the two differ on purpose.

use portolan_common::model::Watched;

use crate::autopath::pod;
use crate::records::{FORWARDED, NODATA, NXDOMAIN, check, configured};

#[test]
fn static_records_answer_their_names_and_wildcards_the_rest() {
    let settings = "dns:
  hosts: {git.apps.test: [192.0.2.9]}
  records:
  - {name: '*.apps.test', type: CNAME, value: web.shop.svc.cluster.local}
  - {name: '*.db.apps.test', type: A, value: 192.0.2.2, ttl: 1m}
  - {name: own.apps.test, type: AAAA, value: '2001:db8::1'}
  - {name: git.apps.test, type: TXT, value: 'a \"b\"; c'}
  - {name: corp.test, type: MX, value: 20 b.corp.test}
  - {name: Corp.Test., type: MX, value: 10 a.corp.test.}
  - {name: _ldap._tcp.corp.test, type: SRV, value: 0 100 389 ldap.corp.test}
  - {name: 9.2.0.198.in-addr.arpa, type: PTR, value: nine.corp.test}
  - {name: gone.test, type: CNAME, value: none.shop.svc.cluster.local}
  - {name: round.test, type: CNAME, value: round.test}
  - {name: x.infra.cluster.local, type: TXT, value: x}";
    let table = [
        ("a.b.apps.test A", "@ 30 CNAME web.shop.svc.Z, web.shop.svc.Z 5 A 10.96.0.20"),
        ("a.apps.test CNAME", "@ 30 CNAME web.shop.svc.Z"),
        ("a.db.apps.test A", "@ 60 A 192.0.2.2"),
        ("a.db.apps.test TXT", "NODATA"),
        ("own.apps.test A", "NODATA"),
        ("apps.test A", FORWARDED),
        ("git.apps.test A", "@ 30 A 192.0.2.9"),
        ("git.apps.test TXT", "@ 30 TXT a \"b\"; c"),
        ("corp.test MX", "@ 30 MX 20 b.corp.test., @ 30 MX 10 a.corp.test."),
        ("corp.test A", FORWARDED),
        ("_ldap._tcp.corp.test SRV", "@ 30 SRV 0 100 389 ldap.corp.test."),
        ("9.2.0.198.in-addr.arpa PTR", "@ 30 PTR nine.corp.test."),
        ("gone.test A", NXDOMAIN),
        ("round.test A", "SERVFAIL"),
        ("x.infra.Z A", NODATA),
        ("infra.Z A", NODATA),
    ];
    check(configured(settings), &table);
}

#[test]
fn the_longest_zone_decides_whoever_answers_for_it() {
    let settings = r#"dns:
  stubZones: {stub.corp.test: [192.0.2.53], in.except.test: [192.0.2.53]}
  forwardExcept: [except.test, out.stub.corp.test]
  externalZones: [{zone: lb.corp.test, fallthrough: true}]
  zoneFiles:
  - {zone: corp.test, text: "@ SOA a b 1 1 1 1 1\nx.stub A 192.0.2.1\nx.lb A 192.0.2.2\nchild NS x\n* A 192.0.2.3"}
  - {zone: local, text: "@ SOA a b 1 1 1 1 1"}
  - {zone: infra.cluster.local, text: "@ SOA a b 1 1 1 1 1\nx A 192.0.2.4"}
  - {zone: unread.test, path: /db}"#;
    let table = [
        ("x.stub.corp.test A", FORWARDED),
        ("x.out.stub.corp.test A", "NXDOMAIN"),
        ("x.except.test A", "NXDOMAIN"),
        ("x.in.except.test A", FORWARDED),
        ("x.lb.corp.test A", "@ 30 A 192.0.2.2"),
        ("y.lb.corp.test A", NXDOMAIN),
        ("x.child.corp.test A", FORWARDED),
        ("x.other.corp.test A", "@ 30 A 192.0.2.3"),
        ("web.shop.svc.Z A", "@ 5 A 10.96.0.20"),
        ("x.infra.Z A", "@ 30 A 192.0.2.4"),
        ("printer.local A", NXDOMAIN),
        ("x.unread.test A", "SERVFAIL"),
    ];
    check(configured(settings), &table);
}

#[test]
fn no_alias_rewrite_or_question_for_any_type_leads_around_an_access_rule() {
    let settings = "dns:
  acl: [{action: block, zones: [web.shop.svc.cluster.local]}, {action: block, types: [TXT]}]
  records: [{name: a.test, type: CNAME, value: web.shop.svc.cluster.local}]
  rewrites: [{name: b.test, to: web.shop.svc.cluster.local}]";
    let table = [
        ("WEB.shop.svc.Z A", "REFUSED"),
        ("a.test A", "@ 30 CNAME web.shop.svc.Z"),
        ("b.test A", "REFUSED"),
        ("a.test ANY", "REFUSED"),
    ];
    check(configured(settings), &table);
}

#[test]
fn a_verified_name_is_that_of_a_pod_on_this_node_or_of_a_ready_endpoint() {
    let mut oracle = configured("dns: {verifyPodNames: true}");
    oracle.server.set_pods(Watched::current([pod([10, 244, 7, 7].into()).into()].into_iter().collect()));
    let table = [
        ("10-244-7-7.shop.pod.Z A", "@ 5 A 10.244.7.7"),
        ("10-244-1-2.shop.pod.Z A", "@ 5 A 10.244.1.2"),
        ("10-244-7-7.kube-system.pod.Z A", NXDOMAIN),
        ("10-244-1-2.kube-system.pod.Z A", NXDOMAIN),
        ("10-96-0-20.shop.pod.Z A", NXDOMAIN),
    ];
    check(oracle, &table);
}

#[test]
fn no_name_is_denied_before_the_list_that_would_have_it() {
    let table = [("10-244-7-7.shop.pod.Z A", "SERVFAIL"), ("web.shop.svc.clusterset.local A", "SERVFAIL")];
    check(configured("dns: {verifyPodNames: true, multicluster: true}"), &table);
}
