//! What upstreams say, and what the client then gets. `@` stands for the name that it asked for.

use portolan_lab::dns::RecordType::{self, A, AAAA, ANY, CAA, HTTPS, MX, NAPTR, SRV, TXT, Unknown};

use super::upstream::*;

pub struct Case {
    pub what: &'static str,
    pub kind: RecordType,
    pub script: Script,
    pub has_tcp: bool,
    pub ours: &'static str,
    /// What CoreDNS gives, if that is something else.
    pub theirs: Option<&'static str>,
    pub is_cached: Option<bool>,
}

const FOUND: &str = "NoError @ A 192.0.2.1";
const FAILED: &str = "ServFail";

fn case(what: &'static str, ours: &'static str, script: Script) -> Case {
    let is_cached = (ours.starts_with("NoError") || ours.starts_with("NXDomain")).then_some(true);
    Case { what, kind: A, script, has_tcp: true, ours, theirs: None, is_cached }
}

impl Case {
    fn asking(self, kind: RecordType) -> Self {
        Self { kind, ..self }
    }

    fn uncached(self) -> Self {
        Self { is_cached: Some(false), ..self }
    }

    fn coredns(self, theirs: &'static str) -> Self {
        Self { theirs: Some(theirs), ..self }
    }

    fn without_tcp(self) -> Self {
        Self { has_tcp: false, ..self }
    }
}

pub fn all() -> Vec<Case> {
    [edns(), errors(), record_data(), sizes(), relevance(), negative_answers()].into_iter().flatten().collect()
}

fn found(q: &Asked) -> Vec<u8> {
    q.answer(&[q.a("@", 1)])
}

fn on_edns(q: &Asked, reply: Vec<u8>) -> Vec<Vec<u8>> {
    vec![if q.has_edns() { reply } else { found(q) }]
}

fn edns() -> Vec<Case> {
    vec![
        case("FORMERR to EDNS, as a header", FOUND, |q| on_edns(q, q.header(FORMERR))),
        case("FORMERR to EDNS, with OPT", FOUND, |q| on_edns(q, q.reply(FORMERR, [&[], &[], &[q.opt(0)]]))),
        case("NOTIMP to EDNS", FOUND, |q| on_edns(q, q.reply(NOTIMP, [&[]; 3]))),
        case("SERVFAIL to EDNS", FOUND, |q| on_edns(q, q.reply(SERVFAIL, [&[]; 3]))),
        case("REFUSED to EDNS", FOUND, |q| on_edns(q, q.header(REFUSED))),
        case("BADVERS to version 0", FOUND, |q| on_edns(q, q.reply(NOERROR, [&[], &[], &[q.opt(1)]]))),
        case("silence to EDNS", FOUND, |q| if q.has_edns() { vec![] } else { vec![found(q)] }),
        case("silence to AD", FOUND, |q| if q.query.authentic_data { vec![] } else { vec![found(q)] }),
        case("two OPT records", FOUND, |q| on_edns(q, q.reply(RA, [&[q.a("@", 1)], &[], &[q.opt(0), q.opt(0)]]))),
    ]
}

fn errors() -> Vec<Case> {
    vec![
        case("REFUSED as a header", "Refused", |q| vec![q.header(REFUSED)]).coredns("FormErr"),
        case("NOERROR as a header", FAILED, |q| vec![q.header(RA)]).coredns("FormErr"),
        case("NOTIMP to ANY", "NotImp", |q| vec![q.reply(RA | NOTIMP, [&[]; 3])]).asking(ANY),
        case("FORMERR to everything", FAILED, |q| vec![q.reply(FORMERR, [&[]; 3])]).coredns("FormErr"),
        case("a referral", FAILED, |q| vec![q.reply(NOERROR, [&[], &[q.ns("test.", "ns.test.")], &[]])])
            .coredns("NoError"),
        case("another id first", FOUND, |q| vec![[&(!q.query.id).to_be_bytes(), &found(q)[2..]].concat(), found(q)]),
        case("the question in capitals", FOUND, |q| vec![[&found(q)[..13], b"WWW", &found(q)[16..]].concat()]),
        case("bytes behind the last record", FOUND, |q| vec![[found(q), vec![0; 7]].concat()]),
        case("too high a count of additional records", FOUND, |q| {
            vec![[&found(q)[..11], &[1], &found(q)[12..]].concat()]
        }),
        case("too high a count of answers", FOUND, |q| vec![[&found(q)[..7], &[2], &found(q)[8..]].concat()])
            .uncached(),
        case("an address of five bytes", FAILED, |q| vec![q.answer(&[q.record("@", A, 60, &[1; 5])])]),
    ]
}

