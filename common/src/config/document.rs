//! A YAML or JSON file as plain values, with the line of every key, decoded so that all its faults show at once.

use std::collections::HashMap;
use std::fmt;

use serde::de::{self, Deserialize, DeserializeOwned, Deserializer, MapAccess, SeqAccess};
use serde_json::Value;
use serde_path_to_error::{Path, Segment};
use serde_saphyr::Spanned;

use super::error::{Fault, Faults};
use crate::yaml;

const MAX_FAULTS: usize = 20;

#[derive(Default)]
pub struct Document {
    value: Value,
    lines: HashMap<String, u64>,
}

impl Document {
    /// Every document in the text. Keys with no value are left out.
    pub fn parse_all(text: &str) -> Result<Vec<Self>, Fault> {
        // Under YAML 1.1, `mode: off` would be a boolean.
        let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
        let roots: Vec<Spanned<Node>> =
            yaml::documents(text, options).map_err(|error| Fault::of_file(error.line, error.cause))?;
        let document = |root: Spanned<Node>| {
            let mut lines = HashMap::from([(String::new(), root.referenced.line())]);
            Self { value: root.value.flatten("", &mut lines), lines }
        };
        Ok(roots.into_iter().map(document).collect())
    }

    pub(super) fn parse(text: &str) -> Result<Self, Fault> {
        let mut documents = Self::parse_all(text)?;
        if let Some(second) = documents.get(1) {
            return Err(Fault::of_file(second.line_of(""), "a second YAML document begins: keep only one"));
        }
        match documents.pop() {
            None => Ok(Self { value: Value::Object(serde_json::Map::new()), lines: HashMap::new() }),
            Some(document) if document.value.is_object() => Ok(document),
            Some(other) => Err(Fault::of_file(other.line_of(""), "expected keys and values, such as `kind: Config`")),
        }
    }

    /// One that no file holds, and so has no lines.
    pub(super) fn of(value: Value) -> Self {
        Self { value, lines: HashMap::new() }
    }

    pub fn value(&self) -> &Value {
        &self.value
    }

    /// The line of the key, or of the nearest key above it that the file has.
    pub fn line_of(&self, mut key: &str) -> Option<u64> {
        loop {
            if let Some(line) = self.lines.get(key) {
                return Some(*line);
            }
            key = &key[..key.rfind(['.', '['])?];
        }
    }

    /// Each faulty key is noted and taken out, and decoding starts again. The result is of no use after a fault.
    pub(super) fn decode<T: DeserializeOwned + Default>(&mut self, faults: &mut Faults) -> T {
        let mut removed: Vec<String> = Vec::new();
        for _ in 0..MAX_FAULTS {
            let error = match serde_path_to_error::deserialize(&self.value) {
                Ok(decoded) => return decoded,
                Err(error) => error,
            };
            let key = error.path().to_string();
            // A key that we took out may now be missed by its parent, which is no fault of the file.
            if !removed.iter().any(|gone| gone.strip_prefix(&key).is_some_and(|rest| rest.starts_with('.'))) {
                faults.add(&key, explain(&error.inner().to_string(), value_at(&self.value, error.path())));
            }
            if remove(&mut self.value, error.path()).is_none() {
                break;
            }
            removed.push(key);
        }
        T::default()
    }
}

fn value_at<'a>(root: &'a Value, path: &Path) -> Option<&'a Value> {
    path.iter().try_fold(root, |value, segment| match segment {
        Segment::Seq { index } => value.get(index),
        Segment::Map { key } | Segment::Enum { variant: key } => value.get(key),
        Segment::Unknown => None,
    })
}

/// Takes out the last key on the path. For an item of a list that is the whole list, so that no item moves.
fn remove(mut value: &mut Value, path: &Path) -> Option<Value> {
    let segments: Vec<_> = path.iter().collect();
    let last = segments.iter().rposition(|segment| matches!(segment, Segment::Map { .. }))?;
    for (depth, segment) in segments.into_iter().enumerate() {
        value = match segment {
            Segment::Map { key } if depth == last => return value.as_object_mut()?.remove(key),
            Segment::Map { key } | Segment::Enum { variant: key } => value.get_mut(key)?,
            Segment::Seq { index } => value.get_mut(index)?,
            Segment::Unknown => return None,
        };
    }
    None
}

