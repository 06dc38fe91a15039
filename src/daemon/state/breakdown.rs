//! The counts behind the metrics for each Service and namespace. The `traffic` part publishes them.

use std::collections::BTreeMap;

use portolan_common::model::ServiceKey;
use portolan_proxy::Traffic;

#[derive(Debug, Default)]
pub struct Breakdown {
    pub services: Capped<ServiceKey, Traffic>,
    pub namespaces: Capped<Box<str>, NamespaceCounts>,
    pub has_bytes: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NamespaceCounts {
    /// To its Services.
    pub traffic: Traffic,
    /// From its pods: those that had an answer, a negative answer, and an error.
    pub queries: [u64; 3],
}

/// The first keys to come get a row each, and the rest share one.
#[derive(Debug)]
pub struct Capped<K, V> {
    rows: BTreeMap<K, V>,
    other: V,
    limit: usize,
}

impl Breakdown {
    /// Gives each table as many rows as so many series have room for, and none if it is off.
    pub fn set_limits(&mut self, series_for_services: usize, series_for_namespaces: usize) {
        const PER_SERVICE: usize = 4;
        const PER_NAMESPACE: usize = 5;
        self.services.set_limit(series_for_services / PER_SERVICE);
        self.namespaces.set_limit(series_for_namespaces / PER_NAMESPACE);
    }
}

impl<K, V: Default> Default for Capped<K, V> {
    fn default() -> Self {
        Self { rows: BTreeMap::new(), other: V::default(), limit: 0 }
    }
}

impl<K: Ord, V: Default> Capped<K, V> {
    pub fn row(&mut self, key: Option<K>) -> &mut V {
        match key.filter(|key| self.rows.len() + 1 < self.limit || self.rows.contains_key(key)) {
            Some(key) => self.rows.entry(key).or_default(),
            None => &mut self.other,
        }
    }

    pub fn retain(&mut self, exists: impl Fn(&K) -> bool) {
        self.rows.retain(|key, _| exists(key));
    }

    /// With the shared one last.
    pub fn rows(&self) -> impl Iterator<Item = (Option<&K>, &V)> + Clone {
        self.rows.iter().map(|(key, row)| (Some(key), row)).chain([(None, &self.other)]).take(self.limit)
    }

    /// All counts begin again, as counters may.
    fn set_limit(&mut self, limit: usize) {
        if limit != self.limit {
            *self = Self { limit, ..Self::default() };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_lost_at_the_cap_and_a_row_that_goes_makes_room() {
        let mut table = Capped::<u8, u32>::default();
        assert_eq!(table.rows().count(), 0);
        table.set_limit(3);
        [1, 2, 3, 1, 4].into_iter().for_each(|key| *table.row(Some(key)) += 1);
        assert_eq!(Vec::from_iter(table.rows()), [(Some(&1), &2), (Some(&2), &1), (None, &2)]);
        table.retain(|key| *key != 2);
        *table.row(Some(4)) += 1;
        assert_eq!(Vec::from_iter(table.rows()), [(Some(&1), &2), (Some(&4), &1), (None, &2)]);
    }
}
