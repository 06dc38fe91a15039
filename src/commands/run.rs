//! `portolan run`: reads the settings, opens the source of objects, and runs the daemon until a signal comes.

use std::pin::pin;

use anyhow::Context;
use portolan_common::config::{Config, LogConfig, LogFormat};
use portolan_common::source::{Api, ManifestFolder, Source};
use portolan_dnsd::Offline;
use portolan_proxy::Leftovers;

use crate::admin;
use crate::cli::{self, Format};
use crate::daemon::config_reload::ConfigFile;
use crate::daemon::state_dir::StateDir;
use crate::daemon::{Daemon, Setup};
use crate::process;
use crate::process::logging;

pub fn main(arguments: &cli::Run) -> anyhow::Result<()> {
    let config_file = arguments.config.as_deref().map(|path| ConfigFile::new(path, &arguments.state.state_dir));
    let (config, config_fault) =
        config_file.as_ref().map(|file| file.load(dns_can_start)).transpose()?.unwrap_or_default();
    let format = match arguments.log_format {
        Some(Format::Text) => LogFormat::Text,
        Some(Format::Json) => LogFormat::Json,
        None => config.log.format,
    };
    logging::start(&LogConfig { format, level: config.log.level });
    config_fault.as_ref().inspect(|fault| tracing::error!("starting with the last good settings: {fault}"));
    let node_name = cli::node_name(arguments.node_name.as_deref())?;
    process::run_daemon(async {
        let signal = process::stop_signal()?;
        let mut stop = pin!(async {
            signal.await;
            tracing::info!("stopping; the Service rules stay in place");
            Ok(())
        });
        let source = tokio::select! {
            stopped = &mut stop => return stopped,
            source = open_source(arguments, &config, &node_name) => source?,
        };
        let state_dir = StateDir::open_or_do_without(&arguments.state.state_dir)?;
        tracing::info!(node = ?node_name, "Portolan {} is starting", env!("CARGO_PKG_VERSION"));
        let listen = |path| admin::listen(path).with_context(|| format!("cannot open the probe socket {path:?}"));
        let probes = arguments.probe_socket.as_deref().map(listen).transpose()?;
        let leftovers = Leftovers::Remove;
        let setup = Setup { config, config_file, config_fault, probes, node_name, source, state_dir, leftovers };
        Daemon::start(setup)?.run_until(stop).await
    })
}

async fn open_source(arguments: &cli::Run, config: &Config, node_name: &str) -> anyhow::Result<Source> {
    Ok(match &arguments.manifests {
        Some(path) => Source::Manifests(
            ManifestFolder::open(path, node_name).with_context(|| format!("cannot read the manifests in {path:?}"))?,
        ),
        None => {
            let api = Api::new(arguments.kubeconfig.as_deref(), &config.api_servers, node_name).await?;
            Source::Api(Box::new(api.keeping_pod_names(config.dns.endpoint_pod_names)))
        }
    })
}

fn dns_can_start(config: &Config) -> Result<(), String> {
    config.dns.enabled.then(|| Offline::new(config)).transpose().map(drop).map_err(|error| error.to_string())
}
