//! Feeds the cache with the objects of one kind, for ever.

use std::time::{Duration, Instant, SystemTime};

use super::watch::{Collection, Store, Update, Watcher};
use super::{Api, ApiError, WatchHealth};
use crate::cache::{Event, SavedList};
use crate::model::{Kind, Object, ObjectRef, ServiceKey};
use crate::source::Feed;
use crate::source::decode::{self, Decoded, Encoded, Scope};

/// How often to look again for a kind that the cluster does not offer.
const ABSENT_PAUSE: Duration = Duration::from_secs(300);
/// The same for one that we may not read.
pub(super) const FORBIDDEN_PAUSE: Duration = Duration::from_secs(30);

/// `only` narrows a watch of Endpoints to those of one Service.
pub(super) async fn follow(api: &Api, kind: Kind, only: Option<ServiceKey>, saved: Option<SavedList>, feed: &Feed) {
    let name = if kind == Kind::Node { Some(&*api.node_name) } else { only.as_ref().map(ServiceKey::name) };
    let collection = Collection {
        resource: kind.resource().into(),
        path: kind.path(only.as_ref().map(ServiceKey::namespace)),
        selector: name.map(|name| format!("metadata.name={name}")),
        label_selector: None,
        prefers_protobuf: decode::reads_protobuf(kind),
        is_large: matches!(kind, Kind::Service | Kind::EndpointSlice | Kind::Endpoints) && only.is_none(),
    };
    let mut watcher = Watcher::new(api, collection, Objects { api, kind, only, feed, unsent: Vec::new() });
    if let Some(SavedList { objects, version, .. }) = saved {
        watcher.start_from(objects.into_iter().map(|object| (object, None)).collect(), version);
    }
    loop {
        let server = api.servers.current();
        let pause = match watcher.follow(&server).await {
            Ok(()) => continue,
            // Before Kubernetes 1.33 there are no ServiceCIDRs, and we can do without either kind. What we have once
            // listed is kept through a refusal, like any other kind.
            Err(error @ ApiError::Status { code: code @ (403 | 404), .. })
                if matches!(kind, Kind::ServiceCidr | Kind::Endpoints) && !watcher.has_ever_listed() =>
            {
                if watcher.is_news(&error) {
                    tracing::warn!("going on without objects of kind {kind}: {error}");
                }
                watcher.store.clear_fault();
                watcher.store.update(vec![Update::ListStarted, Update::ListFinished]).await;
                if code == 404 { ABSENT_PAUSE } else { FORBIDDEN_PAUSE }
            }
            Err(error) => watcher.recover(&server, &error),
        };
        tokio::time::sleep(pause).await;
    }
}

struct Objects<'a> {
    api: &'a Api,
    kind: Kind,
    only: Option<ServiceKey>,
    feed: &'a Feed,
    /// The list for one Service deletes its Endpoints and puts them back, which must take effect together.
    unsent: Vec<Event>,
}

impl Objects<'_> {
    fn clear_fault(&self) {
        self.api.watches.lock().entry(self.kind).or_default().fault = None;
    }
}

impl Store for Objects<'_> {
    type Item = (Object, Option<SystemTime>);

    fn decode(&self, object: Encoded<'_>) -> (Self::Item, String) {
        let scope = Scope { node_name: &self.api.node_name, pod_names: self.api.keeps_pod_names };
        let Decoded { object, resource_version, triggered } = decode::decode(self.kind, object, scope);
        ((object, triggered), resource_version)
    }

    async fn update(&mut self, updates: Vec<Update<Self::Item>>) {
        let (kind, events) = (self.kind, &mut self.unsent);
        let is_unfinished = self.only.is_some() && matches!(updates.last(), Some(Update::Listed(_)));
        for update in updates {
            match (update, &self.only) {
                (Update::ListStarted, None) => events.push(Event::ListStarted(kind)),
                (Update::Listed(page), None) => events.push(Event::Listed(page.into_iter().map(|it| it.0).collect())),
                (Update::ListFinished, None) => events.push(Event::ListFinished(kind)),
                (Update::ListStarted, Some(key)) => *events = vec![Event::Delete(ObjectRef::of(kind, key))],
                (Update::Listed(page), Some(_)) => events.extend(page.into_iter().map(|it| Event::Apply(it.0))),
                (Update::ListFinished, Some(key)) => events.push(Event::EndpointsRead(key.clone())),
                (Update::Changed((object, triggered)), _) => {
                    events.extend(triggered.map(Event::Triggered));
                    events.push(Event::Apply(object));
                }
                (Update::Deleted((object, _)), _) => events.push(Event::Delete(object.id)),
                (Update::Reached(version), _) => events.push(Event::Reached(kind, version)),
            }
        }
        if !is_unfinished {
            // A closed feed ends all watchers, in `Api::run`.
            let _ = self.feed.send(std::mem::take(events)).await;
        }
    }

    fn confirm(&mut self) {
        self.api.watches.lock().insert(self.kind, WatchHealth { last_heard: Some(Instant::now()), fault: None });
    }

    fn set_fault(&mut self, fault: String) {
        self.api.watches.lock().entry(self.kind).or_default().fault = Some(fault);
    }
}

/// A watch of Endpoints ends when it is no longer needed, and so must its fault.
impl Drop for Objects<'_> {
    fn drop(&mut self) {
        self.clear_fault();
    }
}
