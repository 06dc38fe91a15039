//! Random orders that cost what is taken of them, since often only a few records fit a reply.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

/// A thread's means of putting records in random order. It allocates only for a longer list than any before.
pub struct Shuffler {
    /// Each slot holds its own index, except those in `moved`.
    slots: Vec<u32>,
    moved: Vec<u32>,
    rng: SmallRng,
}

impl Default for Shuffler {
    fn default() -> Self {
        Self { slots: (0..64).collect(), moved: Vec::with_capacity(64), rng: SmallRng::seed_from_u64(rand::random()) }
    }
}

impl Shuffler {
    /// Each item once.
    pub fn shuffled<'a, T>(&mut self, items: &'a [T]) -> impl Iterator<Item = &'a T> {
        self.moved.drain(..).for_each(|slot| self.slots[slot as usize] = slot);
        self.slots.extend(self.slots.len() as u32..items.len() as u32);
        (0..items.len()).rev().map(|last| {
            if last == 0 {
                return &items[self.slots[0] as usize];
            }
            let slot = self.rng.random_range(0..=last);
            let drawn = self.slots[slot];
            self.slots[slot] = self.slots[last];
            self.moved.push(slot as u32);
            &items[drawn as usize]
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_order_comes_up_and_an_unfinished_one_leaves_no_trace() {
        let mut shuffler = Shuffler { rng: SmallRng::seed_from_u64(1), ..Shuffler::default() };
        let (long, mut orders) = ((0..500).collect::<Vec<_>>(), BTreeSet::new());
        for taken in 0..300 {
            assert_eq!(shuffler.shuffled(&long).take(taken).collect::<BTreeSet<_>>().len(), taken);
            let order: Vec<_> = shuffler.shuffled(&long[..4]).copied().collect();
            assert_eq!(order.iter().copied().collect::<BTreeSet<_>>(), [0, 1, 2, 3].into());
            orders.insert(order);
        }
        assert_eq!(orders.len(), 24);
    }
}
