//! Decides what a daemon does among those of its node. It is pure: events, facts and the time go in, duties come out.
//!
//! Whoever holds a listener serves it, or is linked to a successor that has the same socket.

use std::time::Duration;

use tokio::time::Instant;

use crate::daemon::state::Leadership;

pub const ASK_AGAIN: Duration = Duration::from_secs(1);
/// Time for every listener to be claimed, after which those that we inherited and have no use for are closed.
pub const SPARES_KEPT: Duration = Duration::from_secs(2);
/// The same for a daemon that does not become ready.
pub const SPARES_KEPT_UNREADY: Duration = Duration::from_secs(30);
/// How long a successor tries in vain to write the kernel, before it gives the lead back.
pub const GIVE_BACK_AFTER: Duration = Duration::from_secs(2);
/// How long it then leaves the lock alone.
const ABSTENTION: Duration = Duration::from_secs(2);
/// The pause before it asks again. It doubles, since each try holds up the node's updates.
pub const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// How long after a successor's end its lock must have fallen free. If not, another daemon has it.
pub const RECLAIM_WITHIN: Duration = Duration::from_millis(250);
/// How long a successor may take to serve, before we warn of it.
pub const OVERDUE_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// We found the lock free, and took it.
    Locked,
    /// The leader gave us the lock and its listeners.
    Inherited,
    NotHandedOver,
    SuccessorAsks,
    SuccessorServes,
    /// It has ended, given the lead back, or stands by for a successor of its own.
    SuccessorLeft,
    PredecessorLeft,
}

