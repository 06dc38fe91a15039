//! `compare`, on a tiny cluster. It makes its own sealed lab.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::{BENCH, portolan};

fn compare(out: &Path) -> Command {
    let mut command = Command::new(BENCH);
    command.args("compare --services 20 --growth 40 --rounds 1 --updates 1 --duration 300ms".split(' '));
    command.arg("--portolan").arg(portolan()).arg("--out").arg(out);
    command
}

fn results(out: &Path) -> Value {
    serde_json::from_slice(&fs::read(out.join("results.json")).unwrap()).unwrap()
}

#[test]
fn a_short_run_gives_every_figure_goal_and_chart() {
    let out = tempfile::tempdir().unwrap();
    let output = compare(out.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let (results, table) = (results(out.path()), String::from_utf8(output.stdout).unwrap());
    let samples = results["samples"].as_array().unwrap();
    let distinct = |key| samples.iter().map(|sample| sample[key].to_string()).collect::<BTreeSet<_>>().len();
    assert_eq!([distinct("figure"), distinct("subject"), distinct("services")], [29, 16, 2]);
    // Only a proxy that does nothing about a dead backend is sure to lose or delay a connection.
    let is_a_loss =
        |sample: &Value| sample["figure"] == "dead-backend-failures" || sample["figure"] == "dead-backend-delays";
    let mut never_zero = samples.iter().filter(|sample| !is_a_loss(sample) || sample["subject"] == "kube-proxy");
    assert!(never_zero.all(|sample| sample["value"].as_f64() > Some(0.0)), "{results}");
    assert!(!results["versions"].to_string().contains("unknown"), "{results}");
    assert_eq!(table.matches("| at ").count(), 23, "{table}");
    assert_eq!(fs::read_to_string(out.path().join("results.md")).unwrap(), table);
    for chart in ["dns", "lookups", "control", "traffic", "dead-backend", "api-server"] {
        assert!(fs::read_to_string(out.path().join(format!("{chart}.svg"))).unwrap().contains("Portolan"));
    }
}

#[test]
fn an_interrupted_run_keeps_what_it_has() {
    let out = tempfile::tempdir().unwrap();
    let mut run = compare(out.path()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut progress = BufReader::new(run.stderr.take().unwrap()).lines();
    progress.find(|line| line.as_ref().unwrap().contains("Slice write")).unwrap().unwrap();
    kill(Pid::from_raw(run.id().cast_signed()), Signal::SIGINT).unwrap();
    assert_eq!(run.wait().unwrap().code(), Some(130));
    let table = fs::read_to_string(out.path().join("results.md")).unwrap();
    assert!(results(out.path())["complete"] == false && table.contains("partial") && table.contains("Cold start"));
}
