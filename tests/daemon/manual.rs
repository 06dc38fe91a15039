//! Keeps the output in docs/troubleshooting.md true. Each `portolan` command there whose output does not depend on the
//! time is run, on a node with a few faults.

use std::fs;

use portolan_lab::{Addresses, Cluster, Endpoint, EndpointSlice, Family, Portolan, Protocol, Service, json, sealed};

use crate::BINARY;
use crate::scene::{POD_PORT, Scene, config};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/troubleshooting.md");
const OPENING: &str = "```console\n$ portolan ";

/// Puts `usual` between `before` and `after`, for what differs from run to run.
fn steady(text: &str, before: &str, usual: &str, after: &str) -> String {
    let parts = text.split_once(before).and_then(|(head, rest)| Some((head, rest.split_once(after)?.1)));
    parts.map_or(text.into(), |(head, tail)| [head, before, usual, after, tail].concat())
}

#[test]
fn the_troubleshooting_page_shows_what_the_commands_print() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        let service = |name, number| {
            let service = Service::new("shop", name).cluster_ips([Addresses::cluster_ip(number).v4]);
            service.port("http", Protocol::Tcp, 80, POD_PORT).external_ips([Addresses::external(1).v4])
        };
        let web = service("web", 80);
        scene
            .cluster
            .apply_service(&web, &[scene.a.endpoint().pod("web-0"), scene.b.endpoint().pod("web-1").not_ready()]);
        let misnamed = EndpointSlice::new(&web, Family::V4).suffix("old").ports([("htp", Protocol::Tcp, POD_PORT)]);
        scene.cluster.apply(misnamed.endpoints(&[Endpoint::new([Addresses::pod(2, 5).v4]).node("node2").pod("web-2")]));
        scene.cluster.apply_service(&service("webcam", 81), &[scene.a.endpoint().pod("web-0")]);
        scene.cluster.apply_pod(scene.client.object("shop"));
        scene.node.run(
            "nft",
            &["add table inet filter { chain forward { type filter hook forward priority 0; policy drop; }; }"],
        );
        let mut config = config("auto");
        config["dns"] = json!({"acl": [{"action": "block", "zones": ["bank.example"]}]});
        let _daemon = Portolan::start(BINARY, &scene.node, &scene.cluster, config);
        let cni = scene.node.path("cni");
        fs::create_dir(&cni).unwrap();

        let page = fs::read_to_string(PAGE).unwrap();
        let mut parts = page.split(OPENING);
        let (mut expected, mut commands) = (parts.next().unwrap().to_owned(), Vec::new());
        for part in parts {
            let (command, rest) = (part.lines().next().unwrap(), part.split_once("```\n").unwrap().1);
            let mut arguments: Vec<_> = command.split(' ').collect();
            commands.push(arguments[0]);
            if arguments[0] == "doctor" {
                arguments.extend(["--cni-conf-dir", cni.to_str().unwrap()]);
            }
            let printed = steady(&scene.ask(&arguments).1, "(pid ", "2417", ")");
            expected +=
                &[OPENING, command, "\n", &steady(&printed, "last confirmed ", "2s", " ago"), "```\n", rest].concat();
        }
        assert_eq!(commands, ["status", "doctor", "explain", "explain", "explain"]);
        if std::env::var_os("PORTOLAN_REGENERATE").is_some() {
            return fs::write(PAGE, expected).unwrap();
        }
        assert!(page == expected, "run: PORTOLAN_REGENERATE=1 tests/run troubleshooting_page\n{expected}");
    });
}
