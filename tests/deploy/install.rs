//! docs/install.md, on a node with no kube-proxy, CoreDNS or CNI config.

use std::fs;

use portolan_lab::dns::{self, RecordType};
use portolan_lab::{Addresses, json};
use serde_json::Value;

use crate::operator::commands;
use crate::project::source;
use crate::scene::{DAEMONS, DNS_PODS, SHOP, SHOP_NAME, Scene, wait};
use crate::traffic::Traffic;

const STATIC: &str = "app.kubernetes.io/component=static";

pub fn story(scene: &Scene) {
    it_is_ready_before_the_pod_network(scene);
    let traffic = scene.traffic();
    an_ordinary_pod_resolves_and_connects(scene);
    traffic.lost_nothing("the start of the DNS pod");
    the_commands_work_from_a_laptop(scene);
    doctor_finds_nothing(scene);
    an_edit_applies_without_a_restart(scene, &traffic);
    a_broken_image_stalls_the_rollout(scene, &traffic);
    a_restart_brings_ipvs_mode(scene, &traffic);
    a_static_pod_takes_over(scene, &traffic);
    drop(traffic);
    uninstalling_leaves_only_the_dns_service(scene);
}

fn it_is_ready_before_the_pod_network(scene: &Scene) {
    scene.step("install");
    // With no Node, an empty DaemonSet would count as rolled out.
    wait("the Node", || scene.cluster.api().request("GET", "/api/v1/nodes/guest", None));
    scene.operator.follow("install", "With the manifest");
    assert_eq!(scene.operator.get("daemonset portolan")["status"]["numberReady"], 1);
    let node = scene.operator.run("kubectl get node $NODE --no-headers");
    assert!(node.contains("NotReady"), "{node}");
    scene.operator.follow("install", "The DNS Service");
    // The DNS pod cannot start yet.
    scene.wait_for_name(SHOP_NAME, &SHOP.ip().to_string());
}

