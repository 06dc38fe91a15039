//! What the listeners share, and the slow path: waiting for what an answer needs, then answering again.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use portolan_common::cache::{SharedView, View};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::access::Client;
use crate::answer::{Awaited, Beside, Context, Need, PATIENCE, Settings, Step, Waited};
use crate::fairness::{Limit, Register, Shares};
use crate::forward::{Entry, Lookup};
use crate::stats::Counters;
use crate::wire::{Rcode, Shuffler};

/// How long a cluster query is held at start. SERVFAIL would make resolvers try their next search domain.
const SYNC_PATIENCE: Duration = Duration::from_secs(2);
const MAX_HELD: usize = 4096;
/// One set for the slow path, and the rest for UDP threads in turn.
const COUNTER_SETS: usize = 9;

pub struct Engine {
    pub settings: ArcSwap<Settings>,
    pub view: SharedView,
    pub beside: ArcSwap<Beside>,
    beside_changed: watch::Sender<()>,
    pub held_back: Register,
    pub counters: Box<[Counters]>,
    /// The thread on which queries wait and upstreams are asked.
    pub forwarding: Handle,
    held: Arc<Shares>,
    /// Whether UDP threads may take more queries. Each holds it from reading a batch until it has sent the replies.
    pub may_read: parking_lot::RwLock<bool>,
    next_counters: AtomicUsize,
    unfinished: watch::Sender<()>,
}

/// Held for each query that has to wait, and for the first of a TCP connection, until its reply is sent.
pub type Unfinished = watch::Receiver<()>;

impl Engine {
    pub fn new(settings: Settings, view: SharedView, forwarding: Handle) -> Self {
        Self {
            settings: ArcSwap::from_pointee(settings),
            view,
            beside: ArcSwap::default(),
            beside_changed: watch::Sender::default(),
            held_back: Register::default(),
            counters: std::iter::repeat_with(Counters::default).take(COUNTER_SETS).collect(),
            forwarding,
            may_read: true.into(),
            next_counters: AtomicUsize::new(0),
            held: Shares::new(MAX_HELD),
            unfinished: watch::Sender::default(),
        }
    }

    pub fn context<'a>(
        &'a self,
        (settings, view, beside): (&'a Settings, &'a View, &'a Beside),
        counters: &'a Counters,
        now: Instant,
    ) -> Context<'a> {
        Context { settings, view, beside, counters, held: &self.held, held_back: &self.held_back, now }
    }

    pub fn change_beside(&self, change: impl Fn(&Beside) -> Beside) {
        self.beside.rcu(|old| change(old));
        self.beside_changed.send_replace(());
    }

    pub fn slow_counters(&self) -> &Counters {
        &self.counters[0]
    }

    pub fn counters_for_a_thread(&self) -> &Counters {
        &self.counters[1 + self.next_counters.fetch_add(1, Relaxed) % (COUNTER_SETS - 1)]
    }

    pub fn unfinished(&self) -> Unfinished {
        self.unfinished.subscribe()
    }

    /// Waits until nobody holds an [`Unfinished`].
    pub async fn finished(&self) {
        self.unfinished.closed().await;
    }

    pub fn refresh(&self, lookup: Lookup, counters: &Counters) {
        counters.refreshes.add();
        self.forwarding.spawn(async { lookup.refresh() });
    }

    /// The reply, or `None` for silence, unless it has to wait.
    pub fn answer(&self, packet: &[u8], client: Client, waited: &Waited) -> Result<Option<Vec<u8>>, Need> {
        thread_local! {
            static SCRATCH: RefCell<(Shuffler, Vec<u8>)> = (Shuffler::default(), vec![0; u16::MAX.into()]).into();
        }
        let (settings, view, beside) = (self.settings.load(), self.view.load(), self.beside.load());
        let counters = self.slow_counters();
        let context = self.context((&settings, &view, &beside), counters, Instant::now());
        SCRATCH.with_borrow_mut(|(shuffler, out)| match context.answer(packet, client, waited, shuffler, out) {
            Step::Send { len, refresh } => {
                refresh.into_iter().for_each(|lookup| self.refresh(lookup, counters));
                Ok(Some(out[..len].to_vec()))
            }
            Step::Silence => Ok(None),
            Step::Wait(need) => Err(need),
        })
    }

    /// Answers a query that has to wait. Runs on the forwarding thread.
    pub async fn answer_later(self: Arc<Self>, packet: Vec<u8>, client: Client, mut need: Need) -> Option<Vec<u8>> {
        let (mut waited, started) = (Waited::default(), Instant::now());
        while !waited.in_vain {
            let patience = PATIENCE.saturating_sub(started.elapsed());
            match need {
                Need::Sync(awaited, _place) => {
                    waited.in_vain = timeout(patience.min(SYNC_PATIENCE), self.arrival(awaited)).await.is_err();
                }
                Need::Upstream(lookup) => {
                    let (key, entry) = (lookup.key.clone(), lookup.resolve(patience).await);
                    waited.fetched.push((key, entry.unwrap_or_else(|| self.shed(client))));
                }
            }
            waited.next_round(started);
            match self.answer(&packet, client, &waited) {
                Ok(reply) => return reply.inspect(|_| self.slow_counters().durations.observe(started.elapsed())),
                Err(next) => need = next,
            }
        }
        None
    }

    async fn arrival(&self, awaited: Awaited) {
        let mut changes = self.beside_changed.subscribe();
        let is_awaited = || match awaited {
            Awaited::View => false,
            Awaited::Pods => self.beside.load().pods.is_awaited(),
            Awaited::Clusterset => self.beside.load().clusterset.is_awaited(),
        };
        while is_awaited() && changes.changed().await.is_ok() {}
        self.view.synced().await;
    }

    fn shed(&self, client: Client) -> Arc<Entry> {
        let now = Instant::now();
        self.slow_counters().shed.add();
        self.held_back.note(client.address.ip().to_canonical(), Limit::Waiting, now);
        Entry::failure(Rcode::SERVFAIL, now).into()
    }
}

#[cfg(test)]
mod tests {
    use portolan_common::config::Config;

    use super::*;
    use crate::answer::NodeFacts;
    use crate::{Audience, Transport};

    #[tokio::test]
    async fn beyond_its_share_a_query_for_the_missing_view_fails_before_it_costs_a_task() {
        let settings = Settings::new(&Config::default(), &NodeFacts::default(), None).unwrap();
        let engine = Engine::new(settings, SharedView::default(), Handle::current());
        let client =
            Client { address: ([127, 0, 0, 1], 1).into(), transport: Transport::Udp, audience: Audience::Node };
        let query = b"\0\0\0\0\0\x01\0\0\0\0\0\0\x07cluster\x05local\0\0\x01\0\x01";
        let ask = || engine.answer(query, client, &Waited::default());
        let mut waiting: Vec<_> = std::iter::from_fn(|| ask().err()).take(2 * MAX_HELD).collect();
        assert_eq!(waiting.len(), (MAX_HELD * 4).div_ceil(5));
        waiting.pop();
        assert!(ask().is_err());
    }
}
