//! Wiring only: makes each part, hands it its handles, and waits for a signal or for a part that fails.

pub mod config_reload;
mod control;
mod dns;
mod events;
pub mod gather;
mod history;
pub mod kube_proxy;
mod leader;
pub mod listeners;
mod part;
mod policies;
mod proxy;
mod serve;
pub mod state;
pub mod state_dir;
mod state_file;
mod sync;
mod traffic;
mod watches;

use std::sync::Arc;
use std::time::Duration;

use portolan_common::cache::SharedView;
use portolan_common::source::Source;
use portolan_dnsd::Server;
use portolan_proxy::Leftovers;
use tokio::net::UnixListener;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use self::config_reload::{NodeGuard, Start};
use self::gather::{Inspector, Lookout, StatusSources};
use self::listeners::Listeners;
use self::part::{Switch, Tasks};
use self::state::{Journal, Published, Publisher, Readiness, Stopping};
use self::state_dir::StateDir;
use crate::admin::history::Kind;

/// Longer than a query waits for its upstreams.
const DRAIN: Duration = Duration::from_secs(5);
/// How long an exit waits for the DNS threads to send the replies that they are working on.
const LAST_BATCH: Duration = Duration::from_millis(500);
/// The same for the history, whose disk may hang.
const LAST_ENTRY: Duration = Duration::from_millis(500);

pub struct Setup {
    pub settings: Start,
    pub probes: Option<UnixListener>,
    pub node_name: String,
    pub source: Source,
    pub state_dir: StateDir,
    pub leftovers: Leftovers,
}

pub struct Daemon {
    tasks: Tasks,
    readiness: Readiness,
    state_file: Switch,
    stopping: Publisher<Stopping>,
    dns: Option<Arc<Server>>,
    journal: Journal,
}

