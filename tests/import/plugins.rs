//! The plugins and options beyond a usual Corefile. CoreDNS runs each, and Portolan runs what was imported from it.

use std::fs;

use portolan_lab::dns::{Message, RecordType, RecordType::*};
use portolan_lab::{Addresses, Cluster, Endpoint, Family, Lab, Protocol, Service, json, sealed};

use crate::scene::{Pair, Scene};
use crate::{import, save};

type Questions<'a> = &'a [(&'a str, &'a [RecordType])];

const ADDRESSES: &[RecordType] = &[A, AAAA];
const ZONE_FILE: &str = r#"$TTL 300
@        IN SOA ns admin ( 7 ; the serial
                           2h 30m 1d 60 )
         IN NS  ns
         IN MX  10 mail
         IN A   192.0.2.1
ns       IN A   192.0.2.2
mail  60 IN A   192.0.2.3
      60 IN AAAA 2001:db8::3
Www      IN CNAME @
shop     IN CNAME web.shop.svc.cluster.local.
away     IN CNAME www.outside.test.
key      IN TXT ( "v=DKIM1; k=rsa; "
                  "p=abc" )
_ldap._tcp IN SRV 0 100 389 mail
*.apps   IN A   192.0.2.4
a.b.apps IN A   192.0.2.5
*.alias  IN CNAME mail
@        IN CAA 0 issue "ca.test"
"#;

/// `options` are those of `kubernetes`, and `plugins` and `blocks` follow it.
fn corefile(options: &str, plugins: &str, blocks: &str) -> String {
    let kubernetes = format!("kubernetes cluster.local {{\npods insecure\n{options}\n}}");
    format!(".:53 {{\n{kubernetes}\n{plugins}\n}}\n{blocks}")
}

fn start<'a>(lab: &Lab, scene: &'a Scene, corefile: &str) -> Pair<'a> {
    let file = save(lab.gateway(), "Corefile", corefile);
    let (config, notes) = import("--corefile", &file);
    assert!(!notes.contains("not carried over:"), "{notes}");
    scene.start(corefile, file.parent().unwrap(), 53, config)
}

/// The code and the answers. A negative answer of a zone of ours comes with its SOA's names.
fn said(reply: Message) -> String {
    let mut answers: Vec<_> = reply.answers.iter().map(|record| record.to_string().to_lowercase()).collect();
    answers.sort();
    let soa = reply.authorities.iter().filter(|it| answers.is_empty() && it.record_type() == SOA && !it.name.is_root());
    let soa = soa.map(|it| format!("{} {}", it.name, it.data.to_string().split(' ').take(2).collect::<String>()));
    format!("{} {answers:?} {:?}", reply.response_code, soa.collect::<Vec<_>>())
}

/// `answered` of the questions must get records, so that two servers that both fail do not pass.
#[track_caller]
fn assert_alike(pair: &Pair, family: Family, questions: Questions, answered: usize) {
    let (mut found, mut differences) = (0, Vec::new());
    for (name, kind) in questions.iter().flat_map(|(name, kinds)| kinds.iter().map(move |kind| (name, *kind))) {
        let replies = pair.ask_over(family, name, kind);
        found += usize::from(!replies[1].answers.is_empty());
        let [ours, theirs] = replies.map(said);
        differences
            .extend((ours != theirs).then(|| format!("{name} {kind}\n  Portolan: {ours}\n  CoreDNS:  {theirs}")));
    }
    assert!(differences.is_empty() && found == answered, "{found} answered\n{}", differences.join("\n"));
}

fn service(namespace: &str, name: &str) -> Service {
    Service::new(namespace, name).port("http", Protocol::Tcp, 80, 8080)
}

