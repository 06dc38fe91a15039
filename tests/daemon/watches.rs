//! A watch that dies, in whatever way, is noticed and replaced, and nothing is empty meanwhile.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use portolan_lab::dns::{self, RecordType};
use portolan_lab::{Addresses, BlackHole, Cluster, Lab, Protocol, json, sealed, wait_until, wait_within};

use crate::scene::{Scene, WEB, config, service, web};

const GONE: Addresses = Addresses::cluster_ip(81);

/// Waits for the kernel to follow a change, with `shop/web` answering all along.
fn wait_for_name(scene: &Scene, name: &str, exists: bool) {
    wait_until(&format!("{name} to exist: {exists}"), || {
        scene.client.probe(Protocol::Tcp, (WEB.v4, 80)).answer().unwrap();
        assert!(!scene.resolve("web.shop").is_empty());
        scene.resolve(name).is_empty() != exists
    });
}

/// A TCP relay to the API server, like a load balancer, that can lose track of its connections.
struct Relay {
    url: String,
    /// Connections that were accepted in an earlier epoch are read, and so acknowledged, but no longer passed on.
    epoch: Arc<AtomicUsize>,
}

impl Relay {
    fn start(lab: &Lab) -> Self {
        let server = SocketAddr::new(lab.gateway().addresses().v4, 6443);
        let listener = TcpListener::bind((server.ip(), 0)).unwrap();
        let relay = Self { url: format!("https://{}", listener.local_addr().unwrap()), epoch: Arc::default() };
        let epoch = relay.epoch.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let server = TcpStream::connect(server).unwrap();
                for (mut from, mut to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)]
                {
                    let (born, epoch) = (epoch.load(Relaxed), epoch.clone());
                    std::thread::spawn(move || {
                        let mut bytes = [0; 16384];
                        while let Ok(length @ 1..) = from.read(&mut bytes) {
                            if epoch.load(Relaxed) == born && to.write_all(&bytes[..length]).is_err() {
                                break;
                            }
                        }
                    });
                }
            }
        });
        relay
    }
}

#[test]
fn a_connection_that_is_acknowledged_but_answers_no_ping_is_replaced() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        scene.serve_web(&[&scene.a]);
        let (relay, mut config) = (Relay::start(lab), config("nftables"));
        config["apiServers"] = json!([relay.url]);
        let mut daemon = scene.launch(config);
        daemon.wait_ready();
        scene.serve_web(&[&scene.b]);
        scene.wait_for_backends((WEB.v4, 80), &["b"]);

        relay.epoch.fetch_add(1, Relaxed);
        let (silenced, mut oldest) = (Instant::now(), 0.0f64);
        scene.serve_web(&[&scene.a]);
        wait_within(Duration::from_secs(150), "the change to arrive", || {
            oldest = oldest.max(scene.status()["data"]["ageSeconds"].as_f64().unwrap());
            std::thread::sleep(Duration::from_millis(500));
            Some(scene.client.probe(Protocol::Tcp, (WEB.v4, 80)).answer().unwrap().backend)
                .filter(|it| it == "a")
                .ok_or(())
        });
        println!("recovered after {:?}", silenced.elapsed());
        assert!(oldest > 20.0, "status showed an age of {oldest}");
        let log = daemon.log();
        assert!(log.contains("its answer broke off") && !log.contains("no answer for"), "pings notice it first: {log}");
    });
}

/// Stands for an API server behind a proxy that buffers responses. Lists give `web` once `version` is 2.
fn serve_lists_only(listener: TcpListener, version: &AtomicUsize) {
    let mut watches = Vec::new();
    for mut client in listener.incoming().flatten().take(1000) {
        let head: String =
            BufReader::new(&client).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
        let version = if head.contains("/services?") { version.load(Relaxed) } else { 1 };
        let items = Vec::from_iter((version == 2 && !head.contains("fieldSelector")).then(web));
        let list = json!({"metadata": {"resourceVersion": version.to_string()}, "items": items});
        let _ = write!(client, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n");
        if head.contains("watch=true") { watches.push(client) } else { drop(write!(client, "{list}")) }
    }
}

#[test]
fn watches_that_open_and_never_deliver_are_reported_and_replaced_by_lists() {
    static VERSION: AtomicUsize = AtomicUsize::new(1);
    sealed(|lab| {
        let scene = Scene::new(lab);
        let listener = TcpListener::bind((lab.gateway().addresses().v4, 0)).unwrap();
        let cluster = json!({"name": "a", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}});
        let context = json!({"name": "a", "context": {"cluster": "a"}});
        let [kubeconfig, state] = ["kubeconfig", "state"].map(|name| scene.node.path(name).display().to_string());
        std::fs::write(
            &kubeconfig,
            json!({"current-context": "a", "contexts": [context], "clusters": [cluster]}).to_string(),
        )
        .unwrap();
        std::thread::spawn(|| serve_lists_only(listener, &VERSION));
        let daemon = scene.node.spawn(crate::BINARY, &["run", "--kubeconfig", &kubeconfig, "--state-dir", &state]);
        daemon.wait_for_log("INFO ready");
        VERSION.store(2, Relaxed);
        let mut oldest = 0.0f64;
        let faults = wait_within(Duration::from_secs(240), "the Service", || {
            std::thread::sleep(Duration::from_secs(2));
            let status = scene.status();
            oldest = oldest.max(status["data"]["ageSeconds"].as_f64().unwrap());
            if status["counts"]["services"] == 1 { Ok(status["data"]["faults"].clone()) } else { Err(status) }
        });
        // The other kinds were as silent, and missed nothing.
        assert!(faults[0].as_str().unwrap().starts_with("Service: watches open") && faults[1].is_null(), "{faults}");
        assert!(oldest > 100.0, "status showed an age of {oldest}");
    });
}

