//! One daemon at a time leads a node: it holds the lock, writes the Service rules and answers on the listeners.
//!
//! A successor syncs first, and then asks for the lock and the listeners. The predecessor answers DNS until the
//! successor serves, then stands by until it is stopped, and leads again if the successor leaves. `machine` decides
//! all that, and this file carries it out.

mod handover;
mod machine;

use std::fs::File;
use std::future::pending;
use std::io;
use std::time::Duration;

use anyhow::Context;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use portolan_common::cache::SharedView;
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use self::handover::{Inheritance, Link};
use self::machine::{Duties, Event, Facts, Lock, Machine, OVERDUE_AFTER, Predecessor};
use crate::daemon::listeners::Listeners;
use crate::daemon::part::{Switch, Tasks, until};
use crate::daemon::state::{Leadership, ProxyState, Publisher, Readiness, Subscriber};
use crate::daemon::state_dir::StateDir;

const LOCK_POLL: Duration = Duration::from_millis(20);
/// How long a free lock is left to a daemon that stands by. That one has the listeners, with queries waiting in them.
const DEFERENCE: Duration = Duration::from_millis(100);
const RECLAIM_POLL: Duration = Duration::from_millis(2);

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
    let (lock, predecessor, successor, asking) = Default::default();
    let duties = Duties::default();
    let leader = Leader { handles, successors, duties, lock, predecessor, successor, asking, told: false };
    tasks.spawn(leader.run());
}

struct Leader {
    handles: Handles,
    successors: mpsc::Receiver<UnixStream>,
    /// Those that have been carried out.
    duties: Duties,
    lock: Option<File>,
    predecessor: Option<Link>,
    successor: Option<Link>,
    /// Our request for the lead, which other events must not cut short.
    asking: Option<BoxFuture<'static, io::Result<Inheritance>>>,
    /// Whether the log has said that such a request failed.
    told: bool,
}

impl Leader {
    async fn run(mut self) -> anyhow::Result<()> {
        // Before any takeover, so that a daemon whose mode cannot work never disturbs one that does.
        self.handles.proxy.wait_for(|proxy| proxy.mode.is_some()).await;
        let mut machine = Machine::new(Instant::now());
        self.lock = self.handles.state_dir.try_lock()?;
        let mut event = self.lock.is_some().then_some(Event::Locked);
        if event.is_none() {
            tracing::info!("another daemon leads this node: taking over once the cache is synced");
        }
        loop {
            let (facts, now) = (facts(&self.handles), Instant::now());
            event.inspect(|event| machine.handle(*event, now));
            self.carry_out(machine.duties(facts, now)).await;
            event = self.next_event(facts).await?;
        }
    }

    /// The order keeps two promises: two daemons never write the Service rules at once, and one always answers.
    async fn carry_out(&mut self, new: Duties) {
        let old = std::mem::replace(&mut self.duties, new);
        let Handles { switches, listeners, state, state_dir, .. } = &self.handles;
        announce(old.leadership, new.leadership);
        if new.successor_is_overdue && !old.successor_is_overdue {
            tracing::warn!(
                "the successor has had the lead for {} s and is not ready, so the Service rules may be stale. \
                 Read its log, or stop it to give us the lead back",
                OVERDUE_AFTER.as_secs()
            );
        }
        state.set(new.leadership);
        let (wrote, writes) = (old.lock == Lock::Hold, new.lock == Lock::Hold);

        if wrote && !writes {
            tokio::join!(switches.control.off(), switches.events.off(), switches.kube_proxy.off());
            switches.state_file.off().await;
            switches.proxy.off().await;
            if let (Some(lock), Some(successor)) = (self.lock.take(), &mut self.successor) {
                successor.hand_over(lock, listeners.keep_all()).await;
            }
        }
        // The HTTP ports are opened before the control socket can say that we lead.
        tokio::join!(
            on_if(&switches.dns, new.answers_dns && !old.answers_dns),
            on_if(&switches.http, new.answers_http && !old.answers_http),
        );
        if writes && !wrote {
            tokio::join!(switches.state_file.on(), switches.proxy.on(), switches.events.on(), switches.control.on());
        }
        on_if(&switches.kube_proxy, new.removes_kube_proxys_rules && !old.removes_kube_proxys_rules).await;

        if let (Predecessor::Relieved | Predecessor::Dismissed, Some(link)) = (new.predecessor, &mut self.predecessor) {
            link.relieve().await;
        }
        self.predecessor.take_if(|_| matches!(new.predecessor, Predecessor::Unlinked | Predecessor::Dismissed));
        if old.answers_dns && !new.answers_dns {
            drop(listeners.keep_all());
            tokio::join!(switches.dns.off(), switches.http.off());
        }
        if !new.keeps_spares {
            listeners.set_spare(Vec::new());
        }
        if !new.asks_for_the_lead {
            self.asking = None;
        } else if self.asking.is_none() {
            self.asking = Some(handover::take_over(state_dir.path().to_owned()).boxed());
        }
    }

