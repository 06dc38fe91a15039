//! Counts of what clients have sent to frontends, by the backend that got it.

use std::net::SocketAddr;
use std::ops::AddAssign;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::Address;

/// Between two readings.
pub const MAX_PATHS: usize = 65_536;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Traffic {
    /// Attempts, good or bad. A flow of UDP is one.
    pub connections: u64,
    /// Those that were refused, or had no answer in time.
    pub failures: u64,
    /// By clients.
    pub bytes_sent: u64,
    pub bytes_received: u64,
}

impl Traffic {
    pub const CONNECTION: Self = Self { connections: 1, failures: 0, bytes_sent: 0, bytes_received: 0 };
    pub const FAILURE: Self = Self { connections: 0, failures: 1, bytes_sent: 0, bytes_received: 0 };

    pub fn bytes([bytes_sent, bytes_received]: [u64; 2]) -> Self {
        Self { bytes_sent, bytes_received, ..Self::default() }
    }
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, more: Self) {
        self.connections += more.connections;
        self.failures += more.failures;
        self.bytes_sent += more.bytes_sent;
        self.bytes_received += more.bytes_received;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Path {
    /// What the client asked for.
    pub frontend: Address,
    /// `None` if there was none to give it.
    pub backend: Option<SocketAddr>,
}

#[derive(Debug, Default)]
pub struct Tally {
    pub paths: HashMap<Path, Traffic>,
    /// Whether something was too much to count.
    pub is_partial: bool,
}

impl Tally {
    pub fn add(&mut self, path: Path, traffic: Traffic) {
        if self.paths.len() >= MAX_PATHS && !self.paths.contains_key(&path) {
            self.is_partial = true;
        } else if traffic != Traffic::default() {
            *self.paths.entry(path).or_default() += traffic;
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.is_partial |= other.is_partial;
        other.paths.into_iter().for_each(|(path, traffic)| self.add(path, traffic));
    }
}
