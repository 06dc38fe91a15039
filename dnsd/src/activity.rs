//! Counts who asks what, in bounded memory, for as long as somebody listens in.

use std::borrow::Borrow;
use std::hash::Hash;
use std::net::IpAddr;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::stats::Outcome;
use crate::wire::{Name, name};

/// Of names, and of clients. A full table drops its quieter half.
const MAX_ROWS: usize = 4096;

/// The queries of one client, or for one name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Queries {
    by_outcome: [u64; Outcome::ALL.len()],
    /// Those that waited for an upstream, and how long they did in all.
    pub forwarded: u64,
    pub waited: Duration,
}

#[derive(Debug, Default)]
pub struct Activity {
    pub total: Queries,
    /// The busiest first, as are the next.
    pub clients: Vec<(IpAddr, Queries)>,
    /// As text with escapes, and a final dot.
    pub names: Vec<(String, Queries)>,
    /// If there were too many, rare ones are missing, and the counts of others may be too low by this much.
    pub undercount: u64,
}

/// What is counted.
#[derive(Clone, Debug, Default)]
pub struct Interest {
    pub names: bool,
    /// If empty, all.
    pub clients: Vec<IpAddr>,
}

pub struct Tap {
    interest: Interest,
    tables: Mutex<Tables>,
}

#[derive(Default)]
struct Tables {
    total: Queries,
    clients: Busiest<IpAddr>,
    names: Busiest<Box<[u8]>>,
}

impl Queries {
    pub fn count(&self) -> u64 {
        self.by_outcome.iter().sum()
    }

    pub fn with(&self, outcome: Outcome) -> u64 {
        self.by_outcome[outcome as usize]
    }

    fn add(&mut self, outcome: Outcome, waited: Option<Duration>) {
        self.by_outcome[outcome as usize] += 1;
        self.forwarded += u64::from(waited.is_some());
        self.waited += waited.unwrap_or_default();
    }
}

impl std::ops::AddAssign for Queries {
    fn add_assign(&mut self, more: Self) {
        self.by_outcome.iter_mut().zip(more.by_outcome).for_each(|(count, more)| *count += more);
        self.forwarded += more.forwarded;
        self.waited += more.waited;
    }
}

impl Tap {
    pub fn new(interest: Interest) -> Self {
        Self { interest, tables: Mutex::default() }
    }

    pub fn take(&self) -> Activity {
        let Tables { total, clients, names } = std::mem::take(&mut *self.tables.lock());
        let undercount = clients.undercount.max(names.undercount);
        let names = names.ranked().into_iter().map(|(name, queries)| (name::Text(&name).to_string(), queries));
        Activity { total, clients: clients.ranked(), names: names.collect(), undercount }
    }

    #[inline(never)]
    pub fn note(&self, client: IpAddr, asked: &[u8], outcome: Outcome, waited: Option<Duration>) {
        if !self.interest.clients.is_empty() && !self.interest.clients.contains(&client) {
            return;
        }
        let name = self.interest.names.then(|| Name::lower(asked));
        let tables = &mut *self.tables.lock();
        tables.total.add(outcome, waited);
        tables.clients.add(&client, |client| *client, outcome, waited);
        if let Some(name) = name {
            tables.names.add(&*name, Box::from, outcome, waited);
        }
    }
}

struct Busiest<K> {
    rows: HashMap<K, Queries>,
    undercount: u64,
}

impl<K> Default for Busiest<K> {
    fn default() -> Self {
        Self { rows: HashMap::default(), undercount: 0 }
    }
}

impl<K: Hash + Ord> Busiest<K> {
    fn add<'k, Q>(&mut self, key: &'k Q, own: impl FnOnce(&'k Q) -> K, outcome: Outcome, waited: Option<Duration>)
    where
        Q: Hash + Eq + ?Sized,
        K: Borrow<Q>,
    {
        if let Some(row) = self.rows.get_mut(key) {
            return row.add(outcome, waited);
        }
        if self.rows.len() >= MAX_ROWS {
            let mut counts: Vec<_> = self.rows.values().map(Queries::count).collect();
            let median = *counts.select_nth_unstable(MAX_ROWS / 2).1;
            self.rows.retain(|_, row| row.count() > median);
            self.undercount += median;
        }
        self.rows.entry(own(key)).or_default().add(outcome, waited);
    }

    fn ranked(self) -> Vec<(K, Queries)> {
        let mut rows = Vec::from_iter(self.rows);
        rows.sort_unstable_by(|a, b| b.1.count().cmp(&a.1.count()).then_with(|| a.0.cmp(&b.0)));
        rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_name_is_found_among_a_million_others_even_if_it_starts_late() {
        let mut table = Busiest::<u32>::default();
        let mut add = |key: u32| table.add(&key, |key| *key, Outcome::NxDomain, None);
        for number in 1..=1_000_000 {
            add(number);
            if number > 500_000 && number % 500 == 0 {
                add(0);
            }
        }
        assert!(table.rows.capacity() <= 4 * MAX_ROWS, "{}", table.rows.capacity());
        let undercount = table.undercount;
        let (key, queries) = table.ranked()[0];
        assert_eq!(key, 0);
        assert!((1000 - undercount..=1000).contains(&queries.count()) && undercount < 300, "{queries:?}, {undercount}");
    }
}