#[test]
fn lost_packets_an_expired_version_and_a_restore_are_all_recovered_from() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        let (api, gone) = (scene.cluster.api(), service("gone", GONE));
        scene.serve_web(&[&scene.a]);
        let mut daemon = scene.start("nftables");

        let (hole, started) = (BlackHole::new(lab, &scene.node, false), Instant::now());
        scene.cluster.apply_service(&gone, &[scene.b.endpoint()]);
        wait_for_name(&scene, "gone.shop", true);
        scene.wait_for_backends((GONE.v4, 80), &["b"]);
        println!("recovered from lost packets after {:?}", started.elapsed());
        assert!(!daemon.log().contains("no answer for"), "keepalives notice it first");
        drop(hole);

        // A new API server knows no version from before its start. The daemon sleeps through that.
        daemon.signal(portolan_lab::Signal::SIGSTOP);
        scene.cluster.delete(&gone);
        api.back_up();
        api.restart();
        daemon.signal(portolan_lab::Signal::SIGCONT);
        wait_for_name(&scene, "gone.shop", false);
        daemon.wait_for_log("the watch of services is too far behind");

        // Far more writes than a restarted API server makes, and then the Service that the backup lacks.
        for number in 0..100 {
            scene.cluster.apply(web().annotation("count", &number.to_string()));
        }
        scene.cluster.apply(&gone);
        wait_for_name(&scene, "gone.shop", true);
        daemon.signal(portolan_lab::Signal::SIGSTOP);
        api.restore();
        daemon.signal(portolan_lab::Signal::SIGCONT);
        wait_for_name(&scene, "gone.shop", false);
        assert!(daemon.log().contains("the resource version of services went backwards"));
    });
}

#[test]
fn the_watch_outlives_a_service_that_claims_the_api_servers_address_and_a_rotated_token() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        let (api, server) = (scene.cluster.api(), lab.gateway().addresses().v4);
        let thief = service("thief", GONE).port("api", Protocol::Tcp, 6443, 1).external_ips([server]);
        scene.cluster.apply_service(&thief, &[scene.b.endpoint()]);
        scene.serve_web(&[&scene.a]);

        let token = scene.node.path("token");
        let mut kubeconfig: serde_json::Value =
            serde_json::from_slice(&std::fs::read(api.kubeconfig()).unwrap()).unwrap();
        let good = std::mem::replace(&mut kubeconfig["users"][0]["user"], json!({"tokenFile": token}))["token"].take();
        std::fs::write(&token, "expired").unwrap();
        std::fs::write(api.kubeconfig(), kubeconfig.to_string()).unwrap();
        let mut daemon = scene.launch(config("nftables"));
        daemon.wait_for_log("status 401");
        std::fs::write(&token, good.as_str().unwrap()).unwrap();
        daemon.wait_ready();

        scene.wait_for_backends((server, 80), &["b"]);
        daemon.restart();
        scene.serve_web(&[&scene.b]);
        scene.wait_for_backends((WEB.v4, 80), &["b"]);
        assert!(scene.ask(&["status"]).1.contains(":6443/TCP is left out, because an API server has it"));
    });
}

#[test]
fn none_of_a_thousand_new_services_resolves_before_it_connects() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        let address = |number: u16| Addresses::cluster_ip(1000 + number).v4;
        let new = |number| {
            portolan_lab::Service::new("shop", &format!("s{number}")).cluster_ips([address(number)]).port(
                "",
                Protocol::Tcp,
                80,
                8080,
            )
        };
        scene.cluster.apply(web());
        for slice in (0..1000).flat_map(|number| new(number).slices(&[scene.a.endpoint()])) {
            let path = "/apis/discovery.k8s.io/v1/namespaces/shop/endpointslices";
            scene.cluster.api().request("POST", path, Some(slice.json())).unwrap();
        }
        let _daemon = scene.start("nftables");

        let mut denials = 0;
        for number in 0..1000 {
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    scene
                        .cluster
                        .api()
                        .request("POST", "/api/v1/namespaces/shop/services", Some(new(number).json()))
                        .unwrap()
                });
                let (name, started) = (format!("s{number}.shop.svc.cluster.local"), Instant::now());
                // With no pause, so that the connection follows the first answer at once.
                while dns::addresses(&scene.client.dns_query(Addresses::CLUSTER_DNS.v4, &name, RecordType::A).unwrap())
                    .is_empty()
                {
                    assert!(started.elapsed() < portolan_lab::PATIENCE, "{name} never resolved");
                    denials += 1;
                }
                let connected = crate::scene::syn_is_answered(&scene.client, (address(number), 80).into());
                assert!(connected, "{name} resolved before it connected");
            });
        }
        println!("{denials} queries came too early, and were denied");
        assert!(denials >= 1000);
    });
}
