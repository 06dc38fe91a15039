//! Removes stale flows after each commit, on a thread of its own, so that no commit waits for a large table.
//!
//! A flow is stale if it was made to a frontend and does not lead to a backend that the frontend still keeps. That
//! includes a flow which was never translated, because it began before its Service did.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use portolan_common::model::Protocol;

use super::flows::{Filter, Flow, Flows};
use super::suspects::{Suspects, filters};
use crate::kernel::routes::host_addresses;
use crate::plan::{Address, Change};

/// Under constant churn, the thread rests this many times as long as it works.
const REST: u32 = 4;
const MAX_REST: Duration = Duration::from_secs(1);
/// A listing holds its CPU for 10 ms or more, whatever else wants it. UDP flows cannot wait for a later one. The
/// others that it finds are connections which have had no reply, and whose clients pause for seconds anyway.
const BETWEEN_STREAM_SWEEPS: Duration = Duration::from_secs(3);
/// But those that wait for an ejected backend should go before their client's next try.
const AFTER_AN_EJECTION: Duration = Duration::from_millis(500);

pub(crate) struct Cleaner(Arc<Shared>);

#[derive(Default)]
struct Shared {
    suspects: Mutex<Suspects>,
    /// Set while `suspects` is locked.
    stopped: AtomicBool,
    /// Whether a backend has been ejected since the last sweep of streams. Set while `suspects` is locked.
    has_ejected: AtomicBool,
    wake: Condvar,
}

impl Cleaner {
    pub fn start() -> io::Result<Self> {
        let (flows, shared) = (Flows::open()?, Arc::<Shared>::default());
        let cleaner = Self(shared.clone());
        std::thread::Builder::new().name("conntrack".into()).spawn(move || shared.run(flows))?;
        Ok(cleaner)
    }

    /// Comes before the commit, so that a sweep under way does not take flows to a new backend for stale.
    pub fn expect(&self, changes: &[Change]) {
        let mut suspects = self.0.suspects.lock();
        suspects.expect(changes, Change::may_strand_flows);
        self.0.has_ejected.fetch_or(changes.iter().any(Change::gives_up_on_an_ejected_backend), Relaxed);
    }

    /// Also sweeps these frontends, which no plan has.
    pub fn expect_gone(&self, frontends: &[Address]) {
        self.0.suspects.lock().expect_gone(frontends.iter().copied());
    }

    /// Everything expected so far is in the kernel. After a failed commit, it stays expected until one succeeds.
    pub fn committed(&self) {
        let mut suspects = self.0.suspects.lock();
        suspects.commits += 1;
        if !suspects.is_empty() {
            self.0.wake.notify_one();
        }
    }
}

impl Drop for Cleaner {
    fn drop(&mut self) {
        let _locked = self.0.suspects.lock();
        self.0.stopped.store(true, Relaxed);
        self.0.wake.notify_one();
    }
}

impl Change {
    fn gives_up_on_an_ejected_backend(&self) -> bool {
        let (Some(old), Some(new)) = (&self.old, &self.new) else { return false };
        new.failover.ejected.iter().any(|it| old.keeps(it.socket()) && !new.keeps(it.socket()))
    }

    fn may_strand_flows(&self) -> bool {
        let (Some(old), Some(new)) = (&self.old, &self.new) else { return true };
        let mut backends = old.cluster.iter().chain(&old.local).chain(&old.draining);
        old.frontends != new.frontends || old.refuses() != new.refuses() || backends.any(|it| !new.keeps(it.socket()))
    }
}

impl Shared {
    fn run(&self, mut flows: Flows) {
        let (mut failing, mut streams_swept) = (false, None);
        while let Some((commit, filters)) = self.next_work(streams_swept) {
            let (started, with_streams) = (Instant::now(), filters.iter().any(|it| it.protocol != Protocol::Udp));
            if with_streams {
                streams_swept = Some(started);
            }
            match sweep(&mut flows, filters, &self.suspects) {
                Ok(()) => {
                    self.suspects.lock().settle(commit, |address| !with_streams && address.protocol != Protocol::Udp);
                    failing = false;
                }
                Err(error) if !std::mem::replace(&mut failing, true) => {
                    tracing::warn!("cannot remove stale conntrack entries, trying again: {error}");
                }
                Err(_) => {}
            }
            std::thread::sleep(if failing { MAX_REST } else { (started.elapsed() * REST).min(MAX_REST) });
        }
    }

    fn next_work(&self, streams_swept: Option<Instant>) -> Option<(u64, BTreeSet<Filter>)> {
        let mut suspects = self.suspects.lock();
        while !self.stopped.load(Relaxed) {
            let pause = if self.has_ejected.load(Relaxed) { AFTER_AN_EJECTION } else { BETWEEN_STREAM_SWEEPS };
            let streams_due = streams_swept.map_or_else(Instant::now, |swept| swept + pause);
            let streams_wait = Instant::now() < streams_due;
            let filters = filters(suspects.due(0).filter(|it| !streams_wait || it.protocol == Protocol::Udp));
            if !filters.is_empty() {
                self.has_ejected.fetch_and(streams_wait || suspects.awaits_a_commit(), Relaxed);
                return Some((suspects.commits, filters));
            }
            if streams_wait {
                self.wake.wait_until(&mut suspects, streams_due);
            } else {
                self.wake.wait(&mut suspects);
            }
        }
        None
    }
}

/// Removes the flows of frontends that are gone, before it returns.
pub(crate) fn sweep_now(gone: &[Address]) -> io::Result<()> {
    let mut suspects = Suspects::default();
    suspects.expect_gone(gone.iter().copied());
    sweep(&mut Flows::open()?, filters(gone.iter().copied()), &Mutex::new(suspects))
}

fn sweep(flows: &mut Flows, filters: BTreeSet<Filter>, suspects: &Mutex<Suspects>) -> io::Result<()> {
    let own = host_addresses()?;
    let is_stale = |&Flow { frontend, backend, is_zoned }: &Flow| match suspects.lock().find(frontend, &own) {
        _ if is_zoned => false,
        Some((_, Some(plan))) => !plan.keeps(backend),
        Some((_, None)) => backend != frontend.socket(),
        None => false,
    };
    for filter in filters {
        let deleted = flows.delete(filter, is_stale)?;
        if deleted > 0 {
            tracing::debug!(deleted, "removed stale {} flows", filter.protocol);
        }
    }
    Ok(())
}
