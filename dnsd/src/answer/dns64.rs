//! Makes up IPv6 addresses for names that have only IPv4 ones (RFC 6147).

use portolan_common::config::Dns64Config;

use super::{Decision, Need, Search};
use crate::stats::Source;
use crate::wire::{Rcode, Section, Translation, Type, flag, name};

/// For how long addresses hold if no SOA says how long the name has none of its own.
const TTL_WITHOUT_SOA: u32 = 600;

pub struct Dns64 {
    zones: Vec<Box<[u8]>>,
    config: Dns64Config,
}

impl Dns64 {
    pub fn new(config: &Dns64Config) -> Option<Self> {
        config.enabled.then(|| Self { zones: config.zones.iter().map(name::of).collect(), config: config.clone() })
    }
}

impl Search<'_> {
    /// [`Self::follow_aliases`] for a question of type AAAA.
    pub(super) fn with_dns64(&mut self, Dns64 { zones, config }: &Dns64, name: &[u8]) -> Result<Rcode, Need> {
        // A client that validates would reject the addresses, and must make them up itself.
        let validates = self.query.dnssec_ok() && self.query.flags & flag::CHECKING_DISABLED != 0;
        if validates || !name::is_covered(name, zones) || (self.client.is_ipv4() && !config.allow_ipv4) {
            return self.follow_aliases(name);
        }
        let start = self.reply.mark();
        let own = self.follow_aliases(name)?;
        let has_own = self.reply.ttl_of(Section::Answer, Type::AAAA).is_some() || self.reply.is_truncated();
        if own == Rcode::NXDOMAIN || self.denied.is_some() || (has_own && !config.translate_all) {
            return Ok(own);
        }

        self.note(name, Decision::Dns64);
        let max_ttl = self.reply.ttl_of(Section::Authority, Type::SOA).unwrap_or(TTL_WITHOUT_SOA);
        self.reply.rewind(start);
        self.source = Source::Server;
        self.reply.look_for(Type::A, Some(Translation { prefix: config.prefix, max_ttl }));
        let translated = self.follow_aliases(name);
        self.reply.look_for(Type::AAAA, None);
        self.reply.unset(flag::AUTHENTIC_DATA);
        let translated = translated?;
        if own.is_failure() && self.reply.ttl_of(Section::Answer, Type::AAAA).is_none() {
            self.reply.rewind(start);
            return Ok(own);
        }
        Ok(translated)
    }
}
