//! The JSON Schema of the file. Sections derive theirs, and the values that are written as text get theirs here.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::Value;

use super::{Config, Domain, NamePattern, NodePortAddress, Period, RecordName, Scheduler, ServerUrl, UpstreamAddress};

impl Config {
    /// In draft 7, which editors and Helm read. It cannot say which values depend on each other.
    pub fn schema() -> String {
        format!("{:#}\n", Self::schema_value().as_value())
    }

    pub(super) fn schema_value() -> Schema {
        let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
        let generator = settings.with_transform(RecursiveTransform(tidy)).into_generator();
        generator.into_root_schema_for::<Self>()
    }
}

fn tidy(schema: &mut Schema) {
    // A section's default only repeats those of its keys.
    if schema.get("properties").is_some() {
        schema.remove("default");
    }
    if let Some(Value::String(text)) = schema.get_mut("description") {
        *text = text.replace('\n', " ");
    }
}

/// These stand for types that have no schema of their own.
pub(super) enum Range {}
pub(super) enum Socket {}
pub(super) enum Service {}
pub(super) enum Labels {}
pub(super) enum Settings {}

/// The title is the type's name in docs/configuration.md.
macro_rules! schemas {
    ($($type:ty => $schema:tt),* $(,)?) => {$(
        impl JsonSchema for $type {
            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )*};
}

schemas! {
    Range => {"title": "range", "type": "string", "pattern": "^[0-9A-Fa-f:.]+/[0-9]+$"},
    Socket => {"title": "address and port", "type": "string", "pattern": ":[0-9]+$"},
    Service => {"title": "namespace/name", "type": "string", "pattern": "^[a-z0-9-]+/[a-z0-9-]+$"},
    Labels => {"title": "map of label to value", "type": "object", "minProperties": 1},
    Settings => {"title": "keys of this file", "type": "object"},
    Period => {"title": "time", "type": ["string", "integer"], "pattern": "^ *[0-9]", "minimum": 0, "maximum": 0},
    ServerUrl => {"title": "URL", "type": "string", "pattern": "^https://"},
    Domain => {"title": "domain", "type": "string", "pattern": "^[A-Za-z0-9_/.-]+$"},
    RecordName => {"title": "domain or wildcard", "type": "string", "pattern": "^(\\*\\.)?[A-Za-z0-9_/.-]+$"},
    NamePattern => {"title": "regular expression", "type": "string"},
    UpstreamAddress => {"title": "upstream", "type": "string"},
    Scheduler => {"type": "string", "enum": Scheduler::NAMES},
    NodePortAddress => {
        "title": "range, `primary`, `all` or `localhost`",
        "type": "string",
        "pattern": "^(primary|all|localhost|[0-9A-Fa-f:.]+/[0-9]+)$",
    },
}
