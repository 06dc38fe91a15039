//! Settings for the nodes that have certain labels.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::{Config, Document, Fault, Faults, is_section, schema};
use crate::model::{Labels, is_dns_label};

const MAX_OVERRIDES: usize = 64;
/// The daemon needs the last two before it can read its Node.
const SHARED_KEYS: [&str; 5] = ["apiVersion", "kind", "nodeOverrides", "apiServers", "log.format"];

/// Other settings for some nodes, such as a canary or a node pool.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NodeOverride {
    /// What `status`, `config` and `check` call it.
    pub name: String,
    /// The labels that a Node must have, all of them.
    #[serde(deserialize_with = "labels")]
    #[schemars(with = "schema::Labels")]
    pub node_selector: Labels,
    /// They replace the same keys above. Sections and maps are merged, and lists are replaced whole. A key with
    /// no value goes back to its default.
    #[schemars(with = "schema::Settings")]
    pub settings: Map<String, Value>,
}

/// What one node makes of a configuration.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeConfig {
    /// It has no overrides left.
    pub config: Config,
    /// The names of those that apply.
    pub overrides: Vec<String>,
}

impl NodeOverride {
    pub fn selects(&self, labels: &Labels) -> bool {
        self.node_selector.iter().all(|(label, value)| labels.get(label) == Some(value))
    }
}

impl Config {
    /// Each override is valid by itself, so this fails only where several do not fit together.
    pub fn for_node(&self, labels: &Labels) -> Result<NodeConfig, Vec<Fault>> {
        let applying: Vec<_> = self.node_overrides.iter().filter(|it| it.selects(labels)).collect();
        let overrides: Vec<_> = applying.iter().map(|it| it.name.clone()).collect();
        match self.overridden(&applying) {
            Ok(config) => Ok(NodeConfig { config, overrides }),
            Err(faults) => {
                let together = |fault: Fault| Fault {
                    cause: format!("{}, with the overrides {} together", fault.cause, overrides.join(" and ")),
                    ..fault
                };
                Err(faults.locate(&Document::default()).into_iter().map(together).collect())
            }
        }
    }

    pub(super) fn validate_overrides(&self, faults: &mut Faults) {
        if self.node_overrides.len() > MAX_OVERRIDES {
            return faults.add("nodeOverrides", format!("there may be {MAX_OVERRIDES} at the most"));
        }
        // A fault of the shared settings would be found again in each.
        let rest_is_valid = faults.is_empty();
        for (index, entry) in self.node_overrides.iter().enumerate() {
            let key = |inner: &str| format!("nodeOverrides[{index}].{inner}");
            if !is_dns_label(&entry.name) {
                faults.add(key("name"), "expected lower-case letters, digits and hyphens, such as `gpu-pool`");
            } else if self.node_overrides[..index].iter().any(|earlier| earlier.name == entry.name) {
                faults.add(key("name"), "an earlier override has this name");
            }
            if entry.node_selector.is_empty() {
                let cause = "it names no label, and so would select every node. Write an empty value as \"\"";
                faults.add(key("nodeSelector"), cause);
            }
            let settings = Value::Object(entry.settings.clone());
            let is_set = |shared: &&&str| shared.split('.').try_fold(&settings, |it, name| it.get(name)).is_some();
            if let Some(shared) = SHARED_KEYS.iter().find(is_set) {
                faults.add(key(&format!("settings.{shared}")), "it must be the same on all nodes");
            } else if rest_is_valid && let Err(found) = self.overridden(&[entry]) {
                let found = found.locate(&Document::default()).into_iter();
                found.for_each(|fault| faults.add(key(&format!("settings.{}", fault.key)), fault.cause));
            }
        }
    }

    fn overridden(&self, overrides: &[&NodeOverride]) -> Result<Self, Faults> {
        let shared = Self { node_overrides: Vec::new(), ..self.clone() };
        if overrides.is_empty() {
            return Ok(shared);
        }
        let mut value = shared.to_value();
        let defaults = Self::default().to_value();
        overrides.iter().for_each(|it| merge(&mut value, Value::Object(it.settings.clone()), &defaults));
        Self::decode(&mut Document::of(value))
    }
}

/// A key with no value is taken out, and so gets its default. A section with none changes nothing: all its lines may
/// just be commented out.
fn merge(into: &mut Value, from: Value, defaults: &Value) {
    match (into, from) {
        (Value::Object(into), Value::Object(from)) => {
            for (key, value) in from {
                let default = &defaults[&key];
                match (value, is_section(default)) {
                    (Value::Null, true) => {}
                    (Value::Null, false) => drop(into.remove(&key)),
                    (value, _) => merge(into.entry(key).or_insert(Value::Null), value, default),
                }
            }
        }
        (into, from) => *into = without_empty_keys(from),
    }
}

fn without_empty_keys(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(without_empty_keys).collect(),
        Value::Object(keys) => {
            keys.into_iter().filter(|(_, it)| !it.is_null()).map(|(key, it)| (key, without_empty_keys(it))).collect()
        }
        scalar => scalar,
    }
}

