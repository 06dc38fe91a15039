//! Divides the process's file descriptors, so that no load can leave DNS, the API client or a new Service without.

use std::io;
use std::sync::Arc;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use portolan_common::config::UserspaceConfig;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// More than the largest settings can use.
const MAX_FILES: u64 = 1 << 24;
/// For the rest of the daemon, of which DNS takes the most.
const MAX_RESERVE: usize = 8192;
const MAX_PIPES: usize = 256;

/// Raises the soft limit on open files to the hard one, and gives it.
pub(super) fn raise_file_limit() -> io::Result<usize> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let limit = setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard);
    Ok(limit.min(MAX_FILES) as usize)
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Shares {
    /// Descriptors that listeners and connections both draw on.
    sockets: usize,
    /// Those of them that connections leave for new listeners.
    headroom: usize,
    listeners: usize,
    connections: usize,
    pub sessions: usize,
    pub pipes: usize,
}

impl Shares {
    pub fn of(files: usize, config: &UserspaceConfig) -> Self {
        let ours = files - (files / 4).min(MAX_RESERVE);
        let sessions = (ours / 8).min(config.max_udp_sessions as usize);
        let pipes = (ours / 64).min(MAX_PIPES);
        let sockets = ours - sessions - 2 * pipes;
        let headroom = sockets / 16;
        let connections = ((sockets - headroom) / 2).min(config.max_connections as usize);
        Self { sockets, headroom, listeners: sockets - sockets / 8, connections, sessions, pipes }
    }

    fn connections_beside(&self, listeners: usize) -> usize {
        ((self.sockets - self.headroom).saturating_sub(listeners) / 2).min(self.connections)
    }
}

pub(super) struct Budget {
    shares: Shares,
    sockets: Arc<Semaphore>,
    listeners: Arc<Semaphore>,
    connections: Arc<Semaphore>,
}

/// Gives its share back when it is dropped.
pub(super) struct Permit {
    _shares: [OwnedSemaphorePermit; 2],
}

impl Budget {
    pub fn new(shares: &Shares) -> Self {
        let pool = |size| Arc::new(Semaphore::new(size));
        Self {
            shares: *shares,
            sockets: pool(shares.sockets),
            listeners: pool(shares.listeners),
            connections: pool(shares.connections),
        }
    }

    /// How many listeners there are, and how many connections can be open beside them.
    pub fn room(&self) -> (usize, usize) {
        let listeners = self.shares.listeners - self.listeners.available_permits();
        (listeners, self.shares.connections_beside(listeners))
    }

    pub fn listener(&self) -> Option<Permit> {
        self.take(&self.listeners, 1)
    }

    pub fn connection(&self) -> Option<Permit> {
        (self.sockets.available_permits() >= self.shares.headroom + 2).then(|| self.take(&self.connections, 2))?
    }

    fn take(&self, kind: &Arc<Semaphore>, descriptors: u32) -> Option<Permit> {
        let one = kind.clone().try_acquire_owned().ok()?;
        Some(Permit { _shares: [one, self.sockets.clone().try_acquire_many_owned(descriptors).ok()?] })
    }
}

#[cfg(test)]
mod tests {
    use std::iter::from_fn;

    use super::*;

    #[test]
    fn the_room_that_is_promised_is_the_room_that_there_is() {
        for (files, wanted, expected) in [(20_000, 0, 5933), (20_000, 10_000, 933), (4096, 10_000, 81)] {
            let budget = Budget::new(&Shares::of(files, &UserspaceConfig::default()));
            let listeners: Vec<_> = from_fn(|| budget.listener()).take(wanted).collect();
            assert_eq!(budget.room(), (listeners.len(), expected));
            assert_eq!(Vec::from_iter(from_fn(|| budget.connection())).len(), expected);
        }
    }

    #[test]
    fn connections_leave_room_for_listeners_and_all_leave_room_for_the_rest_of_the_daemon() {
        for files in [256, 1024, 20_000, 1 << 20] {
            let shares = Shares::of(files, &UserspaceConfig::default());
            let budget = Budget::new(&shares);
            let connections: Vec<_> = from_fn(|| budget.connection()).collect();
            let listeners: Vec<_> = from_fn(|| budget.listener()).collect();
            assert!(connections.len() >= (files / 4).min(65_536) && !listeners.is_empty(), "{shares:?}");
            let used = 2 * connections.len() + listeners.len() + shares.sessions + 2 * shares.pipes;
            assert!(files - used >= (files / 4).min(MAX_RESERVE), "{shares:?}");
        }
    }
}
