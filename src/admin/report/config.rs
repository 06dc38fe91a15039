//! What `portolan config` tells.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ConfigReport {
    pub node: String,
    pub file: Option<PathBuf>,
    pub hash: String,
    /// The names of those of `nodeOverrides` that apply here.
    pub overrides: Vec<String>,
    /// Why the file's settings are not those in force.
    pub fault: Option<String>,
    pub waiting_for_restart: Vec<WaitingKey>,
    /// Those in force, with every default.
    pub settings: Value,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WaitingKey {
    pub key: String,
    pub in_force: Value,
    pub in_file: Value,
}
