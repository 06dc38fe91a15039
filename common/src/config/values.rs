//! Values that are written as text and checked as they are read.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Reads and writes a type through its `FromStr` and `Display`.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    };
}
pub(super) use serde_as_text;

/// A length of time with its unit, such as `30s` or `1h30m`. Only 0 may go without one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Period(pub Duration);

impl Period {
    /// Far above any timeout, and low enough to add to any instant.
    const MAX: Duration = Duration::from_secs(365 * 86_400);

    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = serde_json::Value::deserialize(deserializer)?;
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let cause = match humantime::parse_duration(&text) {
            Ok(period) if period <= Self::MAX => return Ok(Self(period)),
            Ok(_) => "is longer than a year",
            Err(_) => "is not a length of time with a unit, such as 500ms, 30s or 1h",
        };
        Err(serde::de::Error::custom(format_args!("{value} {cause}")))
    }
}

impl Serialize for Period {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_duration(self.0))
    }
}

/// Reads a list of address ranges, and names a bad prefix length. `ipnet` blames the address for any fault.
pub(super) fn ranges<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<IpNet>, D::Error> {
    Ok(Vec::deserialize(deserializer)?.into_iter().map(|Range(range)| range).collect())
}

struct Range(IpNet);

impl<'de> Deserialize<'de> for Range {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = serde_json::Value::deserialize(deserializer)?;
        IpNet::deserialize(&value).map(Self).map_err(|error| {
            let cause = value.as_str().and_then(prefix_fault).unwrap_or_else(|| error.to_string());
            serde::de::Error::custom(cause)
        })
    }
}

/// A faulty range whose address is sound has its fault in the prefix length.
fn prefix_fault(range: &str) -> Option<String> {
    if let Ok(address) = range.parse::<IpAddr>() {
        return Some(format!("{range:?} is not a range. For that one address, write {}", IpNet::from(address)));
    }
    let address: IpAddr = range.split_once('/')?.0.parse().ok()?;
    let longest = IpNet::from(address).max_prefix_len();
    Some(format!("the prefix length of {range:?} must be from 0 to {longest}"))
}

/// The address of an API server, such as `https://192.0.2.1:6443`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerUrl(pub(crate) http::Uri);

impl FromStr for ServerUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let url = text.parse::<http::Uri>().ok().filter(|url| url.scheme_str() == Some("https"));
        url.map(Self).ok_or_else(|| format!("{text:?} is not a URL such as https://192.0.2.1:6443"))
    }
}

impl fmt::Display for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

serde_as_text!(ServerUrl);
