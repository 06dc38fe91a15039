//! Portolan and the real CoreDNS forward the same questions to scripted upstreams. What CoreDNS gets to the client,
//! Portolan does too, except as docs/dns.md lists.

mod cases;
mod upstream;

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use hickory_proto::op::Header;
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};
use portolan_lab::dns::{self, Name, Query, RData, RecordType};
use portolan_lab::{CoreDns, Family, Host, Protocol, json, sealed};

use self::cases::Case;
use crate::scene::{DNS, Scene};

/// CoreDNS goes on for up to 6 s.
const TIMEOUT: Duration = Duration::from_secs(10);

#[test]
fn what_an_odd_upstream_gets_through_coredns_gets_through_portolan() {
    sealed(|lab| {
        let (scene, cases) = (Scene::new(lab), cases::all());
        let address = |number: usize| SocketAddr::new(lab.gateway().address(Family::V4), 6000 + number as u16);
        let zones = || (0..cases.len()).map(|number| (format!("z{number}.test"), address(number)));
        let stubs: serde_json::Map<_, _> = zones().map(|(zone, upstream)| (zone, json!([upstream]))).collect();
        let _daemon = scene.start(json!({"dns": {"stubZones": stubs}}));
        let blocks: String = zones().map(|(zone, upstream)| format!("{zone} {{\nforward . {upstream}\n}}\n")).collect();
        let coredns = scene.node.add_pod("coredns");
        let _coredns = CoreDns::start_with(&coredns, &format!(". {{\nready\n}}\n{blocks}"));

        let check = |number: usize, case: &Case| {
            let asked = upstream::start(lab.gateway(), address(number), case.has_tcp, case.script);
            let name = format!("www.z{number}.test.");
            let ask = |server| ask(&scene.pod, server, &name, case.kind);
            let (first, before) = (ask(DNS.v4), asked.load(SeqCst));
            // A failure is cached for too short a time to be sure of it.
            let is_cached = case.is_cached.map(|_| ask(DNS.v4) == first && asked.load(SeqCst) == before);
            let seen = (&*first, is_cached, &*ask(coredns.address(Family::V4)));
            let expected = (case.ours, case.is_cached, case.theirs.unwrap_or(case.ours));
            (seen != expected).then(|| format!("{}:\n  expected {expected:?}\n  but saw  {seen:?}", case.what))
        };
        let faults: Vec<_> = std::thread::scope(|scope| {
            let all: Vec<_> = cases.iter().enumerate().map(|(at, case)| scope.spawn(move || check(at, case))).collect();
            all.into_iter().filter_map(|thread| thread.join().unwrap()).collect()
        });
        assert!(faults.is_empty(), "as (Portolan's answer, whether cached, CoreDNS's answer):\n{}", faults.join("\n"));
    });
}

/// Asks as glibc does: without EDNS, and again over TCP if the reply is truncated and TCP brings more than an error.
fn ask(client: &Host, server: IpAddr, name: &str, kind: RecordType) -> String {
    let query = dns::query(name, kind).to_vec().unwrap();
    let over = |protocol| match client.dns_exchange_bytes(protocol, (server, 53), &query, TIMEOUT) {
        Ok(reply) => describe(&reply).replace(name, "@"),
        Err(error) => error.to_string(),
    };
    let first = over(Protocol::Udp);
    let second = first.contains(" TC").then(|| over(Protocol::Tcp));
    second.filter(|second| second.starts_with("NoError")).unwrap_or(first)
}

/// The response code, the answers and the zone of an SOA behind them. Data that hickory cannot read is given as bytes.
/// Of many answers, only the number is given.
fn describe(reply: &[u8]) -> String {
    let mut decoder = BinDecoder::new(reply);
    let Header { metadata, counts } = Header::read(&mut decoder).unwrap();
    (0..counts.queries).for_each(|_| drop(Query::read(&mut decoder).unwrap()));
    let mut records = Vec::new();
    for index in 0..counts.answers + counts.authorities {
        let (mut whole, owner) = (decoder.clone(decoder.index() as u16), Name::read(&mut decoder).unwrap());
        let fixed = decoder.read_slice(10).unwrap().unverified();
        let data = decoder.read_slice(u16::from_be_bytes([fixed[8], fixed[9]]).into()).unwrap().unverified();
        let kind = RecordType::from(u16::from_be_bytes([fixed[0], fixed[1]]));
        if index >= counts.answers {
            records.extend((kind == RecordType::SOA).then(|| format!("zone {owner}")));
            continue;
        }
        records.push(match dns::Record::read(&mut whole).map(|record| record.data) {
            Ok(RData::Unknown { .. } | RData::Update0(_)) | Err(_) => {
                format!("{owner} {} {}", u16::from(kind), data.escape_ascii())
            }
            Ok(data) => format!("{owner} {kind} {data}"),
        });
    }
    let records = if records.len() > 5 { format!("{} records", records.len()) } else { records.join(", ") };
    let said = format!("{:?}{} {records}", metadata.response_code, if metadata.truncation { " TC" } else { "" });
    said.trim_end().to_owned()
}
