//! Splits a Corefile into words, braces and line ends.

use crate::input::Text;
use crate::note::Error;

pub enum Token {
    Word(String),
    Open,
    Close,
    End,
}

/// Each with the line on which it starts. Braces count only as words of their own, so `{1}` and `{3,}` are text.
pub fn tokens(text: &Text) -> Result<Vec<(u64, Token)>, Error> {
    let mut tokens = Vec::new();
    let mut line = 1;
    let mut rest = &*text.body;
    loop {
        rest = rest.trim_start_matches(|c: char| c != '\n' && (c.is_whitespace() || c == '\u{feff}'));
        let length = match rest.chars().next() {
            None => return Ok(tokens),
            Some('#') => rest.find('\n').unwrap_or(rest.len()),
            Some('\n') => {
                tokens.push((line, Token::End));
                1
            }
            Some('"') => {
                let end = closing_quote(rest).ok_or_else(|| text.place(line).error("this `\"` is never closed"))?;
                tokens.push((line, Token::Word(rest[1..end].replace("\\\"", "\""))));
                end + 1
            }
            Some(_) => {
                let end = rest.find(|c: char| c.is_whitespace() || c == '#').unwrap_or(rest.len());
                match &rest[..end] {
                    "{" => tokens.push((line, Token::Open)),
                    "}" => tokens.push((line, Token::Close)),
                    "{}" => tokens.extend([(line, Token::Open), (line, Token::Close)]),
                    word if word.starts_with("```") => {
                        return Err(text.place(line).error("a Markdown code fence: remove the ``` lines"));
                    }
                    word if word.ends_with('{') && !word.ends_with("{{") => {
                        return Err(text.place(line).error(format!("`{word}` needs a space before its `{{`")));
                    }
                    word => tokens.push((line, Token::Word(word.into()))),
                }
                end
            }
        };
        line += rest[..length].matches('\n').count() as u64;
        rest = &rest[length..];
    }
}

/// A backslash shields the character after it.
fn closing_quote(text: &str) -> Option<usize> {
    let mut characters = text.char_indices().skip(1);
    loop {
        match characters.next()? {
            (at, '"') => return Some(at),
            (_, '\\') => _ = characters.next(),
            _ => {}
        }
    }
}
