//! A configuration that changes under the daemon, as a kubelet changes a ConfigMap's files, and the probes of a pod.

use std::cell::Cell;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use portolan_lab::dns::{self, RecordType};
use portolan_lab::{Addresses, Cluster, Protocol, json, sealed, wait_until};

use crate::BINARY;
use crate::scene::{Scene, WEB, service};

/// A folder whose `config.yaml` leads through the link `..data`, which each edit replaces.
struct Volume {
    folder: PathBuf,
    edits: Cell<u32>,
}

impl Volume {
    fn new(folder: PathBuf, text: &str) -> Self {
        fs::create_dir(&folder).unwrap();
        symlink("..data/config.yaml", folder.join("config.yaml")).unwrap();
        let volume = Self { folder, edits: Cell::new(0) };
        volume.edit(text);
        volume
    }

    fn edit(&self, text: &str) {
        let [old, new] = [0, 1].map(|later| format!("..{}", self.edits.get() + later));
        self.edits.update(|edits| edits + 1);
        fs::create_dir(self.folder.join(&new)).unwrap();
        fs::write(self.folder.join(&new).join("config.yaml"), text).unwrap();
        symlink(&new, self.folder.join("..data_tmp")).unwrap();
        fs::rename(self.folder.join("..data_tmp"), self.folder.join("..data")).unwrap();
        let _ = fs::remove_dir_all(self.folder.join(old));
    }
}

fn host_is(scene: &Scene, address: &str) {
    let found = || scene.client.dns_query(Addresses::CLUSTER_DNS.v4, "git.corp.test", RecordType::A);
    wait_until(address, || found().is_ok_and(|reply| dns::addresses(&reply) == [address.parse().unwrap()].into()));
}

#[test]
fn edits_apply_without_a_lost_query_and_a_bad_one_changes_nothing_even_across_a_restart() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        scene.serve_web(&[&scene.a]);
        let volume = Volume::new(scene.node.path("volume"), "dns: {hosts: {git.corp.test: [192.0.2.1]}}");
        let launch = || {
            let mut command = scene.node.command(BINARY);
            command
                .args(["run", "--node-name", scene.node.name(), "--kubeconfig"])
                .arg(scene.cluster.api().kubeconfig());
            command
                .arg("--config")
                .arg(volume.folder.join("config.yaml"))
                .arg("--state-dir")
                .arg(scene.node.path("state"));
            scene.node.spawn_command("portolan", command)
        };
        let mut daemon = launch();
        wait_until("the daemon", || scene.health("/readyz").0 == 200);
        let source = || scene.client.probe(Protocol::Tcp, (WEB.v4, 80)).answer().unwrap().source.ip();
        assert_eq!(source(), scene.client.addresses().v4);

        let done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let asker = scope.spawn(|| {
                for _ in (0..100_000).take_while(|_| !done.load(Relaxed)) {
                    let reply =
                        scene.client.dns_query(Addresses::CLUSTER_DNS.v4, "web.shop.svc.cluster.local", RecordType::A);
                    assert_eq!(dns::addresses(&reply.unwrap()), [WEB.v4].into());
                }
            });
            volume.edit("\u{feff}# Saved on Windows\r\nlog:\r\nproxy:\r\n  masqueradeAll: true\r\ndns:\r\n  hosts: {git.corp.test: [192.0.2.2]}\r\n");
            host_is(&scene, "192.0.2.2");
            wait_until("masquerade", || source() == scene.node.pod_gateway().v4);
            done.store(true, Relaxed);
            asker.join().unwrap();
        });

        let is_reported = |text: &str, metric: &str| {
            wait_until(text, || scene.status()["warnings"].to_string().contains(text));
            assert!(scene.metrics().contains(metric));
        };
        volume.edit("proxy: {mode: userspace}\ndns: {hosts: {git.corp.test: [192.0.2.3]}}");
        host_is(&scene, "192.0.2.3");
        is_reported("proxy.mode takes effect only after a restart", "portolan_config_needs_restart 1");
        assert_eq!(scene.status()["mode"], "nftables");
        scene.wait_for_event("RestartNeeded", &["proxy.mode", "node1"]);

        volume.edit("dns:\n  host: {git.corp.test: [192.0.2.4]}");
        let fault = "line 2: dns.host: unknown key";
        daemon.wait_for_log(fault);
        is_reported(fault, "portolan_config_valid 0");
        scene.wait_for_event("InvalidConfig", &[fault, "node1"]);
        host_is(&scene, "192.0.2.3");

        assert!(daemon.stop().success());
        let _daemon = launch();
        host_is(&scene, "192.0.2.3");
        is_reported(fault, "portolan_config_valid 0");
        assert_eq!(scene.status()["mode"], "nftables", "a mode that never ran is not a good one");

        volume.edit("");
        is_reported("it has become empty", "portolan_config_valid 0");
        host_is(&scene, "192.0.2.3");

        volume.edit("dns: {hosts: {git.corp.test: [192.0.2.5]}}");
        host_is(&scene, "192.0.2.5");
        wait_until("the warning to go", || scene.status()["warnings"] == json!([]));
    });
}

