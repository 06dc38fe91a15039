//! One query's wait for its upstreams. Identical questions share one flight.

use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::{Entry, Forwarder, Key, Route};
use crate::fairness::Share;
use crate::wire::Rcode;

/// How long a question keeps its place among those in flight. After that it needs one of the few for late ones.
const REGULAR_TIME: Duration = Duration::from_secs(3);
/// How long upstreams have for their answer: longer than a client waits, so that its second try gets a slow one.
pub(super) const FLIGHT_TIME: Duration = Duration::from_secs(6);
/// A query that joins a flight of this age is taken for a second try.
const SECOND_TRY: Duration = Duration::from_secs(2);
/// How long a late answer that cannot be cached is kept for that second try.
const LINGER: Duration = Duration::from_secs(3);
/// For how many seconds a name that timed out fails at once (RFC 9520).
const TIMEOUT_TTL: u32 = 5;
/// The same when the upstreams were down, whose return should not be missed for long.
const OUTAGE_TTL: u32 = 2;
/// How long a client waits for upstreams when there is a stale answer to give it.
const STALE_PATIENCE: Duration = Duration::from_secs(1);
/// Until what age of a flight a search waits for it. Counted from there, a client's two queries give up together.
const SEARCH_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Flight {
    landed: watch::Receiver<Option<Arc<Entry>>>,
    started: Instant,
    again: Arc<Notify>,
}

/// A question with a place in its route's queue.
pub struct Lookup {
    forwarder: Arc<Forwarder>,
    route: Arc<Route>,
    pub key: Box<Key>,
    client: IpAddr,
    is_hurried: bool,
    _place: Share,
}

impl Lookup {
    /// `None` if the route has no room.
    pub fn new(forwarder: &Arc<Forwarder>, route: &Arc<Route>, key: &Key, client: IpAddr) -> Option<Self> {
        let _place = route.queue_up(client)?;
        Some(Self {
            forwarder: forwarder.clone(),
            route: route.clone(),
            key: Box::new(key.clone()),
            client,
            is_hurried: false,
            _place,
        })
    }

    /// For a step of a search, which the client can also take by itself.
    pub fn hurried(self) -> Self {
        Self { is_hurried: true, ..self }
    }

    /// Gives the best answer to be had in time, which may be stale or a failure. `None` if there is no room to ask,
    /// and no stale answer. Runs on the forwarding thread.
    pub async fn resolve(self, patience: Duration) -> Option<Arc<Entry>> {
        let now = Instant::now();
        let cached = self.forwarder.cache.get(&self.key, now);
        if let Some(fresh) = cached.as_ref().filter(|entry| entry.remaining(now).is_some()) {
            return Some(fresh.clone());
        }
        let Some(mut flight) = self.join() else { return cached };
        let left = if self.is_hurried { SEARCH_PATIENCE.saturating_sub(flight.started.elapsed()) } else { patience };
        let patience = patience.min(left);
        let landed = async { flight.landed.wait_for(Option::is_some).await.ok()?.clone() };
        Some(match cached {
            None => timeout(patience, landed).await.ok().flatten().unwrap_or_else(failure),
            Some(stale) => match timeout(patience.min(STALE_PATIENCE), landed).await {
                Ok(Some(entry)) if !entry.rcode.is_failure() => entry,
                _ => {
                    stale.note_failure(Instant::now());
                    stale
                }
            },
        })
    }

    /// Fetches the answer into the cache, with nobody waiting. Runs on the forwarding thread.
    pub fn refresh(self) {
        self.join();
    }

    /// The flight for this question, which is started if need be. `None` if there are too many.
    fn join(&self) -> Option<Flight> {
        let mut flights = self.forwarder.flights.lock();
        if let Some(flight) = flights.get(&*self.key) {
            if flight.started.elapsed() >= SECOND_TRY {
                flight.again.notify_one();
            }
            return Some(flight.clone());
        }
        let client = self.client;
        let (slot, place) = (self.route.take_off(client)?, self.forwarder.places.take(client)?);
        let (landing, landed) = watch::channel(None);
        let flight = Flight { landed, started: Instant::now(), again: Arc::default() };
        flights.insert((*self.key).clone(), flight.clone());
        let (forwarder, route, key) = (self.forwarder.clone(), self.route.clone(), self.key.clone());
        let again = flight.again.clone();
        tokio::spawn(async move {
            let asking = pin!(route.ask(&key, client, &forwarder.plan, &again));
            let (reply, overtime) = fly(&route, asking, client, slot).await;
            let reply = reply.map(Arc::new);
            let (cache, now) = (&forwarder.cache, Instant::now());
            match (&reply, cache.get(&key, now).filter(|old| !old.rcode.is_failure())) {
                (Some(entry), None) => cache.put(&key, entry.clone(), client, now),
                (Some(entry), Some(_)) if !entry.rcode.is_failure() => cache.put(&key, entry.clone(), client, now),
                (_, Some(old)) => old.note_failure(now),
                (None, None) => {}
            }
            let is_answer = reply.as_ref().is_some_and(|entry| !entry.rcode.is_failure());
            landing.send_replace(Some(reply.unwrap_or_else(failure)));
            if overtime.is_some() && is_answer && cache.get(&key, now).is_none() {
                sleep(LINGER).await;
            }
            forwarder.flights.lock().remove(&*key);
            drop(place);
        });
        Some(flight)
    }
}

/// Waits for `asking`, and goes on when it is late if there is a place for that, which it returns.
async fn fly(
    route: &Route,
    mut asking: impl Future<Output = Option<Entry>> + Unpin,
    client: IpAddr,
    slot: Share,
) -> (Option<Entry>, Option<Share>) {
    if let Ok(reply) = timeout(REGULAR_TIME, &mut asking).await {
        return (reply, None);
    }
    let (was_down, overtime) = (route.is_down(), route.overtime(client, slot));
    if overtime.is_some()
        && let Ok(reply @ Some(_)) = timeout(FLIGHT_TIME - REGULAR_TIME, asking).await
    {
        return (reply, overtime);
    }
    (Some(Entry::timeout(if was_down { OUTAGE_TTL } else { TIMEOUT_TTL }, Instant::now())), None)
}

fn failure() -> Arc<Entry> {
    Arc::new(Entry::failure(Rcode::SERVFAIL, Instant::now()))
}
