//! Removes stale flows after each commit, on a thread of its own, so that no commit waits for a large table.
//!
//! A flow is stale if it was made to a frontend and does not lead to a backend that the frontend still keeps. That
//! includes a flow which was never translated, because it began before its Service did.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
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
    state: Mutex<State>,
    wake: Condvar,
}

#[derive(Default)]
struct State {
    suspects: Suspects,
    /// Whether a backend has been ejected since the last sweep of streams.
    has_ejected: bool,
    stopped: bool,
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
        let mut state = self.0.state.lock();
        state.suspects.expect(changes, Change::may_strand_flows);
        state.has_ejected |= changes.iter().any(Change::gives_up_on_an_ejected_backend);
    }

    /// Also sweeps these frontends, which no plan has.
    pub fn expect_gone(&self, frontends: &[Address]) {
        self.0.state.lock().suspects.expect_gone(frontends.iter().copied());
    }

    /// Everything expected so far is in the kernel. After a failed commit, it stays expected until one succeeds.
    pub fn committed(&self) {
        let suspects = &mut self.0.state.lock().suspects;
        suspects.commits += 1;
        if !suspects.is_empty() {
            self.0.wake.notify_one();
        }
    }
}

impl Drop for Cleaner {
    fn drop(&mut self) {
        self.0.state.lock().stopped = true;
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
        old.frontends != new.frontends || old.refuses() != new.refuses() || old.leavers(new).any(|it| !new.keeps(it))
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
            match sweep(&mut flows, filters, &self.state) {
                Ok(()) => {
                    let is_unswept = |address: Address| !with_streams && address.protocol != Protocol::Udp;
                    self.state.lock().suspects.settle(commit, is_unswept);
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
        let mut state = self.state.lock();
        while !state.stopped {
            let pause = if state.has_ejected { AFTER_AN_EJECTION } else { BETWEEN_STREAM_SWEEPS };
            let streams_due = streams_swept.map_or_else(Instant::now, |swept| swept + pause);
            let streams_wait = Instant::now() < streams_due;
            let filters = filters(state.suspects.due(0).filter(|it| !streams_wait || it.protocol == Protocol::Udp));
            if !filters.is_empty() {
                state.has_ejected &= streams_wait || state.suspects.awaits_a_commit();
                return Some((state.suspects.commits, filters));
            }
            if streams_wait {
                self.wake.wait_until(&mut state, streams_due);
            } else {
                self.wake.wait(&mut state);
            }
        }
        None
    }
}

/// Removes the flows of frontends that are gone, before it returns.
pub(crate) fn sweep_now(gone: &[Address]) -> io::Result<()> {
    let mut state = State::default();
    state.suspects.expect_gone(gone.iter().copied());
    sweep(&mut Flows::open()?, filters(gone.iter().copied()), &Mutex::new(state))
}

fn sweep(flows: &mut Flows, filters: BTreeSet<Filter>, state: &Mutex<State>) -> io::Result<()> {
    let own = host_addresses()?;
    let is_stale = |&Flow { frontend, backend, is_zoned }: &Flow| match state.lock().suspects.find(frontend, &own) {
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
