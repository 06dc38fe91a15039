//! Rules that pick queries by name: rewrites, fixed answers and the query log.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Domain, NamePattern, RecordData, RecordKind, check_ttl};
use crate::config::{Faults, Period};

/// Answers a name as if another had been asked. Exactly one of `name`, `suffix`, `substring` and `regex` is set.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Rewrite {
    /// Only names in this zone.
    pub zone: Option<Domain>,
    /// Matches this one name.
    pub name: Option<Domain>,
    /// Matches whole labels at the end of a name, which `to` replaces.
    pub suffix: Option<Domain>,
    /// Matches text anywhere in a name with its final dot. `to` replaces each occurrence.
    pub substring: Option<String>,
    /// Matches a whole name, with or without its final dot, in any case.
    pub regex: Option<NamePattern>,
    /// The name to answer with. After `regex`, `{1}` stands for its first group, and so on.
    pub to: String,
}

impl Rewrite {
    /// `to`, with each `{N}` replaced by the text of that group. `None` if there is no such group.
    pub fn expand<'a>(&self, group: impl Fn(usize) -> Option<&'a str>) -> Option<String> {
        let mut parts = self.to.split('{');
        let mut name = parts.next()?.to_owned();
        for part in parts {
            let (number, rest) = part.split_once('}')?;
            name.extend([group(number.parse().ok()?)?, rest]);
        }
        Some(name)
    }

    pub(super) fn validate(&self, key: &str, faults: &mut Faults) {
        let matchers = [self.name.is_some(), self.suffix.is_some(), self.substring.is_some(), self.regex.is_some()];
        if matchers.into_iter().filter(|set| *set).count() != 1 {
            return faults.add(key, "expected exactly one of name, suffix, substring and regex");
        }
        if let Some(substring) = &self.substring {
            let is_part = |text: &str| format!("a{text}a").parse::<Domain>().is_ok();
            for (field, is_sound) in
                [("substring", !substring.is_empty() && is_part(substring)), ("to", is_part(&self.to))]
            {
                if !is_sound {
                    faults.add(format!("{key}.{field}"), "expected a part of a domain name, such as -staging.");
                }
            }
            return;
        }
        let groups = self.regex.as_ref().map_or(0, |pattern| pattern.regex().captures_len());
        let cause = match self.expand(|number| (number < groups).then_some("x")) {
            None => "each {N} must be the number of a group in regex",
            Some(name) if name.parse::<Domain>().is_ok() => return,
            Some(_) => "expected a domain name, in which {1} may stand for the first group in regex",
        };
        faults.add(format!("{key}.to"), cause);
    }
}

/// The answer for a zone and every name in it. It has either `result`, or `addresses` and `records`.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct FixedAnswer {
    /// This name and every name below it. `.` is all names.
    pub zone: Domain,
    /// Only the names that match.
    pub regex: Option<NamePattern>,
    /// Only questions of these types.
    #[serde(default)]
    pub types: Vec<QueryType>,
    /// The A and AAAA records to give.
    #[serde(default)]
    pub addresses: Vec<IpAddr>,
    /// Records of other types to give.
    #[serde(default)]
    pub records: Vec<RecordData>,
    /// A negative answer to give. `empty` says that the name exists and has no such record.
    pub result: Option<FixedResult>,
    /// How long clients may keep the records. By default, `dns.hostsTtl`.
    pub ttl: Option<Period>,
}

impl FixedAnswer {
    pub(super) fn validate(&self, key: &str, faults: &mut Faults) {
        let count = self.addresses.len() + self.records.len();
        if (count == 0) == self.result.is_none() {
            faults.add(key, "expected either addresses or records, or else result");
        }
        for (index, RecordData { kind, value }) in self.records.iter().enumerate() {
            if let Err(cause) = kind.data(value) {
                faults.add(format!("{key}.records[{index}].value"), cause);
            } else if *kind == RecordKind::Cname && count > 1 {
                faults.add(format!("{key}.records[{index}]"), "a name with a CNAME can have no other record");
            }
        }
        if self.result == Some(FixedResult::Nxdomain) && !self.types.is_empty() {
            faults.add(format!("{key}.types"), "nxdomain says that a name exists for no type: use `result: empty`");
        }
        check_ttl(&format!("{key}.ttl"), self.ttl.unwrap_or_default(), faults);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum FixedResult {
    /// The name exists, and has no such record.
    Empty,
    Nxdomain,
}

/// A type of record, with its number on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
#[repr(u16)]
pub enum QueryType {
    A = 1,
    Ns = 2,
    Cname = 5,
    Soa = 6,
    Ptr = 12,
    Mx = 15,
    Txt = 16,
    Aaaa = 28,
    Srv = 33,
    Svcb = 64,
    Https = 65,
    Any = 255,
}

/// A log line for each query.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct QueryLogConfig {
    /// Whether queries are written to the daemon's log, at `info`.
    pub enabled: bool,
    /// Only names in these zones. By default, all.
    pub zones: Vec<Domain>,
    /// Only these results. By default, all. `denial` is NXDOMAIN or an empty answer.
    pub results: Vec<QueryResult>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum QueryResult {
    Success,
    /// NXDOMAIN, or an empty answer.
    Denial,
    Error,
}
