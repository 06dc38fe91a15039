//! One query's wait for its upstreams. Identical questions share one flight.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, OwnedSemaphorePermit, watch};
use tokio::time::{sleep, timeout};

use super::{Entry, Forwarder, Key, Route};
use crate::wire::Rcode;

/// How long a client waits for upstreams. Below the 5 s of resolvers, so that they get an error rather than silence.
const CLIENT_PATIENCE: Duration = Duration::from_secs(3);
/// How long upstreams have for their answer: two tries of a client, so that the second gets a slow one.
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
    _place: OwnedSemaphorePermit,
}

impl Lookup {
    /// `None` if the route has no room.
    pub fn new(forwarder: &Arc<Forwarder>, route: &Arc<Route>, key: &Key) -> Option<Self> {
        let _place = route.queue_up()?;
        Some(Self { forwarder: forwarder.clone(), route: route.clone(), key: Box::new(key.clone()), _place })
    }

    /// Gives the best answer to be had, which may be stale or a failure. Runs on the forwarding thread.
    pub async fn resolve(self) -> Arc<Entry> {
        let now = Instant::now();
        let cached = self.forwarder.cache.get(&self.key, now);
        if let Some(fresh) = cached.as_ref().filter(|entry| entry.remaining(now).is_some()) {
            return fresh.clone();
        }
        let landed = async { self.join()?.landed.wait_for(Option::is_some).await.ok()?.clone() };
        match cached.filter(|entry| !entry.rcode.is_failure()) {
            None => timeout(CLIENT_PATIENCE, landed).await.ok().flatten().unwrap_or_else(failure),
            Some(stale) => match timeout(STALE_PATIENCE, landed).await {
                Ok(Some(entry)) if !entry.rcode.is_failure() => entry,
                _ => {
                    stale.note_failure(Instant::now());
                    stale
                }
            },
        }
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
        // Twice a route's limit: no single zone can use it up, and many zones cannot add up without bound.
        if flights.len() >= 2 * self.forwarder.plan.max_concurrent {
            return None;
        }
        let slot = self.route.take_off()?;
        let (landing, landed) = watch::channel(None);
        let flight = Flight { landed, started: Instant::now(), again: Arc::default() };
        flights.insert((*self.key).clone(), flight.clone());
        let (forwarder, route, key) = (self.forwarder.clone(), self.route.clone(), self.key.clone());
        let again = flight.again.clone();
        tokio::spawn(async move {
            let (reply, overtime) = fly(&route, pin!(route.ask(&key, &forwarder.plan, &again)), slot).await;
            let reply = reply.map(Arc::new);
            let (cache, now) = (&forwarder.cache, Instant::now());
            match (&reply, cache.get(&key, now).filter(|old| !old.rcode.is_failure())) {
                (Some(entry), None) => cache.put(&key, entry.clone()),
                (Some(entry), Some(_)) if !entry.rcode.is_failure() => cache.put(&key, entry.clone()),
                (_, Some(old)) => old.note_failure(now),
                (None, None) => {}
            }
            let is_answer = reply.as_ref().is_some_and(|entry| !entry.rcode.is_failure());
            landing.send_replace(Some(reply.unwrap_or_else(failure)));
            if overtime.is_some() && is_answer && cache.get(&key, now).is_none() {
                sleep(LINGER).await;
            }
            forwarder.flights.lock().remove(&*key);
        });
        Some(flight)
    }
}

/// Waits for `asking`, and goes on after its first client has given up if there is a place for that, which it returns.
async fn fly(
    route: &Route,
    mut asking: impl Future<Output = Option<Entry>> + Unpin,
    slot: OwnedSemaphorePermit,
) -> (Option<Entry>, Option<OwnedSemaphorePermit>) {
    if let Ok(reply) = timeout(CLIENT_PATIENCE, &mut asking).await {
        return (reply, None);
    }
    drop(slot);
    let (was_down, overtime) = (route.is_down(), route.overtime());
    if overtime.is_some()
        && let Ok(reply @ Some(_)) = timeout(FLIGHT_TIME - CLIENT_PATIENCE, asking).await
    {
        return (reply, overtime);
    }
    (Some(Entry::timeout(if was_down { OUTAGE_TTL } else { TIMEOUT_TTL }, Instant::now())), None)
}

fn failure() -> Arc<Entry> {
    Arc::new(Entry::failure(Rcode::SERVFAIL, Instant::now()))
}
