//! What a start costs the API server: one connection, compressed lists, and after a restart only the changes.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;

use portolan_common::cache::{Event, Index, SavedList};
use portolan_common::model::Kind;
use portolan_common::source::{Api, Manifest, Source};
use portolan_lab::{Addresses, Cluster, Lab, Portolan, Protocol, Service, json, sealed, wait_until};
use tokio::sync::mpsc;

use crate::scene::{Scene, WEB, config, service, web};

/// With fewer slices, a daemon that has missed a change lists them.
const SLICES: u16 = 1000;
const RESUMED: &str = "resumed the watch of endpointslices from the state file";

fn numbered(number: u16) -> Service {
    service(&format!("s{number}"), Addresses::cluster_ip(1000 + number))
}

/// `shop/web` leads to `a`. So would each numbered Service, of which only the slices exist.
fn large_cluster(lab: &Lab) -> Scene {
    let scene = Scene::with(lab, Cluster::api_server);
    scene.serve_web(&[&scene.a]);
    for slice in (0..SLICES / 2).flat_map(|number| numbered(number).slices(&[scene.a.endpoint()])) {
        let path = "/apis/discovery.k8s.io/v1/namespaces/shop/endpointslices";
        scene.cluster.api().request("POST", path, Some(slice.json())).unwrap();
    }
    scene
}

fn saved_file(daemon: &Portolan) -> PathBuf {
    let file = daemon.state_dir().join("cluster.state");
    wait_until("the state file", || file.exists());
    file
}

/// The bytes that the node receives meanwhile.
fn cost<T>(scene: &Scene, work: impl FnOnce() -> T) -> (T, u64) {
    let received = || {
        let links = scene.node.run("ip", &["-json", "-statistics", "link", "show", "eth0"]);
        let links: serde_json::Value = serde_json::from_str(&links).unwrap();
        links[0]["stats64"]["rx"]["bytes"].as_u64().unwrap()
    };
    let before = received();
    (work(), received() - before)
}

#[test]
fn a_start_uses_one_connection_and_lists_are_compressed_unless_the_kubeconfig_forbids_it() {
    sealed(|lab| {
        let scene = large_cluster(lab);
        let start = || {
            let mut settings = config("nftables");
            settings["state"] = json!({"resumeWatches": false});
            let mut daemon = scene.launch(settings);
            daemon.wait_ready();
            daemon
        };
        let (mut daemon, compressed) = cost(&scene, start);
        let sockets = scene.node.run("ss", &["-Htn", "state", "all", "dport", "=", "6443"]);
        assert_eq!(sockets.lines().count(), 1, "{sockets}");
        saved_file(&daemon);
        daemon.stop();

        let path = scene.cluster.api().kubeconfig();
        let mut kubeconfig: serde_json::Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        kubeconfig["clusters"][0]["cluster"]["disable-compression"] = true.into();
        fs::write(path, kubeconfig.to_string()).unwrap();
        let (daemon, plain) = cost(&scene, start);
        assert!(compressed * 4 < plain, "{compressed} bytes against {plain}");
        assert!(!daemon.log().contains(RESUMED));
    });
}

#[test]
fn a_restart_reads_only_the_changes_and_never_rolls_the_kernel_back() {
    sealed(|lab| {
        let scene = large_cluster(lab);
        let mut daemon = scene.start("nftables");
        let file = saved_file(&daemon);
        let older = fs::read(&file).unwrap();
        scene.serve_web(&[&scene.b]);
        scene.wait_for_backends((WEB.v4, 80), &["b"]);

        // As after a crash, the file is behind the kernel, and both fall behind the cluster.
        daemon.stop();
        fs::write(&file, older).unwrap();
        scene.cluster.apply(numbered(1));
        scene.cluster.apply(numbered(2));
        numbered(2).slices(&[scene.a.endpoint()]).into_iter().for_each(|slice| scene.cluster.delete(slice));
        // The server's cache then learns a version that no slice has, which only a bookmark can tell the daemon.
        scene.cluster.apply(portolan_lab::namespace("later"));
        let version = |path: &str| {
            let list = scene.cluster.api().request("GET", path, None).unwrap();
            serde_json::from_str::<serde_json::Value>(&list).unwrap()["metadata"]["resourceVersion"].take()
        };
        let in_etcd = version("/api/v1/namespaces").as_str().unwrap().parse::<u64>().unwrap();
        wait_until("the server's cache to move on", || {
            let path = "/apis/discovery.k8s.io/v1/endpointslices?resourceVersion=0&fieldSelector=metadata.name=-";
            version(path).as_str().unwrap().parse::<u64>().unwrap() >= in_etcd
        });

        daemon.relaunch();
        wait_until("the live view", || {
            assert_eq!(scene.client.probe(Protocol::Tcp, (WEB.v4, 80)).backend(), Some("b"));
            daemon.is_ready() && scene.status()["data"]["state"] == "live"
        });
        assert!(daemon.log().contains(RESUMED), "{}", daemon.log());
        scene.wait_for_backends((Addresses::cluster_ip(1001).v4, 80), &["a"]);
        let emptied = scene.client.probe(Protocol::Tcp, (Addresses::cluster_ip(1002).v4, 80));
        assert_eq!(emptied, portolan_lab::Outcome::Refused);
        scene.serve_web(&[&scene.a]);
        scene.wait_for_backends((WEB.v4, 80), &["a"]);
    });
}

