//! The upstreams of one zone: which to ask, when to ask the next, and how much may wait for them.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use portolan_common::config::{UpstreamAddress, UpstreamPolicy};
use rand::seq::SliceRandom;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout};

use super::edns::Attempt;
use super::lookup::FLIGHT_TIME;
use super::upstream::{Fitness, Upstream};
use super::{Entry, Key, Plan};
use crate::fairness::{Share, Shares};
use crate::stats::Health;

/// How long an upstream may take before the next is asked as well.
const PATIENCE: Duration = Duration::from_millis(300);
/// Longer where the order is chosen, since later upstreams may know less.
const SEQUENTIAL_PATIENCE: Duration = Duration::from_millis(800);
/// Each attempt holds a socket, so a further one ends the oldest.
const MAX_OPEN_ATTEMPTS: usize = 3;
/// More questions in flight than a node has while its upstreams are well.
const CROWD: usize = 256;
/// A client with no more questions in flight than this is no part of a crowd.
const FEW: usize = 16;
/// Queries that may wait, for each question that may be in flight.
const QUEUE_FACTOR: usize = 2;
/// One client's questions in flight while every upstream is down. More would only hold memory until their deadline.
const MAX_FLIGHTS_WHILE_DOWN: usize = 64;
/// One in so many places for questions in flight has a twin, for a question that is late.
const OVERTIME_SHARE: usize = 4;

pub struct Route {
    pub zone: Box<[u8]>,
    pub(super) upstreams: Vec<Arc<Upstream>>,
    policy: UpstreamPolicy,
    flights: Arc<Shares>,
    queue: Arc<Shares>,
    overtime: Arc<Shares>,
}

impl Route {
    pub(super) fn new(
        zone: Box<[u8]>,
        upstreams: Vec<Arc<Upstream>>,
        policy: UpstreamPolicy,
        max_flights: usize,
    ) -> Self {
        let sizes = [max_flights, QUEUE_FACTOR * max_flights, max_flights.div_ceil(OVERTIME_SHARE)];
        let [flights, queue, overtime] = sizes.map(Shares::new);
        Self { zone, upstreams, policy, flights, queue, overtime }
    }

    pub fn is_down(&self) -> bool {
        self.upstreams.iter().all(|upstream| upstream.health() >= Health::Down)
    }

    /// `None` if no upstream replied.
    pub fn sender_of(&self, entry: &Entry) -> Option<&UpstreamAddress> {
        Some(&self.upstreams.get(usize::from(entry.sender?))?.address)
    }

    pub fn describe_upstreams(&self) -> String {
        let describe = |upstream: &Arc<Upstream>| match upstream.health() {
            Health::Up | Health::Suspect => upstream.address.to_string(),
            Health::Down => format!("{} (down)", upstream.address),
            Health::Looping => format!("{} (loops)", upstream.address),
        };
        let all: Vec<_> = self.upstreams.iter().map(describe).collect();
        if all.is_empty() { "no upstream".into() } else { all.join(" or ") }
    }

    pub fn has_upstreams_of(&self, other: &Self) -> bool {
        self.upstreams.iter().map(|it| &it.address).eq(other.upstreams.iter().map(|it| &it.address))
    }

    /// Ends as soon as one answers, and then has only that one. Runs on the forwarding thread.
    pub async fn try_upstreams(&self) -> Vec<(UpstreamAddress, Fitness)> {
        let trial = async |(index, upstream): (usize, &Arc<Upstream>)| (index, upstream.try_out().await);
        let mut trials: FuturesUnordered<_> = self.upstreams.iter().enumerate().map(trial).collect();
        let mut all: Vec<_> = self.upstreams.iter().map(|it| (it.address.clone(), Fitness::Silent)).collect();
        while let Some((index, fitness)) = trials.next().await {
            all[index].1 = fitness;
            if fitness == Fitness::Answering {
                return vec![all.swap_remove(index)];
            }
        }
        all
    }

    /// A place for one more query to wait in.
    pub(super) fn queue_up(&self, client: IpAddr) -> Option<Share> {
        // With nothing to hope for, a flood is turned away here, before it costs the forwarding thread anything.
        self.has_hope_for(client).then(|| self.queue.take(client))?
    }

    /// A place for one more question in flight.
    pub(super) fn take_off(&self, client: IpAddr) -> Option<Share> {
        self.has_hope_for(client).then(|| self.flights.take(client))?
    }

