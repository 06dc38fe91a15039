//! Starts from a list that an earlier daemon saved, and asks the server only for the changes since.
//!
//! A watch does not say when it has sent the last of the past changes. Until that is proved, the list may be older
//! than the rules in the kernel, and so the store gets nothing.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::{MAX_EVENT, Store, Update, Watcher};
use crate::source::api::ApiError;
use crate::source::api::pages::read_more;
use crate::source::api::servers::Server;

/// A server sends a bookmark 2 s before a watch ends, at the next tick of its clock, which may be 1.25 s later. This
/// is the shortest watch that gets one.
const WATCH_SECONDS: u32 = 3;
/// For a proxy that passes on neither the events nor their end.
const PATIENCE: Duration = Duration::from_secs(5);
/// For a kind that does not change, each server's cache hears of etcd's version every 5 s.
const CACHES_AGREE: Duration = Duration::from_secs(6);
const CACHE_POLL: Duration = Duration::from_millis(500);
/// Fewer objects are listed in less time than a bookmark takes, and cost the server little.
const WORTH_WAITING: usize = 1000;

pub(super) struct Unconfirmed<T> {
    saved: Vec<T>,
    since: Vec<Update<T>>,
}

impl<S: Store> Watcher<'_, S> {
    /// `saved` is the whole collection at that resource version.
    pub fn start_from(&mut self, saved: Vec<S::Item>, version: u64) {
        self.reached(version.to_string());
        self.unconfirmed = Some(Unconfirmed { saved, since: Vec::new() });
    }

    /// Gives the store the saved list with its changes, or else drops it and asks for a new list. After an error it
    /// can be called again.
    pub(super) async fn resume(&mut self, server: &Server) -> Result<(), ApiError> {
        let Some(count) = self.unconfirmed.as_ref().map(|it| it.saved.len()) else { return Ok(()) };
        let may_wait = count >= WORTH_WAITING;
        // A server that throttles only watches would otherwise keep the daemon from ever having a list.
        let is_hopeless = self.version.is_none() || self.is_starved();
        let target = if is_hopeless { None } else { self.target(server, may_wait).await? };
        if self.newest < target && may_wait {
            tokio::time::timeout(PATIENCE, self.catch_up(server, target)).await.unwrap_or(Ok(()))?;
        }
        let has_caught_up = target.is_some() && self.newest >= target;
        let Some(Unconfirmed { saved, since }) = self.unconfirmed.take().filter(|_| has_caught_up) else {
            tracing::info!("cannot resume the watch of {}: listing them", self.collection.resource);
            self.version = None;
            return Ok(());
        };
        let changes = since.iter().filter(|update| !matches!(update, Update::Reached(_))).count();
        tracing::info!(saved = count, changes, "resumed the watch of {} from the state file", self.collection.resource);
        let list = [Update::ListStarted, Update::Listed(saved), Update::ListFinished];
        self.store.update(list.into_iter().chain(since).chain(self.newest.map(Update::Reached)).collect()).await;
        self.heard_from(server);
        Ok(())
    }

    /// The version of the server's cache. `None` if that is older than the saved list, and so can confirm nothing.
    async fn target(&self, server: &Server, may_wait: bool) -> Result<Option<u64>, ApiError> {
        let deadline = Instant::now() + if may_wait { CACHES_AGREE } else { Duration::ZERO };
        loop {
            let theirs = self.cached_version(server).await?;
            self.api.is_resuming.store(true, Relaxed);
            if theirs >= self.newest || Instant::now() >= deadline {
                return Ok(theirs.filter(|_| theirs >= self.newest));
            }
            tokio::time::sleep(CACHE_POLL).await;
        }
    }

    /// Watches until an event or a bookmark has the `target` version or a later one, or until the watch ends.
    async fn catch_up(&mut self, server: &Server, target: Option<u64>) -> Result<(), ApiError> {
        let (mut body, mut pending) = (self.open_watch(server, WATCH_SECONDS).await?, Vec::new());
        while self.newest < target && read_more(&mut body, &mut pending, MAX_EVENT).await? {
            let (updates, outcome) = self.take_events(server, &mut pending);
            if let Some(unconfirmed) = &mut self.unconfirmed {
                unconfirmed.since.extend(updates);
            }
            outcome?;
        }
        Ok(())
    }
}
