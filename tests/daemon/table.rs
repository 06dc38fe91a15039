//! Our table as the real `nft` sees it.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use nftables::expr::Expression;
use nftables::helper::{DEFAULT_NFT, get_current_ruleset_raw};
use portolan_lab::{
    Addresses, Cluster, Endpoint, Family, Host, KubeProxy, KubeProxyMode, Process, Protocol, Service, json, sealed,
    wait_until,
};
use serde_json::Value;

use crate::scene::{POD_PORT, Scene, WEB, service, web};

/// The elements of a set or map, each as the words of its key and then of its value.
pub fn elements(node: &Host, family: &str, name: &str) -> BTreeSet<Vec<String>> {
    fn words(value: &Value) -> Vec<String> {
        match value {
            Value::String(text) => vec![text.clone()],
            Value::Array(items) => items.iter().flat_map(words).collect(),
            Value::Object(fields) => fields.values().flat_map(words).collect(),
            other => vec![other.to_string()],
        }
    }
    let kind = if ["frontends", "nodeports", "backends", "members"].contains(&name) { "map" } else { "set" };
    let arguments = ["list", kind, family, "portolan", name];
    let listed = node.enter(|| get_current_ruleset_raw(DEFAULT_NFT, arguments)).unwrap();
    // The crate's schema lacks the types of our keys, so only the elements go through it.
    let listed = serde_json::from_str::<Value>(&listed).unwrap()["nftables"][1][kind]["elem"].take();
    let elements: Option<Vec<Expression>> = serde_json::from_value(listed).unwrap();
    elements.iter().flatten().map(|element| words(&json!(element))).collect()
}

/// `nft` prints a tag as a traffic class, such as `1:4000`.
fn tag(text: &str) -> u32 {
    let (high, low) = text.split_once(':').unwrap();
    u32::from_str_radix(high, 16).unwrap() << 16 | u32::from_str_radix(low, 16).unwrap()
}

/// Joins the maps as the rules do: each frontend, with the backends that it leads to.
pub fn routes(node: &Host, family: &str) -> BTreeSet<String> {
    let backends = elements(node, family, "backends");
    let node_ports = elements(node, family, "nodeports").into_iter().map(|words| [vec!["*".into()], words].concat());
    let route = |frontend: Vec<String>| {
        let [address, protocol, port, entry] = &frontend[..] else { panic!("{frontend:?}") };
        let list = backends.iter().filter(|it| tag(&it[0]) == tag(entry) & !0x1fff && it[1] == *protocol);
        let (slots, peers): (BTreeSet<usize>, BTreeSet<_>) =
            list.map(|it| (it[2].parse::<usize>().unwrap(), format!("{} {}", it[3], it[4]))).unzip();
        assert!(slots.iter().copied().eq(0..peers.len()), "{frontend:?} has the slots {slots:?}");
        format!("{address} {protocol} {port} -> {peers:?}")
    };
    elements(node, family, "frontends").into_iter().chain(node_ports).map(route).collect()
}

#[test]
fn nft_prints_the_table_as_we_mean_it() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.cluster.delete(Service::kube_dns());
        let service = (Service::new("shop", "web").cluster_ips(WEB).port("", Protocol::Tcp, 80, POD_PORT))
            .node_port(30080)
            .load_balancer(Addresses::load_balancer(1))
            .source_ranges(["192.0.2.0/24", "2001:db8::/32"])
            .external_policy_local()
            .affinity(60);
        scene.cluster.apply_service(&service, &[scene.a.endpoint()]);
        let _daemon = scene.start("nftables");
        // Line by line, since the order of elements differs between runs.
        let listed = scene.node.run("nft", &["list", "ruleset"]);
        for line in include_str!("table.nft").lines().map(str::trim).filter(|line| !line.starts_with('#')) {
            assert!(listed.contains(line), "no {line:?} in\n{listed}");
        }
        // The kernel walks the whole map for each such rule that it is given: two families, 16 classes and slot 0.
        assert_eq!(listed.matches("map @backends").count(), 2 * (16 + 3));
        // These two are meant. `nft` has a name for SCTP's first chunk only where the kernel is newer than we need.
        let listed = listed.replace("ct state invalid ", "").replace("l4proto sctp @th,96,8 ", "");
        for sign_of_trouble in ["invalid", "unknown", "@nh", "@th", "0x0 ["] {
            assert!(!listed.contains(sign_of_trouble), "{sign_of_trouble:?} in\n{listed}");
        }
        scene.node.expect_our_table_to_reload();
    });
}

