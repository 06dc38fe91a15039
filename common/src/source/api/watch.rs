//! Lists one collection of objects, then follows its changes.

mod resume;

use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::api::WatchParams;
use kube::client::Body;

use self::resume::Unconfirmed;
use super::frames::{self, Frame};
use super::pages::{Pages, read_more, within};
use super::retry::{self, LONGEST_PAUSE};
use super::servers::{Server, Status};
use super::{Api, ApiError};
use crate::source::decode::Encoded;

/// Bookmarks come every minute, so a watch that says nothing for longer is dead.
const SILENCE: Duration = Duration::from_secs(65);
/// etcd holds objects of up to 1.5 MiB, which grow as JSON.
const MAX_EVENT: usize = 16 << 20;
/// A server that says 429 this often in a row is left for the next.
const MAX_THROTTLES: u32 = 3;

/// Which objects to ask for, and how.
#[derive(Clone)]
pub(super) struct Collection {
    /// Names them in the log.
    pub resource: String,
    pub path: String,
    /// By field.
    pub selector: Option<String>,
    pub label_selector: Option<String>,
    pub prefers_protobuf: bool,
    /// It is listed from the server's cache, since etcd cannot list it for thousands of nodes at once.
    pub is_large: bool,
}

impl Collection {
    /// All objects at `path`, as JSON.
    pub fn json(resource: &str, path: &str) -> Self {
        let (resource, path) = (resource.into(), path.into());
        Self { resource, path, selector: None, label_selector: None, prefers_protobuf: false, is_large: false }
    }
}

pub(super) enum Update<T> {
    /// It voids the pages of a list that has not finished.
    ListStarted,
    Listed(Vec<T>),
    ListFinished,
    Changed(T),
    Deleted(T),
    /// The updates up to here make the collection what it was at this resource version.
    Reached(u64),
}

/// Takes what a [`Watcher`] reads.
pub(super) trait Store {
    type Item;

    /// Gives the object's resource version too.
    fn decode(&self, object: Encoded<'_>) -> (Self::Item, String);

    async fn update(&mut self, updates: Vec<Update<Self::Item>>);

    /// The server has shown that what the store has is current.
    fn confirm(&mut self) {}

    fn set_fault(&mut self, _fault: String) {}
}

pub(super) struct Watcher<'a, S: Store> {
    api: &'a Api,
    collection: Collection,
    pub store: S,
    /// Where the watch resumes. `None` asks for a list.
    version: Option<String>,
    /// The last version that we had, once a list has succeeded. It outlives `version`.
    newest: Option<u64>,
    /// Watches in a row that were given up because they said nothing.
    silences: u32,
    /// Failures since the server last gave us something.
    failures: u32,
    /// The same for status 429, which casts no doubt on `version`.
    throttles: u32,
    last_error: Option<String>,
    unconfirmed: Option<Unconfirmed<S::Item>>,
}

impl<'a, S: Store> Watcher<'a, S> {
    pub fn new(api: &'a Api, collection: Collection, store: S) -> Self {
        let (version, newest, last_error, unconfirmed) = Default::default();
        let (silences, failures, throttles) = (0, 0, 0);
        Self { api, collection, store, version, newest, silences, failures, throttles, last_error, unconfirmed }
    }

    pub fn has_ever_listed(&self) -> bool {
        self.newest.is_some()
    }

    /// Whether the server has said 429 too often for a passing thing.
    pub fn is_starved(&self) -> bool {
        self.throttles >= MAX_THROTTLES
    }

