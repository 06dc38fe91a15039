//! `status`, `explain` and `doctor`.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use portolan_lab::dns::{RecordType, ResponseCode};
use portolan_lab::{
    Addresses, Cluster, Endpoint, EndpointSlice, Family, Outcome, Portolan, Probe, Protocol, Service, Wiring, json,
    sealed, wait_until,
};

use crate::scene::{POD_PORT, Scene, WEB, ask, config, doctor, expect_line, service, web};

fn lines((succeeded, printed): (bool, String)) -> Vec<String> {
    assert!(succeeded, "{printed}");
    printed.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn status_gives_the_mode_the_data_and_the_objects_with_problems() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        assert!(matches!(scene.ask(&["status"]), (false, printed) if printed.contains("no daemon is running")));
        let shared = Addresses::external(1);
        scene.cluster.apply_service(&web().external_ips(shared), &[scene.a.endpoint(), scene.b.endpoint().not_ready()]);
        scene.cluster.apply(service("webcam", Addresses::cluster_ip(81)).external_ips([shared.v4]));
        scene.cluster.apply(service("Bad\u{1b}[2J", Addresses::cluster_ip(82)));
        let daemon = scene.start("auto");

        let printed = lines(scene.ask(&["status"]));
        for expected in [
            "on node1",
            "Mode: nftables (proxy.mode is auto)",
            "Data: live, last confirmed",
            "Services: 3, with 2 of 4 endpoints ready",
            "DNS: 10.96.0.10:53, [fd00:96::a]:53",
            "Service shop/Bad\\u{1b}[2J: it is not served",
            "/TCP is left out, because Service shop/web has it",
        ] {
            expect_line(&printed, &[expected]);
        }
        let status = scene.status();
        assert_eq!(
            json!([status["ready"], status["mode"], status["data"]["state"], status["problemCount"]]),
            json!([true, "nftables", "live", 3])
        );
        assert_eq!(
            std::fs::metadata(daemon.state_dir().join("control.sock")).unwrap().permissions().mode() & 0o777,
            0o600
        );
        let metrics = scene.node.http_get(([127, 0, 0, 1], 10249), "/metrics").unwrap().body;
        assert!(
            metrics.contains("\nportolan_data_age_seconds ") && metrics.contains("\nportolan_services 3\n"),
            "{metrics}"
        );
    });
}

#[test]
fn explain_gives_a_reason_for_each_endpoint_and_what_the_kernel_and_dns_hold() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let far = |number| Endpoint::new([Addresses::pod(2, number).v4]).node("node2");
        let single = |name, number| {
            Service::new("shop", name).cluster_ips([Addresses::cluster_ip(number).v4]).port(
                "http",
                Protocol::Tcp,
                80,
                8080,
            )
        };
        let endpoints =
            [scene.a.endpoint().for_node("node1"), far(2).for_node("node2"), far(3).not_ready(), far(4).terminating()];
        scene.cluster.apply_service(&single("web", 80), &endpoints);
        let misnamed =
            EndpointSlice::new(&single("web", 80), Family::V4).suffix("x").ports([("htp", Protocol::Tcp, 8080)]);
        scene.cluster.apply(misnamed.endpoints(&[far(5)]));
        scene.cluster.apply_service(&single("local", 81).internal_policy_local(), &[far(2)]);
        scene.cluster.apply(single("empty", 82));
        let _daemon = scene.start("nftables");

        let printed = lines(scene.ask(&["explain", "shop/web"]));
        for expected in [
            "Service shop/web: ClusterIP 10.96.0.80",
            "used 10.244.1.3 ready",
            "UNUSED 10.244.2.2 its topology hints name another node or zone",
            "UNUSED 10.244.2.3 not ready",
            "UNUSED 10.244.2.4 terminating, and others are ready",
            "UNUSED 10.244.2.5 its slice has no TCP port named \"http\"",
            "ClusterIP 10.96.0.80:80/TCP: the node holds 10.244.1.3:8080",
            "A NOERROR 10.96.0.80",
            "AAAA NOERROR none",
        ] {
            expect_line(&printed, &[expected]);
        }
        expect_line(&lines(scene.ask(&["explain", "shop/local"])), &["drops packets", "no endpoint is on this node"]);
        expect_line(&lines(scene.ask(&["explain", "shop/empty"])), &["refuses connections"]);
        assert_eq!(scene.ask(&["explain", "shop/none"]), (false, "there is no Service shop/none\n".into()));

        // It reads the kernel, not the plan.
        let _owner = crate::scene::seize_table(&scene.node, "portolan");
        let explained: serde_json::Value =
            serde_json::from_str(&scene.ask(&["explain", "shop/web", "-o", "json"]).1).unwrap();
        let frontend = &explained["ports"][0]["frontends"][0];
        assert_eq!((&frontend["planned"], &frontend["held"]), (&json!(["10.244.1.3:8080"]), &json!(null)));
        assert_eq!(frontend["fault"], "the node does not hold what is planned");
    });
}

