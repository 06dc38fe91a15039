//! Checks the answer to any bytes against hickory. The property tests and the fuzz target share this.

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};
use portolan_common::cache::View;
use portolan_common::config::Config;
use portolan_common::source::Manifest;
use portolan_dnsd::{Offline, Transport};

const MAX_QUERY: usize = 2048;
const MAX_UDP_SIZE: u16 = 1232;
const CONFIG: &str = r"
dns:
  hosts: {git.corp.test: [192.0.2.9], vault.infra.cluster.local: [192.0.2.10]}
  stubZones: {legacy.svc.cluster.local: [192.0.2.53]}
  rewrites:
  - {name: shop.corp.test, to: web.shop.svc.cluster.local}
  - {suffix: old.test, to: shop.svc.cluster.local}
  - {regex: '(\w+)--(\w+)\.apps\.test', to: '{1}.{2}.svc.cluster.local'}
  answers:
  - {zone: preview.test, addresses: [192.0.2.80], ttl: 1m}
  - {zone: v4.test, types: [AAAA], result: empty}
  - {zone: vm.test, regex: '([^.]+\.){2,}vm\.test\.', result: nxdomain}
";

pub struct Oracle {
    pub server: Offline,
    pub view: View,
}

impl Oracle {
    /// The cluster of cluster.yaml, in which `big` gets 100 endpoints.
    pub fn new() -> Self {
        let endpoints: Vec<_> = (0..100).map(|n| format!("{{addresses: [10.244.9.{n}]}}")).collect();
        let yaml = format!(
            "{}---\n{{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, ports: [{{port: 1}}], \
             metadata: {{namespace: shop, name: big, labels: {{kubernetes.io/service-name: big}}}}, endpoints: [{}]}}",
            include_str!("cluster.yaml"),
            endpoints.join(","),
        );
        let view = Manifest::parse(&yaml, "node1").expect("valid manifests").objects.into_iter().collect();
        Self { server: Offline::new(&Config::parse(CONFIG).expect("a valid config")).expect("usable settings"), view }
    }

    /// Panics unless `packet` gets the reply that hickory's reading of it calls for.
    pub fn check_query(&mut self, packet: &[u8]) {
        let bytes = self.server.answer(&self.view, packet, Transport::Udp, None).map(<[u8]>::to_vec);
        assert_eq!(bytes.is_none(), packet.len() < 12 || packet[2] & 0x80 != 0, "only replies and scraps are ignored");
        let Some(bytes) = bytes else { return };
        let reply = decode(&bytes);
        assert_eq!((&bytes[..2], reply.message_type), (&packet[..2], MessageType::Response));

        let query =
            Message::from_vec(packet).ok().filter(|query| query.queries.len() == 1 && packet.len() <= MAX_QUERY);
        let Some(query) = query else {
            let expected = if reply.op_code == OpCode::Query { ResponseCode::FormErr } else { ResponseCode::NotImp };
            assert_eq!((reply.response_code, bytes.len()), (expected, if reply.edns.is_some() { 23 } else { 12 }));
            assert!(bytes.len() <= packet.len(), "an error is no longer than its query");
            return Message::from_vec(packet)
                .iter()
                .for_each(|query| assert!(query.edns.is_none() || reply.edns.is_some()));
        };
        check_echo(&query, &reply);
        let limit = usize::from(query.max_payload().min(MAX_UDP_SIZE));
        assert!(bytes.len() <= limit, "{} bytes for a client that takes {limit}", bytes.len());

        let question = &query.queries[0];
        let is_transfer = matches!(question.query_type, RecordType::AXFR | RecordType::IXFR);
        let objections = [
            (query.op_code != OpCode::Query, ResponseCode::NotImp),
            (query.version() > 0, ResponseCode::BADVERS),
            (!matches!(question.query_class, DNSClass::IN | DNSClass::ANY) || is_transfer, ResponseCode::Refused),
        ];
        if let Some((_, expected)) = objections.into_iter().find(|(applies, _)| *applies) {
            return assert_eq!(u16::from(reply.response_code), u16::from(expected));
        }

        // hickory's own encoding of the question, asked with no limit on size, must get the same records.
        let whole = self.ask(question.clone(), None);
        assert_eq!((whole.response_code, whole.authoritative), (reply.response_code, reply.authoritative));
        if reply.truncation {
            assert!(reply.answers.iter().all(|record| whole.answers.contains(record)));
            assert!(question.query_type != RecordType::A || bytes.len() + 16 > limit, "another record would have fit");
        } else {
            assert_same_records(&reply.answers, &whole.answers);
            assert_same_records(&reply.authorities, &whole.authorities);
        }
        let as_address = self.ask(Query::query(question.name.clone(), RecordType::A), None);
        assert_eq!(as_address.response_code == ResponseCode::NXDomain, reply.response_code == ResponseCode::NXDomain);

        // hickory compresses only names of one case, and has its own ways with SRV targets.
        if question.name.eq_case(&question.name.to_lowercase()) && question.query_type != RecordType::SRV {
            assert_eq!(bytes, reply.to_vec().expect("hickory encodes it"), "hickory encodes {reply} differently");
        }
    }

