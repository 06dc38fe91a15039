//! The threads that serve traffic, and what they share.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashSet;
use foldhash::fast::RandomState;
use parking_lot::Mutex;
use portolan_common::config::UserspaceConfig;
use tokio::runtime::Runtime;

use super::affinity::Affinity;
use super::budget::{self, Budget, Shares};
use super::relay::Pipes;
use super::udp::Sessions;
use crate::plan::Address;

const MAX_THREADS: usize = 8;
const EXPIRY_PERIOD: Duration = Duration::from_secs(1);
const WARNING_PERIOD: Duration = Duration::from_secs(10);

pub(super) struct Workers {
    pub runtime: Runtime,
    pub shared: Arc<Shared>,
}

pub(super) struct Shared {
    pub budget: Budget,
    pub pipes: Pipes,
    pub sessions: Sessions,
    pub affinity: Affinity,
    pub listening: DashSet<Address, RandomState>,
    pub connect_timeout: Duration,
    pub overload: Throttle,
    pub failures: Throttle,
}

impl Shared {
    /// A backend at one of our own listeners could have us relay to ourselves without end.
    pub fn refuse_loop(&self, backend: Address) -> io::Result<()> {
        if self.listening.contains(&backend) { Err(io::Error::other("it is a Service's own address")) } else { Ok(()) }
    }
}

impl Workers {
    pub fn start(config: &UserspaceConfig) -> io::Result<Self> {
        let files = budget::raise_file_limit()?;
        let shares = Shares::of(files, config);
        let Shares { listeners, connections, sessions, .. } = shares;
        tracing::info!(
            "the userspace proxy may open {files} files, and allows {listeners} listeners, {connections} TCP \
             connections and {sessions} UDP sessions"
        );
        let shared = Arc::new(Shared {
            budget: Budget::new(&shares),
            pipes: Pipes::new(shares.pipes),
            sessions: Sessions::new(sessions, config.udp_idle_timeout.0),
            affinity: Affinity::default(),
            listening: DashSet::default(),
            connect_timeout: config.connect_timeout.0,
            overload: Throttle::default(),
            failures: Throttle::default(),
        });
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(threads).thread_name("proxy-relay").enable_all().build()?;
        runtime.spawn(expire(shared.clone()));
        Ok(Self { runtime, shared })
    }
}

async fn expire(shared: Arc<Shared>) {
    loop {
        tokio::time::sleep(EXPIRY_PERIOD).await;
        shared.sessions.expire();
        shared.affinity.expire(Instant::now());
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
