//! Says on standard error how many nodes have answered.

use std::io::{IsTerminal, Write};
use std::time::Duration;

use futures_util::{Stream, StreamExt};

/// A terminal's line is written over, and a log's is not.
const ON_TERMINAL: Duration = Duration::from_millis(100);
const IN_LOG: Duration = Duration::from_secs(2);

pub(super) struct Progress {
    total: usize,
    is_terminal: bool,
}

impl Progress {
    pub fn of(total: usize) -> Self {
        Self { total, is_terminal: std::io::stderr().is_terminal() }
    }

    pub async fn collect<T>(self, answers: impl Stream<Item = T>) -> Vec<T> {
        let (mut answers, mut all) = (std::pin::pin!(answers), Vec::new());
        let (period, ending) = if self.is_terminal { (ON_TERMINAL, '\r') } else { (IN_LOG, '\n') };
        let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + period, period);
        loop {
            tokio::select! {
                answer = answers.next() => match answer {
                    Some(answer) => all.push(answer),
                    None => break,
                },
                _ = ticks.tick() => drop(write!(std::io::stderr(), "{} of {} nodes done{ending}", all.len(), self.total)),
            }
        }
        if self.is_terminal {
            let _ = write!(std::io::stderr(), "\x1b[K");
        }
        all
    }
}
