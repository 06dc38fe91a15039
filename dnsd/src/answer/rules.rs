//! The configured rewrites and fixed answers.

use std::net::IpAddr;

use portolan_common::config::{DnsConfig, FixedAnswer, FixedResult, NamePattern, Rewrite};
use smallvec::SmallVec;

use super::sorted;
use crate::ttl::seconds;
use crate::wire::{Name, Rcode, Reply, Shuffler, name};

pub struct Rules {
    rewrites: Vec<Rewriter>,
    answers: Vec<Fixed>,
}

enum Rewriter {
    Exact { from: Box<[u8]>, to: Box<[u8]> },
    Suffix { from: Box<[u8]>, to: Box<[u8]> },
    Regex { pattern: NamePattern, rule: Rewrite },
}

struct Fixed {
    zone: Box<[u8]>,
    ttl: u32,
    addresses: Vec<IpAddr>,
    rule: FixedAnswer,
}

impl Rules {
    pub fn new(config: &DnsConfig) -> Self {
        let fixed = |rule: &FixedAnswer| Fixed {
            zone: name::of(&rule.zone),
            ttl: seconds(rule.ttl.unwrap_or(config.hosts_ttl)),
            addresses: sorted(&rule.addresses),
            rule: rule.clone(),
        };
        Self {
            rewrites: config.rewrites.iter().filter_map(Rewriter::new).collect(),
            answers: config.answers.iter().map(fixed).collect(),
        }
    }

    /// The names and zones that these rules bring into being.
    pub fn names(&self) -> impl Iterator<Item = &[u8]> {
        let rewritten = self.rewrites.iter().filter_map(|rewriter| match rewriter {
            Rewriter::Exact { from, .. } | Rewriter::Suffix { from, .. } => Some(&**from),
            Rewriter::Regex { .. } => None,
        });
        rewritten.chain(self.answers.iter().filter(|fixed| fixed.rule.result.is_none()).map(|fixed| &*fixed.zone))
    }

    /// A rule that would give no valid name does not match.
    pub fn rewrite(&self, name: &[u8]) -> Option<Name> {
        self.rewrites.iter().find_map(|rewriter| match rewriter {
            Rewriter::Exact { from, to } => (**from == *name).then(|| Name::lower(to)),
            Rewriter::Suffix { from, to } => Name::join(name::labels(name::below(name, from)?), to),
            Rewriter::Regex { pattern, rule } => if_matches(pattern, name, |text| {
                let groups = pattern.regex().captures(text)?;
                Name::parse(&rule.expand(|number| Some(groups.get(number).map_or("", |group| group.as_str())))?)
            }),
        })
    }

    /// `None` if no fixed answer covers the question.
    pub fn answer(&self, owner: &[u8], name: &[u8], reply: &mut Reply, shuffler: &mut Shuffler) -> Option<Rcode> {
        let Fixed { ttl, addresses, rule, .. } = self.answers.iter().find(|Fixed { zone, rule, .. }| {
            name::below(name, zone).is_some()
                && (rule.types.is_empty() || rule.types.iter().any(|kind| *kind as u16 == reply.kind().0))
                && rule.regex.as_ref().is_none_or(|pattern| if_matches(pattern, name, |_| Some(())).is_some())
        })?;
        reply.addresses(owner, *ttl, addresses, shuffler);
        Some(if rule.result == Some(FixedResult::Nxdomain) { Rcode::NXDOMAIN } else { Rcode::NOERROR })
    }
}

impl Rewriter {
    fn new(rule: &Rewrite) -> Option<Self> {
        if let Some(pattern) = &rule.regex {
            return Some(Self::Regex { pattern: pattern.clone(), rule: rule.clone() });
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
    let mut dotted = SmallVec::<[u8; 256]>::new();
    for label in name::labels(name) {
        if !label.iter().copied().all(name::is_plain) {
            return None;
        }
        dotted.extend_from_slice(label);
        dotted.push(b'.');
    }
    let dotted = str::from_utf8(&dotted).ok()?;
    read([dotted.trim_end_matches('.'), dotted].into_iter().find(|text| pattern.regex().is_match(text))?)
}
