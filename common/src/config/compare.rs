//! Settings as plain values, key by key, to show them and to tell how two differ.

use serde_json::Value;

use super::Config;

/// A key, such as `dns.ttl`, with two values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Difference {
    pub key: String,
    pub old: Value,
    pub new: Value,
}

impl Config {
    /// Every key, with its default if it has no other value.
    pub fn to_value(&self) -> Value {
        // It fails only for a path that is not UTF-8, and paths come from text.
        serde_json::to_value(self).unwrap_or_default()
    }

    /// Eight hexadecimal digits, which are the same for the same settings, however they were written.
    pub fn hash(&self) -> String {
        format!("{:08x}", crc32fast::hash(self.to_value().to_string().as_bytes()))
    }

    /// In the order of the alphabet. A list or a map is one key.
    pub fn differences_from(&self, old: &Self) -> Vec<Difference> {
        differences(&Self::default().to_value(), &old.to_value(), &self.to_value())
    }

    /// Only the keys that are not at their defaults, so that a release which lacks the others can read it.
    pub fn without_defaults(&self) -> Value {
        Difference::new_values(&self.differences_from(&Self::default()))
    }
}

impl Difference {
    /// Only these keys, each in its section.
    pub fn new_values<'a>(all: impl IntoIterator<Item = &'a Self>) -> Value {
        let mut keys = Value::Object(serde_json::Map::new());
        for Self { key, new, .. } in all {
            *key.split('.').fold(&mut keys, |section, name| &mut section[name]) = new.clone();
        }
        keys
    }
}

/// Tells a section from a map by the key's default, which is empty for a map.
pub fn is_section(default: &Value) -> bool {
    default.as_object().is_some_and(|keys| !keys.is_empty())
}

fn differences(defaults: &Value, old: &Value, new: &Value) -> Vec<Difference> {
    let of_key = |(name, default): (&String, &Value)| match (&old[name], &new[name]) {
        (old, new) if old == new => Vec::new(),
        (old, new) if is_section(default) => {
            let inner = differences(default, old, new).into_iter();
            inner.map(|it| Difference { key: format!("{name}.{}", it.key), ..it }).collect()
        }
        (old, new) => vec![Difference { key: name.clone(), old: old.clone(), new: new.clone() }],
    };
    defaults.as_object().into_iter().flatten().flat_map(of_key).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_differs_is_kept_and_it_reads_back_whole() {
        let config = Config::parse("dns: {port: 53, cache: {prefetch: false}, hosts: {a.test: [192.0.2.1]}}").unwrap();
        let kept = config.without_defaults();
        assert_eq!(kept, json!({"dns": {"cache": {"prefetch": false}, "hosts": {"a.test": ["192.0.2.1"]}}}));
        let again = Config::parse(&kept.to_string()).unwrap();
        assert_eq!((again.hash(), &again), (config.hash(), &config));
        assert_ne!(config.hash(), Config::default().hash());
    }
}