#[test]
fn the_sets_that_nft_reads_back_equal_the_plan() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.cluster.delete(Service::kube_dns());
        let (local, empty, external) = (Addresses::cluster_ip(81), Addresses::cluster_ip(82), Addresses::external(1));
        let remote = Addresses::pod(2, 9);
        let all = [scene.a.endpoint(), scene.b.endpoint().not_ready(), Endpoint::new(remote).node("node2")];
        scene.cluster.apply_service(&web().node_port(30080).external_ips(external), &all);
        scene.cluster.apply_service(&service("local", local).internal_policy_local(), &all);
        scene.cluster.apply_service(&service("empty", empty), &[]);
        scene.cluster.apply_service(&service("foreign", Addresses::cluster_ip(83)).proxy_name("other"), &all);
        let _daemon = scene.start("nftables");

        for (family, table) in [(Family::V4, "ip"), (Family::V6, "ip6")] {
            let peers = |pods: &[Addresses]| -> BTreeSet<_> {
                pods.iter().map(|pod| format!("{} {POD_PORT}", pod.get(family))).collect()
            };
            let (both, here) = (peers(&[scene.a.addresses(), remote]), peers(&[scene.a.addresses()]));
            let mut expected = BTreeSet::new();
            for protocol in ["tcp", "udp"] {
                expected.insert(format!("* {protocol} 30080 -> {both:?}"));
                for (frontend, peers) in [(WEB, &both), (external, &both), (local, &here), (empty, &peers(&[]))] {
                    expected.insert(format!("{} {protocol} 80 -> {peers:?}", frontend.get(family)));
                }
            }
            assert_eq!(routes(&scene.node, table), expected);
            assert_eq!(elements(&scene.node, table, "hairpin"), [vec![scene.a.address(family).to_string(); 2]].into());
            let cluster_ips = [WEB, local, empty].map(|it| vec![it.get(family).to_string()]);
            assert_eq!(elements(&scene.node, table, "clusterips"), cluster_ips.into());
        }
    });
}

/// Reports each element that anyone adds or deletes.
struct Monitor<'a> {
    node: &'a Host,
    process: Process,
    marks: usize,
}

impl<'a> Monitor<'a> {
    fn start(node: &'a Host) -> Self {
        let mut monitor = Self { node, process: node.spawn("nft", &["monitor"]), marks: 0 };
        wait_until("nft to listen", || {
            node.run("nft", &["add table ip hello; delete table ip hello"]);
            monitor.process.log().contains("hello")
        });
        monitor.writes();
        monitor
    }

    /// The [`Self::reports`] about our table.
    fn writes(&mut self) -> Vec<String> {
        self.reports().lines().filter(|line| line.contains(" portolan ")).map(str::to_owned).collect()
    }

    /// The kernel's reports since the last call.
    fn reports(&mut self) -> String {
        self.marks += 1;
        let mark = format!("add table ip mark{}", self.marks);
        self.node.run("nft", &[&mark]);
        self.process.wait_for_log(&mark);
        let log = self.process.log();
        log.rsplit(&format!("mark{}\n", self.marks - 1)).next().unwrap().to_owned()
    }
}

