//! What an import gives.

use portolan_common::config::Config;

use crate::note::{Fate, Note};

#[derive(Debug)]
pub struct Imported {
    pub config: Config,
    /// The keys of `config` that differ from the defaults.
    pub yaml: String,
    /// The gravest last, where a terminal still shows them. Those of one fate are in the order of their lines.
    pub notes: Vec<Note>,
}

impl Imported {
    /// How many notes tell of this fate.
    pub fn count(&self, fate: Fate) -> usize {
        self.notes.iter().filter(|note| note.fate == fate).count()
    }

    pub fn summary(&self) -> String {
        let count = |fate| format!("{} {fate}", self.count(fate));
        format!("Imported, with notes: {}.", [Fate::Lost, Fate::Changed, Fate::Unneeded].map(count).join(", "))
    }
}
