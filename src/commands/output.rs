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
    as_text: fn(&mut String, &T) -> fmt::Result,
) -> anyhow::Result<()> {
    let mut text = String::new();
    match format {
        Format::Text => as_text(&mut text, report)?,
        Format::Json => text = serde_json::to_string_pretty(report)? + "\n",
    }
    // Whatever a name holds, it cannot move the cursor or change the colours.
    print(text.replace(|character: char| character.is_control() && character != '\n', "\u{fffd}"))
}

/// A reader that has seen enough, such as `head`, is no failure.
pub fn print(output: impl AsRef<[u8]>) -> anyhow::Result<()> {
    match io::stdout().write_all(output.as_ref()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to standard output"),
    }
}
