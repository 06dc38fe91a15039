//! The chart's generated parts: its list of restart keys, and the schema of its value `config`.
//!
//! That schema must pass whatever the daemon would take from the chart. So it is the editors' schema, widened by what
//! the daemon and the templates overlook, and narrowed only by limits that are read off the daemon's own check.

use std::fs;

use serde_json::{Map, Value, json};

use super::{assert_current, project, schema};
use crate::config::Config;

const VALUES_SCHEMA: &str = "deploy/chart/values.schema.json";
/// What comes before this in the values schema is written by hand.
const MARK: &str = "      \"$comment\": \"The rest is generated from common/src/config.\",\n";

#[test]
fn the_charts_list_of_restart_keys_is_current() {
    let heading = "{{/* Generated from common/src/config. */}}\n{{- define \"portolan.config.restartKeys\" -}}";
    let template = format!("{heading}\n{}\n{{{{- end -}}}}\n", Config::restart_keys().join(" "));
    assert_current("deploy/chart/templates/_restart-keys.tpl", &template);
}

#[test]
fn the_charts_schema_is_current() {
    let old = fs::read_to_string(project(VALUES_SCHEMA)).unwrap();
    let generated = laid_out(&for_helm(&schema(), Some(&[])), 4);
    let by_hand = old.split_once(MARK).unwrap().0;
    assert_current(VALUES_SCHEMA, &format!("{by_hand}{MARK}{}\n  }}\n}}\n", &generated["{\n".len()..]));
}

/// `path` leads to this value through sections alone. It is `None` inside a list or a map.
fn for_helm(ours: &Value, path: Option<&[&str]>) -> Value {
    if ours["title"] == "keys of this file" {
        return json!({"$ref": "#/definitions/config"});
    }
    let mut keys = ours.as_object().unwrap().clone();
    keys.retain(|key, _| {
        !["$schema", "title", "description", "default", "format", "x-needs-restart"].contains(&&**key)
    });
    let mut helm = Value::Object(keys);
    let words = super::words_of(ours);
    if !words.is_empty() {
        return json!({"enum": words});
    }
    if ours["title"] == "time" {
        // A bare 0 is overlooked. Any other number then gets "want string", which says more than "want 0".
        helm = json!({"type": "string"});
    }
    if let Some(pattern) = pattern_for(ours) {
        helm["pattern"] = pattern.into();
    }
    if let (Some(path), Some(default)) = (path, ours["default"].as_u64()) {
        let accepts = |number: u64| {
            let config = path.iter().rev().fold(json!(number), |inner, key| json!({*key: inner}));
            Config::parse(&config.to_string()).is_ok()
        };
        helm["minimum"] = farthest(default, 0, accepts).into();
        // Helm's numbers are floats, which do not reach the limit of 64 bits.
        let maximum = farthest(default, u64::MAX, accepts);
        if maximum < u64::MAX {
            helm["maximum"] = maximum.into();
        }
    }
    if let Some(items) = ours.get("items") {
        helm["items"] = for_helm(items, None);
    }
    for (pattern, value) in ours["patternProperties"].as_object().into_iter().flatten() {
        helm["patternProperties"][pattern] = unless_among(json!([null]), for_helm(value, None));
    }
    if let Some(properties) = ours["properties"].as_object() {
        for (key, value) in properties {
            let path = path.map(|path| [path, &[key]].concat());
            helm["properties"][key] =
                unless_among(overlooked(value, path.as_deref()), for_helm(value, path.as_deref()));
        }
        // An unknown key with no value is no fault: `--set config.typo=null` is how it is taken back. Saying only that
        // such keys must be null would give the message "got string, want null".
        let known: Map<_, _> = properties.keys().map(|key| (key.clone(), json!(true))).collect();
        helm.as_object_mut().unwrap().remove("additionalProperties");
        helm["if"] = json!({"properties": known, "additionalProperties": {"type": "null"}});
        helm["else"] = json!({"properties": known, "additionalProperties": false});
    }
    helm
}

/// The values of a key that pass, whatever its type.
fn overlooked(ours: &Value, path: Option<&[&str]>) -> Value {
    match path {
        // The templates drop an empty key at the top.
        Some([_]) => json!([null, "", [], {}, false, 0]),
        // Helm reads a bare `off` as false, which the templates undo.
        Some(["proxy", "mode"]) => json!([null, false, "false"]),
        // They put their own default in the place of these.
        Some(["metrics", "address"] | ["dns", "endpointPort"]) => json!([null, ""]),
        _ if ours["title"] == "time" => json!([null, 0]),
        _ if ours["properties"].is_object() => json!([null, []]),
        _ => json!([null]),
    }
}

fn unless_among(values: Value, schema: Value) -> Value {
    json!({"if": {"enum": values}, "else": schema})
}

/// Where the editors' schema has no pattern, or one that refuses an odd spelling.
fn pattern_for(ours: &Value) -> Option<&'static str> {
    match (ours["title"].as_str(), ours["format"].as_str()) {
        (Some("URL"), _) => Some("^[Hh][Tt][Tt][Pp][Ss]://"),
        (Some("time"), _) => Some(r"^(0|\s*[0-9][\s\S]*[^0-9\s]\s*)$"),
        (Some("upstream"), _) => Some(r"^((udp|tcp|tls)://)?[\[\]0-9A-Fa-f:.%]+(#.+)?$"),
        (_, Some("ip")) => Some("^[0-9A-Fa-f:.]+$"),
        _ => None,
    }
}

/// The last number on the way from `good` to `limit` that is accepted.
fn farthest(mut good: u64, mut limit: u64, accepts: impl Fn(u64) -> bool) -> u64 {
    if accepts(limit) {
        return limit;
    }
    while good.abs_diff(limit) > 1 {
        let middle = good.midpoint(limit);
        *(if accepts(middle) { &mut good } else { &mut limit }) = middle;
    }
    good
}

/// JSON with each small schema on one line.
fn laid_out(value: &Value, indent: usize) -> String {
    match value.as_object() {
        Some(keys) if value.to_string().len() > 160 && !keys.values().all(Value::is_boolean) => {
            let margin = " ".repeat(indent);
            let line =
                |(key, value): (&String, &Value)| format!("{margin}  {}: {}", json!(key), laid_out(value, indent + 2));
            format!("{{\n{}\n{margin}}}", keys.iter().map(line).collect::<Vec<_>>().join(",\n"))
        }
        _ => value.to_string(),
    }
}
