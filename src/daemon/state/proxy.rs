//! What the proxy says of itself.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use portolan_common::config::Mode;
use portolan_common::histogram::Histogram;
use portolan_proxy::FailoverReport;
use tokio::time::Instant;

/// As in kube-proxy: a change that has waited this long for the kernel makes the proxy unhealthy.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct ProxyState {
    /// `None` until a mode that works on this kernel has been chosen.
    pub mode: Option<Mode>,
    /// Why the mode is not the first choice.
    pub fell_back: Option<String>,
    /// Whether it could run in the place of another daemon's proxy. It is found out only for a takeover.
    pub can_take_over: bool,
    /// Whether Service traffic that comes to this node is served: by our rules or a predecessor's, or, with the proxy
    /// off, by another program.
    pub takes_traffic: bool,
    /// Whether its last write of the kernel failed.
    pub is_failing: bool,
    /// `Some` while the proxy thread runs.
    pub heartbeat: Option<Heartbeat>,
    /// Whether that thread is working on a batch.
    pub busy: bool,
    /// When the oldest change that the kernel does not have yet was first sent to it.
    pub queued_since: Option<Instant>,
    pub last_queued: Option<Timestamp>,
    pub last_programmed: Option<Timestamp>,
    pub drift_repairs: u64,
    pub sync_failures: u64,
    /// The time that each write of the kernel took.
    pub sync_durations: Histogram,
    pub failover: FailoverReport,
}

impl ProxyState {
    /// It never depends on the API server: with nothing queued, there is nothing to be late with.
    pub fn is_healthy(&self) -> bool {
        let recent = |since: Instant| since.elapsed() < LONGEST_WAIT;
        self.queued_since.is_none_or(recent) && self.heartbeat.as_ref().is_none_or(|it| recent(*it.0.lock()))
    }
}

/// When the proxy thread last came round its loop. It does so ten times a second, which should wake nobody.
#[derive(Clone)]
pub struct Heartbeat(Arc<Mutex<Instant>>);

impl Heartbeat {
    pub fn start() -> Self {
        Self(Arc::new(Mutex::new(Instant::now())))
    }

    pub fn beat(&self) {
        *self.0.lock() = Instant::now();
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_proxy_thread_that_is_stuck_with_nothing_queued_is_unhealthy() {
        let heartbeat = Heartbeat::start();
        let state = ProxyState { heartbeat: Some(heartbeat.clone()), ..ProxyState::default() };
        advance(LONGEST_WAIT / 2).await;
        assert!(state.is_healthy());
        advance(LONGEST_WAIT / 2).await;
        assert!(!state.is_healthy());
        heartbeat.beat();
        assert!(state.is_healthy());
    }
}
