//! One endpoint's change in a Service of 5,000, beside the same change in a Service of one slice.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::figures::{Figure, Subject};
use super::session::Session;
use super::{stack, turns};
use crate::api::{self, Write};
use crate::churn;
use crate::stage::objects::{Numbered, Side};
use crate::stage::site::Site;
use crate::sys::clock::process_cpu;

/// The most that the controller puts in one.
const SLICE: u32 = 100;
const WRITES_A_SECOND: u32 = 50;
/// For the last write of a turn to take effect.
const SETTLING: Duration = Duration::from_millis(30);
const BETWEEN_UPDATES: Duration = Duration::from_millis(37);

#[derive(Clone)]
struct Changing {
    subject: Subject,
    slices: u32,
    writes: Arc<AtomicU32>,
}

impl Changing {
    fn name(&self) -> String {
        format!("slices-{}", self.slices)
    }

    /// Its last endpoint is a new one for each `generation`. As with real pods, a slice's addresses lie far apart.
    fn slice(&self, number: u32, generation: u32) -> Value {
        let stable = (1..SLICE).map(|index| Side::First.backend(index * self.slices + number));
        let changing = Side::Second.backend(generation * self.slices + number);
        let mut slice = Numbered(0).slice_named(&self.name(), stable.chain([changing]));
        slice["metadata"]["name"] = format!("{}-{number}", self.name()).into();
        slice["metadata"]["uid"].take();
        slice
    }

    fn objects(&self) -> impl Iterator<Item = Value> {
        (0..self.slices).map(|number| self.slice(number, 0)).chain([Numbered(0).neighbour(&self.name())])
    }

    /// Gives the number of writes too.
    fn during<T>(&self, session: &Session, work: impl FnOnce() -> T) -> anyhow::Result<(T, u64)> {
        let own = self.clone();
        let next = move || {
            let turn = own.writes.fetch_add(1, Relaxed);
            Write::replace(own.slice(turn % own.slices, 1 + turn / own.slices))
        };
        churn::during(&session.api, WRITES_A_SECOND, next, work).map(|(outcome, churned)| (outcome, churned.writes))
    }
}

pub fn measure(session: &Session) -> anyhow::Result<()> {
    eprintln!("changing a large Service beside a new node");
    let both = [(Subject::InLargeService, 50), (Subject::InOneSlice, 1)];
    let both = both.map(|(subject, slices)| Changing { subject, slices, writes: Arc::default() });
    let objects = || both.iter().flat_map(Changing::objects);
    objects().try_for_each(|object| session.api.write(&Write::create(object)).map(drop))?;
    let site = Site::new(session)?;
    let daemon = session.launch_portolan(&site, "auto");
    site.first_packet(Instant::now(), Numbered(0), Side::First)?;
    sleep(session.arguments.duration);

    for _ in 0..session.arguments.rounds {
        // The median leaves out the few turns in which the state file is saved, which costs the same for any change.
        let costs = turns::medians(session, &both, |service, duration| {
            let before = process_cpu(daemon.id())?;
            let ((), writes) = service.during(session, || sleep(duration))?;
            sleep(SETTLING);
            Ok((process_cpu(daemon.id())? - before).as_secs_f64() * 1e3 / writes.max(1) as f64)
        })?;
        for (service, cost) in both.iter().zip(costs) {
            session.record(Figure::SliceCpu, service.subject, cost)?;
            let update =
                || stack::update_latency(session, &site.client, BETWEEN_UPDATES, 5 * session.arguments.updates);
            session.record(Figure::UpdateBeside, service.subject, service.during(session, update)?.0?)?;
        }
    }
    objects().try_for_each(|object| session.api.write(&Write::delete(api::path(&object))).map(drop))
}
