//! The server's threads, and the settings that it keeps up to date.

use std::io;
use std::net::{TcpListener, UdpSocket};
use std::sync::Arc;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use portolan_common::cache::SharedView;
use portolan_common::config::{Config, Domain};
use portolan_common::model::{Clusterset, NodePods, Watched};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;

use crate::answer::Beside;
use crate::engine::Engine;
use crate::follow::{Inputs, follow_the_node};
use crate::listen::{Connections, tcp, udp};
use crate::liveness::Liveness;
use crate::{Audience, Error, HeldBack, Interest, Listening, Stats, Tracer, files};

/// How often runtimes show that they are alive.
const PULSE: Duration = Duration::from_millis(500);

/// Bound sockets to serve on. Other processes may hold them too: they are never shut down.
pub struct Sockets {
    /// Each gets a thread.
    pub udp: Vec<UdpSocket>,
    pub tcp: TcpListener,
    pub audience: Audience,
}

/// Dropping this stops reading and accepting, within milliseconds and without waiting, and loses nothing that was
/// taken. A UDP socket stays open until its last waiting query is answered, which takes a few seconds at most.
#[must_use = "the sockets are closed when this is dropped"]
pub struct Serving {
    _udp: Vec<udp::Listener>,
    tcp: AbortHandle,
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.tcp.abort();
    }
}

/// Keep it for as long as any [`Serving`]: without it, only cluster names over UDP are answered.
pub struct Server {
    engine: Arc<Engine>,
    inputs: Arc<Mutex<Inputs>>,
    liveness: Arc<Liveness>,
    connections: Arc<Connections>,
    udp_threads: usize,
    /// Apart from forwarding, so that a flood of external names does not slow cluster names over TCP either.
    tcp: Runtime,
    _forwarding: Runtime,
    _follower: mpsc::Sender<()>,
}

impl Server {
    pub fn start(config: &Config, view: SharedView) -> Result<Self, Error> {
        let inputs = Inputs::read(config);
        let settings = inputs.settings(None)?;

        let liveness = Liveness::new();
        let forwarding = Runtime::start("dns-forward", &liveness).map_err(Error::Thread)?;
        let tcp = Runtime::start("dns-tcp", &liveness).map_err(Error::Thread)?;
        let engine = Arc::new(Engine::new(settings, view, forwarding.handle.clone()));
        let inputs = Arc::new(Mutex::new(inputs));
        let (_follower, stopped) = mpsc::channel();
        let (followed, followers_inputs) = (engine.clone(), inputs.clone());
        // On a thread of its own, since a file may take long to read, or hang with its file system.
        let follower = std::thread::Builder::new().name("dns-files".into());
        follower.spawn(move || follow_the_node(&followed, &followers_inputs, &stopped)).map_err(Error::Thread)?;
        let udp_threads = match config.dns.threads {
            0 => std::thread::available_parallelism().map_or(1, |cpus| (cpus.get() / 4).clamp(1, 4)),
            threads => threads.into(),
        };
        Ok(Self {
            engine,
            inputs,
            liveness,
            connections: Arc::default(),
            udp_threads,
            tcp,
            _forwarding: forwarding,
            _follower,
        })
    }

    /// How many UDP sockets each listener should have. It does not change while the server runs.
    pub fn udp_threads(&self) -> usize {
        self.udp_threads
    }

    pub fn serve(&self, Sockets { udp, tcp, audience }: Sockets) -> io::Result<Serving> {
        tcp.set_nonblocking(true)?;
        let listener = {
            let _runtime = self.tcp.handle.enter();
            tokio::net::TcpListener::from_std(tcp)?
        };
        let start = |socket| udp::Listener::start(self.engine.clone(), socket, audience, self.liveness.clone());
        let _udp = udp.into_iter().map(start).collect::<io::Result<_>>()?;
        let tcp = self.tcp.handle.spawn(tcp::serve(self.engine.clone(), self.connections.clone(), listener, audience));
        Ok(Serving { _udp, tcp: tcp.abort_handle() })
    }

    /// Waits for a moment at which no query waits for its answer, and no new TCP connection for its first query.
    pub async fn finished(&self) {
        self.engine.finished().await;
    }

    /// Leaves all further datagrams to whoever shares the sockets. Blocks until the replies to those already read are
    /// sent or deferred, and gives up after `patience` if a thread is stuck.
    pub fn stop_reading(&self, patience: std::time::Duration) {
        if let Some(mut may_read) = self.engine.may_read.try_write_for(patience) {
            *may_read = false;
        }
    }

