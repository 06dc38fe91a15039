//! A bare node with a real kubelet, an operator's shell, and two Services.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::time::Instant;
use std::{fs, thread};

use portolan_lab::dns::{self, RecordType};
use portolan_lab::{
    Addresses, Cluster, EMULATED_PATIENCE, Endpoint, Host, KubeletNode, Lab, Process, Protocol, Service, sealed, tool,
    wait_within,
};
use serde_json::Value;

use crate::operator::{self, Operator};
use crate::project::{released_file, source};
use crate::traffic::{PAUSE_FOR_GUEST, Traffic};

/// Takes the traffic that must lose nothing, so its backend stays. Removing a backend cuts off its UDP replies, and
/// kube-proxy's IPVS mode can reset its connections when it returns, by deleting it and adding it again.
pub const SHOP: SocketAddr = SocketAddr::new(Addresses::cluster_ip(20).v4, 80);
pub const SHOP_NAME: &str = "shop.default.svc.cluster.local";
/// Changes its backend, to show whether the rules in force are up to date.
pub const CART: SocketAddr = SocketAddr::new(Addresses::cluster_ip(21).v4, 80);
/// The commit of the last release.
pub const RELEASE: &str = "55a787c";
pub const STATIC_BINARY: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/portolan-static");
pub const DAEMONS: &str = "app.kubernetes.io/component=daemon";
pub const DNS_PODS: &str = "app.kubernetes.io/name=portolan-dns-pod";

pub struct Scene<'a> {
    pub lab: &'a Lab,
    pub node: KubeletNode,
    pub cluster: Cluster,
    pub operator: Operator,
    pub client: Host,
    backends: [Host; 2],
    images: PathBuf,
    started: Instant,
}

pub fn with_a_kubelet(story: impl FnOnce(&Scene)) {
    let binary = Path::new(STATIC_BINARY);
    // This runs again as process 1 of the lab.
    if process::id() != 1 {
        match released_file("-linux-x86_64") {
            Some(released) => drop(fs::copy(released, binary).unwrap()),
            None => drop(operator::outcome(Command::new(source("tests/deploy/static-binary")).arg(binary)).unwrap()),
        }
    }
    sealed(|lab| {
        let started = Instant::now();
        let (node, cluster) = KubeletNode::boot(lab);
        let mut operator = Operator::new(lab, &cluster);
        operator.set("NODE", KubeletNode::NAME);
        operator.set("REPOSITORY", "localhost/lab/portolan");
        operator.set("TAG", "0.2.0");
        operator.set("REPLICAS", "1");
        let images = lab.folder().join("images");
        let mut build = Command::new(source("tests/deploy/images"));
        operator::outcome(
            build.arg(&images).arg(binary).arg(tool(&format!("portolan-{RELEASE}"))).env("PATH", operator::path()),
        )
        .unwrap();

        let (client, backends) = (node.add_outer_pod("client"), ["one", "two"].map(|name| node.add_outer_pod(name)));
        for backend in &backends {
            backend.serve_as(backend.name(), [(backend.addresses().v4, 8080).into()]);
        }
        let scene = Scene { lab, node, cluster, operator, client, backends, images, started };
        scene.set_backend("shop", SHOP.ip(), "one");
        scene.set_backend("cart", CART.ip(), "one");
        scene.load(&["pause", "portolan"]);
        let endings = watch_endings(&scene);
        story(&scene);
        expect_every_daemon_to_have_ended_well(&endings.log());
        scene.step("the end");
    });
}

/// Prints a line for each container of each state of a pod, with the exits that it has had.
fn watch_endings(scene: &Scene) -> Process {
    let output = concat!(
        "--output=go-template={{range .status.containerStatuses}}{{.name}} {{.image}}",
        "{{with .state.terminated}} {{.reason}}={{.exitCode}}{{end}}",
        "{{with .lastState.terminated}} {{.reason}}={{.exitCode}}{{end}}\n{{end}}",
    );
    let kubeconfig = format!("--kubeconfig={}", scene.cluster.api().kubeconfig().display());
    let cache = format!("--cache-dir={}", scene.operator.file("cache").display());
    scene.lab.gateway().spawn("kubectl", &[&kubeconfig, &cache, "get", "pods", "-A", "--watch", output])
}

fn expect_every_daemon_to_have_ended_well(endings: &str) {
    let is_ours = |line: &&str| {
        ["portolan", "dns-pod"].iter().any(|it| line.starts_with(&format!("{it} localhost/lab/portolan")))
    };
    let daemons = endings.lines().filter(is_ours);
    let exits: BTreeSet<_> = daemons.flat_map(|line| line.split(' ').skip(2)).collect();
    // The kubelet says the last of a container that never ran, or that it has already removed.
    let abnormal = exits.iter().any(|exit| !["Completed=0", "ContainerStatusUnknown=137"].contains(exit));
    assert!(exits.contains("Completed=0") && !abnormal, "the daemons' containers ended with {exits:?}");
}

