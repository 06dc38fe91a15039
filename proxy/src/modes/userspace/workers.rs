//! The threads that serve traffic, and what they share.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use dashmap::{DashMap, DashSet};
use foldhash::fast::RandomState;
use parking_lot::Mutex;
use portolan_common::config::UserspaceConfig;
use portolan_common::model::ServiceKey;
use tokio::runtime::{Handle, Runtime};

use super::affinity::Affinity;
use super::budget::{self, Budget, Shares};
use super::relay::Pipes;
use super::relayed::Relayed;
use super::udp::Sessions;
use crate::plan::failover::{Counter, Counts, Evidence};
use crate::plan::{Address, Host, Plan};

const MAX_THREADS: usize = 8;
const EXPIRY_PERIOD: Duration = Duration::from_secs(1);
const WARNING_PERIOD: Duration = Duration::from_secs(10);
/// How long a Service counts as having a problem after one of its connections found no room.
const TURNED_AWAY_FOR: Duration = Duration::from_secs(60);

pub(super) struct Workers {
    pub runtime: Handle,
    pub shared: Arc<Shared>,
    /// The limit on open files.
    pub files: usize,
    /// `None` only while it is dropped.
    threads: Option<Runtime>,
}

pub(super) struct Shared {
    pub budget: Budget,
    pub pipes: Pipes,
    pub sessions: Sessions,
    pub affinity: Affinity,
    pub listening: DashSet<Address, RandomState>,
    pub connect_timeout: Duration,
    /// When each Service last had a connection reset for want of room.
    pub turned_away: DashMap<ServiceKey, Instant, RandomState>,
    pub overload: Throttle,
    pub failures: Throttle,
    fails_over: AtomicBool,
    /// By the plan's address and the backend, since they were last gathered.
    counts: DashMap<(Address, SocketAddr), Counts, RandomState>,
    pub resets_stuck: AtomicBool,
    pub resets: AtomicU64,
    pub relayed: Arc<Relayed>,
}

impl Shared {
    pub fn follow(&self, host: &Host) {
        self.fails_over.store(host.failover, Relaxed);
        self.resets_stuck.store(host.resets_stuck_connections, Relaxed);
    }

    /// Notes a step of a connection attempt, where that is of any use.
    pub fn count(&self, plan: &Plan, backend: SocketAddr, counter: Counter) {
        if plan.can_fail_over() && self.fails_over.load(Relaxed) {
            *counter(&mut self.counts.entry((plan.address, backend)).or_default()) += 1;
        }
    }

    pub fn gather(&self, evidence: &mut Evidence) {
        self.counts.retain(|(address, backend), counts| {
            *evidence.entry(*address).or_default().entry(*backend).or_default() += *counts;
            false
        });
    }

    /// A backend at one of our own listeners could have us relay to ourselves without end.
    pub fn refuse_loop(&self, backend: Address) -> io::Result<()> {
        if self.listening.contains(&backend) { Err(io::Error::other("it is a Service's own address")) } else { Ok(()) }
    }
}

impl Workers {
    pub fn start(config: &UserspaceConfig, relayed: Arc<Relayed>) -> io::Result<Self> {
        let files = budget::raise_file_limit()?;
        let shares = Shares::of(files, config);
        let shared = Arc::new(Shared {
            budget: Budget::new(&shares),
            pipes: Pipes::new(shares.pipes),
            sessions: Sessions::new(shares.sessions, config.udp_idle_timeout.0),
            affinity: Affinity::default(),
            listening: DashSet::default(),
            connect_timeout: config.connect_timeout.0,
            turned_away: DashMap::default(),
            overload: Throttle::default(),
            failures: Throttle::default(),
            fails_over: AtomicBool::default(),
            counts: DashMap::default(),
            resets_stuck: AtomicBool::default(),
            resets: AtomicU64::default(),
            relayed,
        });
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(threads).thread_name("proxy-relay").enable_all().build()?;
        runtime.spawn(expire(shared.clone()));
        Ok(Self { runtime: runtime.handle().clone(), shared, files, threads: Some(runtime) })
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        // The proxy thread waits until the sockets are closed. A proxy that never got to run is dropped by an async
        // task, in which tokio panics rather than wait.
        if let Some(threads) = self.threads.take().filter(|_| Handle::try_current().is_ok()) {
            threads.shutdown_background();
        }
    }
}

async fn expire(shared: Arc<Shared>) {
    loop {
        tokio::time::sleep(EXPIRY_PERIOD).await;
        shared.sessions.expire();
        shared.affinity.expire(Instant::now());
        shared.turned_away.retain(|_, last| last.elapsed() < TURNED_AWAY_FOR);
    }
}

/// Keeps traffic from flooding the log.
#[derive(Default)]
pub(super) struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    pub fn allows(&self) -> bool {
        let mut last = self.0.lock();
        let due = last.is_none_or(|last| last.elapsed() >= WARNING_PERIOD);
        if due {
            *last = Some(Instant::now());
        }
        due
    }
}
