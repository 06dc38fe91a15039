//! Keeps names from running ahead of rules: a new ClusterIP stays out of the published view until it is programmed.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::{Changes, View};
use crate::model::{Service, ServiceKey};

/// Numbers the batches that go to the proxy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Generation(u64);

impl Generation {
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

#[derive(Default)]
pub struct PublishBarrier {
    first_view: FirstView,
    held: HashMap<ServiceKey, Held>,
}

/// The first view is held whole: with only some of its Services it would deny the others.
#[derive(Default)]
enum FirstView {
    #[default]
    Missing,
    Held(Wait),
    Published,
}

struct Held {
    /// What readers see meanwhile.
    shown: Option<Arc<Service>>,
    wait: Wait,
}

#[derive(Clone, Copy)]
struct Wait {
    generation: Generation,
    until: Instant,
}

impl PublishBarrier {
    /// How long names wait for a proxy that fails or stalls. After that, a name without a rule beats no name.
    pub const PATIENCE: Duration = Duration::from_secs(1);

    /// Notes the `changes` that led to `latest`, which the batch numbered `generation` will program.
    pub fn admit(&mut self, latest: &View, changes: &Changes, generation: Generation, now: Instant) {
        let fresh = Wait { generation, until: now + Self::PATIENCE };
        if matches!(self.first_view, FirstView::Missing) {
            self.first_view = FirstView::Held(fresh);
            return;
        }
        for (key, old) in &changes.services {
            let new = cluster_ips(latest.service(key));
            let (shown, wait) = match self.held.remove(key) {
                // Still the addresses that an earlier batch carries: churn must not make the name wait longer.
                Some(held) if covers(cluster_ips(old.as_ref()), new) => (held.shown, held.wait),
                Some(held) => (held.shown, fresh),
                None => (old.clone(), fresh),
            };
            if !covers(cluster_ips(shown.as_ref()), new) {
                let shown = shown.filter(|shown| covers(new, shown.spec.cluster_ips()));
                self.held.insert(key.clone(), Held { shown, wait });
            }
        }
    }

    /// Releases what the batches up to `generation` carried. Says whether there was any.
    pub fn programmed(&mut self, generation: Generation) -> bool {
        self.release(|wait| wait.generation <= generation)
    }

    /// Releases what has waited too long. Says whether there was any.
    pub fn expire(&mut self, now: Instant) -> bool {
        self.release(|wait| wait.until <= now)
    }

    /// When [`Self::expire`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        let first = if let FirstView::Held(wait) = self.first_view { Some(wait) } else { None };
        self.held.values().map(|held| held.wait).chain(first).map(|wait| wait.until).min()
    }

    /// `latest` as readers may see it.
    pub fn visible(&self, latest: &View) -> View {
        if !matches!(self.first_view, FirstView::Published) {
            return View::default();
        }
        let mut view = latest.clone();
        for (key, held) in &self.held {
            view.put(key, held.shown.clone());
        }
        view
    }

    fn release(&mut self, due: impl Fn(Wait) -> bool) -> bool {
        let before = self.held.len();
        self.held.retain(|_, held| !due(held.wait));
        if self.held.is_empty() {
            self.held.shrink_to(64);
        }
        let first = matches!(self.first_view, FirstView::Held(wait) if due(wait));
        if first {
            self.first_view = FirstView::Published;
        }
        first || self.held.len() < before
    }
}

fn cluster_ips(service: Option<&Arc<Service>>) -> &[IpAddr] {
    service.map_or(&[], |service| service.spec.cluster_ips())
}

fn covers(all: &[IpAddr], some: &[IpAddr]) -> bool {
    some.iter().all(|address| all.contains(address))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::{Event, Index};
    use crate::model::Kind;
    use crate::source::Manifest;

    struct Reconciler {
        index: Index,
        barrier: PublishBarrier,
        generation: Generation,
        now: Instant,
    }

    impl Reconciler {
        /// With a first view that is not programmed yet.
        fn new() -> Self {
            let mut reconciler = Self {
                index: Index::default(),
                barrier: PublishBarrier::default(),
                generation: Generation::default(),
                now: Instant::now(),
            };
            Kind::ALL.into_iter().for_each(|kind| reconciler.index.handle(Event::ListFinished(kind)));
            reconciler.set("10.96.0.1", 80);
            reconciler
        }

        fn set(&mut self, cluster_ips: &str, port: u16) -> Generation {
            let yaml = format!(
                "{{kind: Service, metadata: {{name: web}}, spec: {{clusterIPs: [{cluster_ips}], ports: [{{port: {port}}}]}}}}"
            );
            self.index.handle(Event::Apply(Manifest::parse(&yaml, "").unwrap().objects.remove(0)));
            let changes = self.index.commit(0).unwrap();
            self.generation = self.generation.next();
            self.barrier.admit(self.index.view(), &changes, self.generation, self.now);
            self.generation
        }

        fn shown(&self) -> Vec<String> {
            let view = self.barrier.visible(self.index.view());
            cluster_ips(view.service_named(b"default", b"web")).iter().map(IpAddr::to_string).collect()
        }
    }

    #[test]
    fn the_first_view_denies_nothing_until_it_is_programmed() {
        let mut reconciler = Reconciler::new();
        assert!(!reconciler.barrier.visible(reconciler.index.view()).is_synced());
        assert!(reconciler.barrier.programmed(reconciler.generation));
        assert_eq!(reconciler.shown(), ["10.96.0.1"]);
    }

    #[test]
    fn an_old_address_goes_at_once_and_a_new_one_waits_for_its_own_batch() {
        let mut reconciler = Reconciler::new();
        reconciler.barrier.programmed(reconciler.generation);
        let first = reconciler.set("10.96.0.2", 80);
        assert!(reconciler.shown().is_empty());
        let second = reconciler.set("10.96.0.3", 80);
        reconciler.barrier.programmed(first);
        assert!(reconciler.shown().is_empty());
        reconciler.set("10.96.0.3", 81);
        reconciler.barrier.programmed(second);
        assert_eq!(reconciler.shown(), ["10.96.0.3"]);
    }

    #[test]
    fn a_second_family_waits_without_hiding_the_first() {
        let mut reconciler = Reconciler::new();
        reconciler.barrier.programmed(reconciler.generation);
        let generation = reconciler.set("10.96.0.1, 'fd00::1'", 80);
        assert_eq!(reconciler.shown(), ["10.96.0.1"]);
        reconciler.barrier.programmed(generation);
        assert_eq!(reconciler.shown(), ["10.96.0.1", "fd00::1"]);
    }

    #[test]
    fn names_go_on_when_the_proxy_stalls() {
        let mut reconciler = Reconciler::new();
        reconciler.set("10.96.0.2", 80);
        assert_eq!(reconciler.barrier.deadline(), Some(reconciler.now + PublishBarrier::PATIENCE));
        assert!(!reconciler.barrier.expire(reconciler.now + PublishBarrier::PATIENCE / 2));
        assert!(reconciler.barrier.expire(reconciler.now + PublishBarrier::PATIENCE));
        assert_eq!((reconciler.shown(), reconciler.barrier.deadline()), (vec!["10.96.0.2".to_owned()], None));
    }
}
