//! The daemon under test.

use std::ffi::OsString;
use std::fs;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::{Cluster, Host, Node, Process};

const HEALTH_PORT: u16 = 10256;

/// `portolan run` on a node. It is a [`Process`] too: that is how to stop it, kill it or read its log.
#[must_use = "dropping the daemon kills it"]
pub struct Portolan {
    binary: PathBuf,
    host: Host,
    arguments: Vec<OsString>,
    process: Process,
}

impl Portolan {
    /// Starts the daemon and waits until it is ready. `config` needs no `apiVersion` or `kind`.
    #[track_caller]
    pub fn start(binary: impl AsRef<Path>, node: &Node, cluster: &Cluster, config: Value) -> Self {
        let mut daemon = Self::launch(binary, node, cluster, config);
        daemon.wait_ready();
        daemon
    }

    /// Starts the daemon and returns at once. All daemons of one node share a state directory.
    pub fn launch(binary: impl AsRef<Path>, node: &Node, cluster: &Cluster, config: Value) -> Self {
        Self::launch_with(binary, node, cluster, config, &[])
    }

    /// [`Portolan::launch`], with `more` arguments.
    pub fn launch_with(binary: impl AsRef<Path>, node: &Node, cluster: &Cluster, config: Value, more: &[&str]) -> Self {
        write_config(node, config);
        let mut arguments: Vec<OsString> = vec!["run".into(), "--node-name".into(), node.name().into()];
        arguments.extend(["--config".into(), node.path("config.json").into()]);
        arguments.extend(["--state-dir".into(), node.path("state").into()]);
        arguments.extend(cluster.source_arguments());
        arguments.extend(more.iter().map(Into::into));
        let process = node.spawn(&binary, &arguments);
        Self { binary: binary.as_ref().into(), host: Host::clone(node), arguments, process }
    }

    #[track_caller]
    pub fn wait_ready(&mut self) {
        self.process.wait_ready(|| self.host.http_ok(HEALTH_PORT, "/readyz"));
    }

    pub fn is_ready(&self) -> bool {
        self.host.http_ok(HEALTH_PORT, "/readyz").is_ok()
    }

    /// Replaces the config file.
    pub fn set_config(&self, config: Value) {
        write_config(&self.host, config);
    }

    /// Stops the daemon if it runs, starts it again with a new log, and waits until it is ready.
    #[track_caller]
    pub fn restart(&mut self) {
        self.relaunch();
        self.wait_ready();
    }

    /// [`Portolan::restart`], without waiting for the new daemon.
    #[track_caller]
    pub fn relaunch(&mut self) {
        self.process.stop();
        self.process = self.host.spawn(&self.binary, &self.arguments);
    }

    pub fn state_dir(&self) -> PathBuf {
        self.host.path("state")
    }
}

fn write_config(host: &Host, mut config: Value) {
    config["apiVersion"] = "portolan/v1alpha1".into();
    config["kind"] = "Config".into();
    fs::write(host.path("config.json"), format!("{config:#}\n")).expect("write the config");
}

impl Deref for Portolan {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Portolan {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