    /// False if a thread is stuck or dead.
    pub fn is_alive(&self) -> bool {
        self.liveness.is_alive(Instant::now())
    }

    /// False sooner than [`Self::is_alive`]: when clients would be better off with another server.
    pub fn is_responsive(&self) -> bool {
        self.liveness.is_responsive(Instant::now())
    }

    /// Applies to the next query, and loses none. After an error, the old settings stay.
    pub fn reconfigure(&self, config: &Config) -> Result<(), Error> {
        let mut inputs = self.inputs.lock();
        let new = inputs.with(config);
        new.apply(&self.engine)?;
        *inputs = new;
        Ok(())
    }

    /// With the settings that are in force now.
    pub fn tracer(&self) -> Tracer {
        Tracer::in_force(self.engine.clone())
    }

    /// With other settings, which no client gets to see. There may be one such at a time. It reads their files.
    pub fn tracer_with(&self, config: &Config) -> Result<Tracer, Error> {
        let settings = self.inputs.lock().with(config).settings(Some(&self.engine.settings.load_full()))?;
        Ok(Tracer::candidate(self.engine.clone(), settings))
    }

    pub fn listen_in(&self, interest: Interest) -> Listening {
        Listening::start(self.engine.clone(), interest)
    }

    /// The search domains that the kubelet takes from the node. It may read a file.
    pub fn node_search(config: &Config) -> Vec<Domain> {
        config.dns.node_search.clone().unwrap_or_else(|| files::search_domains(&config.dns.resolv_conf))
    }

    /// For `dns.autopath` and `dns.verifyPodNames`, and to name clients.
    pub fn set_pods(&self, pods: Watched<NodePods>) {
        let pods = Arc::new(pods);
        self.engine.change_beside(|old| Beside { pods: pods.clone(), ..old.clone() });
    }

    /// For `dns.multicluster`.
    pub fn set_clusterset(&self, clusterset: Watched<Clusterset>) {
        let clusterset = Arc::new(clusterset);
        self.engine.change_beside(|old| Beside { clusterset: clusterset.clone(), ..old.clone() });
    }

    /// The clients that have run into a limit in the last minute, the worst first.
    pub fn held_back(&self) -> Vec<HeldBack> {
        self.engine.held_back.recent(self.engine.beside.load().pods.known.as_ref(), Instant::now())
    }

    /// Why a setting does not do all that it should.
    pub fn warnings(&self) -> Vec<String> {
        let (settings, beside) = (self.engine.settings.load(), self.engine.beside.load());
        let pods = beside.pods.fault.iter().filter(|_| settings.needs_pods).map(|fault| {
            format!("dns.autopath and dns.verifyPodNames need the node's Pods, which cannot be watched: {fault}")
        });
        let imports =
            beside.clusterset.fault.iter().map(|fault| format!("dns.multicluster has no current data: {fault}"));
        settings.faults.iter().cloned().chain(pods).chain(imports).collect()
    }

    pub fn stats(&self) -> Stats {
        let forwarder = self.engine.settings.load().forwarder.clone();
        let (cache_entries, cache_bytes) = forwarder.cache.usage();
        Stats {
            cache_entries,
            cache_bytes,
            tcp_connections: self.connections.count(),
            limits: self.engine.held_back.totals(),
            upstreams: forwarder.upstream_stats(),
            ..Stats::sum(&self.engine.counters)
        }
    }
}

/// A single-threaded runtime that ends, without anyone waiting for it, when this is dropped.
struct Runtime {
    handle: Handle,
    _stop: oneshot::Sender<()>,
}

impl Runtime {
    fn start(name: &str, liveness: &Arc<Liveness>) -> io::Result<Self> {
        let (_stop, mut stopped) = oneshot::channel();
        let (started, handle) = mpsc::channel();
        let pulse = liveness.register();
        // Built on its own thread, because a runtime must not be dropped inside another.
        std::thread::Builder::new().name(name.into()).spawn(move || {
            let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => runtime,
                Err(error) => return drop(started.send(Err(error))),
            };
            let _ = started.send(Ok(runtime.handle().clone()));
            runtime.block_on(async {
                while tokio::time::timeout(PULSE, &mut stopped).await.is_err() {
                    pulse.busy(Instant::now());
                }
            });
        })?;
        Ok(Self { handle: handle.recv().map_err(io::Error::other)??, _stop })
    }
}
