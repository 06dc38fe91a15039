//! What is in deploy/, and the commands of docs/install.md and docs/migrate.md.
#![allow(clippy::unwrap_used)]

mod chart;
mod install;
mod migrate;
mod modes;
mod operator;
mod project;
mod scene;
mod traffic;
mod upgrade;
mod values;

/// One boot serves every story: the first three leave the node as bare as they found it, but for its CNI config.
#[test]
fn a_kubelet_in_vm_follows_the_manual() {
    scene::with_a_kubelet(|scene| {
        install::story(scene);
        upgrade::story(scene);
        modes::from_ipvs(scene);
        migrate::story(scene);
    });
}
