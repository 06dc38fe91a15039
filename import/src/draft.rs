//! The configuration and the notes, while they are being written.

use std::collections::BTreeSet;

use portolan_common::config::{Config, MAX_FILE};
use serde_json::{Map, Value, json};

use crate::imported::Imported;
use crate::note::{Error, Fate, Note, Place, Setting};

#[derive(Default)]
pub struct Draft {
    pub config: Config,
    /// A set, since a block is read once for each of its zones, and a snippet for each use.
    notes: BTreeSet<Note>,
}

impl Draft {
    pub fn note(&mut self, fate: Fate, setting: &Setting, reason: impl Into<String>) {
        let Setting { place, text } = setting.clone();
        self.notes.insert(Note { fate, place, setting: text, reason: reason.into() });
    }

    pub fn lost(&mut self, setting: &Setting, reason: impl Into<String>) {
        self.note(Fate::Lost, setting, reason);
    }

    pub fn changed(&mut self, setting: &Setting, reason: impl Into<String>) {
        self.note(Fate::Changed, setting, reason);
    }

    pub fn unneeded(&mut self, setting: &Setting, reason: impl Into<String>) {
        self.note(Fate::Unneeded, setting, reason);
    }

    /// Makes the change if `portolan check` would pass it.
    pub fn set(&mut self, setting: &Setting, change: impl Fn(&mut Config)) -> bool {
        let is_valid = self.accepts(setting, &change);
        if is_valid {
            change(&mut self.config);
        }
        is_valid
    }

    /// Whether `portolan check` would pass the change. If not, the setting is lost, for the check's reason.
    pub fn accepts(&mut self, setting: &Setting, change: impl Fn(&mut Config)) -> bool {
        let mut trial = Config::default();
        change(&mut trial);
        trial.faults().first().inspect(|fault| self.lost(setting, fault.to_string())).is_none()
    }

    pub fn finish(self) -> Result<Imported, Error> {
        let output = Place { file: "the imported configuration".into(), line: None };
        let mut yaml = String::from("apiVersion: portolan/v1alpha1\nkind: Config\n");
        if let Some(keys) = difference(json!(self.config), &json!(Config::default())) {
            let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
            yaml += &serde_saphyr::to_string_with_options(&keys, options).map_err(|e| output.error(e.to_string()))?;
        }
        if yaml.len() as u64 > MAX_FILE {
            return Err(output.error("it would be larger than the limit of 1 MiB. Keep the hosts in dns.hostsFile"));
        }
        Ok(Imported { config: self.config, yaml, notes: self.notes.into_iter().collect() })
    }
}

/// What `value` has that `default` lacks. Inside an item of a list, an empty key is a default.
fn difference(value: Value, default: &Value) -> Option<Value> {
    match value {
        value if value == *default => None,
        Value::Array(items) if items.is_empty() => None,
        Value::Array(items) => Some(items.into_iter().filter_map(|item| difference(item, &Value::Null)).collect()),
        Value::Object(keys) => {
            let differing = |(key, value): (String, Value)| difference(value, &default[&key]).map(|value| (key, value));
            Some(keys.into_iter().filter_map(differing).collect::<Map<_, _>>().into())
        }
        value => Some(value),
    }
}
