//! Lists one kind, then follows its changes, for ever.

use std::time::{Duration, Instant};

use kube::api::WatchParams;

use super::frames::{self, Frame};
use super::pages::{Pages, read_more, within};
use super::servers::{Server, Status};
use super::{Api, ApiError};
use crate::cache::Event;
use crate::model::{Kind, ObjectRef, ServiceKey};
use crate::source::{Feed, decode};

/// Bookmarks come every minute, so a watch that says nothing for longer is dead.
const SILENCE: Duration = Duration::from_secs(65);
/// etcd holds objects of up to 1.5 MiB, which grow as JSON.
const MAX_EVENT: usize = 16 << 20;
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How often to look again for a kind that the cluster does not offer.
const ABSENT_PAUSE: Duration = Duration::from_secs(300);
/// The same for one that we may not read.
const FORBIDDEN_PAUSE: Duration = Duration::from_secs(30);

pub(super) struct Watcher<'a> {
    api: &'a Api,
    kind: Kind,
    /// Narrows a watch of Endpoints to those of one Service.
    only: Option<ServiceKey>,
    feed: &'a Feed,
    /// Where the watch resumes. `None` asks for a list.
    version: Option<String>,
    /// The last version that we had, once a list has succeeded. It outlives `version`.
    newest: Option<u64>,
    /// Watches in a row that were given up because they said nothing.
    silences: u32,
    /// Failures since the server last gave us something.
    failures: u32,
    last_error: Option<String>,
}

impl<'a> Watcher<'a> {
    pub fn new(api: &'a Api, kind: Kind, only: Option<ServiceKey>, feed: &'a Feed) -> Self {
        Self { api, kind, only, feed, version: None, newest: None, silences: 0, failures: 0, last_error: None }
    }

    pub async fn run(mut self) {
        loop {
            let server = self.api.servers.current();
            let pause = match self.follow(&server).await {
                Ok(()) => continue,
                Err(ApiError::Status { code: 410, .. }) => {
                    tracing::info!("the watch of {} is too far behind: listing them again", self.kind.resource());
                    self.version = None;
                    self.failures += 1;
                    self.pause()
                }
                // Where etcd sends no progress, a healthy watch of a kind that does not change is silent too.
                Err(error @ ApiError::Silent(SILENCE)) if self.failures == 0 => {
                    tracing::info!("watching {} anew: {error}", self.kind.resource());
                    self.api.servers.failed(&server);
                    self.failures += 1;
                    self.silences += 1;
                    self.pause()
                }
                // Before Kubernetes 1.33 there are no ServiceCIDRs, and we can do without either kind. What we have
                // once listed is kept through a refusal, like any other kind.
                Err(error @ ApiError::Status { code: code @ (403 | 404), .. })
                    if matches!(self.kind, Kind::ServiceCidr | Kind::Endpoints) && self.newest.is_none() =>
                {
                    if self.is_news(&error) {
                        tracing::warn!("going on without objects of kind {}: {error}", self.kind);
                    }
                    self.set_fault(None);
                    self.send(vec![self.start_of_list(), self.end_of_list()]).await;
                    if code == 404 { ABSENT_PAUSE } else { FORBIDDEN_PAUSE }
                }
                Err(error) => {
                    if self.is_news(&error) {
                        tracing::warn!(
                            "cannot follow {} at {}, trying again: {error}",
                            self.kind.resource(),
                            server.url
                        );
                    }
                    self.set_fault(self.last_error.clone());
                    if error.is_transient() {
                        self.api.servers.failed(&server);
                    }
                    self.failures += 1;
                    // With every server gone, etcd may come back from a backup, where our version means another thing.
                    if self.failures as usize > self.api.servers.count() {
                        self.version = None;
                    }
                    self.pause()
                }
            };
            tokio::time::sleep(pause).await;
        }
    }

