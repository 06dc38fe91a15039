//! The commands and files that can be checked with no lab, no root and no download.

#![allow(clippy::unwrap_used)]

mod check;

use std::fs;
use std::process::Command;

const BINARY: &str = env!("CARGO_BIN_EXE_portolan");

#[test]
fn check_names_the_line_the_key_and_the_nearest_spelling() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let check = |text: &[u8]| {
        fs::write(&file, text).unwrap();
        Command::new(BINARY).arg("check").arg(file.path()).output().unwrap()
    };
    assert!(check(b"\xef\xbb\xbfproxy:\r\n  mode: nftables # caf\xe9\r\n").status.success());
    let output = check(b"proxy:\n  mode: nftables\n  masqueradeAl: true\n");
    assert_eq!(output.status.code(), Some(1));
    let expected = "line 3: proxy.masqueradeAl: unknown key \"masqueradeAl\". Did you mean `masqueradeAll`?";
    let printed = String::from_utf8_lossy(&output.stderr);
    assert!(printed.contains(expected), "{printed}");
}

#[test]
fn the_schema_and_the_completions_are_printed() {
    let printed = |arguments: &[&str]| Command::new(BINARY).args(arguments).output().unwrap().stdout;
    assert_eq!(printed(&["schema"]), include_bytes!("../../docs/config.schema.json"));
    let script = String::from_utf8(printed(&["completions", "bash"])).unwrap();
    let complete = "COMP_WORDS=(portolan doc) COMP_CWORD=1; _portolan portolan doc portolan; echo ${COMPREPLY[*]}";
    assert_eq!(
        Command::new("bash").args(["-c", &format!("{script}\n{complete}")]).output().unwrap().stdout,
        b"doctor\n"
    );
}

#[test]
fn every_file_names_this_version() {
    let pattern = "(portolan|portolan-bench|REPOSITORY|^version|^appVersion): ?[0-9]+[.][0-9.]+";
    let mut grep = Command::new("grep");
    grep.args(["-rhoE", pattern, "deploy", "docs"]).current_dir(env!("CARGO_MANIFEST_DIR"));
    let found = String::from_utf8(grep.output().unwrap().stdout).unwrap();
    assert!(found.lines().count() > 10 && found.lines().all(|it| it.ends_with(env!("CARGO_PKG_VERSION"))), "{found}");
}

#[test]
fn the_version_names_the_commit_that_is_checked_out() {
    let mut git = Command::new("git");
    let head = git.args(["rev-parse", "--short=7", "HEAD"]).current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
    let commit = if head.status.success() { str::from_utf8(&head.stdout).unwrap().trim() } else { "unknown" };
    let printed = Command::new(env!("CARGO_BIN_EXE_portolan")).arg("--version").output().unwrap().stdout;
    assert_eq!(String::from_utf8(printed).unwrap(), format!("portolan {} ({commit})\n", env!("CARGO_PKG_VERSION")));
}