/// Rules that go with their table run on for an instant with its maps empty, and refuse what another proxy serves.
#[test]
fn a_removed_table_loses_its_rules_in_an_earlier_commit() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        scene.serve_web(&[&scene.a]);
        let mut kube_proxy = KubeProxy::start(&scene.node, &scene.cluster, KubeProxyMode::Nftables, json!({}));
        scene.wait_for_backends((WEB.v4, 80), &["a"]);
        kube_proxy.stop();
        let mut monitor = Monitor::start(&scene.node);
        // `nft monitor` 1.0.6 crashes when any conntrack timeout policy is deleted, and failover has one.
        let mut daemon = scene.launch(json!({"proxy": {"mode": "nftables", "failover": {"enabled": false}}}));
        daemon.wait_for_log("removed the rules that kube-proxy left");
        daemon.stop();
        assert!(scene.ask(&["cleanup"]).0);

        let reports = monitor.reports();
        for table in ["kube-proxy", "portolan"] {
            let removal = format!("delete table ip {table}\n");
            let commit = reports.split("# new generation").find(|commit| commit.contains(&removal)).expect(table);
            let rules = format!("delete rule ip {table} ");
            assert!(reports.contains(&rules) && !commit.contains(&rules), "{commit}");
        }
    });
}

#[test]
fn five_thousand_backends_work_and_change_one_element_at_a_time() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        // One pod answers for every backend.
        scene.node.ip(&format!("route add 10.200.0.0/16 via {}", scene.a.addresses().v4));
        scene.a.ip("route add local 10.200.0.0/16 dev lo");
        let listener = scene.a.enter(|| std::net::TcpListener::bind("0.0.0.0:9090")).unwrap();
        let address = |number: u32| IpAddr::from(Ipv4Addr::from(0x0ac8_0001 + number));
        let service = Service::new("shop", "big").cluster_ips([WEB.v4]).port("", Protocol::Tcp, 80, 9090);
        let set_backends = |numbers: std::ops::Range<u32>| {
            let endpoints: Vec<_> = numbers.map(|number| Endpoint::new([address(number)]).node("node2")).collect();
            scene.cluster.apply_service(&service, &endpoints);
        };
        let wait_for_kernel = |number, present| {
            wait_until("the kernel to follow", || {
                let map = scene.node.run("nft", &["list", "map", "ip", "portolan", "backends"]);
                map.contains(&format!(": {} . ", address(number))) == present
            });
        };
        set_backends(0..5000);
        let _daemon = scene.start("nftables");

        let connect = |_| {
            let _client = scene.client.enter(|| std::net::TcpStream::connect((WEB.v4, 80))).unwrap();
            listener.accept().unwrap().0.local_addr().unwrap().ip()
        };
        // 5,000 even draws reach 3,161 of 5,000 backends, give or take 22.
        let reached: BTreeSet<_> = (0..5000).map(connect).collect();
        assert!((3000..3320).contains(&reached.len()), "{}", reached.len());
        assert!(reached.iter().all(|backend| (address(0)..address(5000)).contains(backend)));

        let mut monitor = Monitor::start(&scene.node);
        for (numbers, changed, present, writes) in
            [(0..5001, 5000, true, 1), (1..5002, 0, false, 2), (2..5002, 1, false, 3)]
        {
            set_backends(numbers);
            wait_for_kernel(changed, present);
            let seen = monitor.writes();
            assert!(
                seen.len() == writes && seen.iter().all(|it| it.contains("element ip portolan backends")),
                "{seen:?}"
            );
        }
    });
}

#[test]
fn a_thousand_ports_work_and_change_one_port_at_a_time() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let with_ports = |count: u16| {
            let service = Service::new("shop", "wide").cluster_ips([WEB.v4]);
            (1..=count).fold(service, |service, port| service.port(&format!("p{port}"), Protocol::Tcp, port, POD_PORT))
        };
        scene.cluster.apply_all(with_ports(1001).slices(&[scene.a.endpoint()]));
        scene.cluster.apply(with_ports(1000));
        let _daemon = scene.start("nftables");
        for port in 1..=1000 {
            assert_eq!(scene.client.probe(Protocol::Tcp, (WEB.v4, port)).backend(), Some("a"), "port {port}");
        }

        let mut monitor = Monitor::start(&scene.node);
        scene.cluster.apply(with_ports(1001));
        scene.wait_for_backends((WEB.v4, 1001), &["a"]);
        let seen = monitor.writes();
        assert_eq!(seen.len(), 3, "a frontend, its backend and their size class: {seen:?}");
    });
}