    /// Doubles with each round of failures, and is random, so that the nodes of a cluster do not return together.
    fn pause(&self) -> Duration {
        let rounds = self.failures.saturating_sub(1) / self.api.servers.count() as u32;
        FIRST_PAUSE.saturating_mul(1 << rounds.min(16)).min(LONGEST_PAUSE).mul_f64(rand::random_range(0.25..1.0))
    }

    fn is_news(&mut self, error: &ApiError) -> bool {
        let error = Some(error.to_string());
        std::mem::replace(&mut self.last_error, error.clone()) != error
    }

    fn set_fault(&self, fault: Option<String>) {
        self.api.watches.lock().entry(self.kind).or_default().fault = fault;
    }

    fn heard_from(&mut self, server: &Server) {
        self.api.watches.lock().insert(self.kind, super::WatchHealth { last_heard: Some(Instant::now()), fault: None });
        if self.last_error.take().is_some() {
            tracing::info!("following {} again, at {}", self.kind.resource(), server.url);
        }
    }

    async fn follow(&mut self, server: &Server) -> Result<(), ApiError> {
        if self.failures > 0 && self.went_backwards(server).await? {
            tracing::warn!("the resource version of {} went backwards: listing them again", self.kind.resource());
            self.version = None;
        }
        if self.silences > 0 && !self.has_missed_changes(server).await? {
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
            tracing::warn!("cannot follow {} at {}: {fault}", self.kind.resource(), server.url);
            self.set_fault(Some(fault.into()));
        }
        self.watch(server).await
    }

    /// Asks the cache that feeds watches for its version, with a list that no object is in.
    async fn has_missed_changes(&self, server: &Server) -> Result<bool, ApiError> {
        let mut pages = self.cached_pages(server);
        pages.params.field_selector = Some("metadata.name=-".into());
        while pages.next(|_| ()).await?.is_some() {}
        Ok(pages.version.parse().is_ok_and(|theirs: u64| Some(theirs) > self.newest))
    }

    /// A server accepts a watch from a version that it has not reached, and then says nothing.
    async fn went_backwards(&self, server: &Server) -> Result<bool, ApiError> {
        let Some(Ok(ours)) = self.version.as_deref().map(str::parse::<u64>) else { return Ok(false) };
        Ok(self.latest_version(server).await?.is_some_and(|theirs| theirs < ours))
    }

    /// It comes from etcd, so a server that is cut off from that fails here.
    async fn latest_version(&self, server: &Server) -> Result<Option<u64>, ApiError> {
        let mut pages = self.pages(server);
        pages.params.limit = Some(1);
        pages.next(|_| ()).await?;
        Ok(pages.version.parse().ok())
    }

