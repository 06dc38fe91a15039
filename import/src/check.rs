//! Checks Portolan's own configuration, bare or in the ConfigMaps among other objects.

use portolan_common::config::{Config, Document, Fault, MAX_FILE};

use crate::input::{Input, Key, Text};
use crate::note::Error;

/// The key that the chart and the manifest write.
const KEY: &str = "config.yaml";

/// One configuration that an input holds.
#[derive(Debug)]
pub struct Checked {
    /// `None` where the input is the configuration itself.
    pub config_map: Option<String>,
    /// `None` if it has faults.
    pub config: Option<Config>,
    /// In the order of their lines.
    pub faults: Vec<Error>,
}

/// Fails for objects that hold no configuration.
pub fn check(input: &Input) -> Result<Vec<Checked>, Error> {
    let text = &input.text;
    // Text that is not YAML is taken for a configuration, whose check then names the fault.
    let documents = text.documents().unwrap_or_default();
    if !documents.iter().any(is_kubernetes_object) {
        // A command that fails in front of a pipe prints nothing, and nothing is a valid configuration.
        if input.is_piped && text.body.trim().is_empty() {
            return Err(text.whole().error("it is empty. Did the command that writes it fail?"));
        }
        return Ok(vec![checked(None, text)]);
    }
    let maps = text.config_maps(&documents);
    let keys = maps.iter().flat_map(|map| &map.keys).filter(|key| is_ours(key));
    let checked: Vec<_> = keys.map(|key| checked(Some(key.map.clone()), &key.text)).collect();
    if checked.is_empty() {
        let cause = format!(
            "found no configuration of Portolan in these objects. Expected a ConfigMap with `apiVersion: \
             portolan/v1alpha1` in a key, such as `{KEY}`"
        );
        return Err(text.whole().error(cause));
    }
    Ok(checked)
}

fn is_kubernetes_object(document: &Document) -> bool {
    let object = document.value();
    let is_foreign = object["kind"].as_str().is_some_and(|kind| !["Config", "KubeProxyConfiguration"].contains(&kind));
    is_foreign && ["metadata", "items", "data"].iter().any(|key| object.get(key).is_some())
}

/// Other programs have a `config.yaml` too, as in what an umbrella chart prints.
fn is_ours(key: &Key) -> bool {
    key.text.body.lines().any(|line| line.contains("apiVersion") && line.contains("portolan/"))
        || (key.name == KEY && key.map.contains("portolan"))
}

fn checked(config_map: Option<String>, text: &Text) -> Checked {
    match parse(text) {
        Ok(config) => Checked { config_map, config: Some(config), faults: Vec::new() },
        Err(faults) => Checked { config_map, config: None, faults },
    }
}

fn parse(text: &Text) -> Result<Config, Vec<Error>> {
    if text.body.len() as u64 > MAX_FILE {
        let cause = format!("cannot be read: it is larger than the limit of {} MiB", MAX_FILE >> 20);
        return Err(vec![text.whole().error(cause)]);
    }
    let located = |fault: Fault| {
        let place = fault.line.map_or_else(|| text.whole(), |line| text.place(line));
        place.error(Fault { line: None, ..fault }.to_string())
    };
    Config::parse(&text.body).map_err(|faults| faults.into_iter().map(located).collect())
}
