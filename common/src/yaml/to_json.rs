//! Writes each value out as JSON as soon as it has been parsed.

use std::fmt::{self, Write};

use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

/// One document.
pub struct Line(String);

impl<'de> Deserialize<'de> for Line {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut json = String::new();
        Append(&mut json).deserialize(deserializer)?;
        json.push('\n');
        Ok(Self(json))
    }
}

impl Extend<Line> for String {
    fn extend<I: IntoIterator<Item = Line>>(&mut self, lines: I) {
        for Line(line) in lines {
            // A large file is often one document, which need not be copied.
            if self.is_empty() { *self = line } else { self.push_str(&line) }
        }
    }
}

struct Append<'a>(&'a mut String);

impl Append<'_> {
    fn scalar<E: de::Error>(self, value: impl Into<Value>) -> Result<(), E> {
        write!(self.0, "{}", value.into()).map_err(E::custom)
    }

    /// Every item is followed by a comma, which the last one loses here.
    fn close(self, bracket: char) {
        if self.0.ends_with(',') {
            self.0.pop();
        }
        self.0.push(bracket);
    }
}

impl<'de> DeserializeSeed<'de> for Append<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! visit_scalars {
    ($($method:ident($type:ty)),*) => {$(
        fn $method<E: de::Error>(self, value: $type) -> Result<(), E> {
            self.scalar(value)
        }
    )*};
}

impl<'de> Visitor<'de> for Append<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    visit_scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));
    visit_scalars!(visit_str(&str), visit_string(String));

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        self.scalar(Value::Null)
    }

    fn visit_none<E: de::Error>(self) -> Result<(), E> {
        self.visit_unit()
    }

    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        self.deserialize(deserializer)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.0.push('[');
        while items.next_element_seed(Append(self.0))?.is_some() {
            self.0.push(',');
        }
        self.close(']');
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        self.0.push('{');
        while let Some(key) = entries.next_key::<String>()? {
            Append(self.0).scalar::<A::Error>(key)?;
            self.0.push(':');
            entries.next_value_seed(Append(self.0))?;
            self.0.push(',');
        }
        self.close('}');
        Ok(())
    }
}