fn an_ordinary_pod_resolves_and_connects(scene: &Scene) {
    scene.step("ordinary pods");
    scene.node.add_cni();
    scene.lab.upstream().add_address("outside.test", "192.0.2.7".parse().unwrap());
    scene.operator.run(&format!("kubectl apply -f {:?}", source("tests/deploy/workload.yaml")));
    scene.operator.run("kubectl wait pod web visitor --for condition=Ready --timeout 4m");
    scene.wait_for_dns_through_its_pod();
    let in_pod = |command| scene.operator.try_run(&format!("kubectl exec visitor -- busybox sh -c '{command}'"));
    assert_eq!(wait("web", || in_pod("wget -qO- http://web/hostname")), "web\n");
    // Only the API server says this, to a client that does not speak TLS.
    let printed = in_pod(r#"printf "GET / HTTP/1.0\r\n\r\n" | nc kubernetes.default 443; nslookup outside.test."#);
    let printed = printed.unwrap();
    assert!(printed.contains("HTTP request to an HTTPS server") && printed.contains("192.0.2.7"), "{printed}");

    let ask = || scene.client.dns_query(scene.node.address(), "shop.default.svc.cluster.local", RecordType::A);
    assert_eq!(dns::addresses(&wait("a reply from the node's address", ask)), [SHOP.ip()].into());
}

/// The daemon may not list Pods here, so their names come by the user's own rights.
fn the_commands_work_from_a_laptop(scene: &Scene) {
    scene.step("kubectl portolan");
    scene.operator.run("mkdir -p ~/.local/bin");
    scene.operator.follow("install", "The kubectl plugin");
    let run = |arguments: &str| {
        let printed = scene.operator.run(&format!("PATH=~/.local/bin:$PATH kubectl portolan {arguments} --timeout 3m"));
        println!("$ kubectl portolan {arguments}\n{printed}");
        printed
    };
    let row = serde_json::from_str::<Value>(&run("status -o json")).unwrap()["nodes"][0].take();
    assert_eq!(
        (&row["node"], &row["configHash"], &row["oddities"]),
        (&json!("guest"), &scene.status()["configHash"], &json!([]))
    );
    assert!(run("doctor").contains("1 node(s): 0 odd, 0 with no report, 1 with nothing odd"));
    let web = scene.operator.run("kubectl get pod web -o jsonpath={.status.podIP}");
    let printed = run(&format!("explain {web}"));
    assert!(printed.contains("is the pod default/web, a ready backend") && printed.contains("1 node(s) agree"));
    let visitor = scene.operator.run("kubectl get pod visitor -o jsonpath={.status.podIP}");
    let printed = run("explain web --pod default/visitor");
    assert!(printed.contains(&format!("asks it from {visitor}\n")) && printed.contains("Answer: NOERROR"));
    assert!(run("history default/web").contains(&web));
    assert!(run("top services --once").contains("default/shop"));
    let asking =
        "kubectl exec visitor -- busybox sh -c 'while [ ! -e /dev/shm/done ]; do nslookup web; sleep 0.3; done'";
    std::thread::scope(|scope| {
        scope.spawn(|| scene.operator.try_run(asking));
        wait("the visitor's queries", || {
            Some(run("top dns --once --interval 5s --pod default/visitor"))
                .filter(|it| it.contains("default/visitor"))
                .ok_or(())
        });
        scene.operator.run("kubectl exec visitor -- busybox touch /dev/shm/done");
    });
}

fn doctor_finds_nothing(scene: &Scene) {
    scene.step("doctor");
    let passed = |printed: &str, check| printed.lines().any(|it| it.starts_with("Passed:") && it.contains(check));
    let printed = scene.operator.follow("install", "Check it");
    assert!(printed.contains("Nothing found."), "{printed}");
    for check in
        ["api-servers", "network-policies", "host-probe", "pod-probe", "cni-configs", "forward-policy", "kube-proxy"]
    {
        assert!(passed(&printed, check), "{check}: {printed}");
    }

    // Silently, since other processes end while it reads.
    let pid = scene.node.run("grep -slzx '8640[0]' /proc/[0-9]*/cmdline || true");
    let pid = pid.trim_matches(|it: char| !it.is_ascii_digit());
    let printed = debug(scene, &format!("PID={pid}\n{}", commands("install", "Probe from a pod")[0]));
    assert!(passed(&printed, "pod-probe") && printed.contains("Nothing found."), "{printed}");
    scene.operator.run("kubectl delete pod web visitor --wait=false");
}

/// Runs a `kubectl debug` command, and gives the log of its pod, which may have ended before kubectl attached.
fn debug(scene: &Scene, command: &str) -> String {
    scene.operator.run(&format!("{}>/dev/null", command.trim_end()));
    scene.operator.run(
        "pod=$(kubectl get pods -o name | grep node-debugger); kubectl logs --follow $pod; kubectl delete $pod --wait=false >&2",
    )
}

/// Adds lines to the ConfigMap's `dns` section, or after it.
fn add_to_config(scene: &Scene, lines: &str) {
    let config = scene.operator.get("configmap portolan")["data"]["config.yaml"].as_str().unwrap().to_owned();
    let patch = json!({"data": {"config.yaml": format!("{config}{lines}\n")}});
    fs::write(scene.operator.file("patch.json"), patch.to_string()).unwrap();
    scene.operator.run("kubectl -n kube-system patch configmap portolan --patch-file patch.json");
}

fn restarts(pod: &Value) -> (&Value, &Value) {
    (&pod["metadata"]["uid"], &pod["status"]["containerStatuses"][0]["restartCount"])
}

fn an_edit_applies_without_a_restart(scene: &Scene, traffic: &Traffic) {
    scene.step("edit the ConfigMap");
    let before = scene.wait_for_pods(DAEMONS, 1);
    add_to_config(scene, "  hosts: {git.corp.test: [192.0.2.9]}");
    scene.wait_for_name("git.corp.test", "192.0.2.9");
    assert_eq!(restarts(&scene.wait_for_pods(DAEMONS, 1)[0]), restarts(&before[0]));
    traffic.lost_nothing("an edit");
}

fn a_broken_image_stalls_the_rollout(scene: &Scene, traffic: &Traffic) {
    scene.step("a broken image");
    let before = scene.wait_for_pods(DAEMONS, 1);
    scene.operator.run("kubectl -n kube-system set image daemonset/portolan portolan=localhost/pause:1");
    wait("the new pod to fail and be restarted", || {
        scene.pods(DAEMONS).iter().find(|pod| restarts(pod).1.as_u64() > Some(0)).map(drop).ok_or(())
    });
    scene.operator.try_run("kubectl -n kube-system rollout status daemonset/portolan --timeout 1s").unwrap_err();
    scene.follows_a_change_to("two");
    scene.operator.run("kubectl -n kube-system rollout undo daemonset/portolan");
    assert_eq!(restarts(&scene.wait_for_pods(DAEMONS, 1)[0]), restarts(&before[0]));
    traffic.lost_nothing("a stalled rollout");
}

/// The init container must set IPVS's sysctls, or the daemon stays unready.
fn a_restart_brings_ipvs_mode(scene: &Scene, traffic: &Traffic) {
    let restart = || {
        let before = scene.wait_for_pods(DAEMONS, 1);
        scene.operator.follow("install", "Change a setting");
        assert_ne!(restarts(&scene.wait_for_pods(DAEMONS, 1)[0]).0, restarts(&before[0]).0);
    };
    scene.step("rollout restart");
    let old_dns_pod = scene.wait_for_pods(DNS_PODS, 1);
    scene.operator.run("kubectl -n kube-system rollout restart daemonset/portolan-dns-pod");
    restart();
    scene.operator.run("kubectl -n kube-system rollout status daemonset/portolan-dns-pod");
    assert_ne!(restarts(&scene.wait_for_pods(DNS_PODS, 1)[0]).0, restarts(&old_dns_pod[0]).0);
    traffic.lost_nothing("a restart of the daemon and the DNS pod");

    scene.step("rollout restart, into IPVS mode");
    add_to_config(scene, "proxy: {mode: ipvs}");
    restart();
    assert_eq!(scene.status()["mode"], "ipvs");
    scene.follows_a_change_to("one");
    traffic.lost_nothing("a change of mode");
    let counters = scene.node.run(&format!("ipvsadm -Ln --stats --exact -t {SHOP}"));
    let connections = counters.lines().find_map(|line| line.strip_prefix("TCP")?.split_whitespace().nth(1));
    assert!(connections.is_some_and(|count| count != "0"), "{counters}");
}

fn a_static_pod_takes_over(scene: &Scene, traffic: &Traffic) {
    scene.step("a static pod");
    scene.operator.follow("install", "Without a control plane");
    let (files, pod) = (scene.operator.file("node-files"), source("deploy/node/static-pod.yaml"));
    scene.node.run(&format!(
        "cp -r {files:?} /etc/portolan
         sed 's|localhost/portolan|localhost/lab/portolan|' {pod:?} >/etc/kubernetes/manifests/portolan.yaml"
    ));
    scene.wait_for_pods(STATIC, 1);
    scene.operator.run("kubectl -n kube-system wait pod/portolan-$NODE --for condition=Ready --timeout 4m");
    scene.operator.run("kubectl label node $NODE portolan/proxy=static");
    scene.wait_for_pods(DAEMONS, 0);
    scene.follows_a_change_to("two");
    traffic.lost_nothing("the move to a static pod");
    scene.node.run("rm /etc/kubernetes/manifests/portolan.yaml");
    scene.wait_for_pods(STATIC, 0);
}

fn uninstalling_leaves_only_the_dns_service(scene: &Scene) {
    scene.step("uninstall");
    let uninstall = commands("install", "Uninstall");
    scene.operator.run(&uninstall[0]);
    scene.operator.run("kubectl label node $NODE portolan/proxy-");
    assert!(scene.tables().contains("portolan"));
    let printed = debug(scene, &uninstall[1]);
    assert_eq!(scene.node.run("nft list tables; ipvsadm -Sn; ip route show table all proto 80"), "", "{printed}");
    let service = scene.operator.get("service kube-dns");
    assert_eq!(service["spec"]["clusterIP"], Addresses::CLUSTER_DNS.v4.to_string());
}