impl Daemon {
    /// The parts begin to run when the caller next waits.
    pub fn start(setup: Setup) -> anyhow::Result<Self> {
        let Setup { settings, probes, node_name, source, state_dir, leftovers } = setup;
        let (Start { config, following, state }, journal) = (settings, history::open(state_dir.clone())?);
        let (source, view, listeners) = (Arc::new(source), SharedView::default(), Listeners::default());
        let server = config.dns.enabled.then(|| Server::start(&config, view.clone())).transpose()?.map(Arc::new);

        // Each of these channels goes to the one part that writes it.
        let config = Publisher::new(Arc::new(config));
        let config_file_state = Publisher::new(state);
        let breakdown = Publisher::default();
        let (cache_state, dns_binding) = (Publisher::default(), Publisher::default());
        let (proxy_state, health_checks) = (Publisher::default(), Publisher::default());
        let (dns_state, state_file_state) = (Publisher::default(), Publisher::default());
        let (dns_pods, policies) = (Publisher::default(), Publisher::default());
        let (problem_count, leadership) = (Publisher::default(), Publisher::default());
        let (stopping, unserved_checks) = (Publisher::default(), Publisher::default());

        let readiness = Readiness::default();
        let published = Published {
            readiness: readiness.clone(),
            config: config.subscribe(),
            config_file: config_file_state.subscribe(),
            cache: cache_state.subscribe(),
            proxy: proxy_state.subscribe(),
            dns: dns_state.subscribe(),
            dns_pods: dns_pods.subscribe(),
            state_file: state_file_state.subscribe(),
            problems: problem_count.subscribe(),
            breakdown: breakdown.subscribe(),
            leadership: leadership.subscribe(),
        };
        let (wanted_binding, wanted_health_checks) = (dns_binding.subscribe(), health_checks.subscribe());
        let mut tasks = Tasks::new();
        history::spawn(&mut tasks, journal.clone(), published.clone(), source.clone());

        let handles = sync::Handles {
            source: source.clone(),
            config: published.config.clone(),
            proxy: published.proxy.clone(),
            leadership: leadership.subscribe(),
            journal: journal.clone(),
            view: view.clone(),
            state: cache_state,
            dns_binding,
            condition: readiness.register("the cache"),
        };
        let (saved_lists, to_resume_from) = oneshot::channel();
        let reconciler = sync::spawn(&mut tasks, handles, to_resume_from);

        let handles = proxy::Handles {
            config: published.config.clone(),
            leadership: leadership.subscribe(),
            cache: published.cache.clone(),
            dns: published.dns.clone(),
            view: view.clone(),
            source: source.clone(),
            state_dir: state_dir.clone(),
            leftovers,
            outputs: proxy::Outputs {
                reconciler: reconciler.clone(),
                state: proxy_state,
                health_checks,
                condition: readiness.register("the proxy"),
            },
        };
        let (proxy, proxy_thread) = proxy::spawn(&mut tasks, handles);
        let inspector =
            Inspector { reconciler: reconciler.clone(), proxy: proxy_thread, checks: unserved_checks.subscribe() };

        let handles = dns::pods::Handles { state_dir: state_dir.clone(), view: view.clone(), state: dns_pods };
        let (serving_pods, dns_pod) = dns::pods::spawn(&mut tasks, server.clone(), handles);

        let pods = watches::spawn(&mut tasks, server.clone(), source.clone(), published.config.clone());

        let handles = traffic::Handles {
            node_name: node_name.clone(),
            config: published.config.clone(),
            leadership: leadership.subscribe(),
            view: view.clone(),
            proxy: inspector.proxy.clone(),
            dns: server.clone(),
            pods: pods.clone(),
            breakdown,
        };
        let traffic = traffic::spawn(&mut tasks, handles);

        let handles = dns::Handles {
            config: published.config.clone(),
            binding: wanted_binding,
            proxy: published.proxy.clone(),
            leadership: leadership.subscribe(),
            stopping: stopping.subscribe(),
            pods: published.dns_pods.clone(),
            serving_pods,
            policies: policies.subscribe(),
            watching_policies: policies::spawn(&mut tasks, source.clone(), policies),
            state_dir: state_dir.clone(),
            state: dns_state,
            condition: readiness.register("DNS"),
        };
        let dns = dns::spawn(&mut tasks, server.clone(), listeners.clone(), leftovers, handles)?;

        let handles = kube_proxy::Handles {
            config: published.config.clone(),
            cache: published.cache.clone(),
            proxy: published.proxy.clone(),
            leftovers,
        };
        let kube_proxy = kube_proxy::spawn(&mut tasks, handles);

        let handles = state_file::Handles {
            node_name: node_name.clone(),
            config: config.read(|config| config.state.clone()),
            state_dir: state_dir.clone(),
            source: source.clone(),
            view: view.clone(),
            cache: published.cache.clone(),
            reconciler: reconciler.clone(),
            state: state_file_state,
        };
        let (state_file, saver) = state_file::spawn(&mut tasks, handles, saved_lists);

        if let Some(following) = following {
            let (dns, readiness) = (server.clone(), readiness.clone());
            let guard = NodeGuard {
                dns: dns.clone(),
                reconciler,
                dns_pod: dns_pod.clone(),
                dns_state: published.dns.clone(),
                readiness: readiness.clone(),
                config: published.config.clone(),
            };
            let handles = config_reload::Handles { following, dns, guard, readiness, config, state: config_file_state };
            config_reload::spawn(&mut tasks, handles);
        }

        let handles = events::Handles {
            node_name: node_name.clone(),
            source: source.clone(),
            inspector: inspector.clone(),
            config_file: published.config_file.clone(),
            proxy: published.proxy.clone(),
            problem_count,
        };
        let events = events::spawn(&mut tasks, handles);

        let handles = serve::Handles {
            published: published.clone(),
            health_checks: wanted_health_checks,
            unserved_checks,
            source: source.clone(),
            view: view.clone(),
            dns: server.clone(),
            listeners: listeners.clone(),
            probes,
        };
        let http = serve::spawn(&mut tasks, handles);

        let lookout = Lookout::new(published.clone(), server.clone(), listeners.clone());
        let status = StatusSources {
            node_name,
            source,
            view: view.clone(),
            published: published.clone(),
            inspector,
            lookout,
            dns: server.clone(),
            pods,
            state_dir: state_dir.clone(),
        };
        let handles = control::Handles { status, dns_pod, traffic, saver };
        let (control, successors) = control::spawn(&mut tasks, handles);

        let handles = leader::Handles {
            state_dir,
            listeners,
            readiness: readiness.clone(),
            view,
            proxy: published.proxy,
            switches: leader::Switches {
                dns,
                http,
                proxy,
                state_file: state_file.clone(),
                events,
                control,
                kube_proxy,
            },
            state: leadership,
        };
        leader::spawn(&mut tasks, handles, successors);
        Ok(Self { tasks, readiness, state_file, stopping, dns: server, journal })
    }

    pub fn readiness(&self) -> Readiness {
        self.readiness.clone()
    }

    /// Runs until `stop` returns or a part fails. Every kernel write is whole or undone, and the rules are meant to
    /// stay, so only forwarded queries and the state file have anything to finish.
    pub async fn run_until(mut self, stop: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
        let failure = async {
            while let Some(ended) = self.tasks.join_next().await {
                ended??;
            }
            Ok(())
        };
        let outcome = tokio::select! {
            biased;
            outcome = stop => outcome,
            outcome = failure => outcome,
        };
        self.stopping.set(Stopping(true));
        let ending = outcome.as_ref().map_or_else(|error| format!("fails: {error:#}"), |()| "is told to stop".into());
        self.journal.record(Kind::Daemon, None, format!("pid {} {ending}", std::process::id()));
        let (dns, deadline) = (self.dns.filter(|_| outcome.is_ok()), Instant::now() + DRAIN);
        if let Some(dns) = &dns {
            let _ = timeout_at(deadline, dns.finished()).await;
        }
        let _ = tokio::join!(self.state_file.off(), tokio::time::timeout(LAST_ENTRY, self.journal.flush()));
        // A DNS pod's sockets are served to the last, and a query that we have read is one that no successor gets.
        if let Some(dns) = &dns {
            dns.stop_reading(LAST_BATCH);
            let _ = timeout_at(deadline, dns.finished()).await;
        }
        outcome
    }
}
