//! What the listeners share, and the slow path: waiting for what an answer needs, then answering again.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use portolan_common::cache::SharedView;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use crate::access::Client;
use crate::answer::{Context, Need, Settings, Step, Waited};
use crate::forward::Lookup;
use crate::stats::Counters;
use crate::wire::Shuffler;

/// How long a cluster query is held at start. SERVFAIL would make resolvers try their next search domain.
const SYNC_PATIENCE: Duration = Duration::from_secs(2);
const MAX_HELD: usize = 4096;
/// The view, then an upstream, and once more if settings or an alias changed meanwhile.
const MAX_WAITS: usize = 3;
/// One set for the slow path, and the rest for UDP threads in turn.
const COUNTER_SETS: usize = 9;

pub struct Engine {
    pub settings: ArcSwap<Settings>,
    pub view: SharedView,
    pub counters: Box<[Counters]>,
    /// The thread on which queries wait and upstreams are asked.
    pub forwarding: Handle,
    next_counters: AtomicUsize,
    held: Semaphore,
}

impl Engine {
    pub fn new(settings: Settings, view: SharedView, forwarding: Handle) -> Self {
        Self {
            settings: ArcSwap::from_pointee(settings),
            view,
            counters: std::iter::repeat_with(Counters::default).take(COUNTER_SETS).collect(),
            forwarding,
            next_counters: AtomicUsize::new(0),
            held: Semaphore::new(MAX_HELD),
        }
    }

    pub fn slow_counters(&self) -> &Counters {
        &self.counters[0]
    }

    pub fn counters_for_a_thread(&self) -> &Counters {
        &self.counters[1 + self.next_counters.fetch_add(1, Relaxed) % (COUNTER_SETS - 1)]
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
        let (settings, view, counters) = (self.settings.load(), self.view.load(), self.slow_counters());
        let context = Context { settings: &settings, view: &view, counters, now: Instant::now() };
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
        for round in 1..=MAX_WAITS {
            match need {
                Need::Sync => waited.in_vain = !self.hold().await,
                Need::Upstream(lookup) => waited.fetched = Some((lookup.key.clone(), lookup.resolve().await)),
            }
            waited.in_vain |= round == MAX_WAITS;
            match self.answer(&packet, client, &waited) {
                Ok(reply) => return reply.inspect(|_| self.slow_counters().durations.observe(started.elapsed())),
                Err(next) => need = next,
            }
        }
        None
    }

    /// Says whether the view synced in time.
    async fn hold(&self) -> bool {
        let Ok(_place) = self.held.try_acquire() else {
            self.slow_counters().shed.add();
            return false;
        };
        tokio::time::timeout(SYNC_PATIENCE, self.view.synced()).await.is_ok()
    }
}
