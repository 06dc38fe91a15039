//! The ConfigMap of kube-dns, which GKE runs. NodeLocal DNSCache reads it too.

use std::collections::BTreeMap;

use portolan_common::config::UpstreamAddress;
use serde::de::DeserializeOwned;

use super::Dns;
use super::zone::Zone;
use crate::input::{ConfigMap, Key};
use crate::note::{Error, Setting};

const STUB_DOMAINS: &str = "stubDomains";
const UPSTREAMS: &str = "upstreamNameservers";

pub struct KubeDns {
    map: Setting,
    /// Each zone as it is written, with its servers. `upstreamNameservers` are those of the root.
    routes: Vec<(Setting, String, Vec<String>)>,
    other_keys: Vec<Setting>,
}

impl KubeDns {
    /// It may have no keys at all, as on a new cluster.
    pub fn find(maps: &[ConfigMap]) -> Result<Option<Self>, Error> {
        let has_its_keys =
            |map: &&ConfigMap| map.keys.iter().any(|key| [STUB_DOMAINS, UPSTREAMS].contains(&&*key.name));
        let has_its_name =
            |map: &&ConfigMap| map.name == "kube-dns" && map.keys.iter().all(|key| key.name != "Corefile");
        let Some(map) = maps.iter().find(has_its_keys).or(maps.iter().find(has_its_name)) else { return Ok(None) };
        let setting = Setting { place: map.place.clone(), text: format!("ConfigMap {}", map.name) };
        let mut found = Self { map: setting, routes: Vec::new(), other_keys: Vec::new() };
        for key in map.keys.iter().filter(|key| !key.text.body.trim().is_empty() && key.name != "Corefile") {
            let setting = |text| Setting { place: key.text.whole(), text };
            match &*key.name {
                STUB_DOMAINS => {
                    let zones: BTreeMap<String, Vec<String>> = json(key, r#"{"corp.example": ["192.0.2.53"]}"#)?;
                    let route = |(zone, servers)| (setting(format!("{STUB_DOMAINS}: {zone}")), zone, servers);
                    found.routes.extend(zones.into_iter().map(route));
                }
                UPSTREAMS => {
                    let servers: Vec<String> = json(key, r#"["192.0.2.53"]"#)?;
                    found
                        .routes
                        .extend((!servers.is_empty()).then(|| (setting(UPSTREAMS.into()), ".".into(), servers)));
                }
                other => found.other_keys.push(setting(other.into())),
            }
        }
        Ok(Some(found))
    }

    pub fn upstreams(&self) -> Option<Vec<&str>> {
        let (_, _, servers) = self.routes.iter().find(|(_, zone, _)| zone == ".")?;
        Some(servers.iter().map(String::as_str).collect())
    }
}

fn json<T: DeserializeOwned + Default>(key: &Key, example: &str) -> Result<T, Error> {
    serde_json::from_str::<Option<T>>(&key.text.body).map(Option::unwrap_or_default).map_err(|error| {
        let error = error.to_string();
        let cause = error.rsplit_once(" at line ").map_or(&*error, |(cause, _)| cause);
        key.text.whole().error(format!("{}: {cause}. Expected JSON such as {example}", key.name))
    })
}

/// Who else answers the pods, by the Corefiles that were given.
#[derive(Clone, Copy, PartialEq)]
pub enum Beside {
    /// No CoreDNS, so kube-dns is the cluster's DNS.
    NoCoreDns,
    CoreDns,
    CoreDnsAndNodeLocal,
}

impl Dns<'_> {
    pub(super) fn kube_dns(&mut self, kube_dns: &KubeDns, beside: Beside) {
        if beside == Beside::NoCoreDns {
            let dns = &self.draft.config.dns;
            let reason = format!(
                "the flags of kube-dns are not in it, so the cluster domain is {} and its TTL is {} s",
                dns.cluster_domain,
                dns.ttl.0.as_secs()
            );
            self.draft.changed(&kube_dns.map, reason);
        }
        for setting in &kube_dns.other_keys {
            self.draft.lost(setting, format!("of this ConfigMap, Portolan has only {STUB_DOMAINS} and {UPSTREAMS}"));
        }
        for (setting, zone, servers) in &kube_dns.routes {
            let parse = |word: &String| word.parse::<UpstreamAddress>().map_err(|it| self.draft.lost(setting, it)).ok();
            let servers = servers.iter().filter_map(parse).collect();
            let target = self.listed(setting, servers);
            match (Zone::named(zone), target) {
                (Err(cause), _) => self.draft.lost(setting, cause),
                (Ok(zone), Some(target)) => {
                    if beside == Beside::CoreDns && !self.routes.contains_key(&zone) {
                        self.draft.changed(setting, "CoreDNS does not read this key, so it may not have been in use");
                    }
                    self.route(setting, zone, &target);
                }
                (Ok(_), None) => {}
            }
        }
    }
}
