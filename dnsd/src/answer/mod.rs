//! The function that answers a packet. It does no I/O and never waits: it says what it would have to wait for.

mod cluster;
mod external;
mod hosts;
mod rules;
mod settings;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use portolan_common::cache::View;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::cluster::Reverse;
pub use self::settings::{NodeFacts, Settings};
use crate::access::Client;
use crate::forward::{Entry, Key, Lookup};
use crate::stats::{Counters, Outcome, Source};
use crate::wire::{CLASS_ANY, CLASS_IN, Name, Query, Rcode, Reply, Section, Shuffler, Type, Unreadable, flag, name};

/// How many ExternalName Services may lead to each other.
const MAX_ALIASES: usize = 10;

/// What all queries of a batch are answered from.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub settings: &'a Settings,
    pub view: &'a View,
    pub counters: &'a Counters,
    /// The places for queries that wait for the first view.
    pub held: &'a Arc<Semaphore>,
    pub now: Instant,
}

/// What a query has already waited for.
#[derive(Default)]
pub struct Waited {
    /// It can wait no more: what is still missing makes it fail.
    pub in_vain: bool,
    pub fetched: Vec<(Box<Key>, Arc<Entry>)>,
}

pub enum Need {
    /// The first complete view of the cluster.
    Sync(OwnedSemaphorePermit),
    Upstream(Lookup),
}

pub enum Step {
    /// The reply is in the buffer. It may have come from a cache entry that should be fetched again.
    Send {
        len: usize,
        refresh: Option<Lookup>,
    },
    Silence,
    Wait(Need),
}

impl Context<'_> {
    pub fn answer(
        self,
        packet: &[u8],
        client: Client,
        waited: &Waited,
        shuffler: &mut Shuffler,
        out: &mut [u8],
    ) -> Step {
        let query = match Query::read(packet) {
            Ok(query) => query,
            Err(Unreadable::Ignored) => return Step::Silence,
            Err(Unreadable::Malformed(query)) => {
                self.counters.count(client.transport, Type(0), Outcome::of(query.rcode, 0), Source::Server, false);
                return Step::Send { len: Reply::bare(&query, self.settings.max_udp_size, out), refresh: None };
            }
        };
        let reply = Reply::new(&query, client.transport, self.settings.max_udp_size, out);
        let mut search =
            Search { context: self, query: &query, waited, reply, shuffler, source: Source::Server, refresh: None };
        let admitted = self.settings.access.admits(client.address.ip(), client.audience, self.view);
        let rcode = if !admitted {
            self.counters.turned_away(client.address.ip());
            Rcode::REFUSED
        } else if let Some(rcode) = objection(&query) {
            rcode
        } else {
            match search.follow_aliases() {
                Ok(rcode) => rcode,
                Err(need) if !waited.in_vain => return Step::Wait(need),
                Err(_) => search.fail(),
            }
        };

        let Search { mut reply, source, refresh, .. } = search;
        if admitted {
            reply.set(flag::RECURSION_AVAILABLE);
        }
        let outcome = Outcome::of(rcode, reply.answers() + u16::from(reply.is_truncated()));
        self.counters.count(client.transport, query.kind, outcome, source, reply.is_truncated());
        if let Some(log) = &self.settings.query_log {
            log.note(&query, client, outcome, source, self.counters);
        }
        Step::Send { len: reply.finish(rcode), refresh }
    }
}

fn objection(query: &Query) -> Option<Rcode> {
    if query.flags & flag::OPCODE != 0 {
        Some(Rcode::NOTIMP)
    } else if query.edns.is_some_and(|edns| edns.version > 0) {
        Some(Rcode::BADVERS)
    } else if !matches!(query.class, CLASS_IN | CLASS_ANY) || matches!(query.kind, Type::AXFR | Type::IXFR) {
        Some(Rcode::REFUSED)
    } else {
        None
    }
}

/// One query on its way through the sources of names.
struct Search<'a> {
    context: Context<'a>,
    query: &'a Query<'a>,
    waited: &'a Waited,
    reply: Reply<'a>,
    shuffler: &'a mut Shuffler,
    source: Source,
    refresh: Option<Lookup>,
}

