//! The configured rewrites and fixed answers.

use std::net::IpAddr;

use portolan_common::config::{DnsConfig, FixedAnswer, FixedResult, NamePattern, Rewrite};
use smallvec::SmallVec;

use super::records::{Record, RecordSet};
use super::{Found, sorted};
use crate::ttl::seconds;
use crate::wire::{Name, Rcode, Reply, Shuffler, Type, name};

pub struct Rules {
    /// Each with the zone that it is kept to.
    rewrites: Vec<(Option<Box<[u8]>>, Rewriter)>,
    answers: Vec<Fixed>,
}

enum Rewriter {
    Exact { from: Box<[u8]>, to: Box<[u8]> },
    Suffix { from: Box<[u8]>, to: Box<[u8]> },
    Substring { from: String, to: String },
    Regex { pattern: NamePattern, rule: Rewrite },
}

struct Fixed {
    zone: Box<[u8]>,
    ttl: u32,
    addresses: Vec<IpAddr>,
    records: RecordSet,
    rule: FixedAnswer,
}

impl Rules {
    pub fn new(config: &DnsConfig) -> Self {
        let fixed = |rule: &FixedAnswer| {
            let ttl = seconds(rule.ttl.unwrap_or(config.hosts_ttl));
            let records = rule.records.iter().filter_map(|it| Record::configured(it.kind, &it.value, ttl)).collect();
            Fixed { zone: name::of(&rule.zone), ttl, addresses: sorted(&rule.addresses), records, rule: rule.clone() }
        };
        let rewrite = |rule: &Rewrite| Some((rule.zone.as_ref().map(name::of), Rewriter::new(rule)?));
        Self {
            rewrites: config.rewrites.iter().filter_map(rewrite).collect(),
            answers: config.answers.iter().map(fixed).collect(),
        }
    }

    /// The names and zones that these rules bring into being.
    pub fn names(&self) -> impl Iterator<Item = &[u8]> {
        let rewritten = self.rewrites.iter().filter_map(|(_, rewriter)| match rewriter {
            Rewriter::Exact { from, .. } | Rewriter::Suffix { from, .. } => Some(&**from),
            Rewriter::Substring { .. } | Rewriter::Regex { .. } => None,
        });
        rewritten.chain(self.answers.iter().filter(|fixed| fixed.rule.result.is_none()).map(|fixed| &*fixed.zone))
    }

    /// A rule that would give no valid name does not match.
    #[inline]
    pub fn rewrite(&self, name: &[u8]) -> Option<Name> {
        if self.rewrites.is_empty() { None } else { self.first_rewrite(name).map(|(_, name)| name) }
    }

    /// With the rule's position.
    pub(super) fn first_rewrite(&self, name: &[u8]) -> Option<(usize, Name)> {
        let applies = |zone: &Option<Box<[u8]>>| zone.as_ref().is_none_or(|it| name::below(name, it).is_some());
        let rewrite = |rewriter: &Rewriter| match rewriter {
            Rewriter::Exact { from, to } => (**from == *name).then(|| Name::lower(to)),
            Rewriter::Suffix { from, to } => Name::join(name::labels(name::below(name, from)?), to),
            Rewriter::Substring { from, to } => {
                as_text(name, |text| Name::parse(&text.contains(from).then(|| text.replace(from, to))?))
            }
            Rewriter::Regex { pattern, rule } => if_matches(pattern, name, |text| {
                let groups = pattern.regex().captures(text)?;
                Name::parse(&rule.expand(|number| Some(groups.get(number).map_or("", |group| group.as_str())))?)
            }),
        };
        let mut rules = self.rewrites.iter().enumerate().filter(|(_, (zone, _))| applies(zone));
        rules.find_map(|(index, (_, rewriter))| Some((index, rewrite(rewriter)?)))
    }

    /// That of the first fixed answer which covers the question.
    #[inline]
    pub(super) fn position(&self, name: &[u8], kind: Type) -> Option<usize> {
        self.answers.iter().position(|Fixed { zone, rule, .. }| {
            name::below(name, zone).is_some()
                && (rule.types.is_empty() || rule.types.iter().any(|listed| *listed as u16 == kind.0))
                && rule.regex.as_ref().is_none_or(|pattern| if_matches(pattern, name, |_| Some(())).is_some())
        })
    }

    /// `None` if no fixed answer covers the question.
    pub(super) fn answer(
        &self,
        owner: &[u8],
        name: &[u8],
        reply: &mut Reply,
        shuffler: &mut Shuffler,
    ) -> Option<Found<'_>> {
        let Fixed { ttl, addresses, records, rule, .. } = &self.answers[self.position(name, reply.kind())?];
        reply.addresses(owner, *ttl, addresses, shuffler);
        let is_missing = rule.result == Some(FixedResult::Nxdomain);
        Some(if is_missing { Found::Done(Rcode::NXDOMAIN) } else { records.answer(owner, reply, shuffler) })
    }
}

impl Rewriter {
    fn new(rule: &Rewrite) -> Option<Self> {
        if let Some(pattern) = &rule.regex {
            return Some(Self::Regex { pattern: pattern.clone(), rule: rule.clone() });
        }
        if let Some(from) = &rule.substring {
            return Some(Self::Substring { from: from.to_ascii_lowercase(), to: rule.to.clone() });
        }
        let to = Name::parse(&rule.to)?[..].into();
        Some(match &rule.name {
            Some(from) => Self::Exact { from: name::of(from), to },
            None => Self::Suffix { from: name::of(rule.suffix.as_ref()?), to },
        })
    }
}

/// Lends the name as text that `pattern` matches: without the final dot, or else with it.
fn if_matches<T>(pattern: &NamePattern, name: &[u8], read: impl FnOnce(&str) -> Option<T>) -> Option<T> {
    as_text(name, |dotted| {
        read([dotted.trim_end_matches('.'), dotted].into_iter().find(|text| pattern.regex().is_match(text))?)
    })
}

/// Lends the name with its final dot, unless it would need an escape.
fn as_text<T>(name: &[u8], read: impl FnOnce(&str) -> Option<T>) -> Option<T> {
    let mut dotted = SmallVec::<[u8; 256]>::new();
    for label in name::labels(name) {
        if !label.iter().copied().all(name::is_plain) {
            return None;
        }
        dotted.extend_from_slice(label);
        dotted.push(b'.');
    }
    read(str::from_utf8(&dotted).ok()?)
}
