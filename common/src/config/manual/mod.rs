//! Keeps the manual true: the schema and the reference are generated, and every example is read.

mod chart;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Config, Document};

const REGENERATE: &str = "PORTOLAN_REGENERATE=1 cargo test --workspace --lib config::manual";
/// What comes before this line in the reference is prose.
const MARK: &str = "<!-- The rest is generated from common/src/config. -->\n";

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn schema() -> Value {
    serde_json::from_str(&Config::schema()).unwrap()
}

fn assert_current(path: &str, expected: &str) {
    if std::env::var_os("PORTOLAN_REGENERATE").is_some() {
        fs::write(project(path), expected).unwrap();
    }
    assert!(fs::read_to_string(project(path)).unwrap() == expected, "{path} is out of date. Run: {REGENERATE}");
}

#[test]
fn the_schema_is_current() {
    assert_current("docs/config.schema.json", &Config::schema());
}

#[test]
fn the_reference_is_current() {
    let old = fs::read_to_string(project("docs/configuration.md")).unwrap();
    let mut page = format!("{}{MARK}", old.split_once(MARK).unwrap().0);
    page.push_str("\n## Keys that need a restart\n\n");
    page.push_str("An edit of any other key applies while the daemon runs. A section stands for all its keys.\n\n");
    Config::restart_keys().iter().for_each(|key| page.push_str(&format!("- `{key}`\n")));
    write_section(&mut page, "", &schema());
    assert_current("docs/configuration.md", &page);
}

/// A table of the section's keys, and then the sections inside it.
fn write_section(page: &mut String, path: &str, section: &Value) {
    match (path, section["description"].as_str()) {
        ("", _) => page.push_str("\n## Top level\n\n"),
        (_, Some(meaning)) => page.push_str(&format!("\n## `{path}`\n\n{meaning}\n\n")),
        (_, None) => page.push_str(&format!("\n## `{path}`\n\n")),
    }
    page.push_str("| Key | Type | Default | Meaning |\n|---|---|---|---|\n");
    let mut inner = Vec::new();
    for (key, value) in section["properties"].as_object().unwrap() {
        let full = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
        if value["properties"].is_object() {
            inner.push((full, value));
            continue;
        }
        let is_required = section["required"].as_array().is_some_and(|keys| keys.contains(&key.as_str().into()));
        let default = if is_required { "required".into() } else { default_of(value) };
        let meaning = value["description"].as_str().unwrap_or_else(|| panic!("{full} needs a doc comment"));
        page.push_str(&format!("| `{key}` | {} | {default} | {meaning} |\n", type_of(value)));
        if value["items"]["properties"].is_object() {
            inner.push((format!("{full}[]"), &value["items"]));
        }
    }
    for (path, section) in inner {
        write_section(page, &path, section);
    }
}

fn default_of(value: &Value) -> String {
    match value["default"].to_string().replace('"', "").as_str() {
        "null" | "" | "[]" | "{}" => String::new(),
        default => format!("`{default}`"),
    }
}

fn type_of(value: &Value) -> String {
    if let Some(title) = value["title"].as_str() {
        return title.into();
    }
    let words = words_of(value);
    if !words.is_empty() {
        return words.iter().map(|word| format!("`{word}`")).collect::<Vec<_>>().join(", ");
    }
    // An optional key has `null` as its second type.
    match value["type"].as_str().or(value["type"][0].as_str()).unwrap() {
        "array" => format!("list: {}", type_of(&value["items"])),
        "object" if value["properties"].is_object() => "the keys below".into(),
        "object" => {
            let by_pattern = value["patternProperties"].as_object().and_then(|all| all.values().next());
            format!("map of domain to {}", type_of(by_pattern.unwrap_or(&value["additionalProperties"])))
        }
        "string" if value["format"] == "ip" => "address".into(),
        "string" => "text".into(),
        other => other.into(),
    }
}

/// The values of an enumeration, whichever way the schema lists them.
fn words_of(value: &Value) -> Vec<&str> {
    let list = |key: &str| value[key].as_array().into_iter().flatten();
    let own = list("enum").chain([&value["const"]]).filter_map(Value::as_str);
    own.chain(list("oneOf").chain(list("anyOf")).flat_map(words_of)).collect()
}

/// An example is a YAML block of `kind: Config`, or of no kind and with one of our keys. A block that opens with a
/// comment about values is for Helm, and its `config` is the example.
#[test]
fn every_example_is_valid() {
    let schema = schema();
    let docs = fs::read_dir(project("docs")).unwrap().map(|entry| entry.unwrap().path());
    let mut examples = 0;
    for page in docs.filter(|path| path.extension().is_some_and(|end| end == "md")).chain([project("README.md")]) {
        let text = fs::read_to_string(&page).unwrap();
        for (block, _) in text.split("```yaml\n").skip(1).filter_map(|rest| rest.split_once("```")) {
            let documents = Document::parse_all(block).unwrap_or_else(|fault| panic!("{page:?}: {fault} in\n{block}"));
            let is_for_helm = block.lines().next().is_some_and(|line| line.starts_with('#') && line.contains("values"));
            for value in documents.iter().map(Document::value) {
                let value = if is_for_helm { &value["config"] } else { value };
                let mut keys = value.as_object().into_iter().flat_map(|keys| keys.keys());
                let has_our_key = keys.any(|key| schema["properties"].get(key).is_some());
                if value["kind"] == "Config" || (value["kind"].is_null() && has_our_key) {
                    assert_eq!(Config::parse(&value.to_string()).err(), None, "in {page:?}:\n{block}");
                    examples += 1;
                }
            }
        }
    }
    assert!(examples >= 4, "only {examples} examples were found");
}