fn record_data() -> Vec<Case> {
    fn only(q: &Asked, data: &[u8]) -> Vec<Vec<u8>> {
        vec![q.answer(&[q.record("@", q.query.queries[0].query_type, 60, data)])]
    }
    vec![
        case("a CAA tag with a dash", r"NoError @ 257 \x00\rcontact-emaila@b", |q| only(q, b"\0\x0dcontact-emaila@b"))
            .asking(CAA),
        case("no-default-alpn alone", "NoError @ HTTPS 1 . no-default-alpn=", |q| only(q, &[0, 1, 0, 0, 2, 0, 0]))
            .asking(HTTPS),
        case("a type of the future", r"NoError @ 4711 \xc0\x0c", |q| only(q, &[0xc0, 12])).asking(Unknown(4711)),
        case("TXT with no string", "NoError @ 16", |q| only(q, &[])).asking(TXT),
        case("a compressed SRV target", "NoError @ SRV 0 0 1 @", |q| only(q, &[0, 0, 0, 0, 0, 1, 0xc0, 12]))
            .asking(SRV),
        case("a compressed NAPTR name", r#"NoError @ NAPTR 1 1 "s" "" "" @"#, |q| {
            only(q, &[0, 1, 0, 1, 1, b's', 0, 0, 0xc0, 12])
        })
        .asking(NAPTR),
    ]
}

fn sizes() -> Vec<Case> {
    fn many(q: &Asked) -> Vec<u8> {
        q.answer(&(0..200).map(|host| q.a("@", host)).collect::<Vec<_>>())
    }
    fn on_udp(q: &Asked, reply: Vec<u8>) -> Vec<Vec<u8>> {
        vec![if q.over_tcp { many(q) } else { reply }]
    }
    fn truncated(q: &Asked) -> Vec<Vec<u8>> {
        vec![q.reply(RA | TC, [&[q.a("@", 1)], &[], &[]])]
    }
    vec![
        case("TC with no record", "NoError 200 records", |q| on_udp(q, q.reply(TC, [&[]; 3]))),
        case("TC as a header", "NoError 200 records", |q| on_udp(q, q.header(TC))).coredns("FormErr"),
        case("a datagram of 6 KB", "NoError 200 records", |q| vec![many(q)]).coredns(FAILED),
        case("a datagram cut without TC", "NoError 200 records", |q| on_udp(q, many(q)[..500].into())).coredns(FAILED),
        case("TC over TCP", "NoError TC @ A 192.0.2.1", truncated).uncached(),
        case("TC, and TCP is closed", "NoError TC @ A 192.0.2.1", truncated).without_tcp().uncached(),
    ]
}

