//! The commands that run before or after the daemon, as steps of a pod whose image has no shell.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use portolan_common::config::{Config, LogConfig};

use crate::cli::{Awaited, Prepare, Wait};
use crate::control::{self, Request};
use crate::kube_proxy;
use crate::logging;
use crate::process::{block_on, stop_signal};
use crate::report::StatusReport;
use crate::settings::ConfigFile;
use crate::state_dir::StateDir;

const POLL: Duration = Duration::from_millis(250);

/// What cannot be set is only a warning. The daemon falls back, or is unready and says why.
pub fn prepare(Prepare { config, state }: &Prepare) -> anyhow::Result<()> {
    logging::start(&LogConfig::default());
    let (config, fault) = match config {
        Some(path) => ConfigFile::new(path, &state.state_dir).load(|_| Ok(()))?,
        None => (Config::default(), None),
    };
    fault.inspect(|fault| tracing::error!("using the last good settings: {fault}"));
    if let Err(error) = portolan_proxy::prepare(&config.proxy) {
        tracing::warn!("{error}");
    }
    Ok(())
}

pub fn wait(Wait { awaited, metrics_address, state }: &Wait) -> anyhow::Result<()> {
    let obstacle = async || match awaited {
        Awaited::Ready => match control::ask::<StatusReport>(&state.state_dir, &Request::Status) {
            Ok(status) if !status.ready => Some(status.waiting_for.join("; ")),
            Ok(_) => kube_proxy::runs(&Config::default()).await.then(|| "kube-proxy still runs".into()),
            Err(error) => Some(error.to_string()),
        },
        Awaited::KubeProxy if StateDir::is_in_use(&state.state_dir) => Some("Portolan still runs".into()),
        Awaited::KubeProxy if kube_proxy::has_synced(*metrics_address).await => None,
        Awaited::KubeProxy => Some(format!("no kube-proxy that has written its rules answers at {metrics_address}")),
        Awaited::Forever => Some("there is nothing more to do".into()),
    };
    let wait = async {
        let mut told = String::new();
        while let Some(obstacle) = obstacle().await {
            if std::mem::replace(&mut told, obstacle) != told {
                println!("waiting: {told}");
            }
            tokio::time::sleep(if *awaited == Awaited::Forever { Duration::MAX } else { POLL }).await;
        }
    };
    // A step that is stopped must not count as done, or the next one would run.
    let stopped = block_on(async {
        let stop = stop_signal()?;
        tokio::select! {
            () = wait => anyhow::Ok(false),
            () = stop => Ok(true),
        }
    })??;
    anyhow::ensure!(!stopped || *awaited == Awaited::Forever, "stopped while waiting");
    Ok(())
}

pub fn clean_up(state_dir: &Path) -> anyhow::Result<()> {
    if StateDir::is_in_use(state_dir) {
        anyhow::bail!("a daemon is running with the state directory {state_dir:?}: stop it first");
    }
    if block_on(kube_proxy::portolan_runs())? {
        anyhow::bail!("a daemon is running with another state directory than {state_dir:?}: stop it first");
    }
    let remove = if block_on(kube_proxy::runs(&Config::default()))? {
        portolan_proxy::hand_back
    } else {
        portolan_proxy::clean_up
    };
    remove().context("the clean-up is incomplete")?;
    println!("Portolan's rules and routes are gone.");
    Ok(())
}
