//! A persistent ordered set that keeps its items in short runs. A node of the tree for each would triple its size.

use rpds::RedBlackTreeMapSync;

const LONGEST_RUN: usize = 32;

/// An item stays until it has been removed as often as it was inserted.
#[derive(Clone, Debug)]
pub(super) struct Runs<T: Ord> {
    /// None is empty. Each is sorted, and filed under a key that is above every earlier item and above none of its own.
    runs: RedBlackTreeMapSync<T, Vec<T>>,
    /// How many more times than once an item was inserted. Few are.
    repeats: RedBlackTreeMapSync<T, usize>,
}

impl<T: Ord> Default for Runs<T> {
    fn default() -> Self {
        Self { runs: RedBlackTreeMapSync::new_sync(), repeats: RedBlackTreeMapSync::new_sync() }
    }
}

impl<T: Ord> PartialEq for Runs<T> {
    fn eq(&self, other: &Self) -> bool {
        self.runs.values().flatten().eq(other.runs.values().flatten()) && self.repeats == other.repeats
    }
}

impl<T: Ord + Clone> Runs<T> {
    /// The items from `start` on, in order.
    pub fn from(&self, start: T) -> impl Iterator<Item = &T> {
        let first = self.key_for(&start).unwrap_or_else(|| start.clone());
        self.runs.range(first..).flat_map(|(_, run)| run).skip_while(move |item| **item < start)
    }

    pub fn insert(&mut self, item: T) {
        let Some(run) = self.key_for(&item).and_then(|key| self.runs.get_mut(&key)) else {
            return self.runs.insert_mut(item.clone(), vec![item]);
        };
        let Err(at) = run.binary_search(&item) else {
            let repeats = self.repeats.get(&item).map_or(1, |repeats| repeats + 1);
            return self.repeats.insert_mut(item, repeats);
        };
        run.reserve_exact(1);
        run.insert(at, item);
        if run.len() > LONGEST_RUN {
            let upper = run.split_off(LONGEST_RUN / 2);
            run.shrink_to_fit();
            self.runs.insert_mut(upper[0].clone(), upper);
        }
    }

    pub fn remove(&mut self, item: &T) {
        if let Some(repeats @ 2..) = self.repeats.get(item).copied() {
            return self.repeats.insert_mut(item.clone(), repeats - 1);
        }
        if self.repeats.remove_mut(item) {
            return;
        }
        let Some(key) = self.key_for(item) else { return };
        let is_emptied = self.runs.get_mut(&key).is_some_and(|run| {
            run.retain(|other| other != item);
            run.is_empty()
        });
        if is_emptied {
            self.runs.remove_mut(&key);
        }
    }

    fn key_for(&self, item: &T) -> Option<T> {
        self.runs.range(..=item).next_back().map(|(key, _)| key.clone())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::Runs;

    #[test]
    fn it_holds_what_a_plain_map_of_counts_does_and_a_copy_never_changes() {
        let (mut random, mut runs, mut plain) = (StdRng::seed_from_u64(1), Runs::default(), BTreeMap::new());
        for share_added in [0.9, 0.5, 0.01, 0.7] {
            let (copy, copied) = (runs.clone(), plain.clone());
            for _ in 0..2000 {
                let [item, start] = [0; 2].map(|_| random.random_range(0..400));
                if random.random_bool(share_added) {
                    runs.insert(item);
                    *plain.entry(item).or_insert(0) += 1;
                } else {
                    runs.remove(&item);
                    plain.entry(item).and_modify(|count| *count -= 1);
                    plain.retain(|_, count| *count > 0);
                }
                assert!(runs.from(start).eq(plain.range(start..).map(|(item, _)| item)));
            }
            assert!(copy.from(0).eq(copied.keys()));
        }
    }
}
