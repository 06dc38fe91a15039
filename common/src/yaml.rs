//! Parses the YAML of configurations and manifests, and words its errors.

use serde::de::DeserializeOwned;
use serde_saphyr::Options;

pub struct SyntaxError {
    pub line: Option<u64>,
    pub cause: String,
}

/// Every document in the text.
pub fn documents<T: DeserializeOwned>(text: &str, options: Options) -> Result<Vec<T>, SyntaxError> {
    if text.trim_start().starts_with("```") {
        let line = (1..).zip(text.lines()).find_map(|(number, line)| line.contains("```").then_some(number));
        return Err(SyntaxError { line, cause: "a Markdown code fence: remove the ``` lines".into() });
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