    /// A place for a question that is late, so that names which never resolve keep no others out for longer.
    /// If a flood has taken those, a client that needs no more than half of them keeps its `regular` place.
    pub(super) fn overtime(&self, client: IpAddr, regular: Share) -> Option<Share> {
        let is_modest = || self.flights.held_by(client) + self.overtime.held_by(client) <= self.overtime.limit() / 2;
        self.overtime.take(client).or_else(|| is_modest().then_some(regular))
    }

    fn has_hope_for(&self, client: IpAddr) -> bool {
        !self.is_down() || self.flights.held_by(client) < MAX_FLIGHTS_WHILE_DOWN
    }

    /// The first real answer from any upstream, or else the last error that one gave. `None` if none can be reached.
    /// The caller limits the time. When `again` tells of a client's second try, one last query is sent.
    pub(super) async fn ask(&self, key: &Key, client: IpAddr, plan: &Plan, again: &Notify) -> Option<Entry> {
        let order = self.order();
        let patience = if self.policy == UpstreamPolicy::Random { PATIENCE } else { SEQUENTIAL_PATIENCE };
        let mut untried = order.iter().copied();
        // Once all have been asked, the first gets a second datagram, in case one was lost or EDNS is the trouble.
        let mut repeat = order.first().copied().filter(|first| first.may_lose_queries());
        let (mut last, mut may_ask_again) = (None, true);
        let (mut open, mut awaited, mut error) = (FuturesUnordered::new(), None, None);
        loop {
            // Each question of a flood holds one socket at a time, and is not repeated.
            let is_crowded = self.flights.in_use() > CROWD && self.flights.held_by(client) > FEW;
            let next = (untried.next().map(|upstream| (upstream, Attempt::First)))
                .or_else(|| repeat.take().filter(|_| !is_crowded).map(|upstream| (upstream, Attempt::Repeat)))
                .or_else(|| last.take().filter(|_| !is_crowded).map(|upstream| (upstream, Attempt::Last)));
            if let Some((upstream, attempt)) = next {
                if is_crowded {
                    open.clear();
                }
                let lifetime =
                    if untried.len() >= MAX_OPEN_ATTEMPTS { patience * MAX_OPEN_ATTEMPTS as u32 } else { FLIGHT_TIME };
                open.push(async move {
                    let mut reply = timeout(lifetime, upstream.ask(key, attempt, plan)).await.ok().flatten();
                    if let Some(entry) = &mut reply {
                        entry.sender =
                            self.upstreams.iter().position(|it| Arc::ptr_eq(it, upstream)).map(|at| at as u8);
                    }
                    (upstream, attempt, reply)
                });
                awaited = Some((upstream, Instant::now() + patience));
            }
            let until = awaited.map(|(_, until)| until);
            tokio::select! {
                biased;
                ended = open.next() => match ended {
                    Some((_, _, Some(entry))) if !entry.rcode.is_failure() => return Some(entry),
                    Some((upstream, attempt, reply)) => {
                        awaited.take_if(|(awaited, _)| Arc::ptr_eq(awaited, upstream));
                        if reply.is_some() && attempt == Attempt::First && upstream.may_refuse_edns(key) {
                            repeat = Some(upstream);
                        } else if reply.is_some() && order.len() == 1 {
                            return reply;
                        } else {
                            repeat.take_if(|repeat| Arc::ptr_eq(repeat, upstream));
                        }
                        error = reply.or(error);
                    }
                    None => return error,
                },
                () = sleep_until(until.unwrap_or_else(Instant::now)), if until.is_some() => {
                    awaited.take().inspect(|(upstream, _)| upstream.missed());
                }
                () = again.notified(), if may_ask_again => {
                    (last, may_ask_again) = (self.order().first().copied(), false);
                }
            }
        }
    }

    /// The healthiest first. One that is down is still tried last, but never one that loops.
    fn order(&self) -> Vec<&Arc<Upstream>> {
        let all = self.upstreams.iter().map(|upstream| (upstream.health(), upstream));
        let mut order: Vec<_> = all.filter(|(health, _)| *health != Health::Looping).collect();
        if self.policy == UpstreamPolicy::Random {
            order.shuffle(&mut rand::rng());
        }
        order.sort_by_key(|(health, _)| *health);
        order.into_iter().map(|(_, upstream)| upstream).collect()
    }
}
