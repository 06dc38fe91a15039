//! `compare`, on a tiny cluster. It makes its own sealed lab.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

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
    let output = compare(out.path()).args(["--skip", "ipvs"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let (results, table) = (results(out.path()), String::from_utf8(output.stdout).unwrap());
    let samples = results["samples"].as_array().unwrap();
    let distinct = |key| samples.iter().map(|sample| sample[key].to_string()).collect::<BTreeSet<_>>().len();
    assert_eq!([distinct("figure"), distinct("subject"), distinct("services")], [42, 18, 2]);
    // Only a proxy that does nothing about a dead backend is sure to lose or delay a connection.
    let is_a_loss =
        |sample: &Value| sample["figure"] == "dead-backend-failures" || sample["figure"] == "dead-backend-delays";
    let mut never_zero = samples.iter().filter(|sample| !is_a_loss(sample) || sample["subject"] == "kube-proxy");
    // Other tests' memory comes and goes in the same kernel.
    let mut never_zero = never_zero.by_ref().filter(|sample| sample["figure"] != "kernel-memory");
    assert!(never_zero.all(|sample| sample["value"].as_f64() > Some(0.0)), "{results}");
    assert!(!results["versions"].to_string().contains("unknown"), "{results}");
    assert_eq!(table.matches("| at ").count(), 36, "{table}");
    assert_eq!(fs::read_to_string(out.path().join("results.md")).unwrap(), table);
    for chart in ["dns", "lookups", "control", "traffic", "dead-backend", "api-server"] {
        let chart = fs::read_to_string(out.path().join(format!("{chart}.svg"))).unwrap();
        assert!(["Portolan", "is better", "20 Services"].iter().all(|text| chart.contains(text)), "{chart}");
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

#[test]
fn ipvs_mode_and_kube_proxys_are_both_measured_in_vm() {
    let out = tempfile::tempdir().unwrap();
    let output = compare(out.path()).args(["--only", "ipvs"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let samples = results(out.path())["samples"].take();
    let values = samples.as_array().unwrap().iter().filter(|sample| sample["value"].as_f64() > Some(0.0));
    assert_eq!(values.count(), 8, "{samples}");
}

#[test]
fn the_table_says_where_portolan_is_behind_what_it_misses_and_why_a_run_failed() {
    let out = tempfile::tempdir().unwrap();
    let samples = [
        ("relay-connections", "portolan", 900),
        ("relay-connections", "haproxy", 1000),
        ("cluster-dns", "portolan", 95),
        ("cluster-dns", "echo", 100),
        ("api-connections", "portolan", 3),
        ("api-connections", "kube-proxy", 3),
    ];
    let samples = samples
        .map(|(figure, subject, value)| json!({"figure": figure, "subject": subject, "services": 20, "value": value}));
    let saved = json!({
        "date": "", "machine": "", "versions": {}, "services": 20, "complete": false, "failure": "no room",
        "remarks": [], "samples": samples,
    });
    fs::write(out.path().join("results.json"), saved.to_string()).unwrap();
    let table = String::from_utf8(Command::new(BENCH).arg("report").arg(out.path()).output().unwrap().stdout).unwrap();
    let listed = table.split_once("## Where").unwrap().1.lines().filter(|line| line.starts_with("- "));
    let expected = [
        "- New connections through userspace (per CPU-second, higher is better): 900 for Portolan, and 1,000 for HAProxy.",
        "- New connections through userspace, against HAProxy: 900 per CPU-second is 10.0% under the goal of 1,000, \
         from 1,000 for HAProxy.",
        "- Connections to the API server for one node's start: 3 opened is 50.0% over the goal of 2.",
    ];
    assert!(listed.eq(expected) && table.contains("It failed: no room"), "{table}");
}
