//! The backends of one Service port that have left attempts unanswered, and what becomes of each.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use jiff::Timestamp;
use portolan_common::config::FailoverConfig;

use super::odds::Tally;
use super::{Counts, Ejection, Standing, Verdicts};
use crate::plan::{Backend, Plan, Refusals, has};

/// A run of failures ejects a backend if chance would bring it about less often than this.
const CHANCE_AMONG_KNOWN_CLIENTS: f64 = 1e-4;
/// A denied client can go on failing for ever, so it gets many more rolls of the dice.
const CHANCE_AMONG_ALL_CLIENTS: f64 = 1e-9;
/// How long the attempts of a trial may wait for a distant backend, before they are sent elsewhere.
const TRIAL_PATIENCE: Duration = Duration::from_secs(2);
/// After this, it no longer matters whose attempts went unanswered.
const LONG_SILENCE: Duration = Duration::from_secs(20);
/// How long a failure keeps hints and affinity from a backend that is not ejected. It spans a client's third pause.
const DOUBT: Duration = Duration::from_secs(5);
/// Answers elsewhere that come this soon after a failed attempt met the same network.
const SAME_MOMENT: Duration = Duration::from_millis(500);
/// Doubts that come and go must not each cost a change of the rules.
const SUSPICION: Duration = Duration::from_secs(10);
/// Nothing is held against a backend that could have been tried for this long, and was not.
const MEMORY: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(super) struct Port {
    pub verdicts: Verdicts,
    runs: HashMap<SocketAddr, Run>,
    suspected_until: Option<Instant>,
    /// When each backend was readmitted whose answer came only after its trial. It would seem silent again at once.
    distant: HashMap<SocketAddr, Instant>,
    /// A backend's attempts count here once it answers. So one dead backend does not excuse another.
    answering: Answering,
}

#[derive(Clone, Copy, Default)]
struct Answering {
    known_clients: Tally,
    all_clients: Tally,
}

/// The attempts at one backend since its last answer.
struct Run {
    began: Instant,
    last_tried: Instant,
    last_known_try: Option<Instant>,
    /// Whether affinity has let its clients go, so that their attempts can be compared with those at other backends.
    has_freed_clients: bool,
    counts: Counts,
    case: Case,
    ejected: Option<Ejected>,
}

/// The part of a run that counts against the backend: while all backends fail, none is to blame.
struct Case {
    tries: u64,
    known_tries: u64,
    first_known_try: Option<Instant>,
    answering_before: Answering,
}

struct Ejected {
    since: Instant,
    trial_due: Instant,
    last_trial: Option<Instant>,
    /// The port's answers when the present trial began.
    trial: Option<u64>,
}

impl Port {
    pub fn is_clear(&self) -> bool {
        self.runs.is_empty() && self.distant.is_empty() && self.suspected_until.is_none()
    }

