//! The zones that the daemon answers itself, beside the cluster domain.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DnsConfig, Domain, check_ttl};
use crate::config::{Faults, Period};
use crate::zone_file;

/// A zone in the format of RFC 1035. Exactly one of `path` and `text` is set.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ZoneFile {
    /// The zone, which is also the origin of relative names.
    pub zone: Domain,
    /// The file. It is followed as it changes. If it goes missing or bad, its last records stay.
    pub path: Option<PathBuf>,
    /// What the file would hold.
    pub text: Option<String>,
    /// Whether a name that the zone lacks is looked for as if there were no such zone.
    #[serde(default)]
    pub fallthrough: bool,
}

/// A zone in which `SERVICE.NAMESPACE` has a Service's external and load balancer addresses.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ExternalZone {
    /// The zone.
    pub zone: Domain,
    /// How long clients may keep its answers. By default, `dns.ttl`.
    pub ttl: Option<Period>,
    /// Whether a headless Service is in it too, with the addresses of its endpoints.
    #[serde(default)]
    pub headless: bool,
    /// Whether a name that the zone lacks is looked for as if there were no such zone.
    #[serde(default)]
    pub fallthrough: bool,
}

impl DnsConfig {
    pub(super) fn validate_zones(&self, faults: &mut Faults) {
        let mut taken = BTreeMap::from([(self.cluster_domain.canonical(), "dns.clusterDomain".to_owned())]);
        let mut claim = |key: String, zone: &Domain, falls_through: bool, faults: &mut Faults| {
            let is_stub = self.stub_zones.keys().any(|stub| stub.canonical() == zone.canonical());
            if zone.canonical().is_empty() {
                faults.add(key, "expected a zone below the root");
            } else if is_stub && !falls_through {
                faults.add(key, format!("{zone} is also in dns.stubZones, whose upstreams would never be asked"));
            } else if let Some(other) = taken.insert(zone.canonical(), key.clone()) {
                faults.add(key, format!("{zone} is also {other}. For single names in it, use dns.records"));
            }
        };
        if self.multicluster {
            claim("dns.clustersetDomain".into(), &self.clusterset_domain, false, faults);
        }
        for (index, ExternalZone { zone, ttl, fallthrough, .. }) in self.external_zones.iter().enumerate() {
            claim(format!("dns.externalZones[{index}].zone"), zone, *fallthrough, faults);
            check_ttl(&format!("dns.externalZones[{index}].ttl"), ttl.unwrap_or_default(), faults);
        }
        for (index, ZoneFile { zone, path, text, fallthrough }) in self.zone_files.iter().enumerate() {
            let key = format!("dns.zoneFiles[{index}]");
            claim(format!("{key}.zone"), zone, *fallthrough, faults);
            if path.is_some() == text.is_some() {
                faults.add(key, "expected either path or text");
            } else if let Some(Err(cause)) = text.as_ref().map(|text| zone_file::parse(text, zone.as_str())) {
                faults.add(format!("{key}.text"), format!("in the zone's own text, {cause}"));
            }
        }
    }
}
