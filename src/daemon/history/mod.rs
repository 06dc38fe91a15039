//! The part that records what changes on this node, for `portolan history`.

mod node;
mod services;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use jiff::Timestamp;
use portolan_common::source::Source;

use self::node::{Observer, Snapshot};
use crate::admin::history::{self, Entry, Kind};
use crate::daemon::part::Tasks;
use crate::daemon::state::{Journal, Published, Record};
use crate::daemon::state_dir::StateDir;

/// How often the daemon's state is compared with what it was.
const TICK: Duration = Duration::from_millis(250);
/// The writer rests this long after a write, so that it does not compete with the proxy thread for each change.
const REST: Duration = Duration::from_millis(100);

/// Starts the thread that writes.
pub fn open(state_dir: StateDir) -> std::io::Result<Journal> {
    let (journal, records, lost) = Journal::channel();
    std::thread::Builder::new().name("history".into()).spawn(move || write(state_dir.path(), &records, &lost))?;
    Ok(journal)
}

pub fn spawn(tasks: &mut Tasks, journal: Journal, published: Published, source: Arc<Source>) {
    let (hash, pid) = (published.config.get().hash(), std::process::id());
    let version = env!("CARGO_PKG_VERSION");
    journal.record(Kind::Daemon, None, format!("Portolan {version} starts as pid {pid}, with the settings {hash}"));
    tasks.spawn(async move {
        let (mut observer, mut leadership) = (Observer::new(published.config.get(), pid), published.leadership.clone());
        loop {
            for (kind, service, text) in
                observer.observe(Snapshot::of(&published, &source), tokio::time::Instant::now())
            {
                journal.record(kind, service, text);
            }
            // A step of a handover may last a millisecond.
            let _ = tokio::time::timeout(TICK, leadership.changed()).await;
        }
    });
}

fn write(state_dir: &Path, records: &Receiver<Record>, lost: &AtomicU64) {
    let mut is_failing = false;
    while let Ok(first) = records.recv() {
        let batch: Vec<_> = std::iter::once(first).chain(records.try_iter()).collect();
        let mut entries = Vec::new();
        for record in &batch {
            match record {
                Record::Entry(entry) => entries.push(entry.clone()),
                Record::Services(time, changes) => {
                    entries.extend(changes.iter().flat_map(|it| services::entries(*time, it)))
                }
                Record::Flush(_) => {}
            }
        }
        if let count @ 1.. = lost.swap(0, Relaxed) {
            let text = format!("{count} change(s) came too fast to be recorded");
            entries.push(Entry { time: Timestamp::now(), kind: Kind::Daemon, service: None, text });
        }
        let outcome = history::append(state_dir, &entries);
        if let (Err(error), false) = (&outcome, is_failing) {
            tracing::warn!("cannot record the history in {state_dir:?}: {error}");
        }
        is_failing = outcome.is_err();
        drop(batch);
        std::thread::sleep(REST);
    }
}