#[test]
fn doctor_finds_nothing_on_a_healthy_node_and_then_names_policies_and_a_loop() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        scene.serve_web(&[&scene.a]);
        let netns = scene.client.namespace_path();
        let mut daemon = scene.start("nftables");
        assert_eq!(doctor(&scene.node, &["--netns", netns.to_str().unwrap()]), (true, vec![]));
        let printed = lines(scene.ask(&[
            "doctor",
            "--netns",
            netns.to_str().unwrap(),
            "--cni-conf-dir",
            scene.node.path("cni").to_str().unwrap(),
        ]));
        assert_eq!(printed[1..4], ["Nothing found.", "", "Not checked:"]);
        assert!(printed[4].starts_with("other nodes"), "no check is skipped: {printed:?}");
        let without_pod = lines(scene.ask(&["doctor"]));
        expect_line(without_pod.rsplit(|line| line == "Not checked:").next().unwrap(), &["pod-probe: "]);

        let dns_only = json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": {"namespace": "shop", "name": "dns-only"},
            "spec": {"podSelector": {}, "egress": [{"to": [{"namespaceSelector": {}}], "ports": [{"protocol": "UDP", "port": 53}]}]},
        });
        scene.cluster.apply(dns_only.clone());
        let policy = ["network-policies", "shop/dns-only", "{ipBlock: {cidr: \"10.96.0.10/32\"}}"];
        let mut looping = config("nftables");
        looping["dns"] = json!({"upstreams": [Addresses::CLUSTER_DNS.v4]});
        // Otherwise the edit is refused, if the daemon has had the time to save its last good settings.
        looping["checkEdits"] = false.into();
        daemon.set_config(looping);
        daemon.restart();
        let (healthy, findings) = doctor(&scene.node, &[]);
        assert!(!healthy);
        expect_line(&findings, &[&["fault"], &policy[..]].concat());
        expect_line(&findings, &["fault upstreams", "10.96.0.10:53", "loop"]);

        // While DNS pods run, such a policy makes the daemon leave DNS to them.
        scene.b.serve(53);
        scene.cluster.apply_service(&Service::kube_dns(), &[scene.b.endpoint()]);
        daemon.restart();
        assert_eq!(scene.client.probe(Protocol::Udp, (Addresses::CLUSTER_DNS.v4, 53)).backend(), Some("b"));
        expect_line(&lines(scene.ask(&["status"])), &["DNS is left to its pods", "shop/dns-only"]);
        scene.cluster.delete(dns_only.clone());
        wait_until("DNS to be taken over once the policy is gone", || scene.resolve("web.shop").contains(&WEB.v4));
        scene.cluster.apply(dns_only);
        wait_until("DNS to be given back when it returns", || {
            let probe = Probe::new(&scene.client, Protocol::Udp, (Addresses::CLUSTER_DNS.v4, 53));
            probe.timeout(Duration::from_millis(200)).send().backend() == Some("b")
        });
        scene.cluster.apply_service(&Service::kube_dns(), &[]);
        wait_until("DNS to be taken over once its pods are gone", || scene.resolve("web.shop").contains(&WEB.v4));

        daemon.stop();
        let (_, findings) = doctor(&scene.node, &["--kubeconfig", scene.cluster.api().kubeconfig().to_str().unwrap()]);
        expect_line(&findings, &["warning daemon", "no daemon is running"]);
        expect_line(&findings, &policy);
        expect_line(&findings, &["fault host-probe", "DNS at 10.96.0.10"]);
    });
}