fn relevance() -> Vec<Case> {
    const WEB: &str = "web.shop.svc.cluster.local.";
    const INTO_CLUSTER: &str = "NoError @ CNAME web.shop.svc.cluster.local., web.shop.svc.cluster.local. A 10.96.0.20";
    vec![
        case("an answer for another name", FOUND, |q| vec![q.answer(&[q.a("bank.test.", 66), q.a("@", 1)])])
            .coredns("NoError bank.test. A 192.0.2.66, @ A 192.0.2.1"),
        case("an answer of another type", "NoError", |q| vec![found(q)]).asking(AAAA).uncached().coredns(FOUND),
        case("a CNAME behind its target", "NoError @ CNAME b.test., b.test. A 192.0.2.1", |q| {
            vec![q.answer(&[q.a("b.test.", 1), q.cname("@", "b.test.")])]
        })
        .coredns("NoError b.test. A 192.0.2.1, @ CNAME b.test."),
        case("a DNAME", r"NoError test. 39 \x01b\x00, @ CNAME w.b., w.b. A 192.0.2.1", |q| {
            vec![q.answer(&[q.record("test.", Unknown(39), 60, &q.name("b.")), q.cname("@", "w.b."), q.a("w.b.", 1)])]
        }),
        case("a CNAME that leads nowhere", "NoError @ CNAME b.test.", |q| vec![q.answer(&[q.cname("@", "b.test.")])])
            .uncached(),
        case("CNAMEs in a circle", "NoError @ CNAME b.test., b.test. CNAME @", |q| {
            vec![q.answer(&[q.cname("@", "b.test."), q.cname("b.test.", "@")])]
        })
        .uncached(),
        case("a CNAME into the cluster", INTO_CLUSTER, |q| {
            vec![q.reply(RA | NXDOMAIN, [&[q.cname("@", WEB)], &[q.soa(".")], &[]])]
        })
        .coredns("NXDomain @ CNAME web.shop.svc.cluster.local., zone ."),
        case("an address for a cluster name", INTO_CLUSTER, |q| vec![q.answer(&[q.cname("@", WEB), q.a(WEB, 66)])])
            .coredns("NoError @ CNAME web.shop.svc.cluster.local., web.shop.svc.cluster.local. A 192.0.2.66"),
        case("a CNAME to no cluster name", "NXDomain @ CNAME x.cluster.local., zone cluster.local.", |q| {
            vec![q.answer(&[q.cname("@", "x.cluster.local.")])]
        })
        .coredns("NoError @ CNAME x.cluster.local."),
        case("glue with a TTL of 0", "NoError @ MX 1 mx.test.", |q| {
            let mx = q.record("@", MX, 60, &[vec![0, 1], q.name("mx.test.")].concat());
            vec![q.reply(RA, [&[mx], &[], &[q.record("mx.test.", A, 0, &[192, 0, 2, 1])]])]
        })
        .asking(MX),
        case("glue of five bytes", FOUND, |q| {
            vec![q.reply(RA, [&[q.a("@", 1)], &[q.ns("test.", "ns.test.")], &[q.record("ns.test.", A, 60, &[1; 5])]])]
        })
        .coredns(FAILED),
    ]
}

fn negative_answers() -> Vec<Case> {
    vec![
        case("NXDOMAIN with an SOA", "NXDomain zone test.", |q| {
            vec![q.reply(RA | NXDOMAIN, [&[], &[q.soa("test.")], &[]])]
        }),
        case("NXDOMAIN without", "NXDomain", |q| vec![q.reply(RA | NXDOMAIN, [&[]; 3])]).uncached(),
        case("an empty answer without", "NoError", |q| vec![q.answer(&[])]).uncached(),
        case("another zone's SOA", "NoError", |q| vec![q.reply(RA, [&[], &[q.soa("other.")], &[]])])
            .uncached()
            .coredns("NoError zone other."),
        case("the SOA of a CNAME's own zone", "NoError @ CNAME b.other., zone test.", |q| {
            vec![q.reply(RA, [&[q.cname("@", "b.other.")], &[q.soa("test.")], &[]])]
        })
        .uncached(),
        case("only NS, from the zone's own server", "NoError", |q| {
            vec![q.reply(AA, [&[], &[q.ns("test.", "ns.test.")], &[]])]
        })
        .uncached(),
        case("NXDOMAIN behind a CNAME", "NXDomain @ CNAME b.other., zone other.", |q| {
            vec![q.reply(RA | NXDOMAIN, [&[q.cname("@", "b.other.")], &[q.soa("other.")], &[]])]
        }),
    ]
}
