//! The steady loads of a soak. Each keeps bringing keys that the daemon has never seen, so that a leak shows.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::Value;

use crate::api::{self, Write};
use crate::churn;
use crate::converge::backend_behind;
use crate::dns::{self, Names, Pace, Question, Workload};
use crate::stage::Stage;
use crate::stage::objects::{Numbered, Side};
use crate::stage::site::{self, CLUSTER_DNS, NO_NAMES, Site};

const SLICE_WRITES: u32 = 20;
/// Four make one Service come and another go.
const SERVICE_WRITES: u32 = 8;
/// How many Services come before the first goes again.
const PASSING_SERVICES: u32 = 20;
const CLUSTER_QUERIES: u32 = 2000;
const EXTERNAL_QUERIES: u32 = 200;
const CONNECTIONS: u32 = 200;
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Totals {
    pub writes: u64,
    pub queries: u64,
    pub failed_queries: u64,
    pub connections: u64,
    pub failed_connections: u64,
}

pub struct Loads<'a> {
    stage: &'a Stage<'a>,
    site: &'a Site,
    mix: Vec<Question>,
    slice_turns: Arc<AtomicU32>,
    service_turns: Arc<AtomicU32>,
    pub totals: Totals,
}

impl<'a> Loads<'a> {
    pub fn new(stage: &'a Stage, site: &'a Site) -> anyhow::Result<Self> {
        let services: Vec<_> = (0..stage.size()).map(|number| Numbered(number).in_dns()).collect();
        let mix = Names { services: &services, ..NO_NAMES }.questions(Workload::Mix)?;
        for object in (0..PASSING_SERVICES).flat_map(passing) {
            stage.api.write(&Write::create(object))?;
        }
        let (slice_turns, service_turns, totals) = Default::default();
        Ok(Self { stage, site, mix, slice_turns, service_turns, totals })
    }

    /// All of them at once.
    pub fn run(&mut self, duration: Duration) -> anyhow::Result<()> {
        let (api, targets) = (&self.stage.api, Vec::from_iter(site::targets(self.stage)));
        let frontends: Vec<_> = targets.iter().map(|service| service.frontend()).collect();
        let (slice_turns, service_turns) = (self.slice_turns.clone(), self.service_turns.clone());
        let next_slice = move || moved(&targets, slice_turns.fetch_add(1, Relaxed));
        let next_service = move || come_or_go(service_turns.fetch_add(1, Relaxed));
        let external =
            Question::never_asked(self.totals.queries, (duration.as_secs() as usize + 1) * EXTERNAL_QUERIES as usize)?;

        let (client, mix) = (&self.site.client, &self.mix[..]);
        let traffic = || {
            thread::scope(|scope| {
                let asking = [(mix, CLUSTER_QUERIES), (&external[..], EXTERNAL_QUERIES)]
                    .map(|(questions, rate)| scope.spawn(move || client.enter(|| ask(questions, rate, duration))));
                let connected = client.enter(|| connect(&frontends, duration));
                (asking.map(|thread| thread.join().expect("a load thread panicked")), connected)
            })
        };
        let with_services = || churn::during(api, SERVICE_WRITES, next_service, traffic);
        let (inner, slices) = churn::during(api, SLICE_WRITES, next_slice, with_services)?;
        let ((runs, (connections, failed_connections)), services) = inner?;

        self.totals.writes += slices.writes + services.writes;
        self.totals.connections += connections;
        self.totals.failed_connections += failed_connections;
        for run in runs {
            let run = run?;
            self.totals.queries += run.sent;
            self.totals.failed_queries += run.sent - run.right;
        }
        let next = (duration.as_secs_f64() * f64::from(CLUSTER_QUERIES)) as usize % self.mix.len();
        self.mix.rotate_left(next);
        Ok(())
    }
}

/// One of the Services under load gets five new backends. The old ones still answer, so no connection has an excuse.
fn moved(targets: &[Numbered], turn: u32) -> Write {
    let service = targets[turn as usize % targets.len()];
    let backends = (0..5).map(|index| Side::Second.backend(5 * turn + index));
    Write::replace(service.slice_named(&service.name(), backends))
}

/// A Service with a NodePort and affinity, and its slice.
fn passing(number: u32) -> [Value; 2] {
    let name = format!("passing-{number}");
    let mut service = Numbered(0).neighbour(&name);
    (service["spec"]["type"], service["spec"]["sessionAffinity"]) = ("NodePort".into(), "ClientIP".into());
    [Numbered(0).slice_named(&name, Numbered(number).backends(Side::First)), service]
}

fn come_or_go(turn: u32) -> Write {
    let (number, which) = (turn / 4, turn as usize % 2);
    match turn % 4 {
        0 | 1 => Write::create(passing(number + PASSING_SERVICES)[which].take()),
        _ => Write::delete(api::path(&passing(number)[which])),
    }
}

fn ask(questions: &[Question], rate: u32, duration: Duration) -> anyhow::Result<dns::Run> {
    let load = dns::Load {
        server: CLUSTER_DNS,
        questions,
        tcp: false,
        pace: Pace::Fixed { rate },
        duration,
        timeout: PATIENCE,
        sockets: 64,
        threads: 1,
        first_port: None,
        shows_progress: false,
    };
    load.run()
}

/// How many it has tried, and how many of those failed.
fn connect(frontends: &[SocketAddr], duration: Duration) -> (u64, u64) {
    let (started, mut tried, mut failed) = (Instant::now(), 0, 0);
    for frontend in frontends.iter().cycle().take_while(|_| started.elapsed() < duration) {
        sleep((Duration::from_secs(tried) / CONNECTIONS).saturating_sub(started.elapsed()));
        tried += 1;
        failed += u64::from(backend_behind(*frontend, PATIENCE).is_none());
    }
    (tried, failed)
}