/// How the search for one name ended. Its records are in the reply.
enum Found<'a> {
    Done(Rcode),
    /// The search goes on with this name, which is dotted text.
    Alias(&'a str),
    /// An upstream's CNAMEs, which are in the reply, lead to a cluster name.
    IntoCluster(Arc<Entry>),
    /// There is no room to wait for what is missing.
    Shed,
}

impl<'a> Search<'a> {
    fn follow_aliases(&mut self) -> Result<Rcode, Need> {
        let settings = self.context.settings;
        let mut owner = Name::lower(&self.query.name);
        let mut is_alias = false;
        for _ in 0..=MAX_ALIASES {
            let rewritten = settings.rules.rewrite(&owner);
            let target = match self.look_up(&owner, rewritten.as_ref().unwrap_or(&owner))? {
                // An ExternalName Service exists, whatever became of its target.
                Found::Done(_) if is_alias => return Ok(Rcode::NOERROR),
                Found::Done(rcode) => return Ok(rcode),
                Found::Shed => break,
                Found::IntoCluster(entry) => {
                    owner = Name::lower(entry.cluster_target().unwrap_or_default());
                    continue;
                }
                Found::Alias(target) => Name::parse(target),
            };
            let Some(target) = target else { break };
            self.reply.record(Section::Answer, &owner, Type::CNAME, settings.zone.ttl, &target);
            if self.query.kind.asks_for(Type::CNAME) {
                return Ok(Rcode::NOERROR);
            }
            (owner, is_alias) = (target, true);
        }
        Ok(self.fail())
    }

    /// Answers for `owner` with what is known of `name`. They differ after a rewrite.
    fn look_up(&mut self, owner: &[u8], name: &[u8]) -> Result<Found<'a>, Need> {
        let Context { settings, view, .. } = self.context;
        let configured = (settings.rules.answer(owner, name, &mut self.reply, self.shuffler))
            .or_else(|| settings.hosts.answer(owner, name, &mut self.reply, self.shuffler));
        if let Some(rcode) = configured {
            self.vouch(Source::Config);
            return Ok(Found::Done(rcode));
        }

        let zone = &settings.zone;
        let stub = settings.forwarder.stub_for(name);
        let stub_len = stub.map_or(0, |route| route.zone.len());
        if let Some(front) = name::below(name, &zone.name).filter(|_| zone.name.len() >= stub_len) {
            if !view.is_synced() {
                return self.await_view();
            }
            self.vouch(Source::Cluster);
            return Ok(zone.answer(view, owner, name, front, &mut self.reply, self.shuffler));
        }

        let mut exists = false;
        if let Some(reverse) = Reverse::parse(name).filter(|reverse| reverse.zone().len() >= stub_len) {
            if !view.is_synced() && reverse.address().is_some_and(|address| settings.access.may_be_internal(address)) {
                return self.await_view();
            }
            if let Some(rcode) = reverse.answer(zone, view, owner, &mut self.reply) {
                self.vouch(Source::Cluster);
                return Ok(Found::Done(rcode));
            }
            exists = reverse.has_children(view);
        }

        Ok(match self.external(owner, name, stub)? {
            Found::Done(Rcode::NXDOMAIN) if exists => Found::Done(Rcode::NOERROR),
            found => found,
        })
    }

    fn await_view(&self) -> Result<Found<'a>, Need> {
        match self.context.held.clone().try_acquire_owned() {
            Ok(place) => Err(Need::Sync(place)),
            Err(_) => {
                self.context.counters.shed.add();
                Ok(Found::Shed)
            }
        }
    }

    /// Marks the answer as our own, unless it began with an upstream's records.
    fn vouch(&mut self, source: Source) {
        if matches!(self.source, Source::Server | Source::Config | Source::Cluster) {
            self.source = source;
            self.reply.set(flag::AUTHORITATIVE);
        }
    }

    fn fail(&mut self) -> Rcode {
        self.source = Source::Server;
        self.reply.clear();
        Rcode::SERVFAIL
    }
}

/// Configured addresses, as [`Reply::addresses`] takes them. An IPv4 address that is written as IPv6 counts as IPv4.
fn sorted(addresses: &[IpAddr]) -> Vec<IpAddr> {
    addresses.iter().map(IpAddr::to_canonical).collect::<BTreeSet<_>>().into_iter().collect()
}
