//! Small Corefiles with a trap in each. Every answer is CoreDNS's, or a note says why it is not.

use std::fs;

use portolan_lab::dns::{Message, RecordType};
use portolan_lab::{Cluster, json, sealed};

use crate::scene::Scene;
use crate::{import_with, save};

/// The upstreams know these, and every case is asked for each.
const EXTERNAL: [&str; 16] = [
    "www.outside.test",
    "acme.test",
    "x.acme.test",
    "x.y.acme.test",
    "old.acme.test",
    "new.acme.test",
    "x.eu.acme.test",
    "x.other.test",
    "old.other.test",
    "new.other.test",
    "x.acme.test.outside.test",
    "acme.moved",
    "x.acme.moved",
    "x.y.acme.moved",
    "x.other.moved",
    "x.moved",
];
const OTHERS: [(&str, RecordType); 7] = [
    ("web.shop.svc.cluster.local", RecordType::A),
    ("web.acme.test", RecordType::A),
    ("web.shop.svc.second.local", RecordType::A),
    ("x.acme.test", RecordType::AAAA),
    ("20.0.96.10.in-addr.arpa", RecordType::PTR),
    ("9.2.0.192.in-addr.arpa", RecordType::PTR),
    ("7.100.51.198.in-addr.arpa", RecordType::PTR),
];

struct Case {
    /// The zones of `kubernetes`, in the block for `.`.
    cluster: &'static str,
    /// The other plugins of that block.
    root: &'static str,
    blocks: &'static str,
    /// The questions whose answers change, and words of the note that says so.
    changes: Option<(&'static [&'static str], &'static str)>,
}

const ALIKE: Case =
    Case { cluster: "cluster.local in-addr.arpa ip6.arpa", root: "forward . 192.0.2.53", blocks: "", changes: None };

const REWRITES: [Case; 7] = [
    Case {
        blocks: r"acme.test {
            rewrite name regex (.+)\.(.+)\.test {1}.{2}.moved
            forward . 192.0.2.53
        }",
        ..ALIKE
    },
    Case {
        blocks: r"acme.test other.test {
            rewrite name prefix old new
            rewrite name suffix .test .moved
            forward . 192.0.2.53
        }",
        ..ALIKE
    },
    Case {
        root: r"rewrite name regex ^(x)\..*\.test\.$ {1}.moved
                forward . 192.0.2.53",
        blocks: r"acme.test {
            rewrite name substring old new
            forward . 192.0.2.85
        }
        eu.acme.test {
            forward . 192.0.2.54:5300
        }",
        ..ALIKE
    },
    Case {
        root: r"rewrite name regex ^(.*)\.(moved|test)$ www.outside.test
                rewrite name regex (.*)\.Other\.test {1}.moved
                forward . 192.0.2.53",
        ..ALIKE
    },
    Case {
        cluster: "cluster.local second.local in-addr.arpa ip6.arpa",
        root: "rewrite name web.acme.test web.shop.svc.second.local\n forward . 192.0.2.53",
        ..ALIKE
    },
    Case {
        blocks: r"acme.test {
            rewrite name regex ^(x)\.acme\.test\.$ {1}.moved
            forward . 192.0.2.85
        }",
        changes: Some((&["x.acme.test A"], "the new name is looked up as a client's would be")),
        ..ALIKE
    },
    Case {
        root: r"rewrite name regex ^(x)\.other\.test\.$ {1}.acme.test
                forward . 192.0.2.53",
        blocks: "acme.test {\n forward . 192.0.2.85\n}",
        changes: Some((&["x.other.test A"], "the new name is looked up as a client's would be")),
        ..ALIKE
    },
];

