//! Watches the Endpoints of Services that have no slice: one watch for each while they are few, and one for the
//! whole cluster once they are many.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{AbortHandle, Abortable, BoxFuture, abortable};
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::Instant;

use super::{Api, objects};
use crate::cache::{Event, Request};
use crate::model::{Kind, ObjectRef, ServiceKey};
use crate::source::Feed;

/// The API server pays for each watch once for every node.
const MAX_WATCHES: usize = 16;
/// Every new Service lacks a slice for a moment. That alone must not make all nodes start a watch.
const GRACE: Duration = Duration::from_millis(1500);

struct Watches<'a> {
    api: &'a Api,
    feed: &'a Feed,
    running: FuturesUnordered<Abortable<BoxFuture<'a, ()>>>,
    /// Each has a watch of its own, unless `whole_cluster` is watched.
    wanted: BTreeMap<ServiceKey, Option<AbortHandle>>,
    whole_cluster: Option<AbortHandle>,
}

pub(super) async fn follow(api: &Api, feed: &Feed, mut requests: UnboundedReceiver<Request>) {
    let mut watches =
        Watches { api, feed, running: FuturesUnordered::new(), wanted: BTreeMap::new(), whole_cluster: None };
    let mut in_grace = BTreeMap::<ServiceKey, Instant>::new();
    let mut received = Vec::new();
    let mut outbox = Vec::new();
    loop {
        let next_due = in_grace.values().min().copied();
        tokio::select! {
            count = requests.recv_many(&mut received, usize::MAX) => if count == 0 { return },
            () = tokio::time::sleep_until(next_due.unwrap_or_else(Instant::now)), if next_due.is_some() => {}
            Some(_) = watches.running.next() => {}
        }
        let now = Instant::now();
        for request in received.drain(..) {
            match request {
                Request::WatchEndpoints { service, urgent } => {
                    in_grace.insert(service, if urgent { now } else { now + GRACE });
                }
                Request::UnwatchEndpoints(service) => {
                    in_grace.remove(&service);
                    outbox.extend(watches.remove(&service));
                }
            }
        }
        watches.wanted.extend(in_grace.extract_if(.., |_, due| *due <= now).map(|(service, _)| (service, None)));
        outbox.extend(watches.settle());
        if !outbox.is_empty() {
            // The watches go on meanwhile, since one of them may be first in the feed's queue. Ours is polled before
            // them, so that a new watch's first event cannot overtake the end of the old one.
            let others = async {
                while watches.running.next().await.is_some() {}
                std::future::pending::<()>().await
            };
            tokio::select! {
                biased;
                _ = feed.send(std::mem::take(&mut outbox)) => {}
                () = others => {}
            }
        }
    }
}

impl Watches<'_> {
    fn remove(&mut self, service: &ServiceKey) -> Option<Event> {
        self.wanted.remove(service)??.abort();
        Some(Event::Delete(ObjectRef::of(Kind::Endpoints, service)))
    }

    fn settle(&mut self) -> Option<Event> {
        let start = |only| {
            let (watch, handle) =
                abortable(Box::pin(objects::follow(self.api, Kind::Endpoints, only, None, self.feed)) as _);
            self.running.push(watch);
            handle
        };
        // Half the limit on the way down, so that a count which wavers does not list the cluster each time.
        let limit = if self.whole_cluster.is_some() { MAX_WATCHES / 2 } else { MAX_WATCHES };
        if self.wanted.len() > limit {
            if self.whole_cluster.is_none() {
                tracing::warn!("{} Services have no EndpointSlice: watching all Endpoints", self.wanted.len());
                self.wanted.values_mut().filter_map(Option::take).for_each(|watch| watch.abort());
                self.whole_cluster = Some(start(None));
            }
            return None;
        }
        for (service, watch) in &mut self.wanted {
            watch.get_or_insert_with(|| start(Some(service.clone())));
        }
        self.whole_cluster.take()?.abort();
        Some(Event::EndpointsNarrowed(self.wanted.keys().cloned().collect()))
    }
}