#[test]
fn doctor_checks_the_node_with_no_daemon() {
    sealed(|lab| {
        let node = lab.add_node(Wiring::Bridged);
        node.add_pod("pod");
        let (healthy, findings) = doctor(&node, &[]);
        assert!(healthy && findings.len() == 1, "{findings:?}");

        node.sysctl("net.ipv4.ip_forward", "0");
        node.sysctl("net.bridge.bridge-nf-call-iptables", "0");
        node.run("nft", &["add table ip kube-proxy { chain services { }; }"]);
        node.run(
            "nft",
            &["add table inet wall { chain through { type filter hook forward priority 0; policy drop; }; }"],
        );
        let lock = format!("XTABLES_LOCKFILE={}", node.path("xtables.lock").display());
        for program in ["iptables-legacy", "ip6tables-legacy"] {
            node.run("env", &[&lock, program, "-A", "INPUT", "-j", "ACCEPT"]);
        }
        assert!(!doctor(&node, &[]).1.concat().contains("tables-legacy"));
        for program in ["iptables-legacy", "ip6tables-legacy"] {
            node.run("env", &[&lock, program, "-P", "FORWARD", "DROP"]);
            node.run("env", &[&lock, program, "-t", "nat", "-N", "KUBE-SERVICES"]);
        }
        assert_eq!(node.enter(portolan_proxy::survey::firewall).unwrap().forward_drop_policies.len(), 3);
        let (healthy, findings) = doctor(&node, &[]);
        assert!(!healthy);
        for expected in [
            &["fault sysctls", "sysctl -w net.ipv4.ip_forward=1"][..],
            &["fault sysctls", "cni0", "net.bridge.bridge-nf-call-iptables=1"],
            &["fault forward-policy", "\"through\" of nftables table \"wall\""],
            &["fault forward-policy", "FORWARD of iptables-legacy"],
            &["fault forward-policy", "FORWARD of ip6tables-legacy"],
            &["warning kube-proxy", "\"kube-proxy\"", "nat of iptables-legacy", "nat of ip6tables-legacy"],
        ] {
            expect_line(&findings, expected);
        }
    });
}

/// Fails unless `doctor` has a finding that begins so, and both it and a warning of `status` have all of the parts.
#[track_caller]
fn expect_both_to_say(node: &portolan_lab::Host, finding: &str, parts: &[&str]) -> Vec<String> {
    let (_, findings) = doctor(node, &[]);
    expect_line(&findings, &[&[finding], parts].concat());
    expect_line(&lines(ask(node, &["status"])), &[&["Warning:"], parts].concat());
    findings
}

#[test]
fn a_bridge_port_without_hairpin_is_named_until_the_advice_is_followed() {
    sealed(|lab| {
        let node = lab.add_node(Wiring::Bridged);
        let pod = node.add_pod("pod");
        pod.serve(POD_PORT);
        let cluster = Cluster::manifests(lab);
        cluster.apply(Service::kube_dns());
        cluster.apply_service(&web(), &[pod.endpoint()]);
        let _daemon = Portolan::start(crate::BINARY, &node, &cluster, config("nftables"));
        let to_itself = Probe::new(&pod, Protocol::Tcp, (WEB.v4, 80));
        let works_and_passes = || {
            assert_eq!(to_itself.send().backend(), Some("pod"));
            assert_eq!(doctor(&node, &[]), (true, vec![]));
        };

        works_and_passes();
        node.ip("link set veth2 type bridge_slave hairpin off");
        assert_eq!(to_itself.clone().timeout(Duration::from_millis(300)).send(), Outcome::TimedOut);
        let findings = expect_both_to_say(&node, "fault hairpin", &["mode is off for \"veth2\"", "\"cni0\""]);
        node.ip("link set cni0 promisc on");
        expect_line(&doctor(&node, &[]).1, &["warning hairpin", "may not reach itself"]);
        node.ip("link set cni0 promisc off");
        node.run("sh", &["-ec", findings[0].split_once('\n').unwrap().1]);
        works_and_passes();
    });
}

