//! What became of the queries of one run.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::load::Pace;
use super::question::{Question, Verdict};
use crate::latency::{Latencies, Percentiles};
use crate::output::{SATURATED, figure};

const EXAMPLES: usize = 3;

/// One thread's counts.
#[derive(Default)]
pub struct Tally {
    pub sent: u64,
    pub right: u64,
    pub wrong: u64,
    pub truncated: u64,
    pub lost: u64,
    pub stray: u64,
    pub late: u64,
    pub reconnections: u64,
    pub elapsed: Duration,
    pub busy: f64,
    latencies: Latencies,
    examples: Vec<String>,
}

impl Tally {
    pub fn count(&mut self, question: &Question, reply: &[u8], latency: Duration) {
        match question.check(reply) {
            Verdict::Right => {
                self.right += 1;
                self.latencies.record(latency);
            }
            Verdict::Truncated => self.truncated += 1,
            Verdict::Wrong => {
                self.wrong += 1;
                if self.examples.len() < EXAMPLES {
                    self.examples.push(question.describe(reply));
                }
            }
        }
    }
}

/// Each query that was sent is right, wrong, truncated or lost.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    pub planned_rate: Option<u32>,
    pub seconds: f64,
    pub right_per_second: f64,
    pub sent: u64,
    pub right: u64,
    pub wrong: u64,
    pub truncated: u64,
    pub lost: u64,
    /// Replies that came twice, after the timeout, or with an id that was not asked.
    pub stray: u64,
    pub reconnections: u64,
    pub latency: Option<Percentiles>,
    pub wrong_examples: Vec<String>,
    /// The share of the time that the busiest thread had work.
    pub generator_busy: f64,
    pub generator_was_the_limit: bool,
}

impl Run {
    pub fn new(pace: Pace, tallies: Vec<Tally>) -> Self {
        let sum = |field: fn(&Tally) -> u64| tallies.iter().map(field).sum::<u64>();
        let most = |field: fn(&Tally) -> f64| tallies.iter().map(field).fold(0.0, f64::max);
        let (sent, right) = (sum(|it| it.sent), sum(|it| it.right));
        let (seconds, generator_busy) = (most(|it| it.elapsed.as_secs_f64()), most(|it| it.busy));
        let mut latencies = Latencies::default();
        tallies.iter().for_each(|tally| latencies.merge(&tally.latencies));
        let (planned_rate, generator_was_the_limit) = match pace {
            Pace::Closed { .. } => (None, generator_busy > SATURATED),
            Pace::Fixed { rate } => (Some(rate), sum(|it| it.late) > sent / 100),
        };
        Self {
            planned_rate,
            seconds,
            right_per_second: right as f64 / seconds,
            sent,
            right,
            wrong: sum(|it| it.wrong),
            truncated: sum(|it| it.truncated),
            lost: sum(|it| it.lost),
            stray: sum(|it| it.stray),
            reconnections: sum(|it| it.reconnections),
            latency: latencies.percentiles(),
            wrong_examples: tallies.into_iter().flat_map(|tally| tally.examples).take(EXAMPLES).collect(),
            generator_busy,
            generator_was_the_limit,
        }
    }

    /// Whether under 0.1% of the queries went without a right answer.
    pub fn is_clean(&self) -> bool {
        (self.sent - self.right) * 1000 < self.sent
    }

    pub fn percent(&self, count: u64) -> String {
        format!("{}%", figure(100.0 * count as f64 / self.sent.max(1) as f64))
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "right answers  {} a second, for {:.1} s", figure(self.right_per_second), self.seconds)?;
        writeln!(f, "sent           {}", self.sent)?;
        for (name, count) in [("wrong", self.wrong), ("truncated", self.truncated), ("lost", self.lost)] {
            writeln!(f, "{name:<14} {count} ({})", self.percent(count))?;
        }
        for (name, count) in [("stray replies", self.stray), ("reconnections", self.reconnections)] {
            if count > 0 {
                writeln!(f, "{name:<14} {count}")?;
            }
        }
        if let Some(latency) = self.latency {
            writeln!(f, "latency        {latency}")?;
        }
        writeln!(f, "generator      {:.0}% busy", 100.0 * self.generator_busy)?;
        for example in &self.wrong_examples {
            writeln!(f, "Wrong: {example}")?;
        }
        if self.generator_was_the_limit {
            let effect = match self.planned_rate {
                Some(_) => "sent over 1% of the queries late, and the latencies include that",
                None => "was the limit, so the server may do more",
            };
            writeln!(f, "The load generator {effect}. Give it more --threads, and CPUs that nothing else uses.")?;
        }
        Ok(())
    }
}