    /// Panics unless the client gets the records that hickory finds for the question in an upstream's reply, and no
    /// record that is not there.
    pub fn check_upstream_reply(&mut self, bytes: &[u8]) {
        let upstream = Message::from_vec(bytes).ok().filter(|upstream| upstream.queries.len() == 1);
        let asked = Name::from_ascii("www.outside.test.").expect("a valid name");
        // hickory leaves the data of rare types unread, and so cannot say what it should come out as.
        let is_read = |record: &Record| !matches!(record.data, RData::Unknown { .. } | RData::Update0(_));
        let Some(upstream) = upstream.filter(|it| it.op_code == OpCode::Query && it.all_sections().all(is_read)) else {
            let query = encode(Query::query(asked, RecordType::A));
            return assert!(self.server.answer(&self.view, &query, Transport::Udp, Some(bytes)).is_some());
        };
        let reply = self.ask(Query::query(asked.clone(), RecordType::A), Some(bytes));
        if !matches!(upstream.response_code, ResponseCode::NoError | ResponseCode::NXDomain) {
            let is_passed_on = matches!(u16::from(upstream.response_code), 4..=15);
            let expected = if is_passed_on { upstream.response_code } else { ResponseCode::ServFail };
            return assert_eq!(reply.response_code, expected);
        }
        let question = &upstream.queries[0];
        let renamed = |record: &Record| {
            let mut record = record.clone();
            if record.name == question.name {
                record.name = asked.clone();
            }
            record
        };
        let offered: Vec<_> = upstream.answers.iter().filter(|it| it.dns_class == DNSClass::IN).map(renamed).collect();
        let is_ours =
            |record: &&Record| Name::from_ascii("cluster.local.").is_ok_and(|zone| zone.zone_of(&record.name));
        for record in reply.answers.iter().filter(|record| !is_ours(record) && record.name.to_string() != "db.test.") {
            assert!(offered.contains(record) && record.ttl <= 30, "{record} is not in {upstream}");
        }
        if question.query_type == RecordType::A && !reply.truncation {
            let mut owner = question.name.clone();
            let at = |owner: &Name, kind| {
                let is_at = |it: &&Record| (&it.name, it.record_type(), it.dns_class) == (owner, kind, DNSClass::IN);
                upstream.answers.iter().filter(is_at).collect::<Vec<_>>()
            };
            for _ in 0..8 {
                let (addresses, aliases) = (at(&owner, RecordType::A), at(&owner, RecordType::CNAME));
                let expected = if addresses.is_empty() { &aliases[..aliases.len().min(1)] } else { &addresses };
                assert!(expected.iter().all(|it| reply.answers.contains(&renamed(it))), "{upstream} became {reply}");
                match expected.first().map(|record| &record.data) {
                    Some(RData::CNAME(next)) if !next.to_lowercase().to_string().ends_with(".local.") => {
                        owner = next.0.clone();
                    }
                    _ => break,
                }
            }
        }
    }

    /// Asks over TCP.
    pub fn ask(&mut self, question: Query, upstream: Option<&[u8]>) -> Message {
        decode(self.server.answer(&self.view, &encode(question), Transport::Tcp, upstream).expect("a reply"))
    }
}

fn check_echo(query: &Message, reply: &Message) {
    assert!(reply.queries == query.queries && reply.queries[0].name.eq_case(&query.queries[0].name));
    let echoed = |of: &Message| {
        (of.op_code, of.recursion_desired, of.checking_disabled, of.edns.as_ref().map(|edns| edns.flags().dnssec_ok))
    };
    assert_eq!(echoed(reply), echoed(query));
    assert!(reply.recursion_available);
    assert!(reply.edns.iter().all(|edns| edns.version() == 0 && edns.options().as_ref().is_empty()));
}

/// In any order, and with any TTL.
fn assert_same_records(a: &[Record], b: &[Record]) {
    let within = |a: &[Record], b: &[Record]| a.iter().all(|record| b.contains(record));
    assert!(a.len() == b.len() && within(a, b) && within(b, a), "{a:?} are not {b:?}");
}

fn encode(question: Query) -> Vec<u8> {
    let mut query = Message::query();
    query.add_query(question);
    query.to_vec().expect("hickory encodes a question")
}

fn decode(bytes: &[u8]) -> Message {
    let mut decoder = BinDecoder::new(bytes);
    let message = Message::read(&mut decoder).unwrap_or_else(|error| panic!("hickory cannot read {bytes:?}: {error}"));
    assert!(decoder.is_empty(), "bytes follow the last record");
    message
}