#[test]
fn a_successor_has_its_predecessor_save_the_file_and_resumes_from_that() {
    sealed(|lab| {
        let scene = large_cluster(lab);
        let first = scene.start("nftables");
        fs::remove_file(saved_file(&first)).unwrap();
        let second = scene.launch(config("nftables"));
        first.wait_for_log("the successor serves: standing by");
        assert!(second.log().contains(RESUMED), "{}", second.log());
        scene.serve_web(&[&scene.b]);
        scene.wait_for_backends((WEB.v4, 80), &["b"]);
    });
}

#[test]
fn a_file_from_before_the_servers_memory_or_after_its_backup_is_replaced_by_a_list() {
    sealed(|lab| {
        let scene = large_cluster(lab);
        let api = scene.cluster.api();
        let mut daemon = scene.start("nftables");
        daemon.stop();
        scene.serve_web(&[&scene.b]);
        api.back_up();
        api.restart();
        daemon.restart();
        daemon.wait_for_log("the watch of endpointslices is too far behind");
        scene.wait_for_backends((WEB.v4, 80), &["b"]);

        // Far more writes than a restarted API server makes.
        (0..100).for_each(|number| scene.serve_web(&[if number % 2 == 0 { &scene.b } else { &scene.a }]));
        scene.wait_for_backends((WEB.v4, 80), &["a"]);
        daemon.stop();
        api.restore();
        daemon.restart();
        daemon.wait_for_log("the resource version of endpointslices went backwards");
        scene.wait_for_backends((WEB.v4, 80), &["b"]);
    });
}

/// Stands for an API server whose etcd is at version 200, and whose cache at `cached`. It throttles every watch.
fn serve_lists(listener: TcpListener, cached: u64) {
    for mut client in listener.incoming().flatten().take(1000) {
        let head: String =
            BufReader::new(&client).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
        let version = if head.contains("resourceVersion=0") { cached } else { 200 };
        let list = json!({"metadata": {"resourceVersion": version.to_string()}, "items": []});
        let status = if head.contains("watch=true") { "429 Too Many Requests" } else { "200 OK" };
        let _ = write!(client, "HTTP/1.1 {status}\r\nconnection: close\r\n\r\n{list}");
    }
}

#[test]
fn a_saved_list_is_dropped_if_the_servers_cache_is_older_or_its_watches_are_throttled() {
    sealed(|lab| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let object = Manifest::parse(&web().json().to_string(), "node1").unwrap().objects.remove(0);
        // The saved list is at version 100.
        for (cached, saved, is_kept) in [(100, 1, true), (90, 1, false), (150, SLICES, false)] {
            let (listener, kubeconfig) = (TcpListener::bind("127.0.0.1:0").unwrap(), lab.folder().join("kubeconfig"));
            let cluster =
                json!({"name": "a", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}});
            let context = json!({"name": "a", "context": {"cluster": "a"}});
            fs::write(
                &kubeconfig,
                json!({"current-context": "a", "contexts": [context], "clusters": [cluster]}).to_string(),
            )
            .unwrap();
            std::thread::spawn(move || serve_lists(listener, cached));
            let list = SavedList { kind: Kind::Service, version: 100, objects: vec![object.clone(); saved.into()] };
            let has_web = runtime.block_on(async {
                let source = Source::Api(Api::new(Some(&kubeconfig), &[], "node1").await.unwrap().into());
                let ((feed, mut events), (_asking, requests)) =
                    (mpsc::channel::<Vec<Event>>(16), mpsc::unbounded_channel());
                let mut index = Index::default();
                let listed = async {
                    while index.unlisted().any(|kind| kind == Kind::Service) {
                        events.recv().await.unwrap().into_iter().for_each(|event| index.handle(event));
                    }
                };
                tokio::select! {
                    () = source.resume(vec![list], feed, requests) => panic!("the source has ended"),
                    listed = tokio::time::timeout(portolan_lab::PATIENCE, listed) => listed.unwrap(),
                }
                index.body(&object.id).is_some()
            });
            assert_eq!(has_web, is_kept, "with the cache at {cached}");
        }
    });
}
