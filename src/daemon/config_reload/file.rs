//! The configuration file, and the copy of its last good settings in the state directory.

use std::io::Write;
use std::path::{Path, PathBuf};

use portolan_common::config::{Config, ConfigError, MAX_FILE};
use portolan_common::text_file;

const COPY: &str = "config.last-good";

#[derive(Clone)]
pub struct ConfigFile {
    path: PathBuf,
    state_dir: PathBuf,
}

impl ConfigFile {
    pub fn new(path: &Path, state_dir: &Path) -> Self {
        Self { path: std::path::absolute(path).unwrap_or_else(|_| path.into()), state_dir: state_dir.into() }
    }

    /// The file's settings, or else its last good ones with what is wrong now. `usable` finds faults beyond the text.
    pub fn load(&self, usable: impl Fn(&Config) -> Result<(), String>) -> anyhow::Result<(Config, Option<String>)> {
        let check = |text: &str, last| self.parse(text, last).and_then(|config| usable(&config).map(|()| config));
        let copy = text_file::read(&self.state_dir.join(COPY), 4 * MAX_FILE).unwrap_or_default();
        let last = copy.strip_prefix(&self.heading()).and_then(|text| check(text, None).ok());
        match (self.read().and_then(|text| check(&text, last.as_ref())), &last) {
            (Ok(config), _) => Ok((config, None)),
            (Err(fault), Some(last)) => Ok((last.clone(), Some(fault))),
            (Err(fault), None) => Err(anyhow::anyhow!(fault)),
        }
    }

    pub(super) fn read(&self) -> Result<String, String> {
        let path = self.path.display();
        text_file::read(&self.path, MAX_FILE).map_err(|error| format!("{path}: cannot be read: {error}"))
    }

    /// A file that had the settings `last`, and is now empty, is most likely the result of a failed write.
    pub(super) fn parse(&self, text: &str, last: Option<&Config>) -> Result<Config, String> {
        if text.trim().is_empty() && last.is_some_and(|last| *last != Config::default()) {
            let path = self.path.display();
            return Err(format!("{path}: it has become empty. To go back to the defaults, write `kind: Config`"));
        }
        Config::parse(text).map_err(|faults| ConfigError { path: self.path.clone(), faults }.to_string())
    }

    pub(super) fn keep(&self, config: &Config) {
        let write = || {
            let mut draft = tempfile::NamedTempFile::new_in(&self.state_dir)?;
            draft.write_all((self.heading() + &serde_json::to_string(config)?).as_bytes())?;
            draft.as_file().sync_data()?;
            std::io::Result::Ok(draft.persist(self.state_dir.join(COPY))?)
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
