//! Tells the program which commit it is built from, as `PORTOLAN_COMMIT`. Outside a checkout, set that variable.

use std::path::Path;
use std::process::Command;

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn checked_out() -> Option<String> {
    // An unpacked archive may lie inside another project's checkout.
    if !Path::new(".git").exists() {
        return None;
    }
    // The log changes with each commit, and HEAD with each checkout.
    let files = ["HEAD", "logs/HEAD"].into_iter().filter_map(|file| git(&["rev-parse", "--git-path", file]));
    files.filter(|file| Path::new(file).exists()).for_each(|file| println!("cargo::rerun-if-changed={file}"));
    git(&["rev-parse", "--short=7", "HEAD"])
}

fn main() {
    println!("cargo::rerun-if-env-changed=PORTOLAN_COMMIT");
    let commit = std::env::var("PORTOLAN_COMMIT").ok().or_else(checked_out);
    println!("cargo::rustc-env=PORTOLAN_COMMIT={}", commit.as_deref().unwrap_or("unknown"));
}