#[test]
fn zone_files_records_rewrites_and_forwarding_for_one_zone_are_answered_alike() {
    sealed(|lab| {
        let cluster = Cluster::api_server(lab);
        let scene = Scene::new(lab, &cluster);
        scene.publish(&["www.outside.test", "a.lab.test", "a.open.lab.test", "a.new.b.new.brief.test", "a.old.x.test"]);
        fs::write(lab.gateway().path("Corefile").with_file_name("db.corp"), ZONE_FILE).unwrap();
        let plugins = r#"file db.corp corp.test
            template IN ANY alias.test {
              answer "{{ .Name }} 20 IN CNAME web.shop.svc.cluster.local."
            }
            template IN TXT text.test {
              answer "{{ .Name }} 20 IN TXT \"a b\""
            }
            template IN MX text.test {
              answer "{{ .Name }} 20 IN MX 10 mail.corp.test."
            }
            template IN SRV text.test {
              answer "{{ .Name }} 20 IN SRV 0 1 80 www.corp.test."
            }
            template IN PTR 113.0.203.in-addr.arpa {
              answer "{{ .Name }} 20 IN PTR host.corp.test."
            }
            forward . 192.0.2.53 {
              except closed.test
            }"#;
        let blocks = "lab.test:53 {\nforward . 192.0.2.85\ncache 20\n}
            brief.test:53 {\nrewrite name substring old new\nforward . 192.0.2.85\ncache 7\n}\n";
        let pair = start(lab, &scene, &corefile("", plugins, blocks));
        let questions: Questions = &[
            ("corp.test", &[A, AAAA, MX, NS, SOA, CAA]),
            ("mail.corp.test", &[A, AAAA, TXT]),
            ("www.corp.test", &[A, CNAME]),
            ("shop.corp.test", ADDRESSES),
            ("away.corp.test", &[A]),
            ("key.corp.test", &[TXT, A]),
            ("_ldap._tcp.corp.test", &[SRV]),
            ("_tcp.corp.test", &[SRV]),
            ("x.apps.corp.test", ADDRESSES),
            ("x.y.apps.corp.test", &[A]),
            ("a.b.apps.corp.test", &[A]),
            ("x.alias.corp.test", ADDRESSES),
            ("none.corp.test", ADDRESSES),
            ("x.alias.test", ADDRESSES),
            ("x.text.test", &[TXT, MX, SRV, A]),
            ("7.113.0.203.in-addr.arpa", &[PTR]),
            ("www.outside.test", &[A]),
            ("a.lab.test", &[A]),
            ("a.old.x.test", &[A]),
        ];
        assert_alike(&pair, Family::V4, questions, 28);
        // This name exists, since another is below it. CoreDNS 1.8 gives it the wildcard, against RFC 4592.
        assert_eq!(pair.ask("b.apps.corp.test", A).map(|it| it.answers.len()), [0, 1]);
        // CoreDNS answers with the new name, and fails what it does not forward. The import says so.
        let [ours, theirs] =
            pair.ask("a.old.b.old.brief.test", A).map(|it| (it.answers[0].ttl, it.answers[0].data.clone()));
        assert_eq!((ours.0, &ours), (7, &theirs));
        assert_eq!(pair.ask("a.closed.test", A).map(|it| u16::from(it.response_code)), [3, 2]);
        assert!(scene.was_asked("a.old.x.test") && !scene.was_asked("a.closed.test"));
    });
}

