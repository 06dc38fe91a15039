//! The keys that only a start can apply. Each is marked where its field is declared, with
//! `#[schemars(transform = needs_restart)]`. The daemon, the docs and the chart take their lists from the schema.

use schemars::Schema;
use serde_json::Value;

use super::Config;

const MARK: &str = "x-needs-restart";

/// Marks a key, or a section with all its keys.
pub(super) fn needs_restart(schema: &mut Schema) {
    schema.insert(MARK.into(), true.into());
}

impl Config {
    /// Such as `proxy.mode`, in the order of the alphabet.
    pub fn restart_keys() -> Vec<String> {
        marked(Self::schema_value().as_value())
    }

    /// Puts the running value back into each key that only a start can apply, and names those that differed.
    pub fn hold_back(&mut self, running: &Self) -> serde_json::Result<Vec<String>> {
        if self == running {
            return Ok(Vec::new());
        }
        let (mut new, running) = (serde_json::to_value(&*self)?, serde_json::to_value(running)?);
        let mut held_back = Self::restart_keys();
        held_back.retain(|key| {
            let new = key.split('.').fold(&mut new, |section, name| &mut section[name]);
            let running = key.split('.').fold(&running, |section, name| &section[name]);
            std::mem::replace(new, running.clone()) != *running
        });
        if !held_back.is_empty() {
            *self = serde_json::from_value(new)?;
        }
        Ok(held_back)
    }
}

fn marked(section: &Value) -> Vec<String> {
    let keys = section["properties"].as_object().into_iter().flatten();
    keys.flat_map(|(name, key)| match key[MARK] == true {
        true => vec![name.clone()],
        false => marked(key).into_iter().map(|inner| format!("{name}.{inner}")).collect(),
    })
    .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIVE: [&str; 3] = ["level: debug", "masqueradeAll: true", "ttl: 9s, upstreams: ['tls://192.0.2.1#a.test']"];

    #[test]
    fn only_the_keys_that_need_a_restart_keep_their_running_values() {
        let [log, proxy, dns] = LIVE;
        let mut edited = Config::parse(&format!(
            "apiServers: ['https://192.0.2.1']
log: {{{log}, format: json}}
health: {{address: '127.0.0.1:1'}}
metrics: {{address: '127.0.0.1:2'}}
state: {{maxAge: 1h, resumeWatches: false}}
proxy: {{{proxy}, mode: ipvs, fallback: false, conntrack: {{min: 1}}, ipvs: {{scheduler: lc}},
  userspace: {{maxConnections: 1}}, externalIPs: false}}
dns: {{{dns}, enabled: false, endpointPort: 5353, endpointPodNames: true, threads: 2}}"
        ))
        .unwrap();
        assert_eq!(edited.hold_back(&Config::default()).unwrap(), Config::restart_keys());
        let expected = Config::parse(&format!("{{log: {{{log}}}, proxy: {{{proxy}}}, dns: {{{dns}}}}}")).unwrap();
        assert_eq!(edited, expected);
        assert_eq!((edited.hold_back(&Config::default()).unwrap(), edited), (Vec::new(), expected));
    }
}
