//! The `template` plugin, where it gives fixed addresses or a negative answer.

use std::net::IpAddr;

use portolan_common::config::{FixedAnswer, FixedResult, NamePattern, QueryType};

use super::cache::Cache;
use super::server::Server;
use super::{Dns, pattern, unknown_options};
use crate::corefile::Line;
use crate::draft::Draft;

const DEFAULT_TTL: u32 = 3600;

#[derive(Default)]
struct Template {
    types: Vec<QueryType>,
    patterns: Vec<NamePattern>,
    addresses: Vec<IpAddr>,
    ttl: Option<u32>,
    is_nxdomain: bool,
    falls_through: bool,
}

impl Dns<'_> {
    pub(super) fn template(&mut self, server: &Server, line: &Line, cache: &Cache) {
        let setting = &line.setting;
        let [class, kind, ref zones @ ..] = line.arguments()[..] else {
            return self.draft.lost(setting, "expected a class and a type");
        };
        let template = match Template::read(class, kind, line.block(), self.draft) {
            Ok(template) => template,
            Err(cause) => return self.draft.lost(setting, cause),
        };
        let result = match template {
            Template { is_nxdomain: true, ref types, .. } if types.is_empty() => Some(FixedResult::Nxdomain),
            Template { is_nxdomain: true, .. } => {
                self.draft.changed(setting, "the answer is empty, since resolvers take NXDOMAIN for every type");
                Some(FixedResult::Empty)
            }
            _ => template.addresses.is_empty().then_some(FixedResult::Empty),
        };
        if !template.patterns.is_empty() && !template.falls_through {
            self.draft.changed(setting, "names that do not match are looked up further, as with `fallthrough`");
        }
        let patterns: Vec<_> =
            if template.patterns.is_empty() { vec![None] } else { template.patterns.into_iter().map(Some).collect() };
        for zone in server.zones_of(line, zones, self.draft) {
            if let Some(other) = server.exception(&zone) {
                self.draft
                    .changed(setting, format!("it now applies to the names of other blocks too, such as {other}"));
            }
            for regex in &patterns {
                let answer = FixedAnswer {
                    zone: zone.domain(),
                    regex: regex.clone(),
                    types: template.types.clone(),
                    addresses: if result.is_none() { template.addresses.clone() } else { Vec::new() },
                    result,
                    ttl: template.ttl.filter(|_| result.is_none()).map(|ttl| cache.seen(&zone, ttl.into())),
                };
                self.draft.set(setting, |config| config.dns.answers.push(answer.clone()));
            }
        }
    }
}

impl Template {
    /// Half a template would give wrong answers, so a `match`, `answer` or `rcode` that we lack costs all of it.
    fn read(class: &str, kind: &str, options: &[Line], draft: &mut Draft) -> Result<Self, String> {
        if !["IN", "ANY"].contains(&class) {
            return Err("Portolan answers only in the class IN".into());
        }
        let kind =
            serde_json::from_value(kind.into()).map_err(|_| format!("dns.answers cannot pick the type {kind}"))?;
        let mut template = Self { types: Vec::from_iter((kind != QueryType::Any).then_some(kind)), ..Self::default() };
        for option in options {
            match option.words()[..] {
                ["match", ref patterns @ ..] => {
                    for pattern in patterns {
                        template.patterns.push(pattern::whole(pattern)?);
                    }
                }
                ["answer", ref records @ ..] => {
                    for record in records {
                        let (is_for_any_name, ttl, address) = address_record(record).ok_or_else(|| {
                            format!("{record:?} is not a fixed A or AAAA record. For an alias, use dns.rewrites")
                        })?;
                        if !is_for_any_name {
                            draft.changed(&option.setting, "the answer carries the name that was asked");
                        }
                        template.ttl = Some(template.ttl.map_or(ttl, |other| other.min(ttl)));
                        template.addresses.push(address);
                    }
                }
                ["rcode", "NOERROR"] => template.is_nxdomain = false,
                ["rcode", "NXDOMAIN"] => template.is_nxdomain = true,
                ["rcode", ..] => return Err("a fixed answer is NOERROR or NXDOMAIN".into()),
                ["fallthrough", ..] => template.falls_through = true,
                ["upstream", ..] => draft.unneeded(&option.setting, "CoreDNS has dropped this option too"),
                ["authority" | "additional", ..] => {
                    draft.lost(&option.setting, "a fixed answer has only an answer section")
                }
                _ => unknown_options([option], draft),
            }
        }
        Ok(template)
    }
}

/// `NAME [TTL] [IN] A ADDRESS`: whether the name is the question's, the TTL and the address.
fn address_record(record: &str) -> Option<(bool, u32, IpAddr)> {
    let record = record.replace("{{ ", "{{").replace(" }}", "}}");
    let words: Vec<_> = record.split_whitespace().filter(|word| !["IN", "{{.Class}}"].contains(word)).collect();
    let (name, ttl, kind, address) = match words[..] {
        [name, kind, address] => (name, DEFAULT_TTL, kind, address),
        [name, ttl, kind, address] => (name, ttl.parse().ok()?, kind, address),
        _ => return None,
    };
    ["A", "AAAA", "{{.Type}}"].contains(&kind).then_some((name == "{{.Name}}", ttl, address.parse().ok()?))
}
