//! `explain`, given an address or a DNS name.

use portolan_lab::dns::{self, RecordType};
use portolan_lab::{
    Addresses, BlackHole, Cluster, EndpointSlice, Family, Portolan, Protocol, Service, json, sealed, wait_until,
};
use serde_json::Value;

use crate::BINARY;
use crate::scene::{POD_PORT, Scene, WEB, config, expect_printed, web};

#[test]
fn one_command_says_what_an_address_in_an_error_message_is() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        let (external, balancer) = (Addresses::external(1).v4, Addresses::load_balancer(1).v4);
        let web = web().node_port(30080).external_ips([external]).load_balancer([balancer]);
        let backends = [scene.a.endpoint().pod("web-7d4b9-x2x.node1"), scene.b.endpoint().pod("web-1").not_ready()];
        scene.cluster.apply_service(&web, &backends);
        let misnamed = EndpointSlice::new(&web, Family::V4).suffix("old");
        let misnamed = misnamed.ports([("htp", Protocol::Tcp, POD_PORT), ("tcp", Protocol::Udp, POD_PORT)]);
        scene.cluster.apply(misnamed.endpoints(&[portolan_lab::Endpoint::new([Addresses::pod(2, 5).v4])]));
        scene.cluster.apply_pod(scene.client.object("shop"));
        let _daemon = scene.start("nftables");

        let (node, a, b) = (scene.node.addresses().v4, scene.a.addresses(), scene.b.addresses().v4);
        for (given, kind, words) in [
            (WEB.v4.to_string(), "clusterIP", "10.96.0.80 is the ClusterIP of Service shop/web"),
            (format!("http://[{}]:81/cart", WEB.v6), "clusterIP", "shop/web, but 81 is none of its ports: 80"),
            (format!("{external}:80:"), "externalIP", "is an external IP of Service shop/web"),
            (balancer.to_string(), "loadBalancer", "is a load balancer's address of Service shop/web"),
            ("30080".into(), "nodePort", "Port 30080 is the NodePort for port 80 of Service shop/web"),
            (format!("{node}:30080"), "nodePort", "is an address of the node node1"),
            (
                format!("[{}]:8080", a.v6),
                "backend",
                "is the pod shop/web-7d4b9-x2x.node1, a ready backend of Service shop/web",
            ),
            (b.to_string(), "backend", "is the pod shop/web-1, an unready backend"),
        ] {
            let (text, report) = scene.ask_both(&["explain", &given]);
            expect_printed(&text, &[words]);
            expect_printed(&text, &["used", &a.v4.to_string(), "web-7d4b9-x2x.node1", "ready"]);
            expect_printed(&text, &["UNUSED", r#"no TCP port named "tcp": only "htp" (TCP), "tcp" (UDP)"#]);
            assert_eq!([&report["roles"][0]["kind"], &report["roles"][0]["service"]], [kind, "shop/web"], "{report:#}");
            assert_eq!(report["services"][0]["ports"][0]["endpoints"][0]["pod"], "web-7d4b9-x2x.node1");
        }
        let (_, report) = scene.ask_both(&["explain", &scene.client.addresses().v4.to_string()]);
        assert_eq!([&report["roles"][0]["kind"], &report["roles"][0]["pod"]], ["pod", "shop/client"]);
        expect_printed(&scene.ask_both(&["explain", "192.168.50.53"]).0, &["is a DNS upstream for the zone ."]);
        expect_printed(&scene.ask_both(&["explain", "10.96.7.7:443"]).0, &["it is in the Service range 10.96.0.0/"]);

        scene.cluster.apply_service(&web, &backends[..1]);
        wait_until("the removal to be recorded", || scene.ask(&["explain", &b.to_string()]).1.contains("removed"));
        let (text, report) = scene.ask_both(&["explain", &b.to_string()]);
        expect_printed(&text, &["Service shop/web: removed ", &b.to_string()]);
        assert_eq!((&report["roles"], &report["history"][0]["service"]), (&json!([]), &json!("shop/web")));

        let _outage = BlackHole::new(lab, &scene.node, true);
        let text = scene.ask(&["explain", "shop/web"]).1;
        expect_printed(&text, &["the pods' names are missing, since the API server"]);
        expect_printed(&text, &["used", &a.v4.to_string(), "ready"]);
    });
}

fn settings_of(query: &Value) -> Vec<&str> {
    query["steps"].as_array().unwrap().iter().filter_map(|step| step["setting"].as_str()).collect()
}

