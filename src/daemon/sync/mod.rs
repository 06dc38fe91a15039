//! The reconciler, which is the cache's one writer. It publishes withdrawals at once, sends each update to the proxy,
//! and publishes additions when the proxy has acknowledged them. Nothing is debounced.

mod handle;
mod latency;
mod lookup;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use portolan_common::cache::{Changes, Event, Generation, Index, PublishBarrier, Request, SavedList, SharedView, View};
use portolan_common::config::Config;
use portolan_common::model::ServiceKey;
use portolan_common::source::Source;
use tokio::sync::{mpsc, oneshot};

pub use self::handle::{Command, Handle, Role, Update};
use self::latency::Latency;
pub use self::lookup::Problem;
use crate::daemon::part::{Tasks, until};
use crate::daemon::state::{
    CacheState, Condition, DnsBinding, Journal, Leadership, ProxyState, Publisher, ServiceChange, Subscriber, unix_time,
};
use crate::process::allocator;

/// Pages or runs of events that may wait for the reconciler. Beyond that the sources stop reading.
const FEED_CAPACITY: usize = 16;
/// Messages from the source that are taken in one go, so that a flood of events cannot hold a commit back.
const MESSAGES_PER_TURN: usize = 64;
/// After a list, time for the proxy thread and readers to let go of what they used.
const TRIM_DELAY: Duration = Duration::from_millis(500);

pub struct Handles {
    pub source: Arc<Source>,
    pub config: Subscriber<Arc<Config>>,
    pub proxy: Subscriber<ProxyState>,
    pub leadership: Subscriber<Leadership>,
    pub journal: Journal,
    pub view: SharedView,
    pub state: Publisher<CacheState>,
    pub dns_binding: Publisher<DnsBinding>,
    pub condition: Condition,
}

/// Starts the source of objects, and the reconciler that it feeds. The source waits until `saved` has given the lists
/// to resume from, or is dropped.
pub fn spawn(tasks: &mut Tasks, handles: Handles, saved: oneshot::Receiver<Vec<SavedList>>) -> Handle {
    let (feed, events) = mpsc::channel(FEED_CAPACITY);
    let (requests, asked) = mpsc::unbounded_channel();
    let (handle, commands) = Handle::channel();
    let source = handles.source.clone();
    tasks.spawn(async move {
        source.resume(saved.await.unwrap_or_default(), feed, asked).await;
        Ok(())
    });
    let reconciler = Reconciler {
        handles,
        requests,
        index: Index::default(),
        restored: None,
        barrier: PublishBarrier::default(),
        generation: Generation::default(),
        role: Role::Dormant,
        api_servers: Vec::new(),
        trim_at: None,
        latency: Latency::new(),
    };
    tasks.spawn(reconciler.run(events, commands));
    handle
}

struct Reconciler {
    handles: Handles,
    requests: mpsc::UnboundedSender<Request>,
    index: Index,
    /// From the state file. It stands in until the index is synced.
    restored: Option<View>,
    barrier: PublishBarrier,
    generation: Generation,
    role: Role,
    api_servers: Vec<SocketAddr>,
    trim_at: Option<Instant>,
    latency: Latency,
}

impl Reconciler {
    /// Returns only if the source has ended.
    async fn run(
        mut self,
        mut events: mpsc::Receiver<Vec<Event>>,
        mut commands: mpsc::UnboundedReceiver<Command>,
    ) -> anyhow::Result<()> {
        let mut messages = Vec::new();
        loop {
            self.report();
            tokio::select! {
                count = events.recv_many(&mut messages, MESSAGES_PER_TURN) => {
                    anyhow::ensure!(count > 0, "the source of objects has ended");
                    self.take_in(messages.drain(..).flatten());
                }
                Some(command) = commands.recv() => self.obey(command),
                () = self.handles.config.changed() => {}
                () = until(self.barrier.deadline()) => self.stop_waiting_for_rules(),
                () = until(self.trim_at) => self.trim(),
            }
        }
    }

