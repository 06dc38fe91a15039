//! Prints what a command has to say, as text or JSON.

use std::fmt;
use std::io::{self, ErrorKind, Write};

use anyhow::Context;
use serde::Serialize;

use crate::cli::Format;

/// `as_text` writes the report for people.
pub fn report<T: Serialize>(
    report: &T,
    format: Format,
    as_text: impl FnOnce(&mut String, &T) -> fmt::Result,
) -> anyhow::Result<()> {
    let mut text = String::new();
    match format {
        Format::Text => as_text(&mut text, report)?,
        Format::Json => text = serde_json::to_string_pretty(report)? + "\n",
    }
    print(harmless(&text))
}

/// Whatever a name holds, it cannot move the cursor, change the colours or turn the line around.
pub fn harmless(text: &str) -> String {
    let sets_direction = |character| matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.replace(
        |character: char| (character.is_control() && character != '\n') || sets_direction(character),
        "\u{fffd}",
    )
}

/// Nor can it then pass for another line.
pub fn one_line(text: &str) -> String {
    harmless(text).replace('\n', " ")
}

/// A reader that has seen enough, such as `head`, is no failure.
pub fn print(output: impl AsRef<[u8]>) -> anyhow::Result<()> {
    match io::stdout().write_all(output.as_ref()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to standard output"),
    }
}
