//! The commands for the whole cluster, on 200 simulated nodes. A real API server passes each command on, and one of
//! three real daemons answers it.

use std::collections::BTreeMap;
use std::os::unix::fs::symlink;
use std::process::Output;
use std::time::Duration;

use portolan_lab::dns::RecordType;
use portolan_lab::{
    Addresses, Clients, Cluster, Host, Lab, Node, NodeObject, PodObject, Portolan, SimulatedKubelet, Wiring, json,
    sealed, tool, wait_until,
};
use serde_json::Value;

use crate::BINARY;
use crate::scene::{POD_PORT, ask, config, expect_printed, web};

const NODES: usize = 200;
const BEHIND: &str = "sim-137";
const RELEASED: &str = "sim-042";
const HANGING: [&str; 3] = ["sim-003", "sim-101", "sim-199"];
const REFUSING: &str = "sim-077";
const CRASHED: &str = "sim-150";
const BARE: &str = "sim-160";

fn simulate(lab: &Lab, cluster: &Cluster, [usual, behind, released]: [Node; 3]) {
    cluster.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"namespace": "kube-system", "name": "default"}}));
    for name in (0..NODES).map(|number| format!("sim-{number:03}")) {
        cluster.apply(SimulatedKubelet::serves(NodeObject::new(&name), name != REFUSING));
        let state =
            if name == CRASHED { json!({"waiting": {"reason": "CrashLoopBackOff"}}) } else { json!({"running": {}}) };
        let pod = PodObject::running("kube-system", &name, &name, Addresses::pod(9, 9))
            .set("spec.containers.0.name", "portolan");
        let pod = pod.label("app.kubernetes.io/name", "portolan").label("app.kubernetes.io/component", "daemon");
        cluster.apply_all(
            (name != BARE).then(|| pod.set("status.containerStatuses", json!([{"name": "portolan", "state": state}]))),
        );
    }
    SimulatedKubelet::start(lab, cluster, move |pod, command| {
        let (node, program) = match pod {
            _ if HANGING.contains(&pod) => return None,
            BEHIND => (&behind, BINARY.into()),
            RELEASED => (&released, tool("portolan-55a787c")),
            _ => (&usual, BINARY.into()),
        };
        assert_eq!(command[0], "portolan");
        let options = command.iter().position(|word| word == "--output=json").unwrap();
        let mut run = node.command(program);
        run.args(&command[1..options])
            .arg("--state-dir")
            .arg(node.path("state"))
            .args(&command[options..])
            .output()
            .ok()
    });
}

struct Laptop<'a> {
    host: &'a Host,
    cluster: &'a Cluster,
}

impl Laptop<'_> {
    /// Through the real kubectl.
    fn run(&self, arguments: &str) -> (bool, String, String) {
        let mut kubectl = self.host.command("kubectl");
        kubectl.arg("portolan").args(arguments.split(' ')).env("KUBECONFIG", self.cluster.api().kubeconfig());
        let path = format!("{}:{}", self.host.path("bin").display(), std::env::var("PATH").unwrap());
        let Output { status, stdout, stderr } = kubectl.env("PATH", path).output().unwrap();
        let [output, errors] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        println!("$ kubectl portolan {arguments}\n{}{errors}", if output.starts_with('{') { "" } else { &output });
        (status.success(), output, errors)
    }

    fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{arguments} -o json")).1).unwrap()
    }
}

#[test]
fn one_command_says_which_of_200_nodes_is_behind_while_some_hang() {
    sealed(|lab| {
        let nodes = [0; 3].map(|_| lab.add_node(Wiring::Routed));
        let [usual, behind, released] = &nodes;
        let [client, a, b] = ["client", "a", "b"].map(|name| usual.add_pod(name));
        a.serve(POD_PORT);
        let cluster = SimulatedKubelet::cluster(lab);
        cluster.apply(portolan_lab::Service::kube_dns());
        cluster.apply_service(&web(), &[a.endpoint(), b.endpoint()]);
        let _daemons = [(usual, BINARY.into()), (behind, BINARY.into()), (released, tool("portolan-55a787c"))]
            .map(|(node, binary)| Portolan::start(binary, node, &cluster, config("nftables")));
        behind.run("nft", &["add table ip cut { chain out { type filter hook output priority 0; tcp dport 6443 reject with tcp reset; }; }"]);
        wait_until("one node to lose its watches", || ask(behind, &["status"]).1.contains("  EndpointSlice: "));
        cluster.apply_service(&web(), &[a.endpoint()]);
        simulate(lab, &cluster, nodes.clone());

        let laptop = Laptop { host: lab.gateway(), cluster: &cluster };
        std::fs::create_dir(laptop.host.path("bin")).unwrap();
        symlink(BINARY, laptop.host.path("bin/kubectl-portolan")).unwrap();
        status_puts_the_odd_nodes_first(&laptop);
        explain_names_the_nodes_that_disagree(&laptop, &b);
        doctor_covers_the_nodes_that_answer(&laptop, released);
        the_commands_for_one_node_reach_it(&laptop, &client);
        it_has_only_the_users_rights(&laptop);
    });
}

