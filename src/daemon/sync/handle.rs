//! How the daemon's other parts talk to the reconciler.

use std::sync::Arc;

use anyhow::Context;
use portolan_common::cache::{Checkpoint, Generation, View};
use portolan_common::model::{Service, ServiceKey};
use tokio::sync::{mpsc, oneshot};

use super::lookup::Problem;

/// What new names wait for before they are published.
pub enum Role {
    /// Nothing is published yet: another daemon leads, or we have only just started.
    Dormant,
    /// For this daemon's proxy, which gets every update, and acknowledges them with [`Handle::programmed`].
    /// The queue needs no limit: the proxy merges what arrives, whether or not the kernel keeps up.
    Proxy(mpsc::UnboundedSender<Update>),
    /// For nothing, since the proxy is off.
    DnsOnly,
    /// For a proxy that we cannot see, such as a successor's. They wait as long as they ever do.
    Waiting,
}

/// A synced view, and the Services in which it differs from the one before.
pub struct Update {
    pub view: View,
    pub changed: Vec<ServiceKey>,
    pub generation: Generation,
}

pub enum Command {
    SetRole(Role),
    Programmed(Generation),
    Restore { view: View, current_at: u64 },
    LatestView(oneshot::Sender<View>),
    Checkpoint(oneshot::Sender<Checkpoint>),
    Problems(oneshot::Sender<Vec<Problem>>),
    Service(ServiceKey, oneshot::Sender<anyhow::Result<(Arc<Service>, Vec<String>)>>),
}

#[derive(Clone)]
pub struct Handle(mpsc::UnboundedSender<Command>);

impl Handle {
    /// The queue of commands needs no limit: each part has at most one or two under way.
    pub fn channel() -> (Self, mpsc::UnboundedReceiver<Command>) {
        let (sender, commands) = mpsc::unbounded_channel();
        (Self(sender), commands)
    }

    pub fn set_role(&self, role: Role) {
        self.send(Command::SetRole(role));
    }

    /// The kernel holds every update up to this one.
    pub fn programmed(&self, generation: Generation) {
        self.send(Command::Programmed(generation));
    }

    /// Serves `view`, which was current at that Unix time, until there is a live one.
    pub fn restore(&self, view: View, current_at: u64) {
        self.send(Command::Restore { view, current_at });
    }

    /// The newest view, with names that may not be published yet.
    pub async fn latest_view(&self) -> anyhow::Result<View> {
        self.ask(Command::LatestView).await
    }

    /// It blocks, so it is not for the control thread. `None` if the reconciler has ended.
    pub fn checkpoint(&self) -> Option<Checkpoint> {
        let (reply, answer) = oneshot::channel();
        self.send(Command::Checkpoint(reply));
        answer.blocking_recv().ok()
    }

    /// The objects that the cache cannot serve in full.
    pub async fn problems(&self) -> anyhow::Result<Vec<Problem>> {
        self.ask(Command::Problems).await
    }

    /// The Service, with the problems of its object and of its slices.
    pub async fn service(&self, key: ServiceKey) -> anyhow::Result<(Arc<Service>, Vec<String>)> {
        self.ask(|reply| Command::Service(key, reply)).await?
    }

    async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> anyhow::Result<T> {
        let (reply, answer) = oneshot::channel();
        self.send(command(reply));
        answer.await.context("the reconciler has ended")
    }

    fn send(&self, command: Command) {
        // If the reconciler has ended, the daemon is about to.
        let _ = self.0.send(command);
    }
}
