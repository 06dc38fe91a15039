//! `portolan prepare`: the step before a daemon that may not set sysctls.

use portolan_common::config::{Config, LogConfig};

use crate::cli::Prepare;
use crate::daemon::config_reload::ConfigFile;
use crate::process::logging;

/// What cannot be set is only a warning. The daemon falls back, or is unready and says why.
pub fn main(Prepare { config, state }: &Prepare) -> anyhow::Result<()> {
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
