//! The part that follows the configuration file and the Node's labels while the daemon runs.

mod file;
mod guard;
mod names;
mod start;

use std::sync::Arc;
use std::time::Duration;

use portolan_common::config::{Config, Difference, NodeConfig};
use portolan_common::model::Labels;
use portolan_dnsd::Server;
use tokio::time::{Instant, sleep};

pub use self::file::ConfigFile;
use self::file::Undone;
pub use self::guard::NodeGuard;
use self::guard::{Guard, Objection};
pub use self::start::{Following, Start};
use crate::daemon::part::Tasks;
use crate::daemon::state::{Condition, ConfigFileState, Publisher, Readiness};
use crate::process::logging;

/// The file is read, and not watched: a kubelet swaps a link above it, and editors replace or rewrite it.
const POLL: Duration = Duration::from_millis(500);
/// When an edit that was refused is checked again. Its upstreams may have come up meanwhile.
const RECHECK: Duration = Duration::from_secs(30);
/// After an edit, the node is looked at so often, this far apart, until it works.
const LOOKS: u32 = 3;
const SETTLE: Duration = Duration::from_secs(1);
const START_CHECK: &str = "the check of the new settings";
const OVERRIDE: &str = "To apply it even so, add `checkEdits: false`";

pub struct Handles<G> {
    pub following: Following,
    /// It is asked first, because it can refuse settings: a CA file may be missing.
    pub dns: Option<Arc<Server>>,
    pub guard: G,
    pub readiness: Readiness,
    /// The settings in force.
    pub config: Publisher<Arc<Config>>,
    pub state: Publisher<ConfigFileState>,
}

struct Reloader<G> {
    handles: Handles<G>,
    /// Unmet while the daemon has started with its last good settings, and has not checked the file's yet.
    condition: Option<Condition>,
}

/// Why the file's settings are not in force.
struct Setback {
    fault: String,
    /// When to try the same file again. `None` is never.
    retry_in: Option<Duration>,
}

impl From<String> for Setback {
    fn from(fault: String) -> Self {
        Self { fault, retry_in: Some(Duration::ZERO) }
    }
}

pub fn spawn(tasks: &mut Tasks, handles: Handles<impl Guard>) {
    let condition = handles.following.is_unchecked.then(|| handles.readiness.register(START_CHECK));
    tasks.spawn(Reloader { handles, condition }.follow());
}

impl<G: Guard> Reloader<G> {
    async fn follow(self) -> anyhow::Result<()> {
        let Handles { following: Following { file, labels, .. }, guard, readiness, config, state, .. } = &self.handles;
        let (mut labels, mut previous, mut judged, mut retry_at, mut kept) = (labels.clone(), None, None, None, None);
        if self.condition.is_some() {
            guard.started().await;
        }
        loop {
            let reader = file.clone();
            let text = tokio::task::spawn_blocking(move || reader.read()).await?;
            // An editor may write the file in several steps.
            let settled = previous.replace(text.clone()).map_or(self.condition.is_some(), |previous| previous == text);
            labels = guard.node_labels().await.unwrap_or(labels);
            let input = Some((text.clone(), labels.clone()));
            if settled && (judged != input || retry_at.is_some_and(|at| Instant::now() >= at)) {
                let outcome = match text {
                    Ok(text) => self.apply(&text, &labels).await,
                    Err(fault) => Err(fault.into()),
                };
                (judged, retry_at) = (input, outcome.as_ref().err().and_then(|it| Some(Instant::now() + it.retry_in?)));
                self.report(outcome.err().map(|setback| setback.fault));
                self.condition.iter().for_each(Condition::met);
            }
            // Only settings that have worked are good: not those that wait for a restart, or that never got ready.
            let running = (config.read(Arc::clone), state.read(|state| state.overrides.clone()));
            if kept.as_ref() != Some(&running) && readiness.is_ready() {
                let (config, overrides) = kept.insert(running).clone();
                self.on_disk(move |file| file.keep(&config, &overrides)).await;
            }
            sleep(POLL).await;
        }
    }

    fn report(&self, fault: Option<String>) {
        if self.handles.state.set_field(|state| &mut state.fault, fault.clone()) {
            match fault {
                Some(fault) => tracing::error!("keeping the last good settings: {fault}"),
                None => tracing::info!("the configuration is good again"),
            }
        }
    }