    /// Prepares the next [`Watcher::follow`] after this one failed, and says how long to wait before it.
    pub fn recover(&mut self, server: &Arc<Server>, error: &ApiError) -> Duration {
        let servers = &self.api.servers;
        match error {
            ApiError::Status { code: 410, .. } => {
                tracing::info!("the watch of {} is too far behind: listing them again", self.collection.resource);
                self.version = None;
                self.failures += 1;
            }
            ApiError::Status { code: 429, .. } => {
                self.report(server, error);
                self.throttles += 1;
                if self.throttles.is_multiple_of(MAX_THROTTLES) {
                    servers.failed(server);
                }
            }
            // Where etcd sends no progress, a healthy watch of a kind that does not change is silent too.
            ApiError::Silent(SILENCE) if self.failures == 0 => {
                tracing::info!("watching {} anew: {error}", self.collection.resource);
                servers.failed(server);
                self.failures += 1;
                self.silences += 1;
            }
            _ => {
                self.report(server, error);
                if error.is_transient() {
                    servers.failed(server);
                }
                self.failures += 1;
                // With every server gone, etcd may come back from a backup, where our version means another thing.
                if self.failures as usize > servers.count() {
                    self.version = None;
                }
            }
        }
        let rounds = (self.failures + self.throttles).saturating_sub(1) / servers.count() as u32;
        retry::pause(rounds, server.asked_to_wait(&self.collection.path))
    }

    fn report(&mut self, server: &Server, error: &ApiError) {
        if self.is_news(error) {
            tracing::warn!("cannot follow {} at {}, trying again: {error}", self.collection.resource, server.url);
        }
        self.store.set_fault(error.to_string());
    }

    pub fn is_news(&mut self, error: &ApiError) -> bool {
        let error = Some(error.to_string());
        std::mem::replace(&mut self.last_error, error.clone()) != error
    }

    fn heard_from(&mut self, server: &Server) {
        self.store.confirm();
        if self.last_error.take().is_some() {
            tracing::info!("following {} again, at {}", self.collection.resource, server.url);
        }
    }

    /// Lists if it must, and then watches until the server ends the watch.
    pub async fn follow(&mut self, server: &Server) -> Result<(), ApiError> {
        if (self.failures > 0 || self.unconfirmed.is_some()) && self.went_backwards(server).await? {
            tracing::warn!("the resource version of {} went backwards: listing them again", self.collection.resource);
            self.version = None;
        }
        self.resume(server).await?;
        if self.silences > 0 && self.cached_version(server).await? <= self.newest {
            self.silences = 0;
        }
        // One lost connection is no reason for every node to list again.
        let is_deaf = self.silences > 1;
        if is_deaf || self.version.is_none() {
            self.list(server).await?;
            self.heard_from(server);
        }
        if is_deaf {
            let fault = "watches open and deliver nothing, so changes come only by a list each minute. \
                         Does a proxy before the API server buffer responses?";
            tracing::warn!("cannot follow {} at {}: {fault}", self.collection.resource, server.url);
            self.store.set_fault(fault.into());
        }
        self.watch(server).await
    }

    /// Asks the cache that feeds watches for its version, with a list that no object is in.
    async fn cached_version(&self, server: &Server) -> Result<Option<u64>, ApiError> {
        let mut pages = self.cached_pages(server);
        pages.params.field_selector = Some("metadata.name=-".into());
        while pages.next(|_| ()).await?.is_some() {}
        Ok(pages.version.parse().ok())
    }

    /// A server accepts a watch from a version that it has not reached, and then says nothing.
    async fn went_backwards(&self, server: &Server) -> Result<bool, ApiError> {
        let Some(Ok(ours)) = self.version.as_deref().map(str::parse::<u64>) else { return Ok(false) };
        Ok(self.latest_version(server).await?.is_some_and(|theirs| theirs < ours))
    }

    /// It comes from etcd, so a server that is cut off from that fails here.
    async fn latest_version(&self, server: &Server) -> Result<Option<u64>, ApiError> {
        let mut pages = self.pages(server);
        // With a selector, etcd would go on reading until it has found one.
        (pages.params.limit, pages.params.label_selector) = (Some(1), None);
        pages.params.field_selector.take_if(|_| self.collection.is_large);
        pages.next(|_| ()).await?;
        Ok(pages.version.parse().ok())
    }