#[track_caller]
pub fn wait<T, E: Debug>(what: &str, attempt: impl FnMut() -> Result<T, E>) -> T {
    wait_within(EMULATED_PATIENCE, what, attempt)
}

impl Scene<'_> {
    pub fn step(&self, what: &str) {
        println!("{:3} s  {what}", self.started.elapsed().as_secs());
    }

    pub fn load(&self, images: &[&str]) {
        images.iter().for_each(|name| self.node.load_image(&self.images.join(format!("{name}.tar"))));
    }

    fn set_backend(&self, name: &str, cluster_ip: IpAddr, backend: &str) {
        let backend = self.backends.iter().find(|it| it.name() == backend).unwrap();
        let service = Service::new("default", name).cluster_ips([cluster_ip]);
        let service = service.port("tcp", Protocol::Tcp, 80, 8080).port("udp", Protocol::Udp, 80, 8080);
        self.cluster.apply_service(&service, &[Endpoint::new([backend.addresses().v4]).node(KubeletNode::NAME)]);
    }

    #[track_caller]
    pub fn follows_a_change_to(&self, backend: &str) {
        self.set_backend("cart", CART.ip(), backend);
        wait(&format!("cart to lead to {backend}"), || match self.client.probe(Protocol::Tcp, CART) {
            outcome if outcome.backend() == Some(backend) => Ok(()),
            other => Err(other),
        });
    }

    /// Starts once the Service and its name work.
    #[track_caller]
    pub fn traffic(&self) -> Traffic {
        wait("shop to answer", || self.client.probe(Protocol::Tcp, SHOP).answer());
        self.wait_for_name(SHOP_NAME, &SHOP.ip().to_string());
        Traffic::start(&self.client, SHOP_NAME, SHOP, PAUSE_FOR_GUEST)
    }

    #[track_caller]
    pub fn wait_for_name(&self, name: &str, address: &str) {
        wait(&format!("{name} to be {address}"), || {
            match self.client.dns_query(Addresses::CLUSTER_DNS.v4, name, RecordType::A) {
                Ok(reply) if dns::addresses(&reply).contains(&address.parse().unwrap()) => Ok(()),
                other => Err(format!("{other:?}")),
            }
        });
    }

    /// The pods in kube-system with a label, those that are ending too. It is cheap enough to poll.
    pub fn pods(&self, label: &str) -> Vec<Value> {
        let path = format!("/api/v1/namespaces/kube-system/pods?labelSelector={label}");
        let list = self.cluster.api().request("GET", &path, None).unwrap();
        serde_json::from_str::<Value>(&list).unwrap()["items"].as_array().unwrap().clone()
    }

    #[track_caller]
    pub fn wait_for_pods(&self, label: &str, count: usize) -> Vec<Value> {
        wait(&format!("{count} pods with {label}"), || match self.pods(label) {
            pods if pods.len() == count => Ok(pods),
            pods => Err(pods.len()),
        })
    }

    /// Waits until the DNS Service's ready endpoints are just the pods whose names begin so.
    #[track_caller]
    pub fn wait_for_dns_endpoints(&self, prefix: &str) {
        let path = "/apis/discovery.k8s.io/v1/endpointslices?labelSelector=kubernetes.io/service-name=kube-dns";
        wait(&format!("{prefix} behind the DNS Service"), || {
            let slices: Value = serde_json::from_str(&self.cluster.api().request("GET", path, None).unwrap()).unwrap();
            let endpoints = slices["items"].as_array().unwrap().iter().filter_map(|it| it["endpoints"].as_array());
            let ready = endpoints.flatten().filter(|endpoint| endpoint["conditions"]["ready"] == true);
            let names: Vec<_> = ready.map(|endpoint| endpoint["targetRef"]["name"].as_str().unwrap()).collect();
            let right = !names.is_empty() && names.iter().all(|name| name.starts_with(prefix));
            if right { Ok(()) } else { Err(names.join(", ")) }
        });
    }

    /// Waits until the DNS pod is the Service's only endpoint, and the daemon sends queries through it.
    #[track_caller]
    pub fn wait_for_dns_through_its_pod(&self) {
        self.wait_for_dns_endpoints("portolan-dns-pod-");
        wait("DNS to go through its pod", || match &self.status()["dnsPaths"][0] {
            path if path["via"] == "pod" => Ok(()),
            other => Err(other.clone()),
        });
    }

    /// The names of the node's nftables tables, one a line.
    pub fn tables(&self) -> String {
        self.node.run("nft list tables")
    }

    /// `portolan status` of the leading daemon.
    #[track_caller]
    pub fn status(&self) -> Value {
        let printed = self.operator.run("kubectl -n kube-system exec daemonset/portolan -- portolan status -o json");
        serde_json::from_str(&printed).unwrap()
    }
}

impl Drop for Scene<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            let seen = self.operator.try_run("kubectl get events -A --sort-by .lastTimestamp; kubectl get pods -A");
            let _ = fs::write(self.lab.folder().join("logs/pods.log"), seen.unwrap_or_else(|printed| printed));
        }
    }
}
