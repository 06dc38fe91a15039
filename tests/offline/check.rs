//! `portolan check` and `portolan import`, as a pipeline runs them.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::BINARY;

/// The exit status, standard output and standard error.
fn piped(arguments: &[&str], input: impl AsRef<[u8]>) -> (i32, String, String) {
    let mut command = Command::new(BINARY);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_ref()).unwrap();
    let output = child.wait_with_output().unwrap();
    let [printed, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), printed, errors)
}

fn check(input: impl AsRef<[u8]>) -> (i32, String) {
    let (status, printed, errors) = piped(&["check", "-"], input);
    (status, printed + &errors)
}

/// The config's own keys start on the ninth line.
fn config_map(name: &str, keys: &str) -> String {
    let config = "  config.yaml: |\n    apiVersion: portolan/v1alpha1\n    kind: Config";
    format!("apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\ndata:\n{config}\n    {keys}\n")
}

#[test]
fn check_reads_standard_input() {
    assert_eq!(check("dns: {port: 54}\n"), (0, "standard input: no fault found\n".into()));
    assert_eq!(
        check("\ndns: {port: 0}\n"),
        (1, "standard input: line 2: dns.port: expected a port from 1 to 65535\n".into())
    );
}

#[test]
fn check_finds_each_config_among_objects_and_counts_lines_in_the_whole_input() {
    let foreign = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: other}\ndata: {config.yaml: 'a: b'}\n";
    let objects = [config_map("first", "dns: {port: 0}"), foreign.into(), config_map("second", "dns: {port: 54}")];
    let text = format!("---\n# Source: a chart\n{}---\n", objects.join("---\n"));
    let expected = "standard input: no fault found in the ConfigMap second\n\
                    standard input: line 11: dns.port: expected a port from 1 to 65535\n";
    let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [text.clone().into_bytes(), format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(), utf16] {
        assert_eq!(check(saved), (1, expected.into()));
    }

    let map = json!({"kind": "ConfigMap", "metadata": {"name": "portolan"}, "data": {"config.yaml": "\ndsn: {}\n"}});
    let (status, printed) = check(json!({"apiVersion": "v1", "kind": "List", "items": [map]}).to_string());
    assert!(
        status == 1 && printed.starts_with("standard input (portolan, key config.yaml): line 2: dsn: "),
        "{printed}"
    );
}

#[test]
fn check_does_not_pass_input_that_holds_no_config() {
    for (input, cause) in [
        ("", "it is empty"),
        ("apiVersion: v1\nkind: List\nitems: []\n", "found no configuration of Portolan"),
        ("apiVersion: v1\nkind: Service\nmetadata: {name: portolan}\n", "found no configuration of Portolan"),
        ("kind: Confg\n", "Did you mean `Config`?"),
    ] {
        let (status, printed) = check(input);
        assert!(status == 1 && printed.contains(cause), "{printed}");
    }
}

#[test]
fn a_strict_import_fails_only_if_something_was_not_carried_over() {
    let import = |flags: &[&str], plugin: &str| {
        let corefile = format!(". {{\n kubernetes cluster.local\n forward . 192.0.2.1\n {plugin}\n}}\n");
        let (status, printed, _) = piped(&[&["import", "--corefile", "-"], flags].concat(), corefile);
        assert!(printed.contains("192.0.2.1:53"), "{printed}");
        status
    };
    assert_eq!([import(&["--strict"], "prometheus"), import(&["--strict"], "chaos"), import(&[], "chaos")], [0, 1, 0]);
    assert_eq!(piped(&["import", "--strict"], "").0, 2, "the flag is no input");
}
