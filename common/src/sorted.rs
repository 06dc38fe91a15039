//! What differs between two sorted lists. It lets a change of a large Service cost what has changed.

use std::cmp::Ordering;

/// An item that only one list has, with its index there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Difference<'a, T> {
    Gone(usize, &'a T),
    New(usize, &'a T),
}

/// In the order of the lists. An item that comes several times counts as often.
pub fn differences<'a, T: Ord>(old: &'a [T], new: &'a [T]) -> impl Iterator<Item = Difference<'a, T>> {
    differences_by(old, new, T::cmp)
}

/// If the lists are not in that `order`, an item that both have may be given as gone and as new.
pub fn differences_by<'a, T: PartialEq>(
    old: &'a [T],
    new: &'a [T],
    order: impl Fn(&T, &T) -> Ordering,
) -> impl Iterator<Item = Difference<'a, T>> {
    let (mut in_old, mut in_new) = (0, 0);
    std::iter::from_fn(move || {
        let same = old[in_old..].iter().zip(&new[in_new..]).take_while(|(old, new)| old == new).count();
        (in_old, in_new) = (in_old + same, in_new + same);
        match (old.get(in_old), new.get(in_new)) {
            (Some(gone), other) if other.is_none_or(|other| order(gone, other).is_le()) => {
                in_old += 1;
                Some(Difference::Gone(in_old - 1, gone))
            }
            (_, new) => new.map(|new| {
                in_new += 1;
                Difference::New(in_new - 1, new)
            }),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::Difference::{Gone, New};
    use super::*;

    #[test]
    fn each_item_is_counted_as_often_as_it_comes() {
        let found: Vec<_> = differences(&[1, 2, 2, 5, 7], &[0, 2, 5, 5, 7, 9]).collect();
        assert_eq!(found, [New(0, &0), Gone(0, &1), Gone(2, &2), New(3, &5), New(5, &9)]);
        assert_eq!(differences(&[1, 2], &[1, 2]).count(), 0);
        assert_eq!(differences(&[2, 1], &[1, 2]).collect::<Vec<_>>(), [New(0, &1), Gone(1, &1)]);
    }
}
