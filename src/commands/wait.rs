//! `portolan wait`: a step of a migration, in a pod whose image has no shell.

use std::time::Duration;

use portolan_common::config::Config;

use crate::admin::report::StatusReport;
use crate::admin::{self, Request};
use crate::cli::{Awaited, Wait};
use crate::daemon::kube_proxy;
use crate::daemon::state_dir::StateDir;
use crate::process::{block_on, stop_signal};

const POLL: Duration = Duration::from_millis(250);

pub fn main(Wait { awaited, metrics_address, state }: &Wait) -> anyhow::Result<()> {
    let obstacle = async || match awaited {
        Awaited::Ready => match admin::ask::<StatusReport>(&state.state_dir, &Request::Status) {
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
