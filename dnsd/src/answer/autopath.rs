//! Goes through a pod's search list for it, so that its first query gets the answer that its last would have got.

use std::net::IpAddr;

use portolan_common::config::{DnsConfig, Domain};

use super::{Context, Decision, Need, Search};
use crate::stats::Source;
use crate::wire::{Name, Rcode, Section, Type, name};

/// Resolvers treat a name of one label differently, and one with `ndots` dots is not searched for first.
const STEM_LABELS: std::ops::RangeInclusive<usize> = 2..=5;
const CLUSTER_SUFFIXES: usize = 2;

type Suffix = Box<[u8]>;

/// The search domains that the kubelet takes from the node.
#[derive(Clone, Copy)]
pub struct NodeSearch<'a> {
    pub domains: &'a [Domain],
    /// When they last changed, in seconds since the epoch. A pod keeps those that it started with.
    pub changed: Option<i64>,
}

pub struct Autopath {
    /// What follows the pod's own namespace in its search list: `svc`, the cluster domain, the node's domains if they
    /// are known, and then the root.
    suffixes: Vec<Suffix>,
    changed: Option<i64>,
    /// Without such rules, a name that the cluster lacks is missing for both families.
    has_rules_by_type: bool,
}

impl Autopath {
    pub fn new(config: &DnsConfig, of_the_node: Option<NodeSearch>) -> Option<Self> {
        let node = config.node_search.as_deref().map(|domains| NodeSearch { domains, changed: None }).or(of_the_node);
        let zone = name::of(&config.cluster_domain);
        let mut suffixes: Vec<Suffix> = vec![[b"\x03svc", &*zone].concat().into(), zone];
        if let Some(NodeSearch { domains, .. }) = node {
            suffixes.extend(domains.iter().map(name::of).filter(|domain| **domain != *name::ROOT));
            suffixes.push(name::ROOT.into());
        }
        let mut types = config.acl.iter().map(|rule| &rule.types).chain(config.answers.iter().map(|rule| &rule.types));
        let has_rules_by_type = types.any(|types| !types.is_empty());
        config.autopath.then(|| Self { suffixes, has_rules_by_type, changed: node.and_then(|node| node.changed) })
    }

    /// If `name` is what this client's resolver asks first in a search: what it searches for, and where it goes next.
    fn search<'n>(&self, context: &Context, client: IpAddr, name: &'n [u8]) -> Option<(&'n [u8], &[Suffix])> {
        let front = name::below(name, &self.suffixes[0])?;
        // Out of date, the list may name a pod whose address another has by now.
        let pods = context.beside.pods.known.as_ref().filter(|_| context.beside.pods.fault.is_none())?;
        let pod = pods.sender(client).filter(|pod| pod.resolver.searches_as_usual() && !pod.is_terminating)?;
        let namespace = name::labels(front).last().filter(|last| *last == pod.namespace.as_bytes())?;
        let stem = &front[..front.len() - namespace.len() - 1];
        // Below a Service, it is more likely the full name of an endpoint that is not ready.
        let is_below_service = context.view.service_named(namespace, name::labels(stem).last()?).is_some();
        if is_below_service || !STEM_LABELS.contains(&name::labels(stem).count()) {
            return None;
        }
        let has_these = self.changed.is_none_or(|changed| pod.started.is_some_and(|started| started > changed));
        Some((stem, if has_these { &self.suffixes } else { &self.suffixes[..CLUSTER_SUFFIXES] }))
    }
}

/// What a resolver makes of one name of its search.
enum Candidate {
    Found,
    /// It exists with no such address. glibc goes on if the other family has none either, and musl stops.
    Empty,
    Missing,
    /// Or resolvers would differ on it.
    Failed,
}

impl Search<'_> {
    /// The answer to an address query, if it starts a search whose end is certain. Otherwise the reply is left empty.
    pub(super) fn search_for_client(&mut self, autopath: &Autopath, asked: &[u8]) -> Result<Option<Rcode>, Need> {
        let Some((stem, suffixes)) = autopath.search(&self.context, self.client, asked) else { return Ok(None) };
        if !matches!(self.try_candidate(autopath, None, asked)?, Candidate::Missing) {
            self.start_over();
            return Ok(None);
        }
        for suffix in suffixes {
            let Some(candidate) = Name::join(name::labels(stem), suffix) else { break };
            self.note(asked, Decision::Autopath(&candidate));
            match self.try_candidate(autopath, Some(asked), &candidate)? {
                Candidate::Missing => continue,
                Candidate::Failed => break,
                Candidate::Found => {}
                // After a CNAME, glibc would not go on. With no SOA, nobody keeps this.
                Candidate::Empty => self.reply.clear(),
            }
            self.denied = None;
            self.context.counters.searches.add();
            return Ok(Some(Rcode::NOERROR));
        }
        self.start_over();
        Ok(None)
    }

    /// Both families are looked for, so that a client's two queries end at the same name, or are both left to it.
    fn try_candidate(
        &mut self,
        autopath: &Autopath,
        alias: Option<&[u8]>,
        candidate: &[u8],
    ) -> Result<Candidate, Need> {
        let kind = self.reply.kind();
        self.reply.look_for(if kind == Type::A { Type::AAAA } else { Type::A }, None);
        self.reply.is_draft = true;
        let other = self.try_family(None, candidate);
        self.reply.is_draft = false;
        self.reply.look_for(kind, None);
        let other = other?;
        if matches!(other, Candidate::Missing) && self.source == Source::Cluster && !autopath.has_rules_by_type {
            return Ok(other);
        }
        Ok(match (other, self.try_family(alias, candidate)?) {
            // A rule for one type gives an empty answer whether or not the name exists.
            (Candidate::Missing, Candidate::Missing | Candidate::Empty) | (Candidate::Empty, Candidate::Missing) => {
                Candidate::Missing
            }
            (Candidate::Found | Candidate::Empty, own @ (Candidate::Found | Candidate::Empty)) => own,
            _ => Candidate::Failed,
        })
    }

    fn try_family(&mut self, alias: Option<&[u8]>, candidate: &[u8]) -> Result<Candidate, Need> {
        self.start_over();
        // With a TTL of 0, a nearer name wins as soon as it exists.
        alias.inspect(|alias| self.reply.record(Section::Answer, alias, Type::CNAME, 0, candidate));
        let before = self.reply.answers();
        Ok(match self.resolve(candidate) {
            Ok(Rcode::NOERROR) if self.reply.answers() == before && !self.reply.is_truncated() => Candidate::Empty,
            Ok(Rcode::NOERROR) => Candidate::Found,
            Ok(Rcode::NXDOMAIN) => Candidate::Missing,
            Ok(_) => Candidate::Failed,
            Err(_) if self.waited.in_vain => Candidate::Failed,
            Err(Need::Upstream(lookup)) => return Err(Need::Upstream(lookup.hurried())),
            Err(need) => return Err(need),
        })
    }
}
