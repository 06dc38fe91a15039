//! One daemon at a time leads a node: it holds the lock, writes the Service rules and answers on the listeners.
//!
//! A successor syncs first, and then asks for the lock and the listeners. The predecessor answers DNS until the
//! successor serves, then stands by until it is stopped, and leads again if the lock falls free.

mod handover;

use std::fs::File;
use std::future::pending;
use std::time::Duration;

use anyhow::Context;
use portolan_common::cache::SharedView;
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::time::sleep;

use self::handover::{Inheritance, Predecessor};
use crate::daemon::listeners::Listeners;
use crate::daemon::part::{Switch, Tasks};
use crate::daemon::state::{Leadership, ProxyState, Publisher, Readiness, Subscriber};
use crate::daemon::state_dir::StateDir;

/// Queries wait in the sockets for at most this long when a successor dies.
const LOCK_POLL: Duration = Duration::from_millis(20);
const TAKE_OVER_RETRY: Duration = Duration::from_secs(1);
/// Time for every listener to be claimed, after which those that we inherited and have no use for are closed.
const SPARES_KEPT: Duration = Duration::from_secs(2);

pub struct Handles {
    pub state_dir: StateDir,
    pub listeners: Listeners,
    pub readiness: Readiness,
    pub view: SharedView,
    pub proxy: Subscriber<ProxyState>,
    pub switches: Switches,
    pub state: Publisher<Leadership>,
}

/// The parts that run only while this daemon leads.
pub struct Switches {
    pub dns: Switch,
    pub http: Switch,
    pub proxy: Switch,
    pub state_file: Switch,
    pub events: Switch,
    pub control: Switch,
    pub kube_proxy: Switch,
}

/// `successors` gives the connection of each daemon that asks for our place.
pub fn spawn(tasks: &mut Tasks, handles: Handles, successors: mpsc::Receiver<UnixStream>) {
    tasks.spawn(Leader(handles).run(successors));
}

struct Leader(Handles);

impl Leader {
    async fn run(self, mut successors: mpsc::Receiver<UnixStream>) -> anyhow::Result<()> {
        let Handles { state_dir, proxy, state, .. } = &self.0;
        // Before any takeover, so that a daemon whose mode cannot work never disturbs one that does.
        proxy.wait_for(|proxy| proxy.mode.is_some()).await;
        let (mut lock, mut predecessor) = match state_dir.try_lock()? {
            Some(lock) => (lock, None),
            None => {
                tracing::info!("another daemon leads this node: taking over once the cache is synced");
                state.set(Leadership::TakingOver);
                tokio::select! {
                    lock = self.wait_for_lock() => (lock?, None),
                    inherited = self.take_over() => inherited,
                }
            }
        };
        loop {
            self.lead(lock, predecessor.take(), &mut successors).await?;
            state.set(Leadership::StandingBy);
            lock = self.wait_for_lock().await?;
            tracing::warn!("our successor has ended: leading again");
        }
    }

    async fn wait_for_lock(&self) -> anyhow::Result<File> {
        loop {
            if let Some(lock) = self.0.state_dir.try_lock()? {
                return Ok(lock);
            }
            sleep(LOCK_POLL).await;
        }
    }

    async fn take_over(&self) -> (File, Option<Predecessor>) {
        let Handles { state_dir, listeners, proxy, .. } = &self.0;
        proxy.wait_for(|proxy| proxy.can_take_over).await;
        let mut told = false;
        loop {
            match handover::take_over(state_dir.path()).await {
                Ok(Inheritance { lock, listeners: inherited, predecessor }) => {
                    tracing::info!("took over the lock and {} listeners", inherited.len());
                    listeners.set_spare(inherited);
                    return (lock, Some(predecessor));
                }
                Err(error) if !std::mem::replace(&mut told, true) => {
                    tracing::warn!("cannot take over from the other daemon, trying again: {error}");
                }
                Err(_) => {}
            }
            sleep(TAKE_OVER_RETRY).await;
        }
    }

    /// Leads until a successor has taken over, or has tried to.
    async fn lead(
        &self,
        lock: File,
        predecessor: Option<Predecessor>,
        successors: &mut mpsc::Receiver<UnixStream>,
    ) -> anyhow::Result<()> {
        let Handles { switches, state, .. } = &self.0;
        state.set(Leadership::Leading);
        let answer = async {
            self.start_answering(predecessor).await;
            pending().await
        };
        let write = async {
            let successor = tokio::select! {
                successor = successors.recv() => successor,
                () = self.start_writing() => successors.recv().await,
            };
            self.hand_over(successor.context("the control socket's task has ended")?, lock).await
        };
        tokio::select! {
            // The HTTP ports are opened before the control socket can say that we lead.
            biased;
            outcome = answer => outcome,
            outcome = write => outcome,
        }?;
        tokio::join!(switches.dns.off(), switches.http.off());
        Ok(())
    }

    /// A predecessor gives better answers than we do until we have a view, and better probes until we are ready.
    async fn start_answering(&self, predecessor: Option<Predecessor>) {
        let Handles { readiness, view, switches, .. } = &self.0;
        let Some(predecessor) = predecessor else {
            tokio::join!(switches.dns.on(), switches.http.on());
            return;
        };
        view.synced().await;
        switches.dns.on().await;
        readiness.ready().await;
        switches.http.on().await;
        predecessor.relieve().await;
    }

    async fn start_writing(&self) {
        let Handles { listeners, readiness, switches, .. } = &self.0;
        tokio::join!(switches.state_file.on(), switches.proxy.on(), switches.events.on(), switches.control.on());
        readiness.ready().await;
        sleep(SPARES_KEPT).await;
        listeners.set_spare(Vec::new());
        switches.kube_proxy.on().await;
    }

    /// The proxy thread has stopped before the lock goes, so two daemons never write the Service rules at once. DNS
    /// goes on until the successor serves, which is safe because each daemon has a DNS table of its own.
    async fn hand_over(&self, successor: UnixStream, lock: File) -> anyhow::Result<()> {
        let Handles { listeners, switches, state, .. } = &self.0;
        tracing::info!("handing over to a successor");
        state.set(Leadership::HandingOver);
        tokio::join!(switches.control.off(), switches.events.off(), switches.kube_proxy.off());
        switches.state_file.off().await;
        switches.proxy.off().await;
        let sockets = listeners.duplicates()?;
        match handover::hand_over(successor, lock, &sockets).await {
            Ok(()) => tracing::info!("the successor serves: standing by"),
            Err(error) => tracing::warn!("the successor did not get to serve: {error}"),
        }
        listeners.set_spare(sockets);
        Ok(())
    }
}

#[cfg(test)]
mod tests;
