//! Tells a backend that fails from clients that fail.
//!
//! A client that a policy denies fails at every backend alike, and so does everyone when a path loses packets. One
//! backend's run of failures then comes by chance, and Fisher's exact test says how small that chance is.

use std::ops::{AddAssign, Sub};

/// A longer run proves nothing that this one does not, and takes longer to work out.
const LONGEST_RUN: u64 = 1000;

/// Connection attempts, and how many of them were answered.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub tries: u64,
    pub answers: u64,
}

impl Tally {
    /// An answer can outnumber the tries, if its try came in an earlier report or was not counted.
    pub fn new(tries: u64, answers: u64) -> Self {
        Self { tries, answers: answers.min(tries) }
    }

    /// The chance that `run` further attempts all failed, if they were no different from these.
    pub fn chance_of_failing(self, run: u64) -> f64 {
        let failures = self.tries - self.answers;
        (1..=run.min(LONGEST_RUN)).map(|nth| (failures + nth) as f64 / (self.tries + nth) as f64).product()
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, more: Self) {
        self.tries += more.tries;
        self.answers += more.answers;
    }
}

impl Sub for Tally {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self { tries: self.tries - earlier.tries, answers: self.answers - earlier.answers }
    }
}
