//! Resets established connections whose backend has left the Service and no longer acknowledges their data.
//!
//! A thread lists such backends' connections once, and then looks at each one's conntrack entry. No packet of a
//! connection meets a rule for this until the connection is known to be stuck.

mod patience;
mod reset;
mod segment;

use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use portolan_common::model::Protocol;

use self::patience::{Patience, Step};
use self::reset::Resets;
use super::flows::{Connection, Flows};
use super::suspects::{Suspects, filters};
use crate::kernel::cpu_time;
use crate::kernel::routes::host_addresses;
use crate::plan::{Address, Change, Plan};

const MAX_WATCHED: usize = 16_384;
const TICK: Duration = Duration::from_millis(500);
/// A listing has the kernel write out every connection to a port. The thread then rests this many times as long.
const REST: u32 = 20;
const BETWEEN_LISTINGS: Duration = Duration::from_secs(3);

pub(crate) struct StuckConnections(Arc<Shared>);

#[derive(Default)]
struct Shared {
    suspects: Mutex<Suspects>,
    is_on: AtomicBool,
    resets: AtomicU64,
    is_full: AtomicBool,
    /// Why the last round failed.
    fault: Mutex<Option<String>>,
}

impl StuckConnections {
    /// The thread ends when this is dropped.
    pub fn start() -> io::Result<Self> {
        let (watch, shared) = (Watch::new(Flows::open()?), Arc::default());
        let weak = Arc::downgrade(&shared);
        std::thread::Builder::new().name("stuck-flows".into()).spawn(move || watch.run(&weak))?;
        Ok(Self(shared))
    }

    /// Comes before the commit.
    pub fn expect(&self, changes: &[Change]) {
        self.0.suspects.lock().expect(changes, Change::loses_a_backend);
    }

    /// For a full sync, before which anything may have happened: `all` has every plan, and `gone` other frontends.
    pub fn start_over(&self, is_on: bool, all: &[Change], gone: &[Address]) {
        self.0.is_on.store(is_on, Relaxed);
        let mut suspects = self.0.suspects.lock();
        suspects.expect(all, |change| change.new.as_deref().is_some_and(is_watched));
        suspects.expect_gone(gone.iter().copied().filter(|address| address.protocol == Protocol::Tcp));
    }

    /// Everything expected so far is in the kernel.
    pub fn committed(&self) {
        self.0.suspects.lock().commits += 1;
    }

    pub fn resets(&self) -> u64 {
        self.0.resets.load(Relaxed)
    }

    /// Why stuck connections may be left hanging.
    pub fn gap(&self) -> Option<String> {
        let full =
            || format!("more than {MAX_WATCHED} connections lead to backends that have left, which is the limit");
        let cause = self.0.fault.lock().clone().or_else(|| self.0.is_full.load(Relaxed).then(full))?;
        Some(format!("some stuck connections are not reset in time: {cause}"))
    }
}

fn is_watched(plan: &Plan) -> bool {
    plan.failover.is_on && plan.address.protocol == Protocol::Tcp
}

impl Change {
    fn loses_a_backend(&self) -> bool {
        let Some(old) = self.old.as_deref() else { return false };
        let Some(new) = self.new.as_deref() else { return is_watched(old) };
        let mut backends = old.leavers(new).chain(old.failover.ejected.iter().map(|it| it.socket()));
        is_watched(new) && (!is_watched(old) || old.frontends != new.frontends || backends.any(|it| new.has_lost(it)))
    }
}

struct Watch {
    flows: Flows,
    watched: HashMap<Connection, Patience>,
    /// The host's addresses at the last listing.
    own: Vec<IpAddr>,
    /// The commit up to which all suspects' connections are watched.
    listed: u64,
    listing_due: Instant,
    resets: Option<Resets>,
}

impl Watch {
    fn new(flows: Flows) -> Self {
        let (watched, own, listed, resets) = Default::default();
        Self { flows, watched, own, listed, listing_due: Instant::now(), resets }
    }

