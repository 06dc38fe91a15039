//! How a part runs: as a task of the control thread, with a switch if only the node's leading daemon may run it.

use std::future::pending;

use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

/// The daemon's tasks. One that returns an error ends the daemon.
pub type Tasks = JoinSet<anyhow::Result<()>>;

/// Each is acknowledged by dropping its sender.
enum Command {
    On(oneshot::Sender<()>),
    Off(oneshot::Sender<()>),
}

/// The part starts out switched off. The queue needs no limit, since each caller waits for its acknowledgement.
pub fn switch() -> (Switch, Switched) {
    let (sender, commands) = mpsc::unbounded_channel();
    (Switch(sender), Switched { commands, starting: None })
}

/// The leader's end.
#[derive(Clone)]
pub struct Switch(mpsc::UnboundedSender<Command>);

impl Switch {
    /// Returns once the part has run up to its first wait. Only its condition can say that it works.
    pub async fn on(&self) {
        self.send(Command::On).await;
    }

    /// Returns once the part has stopped.
    pub async fn off(&self) {
        self.send(Command::Off).await;
    }

    async fn send(&self, command: fn(oneshot::Sender<()>) -> Command) {
        let (acknowledge, acknowledged) = oneshot::channel();
        // If the part has ended, the daemon is about to.
        let _ = self.0.send(command(acknowledge));
        let _ = acknowledged.await;
    }
}

/// The part's end.
pub struct Switched {
    commands: mpsc::UnboundedReceiver<Command>,
    starting: Option<oneshot::Sender<()>>,
}

/// [`Switch::off`] waits until this is dropped, which lets the part clean up first.
pub struct Stopping {
    _acknowledge: oneshot::Sender<()>,
}

impl Switched {
    /// Waits until the part is switched on. It loses nothing if it is cancelled.
    pub async fn on(&mut self) {
        while self.starting.is_none() {
            if let Command::On(acknowledge) = self.next().await {
                self.starting = Some(acknowledge);
            }
        }
    }

    /// Starts `work` when the part is switched on, and drops it when the part is switched off.
    pub async fn while_on(&mut self, work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<Stopping> {
        self.on().await;
        let off = async {
            self.starting = None;
            loop {
                if let Command::Off(_acknowledge) = self.next().await {
                    return Stopping { _acknowledge };
                }
            }
        };
        tokio::select! {
            // The work has its first turn before the leader hears that it has begun.
            biased;
            Err(error) = work => Err(error),
            stopping = off => Ok(stopping),
        }
    }

    async fn next(&mut self) -> Command {
        match self.commands.recv().await {
            Some(command) => command,
            None => pending().await,
        }
    }
}

/// Sleeps until the deadline, or for ever if there is none.
pub async fn until(deadline: Option<impl Into<tokio::time::Instant>>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => pending().await,
    }
}