fn status_puts_the_odd_nodes_first(laptop: &Laptop) {
    let (succeeded, text, progress) = laptop.run("status");
    assert!(succeeded && text.lines().nth(2).unwrap().starts_with(BEHIND) && text.lines().count() < 30);
    expect_printed(&text, &[BEHIND, env!("CARGO_PKG_VERSION"), "nftables", "behind: "]);
    expect_printed(&text, &[HANGING[0], "unreachable: no answer within 15s"]);
    expect_printed(&progress, &["200 of 203 nodes done"]);

    let report = laptop.json("status");
    let rows = report["nodes"].as_array().unwrap();
    let odd: Vec<_> =
        rows.iter().take_while(|row| row["oddities"] != json!([])).map(|row| row["node"].as_str().unwrap()).collect();
    let [one, two, three] = HANGING;
    assert_eq!(odd, [CRASHED, BEHIND, one, REFUSING, two, three, RELEASED, "node1", "node2", "node3", BARE]);
    assert_eq!(rows.len(), NODES + 3);
    assert!(
        rows[odd.len()..].iter().all(|row| row["oddities"] == json!([]) && row["configHash"] == rows[1]["configHash"])
    );
    assert!(rows[1]["dataAgeSeconds"].is_f64() && rows[3]["error"].as_str().unwrap().contains("connection refused"));
}

fn explain_names_the_nodes_that_disagree(laptop: &Laptop, gone: &Host) {
    let (succeeded, text, _) = laptop.run("explain shop/web");
    let verdict = text.split_once("These disagree:\n").unwrap().1;
    assert!(succeeded && verdict.contains(&format!("  {BEHIND}\n    has   the endpoint {}\n", gone.addresses().v4)));
    expect_printed(verdict, &["No report from sim-003, sim-101, sim-199: no answer within"]);
    expect_printed(verdict, &["No report from sim-150: its pod sim-150 is not running"]);

    let some = format!("--node sim-000 --node sim-001 --node {BEHIND} --node {RELEASED}");
    let report = laptop.json(&format!("explain shop/web {some}"));
    assert_eq!(
        (&report["agreeing"], &report["disagreeing"][0]["nodes"]),
        (&json!(["sim-000", "sim-001", RELEASED]), &json!([BEHIND]))
    );
    let text = laptop.run(&format!("explain web.shop {some}")).1;
    expect_printed(&text, &["3 node(s) agree"]);
    expect_printed(&text, &["its daemon is too old for this command"]);
}

fn doctor_covers_the_nodes_that_answer(laptop: &Laptop, faulty: &Host) {
    faulty.sysctl("net.ipv4.ip_forward", "0");
    let kubeconfig = laptop.cluster.api().kubeconfig().display().to_string();
    let output =
        laptop.host.command(BINARY).args(["doctor", "--timeout=30s", "--kubeconfig", &kubeconfig]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    println!("{text}");
    assert!(!output.status.success());
    expect_printed(&text, &["FAULT sysctls on sim-042"]);
    expect_printed(&text, &["FAULT api-servers on sim-137"]);
    expect_printed(&text, &["anything on ", HANGING[0]]);

    let report = laptop.json(&format!("doctor --node sim-000 --node {RELEASED} --node {REFUSING}"));
    let checks = |row: &Value| Some(row["diagnosis"]["findings"].as_array()?.iter().any(|it| it["check"] == "sysctls"));
    let rows: BTreeMap<_, _> =
        report["nodes"].as_array().unwrap().iter().map(|it| (it["node"].as_str().unwrap(), checks(it))).collect();
    assert_eq!(rows, [("sim-000", Some(false)), (RELEASED, Some(true)), (REFUSING, None)].into());
}

fn the_commands_for_one_node_reach_it(laptop: &Laptop, client: &portolan_lab::Pod) {
    expect_printed(
        &laptop.run(&format!("status --node {BEHIND}")).1,
        &[concat!(env!("CARGO_PKG_VERSION"), " on node2")],
    );
    expect_printed(&laptop.run(&format!("history --since 1h --node {BEHIND}")).1, &["API server", "cannot read"]);
    expect_printed(&laptop.run("config --node sim-000").1, &["clusterDomain: \"cluster.local\""]);
    expect_printed(&laptop.run("history").2, &["name it with --node"]);
    expect_printed(&laptop.run("status --node sim-999").2, &["the cluster has no node \"sim-999\""]);
    laptop.cluster.apply_pod(client.object("shop"));
    let asker = |_| {
        |_| client.dns_query(Addresses::CLUSTER_DNS.v4, "a.test", RecordType::A).map(drop).map_err(|it| it.to_string())
    };
    Clients::during(1, Duration::from_millis(10), asker, |_| {
        expect_printed(&laptop.run("top dns --once --node sim-000").1, &["shop/client"]);
    });
}

fn it_has_only_the_users_rights(laptop: &Laptop) {
    let rule =
        json!({"apiGroups": ["", "networking.k8s.io"], "resources": ["pods", "networkpolicies"], "verbs": ["list"]});
    let kubeconfig = laptop.cluster.kubeconfig_with_only(rule);
    let (succeeded, _, errors) =
        laptop.run(&format!("status --node sim-000 --node sim-001 --kubeconfig {}", kubeconfig.display()));
    assert!(!succeeded);
    expect_printed(&errors, &["no daemon could be reached", "\"reader\" cannot", "pods/exec"]);
}
