//! Limits a regular expression to the names with a given end, since a rewrite has no zone of its own.
//!
//! The end is shared out among the last steps, and each is replaced by the text that falls to it. If there is only one
//! way to share it out, the new pattern matches each such name just as the old one did, with the same groups.

use std::ops::Range;

use portolan_common::config::NamePattern;

use super::steps::{Kind, Steps};

pub enum Narrowed {
    /// No name with this end matches.
    Never,
    Exact(NamePattern),
    /// Without the matches that stop before the end of the name.
    Anchored(NamePattern),
    /// There are several ways to match such a name.
    Unknown,
}

/// Errs towards yes.
pub fn may_end_with(steps: &Steps, end: &str) -> bool {
    Shares::new(steps, end).fits[steps.list.len()][end.len()]
}

/// `end` starts with a dot.
pub fn to_end(steps: &Steps, end: &str) -> Narrowed {
    let shares = Shares::new(steps, end);
    if !shares.fits[steps.list.len()][end.len()] {
        return Narrowed::Never;
    }
    let edited = shares.edits().map(|edits| {
        let mut text = steps.text.clone();
        edits.into_iter().for_each(|(span, new)| text.replace_range(span, &new));
        text
    });
    edited.and_then(|text| text.parse().ok()).map_or(Narrowed::Unknown, Narrowed::Exact)
}

struct Shares<'a> {
    steps: &'a Steps,
    end: &'a str,
    /// `fits[i][n]`: whether the first `i` steps may match text that closes with the first `n` bytes of `end`.
    fits: Vec<Vec<bool>>,
}

impl<'a> Shares<'a> {
    fn new(steps: &'a Steps, end: &'a str) -> Self {
        let mut shares = Self { steps, end, fits: vec![(0..=end.len()).map(|left| left == 0).collect()] };
        for index in 0..steps.list.len() {
            let row = (0..=end.len()).map(|left| left == 0 || shares.starts(index, left).next().is_some()).collect();
            shares.fits.push(row);
        }
        shares
    }

    /// Where in `end` a step that stops at `stop` may start. 0 also stands for any place before that.
    fn starts(&self, index: usize, stop: usize) -> impl Iterator<Item = usize> {
        (0..=stop).filter(move |&start| {
            let share = &self.end[start..stop];
            self.fits[index][start]
                && match &self.steps.list[index].kind {
                    Kind::Start => false,
                    Kind::End => start == self.end.len(),
                    Kind::Literal(own) => share.len() == 1 && share.starts_with(own.to_ascii_lowercase()),
                    Kind::One(whole) | Kind::Short(whole) => whole.is_match(share),
                    Kind::Run { one, min, .. } => {
                        (start == 0 || share.len() >= *min) && (start..stop).all(|at| one.is_match(&self.end[at..=at]))
                    }
                    Kind::Opaque => true,
                }
        })
    }

    /// The new text of each step that has a share, from the last to the first. `None` if there are several ways.
    fn edits(&self) -> Option<Vec<(Range<usize>, String)>> {
        let (mut edits, mut stop) = (Vec::new(), self.end.len());
        for (index, step) in self.steps.list.iter().enumerate().rev() {
            let starts: Vec<_> = self.starts(index, stop).collect();
            let share = |start: usize| regex::escape(&self.end[start..stop]);
            let follows_a_dot = index > 0 && matches!(self.steps.list[index - 1].kind, Kind::Literal('.'));
            let new = match (&step.kind, &starts[..]) {
                (Kind::Opaque, _) => return None,
                (Kind::End, _) => continue,
                (Kind::Run { class, min, .. }, [0]) => match min.saturating_sub(stop) {
                    0 => format!("{}*{}", &self.steps.text[class.clone()], share(0)),
                    more => format!("{}{{{more},}}{}", &self.steps.text[class.clone()], share(0)),
                },
                // The dot that opens the end is either in this run, or the one before it.
                (Kind::Run { class, .. }, [0, 1]) if follows_a_dot => {
                    format!(r"(?:{}*\.)?{}", &self.steps.text[class.clone()], share(1))
                }
                (_, &[start]) => share(start),
                _ => return None,
            };
            edits.push((step.span.clone(), new));
            stop = starts[0];
            if stop == 0 {
                break;
            }
        }
        Some(edits)
    }
}