    fn run(mut self, shared: &Weak<Shared>) {
        loop {
            std::thread::sleep(TICK);
            let Some(shared) = shared.upgrade() else { return };
            let fault = self.round(&shared).err().map(|error| error.to_string());
            if let (None, Some(fault)) = (std::mem::replace(&mut *shared.fault.lock(), fault.clone()), fault) {
                tracing::warn!("cannot reset stuck connections: {fault}");
            }
        }
    }

    fn round(&mut self, shared: &Shared) -> io::Result<()> {
        if let Some(resets) = self.resets.take_if(|resets| resets.have_had_their_time()) {
            resets.finish(&mut self.flows)?;
        }
        if !shared.is_on.load(Relaxed) {
            self.listed = shared.suspects.lock().commits;
            self.watched.clear();
            shared.is_full.store(false, Relaxed);
        } else if Instant::now() >= self.listing_due {
            self.list(shared)?;
        }
        let (mut suspects, mut needed) = (shared.suspects.lock(), HashSet::default());
        self.watched.retain(|it, _| orphaned_at(it, &suspects, &self.own).map(|at| needed.insert(at)).is_some());
        suspects.settle(self.listed, |address| needed.contains(&address));
        drop(suspects);
        self.watched.shrink_to(self.watched.len() * 2);
        if self.resets.is_none() { self.look(shared) } else { Ok(()) }
    }

    fn list(&mut self, shared: &Shared) -> io::Result<()> {
        let (commit, filters) = {
            let suspects = shared.suspects.lock();
            (suspects.commits, filters(suspects.due(self.listed)))
        };
        let (started, used, mut is_full) = (Instant::now(), cpu_time::of_thread(), false);
        for filter in filters {
            self.listing_due = started + BETWEEN_LISTINGS;
            self.own = host_addresses()?;
            self.flows.connections(filter, |connection| {
                if orphaned_at(&connection, &shared.suspects.lock(), &self.own).is_none() {
                    return;
                }
                if self.watched.len() < MAX_WATCHED {
                    self.watched.entry(connection).or_insert_with(|| Patience::new(started));
                }
                is_full |= !self.watched.contains_key(&connection);
            })?;
            self.listing_due = self.listing_due.max(Instant::now() + cpu_time::of_thread().saturating_sub(used) * REST);
        }
        shared.is_full.store(is_full, Relaxed);
        if !is_full {
            self.listed = commit;
        }
        Ok(())
    }

    fn look(&mut self, shared: &Shared) -> io::Result<()> {
        self.watched.keys().next().map_or(Ok(()), segment::check)?;
        let (mut to_ask, mut stuck, mut ended) = (Vec::new(), Vec::new(), Vec::new());
        for (connection, patience) in self.watched.iter_mut().filter(|(_, it)| it.is_due(Instant::now())) {
            match self.flows.progress(connection)?.map(|progress| patience.look(Instant::now(), progress)) {
                Some(Step::Wait) => {}
                Some(Step::Ask) => to_ask.push(*connection),
                Some(Step::Reset) => stuck.push(*connection),
                None => ended.push(*connection),
            }
        }
        for connection in ended.iter().chain(&stuck) {
            self.watched.remove(connection);
        }
        // IPVS takes a SYN for a new connection, and would move this one to another backend.
        let asked = to_ask.iter().filter(|it| it.is_translated_by_nftables).try_for_each(segment::challenge_backend);
        if let Some(Connection { client, frontend, backend, .. }) = stuck.first() {
            tracing::info!(
                "resetting {} connections whose backend has left and does not answer, such as {client} to {frontend}, \
                 which led to {backend}",
                stuck.len()
            );
            shared.resets.fetch_add(stuck.len() as u64, Relaxed);
            self.resets.insert(Resets::new(stuck)).begin()?;
        }
        asked
    }
}

/// The frontend of a connection whose backend has left it.
fn orphaned_at(connection: &Connection, suspects: &Suspects, own: &[IpAddr]) -> Option<Address> {
    let asked = Address { ip: connection.frontend.ip(), protocol: Protocol::Tcp, port: connection.frontend.port() };
    let (frontend, plan) = suspects.find(asked, own)?;
    plan.is_none_or(|plan| is_watched(&plan) && plan.has_lost(connection.backend)).then_some(frontend)
}
