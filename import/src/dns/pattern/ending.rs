//! Tells whether a regular expression can match a name with a given end.

use super::steps::{Kind, Step, Steps};

/// Errs towards yes.
pub fn may_end_with(steps: &Steps, end: &str) -> bool {
    // `fits[n]`: whether the steps so far may match text that closes with the first `n` bytes of `end`.
    let mut fits: Vec<_> = (0..=end.len()).map(|stop| stop == 0).collect();
    for step in &steps.list {
        let reaches = |stop| stop == 0 || (0..=stop).any(|start| fits[start] && may_match(step, end, start, stop));
        fits = (0..=end.len()).map(reaches).collect();
    }
    fits[end.len()]
}

/// A `start` of 0 also stands for any place before `end`.
fn may_match(step: &Step, end: &str, start: usize, stop: usize) -> bool {
    let share = &end[start..stop];
    match &step.kind {
        Kind::Start => false,
        Kind::End => start == end.len(),
        Kind::Literal(own) => share.len() == 1 && share.starts_with(own.to_ascii_lowercase()),
        Kind::One(whole) | Kind::Short(whole) => whole.is_match(share),
        Kind::Run { one, min, .. } => {
            (start == 0 || share.len() >= *min) && (start..stop).all(|at| one.is_match(&end[at..=at]))
        }
        Kind::Opaque => true,
    }
}
