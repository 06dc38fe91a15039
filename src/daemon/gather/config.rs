//! Gathers what `portolan config` tells.

use portolan_common::config::Difference;

use super::status::StatusSources;
use crate::admin::report::{ConfigReport, WaitingKey};
use crate::daemon::state::ConfigFileState;

pub fn config(StatusSources { node_name, published, .. }: &StatusSources) -> ConfigReport {
    let (config, ConfigFileState { path, overrides, fault, needs_restart }) =
        (published.config.get(), published.config_file.get());
    let waiting = |Difference { key, old, new }| WaitingKey { key, in_force: old, in_file: new };
    ConfigReport {
        node: node_name.clone(),
        file: path,
        hash: config.hash(),
        overrides,
        fault,
        waiting_for_restart: needs_restart.into_iter().map(waiting).collect(),
        settings: config.to_value(),
    }
}
