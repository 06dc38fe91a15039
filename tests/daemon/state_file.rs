//! Starting while the control plane is down.

use std::fs;
use std::path::Path;

use portolan_lab::{Addresses, BlackHole, Cluster, Endpoint, Probe, Protocol, sealed, wait_until};
use serde_json::Value;

use crate::scene::{POD_PORT, Scene, WEB, config, service};

#[test]
fn a_start_with_no_api_server_serves_the_state_file_and_never_rolls_the_kernel_back() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        let (sticky, remote) = (Addresses::cluster_ip(81), Addresses::cluster_ip(82));
        lab.gateway().serve(POD_PORT);
        scene.cluster.apply_service(&service("remote", remote), &[Endpoint::new(lab.gateway().addresses())]);
        scene
            .cluster
            .apply_service(&service("sticky", sticky).affinity(600), &[scene.a.endpoint(), scene.b.endpoint()]);
        scene.serve_web(&[&scene.a]);
        let mut daemon = scene.start("nftables");
        let file = daemon.state_dir().join("cluster.state");
        wait_until("the state file", || file.exists());
        let older = fs::read_to_string(&file).unwrap();
        scene.serve_web(&[&scene.b]);
        scene.wait_for_backends((WEB.v4, 80), &["b"]);
        let mut flow = Probe::new(&scene.client, Protocol::Udp, (WEB.v4, 80)).connect().unwrap();
        let backend = |address| scene.client.probe(Protocol::Tcp, (address, 80)).backend().map(str::to_owned);
        let chosen = backend(sticky.v4);

        let hole = BlackHole::new(lab, &scene.node, true);
        daemon.stop();
        fs::write(&file, &older).unwrap();
        daemon.relaunch();
        wait_until("the daemon to be ready", || {
            assert_eq!(
                (flow.ask().backend(), backend(WEB.v6).as_deref(), &backend(sticky.v4)),
                (Some("b"), Some("b"), &chosen)
            );
            daemon.is_ready()
        });
        assert_eq!(scene.resolve("web.shop"), WEB.into_iter().collect());
        assert_eq!(scene.client.resolve("web.shop"), WEB.into_iter().collect(), "search lists need negative answers");
        assert_eq!(
            (scene.status()["data"]["state"].as_str(), backend(WEB.v4).as_deref()),
            (Some("restored"), Some("b"))
        );

        // An empty kernel gets what the file has, which is all that there is.
        scene.node.run("nft", &["flush ruleset"]);
        scene.wait_for_backends((WEB.v4, 80), &["a"]);

        // So do tables without rules. Only a daemon that has written nothing yet leaves the kernel alone.
        daemon.restart();
        scene.node.run("nft", &["flush table ip portolan; flush table ip6 portolan"]);
        scene.wait_for_backends((WEB.v4, 80), &["a"]);

        // As after a reboot.
        daemon.stop();
        scene.node.run("nft", &["flush ruleset"]);
        let boot = lab.folder().join("boot_id");
        fs::write(&boot, "another\n").unwrap();
        lab.gateway().run("mount", &["--bind", boot.to_str().unwrap(), "/proc/sys/kernel/random/boot_id"]);
        daemon.restart();
        assert_eq!(backend(remote.v4).as_deref(), Some("gateway"));
        assert_eq!(scene.client.probe(Protocol::Tcp, (WEB.v4, 80)), portolan_lab::Outcome::Refused);

        scene.cluster.delete(service("remote", remote));
        drop(hole);
        scene.wait_for_backends((WEB.v4, 80), &["b"]);
        wait_until("the live view to replace the file's", || {
            scene.resolve("remote.shop").is_empty() && backend(remote.v4).is_none()
        });
        drop(daemon);

        fs::write(&file, older.replace("10.96.0.80", "10.96.0.88")).unwrap();
        let daemon = scene.launch(config("nftables"));
        daemon.wait_for_log("its checksum does not match");
        assert!(file.with_extension("rejected").exists());
    });
}

