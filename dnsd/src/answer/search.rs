//! The order in which a name is looked for:
//!
//! 1. An access rule may turn the query down.
//! 2. A rewrite may replace the name with another.
//! 3. A fixed answer, or else the hosts and static records, answer it.
//! 4. Otherwise the longest zone that holds it decides: one of ours, or one that is forwarded.
//!
//! The target of an alias goes through the same list. So does each name that `dns64` and `autopath` look for.

use std::net::IpAddr;
use std::sync::Arc;

use portolan_common::config::AclAction;

use super::cluster::Reverse;
use super::{Awaited, Context, Decision, Need, Waited};
use crate::fairness::Limit;
use crate::forward::{Entry, Lookup};
use crate::stats::Source;
use crate::wire::{Name, Query, Rcode, Reply, Section, Shuffler, Type, flag, name};

/// How many aliases of ours may lead to each other.
const MAX_ALIASES: usize = 10;

/// One query on its way through the sources of names.
pub struct Search<'a> {
    pub context: Context<'a>,
    pub query: &'a Query<'a>,
    pub client: IpAddr,
    pub waited: &'a Waited,
    pub reply: Reply<'a>,
    pub shuffler: &'a mut Shuffler,
    pub source: Source,
    pub refresh: Option<Lookup>,
    /// What an access rule has done with it.
    pub denied: Option<AclAction>,
}

/// How the search for one name ended. Its records are in the reply.
pub enum Found<'a> {
    Done(Rcode),
    /// A Service stands for this name, which is dotted text. Its CNAME is yet to be written.
    Alias {
        target: &'a str,
        ttl: u32,
    },
    /// A configured CNAME, which is in the reply, leads to this name.
    Cname(&'a [u8]),
    /// An upstream's CNAMEs, which are in the reply, lead to a cluster name.
    IntoCluster(Arc<Entry>),
    Denied(AclAction),
    /// The answer depends on a list of objects that is not there.
    Lacks(Awaited),
}

impl<'a> Search<'a> {
    pub(super) fn run(&mut self) -> Result<Rcode, Need> {
        let (asked, lowered) = (&*self.query.name, &mut None);
        let name = if asked.iter().any(u8::is_ascii_uppercase) { &**lowered.insert(Name::lower(asked)) } else { asked };
        if let Some(autopath) = self.context.settings.autopath.as_ref().filter(|_| self.query.kind.is_address())
            && let Some(rcode) = self.search_for_client(autopath, name)?
        {
            return Ok(rcode);
        }
        self.resolve(name)
    }

    /// Names are in lower case from here on.
    #[inline]
    pub(super) fn resolve(&mut self, name: &[u8]) -> Result<Rcode, Need> {
        match &self.context.settings.dns64 {
            Some(dns64) if self.reply.kind() == Type::AAAA => self.with_dns64(dns64, name),
            _ => self.follow_aliases(name),
        }
    }

    pub(super) fn follow_aliases(&mut self, name: &[u8]) -> Result<Rcode, Need> {
        let (start, mut is_service) = (self.reply.mark(), false);
        let mut later = None::<Name>;
        for hop in 0..=MAX_ALIASES {
            let owner = later.as_deref().unwrap_or(name);
            match self.look_up(owner)? {
                // An ExternalName Service exists, whatever became of its target.
                Found::Done(_) if is_service => return Ok(Rcode::NOERROR),
                Found::Done(rcode) => return Ok(rcode),
                Found::Denied(_) if hop > 0 => return Ok(Rcode::NOERROR),
                Found::Denied(action) => {
                    self.denied = Some(action);
                    return Ok(if action == AclAction::Filter { Rcode::NOERROR } else { Rcode::REFUSED });
                }
                Found::Lacks(awaited) => {
                    self.wait_for(awaited)?;
                    break;
                }
                Found::IntoCluster(entry) => later = entry.cluster_target().map(Name::lower),
                Found::Cname(target) => later = Some(Name::lower(target)),
                Found::Alias { target, ttl } => {
                    let Some(target) = Name::parse(target) else { break };
                    self.note(owner, Decision::Alias(&target));
                    self.reply.record(Section::Answer, owner, Type::CNAME, ttl, &target);
                    if self.reply.kind().asks_for(Type::CNAME) {
                        return Ok(Rcode::NOERROR);
                    }
                    (later, is_service) = (Some(target), true);
                }
            }
        }
        self.source = Source::Server;
        self.reply.rewind(start);
        Ok(Rcode::SERVFAIL)
    }

