//! `top dns`, and the metrics that come from the same counts.

use std::net::UdpSocket;
use std::time::Duration;

use portolan_lab::dns::{self, Name, RecordType};
use portolan_lab::{
    Addresses, Clients, Cluster, Host, PATIENCE, Portolan, Protocol, json, sealed, wait_for, wait_until,
};
use serde_json::Value;

use crate::BINARY;
use crate::scene::{Scene, config, expect_printed};

const ONE_PAGE: [&str; 4] = ["top", "dns", "--once", "--interval=1s"];

fn ask(pod: &Host, name: &str) -> Result<(), String> {
    pod.dns_query(Addresses::CLUSTER_DNS.v4, name, RecordType::A).map(drop).map_err(|error| error.to_string())
}

/// `client` asks for a missing name several times as often as `a` asks for an external one, which is never cached.
fn during_a_flood(scene: &Scene, steps: impl FnOnce() + Send) {
    let client = |number: usize| {
        move |round: usize| match number {
            0 => ask(&scene.a, &format!("name{round}.outside.test")),
            _ => ask(&scene.client, "db.shop.svc.cluster.local"),
        }
    };
    Clients::during(4, Duration::from_millis(5), client, |clients| {
        assert_eq!(clients.failures(), [""; 0]);
        steps();
    });
}

#[test]
fn one_command_names_the_pod_that_floods_dns() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        scene.serve_web(&[&scene.b]);
        scene.cluster.apply_pod(scene.client.object("shop"));
        scene.cluster.apply_pod(scene.a.object("blog"));
        lab.upstream().set_delay(Duration::from_millis(20));
        let _daemon = scene.start("nftables");
        during_a_flood(&scene, || {
            let (text, page) = scene.ask_both(&ONE_PAGE);
            let (flood, modest) = (&page["clients"][0], &page["clients"][1]);
            assert_eq!([&flood["pod"], &modest["pod"]], ["shop/client", "blog/a"], "{page:#}");
            assert_eq!(flood["results"], json!({"NXDOMAIN": flood["queries"]}));
            assert_eq!(
                (&page["names"][0]["name"], &page["names"][0]["queries"]),
                (&"db.shop.svc.cluster.local.".into(), &flood["queries"])
            );
            assert_eq!((&flood["upstreamMilliseconds"], &modest["forwarded"]), (&Value::Null, &modest["queries"]));
            for time in [&modest["upstreamMilliseconds"], &page["upstreams"][0]["milliseconds"]] {
                assert!(time.as_f64().unwrap() >= 20.0, "{page:#}");
            }
            let first_under =
                |heading: &str| text.lines().skip_while(|line| !line.starts_with(heading)).nth(1).unwrap();
            assert!(
                first_under("CLIENT").starts_with("shop/client ") && first_under("NAME").starts_with("db.shop.svc.")
            );
            assert!(first_under("UPSTREAM").starts_with("192.168.50.53:53 "));

            let (_, page) = scene.ask_both(&[&ONE_PAGE[..], &["--pod", "blog/a"]].concat());
            let names = page["names"].as_array().unwrap();
            assert!(
                !names.is_empty() && names.iter().all(|it| it["name"].as_str().unwrap().ends_with(".outside.test."))
            );
            expect_printed(&scene.ask(&[&ONE_PAGE[..], &["--pod", "blog/b"]].concat()).1, &["no pod \"blog/b\""]);
        });
    });
}

#[test]
fn without_the_right_to_list_pods_it_shows_addresses_and_says_so() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        scene.cluster.apply_pod(scene.client.object("shop"));
        let _daemon = scene.start_without_the_right_to_list_pods();
        during_a_flood(&scene, || {
            let (text, page) = scene.ask_both(&ONE_PAGE);
            let address = scene.client.addresses().v4.to_string();
            assert_eq!(
                (&page["clients"][0]["pod"], &page["clients"][0]["addresses"]),
                (&Value::Null, &json!([address]))
            );
            expect_printed(&text, &["pods are shown by address", "may not list Pods", "rbac.pods"]);
            expect_printed(&text, &[&address]);
        });
        let (text, _) = scene.ask_both(&["explain", "web", "--pod", "shop/client"]);
        expect_printed(
            &text,
            &["Note: the pod's address, which --from gives, and its dnsConfig are not known", "may not list Pods"],
        );
        expect_printed(&text, &["Search list: shop.svc.cluster.local "]);
    });
}

