//! Sends probes from clients to frontends, and notes what each showed.

use std::net::SocketAddr;
use std::time::Duration;

use portolan_lab::{Family, Outcome, Protocol, is_emulated, probe_all};
use rand::seq::SliceRandom;

use crate::case::{Case, Row, Sight, Sights, Source};
use crate::scene::{Client, Scene, Server};

/// Probes in flight at once: few enough for any backend's socket buffer.
const BATCH: usize = 200;

/// One client, protocol and destination, and what was seen on it.
#[derive(Clone, Debug)]
pub struct Path {
    pub client: Client,
    pub protocol: Protocol,
    pub target: SocketAddr,
    pub seen: Sights,
}

impl Path {
    pub fn all(case: &Case, row: &Row) -> Vec<Self> {
        let path = |family: Family, protocol| Path {
            client: row.client,
            protocol,
            target: case.target(row.frontend, family),
            seen: Sights::new(),
        };
        row.families
            .iter()
            .flat_map(|&family| row.protocols.iter().map(move |&protocol| path(family, protocol)))
            .collect()
    }

    pub fn is_answered(&self) -> bool {
        self.seen.iter().any(|sight| matches!(sight, Sight::Reached { .. }))
    }

    fn note(&mut self, scene: &Scene, outcome: Outcome) {
        self.seen.insert(match outcome {
            Outcome::Answered(answer) => {
                let source = match answer.source.ip() {
                    address if scene.is_node(address) => Source::Node,
                    address if scene.addresses(self.client).contains(address) => Source::Kept,
                    address => Source::Other(address),
                };
                Sight::Reached { server: Server::named(&answer.backend), port: answer.port, source }
            }
            Outcome::Refused => Sight::Refused,
            Outcome::TimedOut => Sight::Dropped,
            Outcome::Failed(kind) => Sight::Failed(kind),
        });
    }
}

/// How long silence must last to count as a drop. A late answer can only hide a fault, never fail a good proxy.
pub fn silence() -> Duration {
    Duration::from_millis(if is_emulated() { 2000 } else { 500 })
}

/// Sends one probe down each path.
pub fn sample<'p>(scene: &Scene, paths: impl IntoIterator<Item = &'p mut Path>, timeout: Option<Duration>) {
    let mut paths: Vec<_> = paths.into_iter().collect();
    // In a fixed order, two clients of a round-robin scheduler would each meet the same backend every time.
    paths.shuffle(&mut rand::rng());
    for batch in paths.chunks_mut(BATCH) {
        let probes = batch.iter().map(|path| scene.probe(path.client, path.protocol, path.target));
        let probes: Vec<_> = probes.map(|probe| timeout.iter().fold(probe, |probe, &t| probe.timeout(t))).collect();
        batch.iter_mut().zip(probe_all(&probes)).for_each(|(path, outcome)| path.note(scene, outcome));
    }
}
