//! Parses the YAML of configurations and manifests, and words its errors.

use serde::de::DeserializeOwned;
use serde_saphyr::Options;

pub struct SyntaxError {
    pub line: Option<u64>,
    pub cause: String,
}

/// Every document in the text.
pub fn documents<T: DeserializeOwned>(text: &str, options: Options) -> Result<Vec<T>, SyntaxError> {
    let at = |offset: usize, cause: &str| {
        Err(SyntaxError { line: Some(text[..offset].split('\n').count() as u64), cause: cause.into() })
    };
    // YAML forbids it, but the parser takes it for the end, and a file that a crash has zeroed would read as empty.
    if let Some(offset) = text.find('\0') {
        return at(offset, "a zero byte, as in a binary file or in UTF-16 with no byte-order mark: save it as UTF-8");
    }
    if text.trim_start().starts_with("```") {
        return at(text.len() - text.trim_start().len(), "a Markdown code fence: remove the ``` lines");
    }
    serde_saphyr::from_str_multiple_with_options(text, options)
        .map_err(|error| SyntaxError { line: error.location().map(|at| at.line()), cause: cause(&error) })
}

/// The parser's message without its place, which callers print in their own way.
fn cause(error: &serde_saphyr::Error) -> String {
    let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    cause.chars().map(|character| if character.is_control() { ' ' } else { character }).collect()
}