    fn look_up(&mut self, owner: &[u8]) -> Result<Found<'a>, Need> {
        let settings = self.context.settings;
        let objection = |name| {
            let action = settings.acl.objection(self.client, name, self.reply.kind())?;
            self.note(name, Decision::Acl(action));
            Some(Found::Denied(action))
        };
        if let Some(denied) = objection(owner) {
            return Ok(denied);
        }
        let rewritten = settings.rules.rewrite(owner);
        if let Some(name) = &rewritten {
            self.note(owner, Decision::Rewritten(name));
            if let Some(denied) = objection(name) {
                return Ok(denied);
            }
        }
        let name = rewritten.as_deref().unwrap_or(owner);

        let mut exists = false;
        if let Some((found, decision)) = self.in_configuration(owner, name, &mut exists) {
            self.note(name, decision);
            self.vouch(Source::Config);
            return Ok(found);
        }
        Ok(match self.in_longest_zone(owner, name, &mut exists)? {
            Found::Done(Rcode::NXDOMAIN) if exists => Found::Done(Rcode::NOERROR),
            found => found,
        })
    }

    /// These answer for `owner` with what is known of `name`. They differ after a rewrite. Where they have no answer,
    /// they may still know that the name `exists`.
    fn in_configuration(&mut self, owner: &[u8], name: &[u8], exists: &mut bool) -> Option<(Found<'a>, Decision<'a>)> {
        let (settings, Self { reply, shuffler, .. }) = (self.context.settings, self);
        if let Some(found) = settings.rules.answer(owner, name, reply, shuffler) {
            return Some((found, Decision::Fixed));
        }
        let records = settings.records.exact(name);
        if let Some(rcode) = settings.hosts.answer(owner, name, reply, shuffler) {
            let more = records.filter(|records| !records.has(Type::CNAME));
            return Some((
                more.map_or(Found::Done(rcode), |records| records.answer(owner, reply, shuffler)),
                Decision::Host,
            ));
        }
        let records = records.or_else(|| settings.records.wildcard(name));
        *exists = records.is_some() || settings.records.is_above_wildcard(name);
        Some((
            records.filter(|records| records.settles(reply.kind()))?.answer(owner, reply, shuffler),
            Decision::Record,
        ))
    }

    fn in_longest_zone(&mut self, owner: &[u8], name: &[u8], exists: &mut bool) -> Result<Found<'a>, Need> {
        let Context { settings, view, .. } = self.context;
        let (zone, stub) = (&settings.zone, settings.forwarder.stub_for(name));
        let stub_len = stub.map_or(0, |route| route.zone.len());
        let in_cluster = name::below(name, &zone.name).filter(|_| zone.name.len() >= stub_len);

        if !settings.zones.is_empty()
            && let Some(found) = self.in_own_zones(owner, name, in_cluster.map_or(stub_len, |_| zone.name.len()))
        {
            return Ok(found);
        }
        if let Some(front) = in_cluster {
            self.note(name, Decision::Cluster(front));
            self.vouch(Source::Cluster);
            return Ok(zone.answer(&self.context, owner, name, front, &mut self.reply, self.shuffler));
        }
        if let Some(reverse) = Reverse::parse(name).filter(|reverse| reverse.zone().len() >= stub_len) {
            if !view.is_synced() && reverse.address().is_some_and(|address| settings.access.may_be_internal(address)) {
                return Ok(Found::Lacks(Awaited::View));
            }
            if let Some(rcode) = reverse.answer(zone, view, owner, &mut self.reply) {
                self.note(name, Decision::Reverse);
                self.vouch(Source::Cluster);
                return Ok(Found::Done(rcode));
            }
            *exists |= reverse.has_children(view);
        }
        self.external(owner, name, stub)
    }

    /// Returns if there is no hope of the list, or no room to wait for it.
    fn wait_for(&self, awaited: Awaited) -> Result<(), Need> {
        if awaited == Awaited::Clusterset && !self.context.beside.clusterset.is_awaited() {
            return Ok(());
        }
        match self.context.held.take(self.client) {
            Some(place) => return Err(Need::Sync(awaited, place)),
            None => self.shed(),
        }
        Ok(())
    }

    /// Forgets what has been found so far.
    pub(super) fn start_over(&mut self) {
        self.reply.clear();
        (self.source, self.denied) = (Source::Server, None);
    }

    pub(super) fn shed(&self) {
        self.context.counters.shed.add();
        self.context.held_back.note(self.client, Limit::Waiting, self.context.now);
    }

    /// Marks the answer as our own, unless it began with an upstream's records.
    pub(super) fn vouch(&mut self, source: Source) {
        if matches!(self.source, Source::Server | Source::Config | Source::Cluster) {
            self.source = source;
            self.reply.set(flag::AUTHORITATIVE);
        }
    }
}