#[test]
fn one_command_says_why_a_name_is_denied_and_each_answer_is_what_the_pod_gets() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        scene.serve_web(&[&scene.a]);
        scene.cluster.apply(Service::new("shop", "peers").headless());
        scene.cluster.apply(Service::new("shop", "vendor").external_name("www.outside.test"));
        scene.cluster.apply_pod(scene.client.object("shop"));
        scene.cluster.apply_pod(scene.a.object("blog").set("spec.dnsConfig", json!({"searches": ["outside.test"]})));
        lab.upstream().add_address("www.outside.test", Addresses::external(1).v4);
        let mut config = config("nftables");
        config["dns"] = json!({
            "acl": [
                {"action": "allow", "zones": ["ok.bank.test"]},
                {"action": "block", "zones": ["bank.test"], "clients": [format!("{}/32", scene.client.addresses().v4)]},
            ],
            "rewrites": [{"name": "other.test", "to": "a.test"}, {"suffix": "old.test", "to": "ads.test"}],
            "answers": [{"zone": "v6.test", "types": ["AAAA"], "result": "empty"}, {"zone": "ads.test", "result": "nxdomain"}],
            "records": [{"name": "*.apps.test", "type": "A", "value": "192.0.2.9"}],
            "hosts": {"git.test": ["192.0.2.8"]},
            "zoneFiles": [{"zone": "corp.test", "text": "@ 60 SOA ns admin 1 60 60 60 60\nwiki 60 A 192.0.2.7\n"}],
            "forwardExcept": ["lan.test"],
            "stubZones": {"stub.test": ["192.168.50.53"]},
        });
        let _daemon = Portolan::start(BINARY, &scene.node, &scene.cluster, config);
        scene.client.search_as_in("shop", Addresses::CLUSTER_DNS.v4, &[]);
        let counted =
            || scene.metrics().lines().filter(|it| it.starts_with("portolan_dns_queries_total")).collect::<String>();

        for (name, result, settings, words) in [
            ("my.bank.test", "REFUSED", &["dns.acl[1]"][..], "dns.acl[1] refuses it for the client 10.244.1.2"),
            (
                "x.old.test",
                "NXDOMAIN",
                &["dns.rewrites[1]", "dns.answers[1]"],
                "x.ads.test.: dns.answers[1] has a fixed answer",
            ),
            ("a.lan.test", "NXDOMAIN", &["dns.forwardExcept"], "keeps it from being forwarded"),
            ("a.stub.test", "NXDOMAIN", &["dns.stubZones[stub.test]"], "192.168.50.53:53 said NXDOMAIN"),
            ("peers.shop.svc.cluster.local.", "NXDOMAIN", &[], "Service shop/peers, which is headless and has 0 ready"),
            ("wbe.shop.svc.cluster.local.", "NXDOMAIN", &[], "the cluster has no Service shop/wbe"),
            ("web", "NOERROR", &[], "it is the Service shop/web, which has 2 ready"),
            ("a.apps.test", "NOERROR", &["dns.records"], "has a wildcard for it"),
            ("git.test", "NOERROR", &["dns.hosts"], "git.test. "),
            ("wiki.corp.test", "NOERROR", &["dns.zoneFiles"], "has the zone corp.test."),
            (
                "www.outside.test",
                "NOERROR",
                &["dns.resolvConf"],
                "the cache had no current answer, and 192.168.50.53:53 said NOERROR",
            ),
            ("vendor", "NOERROR", &["dns.resolvConf"], "the cache holds the answer of 192.168.50.53:53, NOERROR, for "),
        ] {
            let before = counted();
            let (text, report) = scene.ask_both(&["explain", name, "--pod", "shop/client"]);
            assert_eq!(counted(), before, "an explanation is no client's query");
            let last = report["queries"].as_array().unwrap().last().unwrap();
            assert_eq!((last["result"].as_str().unwrap(), &settings_of(last)[..]), (result, settings), "{text}");
            expect_printed(&text, &[words]);
            expect_printed(&text, &["Answer: ", result]);

            let records = last["records"].as_array().unwrap().iter();
            let explained = records.filter_map(|record| record.as_str()?.rsplit(' ').next()?.parse().ok()).collect();
            let reply =
                scene.client.dns_query(Addresses::CLUSTER_DNS.v4, last["name"].as_str().unwrap(), RecordType::A);
            assert_eq!(dns::addresses(&reply.unwrap()), explained, "{name}");
            assert!(scene.client.resolve(name).into_iter().filter(|it| it.is_ipv4()).eq(explained), "glibc on {name}");
        }

        let (text, report) = scene.ask_both(&["explain", "www", "--pod", "blog/a"]);
        expect_printed(
            &text,
            &["Search list: blog.svc.cluster.local svc.cluster.local cluster.local outside.test (ndots:5)"],
        );
        let names: Vec<_> =
            report["queries"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap()).collect();
        assert_eq!(
            names,
            ["www.blog.svc.cluster.local.", "www.svc.cluster.local.", "www.cluster.local.", "www.outside.test."]
        );
        expect_printed(&scene.ask_both(&["explain", "my.bank.test"]).0, &["Answer: NXDOMAIN"]);
        expect_printed(
            &scene.ask_both(&["explain", "_tcp._tcp.web.shop", "--type", "srv"]).0,
            &["SRV 0 50 80 web.shop."],
        );
        expect_printed(&scene.ask(&["explain", "web", "--type", "B"]).1, &["\"B\" is no record type"]);
    });
}
