//! `portolan prepare`: the step before a daemon that may not set sysctls.

use portolan_common::config::LogConfig;
use portolan_common::source::{Api, Source};

use crate::cli::{self, Prepare};
use crate::daemon::config_reload::{ConfigFile, Start};
use crate::process::{self, logging};

/// What cannot be set is only a warning. The daemon falls back, or is unready and says why.
pub fn main(Prepare { config, kubeconfig, node_name, state }: &Prepare) -> anyhow::Result<()> {
    logging::start(&LogConfig::default());
    let mut start = Start::load(config.as_deref().map(|path| ConfigFile::new(path, &state.state_dir)), |_| Ok(()))?;
    if !start.config.node_overrides.is_empty() {
        let node_name = cli::node_name(node_name.as_deref())?;
        process::block_on(async {
            let api = Api::new(kubeconfig.as_deref(), &start.config.api_servers, &node_name).await;
            start.apply_overrides(api.ok().map(|api| Source::Api(api.into())).as_ref(), |_| Ok(())).await;
        })?;
    }
    start.state.fault.inspect(|fault| tracing::error!("using the last good settings: {fault}"));
    if let Err(error) = portolan_proxy::prepare(&start.config.proxy) {
        tracing::warn!("{error}");
    }
    Ok(())
}
