//! External names: from the cache, or from what an upstream has just said.

use std::sync::Arc;

use super::{Context, Decision, Found, Need, Search};
use crate::forward::{Entry, Key, Lookup, Route};
use crate::stats::Source;
use crate::wire::{Rcode, Type, flag};

/// Short, so that clients come back soon after the upstreams do.
const STALE_TTL: u32 = 5;

impl<'a> Search<'a> {
    pub(super) fn external(&mut self, owner: &[u8], name: &[u8], stub: Option<&Arc<Route>>) -> Result<Found<'a>, Need> {
        let Context { settings, beside, now, .. } = self.context;
        let forwarder = &settings.forwarder;
        let Some(route) = stub.or(forwarder.default_route()).filter(|route| !forwarder.excepts(name, route)) else {
            self.note(name, Decision::NotForwarded);
            // Unlike an error, a negative answer lets every resolver go on with its search list.
            return Ok(Found::Done(Rcode::NXDOMAIN));
        };
        let is_loop_probe = || std::iter::once(forwarder).chain(&beside.candidate).any(|it| it.catch_loop_probe(name));
        if self.reply.kind() == Type::HINFO && is_loop_probe() {
            return Ok(Found::Done(Rcode::NXDOMAIN));
        }
        self.note(name, Decision::Forwarded(route));

        let checking_disabled = self.query.flags & flag::CHECKING_DISABLED != 0;
        let key = Key::new(name, self.reply.kind(), self.query.dnssec_ok(), checking_disabled);
        if let Some((_, entry)) = self.waited.fetched.iter().find(|(fetched, _)| **fetched == key) {
            return Ok(match entry.remaining(now) {
                None if entry.ttl > 0 => self.replay(route, entry, owner, name, STALE_TTL, Source::Stale),
                remaining => self.replay(route, entry, owner, name, remaining.unwrap_or(0), Source::Upstream),
            });
        }

        let client = self.client;
        let lookup = || Lookup::new(forwarder, route, &key, client);
        let cached = forwarder.cache.peek(&key, client, now);
        if let Some(entry) = &cached {
            let (ttl, source, refresh) = match entry.remaining(now) {
                Some(ttl) => (ttl, Source::Cache, entry.is_due(now)),
                None => (STALE_TTL, Source::Stale, true),
            };
            if source == Source::Cache || route.is_down() || entry.failed_lately(now) {
                if refresh && self.refresh.is_none() && entry.claim_refresh(now) {
                    self.refresh = lookup();
                }
                return Ok(self.replay(route, entry, owner, name, ttl, source));
            }
        }
        match (lookup(), cached) {
            (Some(lookup), _) => Err(Need::Upstream(lookup)),
            (None, Some(entry)) => Ok(self.replay(route, &entry, owner, name, STALE_TTL, Source::Stale)),
            (None, None) => {
                self.note(name, Decision::Shed);
                self.shed();
                Ok(Found::Done(Rcode::SERVFAIL))
            }
        }
    }

    fn replay(
        &mut self,
        route: &Route,
        entry: &Arc<Entry>,
        owner: &[u8],
        name: &[u8],
        ttl: u32,
        source: Source,
    ) -> Found<'a> {
        self.note(name, Decision::Replayed { route, entry, ttl, source });
        let asked = self.query.dnssec_ok() || self.query.flags & flag::AUTHENTIC_DATA != 0;
        // A rewrite, or an alias of ours in front, is nothing that the upstream has validated.
        if entry.authentic && asked && self.query.name.eq_ignore_ascii_case(name) {
            self.reply.set(flag::AUTHENTIC_DATA);
        }
        entry.write(owner, ttl, self.query.dnssec_ok(), &mut self.reply, self.shuffler);
        self.source = source;
        if entry.cluster_target().is_some() { Found::IntoCluster(entry.clone()) } else { Found::Done(entry.rcode) }
    }
}
