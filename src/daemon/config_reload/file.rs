//! The configuration file, and what the state directory keeps for it: its last good settings, an edit that was
//! undone, and the Node's labels.

use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};

use portolan_common::config::{Config, ConfigError, MAX_FILE, NodeConfig};
use portolan_common::model::Labels;
use portolan_common::text_file;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const COPY: &str = "config.last-good";
const LABELS: &str = "node-labels.json";
const UNDONE: &str = "config.undone";
/// A comment in the copy.
const OVERRIDES: &str = "# With the overrides:";

/// An edit that did harm on this node. It is kept so that a restart does not try it again.
#[derive(Serialize, Deserialize)]
pub(super) struct Undone {
    pub text: String,
    pub overrides: Vec<String>,
    pub fault: String,
}

#[derive(Clone)]
pub struct ConfigFile {
    path: PathBuf,
    state_dir: PathBuf,
}

impl ConfigFile {
    pub fn new(path: &Path, state_dir: &Path) -> Self {
        Self { path: std::path::absolute(path).unwrap_or_else(|_| path.into()), state_dir: state_dir.into() }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// The file's settings, or else its last good ones with what is wrong now. `usable` finds faults beyond the text,
    /// in settings that no override is yet to change.
    pub(super) fn load(
        &self,
        usable: impl Fn(&Config) -> Result<(), String>,
    ) -> anyhow::Result<(NodeConfig, Option<String>)> {
        let last = self.last_good(&usable);
        let config = self.read().and_then(|text| self.parse(&text, last.as_ref().map(|last| &last.config)));
        match (config.and_then(|it| if it.node_overrides.is_empty() { usable(&it).map(|()| it) } else { Ok(it) }), last)
        {
            (Ok(config), _) => Ok((NodeConfig { config, overrides: Vec::new() }, None)),
            (Err(fault), Some(last)) => Ok((last, Some(fault))),
            (Err(fault), None) => Err(anyhow::anyhow!(fault)),
        }
    }

    pub(super) fn last_good(&self, usable: impl Fn(&Config) -> Result<(), String>) -> Option<NodeConfig> {
        let copy = text_file::read(&self.state_dir.join(COPY), 4 * MAX_FILE).ok()?;
        let text = copy.strip_prefix(&self.heading())?;
        let names = text.lines().next().and_then(|line| line.strip_prefix(OVERRIDES)).unwrap_or_default();
        let config = Config::parse(text).ok().filter(|config| usable(config).is_ok())?;
        Some(NodeConfig { config, overrides: names.split_whitespace().map(Into::into).collect() })
    }

    pub(super) fn last_labels(&self) -> Option<Labels> {
        self.recall(LABELS)
    }

    /// Why this very edit was undone. Any other makes that forgotten.
    pub(super) fn undone(&self, text: &str, overrides: &[String]) -> Option<String> {
        let undone: Undone = self.recall(UNDONE)?;
        if undone.text == text && undone.overrides == overrides {
            return Some(undone.fault);
        }
        let _ = std::fs::remove_file(self.state_dir.join(UNDONE));
        None
    }

    pub(super) fn has_undone(&self) -> bool {
        self.state_dir.join(UNDONE).exists()
    }

    fn recall<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_str(&text_file::read(&self.state_dir.join(name), 4 * MAX_FILE).ok()?).ok()
    }

    pub(super) fn read(&self) -> Result<String, String> {
        text_file::read(&self.path, MAX_FILE).map_err(|error| self.fault(format_args!("cannot be read: {error}")))
    }

    pub(super) fn fault(&self, cause: impl Display) -> String {
        format!("{}: {cause}", self.path.display())
    }

    pub(super) fn for_node(&self, shared: &Config, labels: &Labels) -> Result<NodeConfig, String> {
        shared.for_node(labels).map_err(|faults| ConfigError { path: self.path.clone(), faults }.to_string())
    }

    /// A file that had the settings `last`, and is now empty, is most likely the result of a failed write.
    pub(super) fn parse(&self, text: &str, last: Option<&Config>) -> Result<Config, String> {
        if text.trim().is_empty() && last.is_some_and(|last| *last != Config::default()) {
            return Err(self.fault("it has become empty. To go back to the defaults, write `kind: Config`"));
        }
        Config::parse(text).map_err(|faults| ConfigError { path: self.path.clone(), faults }.to_string())
    }

    pub(super) fn keep(&self, config: &Config, overrides: &[String]) {
        self.write(
            COPY,
            &format!("{}{OVERRIDES} {}\n{}", self.heading(), overrides.join(" "), config.without_defaults()),
        );
    }

    pub(super) fn keep_undone(&self, undone: &Undone) {
        self.write(UNDONE, &serde_json::json!(undone).to_string());
    }

    pub(super) fn keep_labels(&self, labels: &Labels) {
        if self.last_labels().as_ref() != Some(labels) {
            self.write(LABELS, &serde_json::json!(labels).to_string());
        }
    }

    fn write(&self, name: &str, text: &str) {
        let write = || {
            let mut draft = tempfile::NamedTempFile::new_in(&self.state_dir)?;
            draft.write_all(text.as_bytes())?;
            draft.as_file().sync_data()?;
            std::io::Result::Ok(draft.persist(self.state_dir.join(name))?)
        };
        if let Err(error) = write() {
            tracing::warn!("cannot keep a copy of the configuration in {:?}: {error}", self.state_dir);
        }
    }

    /// A copy stands in only for the file that it was made of.
    fn heading(&self) -> String {
        format!("# The last good settings of {:?}\n", self.path)
    }
}
