//! Finds the objects in JSON text without building a tree of it, which can take eighty times the memory.
//!
//! All but [`is_valid`] take valid JSON, with no space before a single value.

use std::fmt;

use serde::de::{Deserializer as _, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Deserializer, Value};

/// Whether the text is any number of JSON values in a row.
pub fn is_valid(text: &str) -> bool {
    Deserializer::from_str(text).into_iter::<IgnoredAny>().all(|value| value.is_ok())
}

pub fn documents(text: &str) -> impl Iterator<Item = &str> {
    Deserializer::from_str(text).into_iter::<&RawValue>().map_while(Result::ok).map(RawValue::get)
}

pub fn items(array: &str) -> impl Iterator<Item = &str> {
    let mut rest = array;
    std::iter::from_fn(move || {
        rest = rest.trim_start().strip_prefix(['[', ','])?.trim_start();
        let item = documents(rest).next()?;
        rest = &rest[item.len()..];
        Some(item)
    })
}

/// What decides how an object is read. A value that is no object has none of it.
#[derive(Default)]
pub struct Head<'a> {
    pub kind: Option<String>,
    pub api_version: Option<String>,
    pub items: Option<&'a str>,
}

impl<'a> Head<'a> {
    pub fn of(value: &'a str) -> Self {
        let read = || Deserializer::from_str(value).deserialize_map(Self::default()).ok();
        value.starts_with('{').then(read).flatten().unwrap_or_default()
    }
}

impl<'a> Visitor<'a> for Head<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        let string = |value: &RawValue| serde_json::from_str::<String>(value.get()).ok();
        while let Some((key, value)) = entries.next_entry::<&RawValue, &RawValue>()? {
            match string(key).as_deref() {
                Some("kind") => self.kind = string(value),
                Some("apiVersion") => self.api_version = string(value),
                Some("items") => self.items = Some(value.get()),
                _ => {}
            }
        }
        Ok(self)
    }
}

/// The items of its arrays and the entries of its objects, at any depth. An empty one counts as having one.
pub fn count_values(value: &str) -> usize {
    let (mut count, mut in_string, mut bytes) = (0, false, value.bytes());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => in_string = !in_string,
            b'[' | b'{' | b',' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}

/// The last one counts. This does build a tree.
pub fn without_repeated_keys(value: &str) -> String {
    serde_json::from_str::<Value>(value).map_or_else(|_| value.to_owned(), |tree| tree.to_string())
}
