//! Results go to stdout, as text or JSON. Progress goes to stderr.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use serde::Serialize;

/// A thread that is busier than this may have kept the other side waiting.
pub const SATURATED: f64 = 0.9;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
pub struct Output {
    /// How to print the results
    #[arg(long, value_enum, default_value = "text")]
    output: Format,
}

impl Output {
    pub fn print(&self, report: &(impl Serialize + Display)) -> anyhow::Result<()> {
        match self.output {
            Format::Text => write!(io::stdout(), "{report}")?,
            Format::Json => writeln!(io::stdout(), "{}", serde_json::to_string_pretty(report)?)?,
        }
        Ok(())
    }
}

/// Reads a length of time such as `500ms`, above zero and up to a day.
pub fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(length) if length.is_zero() || length.as_secs() > 86_400 => Err("give more than 0s, and at most 24h".into()),
        other => other.map_err(|error| error.to_string()),
    }
}

/// Three significant digits, or a whole number with its thousands marked.
pub fn figure(value: f64) -> String {
    let size = value.abs();
    if (size < 100.0 && size.fract() == 0.0) || !size.is_finite() {
        return value.to_string();
    }
    if size < 99.95 {
        let decimals = (2.0 - size.log10().floor()).clamp(0.0, 5.0) as usize;
        return format!("{value:.decimals$}");
    }
    let mut text = format!("{size:.0}");
    for at in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    if value < 0.0 { format!("-{text}") } else { text }
}