/// What the daemon's other parts say.
#[derive(Clone, Copy, Debug)]
pub struct Facts {
    pub can_take_over: bool,
    pub has_view: bool,
    pub is_ready: bool,
    /// The last write of the Service rules failed.
    pub cannot_write: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Duties {
    pub leadership: Leadership,
    pub lock: Lock,
    pub asks_for_the_lead: bool,
    pub answers_dns: bool,
    pub answers_http: bool,
    pub removes_kube_proxys_rules: bool,
    /// Whether listeners that no part uses stay open.
    pub keeps_spares: bool,
    pub predecessor: Predecessor,
    pub successor_is_overdue: bool,
    /// When these change, if nothing happens before.
    pub until: Option<Instant>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Lock {
    #[default]
    Leave,
    /// Take it if it stays free. A daemon that has the listeners comes first.
    Await,
    Reclaim,
    /// Keep it, and write the Service rules.
    Hold,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Predecessor {
    /// There is none, or it is not to count on us any more.
    #[default]
    Unlinked,
    Answering,
    Relieved,
    /// Relieved, and then unlinked.
    Dismissed,
}

#[derive(Clone, Copy)]
enum Role {
    /// It holds nothing. One that has been succeeded never asks for the lead.
    Waiting {
        lock_from: Instant,
        ask_from: Option<Instant>,
    },
    Leading {
        ready_since: Option<Instant>,
        failing_since: Option<Instant>,
    },
    /// The lock has gone to a successor. If that has left, we try to get it back until `reclaim_by`.
    Succeeded {
        since: Instant,
        is_relieved: bool,
        reclaim_by: Option<Instant>,
    },
}

pub struct Machine {
    role: Role,
    predecessor: Predecessor,
    answers_dns: bool,
    answers_http_since: Option<Instant>,
    pause: Duration,
}

impl Machine {
    pub fn new(now: Instant) -> Self {
        Self::waiting(now, Some(now), FIRST_PAUSE)
    }

    /// An event that does not fit the role changes nothing.
    pub fn handle(&mut self, event: Event, now: Instant) {
        let leading = Role::Leading { ready_since: None, failing_since: None };
        match (event, &mut self.role) {
            (Event::Locked, _) => self.role = leading,
            (Event::Inherited, _) => (self.role, self.predecessor) = (leading, Predecessor::Answering),
            (Event::NotHandedOver, Role::Waiting { ask_from: Some(from), .. }) => *from = now + ASK_AGAIN,
            (Event::SuccessorAsks, Role::Leading { .. }) => {
                self.role = Role::Succeeded { since: now, is_relieved: false, reclaim_by: None };
            }
            (Event::SuccessorServes, Role::Succeeded { is_relieved, .. }) => {
                (*is_relieved, self.answers_dns, self.answers_http_since) = (true, false, None);
                // One daemon that stands by is enough, and ours are the newer listeners.
                if self.predecessor != Predecessor::Unlinked {
                    self.predecessor = Predecessor::Dismissed;
                }
            }
            (Event::SuccessorLeft, Role::Succeeded { reclaim_by, .. }) => *reclaim_by = Some(now + RECLAIM_WITHIN),
            (Event::PredecessorLeft, _) => self.predecessor = Predecessor::Unlinked,
            _ => {}
        }
    }

    pub fn duties(&mut self, facts: Facts, now: Instant) -> Duties {
        self.advance(facts, now);
        let mut until = None::<Instant>;
        let mut is_past = |instant: Option<Instant>| {
            until = until.into_iter().chain(instant.filter(|instant| *instant > now)).min();
            instant.is_some_and(|instant| instant <= now)
        };
        let mut duties = Duties {
            answers_dns: self.answers_dns,
            answers_http: self.answers_http_since.is_some(),
            predecessor: self.predecessor,
            ..Duties::default()
        };
        is_past(self.deadline());
        match self.role {
            Role::Waiting { lock_from, ask_from } => {
                duties.leadership = if ask_from.is_some() { Leadership::TakingOver } else { Leadership::Retired };
                duties.lock = if is_past(Some(lock_from)) { Lock::Await } else { Lock::Leave };
                duties.asks_for_the_lead = is_past(ask_from) && facts.can_take_over;
            }
            Role::Leading { ready_since, .. } => {
                (duties.leadership, duties.lock) = (Leadership::Leading, Lock::Hold);
                let is_settled = is_past(ready_since.map(|since| since + SPARES_KEPT));
                let is_late = is_past(self.answers_http_since.map(|since| since + SPARES_KEPT_UNREADY));
                (duties.removes_kube_proxys_rules, duties.keeps_spares) = (is_settled, !is_settled && !is_late);
            }
            Role::Succeeded { since, is_relieved, reclaim_by } => {
                duties.leadership = if is_relieved { Leadership::StandingBy } else { Leadership::HandingOver };
                duties.lock = if reclaim_by.is_some() { Lock::Reclaim } else { Lock::Leave };
                duties.keeps_spares = true;
                duties.successor_is_overdue = !is_relieved && is_past(Some(since + OVERDUE_AFTER));
            }
        }
        Duties { until, ..duties }
    }

    fn waiting(lock_from: Instant, ask_from: Option<Instant>, pause: Duration) -> Self {
        let (role, predecessor) = (Role::Waiting { lock_from, ask_from }, Predecessor::Unlinked);
        Self { role, predecessor, answers_dns: false, answers_http_since: None, pause }
    }

    fn advance(&mut self, facts: Facts, now: Instant) {
        if let Role::Leading { ready_since, failing_since } = &mut self.role {
            *ready_since = ready_since.or(facts.is_ready.then_some(now));
            *failing_since = facts.cannot_write.then(|| failing_since.unwrap_or(now));
        }
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            *self = match self.role {
                Role::Leading { .. } => {
                    Self::waiting(now + ABSTENTION, Some(now + self.pause), (2 * self.pause).min(LONGEST_PAUSE))
                }
                _ => Self::waiting(now, None, self.pause),
            };
        }
        if let Role::Leading { .. } | Role::Succeeded { is_relieved: false, .. } = self.role {
            // A predecessor gives better answers than we do until we have a view, and better probes until we are ready.
            let is_needed = self.predecessor != Predecessor::Answering || (facts.has_view && facts.is_ready);
            self.answers_dns |= is_needed || facts.has_view;
            self.answers_http_since = self.answers_http_since.or(is_needed.then_some(now));
            if is_needed && self.predecessor == Predecessor::Answering {
                self.predecessor = Predecessor::Relieved;
            }
        }
    }

    /// When we let go of everything: to give the lead back, or because a stranger has it.
    fn deadline(&self) -> Option<Instant> {
        match self.role {
            Role::Leading { failing_since: Some(since), .. } if self.predecessor == Predecessor::Answering => {
                Some(since + GIVE_BACK_AFTER)
            }
            Role::Succeeded { reclaim_by, .. } => reclaim_by,
            _ => None,
        }
    }
}