    /// Gives the number of ejected backends that have answered.
    pub fn take_in<'a>(
        &mut self,
        now: Instant,
        evidence: impl Iterator<Item = (&'a SocketAddr, &'a Counts)> + Clone,
        plan: &Plan,
        config: &FailoverConfig,
    ) -> u64 {
        let mut readmitted = 0;
        for (backend, counts) in evidence.clone().filter(|(_, counts)| counts.answers > 0) {
            let run = self.runs.remove(backend);
            let (tries, known_tries) = run.as_ref().map_or((0, 0), |run| (run.case.tries, run.case.known_tries));
            self.answering.known_clients += Tally::new(known_tries + counts.known_tries, counts.answers);
            self.answering.all_clients += Tally::new(tries + counts.tries(), counts.answers);
            if let Some(ejected) = run.and_then(|run| run.ejected) {
                readmitted += 1;
                self.distant.extend(ejected.trial.is_none().then_some((*backend, now)));
            }
        }
        for (backend, counts) in evidence.filter(|(_, counts)| counts.answers == 0) {
            let run = self.runs.entry(*backend).or_insert_with(|| Run::new(now, self.answering));
            run.add(now, counts);
            if let Some(ejected) = &mut run.ejected {
                // A denied client alone must not use up each trial.
                let others_get_through = ejected.trial.is_some_and(|it| self.answering.all_clients.answers > it);
                if ejected.trial.is_some() && (counts.known_tries > 0 || others_get_through) {
                    (ejected.trial, ejected.last_trial) = (None, Some(now));
                    ejected.trial_due = now + config.trial_interval.0;
                }
            }
        }
        self.runs.retain(|backend, run| {
            let tried_or_free = run.ejected.as_ref().map_or(run.last_tried, |it| it.trial_due.max(run.last_tried));
            plan.would_use(*backend) && now < tried_or_free + MEMORY
        });
        self.distant.retain(|_, since| now < *since + MEMORY);
        readmitted
    }

    /// Sets the verdicts, and gives the number of backends that it has just ejected.
    pub fn judge(&mut self, now: Instant, plan: &Plan, config: &FailoverConfig) -> u64 {
        let is_failing = |run: &Run| {
            run.counts.tries() >= config.min_failures.into() && now.duration_since(run.began) >= config.min_silence.0
        };
        // Between two rare answers, a denied client makes every backend seem to fail.
        let is_down = |run: &Run| {
            is_failing(run) && (run.counts.known_tries >= config.min_failures.into() || now >= run.began + LONG_SILENCE)
        };
        let is_sound = |backend: &Backend| !self.runs.get(&backend.socket()).is_some_and(is_down);
        let has_sound_backend = plan.cluster.iter().chain(&plan.local).any(is_sound);
        let mut ejections = 0;
        for (backend, run) in self.runs.iter_mut().filter(|(_, run)| is_failing(run)) {
            let is_recent = |at: Instant| now < at + DOUBT;
            let known_clients =
                run.counts.known_tries >= config.min_failures.into() && run.last_known_try.is_some_and(is_recent);
            let frees_clients = !std::mem::replace(&mut run.has_freed_clients, known_clients) && known_clients;
            if plan.affinity.is_some() && frees_clients && run.ejected.is_none() {
                run.case = Case { first_known_try: run.case.first_known_try, ..Case::new(self.answering) };
            }
            // Under affinity, the others can go on answering while nobody gives this one the chance.
            let is_comparable = plan.affinity.is_none() || run.last_known_try.is_some_and(|at| now <= at + SAME_MOMENT);
            let is_overdue =
                !self.distant.contains_key(backend) || now >= run.began + config.min_silence.0 + TRIAL_PATIENCE;
            let may_eject = is_comparable && is_overdue && run.ejected.is_none();
            if !has_sound_backend {
                (run.ejected, run.case) = (None, Case::new(self.answering));
            } else if may_eject && run.case.is_proven(now, self.answering, (plan, *backend), config) {
                let trial_due = now + config.trial_interval.0;
                run.ejected = Some(Ejected { since: now, trial_due, last_trial: None, trial: None });
                ejections += 1;
            }
            let doubt = is_recent(run.last_tried).then_some(Standing::Failing { known_clients });
            let standing = run.ejected.as_mut().map(|it| it.standing(now, self.answering)).or(doubt);
            self.verdicts.standings.extend(standing.map(|standing| (*backend, standing)));
        }
        // The attempts in a run's first report may merely be under way.
        if self.runs.values().any(|run| run.counts.tries() >= config.min_failures.into() && now > run.began) {
            self.suspected_until = Some(now + SUSPICION);
        }
        self.suspected_until.take_if(|until| now >= *until);
        self.verdicts.is_suspected = self.suspected_until.is_some();
        self.verdicts.refusals = [&plan.cluster, &plan.local].map(|list| self.refusals(list));
        ejections
    }

    fn refusals(&self, list: &[Backend]) -> Refusals {
        let refuses = |backend: &Backend| self.runs.get(&backend.socket()).is_some_and(|run| run.counts.refusals > 0);
        // One that is about to go on trial is not in the list yet, and the first that it refuses must be retried too.
        let is_ejected = |run: &Run| run.ejected.is_some() && run.counts.refusals > 0;
        if list.len() > 1 && list.iter().all(refuses) {
            Refusals::PassedOn
        } else if !list.is_empty() && self.runs.values().any(is_ejected) {
            Refusals::Retried
        } else {
            Refusals::default()
        }
    }

    pub fn ejected<'a>(
        &'a self,
        plan: &'a Plan,
        clock: impl Fn(Instant) -> Timestamp + 'a,
    ) -> impl Iterator<Item = Ejection> + 'a {
        self.runs.iter().filter_map(move |(backend, run)| {
            let ejected = run.ejected.as_ref()?;
            Some(Ejection {
                service: plan.service.clone(),
                port: plan.address.to_string(),
                backend: *backend,
                since: clock(ejected.since),
                failures: run.counts.tries().max(run.counts.refusals),
                refusals: run.counts.refusals,
                answers_by_others: (self.answering.all_clients - run.case.answering_before.all_clients).answers,
                on_trial: ejected.trial.is_some(),
            })
        })
    }
}

