//! A zone from a zone file, with wildcards as in RFC 4592.

use foldhash::HashMap;
use portolan_common::config::Domain;
use portolan_common::zone_file;

use super::Found;
use super::records::{Record, RecordSet};
use crate::wire::{Name, Rcode, Reply, Section, Shuffler, Type, name};

#[derive(PartialEq)]
pub struct ZoneData {
    apex: Box<[u8]>,
    /// Every name that exists, with those that only have names below them.
    names: HashMap<Box<[u8]>, RecordSet>,
}

pub enum Located<'a> {
    At(&'a RecordSet),
    Missing,
    /// It is in a zone of its own, which NS records give to other servers.
    Delegated,
}

impl ZoneData {
    pub fn parse(text: &str, zone: &Domain) -> Result<Self, String> {
        let (apex, mut names) = (name::of(zone), HashMap::<Box<[u8]>, RecordSet>::default());
        for zone_file::Record { name, kind, ttl, data } in zone_file::parse(text, zone.as_str())? {
            for parent in name::ancestry(&name).skip(1).take_while(|parent| parent.len() > apex.len()) {
                names.entry(parent.into()).or_default();
            }
            names.entry(name).or_default().add(Record { kind: Type(kind), ttl, data });
        }
        Ok(Self { apex, names })
    }

    pub fn locate(&self, name: &[u8]) -> Located<'_> {
        let mut known = name::ancestry(name).filter_map(|name| self.names.get_key_value(name)).peekable();
        let Some(&(closest, records)) = known.peek() else { return Located::Missing };
        if known.any(|(name, records)| *name != self.apex && records.has(Type::NS)) {
            return Located::Delegated;
        }
        let wildcard = || self.names.get(&*Name::join([&b"*"[..]], closest)?);
        if **closest == *name { Some(records) } else { wildcard() }.map_or(Located::Missing, Located::At)
    }

    /// Without `records`, the name does not exist.
    pub(super) fn answer<'a>(
        &self,
        records: Option<&'a RecordSet>,
        owner: &[u8],
        reply: &mut Reply,
        shuffler: &mut Shuffler,
    ) -> Found<'a> {
        let before = reply.answers();
        let found = records.map_or(Found::Done(Rcode::NXDOMAIN), |records| records.answer(owner, reply, shuffler));
        if reply.answers() == before {
            self.negative_soa(reply);
        } else if let (Some(records), Found::Done(_)) = (records, &found) {
            reply.optional(|reply| self.addresses_of_hosts(records, reply));
        }
        found
    }

    fn negative_soa(&self, reply: &mut Reply) {
        for soa in self.names.get(&self.apex).map_or(&[][..], |apex| apex.of(Type::SOA)) {
            let minimum = soa.data.last_chunk().map_or(0, |bytes| u32::from_be_bytes(*bytes));
            reply.record(Section::Authority, &self.apex, Type::SOA, soa.ttl.min(minimum), &soa.data);
        }
    }

    fn addresses_of_hosts(&self, records: &RecordSet, reply: &mut Reply) {
        let lead = match reply.kind() {
            Type::NS => 0,
            Type::MX => 2,
            Type::SRV => 6,
            _ => return,
        };
        let hosts = records.of(reply.kind()).iter().filter_map(|record| record.data.get(lead..));
        for (index, host) in hosts.clone().enumerate() {
            let is_new = hosts.clone().take(index).all(|earlier| earlier != host);
            let Some(own) = self.names.get(&*Name::lower(host)).filter(|_| is_new) else { continue };
            for address in own.of(Type::A).iter().chain(own.of(Type::AAAA)) {
                reply.record(Section::Additional, host, address.kind, address.ttl, &address.data);
            }
        }
    }
}
