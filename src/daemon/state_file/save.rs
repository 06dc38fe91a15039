//! When the state file is saved. That takes a thread of its own, since a disk may hang.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;
use portolan_common::state_file;
use tokio::sync::{mpsc as async_mpsc, oneshot, watch};
use tokio::time::{Instant, timeout_at};

use super::{Handles, StateFile};
use crate::daemon::part::Switched;
use crate::daemon::state::{StateFileState, unix_time};

const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
/// A large cluster is saved less often, so that constant churn does not wear out the node's disk.
const BYTES_PER_SECOND: u64 = 256 << 10;
/// A quiet cluster is saved again this often, so that its file does not grow too old.
const REFRESH: Duration = Duration::from_secs(600);
const AFTER_FAILURE: Duration = Duration::from_secs(10);
/// How long an exit or a handover waits for the last save. If that takes longer, the file before it stays.
const LAST_SAVE: Duration = Duration::from_secs(1);

/// It is told when the save has ended, well or not.
type Request = oneshot::Sender<()>;

/// Has the file saved out of turn.
pub struct Saver(async_mpsc::Sender<Request>);

impl Saver {
    pub(super) fn channel() -> (Self, async_mpsc::Receiver<Request>) {
        let (sender, requests) = async_mpsc::channel(1);
        (Self(sender), requests)
    }

    pub async fn save(&self) -> anyhow::Result<()> {
        let (done, saved) = oneshot::channel();
        self.0.send(done).await.ok().context("the state file is switched off")?;
        saved.await.context("this daemon no longer saves the state file")
    }
}

enum Command {
    Save(Request),
    Stop,
}

pub async fn while_on(
    file: Arc<StateFile>,
    mut switched: Switched,
    mut requests: async_mpsc::Receiver<Request>,
) -> anyhow::Result<()> {
    loop {
        let ((thread, commands), (saving, saving_since)) = (mpsc::channel(), watch::channel(None));
        let file = file.clone();
        let save = move || keep_saving(&file, &commands, &saving);
        let work = async {
            std::thread::Builder::new().name("state-file".into()).spawn(save)?;
            while let Some(request) = requests.recv().await {
                // One at a time, so that nothing piles up before a disk that hangs.
                let (done, saved) = oneshot::channel();
                let _ = thread.send(Command::Save(done));
                let _ = saved.await.map(|()| request.send(()));
            }
            Ok(())
        };
        let _stopping = switched.while_on(work).await?;
        let _ = thread.send(Command::Stop);
        last_save(saving_since).await;
    }
}

/// Waits until the thread ends. A disk that hangs gets no more time than it has had already.
async fn last_save(mut saving_since: watch::Receiver<Option<Instant>>) {
    let deadline = saving_since.borrow().unwrap_or_else(Instant::now) + LAST_SAVE;
    let _ = timeout_at(deadline, saving_since.wait_for(|_| false)).await;
}

fn keep_saving(file: &StateFile, commands: &mpsc::Receiver<Command>, saving_since: &watch::Sender<Option<Instant>>) {
    let StateFile { path, handles: Handles { source, view, state, reconciler, .. }, .. } = file;
    let (mut saved, mut saved_at) = (Weak::new(), Instant::now());
    let mut pause = SHORTEST_INTERVAL;
    loop {
        let command = commands.recv_timeout(pause);
        let view = Arc::clone(&view.load());
        let is_due = command.is_ok() || saved.as_ptr() != Arc::as_ptr(&view) || saved_at.elapsed() > REFRESH;
        pause = SHORTEST_INTERVAL;
        if view.is_live() && is_due {
            saving_since.send_replace(Some(Instant::now()));
            let current_at = unix_time().saturating_sub(source.health().age.unwrap_or_default().as_secs());
            let Some(checkpoint) = reconciler.checkpoint() else { return };
            let pod_names = file.keeps_pod_names();
            let fault = match state_file::save_checkpoint(path, &file.identity(), &checkpoint, pod_names, current_at) {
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
        match command {
            Ok(Command::Save(request)) => drop(request.send(())),
            Err(RecvTimeoutError::Timeout) => {}
            Ok(Command::Stop) | Err(RecvTimeoutError::Disconnected) => return,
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
