//! Limits what the deserializer holds in memory, at some hundred bytes a value, and its own budget does not cover.

use foldhash::HashMap;
use serde_saphyr::granit_parser::{Event, Options, Parser};

use super::SyntaxError;

/// Of a map and those around it. They are kept to find a key that comes twice.
const MAX_KEYS: usize = 100_000;
/// Under the `<<` keys of a map and those around it, with aliases written out.
const MAX_MERGED: usize = 50_000;

/// A list or map that has begun.
#[derive(Default)]
struct Open {
    is_map: bool,
    anchor: usize,
    /// Of a map, both keys and values.
    children: usize,
    values: usize,
    /// Whether it lies under a `<<`.
    is_merged: bool,
    merged_before: usize,
    after_merge_key: bool,
}

impl Open {
    fn expects_key(&self) -> bool {
        self.is_map && self.children.is_multiple_of(2)
    }

    fn merges_next(&self) -> bool {
        self.is_merged || self.after_merge_key
    }
}

/// Syntax errors pass: the deserializer stops at the same place, and words them.
pub fn check(text: &str) -> Result<(), SyntaxError> {
    let mut options = Options::default();
    options.set_emit_comments(false);
    let (mut open, mut anchored) = (Vec::<Open>::new(), HashMap::default());
    let (mut keys, mut merged) = (0, 0usize);
    for (event, span) in Parser::new_from_str_with_options(text, options).map_while(Result::ok) {
        let refuse = |cause| Err(SyntaxError { line: Some(span.start.line() as u64), cause });
        let (is_key, is_merged) = open.last().map_or((false, false), |it| (it.expects_key(), it.merges_next()));
        // How many values the event stands for, and whether it would be a merge key.
        let (added, merges) = match &event {
            Event::Scalar(text, ..) => (1, text == "<<"),
            Event::Alias(anchor) => anchored.get(anchor).copied().unwrap_or((1, false)),
            Event::SequenceStart(..) | Event::MappingStart(..) => (1, false),
            Event::SequenceEnd | Event::MappingEnd => (0, false),
            _ => continue,
        };
        keys += usize::from(is_key && added > 0);
        merged = merged.saturating_add(if is_merged { added } else { 0 });
        if is_key && (added > 1 || matches!(event, Event::SequenceStart(..) | Event::MappingStart(..))) {
            return refuse("a list or a map is used as a key".into());
        } else if keys > MAX_KEYS {
            return refuse(format!("a map has more than the limit of {MAX_KEYS} keys"));
        } else if merged > MAX_MERGED {
            return refuse(format!("`<<` merges more than the limit of {MAX_MERGED} values"));
        }
        let (values, anchor) = match event {
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                let is_map = matches!(event, Event::MappingStart(..));
                open.push(Open { is_map, anchor, is_merged, merged_before: merged, ..Open::default() });
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let ended = open.pop().unwrap_or_default();
                keys -= if ended.is_map { ended.children.div_ceil(2) } else { 0 };
                merged = if ended.is_merged { merged } else { ended.merged_before };
                (ended.values.saturating_add(1), ended.anchor)
            }
            Event::Scalar(_, _, anchor, _) => (1, anchor),
            _ => (added, 0),
        };
        if anchor != 0 {
            anchored.insert(anchor, (values, merges));
        }
        if let Some(parent) = open.last_mut() {
            parent.after_merge_key = is_key && merges;
            (parent.children, parent.values) = (parent.children + 1, parent.values.saturating_add(values));
        }
    }
    Ok(())
}
