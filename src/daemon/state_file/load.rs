//! What a starting daemon takes from the state file: the API servers, the lists to resume from, and a view to serve.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use portolan_common::cache::SavedList;
use portolan_common::source::Source;
use portolan_common::state_file::{self, Identity, StateError};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout, timeout_at};

use super::{Handles, StateFile};
use crate::admin::{self, Request};
use crate::daemon::state::{StateFileState, unix_time};

/// A live view is always better, and usually comes sooner than this.
const WAIT_FOR_LIVE: Duration = Duration::from_secs(2);
/// The same while a predecessor serves the node, so that nothing is lost by waiting.
const SUCCESSORS_WAIT_FOR_LIVE: Duration = Duration::from_secs(8);
/// How much longer a server gets that has answered, and has only to confirm a resumed watch.
const WAIT_FOR_BOOKMARK: Duration = Duration::from_secs(2);
/// For the predecessor to save the file. Without that, the watches resume from its last save.
const PREDECESSORS_SAVE: Duration = Duration::from_secs(3);
/// A disk that takes longer to give the lists must not keep the daemon from the API server.
const LISTS_READ: Duration = Duration::from_secs(3);
const READ_RETRY: Duration = Duration::from_secs(1);

pub async fn start(file: Arc<StateFile>, saved_lists: oneshot::Sender<Vec<SavedList>>) -> anyhow::Result<()> {
    let has_predecessor = admin::has_leader(file.handles.state_dir.path());
    let resume = async {
        if file.handles.config.resume_watches {
            let _ = saved_lists.send(lists(&file, has_predecessor).await.unwrap_or_default());
        } else {
            drop(saved_lists);
        }
    };
    let patience = if has_predecessor { SUCCESSORS_WAIT_FOR_LIVE } else { WAIT_FOR_LIVE };
    tokio::join!(resume, restore_if_late(&file, patience)).1
}

/// A file that is damaged or cannot be read is for [`restore_if_late`] to report.
async fn lists(file: &Arc<StateFile>, has_predecessor: bool) -> Option<Vec<SavedList>> {
    if has_predecessor {
        let state_dir = file.handles.state_dir.clone();
        let ask = move || admin::ask::<()>(state_dir.path(), &Request::SaveState);
        // An earlier release does not know the request.
        let _ = timeout(PREDECESSORS_SAVE, spawn_blocking(ask)).await;
    }
    let file = file.clone();
    let load = move || {
        let max_age = file.handles.config.max_age.0;
        state_file::load_lists(&file.path, &file.identity(), unix_time(), max_age, file.keeps_pod_names())
    };
    let cause = match timeout(LISTS_READ, spawn_blocking(load)).await {
        Ok(Ok(Ok(Some(lists)))) => return Some(lists),
        Ok(Ok(Ok(None))) => "it has no lists that this release and its settings read in the same way",
        Ok(Ok(Err(StateError::TooOld(_)))) => "it is too old for that",
        Err(_) => "reading it takes too long",
        Ok(_) => return None,
    };
    tracing::info!("no watch resumes from the state file: {cause}");
    None
}

/// Learns the API servers from the state file at once, and serves its view if no live one comes in time.
async fn restore_if_late(file: &Arc<StateFile>, patience: Duration) -> anyhow::Result<()> {
    let Handles { source, cache, reconciler, .. } = &file.handles;
    let deadline = Instant::now() + patience;
    let Some(header) = read(file, state_file::check_as).await? else { return Ok(()) };
    if let (Source::Api(api), false) = (&**source, cache.read(|cache| cache.live)) {
        api.learn_servers(&header.api_servers);
    }
    let is_late = async |deadline| timeout_at(deadline, cache.wait_for(|cache| cache.live)).await.is_err();
    let is_resuming = || matches!(&**source, Source::Api(api) if api.has_begun_to_resume());
    if is_late(deadline).await
        && (!is_resuming() || is_late(deadline + WAIT_FOR_BOOKMARK).await)
        && let Some((header, view)) = read(file, state_file::load_as).await?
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
        let work =
            move || usable(&own.path, read(&own.path, &own.identity(), unix_time(), own.handles.config.max_age.0));
        let error = match spawn_blocking(work).await? {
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