impl Run {
    fn new(now: Instant, answering: Answering) -> Self {
        let (last_known_try, has_freed_clients, counts, ejected) = Default::default();
        Self {
            began: now,
            last_tried: now,
            last_known_try,
            has_freed_clients,
            counts,
            case: Case::new(answering),
            ejected,
        }
    }

    fn add(&mut self, now: Instant, more: &Counts) {
        self.last_tried = now;
        self.last_known_try = (more.known_tries > 0).then_some(now).or(self.last_known_try);
        self.counts += *more;
        // Trials fail by the thousand, and would weigh on its siblings' cases once it answers again.
        if self.ejected.is_none() {
            self.case.tries += more.tries();
            self.case.known_tries += more.known_tries;
            self.case.first_known_try = self.case.first_known_try.or((more.known_tries > 0).then_some(now));
        }
    }
}

impl Case {
    fn new(answering_before: Answering) -> Self {
        Self { tries: 0, known_tries: 0, first_known_try: None, answering_before }
    }

    /// Whether the fault is the backend's own.
    fn is_proven(
        &self,
        now: Instant,
        answering: Answering,
        (plan, backend): (&Plan, SocketAddr),
        config: &FailoverConfig,
    ) -> bool {
        let known = answering.known_clients - self.answering_before.known_clients;
        let all = answering.all_clients - self.answering_before.all_clients;
        let silent_since = self.first_known_try.map(|first| first + config.min_silence.0);
        let fails_known_clients =
            self.known_tries >= config.min_failures.into() && silent_since.is_some_and(|since| now >= since);
        // A run counts for no more than the others' share: a client may hammer a list that few others use.
        if fails_known_clients
            && known.chance_of_failing(self.known_tries.min(known.tries)) < CHANCE_AMONG_KNOWN_CLIENTS
        {
            return true;
        }
        // What clients get from the Local list says nothing about a backend that is not in it. Nor do those who stick.
        let shares_all_clients = plan.affinity.is_none() && (plan.local.is_empty() || has(&plan.local, backend));
        let share = all.tries / plan.cluster.len().max(plan.local.len()).saturating_sub(1).max(1) as u64;
        shares_all_clients && all.chance_of_failing(self.tries.min(share)) < CHANCE_AMONG_ALL_CLIENTS
    }
}

impl Ejected {
    fn standing(&mut self, now: Instant, answering: Answering) -> Standing {
        if now >= self.trial_due {
            self.trial.get_or_insert(answering.all_clients.answers);
            return Standing::OnTrial;
        }
        Standing::Ejected { may_yet_answer: self.last_trial.is_some_and(|ended| now < ended + TRIAL_PATIENCE) }
    }
}
