//! The part that turns problems into Events, at a rate that thousands of nodes can keep up together.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use portolan_common::model::{Kind, ObjectRef};
use portolan_common::source::{Api, ApiError, Source};
use portolan_proxy::Ejection;

use crate::daemon::gather::Inspector;
use crate::daemon::part::{self, Switch, Tasks};
use crate::daemon::state::{ConfigFileState, ProblemCount, ProxyState, Publisher, Subscriber};

const PERIOD: Duration = Duration::from_secs(5);
/// The API server forgets an Event after an hour.
const REPEAT: Duration = Duration::from_secs(3600);
/// So many Events at once, and after that one for each `REFILL`. The node's own have a budget apart, as have
/// ejections.
const BURST: u32 = 10;
const REFILL: Duration = Duration::from_secs(300);

pub struct Handles {
    pub node_name: String,
    pub source: Arc<Source>,
    pub inspector: Inspector,
    pub config_file: Subscriber<ConfigFileState>,
    pub proxy: Subscriber<ProxyState>,
    pub problem_count: Publisher<ProblemCount>,
}

pub fn spawn(tasks: &mut Tasks, handles: Handles) -> Switch {
    let (switch, mut switched) = part::switch();
    tasks.spawn(async move {
        loop {
            switched.while_on(report(&handles)).await?;
        }
    });
    switch
}

/// Also counts the problems, for the metrics. Returns only with an error.
async fn report(handles: &Handles) -> anyhow::Result<()> {
    let Handles { node_name, source, inspector, config_file, proxy, problem_count } = handles;
    let node = ObjectRef { kind: Kind::Node, name: node_name.as_str().into() };
    let [mut about_node, mut about_objects, mut about_backends]: [Reporter; 3] = Default::default();
    loop {
        tokio::time::sleep(PERIOD.mul_f64(rand::random_range(0.5..1.5))).await;
        let problems = inspector.problems().await?.objects;
        problem_count.set(ProblemCount(problems.len()));
        let Source::Api(api) = &**source else { continue };
        let own = config_file.read(|it| [("InvalidConfig", it.fault.clone()), ("RestartNeeded", it.restart_warning())]);
        let own = own.into_iter().filter_map(|(reason, note)| Some((node.clone(), reason, note?)));
        about_node.send(api, own.collect()).await;
        about_objects.send(api, problems.into_iter().map(|it| (it.object, "NotFullyServed", it.cause)).collect()).await;
        about_backends.send(api, proxy.read(|proxy| proxy.failover.ejected.iter().map(ejected).collect())).await;
    }
}

/// The note names neither the node nor a count, so that all nodes write the same Event.
fn ejected(Ejection { service, backend, .. }: &Ejection) -> Warning {
    let note =
        format!("the backend {backend} is ready, but fails its connections, and gets no traffic until it answers");
    (ObjectRef::of(Kind::Service, service), "BackendEjected", note)
}

/// An object, a reason and a note.
type Warning = (ObjectRef, &'static str, String);

#[derive(Default)]
struct Reporter {
    budget: Budget,
    /// No larger than the budget lets it grow within `REPEAT`.
    sent: HashMap<Warning, Instant>,
    refused: bool,
}

impl Reporter {
    async fn send(&mut self, api: &Api, current: HashSet<Warning>) {
        self.sent.retain(|_, at| at.elapsed() < REPEAT);
        for warning in current {
            if self.sent.contains_key(&warning) {
                continue;
            }
            if !self.budget.spend(Instant::now()) {
                return;
            }
            let (object, reason, note) = &warning;
            match api.warn(object, reason, note).await {
                Ok(()) => drop(self.sent.insert(warning, Instant::now())),
                Err(error) => {
                    if !matches!(error, ApiError::Status { .. }) {
                        self.budget.refund();
                    }
                    if !std::mem::replace(&mut self.refused, true) {
                        tracing::warn!("cannot write an Event about {object}: {error}");
                    }
                    return;
                }
            }
        }
    }
}

#[derive(Default)]
struct Budget {
    full_at: Option<Instant>,
}

impl Budget {
    fn spend(&mut self, now: Instant) -> bool {
        let full_at = self.full_at.map_or(now, |at| at.max(now)) + REFILL;
        let allowed = full_at <= now + REFILL * BURST;
        if allowed {
            self.full_at = Some(full_at);
        }
        allowed
    }

    /// For a request that cost the API server nothing.
    fn refund(&mut self) {
        self.full_at = self.full_at.map(|at| at - REFILL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_allows_a_burst_and_then_one_event_in_five_minutes() {
        let (mut budget, start) = (Budget::default(), Instant::now());
        let mut spent =
            |minutes: u64| (0..99).filter(|_| budget.spend(start + Duration::from_secs(60 * minutes))).count();
        assert_eq!([spent(0), spent(4), spent(5), spent(15), spent(1000)], [10, 0, 1, 2, 10]);
    }
}
