//! `check`, `demo` and `cleanup`, and how `run` turns bad input away.

use std::fs;
use std::process::Output;

use portolan_lab::{Addresses, Outcome, Protocol, sealed, wait_for, wait_until};

use crate::BINARY;
use crate::scene::{Scene, WEB, expect_printed};

fn printed(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

#[test]
fn run_says_what_is_missing() {
    sealed(|lab| {
        for (arguments, cause) in [
            (&["run"][..], "pass --kubeconfig FILE or --manifests DIR"),
            (&["run", "--config", "/run/none.yaml"], "/run/none.yaml: cannot be read"),
            (&["run", "--kubeconfig", "/run/none"], "cannot use the kubeconfig"),
            (&["run", "--manifests", "/run/none"], "cannot read the manifests in \"/run/none\""),
            (&["run", "--manifests", "/run", "--state-dir", "/proc/none"], "cannot use the state directory"),
        ] {
            let output = lab.gateway().command(BINARY).args(arguments).output().unwrap();
            assert_eq!(output.status.code(), Some(1), "{arguments:?}");
            assert!(printed(&output).contains(cause), "{arguments:?}: {}", printed(&output));
        }
    });
}

#[test]
fn the_demo_needs_no_privilege_and_no_other_program() {
    sealed(|lab| {
        let unprivileged = ["--bounding-set=-all", "--inh-caps=-all", "env", "-i", BINARY, "demo", "--once"];
        let tour = lab.gateway().run("setpriv", &unprivileged);
        assert!(tour.contains("127.244.0.10 127.244.0.11 127.244.0.12") && tour.contains("web-2   0"), "{tour}");
        assert!(tour.contains("web-1 is ejected since") && tour.contains("5. web-1 starts again"), "{tour}");
    });
}

#[test]
fn the_demo_prints_commands_that_work_follows_edits_and_touches_nothing_else() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve_web(&[&scene.a]);
        scene.start("nftables").stop();
        let kernel = || {
            (scene.node.run("nft", &["list", "ruleset"]), scene.node.run("ip", &["route", "show", "table", "local"]))
        };
        let before = kernel();

        let mut demo = scene.node.spawn(BINARY, &["demo"]);
        demo.wait_for_log(" explain ");
        let log = demo.log();
        let lines: Vec<_> =
            log.lines().filter(|line| line.starts_with("  dig") || line.starts_with("  curl")).collect();
        let run = |line: &str| scene.node.run("sh", &["-c", line]);
        assert_eq!(run(lines[0]), "127.96.0.80\n");
        assert_eq!(run(lines[1]).lines().count(), 2);
        assert!(run(lines[2]).starts_with("web-"));

        let manifest = log.split_once("Edit ").unwrap().1.split_once(", or").unwrap().0;
        fs::write(manifest, fs::read_to_string(manifest).unwrap().replace("ready: false", "ready: true")).unwrap();
        wait_until("the third pod to return", || run(lines[1]).lines().count() == 3);

        let [explain, top] = [0, 1].map(|back| log.lines().rev().nth(back).unwrap());
        expect_printed(&run(explain), &["web.shop.svc.cluster.local. 5 A 127.96.0.80"]);
        let top = scene.node.spawn("sh", &["-c", &format!("exec {top}")]);
        top.wait_for_log("shop/web");

        run(&lines[0].replace("web.shop.svc.cluster.local", "outside.test"));
        assert_eq!(lab.upstream().asked(), []);
        assert!(demo.stop().success() && !fs::exists(manifest).unwrap());
        assert_eq!(kernel(), before);
    });
}

#[test]
fn cleanup_removes_everything_but_not_under_a_running_daemon() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve_web(&[&scene.a]);
        let kernel = || {
            let routes = ["-4", "-6"]
                .map(|family| scene.node.run("ip", &[family, "route", "show", "table", "all", "dev", "lo"]));
            (scene.node.run("nft", &["list", "ruleset"]), routes)
        };
        let before = kernel();
        for mode in ["nftables", "userspace"] {
            let mut daemon = scene.start(mode);
            let state = daemon.state_dir();
            let cleanup = || scene.node.command(BINARY).arg("cleanup").arg("--state-dir").arg(&state).output().unwrap();
            assert!(printed(&cleanup()).contains("a daemon is running"));
            let elsewhere = scene.node.command(BINARY).args(["cleanup", "--state-dir", "/run/other"]).output().unwrap();
            assert!(printed(&elsewhere).contains("with another state directory"));
            scene.wait_for_backends((WEB.v6, 80), &["a"]);

            daemon.stop();
            assert_ne!(kernel(), before);
            assert!(cleanup().status.success() && cleanup().status.success());
            assert_eq!(kernel(), before, "{mode}");
        }
        wait_for("DNS to go unanswered", || match scene.client.probe(Protocol::Tcp, (Addresses::CLUSTER_DNS.v4, 53)) {
            Outcome::TimedOut => Ok(()),
            other => Err(other),
        });
    });
}