    fn pages<'s>(&self, server: &'s Server) -> Pages<'s> {
        let mut pages = Pages::new(server, &self.collection.path, self.collection.selector.clone());
        pages.params.label_selector.clone_from(&self.collection.label_selector);
        pages.prefers_protobuf = self.collection.prefers_protobuf;
        pages
    }

    fn cached_pages<'s>(&self, server: &'s Server) -> Pages<'s> {
        let mut pages = self.pages(server);
        (pages.params.resource_version, pages.params.limit) = (Some("0".into()), None);
        pages
    }

    /// If the server's cache proves older than what we have seen, a large collection comes from etcd after all.
    async fn list(&mut self, server: &Server) -> Result<(), ApiError> {
        let mut updates = vec![Update::ListStarted];
        let mut from_cache = self.collection.is_large && self.latest_version(server).await?.is_some();
        let mut pages = if from_cache { self.cached_pages(server) } else { self.pages(server) };
        while let Some(page) = pages.next(|object| self.store.decode(object).0).await? {
            if from_cache && pages.version.parse().is_ok_and(|theirs: u64| Some(theirs) < self.newest) {
                from_cache = false;
                (updates, pages) = (vec![Update::ListStarted], self.pages(server));
                continue;
            }
            updates.push(Update::Listed(page));
            self.store.update(std::mem::take(&mut updates)).await;
        }
        self.reached(pages.version);
        updates.extend([Update::ListFinished].into_iter().chain(self.newest.map(Update::Reached)));
        self.store.update(updates).await;
        Ok(())
    }

    fn reached(&mut self, version: String) {
        self.newest = Some(version.parse().unwrap_or_default());
        self.version = Some(version);
    }

    /// The server ends the watch after `seconds`.
    async fn open_watch(&self, server: &Server, seconds: u32) -> Result<Body, ApiError> {
        let params = WatchParams {
            field_selector: self.collection.selector.clone(),
            label_selector: self.collection.label_selector.clone(),
            timeout: Some(seconds),
            ..WatchParams::default()
        };
        let mut request =
            kube::core::Request::new(&self.collection.path).watch(&params, self.version.as_deref().unwrap_or("0"));
        if let Ok(request) = &mut request {
            // A proxy that compressed it would hold events back.
            request.headers_mut().insert(http::header::ACCEPT_ENCODING, http::HeaderValue::from_static("identity"));
        }
        within(SILENCE, server.send(request, self.collection.prefers_protobuf)).await
    }

    async fn watch(&mut self, server: &Server) -> Result<(), ApiError> {
        let mut body = self.open_watch(server, rand::random_range(200..290)).await?;
        if self.silences == 0 {
            self.heard_from(server);
        }
        let started = Instant::now();
        let mut pending = Vec::new();
        let outcome = async {
            while within(SILENCE, read_more(&mut body, &mut pending, MAX_EVENT)).await? {
                let (updates, outcome) = self.take_events(server, &mut pending);
                if !updates.is_empty() {
                    self.store.update(updates).await;
                    self.silences = 0;
                    self.heard_from(server);
                }
                outcome?;
            }
            Ok(())
        };
        let outcome = outcome.await;
        if started.elapsed() > LONGEST_PAUSE {
            (self.failures, self.throttles) = (0, 0);
        } else if outcome.is_ok() {
            // Something that ends each watch at once must not make us spin.
            return Err(ApiError::Transport("the watch ended early".into()));
        }
        outcome
    }

    /// Takes the whole events off `pending`, up to the first that is an error.
    fn take_events(&mut self, server: &Server, pending: &mut Vec<u8>) -> (Vec<Update<S::Item>>, Result<(), ApiError>) {
        let (mut updates, mut unread, mut has_read) = (Vec::new(), &pending[..], false);
        let outcome = std::iter::from_fn(|| frames::next(&mut unread).transpose()).try_for_each(|frame| {
            // Resuming would meet the same event again.
            let Frame { change, object } = frame.inspect_err(|_| self.version = None)?;
            if change == b"ERROR" {
                return Err(server.refused(&self.collection.path, Status::of(object).unwrap_or_default(), None));
            }
            let (item, version) = self.store.decode(object);
            match change {
                b"ADDED" | b"MODIFIED" => updates.push(Update::Changed(item)),
                b"DELETED" => updates.push(Update::Deleted(item)),
                _ => {}
            }
            if !version.is_empty() {
                self.reached(version);
            }
            (self.failures, self.throttles, has_read) = (0, 0, true);
            Ok(())
        });
        pending.drain(..pending.len() - unread.len());
        updates.extend(self.newest.filter(|_| has_read).map(Update::Reached));
        (updates, outcome)
    }
}