const FIXED_ANSWERS: [Case; 3] = [
    Case {
        root: "template IN A x.acme.test {\n answer \"{{ .Name }} 9 IN A 192.0.2.1\"\n}
               template IN AAAA {\n rcode NOERROR\n}
               forward . 192.0.2.53",
        blocks: "x.acme.test {
            template IN A {\n answer \"{{ .Name }} 9 IN A 192.0.2.2\"\n}
            template IN AAAA {\n answer \"{{ .Name }} 9 IN AAAA 2001:db8::2\"\n}
        }",
        ..ALIKE
    },
    Case {
        root: "template IN ANY x.acme.test {\n answer \"{{ .Name }} 9 IN A 192.0.2.1\"\n}\n forward . 192.0.2.53",
        changes: Some((&["x.acme.test AAAA"], "only to a question for its own type")),
        ..ALIKE
    },
    Case {
        blocks: "acme.test {\n hosts {\n 192.0.2.9 x.acme.test\n fallthrough\n}\n forward . 192.0.2.85\n}",
        changes: Some((&["9.2.0.192.in-addr.arpa PTR"], "its addresses get PTR records")),
        ..ALIKE
    },
];

const UPSTREAMS: [Case; 6] = [
    Case { root: "forward . /etc/resolv.conf corp.conf 192.0.2.53 {\n policy sequential\n}", ..ALIKE },
    // Nothing listens at the address in dead.conf, so the second file's server answers.
    Case { root: "forward . dead.conf corp.conf 192.0.2.53 {\n policy sequential\n}", ..ALIKE },
    Case {
        root: "forward . /etc/resolv.conf",
        blocks: "eu.acme.test {\n forward . /etc/resolv.conf\n}\nacme.test {\n forward . 192.0.2.85\n}",
        ..ALIKE
    },
    Case {
        blocks: "other.test {\n forward x.other.test 192.0.2.85\n}",
        changes: Some((&["old.other.test A", "new.other.test A"], "names that this block does not answer")),
        ..ALIKE
    },
    Case {
        blocks: "in-addr.arpa {\n forward . 192.0.2.85\n}",
        changes: Some((
            &["20.0.96.10.in-addr.arpa PTR"],
            "the reverse names of Services and endpoints are answered first",
        )),
        ..ALIKE
    },
    Case {
        cluster: "cluster.local 10.244.0.0/16",
        changes: Some((&["20.0.96.10.in-addr.arpa PTR"], "the reverse names of all Services")),
        ..ALIKE
    },
];

#[test]
fn rewrites_keep_to_their_blocks() {
    compare(&REWRITES);
}

#[test]
fn hosts_and_templates_are_answered_alike_or_noted() {
    compare(&FIXED_ANSWERS);
}

#[test]
fn each_name_goes_to_the_same_upstream_or_is_noted() {
    compare(&UPSTREAMS);
}

/// The lab has no kube-dns. NodeLocal DNSCache turns its ConfigMap into a Corefile such as this one.
#[test]
fn kube_dnss_config_map_is_answered_as_the_corefile_that_it_stands_for() {
    sealed(|lab| {
        let cluster = Cluster::api_server(lab);
        let scene = Scene::new(lab, &cluster);
        scene.publish(&EXTERNAL);
        let data = json!({
            "stubDomains": r#"{"acme.test": ["192.0.2.85"], "eu.acme.test": ["192.0.2.54:5300"]}"#,
            "upstreamNameservers": r#"["192.0.2.53"]"#,
        });
        let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "kube-dns"}, "data": data});
        let file = save(lab.gateway(), "kube-dns.json", &map.to_string());
        let (mut config, _) = import_with(&["--strict".as_ref(), "--corefile".as_ref(), file.as_os_str()]);
        config["dns"]["cache"]["maxTtl"] = json!("1h");
        let blocks = "acme.test {\n forward . 192.0.2.85\n}\neu.acme.test {\n forward . 192.0.2.54:5300\n}";
        let pair = scene.start(&Case { blocks, ..ALIKE }.corefile(), lab.folder(), 53, config);
        for name in EXTERNAL {
            let [ours, theirs] = pair.ask(name, RecordType::A).map(outcome);
            assert!(ours == theirs && ours.contains("198.18."), "{name}: {ours} and {theirs}");
        }
    });
}

impl Case {
    fn corefile(&self) -> String {
        let Self { cluster, root, blocks, .. } = self;
        let options = "pods insecure\nfallthrough in-addr.arpa ip6.arpa";
        format!(". {{\nkubernetes {cluster} {{\n{options}\n}}\n{root}\n}}\n{blocks}\n")
    }
}

fn compare(cases: &[Case]) {
    sealed(|lab| {
        let cluster = Cluster::api_server(lab);
        let scene = Scene::new(lab, &cluster);
        scene.publish(&EXTERNAL);
        let host = lab.gateway();
        host.ip("address add 192.0.2.99/32 dev lan");
        for (name, server) in [("dead.conf", "192.0.2.99"), ("corp.conf", "192.0.2.85")] {
            fs::write(host.path("Imported").with_file_name(name), format!("nameserver {server}\n")).unwrap();
        }
        let resolv_conf = save(host, "node.conf", &fs::read_to_string("/etc/resolv.conf").unwrap());
        let mut faults = Vec::new();
        for case in cases {
            let corefile = case.corefile();
            let file = save(host, "Imported", &corefile);
            let (config, notes) = import_with(&[
                "--corefile".as_ref(),
                file.as_os_str(),
                "--resolv-conf".as_ref(),
                resolv_conf.as_os_str(),
            ]);
            let pair = scene.start(&corefile, file.parent().unwrap(), 53, config);
            let (mut changed, mut details) = (Vec::new(), String::new());
            for (name, kind) in EXTERNAL.map(|name| (name, RecordType::A)).into_iter().chain(OTHERS) {
                let [ours, theirs] = pair.ask(name, kind).map(outcome);
                if ours != theirs {
                    changed.push(format!("{name} {kind}"));
                    details += &format!("{name} {kind}\n  Portolan: {ours}\n  CoreDNS:  {theirs}\n");
                }
            }
            let (expected, note) = case.changes.unwrap_or_default();
            if changed != expected || !notes.contains(note) {
                faults.push(format!("{corefile}{notes}expected {:?}, and found:\n{details}", case.changes));
            }
        }
        assert!(faults.is_empty(), "{}", faults.join("\n\n"));
    });
}

/// Without the records' owners: CoreDNS leaves the new name there, unless a rewrite has `answer name`.
fn outcome(reply: Message) -> String {
    let mut answers: Vec<_> = reply.answers.iter().map(|record| format!("{} {}", record.ttl, record.data)).collect();
    answers.sort();
    format!("{:?} {answers:?}", reply.metadata.response_code)
}
