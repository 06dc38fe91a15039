//! The settings that a daemon starts with.

use std::time::Duration;

use portolan_common::config::{Config, NodeConfig};
use portolan_common::model::Labels;
use portolan_common::source::Source;

use super::file::ConfigFile;
use super::guard::touches_dns;
use crate::daemon::state::ConfigFileState;

/// How long the API server may take to give the Node's labels, if an earlier daemon has left them and if not.
const PATIENCE: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];

#[derive(Default)]
pub struct Start {
    pub config: Config,
    /// `None` without a file.
    pub following: Option<Following>,
    pub state: ConfigFileState,
}

pub struct Following {
    pub file: ConfigFile,
    /// The Node's, as far as they are known.
    pub labels: Labels,
    /// The last good settings stand in until the file's have been checked.
    pub is_unchecked: bool,
}

impl Start {
    /// The file's settings, or else its last good ones. `usable` finds faults beyond the text.
    pub fn load(file: Option<ConfigFile>, usable: impl Fn(&Config) -> Result<(), String>) -> anyhow::Result<Self> {
        let Some(file) = file else { return Ok(Self::default()) };
        let (NodeConfig { config, overrides }, fault) = file.load(usable)?;
        let state = ConfigFileState { path: Some(file.path().into()), overrides, fault, needs_restart: Vec::new() };
        Ok(Self { config, following: Some(Following { file, labels: Labels::new(), is_unchecked: false }), state })
    }

    /// Applies the overrides for this node. Without its labels it takes those that it last had.
    pub async fn apply_overrides(&mut self, source: Option<&Source>, usable: impl Fn(&Config) -> Result<(), String>) {
        let Some(Following { file, labels, .. }) = &mut self.following else { return };
        if self.config.node_overrides.is_empty() {
            return;
        }
        let remembered = file.last_labels();
        let patience = PATIENCE[usize::from(remembered.is_none())];
        let read = async { tokio::time::timeout(patience, source?.node_labels()).await.ok()?.ok() };
        *labels = read.await.or(remembered).unwrap_or_else(|| {
            tracing::warn!("the Node's labels cannot be read, so no override applies until they can");
            Labels::new()
        });
        match file.for_node(&self.config, labels).and_then(|it| usable(&it.config).map(|()| it)) {
            Ok(NodeConfig { config, overrides }) => (self.config, self.state.overrides) = (config, overrides),
            Err(fault) => {
                self.config.node_overrides.clear();
                if let Some(NodeConfig { config, overrides }) = file.last_good(&usable) {
                    (self.config, self.state.overrides) = (config, overrides);
                }
                self.state.fault = Some(fault);
            }
        }
    }

    /// A restart must not bring in an edit that the running daemon would refuse. So one that may be such waits for its
    /// check, apart from its keys that need a restart.
    pub fn hold_unchecked(&mut self, usable: impl Fn(&Config) -> Result<(), String>) {
        let Some(following) = self.following.as_mut().filter(|_| self.config.check_edits) else { return };
        let Some(NodeConfig { config: mut meanwhile, overrides }) = following.file.last_good(&usable) else { return };
        let had_dns = meanwhile.dns.enabled && self.config.dns.enabled;
        let fits = meanwhile.hold_back(&self.config).is_ok() && meanwhile.faults().is_empty();
        if fits && ((had_dns && touches_dns(&meanwhile, &self.config)) || following.file.has_undone()) {
            (self.config, self.state.overrides, following.is_unchecked) = (meanwhile, overrides, true);
        }
    }
}
