//! The node's disk takes no more writes.

use portolan_lab::sealed;

use crate::scene::{Scene, WEB, config};

#[test]
fn a_daemon_serves_without_a_state_directory_that_is_read_only_or_out_of_inodes() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve_web(&[&scene.a]);
        let state = scene.node.path("state").display().to_string();
        std::fs::create_dir(&state).unwrap();
        let mount = |options: &str| assert!(mount(options, &state), "{options}");
        let serves = |cause: &str| {
            let daemon = scene.start("nftables");
            assert!(daemon.log().contains(&format!("({cause}): serving without it")), "{}", daemon.log());
            scene.wait_for_backends((WEB.v4, 80), &["a"]);
            assert_eq!(scene.resolve("web.shop"), WEB.into_iter().collect());
            let (answered, printed) = scene.ask(&["status"]);
            assert!(!answered && printed.contains("cannot write to its state directory"), "{printed}");
            daemon
        };

        mount("ro");
        assert!(serves("read-only filesystem or storage medium").stop().success());
        mount("remount,rw,nr_inodes=1");
        let mut first = serves("no storage space");

        // With room again, a second daemon must not lead beside the first.
        mount("remount,nr_inodes=100");
        let mut second = scene.launch(config("nftables"));
        first.wait_for_log("the successor serves: standing by");
        assert!(first.stop().success() && second.stop().success());

        // The files of an earlier daemon are there.
        assert!(scene.start("nftables").stop().success());
        mount("remount,ro");
        assert!(serves("read-only filesystem or storage medium").is_ready());
    });
}

#[test]
fn a_daemon_serves_where_its_state_directory_cannot_even_be_made() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.serve_web(&[&scene.a]);
        let disk = scene.node.path("disk").display().to_string();
        std::fs::create_dir(&disk).unwrap();
        assert!(mount("ro", &disk));
        let state = format!("{disk}/state");
        let mut arguments = ["run", "--node-name", scene.node.name(), "--state-dir", &state].map(Into::into).to_vec();
        arguments.extend(scene.cluster.source_arguments());
        let daemon = scene.node.spawn(crate::BINARY, &arguments);
        daemon.wait_for_log("serving without it");
        scene.wait_for_backends((WEB.v4, 80), &["a"]);
    });
}

/// In the lab's own mount namespace, which every host's programs start from.
fn mount(options: &str, path: &str) -> bool {
    let mut command = std::process::Command::new("mount");
    command.args(["-t", "tmpfs", "-o", options, "--options-mode", "ignore", "tmpfs", path]).status().unwrap().success()
}
