//! Records that the configuration itself gives.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DnsConfig, Domain, check_ttl};
use crate::config::values::serde_as_text;
use crate::config::{Faults, Period};
use crate::zone_file;

/// Of one record's data. Several such must fit a reply over TCP.
const MAX_DATA: usize = 16 << 10;

/// One record. A name may have several.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct StaticRecord {
    /// Its name. `*.apps.example` stands for every name below `apps.example` that has no records of its own.
    pub name: RecordName,
    /// Its type.
    #[serde(rename = "type")]
    pub kind: RecordKind,
    /// Its data as a zone file has it, such as `10 mail.corp.example` for MX. For TXT, the text itself.
    pub value: String,
    /// How long clients may keep it. By default, `dns.hostsTtl`.
    pub ttl: Option<Period>,
}

/// A record for whichever name was asked.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct RecordData {
    /// Its type.
    #[serde(rename = "type")]
    pub kind: RecordKind,
    /// Its data, as in `dns.records`.
    pub value: String,
}

/// A type of record, with its number on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
#[repr(u16)]
pub enum RecordKind {
    A = 1,
    Aaaa = 28,
    Caa = 257,
    Cname = 5,
    Https = 65,
    Mx = 15,
    Naptr = 35,
    Ns = 2,
    Ptr = 12,
    Srv = 33,
    Sshfp = 44,
    Svcb = 64,
    Tlsa = 52,
    Txt = 16,
}

impl RecordKind {
    /// The data that `value` stands for, as it is on the wire.
    pub fn data(self, value: &str) -> Result<Box<[u8]>, String> {
        let example = self.example();
        let is_too_long =
            zone_file::words_of(self as u16).is_some_and(|words| value.split_whitespace().count() > words);
        match zone_file::data(self as u16, value) {
            Ok(data) if data.len() > MAX_DATA => Err(format!("it is longer than the limit of {MAX_DATA} bytes")),
            Ok(data) if !is_too_long => Ok(data),
            Ok(_) => Err(format!("expected one value such as `{example}`. Give each further one a record of its own")),
            Err(cause) => Err(format!("{value:?} is not a value such as `{example}`: {}", cause.escape_debug())),
        }
    }

    fn example(self) -> &'static str {
        match self {
            Self::A => "192.0.2.1",
            Self::Aaaa => "2001:db8::1",
            Self::Cname | Self::Ns | Self::Ptr => "host.corp.example",
            Self::Mx => "10 mail.corp.example",
            Self::Srv => "0 100 389 ldap.corp.example",
            Self::Caa => "0 issue \"ca.example\"",
            Self::Https | Self::Svcb => "1 . alpn=h2",
            Self::Naptr => "10 10 \"S\" \"SIP+D2U\" \"\" _sip._udp.corp.example",
            Self::Sshfp => "4 2 0123abcd",
            Self::Tlsa => "3 1 1 0123abcd",
            Self::Txt => "any text",
        }
    }
}

/// A domain name, or a wildcard for the names below one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecordName {
    pub is_wildcard: bool,
    /// Without the `*`.
    pub domain: Domain,
}

impl FromStr for RecordName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let below = text.strip_prefix("*.");
        if below.unwrap_or(text).contains('*') {
            return Err(format!("{text:?}: `*` may only be the first label, as in *.apps.example"));
        }
        Ok(Self { is_wildcard: below.is_some(), domain: below.unwrap_or(text).parse()? })
    }
}

impl fmt::Display for RecordName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.is_wildcard { "*." } else { "" }, self.domain)
    }
}

serde_as_text!(RecordName);

impl DnsConfig {
    pub(super) fn validate_records(&self, faults: &mut Faults) {
        // Whether each name so far is an alias.
        let mut names: BTreeMap<_, _> = self.hosts.keys().map(|host| ((false, host.canonical()), false)).collect();
        for (index, StaticRecord { name, kind, value, ttl }) in self.records.iter().enumerate() {
            let key = format!("dns.records[{index}]");
            if let Err(cause) = kind.data(value) {
                faults.add(format!("{key}.value"), cause);
            }
            check_ttl(&format!("{key}.ttl"), ttl.unwrap_or_default(), faults);
            let is_alias = *kind == RecordKind::Cname;
            if names.insert((name.is_wildcard, name.domain.canonical()), is_alias).is_some_and(|was| was || is_alias) {
                faults.add(key, format!("{name} has a CNAME, and so can have no other record"));
            }
        }
    }
}