/// `canary: true` and `pool: 2` mean what they would with quotes. `1.10` would not.
fn labels<'de, D: Deserializer<'de>>(from: D) -> Result<Labels, D::Error> {
    let label = |(label, value): (String, Value)| match value {
        Value::String(text) => Ok((label, text)),
        plain if plain.is_boolean() || plain.is_u64() => Ok((label, plain.to_string())),
        Value::Number(_) => Err(format!("the value of {label:?} needs quotes")),
        _ => Err(format!(
            "{label:?} has no single value. Write each label as `LABEL: VALUE`, as in a pod's nodeSelector"
        )),
    };
    Map::deserialize(from)?.into_iter().map(label).collect::<Result<_, _>>().map_err(serde::de::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "
dns: {ttl: 9s, upstreams: [192.0.2.1, 192.0.2.2], hosts: {a.test: [192.0.2.10]}}
nodeOverrides:
- {name: pool, nodeSelector: {pool: 2}, settings: {dns: {upstreams: [192.0.2.3], hosts: {b.test: [192.0.2.11]}}}}
- {name: canary, nodeSelector: {pool: '2', canary: true}, settings: {dns: {upstreams: [192.0.2.4]}}}
";

    fn labelled(labels: &[(&str, &str)]) -> Labels {
        labels.iter().map(|(label, value)| (label.to_string(), value.to_string())).collect()
    }

    #[test]
    fn a_node_gets_each_override_that_selects_it_and_the_last_wins() {
        let both = "a.test: [192.0.2.10], b.test: [192.0.2.11]";
        for (labels, names, upstreams, hosts) in [
            (&[("canary", "true")][..], &[][..], "192.0.2.1, 192.0.2.2", "a.test: [192.0.2.10]"),
            (&[("pool", "2"), ("canary", "no")], &["pool"], "192.0.2.3", both),
            (&[("pool", "2"), ("canary", "true")], &["pool", "canary"], "192.0.2.4", both),
        ] {
            let NodeConfig { config, overrides } = Config::parse(FILE).unwrap().for_node(&labelled(labels)).unwrap();
            let expected = Config::parse(&format!("dns: {{ttl: 9s, upstreams: [{upstreams}], hosts: {{{hosts}}}}}"));
            assert_eq!(overrides, names);
            assert_eq!(Ok(config), expected);
        }
    }

    #[test]
    fn a_key_with_no_value_takes_the_shared_one_back_and_a_section_with_none_does_not() {
        let text = "
proxy: {masqueradeAll: true}
dns: {ttl: 9s, hostsFile: /hosts, hosts: {a.test: [192.0.2.1], b.test: [192.0.2.2]}}
nodeOverrides:
- name: a
  nodeSelector: {a: b}
  settings: {proxy: null, dns: {ttl: null, hostsFile: null, hosts: {a.test: null}, acl: [{action: drop, zones: null}]}}";
        let expected = "{proxy: {masqueradeAll: true}, dns: {hosts: {b.test: [192.0.2.2]}, acl: [{action: drop}]}}";
        let own = Config::parse(text).unwrap().for_node(&labelled(&[("a", "b")])).unwrap();
        assert_eq!(Ok(own.config), Config::parse(expected));
    }

    #[test]
    fn a_fault_in_an_override_is_found_whatever_node_reads_it() {
        for (selector, settings, expected) in [
            (
                "{a: b}",
                "dns:\n      tll: 1s",
                "line 6: nodeOverrides[0].settings.dns.tll: unknown key \"tll\". Did you",
            ),
            ("{a: b}", "proxy: {masqueradeBit: 32}", "line 5: nodeOverrides[0].settings.proxy.masqueradeBit: a packet"),
            ("{a: b}", "log: {format: json}", "line 5: nodeOverrides[0].settings.log.format: it must be the same"),
            ("{a: }", "dns: {}", "line 3: nodeOverrides[0].nodeSelector: it names no label"),
            ("{a: 1.10}", "dns: {}", "line 3: nodeOverrides[0].nodeSelector: the value of \"a\" needs quotes"),
            (
                "{matchLabels: {a: b}}",
                "dns: {}",
                "line 3: nodeOverrides[0].nodeSelector: \"matchLabels\" has no single",
            ),
        ] {
            let text = format!("nodeOverrides:\n- name: x\n  nodeSelector: {selector}\n  settings:\n    {settings}\n");
            let found: Vec<_> = Config::parse(&text).unwrap_err().iter().map(Fault::to_string).collect();
            assert!(found.len() == 1 && found[0].starts_with(expected), "{text} gave {found:?}");
        }
    }

    #[test]
    fn overrides_that_do_not_fit_together_are_named() {
        let text = "nodeOverrides:
- {name: a, nodeSelector: {a: x}, settings: {proxy: {mode: off}}}
- {name: b, nodeSelector: {b: x}, settings: {dns: {enabled: false}}}";
        let faults = Config::parse(text).unwrap().for_node(&labelled(&[("a", "x"), ("b", "x")])).unwrap_err();
        assert!(faults[0].to_string().ends_with("nothing to do, with the overrides a and b together"), "{faults:?}");
    }
}
