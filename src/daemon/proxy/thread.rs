//! The thread that programs the kernel. It does what it is told, and looks for drift and dead backends in between.

use std::sync::mpsc::{self as blocking, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Context;
use portolan_common::cache::{Generation, View};
use portolan_common::config::ProxyConfig;
use portolan_common::model::{Service, ServiceKey};
use portolan_proxy::explain::PortReport;
use portolan_proxy::plan::Address;
use portolan_proxy::{Drift, FailoverReport, HealthChecks, Meter, Proxy};
use tokio::sync::{mpsc, oneshot};

use crate::daemon::state::{Heartbeat, Subscriber};

const DRIFT_POLL: Duration = Duration::from_millis(100);

pub enum Command {
    Sync(Batch),
    Reconfigure(Box<ProxyConfig>),
    Conflicts(oneshot::Sender<Vec<(ServiceKey, String)>>),
    Explain(Arc<Service>, oneshot::Sender<Vec<PortReport>>),
    Meter(oneshot::Sender<std::io::Result<Meter>>),
    ServicesAt(Vec<Address>, oneshot::Sender<Vec<Option<ServiceKey>>>),
}

pub struct Batch {
    pub view: View,
    pub changed: Vec<ServiceKey>,
    /// The frontends on which our DNS answers.
    pub dns: Vec<Address>,
    /// That of the last update in `view`.
    pub generation: Generation,
}

pub enum Event {
    /// The outcome has the health checks, if they changed.
    Synced {
        generation: Generation,
        took: Duration,
        outcome: Result<Option<HealthChecks>, portolan_proxy::Error>,
    },
    Drifted(Drift),
    /// The report has changed, or `stale` has Services that must be planned again.
    Failover {
        stale: Vec<ServiceKey>,
        report: FailoverReport,
    },
}

/// The control thread's end. The thread stops when this is dropped.
pub struct ProxyThread {
    pub(super) commands: Arc<blocking::Sender<Command>>,
    pub(super) events: mpsc::Receiver<Event>,
}

impl ProxyThread {
    pub fn start(proxy: Proxy, heartbeat: Heartbeat) -> anyhow::Result<Self> {
        let ((commands, inbox), (outbox, events)) = (blocking::channel(), mpsc::channel(1));
        let thread = std::thread::Builder::new().name("proxy".into());
        thread.spawn(move || run(proxy, &inbox, &outbox, &heartbeat)).context("cannot start the proxy thread")?;
        Ok(Self { commands: Arc::new(commands), events })
    }

    pub fn send(&self, command: Command) {
        // If the thread has ended, `next_event` says so.
        let _ = self.commands.send(command);
    }

    /// It loses nothing if it is cancelled.
    pub async fn next_event(&mut self) -> anyhow::Result<Event> {
        self.events.recv().await.context("the proxy thread has ended")
    }

    /// A way to the thread that does not keep it running.
    pub fn inbox(&self) -> Inbox {
        Arc::downgrade(&self.commands)
    }

    /// Returns once the thread has finished its batch and dropped the proxy.
    pub async fn stop(self) {
        let Self { commands, mut events } = self;
        drop(commands);
        while events.recv().await.is_some() {}
    }
}

pub type Inbox = Weak<blocking::Sender<Command>>;

/// Asks the proxy thread, which answers between batches. Each answer is `None` while there is no such thread.
#[derive(Clone)]
pub struct Handle(pub(super) Subscriber<Inbox>);

impl Handle {
    /// Each Service that does not get an address which it asks for, or that the mode does not serve in full, and why.
    pub async fn conflicts(&self) -> Option<Vec<(ServiceKey, String)>> {
        self.ask(Command::Conflicts).await
    }

    pub async fn explain(&self, service: Arc<Service>) -> Option<Vec<PortReport>> {
        self.ask(|reply| Command::Explain(service, reply)).await
    }

    pub async fn meter(&self) -> Option<std::io::Result<Meter>> {
        self.ask(Command::Meter).await
    }

    /// The Service of each frontend.
    pub async fn services_at(&self, frontends: Vec<Address>) -> Option<Vec<Option<ServiceKey>>> {
        self.ask(|reply| Command::ServicesAt(frontends, reply)).await
    }

    async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.0.read(Weak::upgrade)?.send(command(reply)).ok()?;
        answer.await.ok()
    }
}

fn run(mut proxy: Proxy, inbox: &blocking::Receiver<Command>, outbox: &mpsc::Sender<Event>, heartbeat: &Heartbeat) {
    let (mut next_look, mut reported) = (Instant::now(), FailoverReport::default());
    loop {
        heartbeat.beat();
        let now = Instant::now();
        if now >= next_look {
            next_look = now + DRIFT_POLL;
            let drift = proxy.drift();
            if drift != Drift::None {
                let _ = outbox.blocking_send(Event::Drifted(drift));
            } else if let Some(stale) = proxy.watch_backends() {
                let report = proxy.failover_report();
                if !stale.is_empty() || report != reported {
                    reported = report.clone();
                    let _ = outbox.blocking_send(Event::Failover { stale, report });
                }
            }
        }
        match inbox.recv_timeout(next_look - now) {
            Ok(Command::Sync(Batch { view, changed, dns, generation })) => {
                let started = Instant::now();
                let outcome = proxy.sync(&view, changed, dns);
                let _ = outbox.blocking_send(Event::Synced { generation, took: started.elapsed(), outcome });
            }
            Ok(Command::Reconfigure(config)) => proxy.reconfigure(&config),
            Ok(Command::Conflicts(reply)) => drop(reply.send(proxy.problems())),
            Ok(Command::Explain(service, reply)) => drop(reply.send(proxy.explain(&service))),
            Ok(Command::Meter(reply)) => drop(reply.send(proxy.meter())),
            Ok(Command::ServicesAt(frontends, reply)) => {
                drop(reply.send(frontends.into_iter().map(|it| proxy.service_at(it).cloned()).collect()));
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
