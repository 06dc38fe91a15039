//! Whether to offer EDNS to an upstream. Old servers and firewalls turn such queries down, or drop them (RFC 8906).

use std::time::{Duration, Instant};

/// How long an upstream that seems not to take EDNS is asked without, before it is tried again.
const PLAIN_PERIOD: Duration = Duration::from_secs(60);

/// Which of a question's queries to one upstream this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempt {
    First,
    Repeat,
    Last,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Edns {
    Works,
    #[default]
    Unknown,
    /// A query without it did better once, which one lost datagram explains as well.
    Doubted,
    FailsUntil(Instant),
}

impl Edns {
    /// Silence never costs a client the DNSSEC records that it asked for.
    pub fn is_offered(self, attempt: Attempt, dnssec_ok: bool, now: Instant) -> bool {
        dnssec_ok
            || match attempt {
                Attempt::First => !matches!(self, Self::FailsUntil(until) if now < until),
                Attempt::Repeat => self == Self::Works,
                Attempt::Last => false,
            }
    }

    /// A query without EDNS was answered, after one with it was not.
    pub fn plain_did_better(&mut self, now: Instant) {
        *self = match self {
            Self::Works | Self::Unknown => Self::Doubted,
            Self::Doubted | Self::FailsUntil(_) => Self::FailsUntil(now + PLAIN_PERIOD),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offers(edns: Edns, dnssec_ok: bool, now: Instant) -> [bool; 3] {
        [Attempt::First, Attempt::Repeat, Attempt::Last].map(|attempt| edns.is_offered(attempt, dnssec_ok, now))
    }

    #[test]
    fn one_lost_datagram_does_not_end_edns_and_two_end_it_only_for_a_while() {
        let now = Instant::now();
        assert_eq!(offers(Edns::Works, false, now), [true, true, false]);
        for mut edns in [Edns::default(), Edns::Works] {
            edns.plain_did_better(now);
            assert_eq!(offers(edns, false, now), [true, false, false]);
            edns.plain_did_better(now);
            assert_eq!(offers(edns, false, now), [false; 3]);
            assert_eq!(offers(edns, true, now), [true; 3]);
            assert_eq!(offers(edns, false, now + PLAIN_PERIOD), [true, false, false]);
        }
    }
}