#[test]
fn the_options_of_kubernetes_and_external_zones_are_answered_alike() {
    sealed(|lab| {
        let cluster = Cluster::api_server(lab);
        let scene = Scene::new(lab, &cluster);
        scene.publish(&["lb.outside.test"]);
        let pod = |host, name| Endpoint::new([Addresses::pod(2, host).v4]).set("targetRef", json!({"name": name}));
        let pods = [pod(1, "zoo-abc"), pod(2, "zoo-def").hostname("leader"), Endpoint::new([Addresses::pod(2, 3).v4])];
        cluster.apply_service(&service("shop", "zoo").headless(), &pods);
        cluster
            .apply_service(&service("shop", "down").cluster_ips(Addresses::cluster_ip(22)), &[pod(4, "a").not_ready()]);
        cluster.apply_service(&service("shop", "up").cluster_ips(Addresses::cluster_ip(23)), &[pod(5, "up-1")]);
        let exposed = |name, number| service("edge", name).cluster_ips(Addresses::cluster_ip(number));
        let [one, two, three] = [1, 2, 3].map(Addresses::external);
        cluster.apply(exposed("both", 24).load_balancer(one).external_ips([two.v4]));
        cluster.apply(exposed("proxied", 25).load_balancer([]).ingress(json!({"ip": three.v4, "ipMode": "Proxy"})));
        cluster.apply(exposed("named", 26).load_balancer([]).ingress(json!({"hostname": "lb.outside.test"})));

        // CoreDNS takes the TTL of the zone's SRV and CNAME records from `kubernetes`.
        let plugins = "k8s_external lb.test {\nttl 9\n}\nforward . 192.0.2.53";
        let pair = start(lab, &scene, &corefile("endpoint_pod_names\nignore empty_service\nttl 9", plugins, ""));
        let questions: Questions = &[
            ("zoo-abc.zoo.shop.svc.cluster.local", &[A, SRV]),
            ("10-244-2-1.zoo.shop.svc.cluster.local", &[A]),
            ("leader.zoo.shop.svc.cluster.local", &[A]),
            ("zoo-def.zoo.shop.svc.cluster.local", &[A]),
            ("10-244-2-3.zoo.shop.svc.cluster.local", &[A]),
            ("_http._tcp.zoo.shop.svc.cluster.local", &[SRV]),
            ("up.shop.svc.cluster.local", ADDRESSES),
            ("up-1.up.shop.svc.cluster.local", &[A]),
            ("down.shop.svc.cluster.local", &[A, AAAA, SRV]),
            ("web.shop.svc.cluster.local", &[A]),
            ("both.edge.lb.test", &[A, AAAA, SRV, TXT]),
            ("_http._tcp.both.edge.lb.test", &[SRV]),
            ("_ftp._tcp.both.edge.lb.test", &[SRV]),
            ("proxied.edge.lb.test", ADDRESSES),
            ("named.edge.lb.test", &[A]),
            ("ingress.edge.lb.test", &[A]),
            ("zoo.shop.lb.test", &[A]),
            ("edge.lb.test", &[A]),
            ("none.lb.test", &[A]),
            ("lb.test", &[A, NS]),
        ];
        assert_alike(&pair, Family::V4, questions, 15);
        // Only later versions of CoreDNS have this record.
        assert_eq!(pair.ask("_http._tcp.named.edge.lb.test", SRV).map(|it| it.answers.len()), [1, 0]);
    });
}

#[test]
fn verified_pods_autopath_access_rules_and_dns64_are_answered_alike() {
    sealed(|lab| {
        let cluster = Cluster::api_server(lab);
        let scene = Scene::new(lab, &cluster);
        scene.publish(&[
            "www.outside.test",
            "a.secret.test",
            "a.open.secret.test",
            "a.quiet.test",
            "a.lab.secret.test",
        ]);
        scene.publish(&["both.outside.test"]);
        scene.publish_as("both.outside.test", "2001:db8::1".parse().unwrap());
        cluster.apply_pod(scene.client.object("shop"));
        let client = scene.client.addresses().v4;
        let plugins = format!(
            "autopath @kubernetes\ndns64 2001:db8:64::/48\nforward . 192.0.2.53
             acl open.secret.test {{\nallow net {client}\n}}
             acl secret.test {{\nallow net 198.51.100.0/24\nblock\n}}
             acl quiet.test {{\nfilter type A TXT\n}}"
        );
        let text = corefile("", &plugins, "lab.secret.test:53 {\nforward . 192.0.2.85\n}\n");
        let pair = start(lab, &scene, &text.replace("pods insecure", "pods verified"));

        let dashed = client.to_string().replace('.', "-");
        let [own, elsewhere] = ["shop", "edge"].map(|namespace| format!("{dashed}.{namespace}.pod.cluster.local"));
        let questions: Questions = &[
            (&own, &[A]),
            (&elsewhere, &[A]),
            ("10-1-2-3.shop.pod.cluster.local", &[A]),
            ("a.secret.test", ADDRESSES),
            ("a.open.secret.test", &[A]),
            ("a.lab.secret.test", &[A]),
            ("a.quiet.test", &[A, TXT]),
            ("www.outside.test", ADDRESSES),
        ];
        assert_alike(&pair, Family::V4, questions, 4);
        let questions: Questions = &[
            ("www.outside.test", ADDRESSES),
            ("both.outside.test", &[AAAA]),
            ("none.outside.test", &[AAAA]),
            ("web.shop.svc.cluster.local", &[AAAA]),
            ("a.open.secret.test", &[A]),
        ];
        assert_alike(&pair, Family::V6, questions, 4);

        // Only the TTL of the CNAME differs.
        for stem in ["www.outside.test", "ingress.edge"] {
            let replies = pair.ask(&format!("{stem}.shop.svc.cluster.local"), A);
            let [ours, theirs] =
                replies.map(|it| it.answers.into_iter().map(|it| (it.name, it.data)).collect::<Vec<_>>());
            assert_eq!((ours.len(), &ours), (2, &theirs));
        }
    });
}
