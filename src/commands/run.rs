//! `portolan run`: reads the settings, opens the source of objects, and runs the daemon until a signal comes.

use std::pin::pin;

use anyhow::Context;
use portolan_common::config::{Config, LogConfig, LogFormat};
use portolan_common::source::{Api, ManifestFolder, Source};
use portolan_dnsd::Offline;
use portolan_proxy::Leftovers;

use crate::admin;
use crate::cli::{self, Format};
use crate::daemon::config_reload::{ConfigFile, Start};
use crate::daemon::state_dir::StateDir;
use crate::daemon::{Daemon, Setup};
use crate::process;
use crate::process::logging;

pub fn main(arguments: &cli::Run) -> anyhow::Result<()> {
    let config_file = arguments.config.as_deref().map(|path| ConfigFile::new(path, &arguments.state.state_dir));
    let mut settings = Start::load(config_file, dns_can_start)?;
    let format = match arguments.log_format {
        Some(Format::Text) => LogFormat::Text,
        Some(Format::Json) => LogFormat::Json,
        None => settings.config.log.format,
    };
    logging::start(&LogConfig { format, level: settings.config.log.level });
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
            source = open_source(arguments, &mut settings, &node_name) => source?,
        };
        settings.hold_unchecked(dns_can_start);
        logging::set_level(settings.config.log.level);
        settings.state.fault.as_ref().inspect(|fault| tracing::error!("starting with the last good settings: {fault}"));
        let state_dir = StateDir::open_or_do_without(&arguments.state.state_dir)?;
        tracing::info!(node = ?node_name, "Portolan {} is starting", process::BUILD);
        let listen = |path| admin::listen(path).with_context(|| format!("cannot open the probe socket {path:?}"));
        let probes = arguments.probe_socket.as_deref().map(listen).transpose()?;
        let leftovers = Leftovers::Remove;
        let setup = Setup { settings, probes, node_name, source, state_dir, leftovers };
        Daemon::start(setup)?.run_until(stop).await
    })
}

/// The source gives the Node's labels, which choose among the settings.
async fn open_source(arguments: &cli::Run, settings: &mut Start, node_name: &str) -> anyhow::Result<Source> {
    let source = match &arguments.manifests {
        Some(path) => Source::Manifests(
            ManifestFolder::open(path, node_name).with_context(|| format!("cannot read the manifests in {path:?}"))?,
        ),
        None => Source::Api(
            Api::new(arguments.kubeconfig.as_deref(), &settings.config.api_servers, node_name).await?.into(),
        ),
    };
    settings.apply_overrides(Some(&source), dns_can_start).await;
    Ok(match source {
        Source::Api(api) => Source::Api(api.keeping_pod_names(settings.config.dns.endpoint_pod_names).into()),
        manifests => manifests,
    })
}

fn dns_can_start(config: &Config) -> Result<(), String> {
    config.dns.enabled.then(|| Offline::new(config)).transpose().map(drop).map_err(|error| error.to_string())
}
