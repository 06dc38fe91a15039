//! `portolan import` on what the real kubeadm and kube-proxy write, with the real CoreDNS as the oracle.
#![allow(clippy::unwrap_used)]

mod alike;
mod noted;
mod plugins;
mod scene;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use portolan_common::config::Config;
use portolan_lab::{Cluster, Host, Lab, json, sealed};
use serde_json::Value;

const BINARY: &str = env!("CARGO_BIN_EXE_portolan");

/// The imported configuration, and the notes.
fn import(flag: &str, file: &Path) -> (Value, String) {
    import_with(&[flag.as_ref(), file.as_os_str()])
}

fn import_with(arguments: &[&OsStr]) -> (Value, String) {
    let output = Command::new(BINARY).arg("import").args(arguments).output().unwrap();
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{notes}");
    (json!(Config::parse(&String::from_utf8(output.stdout).unwrap()).unwrap()), notes)
}

/// Has kubeadm install an add-on, and saves its ConfigMap as `kubectl get` prints it.
fn kubeadm_add_on(lab: &Lab, cluster: &Cluster, name: &str, format: &str) -> PathBuf {
    let (host, kubeconfig) = (lab.gateway(), cluster.api().kubeconfig().to_str().unwrap());
    let config = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/deploy/kubeadm.yaml");
    host.run("kubeadm", &["init", "phase", "addon", name, "--config", config, "--kubeconfig", kubeconfig]);
    let printed =
        host.run("kubectl", &["--kubeconfig", kubeconfig, "-n", "kube-system", "get", "cm", name, "-o", format]);
    save(host, name, &printed)
}

fn save(host: &Host, name: &str, text: &str) -> PathBuf {
    fs::write(host.path(name), text).unwrap();
    host.path(name)
}

#[test]
fn kube_proxys_own_defaults_and_kubeadms_config_map_lose_nothing() {
    sealed(|lab| {
        let defaults = lab.gateway().path("defaults.yaml");
        lab.gateway().run("kube-proxy", &["--write-config-to", defaults.to_str().unwrap()]);
        let mut expected = json!(Config::default());
        expected["proxy"]["nodePortAddresses"] = json!(["all", "localhost"]);
        let (config, notes) = import("--kube-proxy-config", &defaults);
        assert!(config == expected && notes.contains(" 0 not carried over"), "{config}\n{notes}");

        let cluster = Cluster::api_server(lab);
        expected["apiServers"] = json!(["https://192.168.50.1:6443/"]);
        expected["proxy"]["clusterCIDRs"] = json!(["10.244.0.0/16"]);
        for format in ["yaml", "json"] {
            let (config, notes) = import("--kube-proxy-config", &kubeadm_add_on(lab, &cluster, "kube-proxy", format));
            assert!(config == expected && notes.contains(" 0 not carried over"), "{config}\n{notes}");
        }
    });
}
