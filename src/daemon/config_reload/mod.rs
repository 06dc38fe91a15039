//! The part that follows the configuration file while the daemon runs.

mod file;

use std::sync::Arc;
use std::time::Duration;

use portolan_common::config::Config;
use portolan_dnsd::Server;

pub use self::file::ConfigFile;
use crate::daemon::part::Tasks;
use crate::daemon::state::{ConfigFileState, Publisher, Readiness};
use crate::process::logging;

/// The file is read, and not watched: a kubelet swaps a link above it, and editors replace or rewrite it.
const POLL: Duration = Duration::from_millis(500);

pub struct Handles {
    pub file: ConfigFile,
    /// It is asked first, because it can refuse settings: a CA file may be missing.
    pub dns: Option<Arc<Server>>,
    pub readiness: Readiness,
    /// The settings in force.
    pub config: Publisher<Arc<Config>>,
    pub state: Publisher<ConfigFileState>,
}

pub fn spawn(tasks: &mut Tasks, handles: Handles) {
    tasks.spawn(follow(handles));
}

async fn follow(handles: Handles) -> anyhow::Result<()> {
    let Handles { file, readiness, config, state, .. } = &handles;
    let (mut previous, mut applied, mut kept) = (None, None, None);
    loop {
        let reader = file.clone();
        let text = tokio::task::spawn_blocking(move || reader.read()).await?;
        // An editor may write the file in several steps.
        let settled = previous.replace(text.clone()).as_ref() == Some(&text);
        if settled && (applied.is_none() || text.as_ref().ok() != applied.as_ref()) {
            let outcome = text.and_then(|text| apply(&handles, &text).map(|()| text));
            report_fault(state, outcome.as_ref().err());
            applied = outcome.ok();
        }
        // Only settings that have worked are good: not those that wait for a restart, or that never got ready.
        let running = config.read(Arc::clone);
        if kept.as_ref().is_none_or(|kept| !Arc::ptr_eq(kept, &running)) && readiness.is_ready() {
            let (file, running) = (file.clone(), kept.insert(running).clone());
            tokio::task::spawn_blocking(move || file.keep(&running)).await?;
        }
        tokio::time::sleep(POLL).await;
    }
}

fn report_fault(state: &Publisher<ConfigFileState>, fault: Option<&String>) {
    if state.set_field(|state| &mut state.fault, fault.cloned()) {
        match fault {
            Some(fault) => tracing::error!("keeping the last good settings: {fault}"),
            None => tracing::info!("the configuration is good again"),
        }
    }
}

fn apply(Handles { file, dns, config: in_force, state, .. }: &Handles, text: &str) -> Result<(), String> {
    let running = in_force.read(Arc::clone);
    let mut config = file.parse(text, Some(&running))?;
    let held_back = config.hold_back(&running).map_err(|error| error.to_string())?;
    if config != *running {
        dns.iter().try_for_each(|dns| dns.reconfigure(&config)).map_err(|error| error.to_string())?;
        logging::set_level(config.log.level);
        in_force.set(Arc::new(config));
        tracing::info!("applied the changed configuration");
    }
    if state.set_field(|state| &mut state.needs_restart, held_back) {
        state.read(ConfigFileState::restart_warning).inspect(|warning| tracing::warn!("{warning}"));
    }
    Ok(())
}

#[cfg(test)]
mod tests;
