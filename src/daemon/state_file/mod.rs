//! The part that keeps the state file: it reads the file at the start, and saves it while this daemon leads.

mod load;
mod save;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use portolan_common::cache::{SavedList, SharedView};
use portolan_common::config::StateConfig;
use portolan_common::source::Source;
use portolan_common::state_file::Identity;
use tokio::sync::oneshot;

pub use self::save::Saver;
use crate::daemon::part::{self, Switch, Tasks};
use crate::daemon::state::{CacheState, Publisher, StateFileState, Subscriber};
use crate::daemon::state_dir::StateDir;
use crate::daemon::sync;

const FILE: &str = "cluster.state";

pub struct Handles {
    pub node_name: String,
    pub config: StateConfig,
    pub state_dir: StateDir,
    pub source: Arc<Source>,
    pub view: SharedView,
    pub cache: Subscriber<CacheState>,
    pub reconciler: sync::Handle,
    pub state: Publisher<StateFileState>,
}

/// The switch is for saving. Switching it off saves once more.
pub fn spawn(tasks: &mut Tasks, handles: Handles, saved_lists: oneshot::Sender<Vec<SavedList>>) -> (Switch, Saver) {
    let ((switch, switched), (saver, requests)) = (part::switch(), Saver::channel());
    // Manifests are on disk already.
    if let (Source::Api(_), false) = (&*handles.source, handles.config.max_age.0.is_zero()) {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned();
        let file = Arc::new(StateFile { path: handles.state_dir.path().join(FILE), boot, handles });
        tasks.spawn(load::start(file.clone(), saved_lists));
        tasks.spawn(save::while_on(file, switched, requests));
    }
    (switch, saver)
}

struct StateFile {
    path: PathBuf,
    boot: String,
    handles: Handles,
}

impl StateFile {
    /// It is made anew for each use, since one daemon may run through a whole rotation of the authorities.
    fn identity(&self) -> Identity {
        let authorities = if let Source::Api(api) = &*self.handles.source { api.authorities() } else { <_>::default() };
        Identity::new(self.handles.node_name.clone(), self.boot.clone(), authorities)
    }

    fn keeps_pod_names(&self) -> bool {
        matches!(&*self.handles.source, Source::Api(api) if api.keeps_pod_names())
    }
}