#[test]
fn a_rotation_of_the_certificate_authority_keeps_the_state_file_and_another_cluster_does_not() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        scene.serve_web(&[&scene.a]);
        let kubeconfig: Value = serde_json::from_slice(&fs::read(scene.cluster.api().kubeconfig()).unwrap()).unwrap();
        let cluster = &kubeconfig["clusters"][0]["cluster"];
        let old = fs::read_to_string(cluster["certificate-authority"].as_str().unwrap()).unwrap();
        let [new, foreign] = ["/CN=new", "/CN=foreign"].map(|name| {
            let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout /run/ca.key -subj";
            lab.gateway().run("openssl", &Vec::from_iter(request.split(' ').chain([name])))
        });
        // As in a pod. /run is the lab's own.
        let account = Path::new("/run/secrets/kubernetes.io/serviceaccount");
        fs::create_dir_all(account).unwrap();
        fs::write(account.join("token"), kubeconfig["users"][0]["user"]["token"].as_str().unwrap()).unwrap();
        fs::write(account.join("namespace"), "kube-system").unwrap();
        let start_trusting = |bundle: &str| {
            fs::write(account.join("ca.crt"), bundle).unwrap();
            let mut command = scene.node.command(crate::BINARY);
            command.args(["run", "--node-name", "node1", "--state-dir"]).arg(scene.node.path("state"));
            command.env("KUBERNETES_SERVICE_HOST", lab.gateway().addresses().v4.to_string());
            command.env("KUBERNETES_SERVICE_PORT", "6443");
            scene.node.spawn_command("portolan", command)
        };

        let mut daemon = start_trusting(&old);
        wait_until("the live view", || scene.status()["data"]["state"] == "live");
        fs::write(account.join("ca.crt"), old + &new).unwrap();
        daemon.stop();
        scene.cluster.api().stop();

        let mut daemon = start_trusting(&new);
        wait_until("the state file's view", || scene.status()["data"]["state"] == "restored");
        wait_until("its names", || scene.resolve("web.shop") == WEB.into_iter().collect());
        daemon.stop();
        start_trusting(&foreign).wait_for_log("it was written for another cluster");
    });
}

#[test]
fn a_state_file_that_cannot_be_read_for_a_while_is_kept_and_served_later() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        scene.serve_web(&[&scene.a]);
        let mut daemon = scene.start("nftables");
        let (file, elsewhere) = (daemon.state_dir().join("cluster.state"), scene.node.path("elsewhere"));
        wait_until("the state file", || file.exists());
        daemon.stop();
        let _hole = BlackHole::new(lab, &scene.node, true);

        // The link opens, and each read fails, for as long as it leads to a folder.
        let saved = fs::read(&file).unwrap();
        fs::remove_file(&file).unwrap();
        fs::create_dir(&elsewhere).unwrap();
        std::os::unix::fs::symlink(&elsewhere, &file).unwrap();
        daemon.relaunch();
        let is_told = || scene.status()["warnings"].to_string().contains("cannot read the state file");
        wait_until("a warning", is_told);

        fs::write(scene.node.path("whole"), saved).unwrap();
        fs::rename(scene.node.path("whole"), &file).unwrap();
        wait_until("the state file's view", || scene.status()["data"]["state"] == "restored");
        assert!(!is_told() && !file.with_extension("rejected").exists());
    });
}

#[test]
fn a_full_disk_stops_nothing() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        let state = scene.node.path("state");
        fs::create_dir(&state).unwrap();
        lab.gateway().run("mount", &["-t", "tmpfs", "-o", "size=4k", "tmpfs", state.to_str().unwrap()]);
        fs::write(state.join("ballast"), [0; 4096]).unwrap();
        scene.serve_web(&[&scene.a]);
        let daemon = scene.start("nftables");
        daemon.wait_for_log("No space left on device (os error 28); serving goes on");
        scene.serve_web(&[&scene.b]);
        scene.wait_for_backends((WEB.v4, 80), &["b"]);
        assert!(daemon.is_ready() && scene.ask(&["status"]).1.contains("cannot write the state file"));

        fs::remove_file(state.join("ballast")).unwrap();
        wait_until("the state file", || state.join("cluster.state").exists());
    });
}

#[test]
fn a_large_table_is_marked_as_whole_only_at_the_end_and_an_unfinished_one_gives_way_to_the_state_file() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        let many = (1..=600).map(|number| Endpoint::new([std::net::Ipv4Addr::from_bits(0x0af5_0000 + number).into()]));
        let large = service("large", Addresses::cluster_ip(81));
        scene.cluster.apply_service(&large, &many.collect::<Vec<_>>());
        scene.serve_web(&[&scene.a]);
        let monitor = scene.node.spawn("nft", &["monitor"]);
        wait_until("the monitor", || {
            scene.node.run("nft", &["add table ip other; delete table ip other"]);
            monitor.log().contains("other")
        });
        let mut daemon = scene.start("nftables");
        monitor.wait_for_log("delete chain ip portolan written_in_boot_unfinished");
        let log = monitor.log();
        let (filling, after) = log.split_once("delete chain ip portolan written_in_boot_unfinished").unwrap();
        assert!(filling.contains("add element ip portolan frontends") && !after.contains("add element ip portolan"));

        daemon.stop();
        let _hole = BlackHole::new(lab, &scene.node, true);
        let unfinished = "add chain ip portolan written_in_boot_unfinished; flush map ip portolan frontends";
        scene.node.run("nft", &[&format!("{unfinished}; delete table ip6 portolan")]);
        daemon.restart();
        scene.wait_for_backends((WEB.v4, 80), &["a"]);
        assert!(!scene.node.run("nft", &["list chains"]).contains("unfinished"));
    });
}