    async fn apply(&self, text: &str, labels: &Labels) -> Result<(), Setback> {
        let Handles { following: Following { file, .. }, guard, config: in_force, state, .. } = &self.handles;
        let (running, known) = (in_force.read(Arc::clone), state.read(ConfigFileState::clone));
        let shared = file.parse(text, Some(&running))?;
        if !shared.node_overrides.is_empty() {
            let labels = labels.clone();
            self.on_disk(move |file| file.keep_labels(&labels)).await;
        }
        let NodeConfig { config: wanted, overrides } = file.for_node(&shared, labels)?;
        let edit = (text.to_owned(), overrides.clone());
        if let Some(fault) = self.on_disk(move |file| file.undone(&edit.0, &edit.1)).await {
            return Err(Setback { fault, retry_in: None });
        }
        let mut config = wanted.clone();
        config.hold_back(&running).map_err(|error| error.to_string())?;
        let needs_restart = wanted.differences_from(&config);
        if config == *running {
            self.describe(overrides, needs_restart);
            return Ok(());
        }

        let baseline = match config.check_edits {
            true => Some(guard.before(&running, &config).await.map_err(|objection| self.setback(objection))?),
            false => None,
        };
        self.put_in_force(Arc::new(config))?;
        match baseline {
            Some(_) => tracing::info!("applied the changed configuration"),
            None => tracing::warn!("applied the changed configuration with no check, since checkEdits is false"),
        }
        self.describe(overrides.clone(), needs_restart);
        self.report(None);

        let Some(baseline) = baseline else { return Ok(()) };
        let Some(harm) = self.lasting_harm(&baseline).await else { return Ok(()) };
        self.put_in_force(running)?;
        self.describe(known.overrides, known.needs_restart);
        let fault = file.fault(format_args!("the edit is undone, because once it applied, {harm}. {OVERRIDE}"));
        self.report(Some(fault.clone()));
        // If that has not helped, the edit was not to blame.
        let retry_in = self.lasting_harm(&baseline).await.map(|_| RECHECK);
        if retry_in.is_none() {
            let undone = Undone { text: text.into(), overrides, fault: fault.clone() };
            self.on_disk(move |file| file.keep_undone(&undone)).await;
        }
        Err(Setback { fault, retry_in })
    }

    async fn on_disk<T: Default + Send + 'static>(&self, work: impl FnOnce(&ConfigFile) -> T + Send + 'static) -> T {
        let file = self.handles.following.file.clone();
        tokio::task::spawn_blocking(move || work(&file)).await.unwrap_or_default()
    }

    fn setback(&self, objection: Objection) -> Setback {
        let file = &self.handles.following.file;
        match objection {
            Objection::NoView => file
                .fault(format_args!("the edit cannot be checked until the cluster's objects are known. {OVERRIDE}"))
                .into(),
            Objection::Unusable(fault) => fault.into(),
            Objection::Harmful(harm) => Setback {
                fault: file.fault(format_args!("the edit is refused, because {harm}. {OVERRIDE}")),
                retry_in: Some(RECHECK),
            },
        }
    }

    async fn lasting_harm(&self, baseline: &G::Baseline) -> Option<String> {
        let mut harm = None;
        for _ in 0..LOOKS {
            sleep(SETTLE).await;
            harm = Some(self.handles.guard.after(baseline).await?);
        }
        harm
    }

    fn put_in_force(&self, config: Arc<Config>) -> Result<(), String> {
        self.handles.dns.iter().try_for_each(|dns| dns.reconfigure(&config)).map_err(|error| error.to_string())?;
        logging::set_level(config.log.level);
        self.handles.config.set(config);
        Ok(())
    }

    fn describe(&self, overrides: Vec<String>, needs_restart: Vec<Difference>) {
        let state = &self.handles.state;
        state.set_field(|state| &mut state.overrides, overrides);
        if state.set_field(|state| &mut state.needs_restart, needs_restart) {
            state.read(ConfigFileState::restart_warning).inspect(|warning| tracing::warn!("{warning}"));
        }
    }
}

#[cfg(test)]
mod tests;
