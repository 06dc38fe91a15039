//! Parses the YAML of configurations and manifests, and words its errors.

mod held;
mod to_json;

use serde::de::DeserializeOwned;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{Error, Options};

/// With its aliases written out, a file's text may be twice the size of the file and this many bytes more.
const ALIAS_BYTES: usize = 16 << 20;
/// A file has fewer values than bytes. Aliases may add this many.
const ALIAS_VALUES: usize = 1_000_000;
/// What anchors name is kept in memory. A list or a map counts twice, for its beginning and its end.
const MAX_ANCHORED: usize = 250_000;
/// A larger file may have one more for so many of its bytes, which lets each of its objects have an anchor.
const BYTES_PER_ANCHORED: usize = 16;

pub struct SyntaxError {
    pub line: Option<u64>,
    pub cause: String,
}

/// Every document in the text.
pub fn documents<T: DeserializeOwned>(text: &str, options: Options) -> Result<Vec<T>, SyntaxError> {
    collect::<T, _>(text, options)
}

/// Every document as a line of JSON. No tree is built, so this takes little more memory than the result.
pub fn as_json(text: &str) -> Result<String, SyntaxError> {
    held::check(text)?;
    let budget = serde_saphyr::budget! {
        max_events: usize::MAX,
        max_documents: usize::MAX,
        max_nodes: text.len() + ALIAS_VALUES,
        max_total_scalar_bytes: 2 * text.len() + ALIAS_BYTES,
        max_recorded_anchor_events: MAX_ANCHORED + text.len() / BYTES_PER_ANCHORED,
        max_merge_keys: usize::MAX,
        // Those bound the harm. This would also refuse a hundred Services that share one list of ports.
        enforce_alias_anchor_ratio: false,
    };
    let options = serde_saphyr::options! { budget: budget, strict_booleans: true, with_snippet: false };
    collect::<to_json::Line, _>(text, options)
}

fn collect<T: DeserializeOwned, C: Default + Extend<T>>(text: &str, mut options: Options) -> Result<C, SyntaxError> {
    if text.trim_start().starts_with("```") {
        let line = (1..).zip(text.lines()).find_map(|(number, line)| line.contains("```").then_some(number));
        return Err(SyntaxError { line, cause: "a Markdown code fence: remove the ``` lines".into() });
    }
    // A parser that keeps comments limits how many may stand in a row.
    options.emit_comments = false;
    serde_saphyr::from_str_multiple_with_options(text, options)
        .map_err(|error| SyntaxError { line: error.location().map(|at| at.line()), cause: cause(&error) })
}

/// The parser's message without its place, which callers print in their own way.
fn cause(error: &Error) -> String {
    if let Some(excess) = excess(error, false) {
        return format!("{excess}: write the values out, or split the file");
    }
    let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    cause.chars().map(|character| if character.is_control() { ' ' } else { character }).collect()
}

fn excess(error: &Error, in_alias: bool) -> Option<&'static str> {
    const ALIASES: &str = "its aliases (`*name`) repeat too much";
    match error {
        Error::AliasError { error, .. } => excess(error, true),
        Error::AliasReplayLimitExceeded { .. } => Some(ALIASES),
        Error::Budget { breach, .. } => match breach {
            BudgetBreach::Aliases { .. } => Some(ALIASES),
            BudgetBreach::Anchors { .. } => Some("it has too many anchors (`&name`)"),
            BudgetBreach::ScalarBytes { .. } | BudgetBreach::Nodes { .. } => in_alias.then_some(ALIASES),
            BudgetBreach::RecordedAnchorEvents { .. } if in_alias => Some(ALIASES),
            BudgetBreach::RecordedAnchorEvents { .. } => Some("its anchors (`&name`) hold too much"),
            _ => None,
        },
        _ => None,
    }
}