    fn pages<'s>(&self, server: &'s Server) -> Pages<'s> {
        let mut pages = Pages::new(server, &self.path(), self.selector());
        pages.prefers_protobuf = decode::reads_protobuf(self.kind);
        pages
    }

    fn cached_pages<'s>(&self, server: &'s Server) -> Pages<'s> {
        let mut pages = self.pages(server);
        (pages.params.resource_version, pages.params.limit) = (Some("0".into()), None);
        pages
    }

    /// The large kinds come from the server's cache, since etcd cannot list them for thousands of nodes at once. If
    /// that cache proves older than what we have seen, they come from etcd after all.
    async fn list(&mut self, server: &Server) -> Result<(), ApiError> {
        let mut events = vec![self.start_of_list()];
        let mut from_cache = decode::reads_protobuf(self.kind) && self.latest_version(server).await?.is_some();
        let mut pages = if from_cache { self.cached_pages(server) } else { self.pages(server) };
        while let Some(page) =
            pages.next(|object| decode::decode(self.kind, object, &self.api.node_name).object).await?
        {
            if from_cache && pages.version.parse().is_ok_and(|theirs: u64| Some(theirs) < self.newest) {
                from_cache = false;
                (events, pages) = (vec![self.start_of_list()], self.pages(server));
                continue;
            }
            if self.only.is_some() {
                events.extend(page.into_iter().map(Event::Apply));
            } else {
                events.push(Event::Listed(page));
                self.send(std::mem::take(&mut events)).await;
            }
        }
        events.push(self.end_of_list());
        self.send(events).await;
        self.reached(pages.version);
        Ok(())
    }

    fn reached(&mut self, version: String) {
        self.newest = Some(version.parse().unwrap_or_default());
        self.version = Some(version);
    }

    fn start_of_list(&self) -> Event {
        self.only.as_ref().map_or(Event::ListStarted(self.kind), |key| Event::Delete(ObjectRef::of(self.kind, key)))
    }

    fn end_of_list(&self) -> Event {
        self.only.clone().map_or(Event::ListFinished(self.kind), Event::EndpointsRead)
    }

    async fn watch(&mut self, server: &Server) -> Result<(), ApiError> {
        let params = WatchParams {
            field_selector: self.selector(),
            timeout: Some(rand::random_range(200..290)),
            ..WatchParams::default()
        };
        let request = kube::core::Request::new(self.path()).watch(&params, self.version.as_deref().unwrap_or("0"));
        let mut body = within(SILENCE, server.send(request, decode::reads_protobuf(self.kind))).await?;
        if self.silences == 0 {
            self.heard_from(server);
        }
        let started = Instant::now();
        let mut pending = Vec::new();
        let outcome = async {
            loop {
                if !within(SILENCE, read_more(&mut body, &mut pending, MAX_EVENT)).await? {
                    return Ok(());
                }
                let mut unread = &pending[..];
                self.deliver(&mut unread).await?;
                if unread.len() < pending.len() {
                    self.silences = 0;
                    self.heard_from(server);
                    pending.drain(..pending.len() - unread.len());
                }
            }
        };
        let outcome = outcome.await;
        if started.elapsed() > LONGEST_PAUSE {
            self.failures = 0;
        } else if outcome.is_ok() {
            // Something that ends each watch at once must not make us spin.
            return Err(ApiError::Transport("the watch ended early".into()));
        }
        outcome
    }

    /// Hands on the whole events in `input`, up to the first that is an error.
    async fn deliver(&mut self, input: &mut &[u8]) -> Result<(), ApiError> {
        let mut events = Vec::new();
        let outcome = std::iter::from_fn(|| frames::next(input).transpose()).try_for_each(|frame| {
            // Resuming would meet the same event again.
            let Frame { change, object } = frame.inspect_err(|_| self.version = None)?;
            if change == b"ERROR" {
                let Status { code, message } = Status::of(object).unwrap_or_default();
                return Err(ApiError::Status { code, message });
            }
            let decoded = decode::decode(self.kind, object, &self.api.node_name);
            match change {
                b"ADDED" | b"MODIFIED" => {
                    events.extend(decoded.triggered.map(Event::Triggered));
                    events.push(Event::Apply(decoded.object));
                }
                b"DELETED" => events.push(Event::Delete(decoded.object.id)),
                _ => {}
            }
            if !decoded.resource_version.is_empty() {
                self.reached(decoded.resource_version);
            }
            self.failures = 0;
            Ok(())
        });
        if !events.is_empty() {
            self.send(events).await;
        }
        outcome
    }

    fn path(&self) -> String {
        self.kind.path(self.only.as_ref().map(ServiceKey::namespace))
    }

    fn selector(&self) -> Option<String> {
        let name = if self.kind == Kind::Node { &self.api.node_name } else { self.only.as_ref()?.name() };
        Some(format!("metadata.name={name}"))
    }

    async fn send(&self, events: Vec<Event>) {
        // A closed feed ends all watchers, in `Api::run`.
        let _ = self.feed.send(events).await;
    }
}

/// A watch of Endpoints ends when it is no longer needed, and so must its fault.
impl Drop for Watcher<'_> {
    fn drop(&mut self) {
        self.set_fault(None);
    }
}
