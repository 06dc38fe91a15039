//! What most tests start from: one node with a client and two backends.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use portolan_lab::{
    Addresses, Cluster, Host, Lab, Node, POD_CIDRS, Pod, Portolan, Process, Protocol, Service, Wiring, json, wait_for,
    wait_until,
};
use serde_json::Value;

pub const WEB: Addresses = Addresses::cluster_ip(80);
pub const POD_PORT: u16 = 8080;

pub struct Scene {
    pub node: Node,
    pub client: Pod,
    pub a: Pod,
    pub b: Pod,
    pub cluster: Cluster,
}

impl Scene {
    pub fn new(lab: &Lab) -> Self {
        Self::with(lab, Cluster::manifests)
    }

    pub fn with(lab: &Lab, cluster: fn(&Lab) -> Cluster) -> Self {
        let node = lab.add_node(Wiring::Routed);
        let [client, a, b] = ["client", "a", "b"].map(|name| node.add_pod(name));
        a.serve(POD_PORT);
        b.serve(POD_PORT);
        let cluster = cluster(lab);
        cluster.apply(Service::kube_dns());
        Self { node, client, a, b, cluster }
    }

    pub fn start(&self, mode: &str) -> Portolan {
        Portolan::start(crate::BINARY, &self.node, &self.cluster, config(mode))
    }

    pub fn launch(&self, config: Value) -> Portolan {
        Portolan::launch(crate::BINARY, &self.node, &self.cluster, config)
    }

    /// Puts exactly these pods behind `shop/web`.
    pub fn serve_web(&self, pods: &[&Pod]) {
        self.cluster.apply_service(&web(), &pods.iter().map(|pod| pod.endpoint()).collect::<Vec<_>>());
    }

    /// Waits until new TCP connections reach exactly the backends of these names.
    #[track_caller]
    pub fn wait_for_backends(&self, target: impl Into<SocketAddr>, names: &[&str]) {
        let target = target.into();
        wait_for(&format!("{target} to lead to {names:?}"), || {
            let answers = (0..30).map(|_| self.client.probe(Protocol::Tcp, target).answer());
            let seen = answers.map(|answer| answer.map(|answer| answer.backend)).collect::<Result<BTreeSet<_>, _>>();
            if seen.as_ref().is_ok_and(|seen| seen.iter().eq(names)) { Ok(()) } else { Err(seen) }
        });
    }

    /// The status and body of a path on the health port, or status 0 if nothing answers.
    pub fn health(&self, path: &str) -> (u16, String) {
        self.node.http_get(([127, 0, 0, 1], 10256), path).map(|it| (it.status, it.body)).unwrap_or_default()
    }

    pub fn metrics(&self) -> String {
        self.node.http_get(([127, 0, 0, 1], 10249), "/metrics").map(|it| it.body).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_until_unready_because(&self, reason: &str) {
        wait_for(&format!("/readyz to say {reason:?}"), || match self.health("/readyz") {
            (503, body) if body.contains(reason) => Ok(()),
            other => Err(other),
        });
    }

    /// Runs a command on the node. Gives whether it succeeded, and what it printed.
    pub fn ask(&self, arguments: &[&str]) -> (bool, String) {
        ask(&self.node, arguments)
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.ask(&["status", "--output", "json"]).1).unwrap_or_default()
    }

    /// What a command prints as text, and as JSON. It must succeed.
    #[track_caller]
    pub fn ask_both(&self, arguments: &[&str]) -> (String, Value) {
        let [text, json] = [&[][..], &["--output", "json"]].map(|more| self.ask(&[arguments, more].concat()));
        assert!(text.0 && json.0, "{arguments:?}: {}{}", text.1, json.1);
        println!("$ portolan {}\n{}", arguments.join(" "), text.1);
        (text.1, serde_json::from_str(&json.1).unwrap())
    }

    /// Gives all Events with that reason, once one of them has all the parts.
    #[track_caller]
    pub fn wait_for_event(&self, reason: &str, parts: &[&str]) -> Vec<Value> {
        wait_for(reason, || {
            let list = self.cluster.api().request("GET", "/apis/events.k8s.io/v1/events", None).unwrap();
            let mut events = serde_json::from_str::<Value>(&list).unwrap()["items"].as_array().unwrap().clone();
            events.retain(|event| event["reason"] == reason);
            let matches = |event: &Value| parts.iter().all(|part| event.to_string().contains(part));
            if events.iter().any(matches) { Ok(events) } else { Err(events) }
        })
    }