    /// The newest view, with names that may not be published yet.
    fn latest(&self) -> &View {
        self.restored.as_ref().unwrap_or(self.index.view())
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::SetRole(role) => self.set_role(role),
            Command::Programmed(generation) => self.programmed(generation),
            Command::Restore { view, current_at } => self.restore(view, current_at),
            Command::LatestView(reply) => drop(reply.send(self.latest().clone())),
            Command::Checkpoint(reply) => drop(reply.send(self.index.checkpoint())),
            Command::Problems(reply) => drop(reply.send(lookup::problems(&self.index, self.latest()))),
            Command::Service(key, reply) => drop(reply.send(lookup::service(&self.index, self.latest(), &key))),
        }
    }

    fn take_in(&mut self, events: impl Iterator<Item = Event>) {
        let (heard, mut triggers) = (Instant::now(), Vec::new());
        for event in events {
            match event {
                Event::ListFinished(_) => self.trim_at = Some(Instant::now() + TRIM_DELAY),
                Event::Triggered(time) => triggers.push(time),
                _ => {}
            }
            self.index.handle(event);
        }
        let changes = self.index.commit(unix_time() as u32);
        for request in self.index.take_requests() {
            // A source that has no use for requests has hung up.
            let _ = self.requests.send(request);
        }
        let Some(mut changes) = changes else { return };
        let is_first = self.handles.state.set_field(|state| &mut state.live, true);
        if !is_first && self.handles.leadership.get() == Leadership::Leading {
            self.record(&changes);
        }
        let api_servers = self.index.view().api_servers();
        if let (Source::Api(api), true) = (&*self.handles.source, api_servers != self.api_servers) {
            api.learn_servers(&api_servers);
            self.api_servers = api_servers;
        }
        if let Some(restored) = self.restored.take() {
            tracing::info!("the cluster's own data replaces the state file's");
            self.barrier = PublishBarrier::default();
            changes.services.extend(everything_in(&restored).services);
        }
        let is_measured = matches!(self.role, Role::Proxy(_)) && !changes.services.is_empty();
        self.admit(changes);
        if is_measured {
            self.latency.queued(self.generation, heard, triggers);
        }
    }

    fn record(&self, changes: &Changes) {
        let change = |(key, old): &(ServiceKey, Option<_>)| ServiceChange {
            key: key.clone(),
            old: old.clone(),
            new: self.index.view().service(key).cloned(),
        };
        self.handles.journal.record_services(changes.services.iter().map(change).collect());
    }

    fn restore(&mut self, view: View, current_at: u64) {
        if !self.index.view().is_synced() {
            tracing::warn!(services = view.service_count(), "no complete list yet: serving the state file meanwhile");
            self.handles.state.set_field(|state| &mut state.restored_from, Some(current_at));
            let changes = everything_in(&view);
            self.restored = Some(view);
            self.admit(changes);
        }
    }

    fn set_role(&mut self, role: Role) {
        let starts_afresh = matches!(role, Role::Proxy(_)) || matches!(self.role, Role::Dormant);
        self.role = role;
        if starts_afresh && self.latest().is_synced() {
            self.barrier = PublishBarrier::default();
            self.admit(everything_in(self.latest()));
        }
    }

    fn admit(&mut self, changes: Changes) {
        if matches!(self.role, Role::Dormant) {
            return;
        }
        self.generation = self.generation.next();
        let latest = self.restored.as_ref().unwrap_or(self.index.view());
        self.barrier.admit(latest, &changes, self.generation, Instant::now());
        match &self.role {
            Role::Proxy(proxy) => {
                let changed = changes.services.into_iter().map(|(key, _)| key).collect();
                // A proxy that has stopped is about to set another role.
                let _ = proxy.send(Update { view: latest.clone(), changed, generation: self.generation });
            }
            Role::DnsOnly => drop(self.barrier.programmed(self.generation)),
            Role::Dormant | Role::Waiting => {}
        }
        self.publish();
    }

    fn programmed(&mut self, generation: Generation) {
        self.handles.state.set_field(|state| &mut state.names_ahead_of_rules, false);
        self.handles.state.read(|state| self.latency.programmed(generation, state));
        if self.barrier.programmed(generation) {
            self.publish();
        }
    }

    fn stop_waiting_for_rules(&mut self) {
        let has_proxy = matches!(self.role, Role::Proxy(_));
        if has_proxy && self.handles.state.set_field(|state| &mut state.names_ahead_of_rules, true) {
            tracing::warn!("the proxy is more than a second behind, so DNS goes on without it");
        }
        self.barrier.expire(Instant::now());
        self.publish();
    }

    fn publish(&self) {
        let view = self.barrier.visible(self.latest());
        // While a new first view is held, the one before it is still the best that we have.
        if view.is_synced() {
            if view.is_live() && !self.handles.view.load().is_live() {
                tracing::info!(services = view.service_count(), "the cache is synced");
            }
            self.handles.view.publish(view);
        }
    }

    fn report(&self) {
        let Handles { config, view, condition, .. } = &self.handles;
        let mut binding = config.read(|config| match self.latest() {
            latest if latest.is_synced() => DnsBinding::find(&config.dns, latest),
            _ => DnsBinding::find_unsynced(&config.dns, &self.index),
        });
        // DNS must not take queries from its pods before it can answer them.
        binding.synced = view.load().is_synced();
        if binding.synced {
            condition.met();
        } else {
            let kinds: Vec<_> = self.index.unlisted().map(|kind| format!("{kind}s")).collect();
            let awaited = match (kinds.is_empty(), self.latest().is_synced()) {
                (_, true) => "first rules".into(),
                (true, false) => "Endpoints of Services that have no slice".into(),
                (false, false) => format!("list of {}", kinds.join(", ")),
            };
            condition.unmet(format!("the cache is waiting for the {awaited}"));
        }
        self.handles.dns_binding.set(binding);
    }

    fn trim(&mut self) {
        let busy = self.handles.proxy.read(|proxy| proxy.busy);
        self.trim_at = busy.then(|| Instant::now() + TRIM_DELAY);
        if !busy {
            tokio::task::spawn_blocking(allocator::trim);
        }
    }
}

fn everything_in(view: &View) -> Changes {
    Changes { services: view.services().map(|service| (service.spec.key.clone(), None)).collect() }
}