/// Puts serde's message in an operator's words, with the nearest right spelling.
fn explain(message: &str, value: Option<&Value>) -> String {
    for (prefix, what) in [("unknown field `", "key"), ("unknown variant `", "value")] {
        if let Some((written, known)) = message.strip_prefix(prefix).and_then(|rest| rest.rsplit_once("`, expected")) {
            let known: Vec<_> = known.split('`').skip(1).step_by(2).collect();
            let hint = nearest(written, &known).map(|nearest| format!(" Did you mean `{nearest}`?"));
            return format!("unknown {what} {written:?}.{} Known: {}", hint.unwrap_or_default(), known.join(", "));
        }
    }
    let found = value.map(|value| match value {
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "keys and values".to_owned(),
        Value::Null => "nothing".to_owned(),
        scalar => scalar.to_string(),
    });
    let wrong_type = message.strip_prefix("invalid ").and_then(|rest| rest.rsplit_once(", expected "));
    match (wrong_type, found) {
        (Some((_, expected)), Some(found)) => {
            let expected = match expected {
                "a sequence" => "a list, such as [a, b]",
                "a boolean" => "true or false",
                "a map" => "keys and values",
                "string or map" => "a word",
                "u8" => "a whole number from 0 to 255",
                "u16" => "a whole number from 0 to 65535",
                "u32" | "u64" | "usize" => "a whole number, 0 or more",
                other if other.starts_with("struct ") => "keys and values",
                other => other,
            };
            let unquoted = value.and_then(Value::as_str).and_then(|text| text.parse::<Value>().ok());
            let only_quoted = unquoted.is_some_and(|value| {
                (value.is_u64() && expected.contains("number")) || (value.is_boolean() && expected.contains("true"))
            });
            format!("expected {expected}, and found {found}{}", if only_quoted { ": remove the quotes" } else { "" })
        }
        (None, Some(found)) if message.starts_with("invalid ") => format!("{message}: {found}"),
        _ => message.to_owned(),
    }
}

fn nearest<'a>(written: &str, known: &[&'a str]) -> Option<&'a str> {
    let written = written.to_lowercase();
    let likeness = |known: &str| match known.to_lowercase() {
        known if strsim::damerau_levenshtein(&written, &known) <= 1 => 1.0,
        known => strsim::jaro_winkler(&written, &known),
    };
    known.iter().copied().filter(|known| likeness(known) > 0.7).max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

enum Node {
    Scalar(Value),
    List(Vec<Spanned<Node>>),
    Map(Vec<(Spanned<String>, Node)>),
}

impl Node {
    /// A key with no value is left out, and so gets its default. In an override it stays, to take a shared value back.
    fn flatten(self, path: &str, lines: &mut HashMap<String, u64>) -> Value {
        let keeps_empty = path.starts_with("nodeOverrides[") && path.contains("].settings");
        let mut child = |path: String, line, node: Node| {
            let value = node.flatten(&path, lines);
            lines.insert(path, line);
            value
        };
        match self {
            Self::Scalar(value) => value,
            Self::List(items) => (items.into_iter().enumerate())
                .map(|(index, item)| child(format!("{path}[{index}]"), item.referenced.line(), item.value))
                .collect(),
            Self::Map(entries) => (entries.into_iter())
                .map(|(key, node)| {
                    let path = if path.is_empty() { key.value.clone() } else { format!("{path}.{}", key.value) };
                    (key.value, child(path, key.referenced.line(), node))
                })
                .filter(|(_, value)| keeps_empty || !value.is_null())
                .collect(),
        }
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

macro_rules! visit_scalars {
    ($($method:ident($type:ty)),*) => {$(
        fn $method<E: de::Error>(self, value: $type) -> Result<Node, E> {
            Ok(Node::Scalar(value.into()))
        }
    )*};
}

impl<'de> de::Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    visit_scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_unit<E: de::Error>(self) -> Result<Node, E> {
        Ok(Node::Scalar(Value::Null))
    }

    fn visit_none<E: de::Error>(self) -> Result<Node, E> {
        self.visit_unit()
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Node::Map)
    }
}
