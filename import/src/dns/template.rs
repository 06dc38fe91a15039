//! The `template` plugin, where it gives fixed records or a negative answer.

use std::cmp::Reverse;
use std::net::IpAddr;

use portolan_common::config::{FixedAnswer, FixedResult, NamePattern, QueryType, RecordData, RecordKind};

use super::cache::Cache;
use super::pattern::Search;
use super::server::Server;
use super::zone::Zone;
use super::{Dns, unknown_options};
use crate::corefile::Line;
use crate::draft::Draft;

const DEFAULT_TTL: u32 = 3600;

#[derive(Default)]
struct Template {
    types: Vec<QueryType>,
    patterns: Vec<NamePattern>,
    addresses: Vec<IpAddr>,
    records: Vec<RecordData>,
    ttl: Option<u32>,
    is_nxdomain: bool,
    /// The zones of `fallthrough`.
    passed: Vec<Zone>,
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
            _ => (template.addresses.is_empty() && template.records.is_empty()).then_some(FixedResult::Empty),
        };
        let asked = |address: &IpAddr| [if address.is_ipv4() { QueryType::A } else { QueryType::Aaaa }];
        if template.addresses.iter().any(|address| template.types != asked(address)) {
            self.draft.changed(setting, "an address is given only to a question for its own type");
        }
        let is_asked = |record: &RecordData| matches!(template.types[..], [only] if only as u16 == record.kind as u16);
        if template.records.iter().any(|record| record.kind != RecordKind::Cname && !is_asked(record)) {
            self.draft.changed(setting, "a record is given only to a question for its own type");
        }
        let zones = server.zones_of(line, zones, self.draft);
        let falls_through = zones.iter().all(|zone| template.passed.iter().any(|passed| passed.holds(zone)));
        if !template.patterns.is_empty() && !falls_through {
            self.draft.changed(setting, "names that do not match are looked up further, as with `fallthrough`");
        }
        let patterns: Vec<_> =
            if template.patterns.is_empty() { vec![None] } else { template.patterns.into_iter().map(Some).collect() };
        for zone in zones {
            if let Some(other) = server.exceptions(&zone).next() {
                self.draft
                    .changed(setting, format!("it now applies to the names of other blocks too, such as {other}"));
            }
            for regex in &patterns {
                let answer = FixedAnswer {
                    zone: zone.domain(),
                    regex: regex.clone(),
                    types: template.types.clone(),
                    addresses: if result.is_none() { template.addresses.clone() } else { Vec::new() },
                    records: if result.is_none() { template.records.clone() } else { Vec::new() },
                    result,
                    ttl: template.ttl.filter(|_| result.is_none()).map(|ttl| cache.seen(&zone, ttl.into())),
                };
                if self.draft.accepts(setting, |config| config.dns.answers.push(answer.clone())) {
                    self.answers.push((server.zone_for(&zone).map_or(0, Zone::depth), answer));
                }
            }
        }
    }

    /// Those of the block with the longest zone come first, as CoreDNS picks a block.
    pub(super) fn finish_answers(&mut self) {
        self.answers.sort_by_key(|(depth, _)| Reverse(*depth));
        self.draft.config.dns.answers = self.answers.drain(..).map(|(_, answer)| answer).collect();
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
                        template.patterns.push(Search::new(pattern)?.whole);
                    }
                }
                ["answer", ref records @ ..] => {
                    for record in records {
                        let Answer { is_for_any_name, ttl, kind, value } = Answer::read(record).ok_or_else(|| {
                            format!("{record:?} is not a fixed record. For an alias, use dns.rewrites")
                        })?;
                        if !is_for_any_name {
                            draft.changed(&option.setting, "the answer carries the name that was asked");
                        }
                        template.ttl = Some(template.ttl.map_or(ttl, |other| other.min(ttl)));
                        match (kind, value.parse()) {
                            (None | Some(RecordKind::A | RecordKind::Aaaa), Ok(address)) => {
                                template.addresses.push(address)
                            }
                            (Some(kind), _) => template.records.push(RecordData { kind, value }),
                            (None, Err(_)) => return Err(format!("{record:?} has no fixed type")),
                        }
                    }
                }
                ["rcode", "NOERROR"] => template.is_nxdomain = false,
                ["rcode", "NXDOMAIN"] => template.is_nxdomain = true,
                ["rcode", ..] => return Err("a fixed answer is NOERROR or NXDOMAIN".into()),
                ["fallthrough"] => template.passed = vec![Zone::root()],
                ["fallthrough", ref zones @ ..] => {
                    template.passed = zones.iter().flat_map(|word| Zone::parse(word)).flatten().collect()
                }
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

/// `NAME [TTL] [IN] TYPE VALUE`
struct Answer {
    /// Whether its name is the question's.
    is_for_any_name: bool,
    ttl: u32,
    /// `None` for the question's.
    kind: Option<RecordKind>,
    value: String,
}

impl Answer {
    fn read(record: &str) -> Option<Self> {
        let record = record.replace("{{ ", "{{").replace(" }}", "}}");
        let (name, mut rest) = record.trim().split_once(char::is_whitespace)?;
        let mut ttl = DEFAULT_TTL;
        let kind = loop {
            let word;
            (word, rest) = rest.trim_start().split_once(char::is_whitespace)?;
            match (word, word.parse()) {
                ("IN" | "{{.Class}}", _) => {}
                (_, Ok(seconds)) => ttl = seconds,
                ("{{.Type}}", _) => break None,
                _ => break Some(serde_json::from_value(word.to_ascii_uppercase().into()).ok()?),
            }
        };
        let mut value = Some(rest.trim()).filter(|value| !value.contains("{{"))?;
        if kind == Some(RecordKind::Txt) {
            // Ours is one string, with no escapes.
            let quoted = value.strip_prefix('"').and_then(|value| value.strip_suffix('"'));
            value = quoted.or(Some(value).filter(|word| !word.contains(' '))).filter(|it| !it.contains(['"', '\\']))?;
        }
        Some(Self { is_for_any_name: name == "{{.Name}}", ttl, kind, value: value.into() })
    }
}