/// The stand-in has the real one's rules, on a link of a kind that every kernel has.
#[test]
fn a_node_local_dns_cache_on_the_same_address_is_named() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let address = Addresses::CLUSTER_DNS.v4;
        scene.node.ip(&format!("link add nodelocaldns type bridge\naddress add {address}/32 dev nodelocaldns"));
        scene.node.serve_as("cache", [(address, 53).into()]);
        let rules = |change: &str| {
            for protocol in ["udp", "tcp"] {
                for (chain, way) in [("PREROUTING", 'd'), ("OUTPUT", 'd'), ("OUTPUT", 's')] {
                    let rule =
                        format!("-t raw {change} {chain} -p {protocol} -{way} {address} --{way}port 53 -j NOTRACK");
                    scene.node.run("iptables-nft", &rule.split(' ').collect::<Vec<_>>());
                }
            }
        };
        rules("-I");
        let _daemon = scene.start("nftables");
        assert_eq!(scene.client.probe(Protocol::Tcp, (address, 53)).backend(), Some("cache"));
        let (link, rule) = ("link \"nodelocaldns\"", "PREROUTING of iptables-nft -t raw");
        expect_both_to_say(&scene.node, "fault node-local-dns", &["NodeLocal DNSCache", "10.96.0.10", link, rule]);

        // Either sign is enough.
        scene.node.ip("link delete nodelocaldns");
        expect_line(&lines(scene.ask(&["status"])), &["NodeLocal DNSCache", rule]);
        rules("-D");
        assert_eq!(scene.status()["warnings"], json!([]));
    });
}

/// The stand-in is only the link by which Cilium is recognised.
#[test]
fn beside_cilium_status_does_not_claim_to_serve_the_pods_dns() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let _daemon = scene.start("nftables");
        assert_eq!(scene.status()["dnsBypassedBy"], json!(null));
        scene.node.ip("link add cilium_host type veth peer name cilium_net");
        expect_both_to_say(&scene.node, "fault cilium", &["runs Cilium", "pods have no DNS"]);
        expect_line(&lines(scene.ask(&["status"])), &["DNS: 10.96.0.10:53", "but Cilium takes pods' queries first"]);

        scene.cluster.apply_service(&Service::kube_dns(), &[scene.b.endpoint()]);
        wait_until("the endpoint to be known", || scene.status()["counts"]["readyEndpoints"] != 0);
        expect_both_to_say(&scene.node, "warning cilium", &["any of the DNS Service's endpoints"]);
    });
}

#[test]
fn dns_settings_that_cut_pods_off_are_named() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve_web(&[&scene.a]);
        let mut settings = config("nftables");
        settings["dns"] = json!({"allow": ["192.0.2.0/24"], "answers": [{"zone": "local", "result": "nxdomain"}]});
        let mut daemon = scene.launch(settings);
        daemon.wait_ready();
        for (client, expected) in [(&*scene.client, ResponseCode::Refused), (&*scene.node, ResponseCode::NXDomain)] {
            let reply = client.dns_query(Addresses::CLUSTER_DNS.v4, "web.shop.svc.cluster.local.", RecordType::A);
            assert_eq!(reply.unwrap().metadata.response_code, expected);
        }
        expect_both_to_say(&scene.node, "fault dns-settings", &["dns.allow refuses", "10.244.1.0/24"]);
        expect_both_to_say(&scene.node, "fault dns-settings", &["dns.answers[0] hides the cluster domain"]);
    });
}

#[test]
fn a_zone_is_a_fault_once_all_of_its_upstreams_are_down() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        // The gateway has no resolver on this port, and says so at once.
        let (dead, alive) = (format!("{}:54", lab.gateway().addresses().v4), lab.upstream().addresses()[0]);
        let mut settings = config("nftables");
        settings["dns"] = json!({
            "upstreams": [dead],
            "stubZones": {"dead.example": [dead], "half.example": [dead, alive]},
            "upstreamPolicy": "sequential",
        });
        let mut daemon = scene.launch(settings);
        daemon.wait_ready();
        for name in ["a.half.example.", "a.dead.example."] {
            scene.client.dns_query(Addresses::CLUSTER_DNS.v4, name, RecordType::A).unwrap();
        }
        // No client has asked for an external name.
        let findings = expect_both_to_say(&scene.node, "fault upstreams", &["upstream for external names", &dead]);
        expect_line(&findings, &["fault upstreams", "upstream for names in dead.example."]);
        assert!(!findings.concat().contains("half.example"), "{findings:?}");
    });
}
