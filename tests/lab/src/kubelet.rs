//! A [`Guest`] with a real kubelet and containerd.

use std::fs::OpenOptions;
use std::io::Write;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use crate::guest::{ADDRESS, INNER_PODS, assignments, connect, converse};
use crate::vm::{guest_folder, quote};
use crate::{Addresses, Cluster, Guest, Host, Lab, Process, tool};

const CONTROLLERS: &str = "daemonset,deployment,replicaset,endpointslice,garbagecollector,nodelifecycle,\
                           root-ca-cert-publisher,serviceaccount,serviceaccount-token";

/// IPv4 only. It starts with no image, so load `localhost/pause:1` first. A lab has one, and it ends when dropped.
pub struct KubeletNode {
    guest: Guest,
    _processes: [Process; 2],
}

impl KubeletNode {
    pub const NAME: &str = Guest::NAME;

    /// Starts an API server, the guest, a controller manager and a scheduler. It does not wait for the guest.
    pub fn boot(lab: &Lab) -> (Self, Cluster) {
        let gateway = lab.gateway();
        // The API server calls the kubelet by name.
        let hosts = OpenOptions::new().append(true).open(lab.folder().join("hosts"));
        hosts.and_then(|mut file| writeln!(file, "{ADDRESS} {}", Self::NAME)).expect("add to the lab's hosts file");

        let cluster = Cluster::api_server(lab);
        let kubeconfig = cluster.api().kubeconfig();
        let guest = Guest::boot_with(lab, &node_script(kubeconfig));
        let beside = |name| kubeconfig.with_file_name(name).display().to_string();
        let common = [format!("--kubeconfig={}", kubeconfig.display()), "--leader-elect=false".into()];
        let common = [&common[..], &["--secure-port=0".into()]].concat();
        let controllers = [
            format!("--controllers={CONTROLLERS}"),
            format!("--root-ca-file={}", beside("apiserver.crt")),
            format!("--service-account-private-key-file={}", beside("accounts.key")),
            "--node-monitor-grace-period=10m".into(),
            "--node-monitor-period=1s".into(),
        ];
        let manager = gateway.spawn("kube-controller-manager", &[&common[..], &controllers].concat());
        let scheduler = gateway.spawn("kube-scheduler", &common);
        (Self { guest, _processes: [manager, scheduler] }, cluster)
    }

    pub fn address(&self) -> IpAddr {
        ADDRESS
    }

    /// [`Guest::run`].
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.guest.run(script)
    }

    /// [`Guest::try_run`].
    #[track_caller]
    pub fn try_run(&self, script: &str) -> Result<String, String> {
        self.guest.try_run(script)
    }

    /// Loads an image's archive. The guest caches files, so do not reuse a name.
    #[track_caller]
    pub fn load_image(&self, archive: &Path) {
        self.run(&format!("ctr -n k8s.io images import {}", quote(archive)));
    }

    /// Gives the node a pod network, which makes it ready.
    pub fn add_cni(&self) {
        let subnet = format!("{}/24", Addresses::pod(INNER_PODS, 0).v4);
        let ipam = serde_json::json!({"type": "host-local", "subnet": subnet, "routes": [{"dst": "0.0.0.0/0"}]});
        let config =
            serde_json::json!({"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "ptp", "ipam": ipam}]});
        // This containerd notices a write, and not a file that is moved in.
        self.run(&format!("echo '{config}' >/etc/cni/net.d/10-lab.conflist"));
    }

    /// [`Guest::add_outer_pod`].
    pub fn add_outer_pod(&self, name: &str) -> Host {
        self.guest.add_outer_pod(name)
    }
}

/// The guest's logs are lost with it, so a failing test saves them where the lab's are.
impl Drop for KubeletNode {
    fn drop(&mut self) {
        if !thread::panicking() {
            return;
        }
        for (name, files) in [("kubelet", "/var/log/kubelet.log"), ("pods", "/var/log/pods/*/*/*.log")] {
            let shell = connect(Duration::from_secs(5));
            let logs = shell.and_then(|shell| converse(shell, &format!("cat {files} | sort -s -k 1,1")));
            let file = self.guest.lab_folder.join(format!("logs/guest-{name}.log"));
            let _ = fs::write(file, logs.unwrap_or_else(|error| error.to_string()));
        }
    }
}

fn node_script(kubeconfig: &Path) -> String {
    let vm = guest_folder();
    assert!(vm.join("runtime").exists(), "{} holds no containerd: run tests/run, which adds it", vm.display());
    let variables = [
        ("CLUSTER_DNS", Addresses::CLUSTER_DNS.v4.to_string()),
        ("KUBELET", quote(tool("kubelet"))),
        ("KUBECONFIG", quote(kubeconfig)),
    ];
    assignments(&variables) + include_str!("../vm/node")
}
