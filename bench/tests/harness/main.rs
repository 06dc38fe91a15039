//! The harness from outside, against real servers. Nothing here depends on how fast anything is.
#![allow(clippy::unwrap_used)]

mod cluster;
mod compare;
mod dns;
mod proxy;
mod soak;

use std::path::{Path, PathBuf};

use portolan_lab::Host;
use serde_json::Value;

const BENCH: &str = env!("CARGO_BIN_EXE_portolan-bench");

fn portolan() -> PathBuf {
    let daemon = Path::new(BENCH).with_file_name("portolan");
    assert!(daemon.exists(), "the daemon is not built: run cargo test with --workspace");
    daemon
}

/// Whether it succeeded, its report, and what it wrote to standard error.
fn bench(host: &Host, arguments: &str) -> (bool, Value, String) {
    let output = host.command(BENCH).args(arguments.split_whitespace()).args(["--output", "json"]).output().unwrap();
    let report = serde_json::from_slice(&output.stdout).unwrap_or_default();
    (output.status.success(), report, String::from_utf8(output.stderr).unwrap())
}
