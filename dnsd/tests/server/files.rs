//! Files that the server follows while it runs.

use std::fs;
use std::time::SystemTime;

use hickory_proto::op::ResponseCode;
use portolan_common::model::{Pod, Watched};
use serde_json::json;

use crate::fixture::{Fixture, config, hosts, own_pod, wait_until};
use crate::upstream::Upstream;

#[test]
fn a_zone_follows_its_file_and_keeps_its_last_records_while_that_is_bad() {
    let folder = tempfile::tempdir().unwrap();
    let (path, upstream) = (folder.path().join("db"), Upstream::answering(99, 60));
    let dns =
        Fixture::start(json!({"upstreams": [upstream.address], "zoneFiles": [{"zone": "corp.test", "path": path}]}));
    let warns_of = |words: &str| dns.server.warnings().concat().contains(words);
    assert!(dns.ask("www.corp.test").response_code == ResponseCode::ServFail && warns_of("No such file"));

    let save = |address: &str| {
        let text = format!("\u{feff}@ SOA ns admin 1 1 1 1 1\r\nwww A {address}\r\n");
        fs::write(&path, text).unwrap();
    };
    save("192.0.2.1");
    wait_until("the zone", || hosts(&dns.ask("www.corp.test")) == [1]);
    save("192.0.2");
    wait_until("a warning", || warns_of("keeps what it last held: line 2"));
    assert_eq!(hosts(&dns.ask("www.corp.test")), [1]);
    save("192.0.2.22");
    wait_until("the edit", || hosts(&dns.ask("www.corp.test")) == [22]);
    assert_eq!((dns.server.warnings(), upstream.asked().len()), (vec![], 0));
}

#[test]
fn a_pod_that_is_older_than_the_nodes_search_list_walks_it_by_itself() {
    let resolv_conf = tempfile::NamedTempFile::new().unwrap();
    let save = |domain: &str| fs::write(&resolv_conf, format!("nameserver 127.0.0.9\nsearch {domain}\n")).unwrap();
    save("old.test");
    let (dns, upstream) = (Fixture::start(json!({})), Upstream::answering(1, 60));
    let mut settings = config(json!({"autopath": true, "upstreams": [upstream.address]}));
    settings.dns.resolv_conf = resolv_conf.path().into();
    dns.server.reconfigure(&settings).unwrap();
    let start_pod = |seconds_from_now: i64| {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs().cast_signed();
        let pod = Pod { started: Some(now + seconds_from_now), ..own_pod() };
        dns.server.set_pods(Watched::current([pod.into()].into_iter().collect()));
    };
    let found = || dns.ask("a.b.shop.svc.cluster.local").answers.last().map(|record| record.name.to_string());

    start_pod(-60);
    assert_eq!(found().as_deref(), Some("a.b.old.test."));
    save("newer.test.");
    wait_until("the plain denial", || found().is_none());
    start_pod(1);
    assert_eq!(found().as_deref(), Some("a.b.newer.test."));
}
