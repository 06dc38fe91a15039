//! Splits a zone file into its entries. hickory's parser sees no quotes between parentheses, and misreads `\DDD`.

use std::sync::LazyLock;

use regex::{Regex, bytes};

/// Of one string of a TXT record.
const MAX_STRING: usize = 255;

/// A record or a directive.
pub struct Entry {
    /// The word at the very start of its line.
    pub first: Option<String>,
    /// As the parser takes them.
    pub rest: Vec<String>,
}

/// Each comes with the number of its first line.
pub fn entries(text: &str) -> impl Iterator<Item = (usize, Result<Entry, String>)> {
    let mut lines =
        (1..).zip(text.trim_start_matches('\u{feff}').lines()).filter(|(_, line)| tokens(line).next().is_some());
    std::iter::from_fn(move || {
        let (number, line) = lines.next()?;
        Some((number, entry(line, &mut lines.by_ref().map(|(_, line)| line))))
    })
}

fn tokens(line: &str) -> impl Iterator<Item = &str> {
    static TOKEN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|;.*|(?:[^\s"();\\]|\\.)+|\S"#).expect("a valid pattern"));
    TOKEN.find_iter(line).map(|token| token.as_str()).filter(|token| !token.starts_with(';'))
}

fn entry<'a>(mut line: &'a str, further: &mut impl Iterator<Item = &'a str>) -> Result<Entry, String> {
    let (has_first, mut words, mut depth) = (!line.starts_with(char::is_whitespace), Vec::new(), 0u32);
    loop {
        for token in tokens(line) {
            match token {
                "(" => depth += 1,
                ")" => depth = depth.checked_sub(1).ok_or("this `)` closes nothing")?,
                "\"" => return Err("a quote is not closed".into()),
                _ if token.starts_with('"') => words.extend(strings(&token[1..token.len() - 1])?),
                // The mailbox of an SOA may have a dot in its first label.
                _ if token.replace("\\.", "").contains('\\') => return Err("put text with escapes in quotes".into()),
                _ => words.push(token.to_owned()),
            }
        }
        if depth == 0 {
            let mut words = words.into_iter();
            return Ok(Entry { first: has_first.then(|| words.next()).flatten(), rest: words.collect() });
        }
        line = further.next().ok_or("a `(` is not closed")?;
    }
}

/// What is written between two quotes, as quoted strings that fit a record.
fn strings(written: &str) -> Result<Vec<String>, String> {
    static ESCAPE: LazyLock<bytes::Regex> =
        LazyLock::new(|| bytes::Regex::new(r"\\([0-9]{3}|.)").expect("a valid pattern"));
    let unescape = |escape: &bytes::Captures| match escape[1] {
        [b'0'..=b'9', _, _] => vec![String::from_utf8_lossy(&escape[1]).parse().unwrap_or(u8::MAX)],
        _ => escape[1].to_vec(),
    };
    let text = ESCAPE.replace_all(written.as_bytes(), unescape);
    let mut rest = str::from_utf8(&text).map_err(|_| "these escapes give no UTF-8 text")?;
    let mut strings = Vec::new();
    loop {
        let string;
        (string, rest) = rest.split_at(rest.floor_char_boundary(MAX_STRING));
        strings.push(format!("\"{}\"", string.replace('\\', "\\\\").replace('"', "\\\"")));
        if rest.is_empty() {
            return Ok(strings);
        }
    }
}
