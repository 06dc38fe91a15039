//! What the operator sees, and can turn off.

use std::time::Duration;

use jiff::Timestamp;
use portolan_lab::{Arrivals, Cluster, Fault, Outcome, Protocol, Service, Wiring, json, sealed, wait_for, wait_until};
use serde_json::Value;

use crate::scene::{POD_PORT, RATE, Scene, WEB, config, expect_no_failure, warm, web};

#[test]
fn an_ejection_shows_in_explain_status_the_log_a_metric_and_an_event() {
    sealed(|lab| {
        let scene = Scene::with(lab, Wiring::Routed, Cluster::api_server);
        let daemon = scene.start("nftables");
        let _traffic = warm(vec![scene.probe()], RATE);
        let (before, address) = (Timestamp::now(), scene.b.addresses().v4);
        scene.b.fail(Fault::Silence);
        scene.wait_for_ejected([address]);

        let ejection = scene.status()["ejected"][0].clone();
        let since: Timestamp = ejection["since"].as_str().unwrap().parse().unwrap();
        assert!((before..Timestamp::now()).contains(&since), "{ejection}");
        assert!(
            ejection["failures"].as_u64() > Some(3) && ejection["answersByOthers"].as_u64() > Some(3),
            "{ejection}"
        );
        assert_eq!([&ejection["service"], &ejection["port"]], ["shop/web", "10.96.0.80:80/TCP"]);
        let words = format!("ejected since {since:.0}: ");
        let status = scene.ask(&["status"]);
        assert!(status.contains(&format!("Ejected:   1\n  {address}:8080 of Service shop/web, {words}")), "{status}");
        let explained = wait_for("explain", || match scene.ask(&["explain", "shop/web"]) {
            text if text.contains(&format!("UNUSED {address:<16} {words}")) && !text.contains("->") => Ok(text),
            text => Err(text),
        });
        println!("{status}{explained}");
        daemon.wait_for_log(&format!("Service shop/web: the backend {address}:8080 is {words}"));
        assert_eq!(scene.metric("portolan_ejected_backends"), 1);

        let events = || {
            // The API server writes Events about Services too.
            let path = "/apis/events.k8s.io/v1/namespaces/shop/events?fieldSelector=reason=BackendEjected";
            let list = scene.cluster.api().request("GET", path, None);
            serde_json::from_str::<Value>(&list.unwrap()).unwrap()["items"].take()
        };
        wait_until("the Event", || events()[0]["reason"] == "BackendEjected");
        assert!(events()[0]["note"].as_str().unwrap().contains(&format!("{address}:8080")));
        assert_eq!((events()[0]["regarding"]["name"].as_str(), events().get(1)), (Some("web"), None));
    });
}

/// A third of the connections then fail, as under kube-proxy.
#[test]
fn the_annotation_and_the_setting_each_turn_it_off_and_on_again() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let daemon = scene.start("nftables");
        let traffic = warm(vec![scene.probe().timeout(Duration::from_secs(4))], RATE);
        let all = [&scene.a, &scene.b, &scene.c];
        let annotate = |on: bool| scene.serve(&web().annotation("portolan/failover", &on.to_string()), &all);
        let configure = |on: bool| daemon.set_config(config("nftables", json!({"enabled": on})));
        for switch in [&annotate as &dyn Fn(bool), &configure] {
            scene.b.fail(Fault::Refusal);
            scene.wait_for_ejected([scene.b.addresses().v4]);
            switch(false);
            scene.wait_for_ejected([]);
            wait_until("refusals", || traffic.next(20).iter().any(|it| it.outcome == Outcome::Refused));
            scene.b.fail(Fault::Silence);
            let timed_out = traffic.next(90).iter().filter(|it| it.outcome == Outcome::TimedOut).count();
            assert!((12..50).contains(&timed_out), "{timed_out} of 90");
            switch(true);
            scene.wait_for_ejected([scene.b.addresses().v4]);
            expect_no_failure(&traffic.next(30));
        }

        annotate(false);
        wait_until("the note", || scene.ask(&["explain", "shop/web"]).contains("portolan/failover turns off"));
        scene.serve(&web().annotation("portolan/failover", "off"), &all);
        let problem = "Service shop/web: the annotation portolan/failover: \"off\" is unknown, and is taken as true";
        wait_until("the problem", || scene.ask(&["status"]).contains(problem));
    });
}

#[test]
fn udp_is_left_alone() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let service = Service::new("shop", "web").cluster_ips(WEB).port("", Protocol::Udp, 80, POD_PORT);
        let deaf = scene.node.add_pod("deaf");
        scene.serve(&service, &[&scene.a, &deaf]);
        let _daemon = scene.start("nftables");
        let probe = portolan_lab::Probe::new(&scene.client, Protocol::Udp, (WEB.v4, 80));
        let attempts = Arrivals::start(vec![probe], RATE).next(150);
        assert!(attempts[100..].iter().any(|it| it.outcome == Outcome::Refused), "{attempts:?}");
        assert_eq!(scene.ejections(), 0);
    });
}

/// The timeout policy holds a copy of every TCP timeout.
#[test]
fn established_connections_get_the_timeout_of_the_settings_and_of_later_sysctls() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let _daemon = scene.start("nftables");
        let seconds_left = || {
            let mut connection = scene.probe().connect().unwrap();
            let port = connection.ask().answer().unwrap().source.port().to_string();
            let listed = || scene.node.run("conntrack", &["-L", "-p", "tcp", "--sport", &port, "--dport", "80"]);
            // Until the client has acknowledged the echo, the entry has five minutes.
            wait_for("an idle connection", || match listed().split_whitespace().nth(2).unwrap().parse().unwrap() {
                seconds @ 301u32.. => Ok(seconds),
                seconds => Err(seconds),
            })
        };
        wait_until("a day", || (86_000..=86_400).contains(&seconds_left()));
        scene.node.sysctl("net.netfilter.nf_conntrack_tcp_timeout_established", "7200");
        wait_until("two hours", || (7000..=7200).contains(&seconds_left()));
        assert_eq!(scene.node.run("nft", &["list table ip portolan"]).matches("\tct timeout retry_syn_").count(), 1);
        assert_eq!(scene.status()["driftRepairs"], 0);
    });
}