#[test]
fn problems_with_services_become_a_limited_number_of_events() {
    sealed(|lab| {
        let scene = Scene::with(lab, Cluster::api_server);
        for number in 0..30 {
            let claimant = service(&format!("claimant{number}"), Addresses::cluster_ip(100 + number));
            scene.cluster.apply_service(&claimant.external_ips([Addresses::external(1).v4]), &[]);
        }
        let _daemon = scene.start("nftables");
        let events = || scene.wait_for_event("NotFullyServed", &["claimant", "198.51.100.1", r#""kind":"Service""#]);
        wait_until("the burst", || events().len() >= 10);
        let problems = scene.status()["problemCount"].as_u64().unwrap();
        assert!(problems >= 29 && events().len() == 10, "{problems} problems, {} events", events().len());
    });
}

#[test]
fn each_daemon_answers_its_own_probes_while_another_holds_the_ports() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let _serving = scene.start("nftables");
        let socket = scene.node.path("probe.sock").display().to_string();
        let probe = |what| {
            let output = scene.node.command(BINARY).args(["probe", what, "--socket", &socket]).output().unwrap();
            (output.status.success(), String::from_utf8(output.stderr).unwrap())
        };
        assert!(probe("live").1.contains("no daemon answers"));

        let kubeconfig = scene.node.path("kubeconfig");
        let text = "{current-context: a, contexts: [{name: a, context: {cluster: a}}], \
                    clusters: [{name: a, cluster: {server: 'https://192.168.50.1:6443', insecure-skip-tls-verify: true}}]}";
        fs::write(&kubeconfig, text).unwrap();
        let mut command = scene.node.command(BINARY);
        command.args(["run", "--probe-socket", &socket, "--kubeconfig"]).arg(kubeconfig);
        command.arg("--state-dir").arg(scene.node.path("state"));
        let _unsynced = scene.node.spawn_command("successor", command);
        wait_until("the successor to be alive", || probe("live").0);
        let (ready, reason) = probe("ready");
        assert!(!ready && !reason.is_empty() && scene.health("/readyz").0 == 200, "{reason}");
    });
}

#[test]
fn prepare_sets_the_sysctls_and_writes_no_rule() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let config = scene.node.path("config.yaml");
        fs::write(&config, "proxy: {conntrack: {tcpCloseWaitTimeout: 77s}}").unwrap();
        assert!(scene.ask(&["prepare", "--config", config.to_str().unwrap()]).0);
        let timeout =
            scene.node.enter(|| fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_close_wait"));
        assert_eq!((timeout.unwrap(), scene.node.run("nft", &["list", "ruleset"])), ("77\n".into(), String::new()));
    });
}
