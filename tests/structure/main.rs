//! Imports run one way, so that each module can be read and tested without those that use it.

#![allow(clippy::unwrap_used)]

mod imports;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::imports::{Crate, PARENT, circle};

/// The root file of every library, program and test of the workspace.
fn crate_roots() -> Vec<PathBuf> {
    let arguments = ["metadata", "--no-deps", "--offline", "--format-version", "1"];
    let output = Command::new(env!("CARGO")).args(arguments).current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let workspace: Value = serde_json::from_slice(&output.stdout).unwrap();
    let targets = workspace["packages"].as_array().unwrap().iter().flat_map(|it| it["targets"].as_array().unwrap());
    targets.map(|target| target["src_path"].as_str().unwrap().into()).collect()
}

fn own(root: &str) -> Crate {
    Crate::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join(root))
}

#[test]
fn no_crate_has_a_circle_among_its_top_modules() {
    let roots = crate_roots();
    assert!(roots.len() > 10, "{roots:?}");
    let circle_in = |root: &PathBuf| Some(format!("{root:?}: {}", circle(&Crate::read(root).graph(&[]))?.join(" -> ")));
    assert_eq!(roots.iter().filter_map(circle_in).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn a_circle_is_found_however_it_is_written() {
    let circle_with = |b: &str| {
        let folder = tempfile::tempdir().unwrap();
        let root = "mod a; mod b; pub use a::{One, inner::Two as Second}; pub struct Own(a::One);";
        for (name, text) in [("lib.rs", root), ("a.rs", "use crate::b::B; pub mod inner {}"), ("b.rs", b)] {
            fs::write(folder.path().join(name), text).unwrap();
        }
        circle(&Crate::read(&folder.path().join("lib.rs")).graph(&[])).map(|circle| circle.join(" "))
    };
    for b in [
        "use crate::a::One;",
        "use crate::{b, a::{self}};",
        "use super::a::*;",
        "use crate::One;",
        "fn f() { println!(\"{}\", crate::Second::new()); }",
        "mod deep { fn f(_: super::super::a::One) {} }",
        "#[cfg(test)] mod tests; use crate::a;",
    ] {
        assert_eq!(circle_with(b).as_deref(), Some("a b a"), "{b}");
    }
    assert_eq!(circle_with("use crate::Own;"), Some(format!("{PARENT} a b {PARENT}")));
    for b in ["use std::a::One;", "/// [`crate::a`]\nstruct B;", "#[cfg(test)] mod tests { use crate::a; }"] {
        assert_eq!(circle_with(b), None, "{b}");
    }
}

#[test]
fn the_daemons_modules_have_no_circle() {
    let graph = own("src/main.rs").graph(&["daemon"]);
    assert!(graph[PARENT].contains("leader"), "{graph:?}");
    assert_eq!(circle(&graph), None);
}

/// Fails if a child of `scope` uses one of an earlier layer. `*` stands for the children that are not named.
#[track_caller]
fn assert_layers(code: &Crate, scope: &[&str], layers: &[&str]) {
    let graph = code.graph(scope);
    let position = |name: &str| layers.iter().position(|layer| *layer == name);
    for name in layers.iter().filter(|name| **name != "*") {
        assert!(graph.iter().any(|(user, used)| user == name || used.contains(*name)), "there is no module {name}");
    }
    let layer = |name: &str| position(name).or(position("*"));
    for (user, used) in graph.iter().flat_map(|(user, used)| used.iter().map(move |used| (user, used))) {
        let upwards = layer(user).zip(layer(used)).is_some_and(|(user, used)| used < user);
        assert!(!upwards, "{user} uses {used}, but imports run {}", layers.join(" -> "));
    }
}

#[test]
fn imports_run_as_the_architecture_page_says() {
    let binary = own("src/main.rs");
    assert_layers(&binary, &[], &["commands", "daemon", "admin"]);
    // The parent is the wiring. Since no child may use it, no function of theirs can take the whole daemon.
    assert_layers(&binary, &["daemon"], &[PARENT, "leader", "*", "sync", "part", "state"]);
    assert_layers(&own("proxy/src/lib.rs"), &[], &["proxy", "modes", "kernel", "plan"]);
}
