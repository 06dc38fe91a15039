//! The part that decides when the state file is written, and when it is served.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fs, io};

use portolan_common::cache::SharedView;
use portolan_common::source::Source;
use portolan_common::state_file::{self, Identity, StateError};
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use crate::daemon::part::{self, Switch, Switched, Tasks};
use crate::daemon::state::{CacheState, Publisher, StateFileState, Subscriber, unix_time};
use crate::daemon::state_dir::StateDir;
use crate::daemon::sync;

const FILE: &str = "cluster.state";
/// A live view is always better, and usually comes sooner than this.
const WAIT_FOR_LIVE: Duration = Duration::from_secs(2);
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
/// A large cluster is saved less often, so that constant churn does not wear out the node's disk.
const BYTES_PER_SECOND: u64 = 256 << 10;
/// A quiet cluster is saved again this often, so that its file does not grow too old.
const REFRESH: Duration = Duration::from_secs(600);
const AFTER_FAILURE: Duration = Duration::from_secs(10);
/// How long an exit or a handover waits for the last save. If that takes longer, the file before it stays.
const LAST_SAVE: Duration = Duration::from_secs(1);
const READ_RETRY: Duration = Duration::from_secs(1);

pub struct Handles {
    pub node_name: String,
    /// Zero switches the file off.
    pub max_age: Duration,
    pub state_dir: StateDir,
    pub source: Arc<Source>,
    pub view: SharedView,
    pub cache: Subscriber<CacheState>,
    pub reconciler: sync::Handle,
    pub state: Publisher<StateFileState>,
}

/// The switch is for saving. Switching it off saves once more.
pub fn spawn(tasks: &mut Tasks, handles: Handles) -> Switch {
    let (switch, switched) = part::switch();
    // Manifests are on disk already.
    if let (Source::Api(_), false) = (&*handles.source, handles.max_age.is_zero()) {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned();
        let file = Arc::new(StateFile { path: handles.state_dir.path().join(FILE), boot, handles });
        tasks.spawn(restore_if_late(file.clone()));
        tasks.spawn(save_while_on(file, switched));
    }
    switch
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
}

/// Learns the API servers from the state file at once, and serves its view if no live one comes in time.
async fn restore_if_late(file: Arc<StateFile>) -> anyhow::Result<()> {
    let Handles { source, cache, reconciler, .. } = &file.handles;
    let deadline = Instant::now() + WAIT_FOR_LIVE;
    let Some(header) = read(&file, state_file::check_as).await? else { return Ok(()) };
    if let (Source::Api(api), false) = (&**source, cache.read(|cache| cache.live)) {
        api.learn_servers(&header.api_servers);
    }
    if timeout_at(deadline, cache.wait_for(|cache| cache.live)).await.is_err()
        && let Some((header, view)) = read(&file, state_file::load_as).await?
    {
        reconciler.restore(view, header.current_at);
    }
    Ok(())
}

/// An error of the disk says nothing of the file, so it is read again until that works or a live view has come.
async fn read<T: Send + 'static>(
    file: &Arc<StateFile>,
    read: fn(&Path, &Identity, u64, Duration) -> Result<T, StateError>,
) -> anyhow::Result<Option<T>> {
    let Handles { cache, state, .. } = &file.handles;
    let mut fault = None;
    let found = loop {
        let own = file.clone();
        let work = move || usable(&own.path, read(&own.path, &own.identity(), unix_time(), own.handles.max_age));
        let error = match tokio::task::spawn_blocking(work).await? {
            Ok(found) => break found,
            Err(error) => format!("cannot read the state file {:?}: {error}", file.path),
        };
        if fault.as_ref() != Some(&error) {
            tracing::warn!("{error}; trying again");
            state.set(StateFileState { fault: Some(fault.insert(error).clone()) });
        }
        if timeout(READ_RETRY, cache.wait_for(|cache| cache.live)).await.is_ok() {
            break None;
        }
    };
    state.update(|state| drop(state.fault.take_if(|shown| fault.as_ref() == Some(shown))));
    Ok(found)
}