    /// Starts a daemon with the rights that the manifest grants, which leave Pods out.
    pub fn start_without_the_right_to_list_pods(&self) -> Process {
        let groups = ["", "discovery.k8s.io", "networking.k8s.io"];
        let kinds =
            ["services", "endpoints", "namespaces", "nodes", "endpointslices", "servicecidrs", "networkpolicies"];
        let kubeconfig = self
            .cluster
            .kubeconfig_with_only(json!({"apiGroups": groups, "resources": kinds, "verbs": ["list", "watch"]}));
        let mut command = self.node.command(crate::BINARY);
        command.args(["run", "--node-name", self.node.name(), "--kubeconfig"]).arg(kubeconfig);
        command.arg("--state-dir").arg(self.node.path("state"));
        let daemon = self.node.spawn_command("portolan", command);
        wait_until("the daemon", || self.health("/readyz").0 == 200);
        daemon
    }

    pub fn resolve(&self, name: &str) -> BTreeSet<IpAddr> {
        self.client.resolve(&format!("{name}.svc.cluster.local."))
    }
}

pub fn config(mode: &str) -> Value {
    json!({"proxy": {"mode": mode, "clusterCIDRs": POD_CIDRS}})
}

pub fn web() -> Service {
    service("web", WEB)
}

pub fn service(name: &str, addresses: Addresses) -> Service {
    Service::new("shop", name).cluster_ips(addresses).port("tcp", Protocol::Tcp, 80, POD_PORT).port(
        "udp",
        Protocol::Udp,
        80,
        POD_PORT,
    )
}

/// Takes an IPv4 table's name, so that the kernel refuses everyone else's writes to it until the process is dropped.
pub fn seize_table(host: &Host, table: &str) -> Process {
    let commands = format!("add table ip {table}; delete table ip {table}; add table ip {table} {{ flags owner; }}");
    let process = host.spawn(
        "sh",
        &["-c", &format!("mkfifo /run/nft; (echo '{commands}'; exec sleep 600) >/run/nft & exec nft -i </run/nft")],
    );
    wait_until("nft to own the table", || host.run("nft", &["list", "ruleset"]).contains("progname nft"));
    process
}

pub fn ask(node: &Host, arguments: &[&str]) -> (bool, String) {
    let output =
        node.command(crate::BINARY).args(arguments).arg("--state-dir").arg(node.path("state")).output().unwrap();
    let printed = if output.stdout.is_empty() { output.stderr } else { output.stdout };
    (output.status.success(), String::from_utf8(printed).unwrap())
}

/// Whether `doctor` succeeded, and its findings as `severity check: cause fix`. It reads the node's own CNI folder.
pub fn doctor(node: &Host, more: &[&str]) -> (bool, Vec<String>) {
    let cni = node.path("cni");
    std::fs::create_dir_all(&cni).unwrap();
    let (healthy, printed) =
        ask(node, &[&["doctor", "--output", "json", "--cni-conf-dir", cni.to_str().unwrap()], more].concat());
    let diagnosis: Value = serde_json::from_str(&printed).unwrap_or_else(|_| panic!("{printed}"));
    let line = |it: &Value| {
        let [severity, check, cause, fix] = ["severity", "check", "cause", "fix"].map(|key| it[key].as_str().unwrap());
        format!("{severity} {check}: {cause} {fix}")
    };
    (healthy, diagnosis["findings"].as_array().unwrap().iter().map(line).collect())
}

/// Fails unless one of the lines has all of the parts.
#[track_caller]
pub fn expect_line(lines: &[impl AsRef<str> + std::fmt::Debug], parts: &[&str]) {
    assert!(
        lines.iter().any(|line| parts.iter().all(|part| line.as_ref().contains(part))),
        "no {parts:?} in {lines:#?}"
    );
}

/// [`expect_line`], for what a command has printed.
#[track_caller]
pub fn expect_printed(text: &str, parts: &[&str]) {
    expect_line(&text.lines().collect::<Vec<_>>(), parts);
}

/// The cluster's kubeconfig with another server address, in a new file.
pub fn kubeconfig_for(cluster: &Cluster, server: &str, host: &Host) -> String {
    let mut kubeconfig: Value = serde_json::from_slice(&std::fs::read(cluster.api().kubeconfig()).unwrap()).unwrap();
    kubeconfig["clusters"][0]["cluster"]["server"] = server.into();
    std::fs::write(host.path("kubeconfig"), kubeconfig.to_string()).unwrap();
    host.path("kubeconfig").display().to_string()
}

/// Whether the very first SYN gets through. The client would send another after a second.
pub fn syn_is_answered(client: &Host, target: SocketAddr) -> bool {
    client.enter(|| std::net::TcpStream::connect_timeout(&target, std::time::Duration::from_millis(900))).is_ok()
}
