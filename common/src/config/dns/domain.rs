//! Domain names, and patterns for them, as operators write them.

use std::fmt;
use std::str::FromStr;

use regex::{Regex, RegexBuilder};

use crate::config::values::serde_as_text;

/// A valid domain name, in any case, with or without its final dot. `.` is the root.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Domain(Box<str>);

impl Domain {
    pub(super) fn known(name: &'static str) -> Self {
        Self(name.into())
    }

    /// As it was written.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// In lower case, with no final dot. The root is empty.
    pub fn canonical(&self) -> String {
        self.0.trim_end_matches('.').to_ascii_lowercase()
    }
}

impl FromStr for Domain {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.strip_suffix('.').unwrap_or(text);
        // A slash is part of the names of classless reverse zones (RFC 2317).
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_/".contains(&byte);
        let is_label = |label: &str| (1..=63).contains(&label.len()) && label.bytes().all(allowed);
        if name.starts_with('*') {
            Err(format!(
                "{text:?} is a wildcard: a zone already covers all names in it, and only dns.records takes one"
            ))
        } else if text.parse::<ipnet::IpNet>().is_ok() {
            Err(format!("{text:?} is a range: write its reverse zone, such as 2.0.192.in-addr.arpa"))
        } else if text == "." || (name.len() <= 253 && name.split('.').all(is_label)) {
            Ok(Self(text.into()))
        } else {
            Err(format!("{text:?} is not a domain name such as corp.example"))
        }
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

serde_as_text!(Domain);

/// A regular expression that must match a whole name.
#[derive(Clone, Debug)]
pub struct NamePattern {
    written: Box<str>,
    whole: Regex,
}

impl NamePattern {
    const MAX_COMPILED_SIZE: usize = 1 << 20;

    /// Anchored at both ends, and blind to case.
    pub fn regex(&self) -> &Regex {
        &self.whole
    }
}

impl FromStr for NamePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let compile = |pattern: &str| {
            RegexBuilder::new(pattern).case_insensitive(true).size_limit(Self::MAX_COMPILED_SIZE).build()
        };
        // Alone first, or a stray parenthesis could pair with ours.
        let whole = compile(text).and_then(|_| compile(&format!("^(?:{text})$"))).map_err(|error| {
            let message = error.to_string();
            let cause = message.lines().last().unwrap_or_default().trim_start_matches("error: ");
            format!("{text:?} is not a regular expression: {cause}")
        })?;
        Ok(Self { written: text.into(), whole })
    }
}

impl PartialEq for NamePattern {
    fn eq(&self, other: &Self) -> bool {
        self.written == other.written
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}

serde_as_text!(NamePattern);
