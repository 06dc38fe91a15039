//! The settings for external names: upstreams and the cache.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DnsConfig, Domain, check_ttl};
use crate::config::values::serde_as_text;
use crate::config::{Faults, Period};

const MAX_UPSTREAMS: usize = 15;

impl DnsConfig {
    pub(super) fn validate_forwarding(&self, faults: &mut Faults) {
        if self.upstreams.len() > MAX_UPSTREAMS {
            faults.add("dns.upstreams", format!("expected {MAX_UPSTREAMS} upstreams at most"));
        }
        let mut seen = BTreeSet::new();
        for (zone, upstreams) in &self.stub_zones {
            let (key, zone) = (format!("dns.stubZones.{zone}"), zone.canonical());
            if zone.is_empty() {
                faults.add(key, "the resolvers for all other names belong in dns.upstreams");
            } else if zone == self.cluster_domain.canonical() {
                faults.add(key, "this is the cluster domain, which is never forwarded");
            } else if !(1..=MAX_UPSTREAMS).contains(&upstreams.len()) {
                faults.add(key, format!("expected 1 to {MAX_UPSTREAMS} upstreams"));
            } else if self.forward_except.iter().any(|excepted| excepted.canonical() == zone) {
                faults.add(key, "this zone is also in dns.forwardExcept");
            } else if !seen.insert(zone) {
                faults.add(key, "this zone is listed twice, in different spellings");
            }
        }
        check_ttl("dns.cache.maxTtl", self.cache.max_ttl, faults);
        check_ttl("dns.cache.maxDenialTtl", self.cache.max_denial_ttl, faults);
        let mut seen = BTreeSet::new();
        for (index, own) in self.cache.zones.iter().enumerate() {
            let key = format!("dns.cache.zones[{index}]");
            check_ttl(&format!("{key}.maxTtl"), own.max_ttl.unwrap_or_default(), faults);
            check_ttl(&format!("{key}.maxDenialTtl"), own.max_denial_ttl.unwrap_or_default(), faults);
            if !seen.insert(own.zone.canonical()) {
                faults.add(format!("{key}.zone"), "this zone is listed twice");
            }
        }
        if self.cache.size_mib > 1024 {
            faults.add("dns.cache.sizeMiB", "expected 0 to 1024");
        }
    }
}

/// A resolver: `192.0.2.53`, `192.0.2.53:5300`, `tcp://192.0.2.53` or `tls://192.0.2.53#dns.corp.example`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UpstreamAddress {
    pub address: SocketAddr,
    pub transport: UpstreamTransport,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UpstreamTransport {
    /// And TCP for a reply that does not fit.
    Udp,
    Tcp,
    /// The certificate must hold this name, or else the address.
    Tls(Option<Domain>),
}

impl FromStr for UpstreamAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.split_once("://").unwrap_or(("udp", text));
        let (rest, name) = rest.split_once('#').map_or((rest, None), |(rest, name)| (rest, Some(name)));
        let (transport, port) = match (scheme, name) {
            ("tls", name) => (UpstreamTransport::Tls(name.map(str::parse).transpose()?), 853),
            ("udp", None) => (UpstreamTransport::Udp, 53),
            ("tcp", None) => (UpstreamTransport::Tcp, 53),
            ("udp" | "tcp", Some(_)) => return Err(format!("{text:?} names a certificate, which needs tls://")),
            _ => return Err(format!("{text:?} has an unknown protocol. Known: udp://, tcp://, tls://")),
        };
        let bare = rest.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(rest);
        let address = rest.parse().or_else(|_| bare.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, port)));
        match address {
            Ok(address) if address.port() != 0 => Ok(Self { address, transport }),
            _ => Err(format!("{text:?} is not an address such as 192.0.2.53, 192.0.2.53:5300 or [2001:db8::53]:53")),
        }
    }
}

impl fmt::Display for UpstreamAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = self.address;
        match &self.transport {
            UpstreamTransport::Udp => write!(f, "{address}"),
            UpstreamTransport::Tcp => write!(f, "tcp://{address}"),
            UpstreamTransport::Tls(None) => write!(f, "tls://{address}"),
            UpstreamTransport::Tls(Some(name)) => write!(f, "tls://{address}#{name}"),
        }
    }
}

serde_as_text!(UpstreamAddress);

/// Which of a zone's healthy upstreams is asked first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum UpstreamPolicy {
    Random,
    Sequential,
}

/// The cache of external names. Cluster answers are never cached.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct DnsCacheConfig {
    /// The size of the cache. 4 MiB hold about 10,000 answers. With 0, nothing is cached.
    #[serde(rename = "sizeMiB")]
    pub size_mib: u16,
    /// Longer TTLs are cut to this.
    pub max_ttl: Period,
    /// Longer TTLs of NXDOMAIN and empty answers are cut to this.
    pub max_denial_ttl: Period,
    /// Whether a name that is asked for in the last tenth of its TTL is fetched again.
    pub prefetch: bool,
    /// How long after its TTL an answer is still given while its upstreams fail.
    pub serve_stale: Period,
    /// Other settings for some zones. The longest zone wins.
    pub zones: Vec<ZoneCacheConfig>,
}

/// How the names of one zone are cached. A key that is left out has its value in `dns.cache`.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ZoneCacheConfig {
    /// This name and every name below it.
    pub zone: Domain,
    /// With `false`, its answers are passed on and not kept.
    pub enabled: Option<bool>,
    /// Longer TTLs are cut to this.
    pub max_ttl: Option<Period>,
    /// The same for NXDOMAIN and empty answers.
    pub max_denial_ttl: Option<Period>,
    /// Whether a name that is asked for in the last tenth of its TTL is fetched again.
    pub prefetch: Option<bool>,
    /// How long after its TTL an answer is still given while its upstreams fail.
    pub serve_stale: Option<Period>,
}

impl Default for DnsCacheConfig {
    fn default() -> Self {
        Self {
            size_mib: 4,
            max_ttl: Period::seconds(30),
            max_denial_ttl: Period::seconds(30),
            prefetch: true,
            serve_stale: Period::seconds(3600),
            zones: Vec::new(),
        }
    }
}