fn usable<T>(path: &Path, outcome: Result<T, StateError>) -> io::Result<Option<T>> {
    match outcome {
        Ok(found) => return Ok(Some(found)),
        Err(StateError::Io(error)) if error.kind() == io::ErrorKind::NotFound => {}
        Err(StateError::Io(error)) => return Err(error),
        Err(error) => {
            let aside = path.with_extension("rejected");
            tracing::warn!("setting the state file aside as {aside:?}: {error}");
            let _ = fs::rename(path, aside);
        }
    }
    Ok(None)
}

/// Saves the published view, on a thread of its own.
async fn save_while_on(file: Arc<StateFile>, mut switched: Switched) -> anyhow::Result<()> {
    loop {
        let ((stop, stopping), (saving, saving_since)) = (mpsc::channel(), watch::channel(None));
        let file = file.clone();
        let save = move || keep_saving(&file, &stopping, &saving);
        let start = async { Ok(std::thread::Builder::new().name("state-file".into()).spawn(save).map(drop)?) };
        let _stopping = switched.while_on(start).await?;
        let _ = stop.send(());
        last_save(saving_since).await;
    }
}

/// Waits until the thread ends. A disk that hangs gets no more time than it has had already.
async fn last_save(mut saving_since: watch::Receiver<Option<Instant>>) {
    let deadline = saving_since.borrow().unwrap_or_else(Instant::now) + LAST_SAVE;
    let _ = timeout_at(deadline, saving_since.wait_for(|_| false)).await;
}

fn keep_saving(file: &StateFile, stopping: &mpsc::Receiver<()>, saving_since: &watch::Sender<Option<Instant>>) {
    let StateFile { path, handles: Handles { source, view, state, .. }, .. } = file;
    let (mut saved, mut saved_at) = (Weak::new(), Instant::now());
    let mut pause = SHORTEST_INTERVAL;
    loop {
        let last = stopping.recv_timeout(pause) != Err(RecvTimeoutError::Timeout);
        let view = Arc::clone(&view.load());
        pause = SHORTEST_INTERVAL;
        if view.is_live() && (last || saved.as_ptr() != Arc::as_ptr(&view) || saved_at.elapsed() > REFRESH) {
            saving_since.send_replace(Some(Instant::now()));
            let current_at = unix_time().saturating_sub(source.health().age.unwrap_or_default().as_secs());
            let fault = match state_file::save_as(path, &file.identity(), &view, current_at) {
                Ok(size) => {
                    (saved, saved_at) = (Arc::downgrade(&view), Instant::now());
                    pause = pause.max(Duration::from_secs(size / BYTES_PER_SECOND));
                    None
                }
                Err(error) => {
                    pause = AFTER_FAILURE;
                    Some(format!("cannot write the state file {path:?}: {error}"))
                }
            };
            saving_since.send_replace(None);
            if state.set(StateFileState { fault: fault.clone() }) {
                fault.inspect(|fault| tracing::warn!("{fault}; serving goes on"));
            }
        }
        if last {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_exit_waits_a_second_at_most_and_not_at_all_for_a_disk_that_has_long_hung() {
        // In milliseconds: how long a save has been under way, when the thread ends, and how long the exit waits.
        for (under_way, ends, waited) in
            [(None, 200, 200), (None, 9000, 1000), (Some(300), 9000, 700), (Some(5000), 9000, 0)]
        {
            let (saving, saving_since) = watch::channel(under_way.map(|_| Instant::now()));
            sleep(Duration::from_millis(under_way.unwrap_or(0))).await;
            tokio::spawn(async move {
                sleep(Duration::from_millis(ends)).await;
                drop(saving);
            });
            let asked = Instant::now();
            last_save(saving_since).await;
            assert_eq!(asked.elapsed().as_millis(), waited);
        }
    }
}
