//! How long changes take to reach the kernel.

use std::collections::VecDeque;
use std::time::{Instant, SystemTime};

use portolan_common::cache::Generation;

use crate::daemon::state::CacheState;

/// While the kernel takes nothing, later changes go unmeasured.
const MAX_PENDING: usize = 4096;

pub(super) struct Latency {
    started: SystemTime,
    pending: VecDeque<(Generation, Instant, Vec<SystemTime>)>,
}

impl Latency {
    pub fn new() -> Self {
        Self { started: SystemTime::now(), pending: VecDeque::new() }
    }

    pub fn queued(&mut self, generation: Generation, heard: Instant, mut triggers: Vec<SystemTime>) {
        // A slice can be written again long after its last trigger.
        triggers.retain(|trigger| *trigger >= self.started);
        if self.pending.len() < MAX_PENDING {
            self.pending.push_back((generation, heard, triggers));
        }
    }

    pub fn programmed(&mut self, generation: Generation, state: &CacheState) {
        while let Some((_, heard, triggers)) = self.pending.pop_front_if(|(pending, ..)| *pending <= generation) {
            state.programming.observe(heard.elapsed());
            triggers.iter().for_each(|trigger| state.since_trigger.observe(trigger.elapsed().unwrap_or_default()));
        }
    }
}