#[test]
fn a_page_fits_its_terminal_and_a_name_stays_text() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let _daemon = scene.start("nftables");
        let client = |number: usize| {
            let scene = &scene;
            move |round: usize| {
                let long = format!("{}-{round}", "x".repeat(50));
                let labels: [&[u8]; 3] =
                    [if number == 0 { b"\x1b[2J\n\xff" } else { long.as_bytes() }, b"cluster", b"local"];
                let mut query = dns::query(".", RecordType::A);
                query.queries[0].set_name(Name::from_labels(labels).unwrap());
                scene
                    .client
                    .dns_exchange(Protocol::Udp, (Addresses::CLUSTER_DNS.v4, 53), &query)
                    .map(drop)
                    .map_err(|it| it.to_string())
            }
        };
        Clients::during(2, Duration::from_millis(2), client, |_| {
            let top =
                format!("stty cols 80 rows 24; {BINARY} top dns --once --state-dir {:?}", scene.node.path("state"));
            let page = scene.node.run("script", &["--quiet", "--return", "--command", &top, "/dev/null"]);
            println!("{page}");
            assert!((20..24).contains(&page.lines().count()) && page.lines().all(|line| line.len() <= 80));
            assert!(
                page.contains(r"\027\0912j\010\255.cluster.local.")
                    && page.contains("xxx...")
                    && !page.contains('\x1b')
            );
        });
    });
}

#[test]
fn a_million_different_names_leave_memory_flat() {
    const IN_FLIGHT: u32 = 200;
    sealed(|lab| {
        let scene = Scene::new(lab);
        let daemon = scene.start("nftables");
        let state = scene.node.path("state").display().to_string();
        let top = scene.node.spawn(BINARY, &["top", "dns", "--interval=5s", "--output=json", "--state-dir", &state]);
        let socket = scene.client.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
        socket.connect((Addresses::CLUSTER_DNS.v4, 53)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut query =
            dns::query("0000000000.a-namespace-with-a-long-name.svc.cluster.local", RecordType::A).to_vec().unwrap();
        let (mut sent, mut reply) = (0_u32, [0; 512]);
        let mut send_some = || {
            for _ in 0..IN_FLIGHT {
                sent += 1;
                query[13..23].copy_from_slice(format!("{sent:010}").as_bytes());
                socket.send(&query).unwrap();
            }
            (0..IN_FLIGHT).for_each(|_| _ = socket.recv(&mut reply).unwrap());
        };
        let counted = || {
            let pages =
                top.log().lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()).collect::<Vec<_>>();
            pages.iter().map(|page| page["total"]["queries"].as_u64().unwrap()).sum::<u64>()
        };
        let mut run_until = |wanted: u64| {
            for _ in (0..200).take_while(|_| counted() < wanted) {
                (0..100).for_each(|_| send_some());
            }
            assert!(counted() >= wanted, "{}", counted());
            daemon.kibibytes("RssAnon")
        };
        let before = run_until(10_000);
        let after = run_until(counted() + 1_000_000);
        println!("{before} KiB, and {after} KiB after a million more names");
        // The names alone have 55 MiB.
        assert!(after < before + 4096 && top.log().contains("rare ones are left out"), "{before} and {after} KiB");
    });
}

#[test]
fn queries_are_counted_for_each_namespace_up_to_the_cap() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        scene.serve_web(&[&scene.b]);
        scene.cluster.apply_pod(scene.client.object("shop"));
        scene.cluster.apply_pod(scene.a.object("blog"));
        let mut config = config("nftables");
        let daemon = Portolan::start(BINARY, &scene.node, &scene.cluster, config.clone());
        let series = || {
            Vec::from_iter(scene.metrics().lines().filter(|it| it.starts_with("portolan_namespace_")).map(String::from))
        };
        assert!(!scene.metrics().contains("\nportolan_service_") && series().is_empty());

        config["metrics"] = json!({"perNamespace": true, "maxSeries": 14});
        daemon.set_config(config);
        let count = |namespace: &str, result: &str| {
            let line = format!(
                "portolan_namespace_dns_queries_total{{client_namespace=\"{namespace}\",result=\"{result}\"}} "
            );
            series().iter().find_map(|it| it.strip_prefix(&line)?.parse::<u32>().ok())
        };
        wait_for("the Pods", || {
            ask(&scene.client, "web.shop.svc.cluster.local").ok().and(count("shop", "success")).ok_or(())
        });
        (0..7).for_each(|_| ask(&scene.client, "db.shop.svc.cluster.local").unwrap());
        (0..3).for_each(|_| ask(&scene.a, "db.shop.svc.cluster.local").unwrap());
        wait_until("the counts", || (count("shop", "denial"), count("(other)", "denial")) == (Some(7), Some(3)));
        assert_eq!(series().len(), 10, "{:#?}", series());
    });
}
