use crate::config::{Config, UpstreamAddress};

#[test]
fn upstreams_get_their_protocols_port() {
    for (written, meant) in [
        ("192.0.2.53", "192.0.2.53:53"),
        ("udp://2001:db8::53", "[2001:db8::53]:53"),
        ("tcp://[2001:db8::53]", "tcp://[2001:db8::53]:53"),
        ("tls://192.0.2.53", "tls://192.0.2.53:853"),
        ("tls://192.0.2.53:8853#dns.corp.test", "tls://192.0.2.53:8853#dns.corp.test"),
    ] {
        assert_eq!(written.parse::<UpstreamAddress>().unwrap().to_string(), meant);
    }
}

#[test]
fn a_wrong_setting_is_named_with_its_cause() {
    for (setting, expected) in [
        ("upstreams: [dns.corp.test]", "dns.upstreams[0]: \"dns.corp.test\" is not an address"),
        ("upstreams: ['https://192.0.2.1']", "unknown protocol"),
        ("upstreams: ['192.0.2.1#dns.corp.test']", "needs tls://"),
        ("clusterDomain: .", "dns.clusterDomain: expected a name"),
        ("clusterDomain: a..b", "is not a domain name"),
        ("hosts: {'*.corp.test': [192.0.2.1]}", "is a wildcard"),
        ("hosts: {git.corp.test: []}", "dns.hosts.git.corp.test: expected at least one"),
        ("stubZones: {192.0.2.0/24: [192.0.2.1]}", "write its reverse zone"),
        ("stubZones: {Cluster.Local.: [192.0.2.1]}", "this is the cluster domain"),
        ("stubZones: {a.test: [192.0.2.1], A.test.: [192.0.2.2]}", "listed twice"),
        ("ttl: 1500ms", "dns.ttl: a TTL is a whole number"),
        ("maxUdpSize: 100", "dns.maxUdpSize: expected 512"),
        ("rewrites: [{to: a.test}]", "dns.rewrites[0]: expected exactly one"),
        ("rewrites: [{regex: 'a)(b', to: a.test}]", "not a regular expression: unopened group"),
        ("rewrites: [{regex: '(a)', to: '{2}.test'}]", "dns.rewrites[0].to: each {N}"),
        ("rewrites: [{regex: '(a)', to: '$1.test'}]", "{1} may stand for"),
        ("answers: [{zone: a.test}]", "dns.answers[0]: expected either"),
        ("answers: [{zone: a.test, types: [AAAA], result: nxdomain}]", "use `result: empty`"),
        ("answers: [{zone: a.test, addresses: ['::1'], records: [{type: CNAME, value: b}]}]", "no other record"),
        ("rewrites: [{substring: '', to: a}]", "dns.rewrites[0].substring: expected a part"),
        ("rewrites: [{substring: a, to: 'b c'}]", "dns.rewrites[0].to: expected a part"),
        ("records: [{name: 'a.*.test', type: A, value: 192.0.2.1}]", "may only be the first label"),
        ("records: [{name: a.test, type: MX, value: mail.test}]", "such as `10 mail.corp.example`"),
        ("records: [{name: a.test, type: A, value: 192.0.2.1 192.0.2.2}]", "a record of its own"),
        ("records: [{name: a.test, type: TXT, value: x}, {name: A.test., type: CNAME, value: b}]", "has a CNAME"),
        ("zoneFiles: [{zone: a.test}]", "dns.zoneFiles[0]: expected either path or text"),
        ("zoneFiles: [{zone: a.test, text: 'www A nowhere'}]", "in the zone's own text, line 1: "),
        ("zoneFiles: [{zone: cluster.local, path: /db}]", "is also dns.clusterDomain"),
        ("externalZones: [{zone: a.test}, {zone: A.test}]", "is also dns.externalZones[0].zone"),
        (
            "{multicluster: true, clustersetDomain: clusterset.local, stubZones: {clusterset.local: [192.0.2.1]}}",
            "is also in dns.stubZones",
        ),
        ("{forwardExcept: [a.test], stubZones: {a.test: [192.0.2.1]}}", "also in dns.forwardExcept"),
        ("cache: {zones: [{zone: a.test}, {zone: a.test.}]}", "listed twice"),
        ("acl: [{action: block, clients: [10.0.0.0/33]}]", "from 0 to 32"),
        ("acl: [{action: block, clients: [10.0.0.1]}]", "write 10.0.0.1/32"),
        ("rateLimit: {burst: 5}", "no effect without queriesPerSecond"),
        ("dns64: {prefix: '64:ff9b::/80'}", "dns.dns64.prefix: expected a prefix of"),
        ("{podNames: false, verifyPodNames: true}", "dns.podNames is false"),
    ] {
        let faults = Config::parse(&format!("dns:\n  {setting}\n")).unwrap_err();
        assert!(faults[0].to_string().contains(expected) && faults[0].line == Some(2), "{setting} gave {faults:?}");
    }
}
