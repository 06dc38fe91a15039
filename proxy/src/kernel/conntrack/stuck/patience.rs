//! Decides when a connection is stuck, from its conntrack entry alone.
//!
//! Every packet renews the entry, so an expiry that stays put means silence. A client that gets no acknowledgement
//! doubles its pauses, and within 12 s one of them is long enough. A backend that has stopped reading causes such pauses
//! too, but it answers when it is asked.

use std::time::{Duration, Instant};

use crate::kernel::conntrack::flows::Progress;

const WHILE_IDLE: Duration = Duration::from_secs(3);
/// The kernel gives the time that an entry has left in whole seconds.
const PRECISION: Duration = Duration::from_millis(1100);
const ASK_AFTER: Duration = Duration::from_secs(2);
const RESET_AFTER: Duration = Duration::from_secs(5);
/// However late this thread runs, so many questions must go unanswered.
const QUESTIONS: u8 = 3;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    Wait,
    /// Make the backend answer, if it can.
    Ask,
    Reset,
}

pub(super) struct Patience {
    due: Instant,
    /// `Some` while the client waits for an acknowledgement.
    silence: Option<Silence>,
}

struct Silence {
    since: Instant,
    expiry: Instant,
    questions: u8,
}

impl Patience {
    pub fn new(now: Instant) -> Self {
        Self { due: now, silence: None }
    }

    pub fn is_due(&self, now: Instant) -> bool {
        now >= self.due
    }

    pub fn look(&mut self, now: Instant, Progress { awaits_acknowledgement, expires_in }: Progress) -> Step {
        if !awaits_acknowledgement {
            *self = Self::new(now + WHILE_IDLE);
            return Step::Wait;
        }
        let expiry = now + expires_in;
        self.silence.take_if(|silence| expiry.max(silence.expiry) - expiry.min(silence.expiry) > PRECISION);
        let silence = self.silence.get_or_insert(Silence { since: now, expiry, questions: 0 });
        match now - silence.since {
            lasted if lasted >= RESET_AFTER && silence.questions >= QUESTIONS => Step::Reset,
            lasted if lasted >= ASK_AFTER => {
                silence.questions += 1;
                Step::Ask
            }
            _ => Step::Wait,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::TICK;
    use super::*;

    /// When a connection is reset whose client sends at the times in `packets`, and is never acknowledged.
    fn reset_at(packets: &[Duration], answers_questions: bool) -> Option<Duration> {
        let start = Instant::now();
        let (mut patience, mut answered) = (Patience::new(start), Duration::ZERO);
        (1..400).map(|tick| TICK * tick).find(|time| {
            let last_packet = packets.iter().copied().filter(|sent| sent <= time).fold(answered, Duration::max);
            let expires_in = Duration::from_secs((Duration::from_secs(300) + last_packet - *time).as_secs());
            let step = patience.look(start + *time, Progress { awaits_acknowledgement: true, expires_in });
            answered = if step == Step::Ask && answers_questions { *time } else { answered };
            step == Step::Reset
        })
    }

    fn retransmissions(first_pause: Duration) -> Vec<Duration> {
        (0..12).map(|nth| first_pause * ((1 << nth) - 1)).collect()
    }

    #[test]
    fn a_client_that_retransmits_in_vain_is_reset_within_20_seconds_at_any_pace() {
        for pause in (200..3000).step_by(10).map(Duration::from_millis) {
            let at = reset_at(&retransmissions(pause), false).unwrap();
            assert!((Duration::from_secs(7)..Duration::from_secs(19)).contains(&at), "{pause:?}: {at:?}");
        }
    }

    #[test]
    fn a_backend_that_answers_when_asked_keeps_its_connection() {
        assert_eq!(reset_at(&retransmissions(Duration::from_millis(200)), true), None);
    }

    #[test]
    fn a_busy_connection_and_an_idle_one_live_on() {
        assert_eq!(reset_at(&Vec::from_iter((0..2000).map(|nth| Duration::from_millis(100) * nth)), false), None);
        let (start, mut patience) = (Instant::now(), Patience::new(Instant::now()));
        for second in (0..600).map(Duration::from_secs) {
            let idle = Progress { awaits_acknowledgement: false, expires_in: Duration::from_secs(86_400) - second };
            assert_eq!(patience.look(start + second, idle), Step::Wait);
        }
    }

    #[test]
    fn a_thread_that_was_held_up_still_asks_first() {
        let (start, mut patience) = (Instant::now(), Patience::new(Instant::now()));
        let steps = [0, 60, 61, 62, 63].map(Duration::from_secs).map(|time| {
            let expires_in = Duration::from_secs(300) - time;
            patience.look(start + time, Progress { awaits_acknowledgement: true, expires_in })
        });
        assert_eq!(steps, [Step::Wait, Step::Ask, Step::Ask, Step::Ask, Step::Reset]);
    }
}