    /// `None` if only the facts have changed, or time has passed.
    async fn next_event(&mut self, known: Facts) -> anyhow::Result<Option<Event>> {
        let Handles { state_dir, listeners, readiness, view, proxy, .. } = &self.handles;
        let proxy_differs =
            |it: &ProxyState| (it.can_take_over, it.is_failing) != (known.can_take_over, known.cannot_write);
        Ok(Some(tokio::select! {
            biased;
            asked = or_never(self.asking.as_mut()) => {
                self.asking = None;
                match asked {
                    Ok(Inheritance { lock, listeners: inherited, predecessor }) => {
                        tracing::info!("took over the lock and {} listeners", inherited.len());
                        listeners.set_spare(inherited);
                        (self.lock, self.predecessor) = (Some(lock), Some(predecessor));
                        Event::Inherited
                    }
                    Err(error) => {
                        if !std::mem::replace(&mut self.told, true) {
                            tracing::warn!("cannot take over from the other daemon, trying again: {error}");
                        }
                        Event::NotHandedOver
                    }
                }
            }
            lock = seek_lock(state_dir, self.duties.lock) => {
                self.lock = Some(lock?);
                Event::Locked
            }
            serves = or_never(self.successor.as_mut().map(Link::hear)) => {
                self.successor.take_if(|_| !serves);
                if serves { Event::SuccessorServes } else { Event::SuccessorLeft }
            }
            _ = or_never(self.predecessor.as_mut().map(Link::hear)) => {
                self.predecessor = None;
                Event::PredecessorLeft
            }
            successor = self.successors.recv() => {
                let successor = successor.context("the control socket's task has ended")?;
                // One that asked too late is hung up on, and asks the next leader.
                if self.lock.is_none() {
                    return Ok(None);
                }
                self.successor = Some(Link::new(successor));
                Event::SuccessorAsks
            }
            () = view.synced(), if !known.has_view => return Ok(None),
            () = readiness.ready(), if !known.is_ready => return Ok(None),
            () = proxy.wait_for(proxy_differs) => return Ok(None),
            () = until(self.duties.until) => return Ok(None),
        }))
    }
}

fn facts(Handles { readiness, view, proxy, .. }: &Handles) -> Facts {
    let (can_take_over, cannot_write) = proxy.read(|proxy| (proxy.can_take_over, proxy.is_failing));
    Facts { can_take_over, has_view: view.load().is_synced(), is_ready: readiness.is_ready(), cannot_write }
}

fn announce(old: Leadership, new: Leadership) {
    use Leadership::{HandingOver, Leading, Retired, StandingBy, TakingOver};
    match (old, new) {
        (Leading, HandingOver) => tracing::info!("handing over to a successor"),
        (Leading, TakingOver) => {
            tracing::error!("the kernel does not take our rules: giving the lead back, and trying again later");
        }
        (HandingOver, StandingBy) => tracing::info!("the successor serves: standing by"),
        (HandingOver, Leading) => tracing::warn!("the successor did not get to serve: leading again"),
        (StandingBy | Retired, Leading) => tracing::warn!("our successor has ended: leading again"),
        (HandingOver | StandingBy, Retired) => tracing::info!("another daemon leads: closing our listeners"),
        _ => {}
    }
}

async fn seek_lock(state_dir: &StateDir, duty: Lock) -> anyhow::Result<File> {
    loop {
        match duty {
            Lock::Leave | Lock::Hold => pending().await,
            Lock::Reclaim => {}
            Lock::Await => {
                while StateDir::is_in_use(state_dir.path()) {
                    sleep(LOCK_POLL).await;
                }
                sleep(DEFERENCE).await;
            }
        }
        if let Some(lock) = state_dir.try_lock()? {
            return Ok(lock);
        }
        sleep(RECLAIM_POLL).await;
    }
}

async fn on_if(switch: &Switch, wanted: bool) {
    if wanted {
        switch.on().await;
    }
}

async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}

#[cfg(test)]
mod tests;
