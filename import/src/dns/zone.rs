//! Zones, as a Corefile writes them: names, or ranges that stand for their reverse zones.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use portolan_common::config::Domain;

pub const REVERSE: [&str; 2] = ["in-addr.arpa", "ip6.arpa"];

/// In lower case, with no final dot unless it is the root.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Zone(Domain);

impl Zone {
    pub fn root() -> Self {
        Self::known(".")
    }

    pub fn known(name: &'static str) -> Self {
        Self::named(name).expect("a valid name")
    }

    pub fn named(name: &str) -> Result<Self, String> {
        name.parse().map(|domain| Self::of(&domain))
    }

    pub fn of(domain: &Domain) -> Self {
        let name = domain.canonical();
        Self(name.parse().unwrap_or_else(|_| domain.clone()))
    }

    /// A range that ends inside a label has several zones.
    pub fn parse(word: &str) -> Result<Vec<Self>, String> {
        let Ok(range) = word.parse::<IpNet>() else { return Ok(vec![Self::named(word)?]) };
        let bits = if range.addr().is_ipv4() { 8 } else { 4 };
        let labels = range.prefix_len().div_ceil(bits);
        let reverse = |part: IpNet| {
            let (all, end): (Vec<_>, _) = match part.network() {
                IpAddr::V4(ip) => (ip.octets().map(|byte| format!("{byte}.")).into(), "in-addr.arpa"),
                IpAddr::V6(ip) => {
                    (format!("{:032x}", ip.to_bits()).chars().map(|c| format!("{c}.")).collect(), "ip6.arpa")
                }
            };
            Self::named(&(all.into_iter().take(labels.into()).rev().collect::<String>() + end))
        };
        range.subnets(labels * bits).map_err(|error| error.to_string())?.map(reverse).collect()
    }

    /// The name of an address's PTR record.
    pub fn reverse_of(address: IpAddr) -> Option<Self> {
        Self::parse(&IpNet::from(address).to_string()).ok()?.pop()
    }

    pub fn domain(&self) -> Domain {
        self.0.clone()
    }

    pub fn is_root(&self) -> bool {
        self.0.as_str() == "."
    }

    /// The number of its labels.
    pub fn depth(&self) -> usize {
        self.0.as_str().split('.').filter(|label| !label.is_empty()).count()
    }

    pub fn is_reverse(&self) -> bool {
        REVERSE.into_iter().any(|end| is_within(self.0.as_str(), end))
    }

    /// Whether `other` is this zone, or a name in it.
    pub fn holds(&self, other: &Self) -> bool {
        self.is_root() || is_within(other.0.as_str(), self.0.as_str())
    }

    /// The names that are in both.
    pub fn shared(&self, other: &Self) -> Option<Self> {
        [(self, other), (other, self)]
            .into_iter()
            .find(|(outer, inner)| outer.holds(inner))
            .map(|(_, inner)| inner.clone())
    }
}

fn is_within(name: &str, zone: &str) -> bool {
    name.strip_suffix(zone).is_some_and(|front| front.is_empty() || front.ends_with('.'))
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
