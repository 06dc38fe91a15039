//! The records of one name, and the single names and wildcards that the configuration gives records to.

use foldhash::HashMap;
use portolan_common::config::{DnsConfig, RecordKind};

use super::Found;
use crate::ttl::seconds;
use crate::wire::{Rcode, Reply, Section, Shuffler, Type, name};

#[derive(PartialEq)]
pub struct Record {
    pub kind: Type,
    pub ttl: u32,
    pub data: Box<[u8]>,
}

impl Record {
    /// `None` for a value that the configuration's check refuses.
    pub fn configured(kind: RecordKind, value: &str, ttl: u32) -> Option<Self> {
        Some(Self { kind: Type(kind as u16), ttl, data: kind.data(value).ok()? })
    }
}

/// Sorted by type, and otherwise as they were written.
#[derive(Default, PartialEq)]
pub struct RecordSet(Vec<Record>);

impl RecordSet {
    pub fn add(&mut self, record: Record) {
        if self.of(record.kind).iter().all(|known| known.data != record.data) {
            self.0.insert(self.0.partition_point(|known| known.kind.0 <= record.kind.0), record);
        }
    }

    pub fn of(&self, kind: Type) -> &[Record] {
        let from = &self.0[self.0.partition_point(|record| record.kind.0 < kind.0)..];
        &from[..from.partition_point(|record| record.kind == kind)]
    }

    pub fn has(&self, kind: Type) -> bool {
        !self.of(kind).is_empty()
    }

    /// Writes those that were asked for, or else the CNAME.
    pub(super) fn answer(&self, owner: &[u8], reply: &mut Reply, shuffler: &mut Shuffler) -> Found<'_> {
        let write = |reply: &mut Reply, it: &Record| reply.record(Section::Answer, owner, it.kind, it.ttl, &it.data);
        match (reply.kind(), self.of(Type::CNAME)) {
            (kind, [alias, ..]) if !kind.asks_for(Type::CNAME) => {
                write(reply, alias);
                return Found::Cname(&alias.data);
            }
            (kind, _) if kind.is_address() => reply.each(shuffler.shuffled(self.of(kind)), write),
            (kind, _) => reply.each(self.0.iter().filter(|record| kind.asks_for(record.kind)), write),
        }
        Found::Done(Rcode::NOERROR)
    }

    /// A name with addresses is ours for every type. One that only has a TXT or an MX keeps its other records.
    pub fn settles(&self, kind: Type) -> bool {
        [Type::A, Type::AAAA, Type::CNAME].into_iter().any(|kind| self.has(kind))
            || self.0.iter().any(|record| kind.asks_for(record.kind))
    }
}

impl FromIterator<Record> for RecordSet {
    fn from_iter<I: IntoIterator<Item = Record>>(records: I) -> Self {
        let mut set = Self::default();
        records.into_iter().for_each(|record| set.add(record));
        set
    }
}

#[derive(Default)]
pub struct Records {
    exact: HashMap<Box<[u8]>, RecordSet>,
    /// By the name behind the `*`.
    wildcards: HashMap<Box<[u8]>, RecordSet>,
}

impl Records {
    pub fn new(config: &DnsConfig) -> Self {
        let mut all = Self::default();
        for it in &config.records {
            let sets = if it.name.is_wildcard { &mut all.wildcards } else { &mut all.exact };
            if let Some(record) = Record::configured(it.kind, &it.value, seconds(it.ttl.unwrap_or(config.hosts_ttl))) {
                sets.entry(name::of(&it.name.domain)).or_default().add(record);
            }
        }
        all
    }

    pub fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.exact.keys().chain(self.wildcards.keys()).map(|name| &**name)
    }

    #[inline]
    pub fn exact(&self, name: &[u8]) -> Option<&RecordSet> {
        if self.exact.is_empty() { None } else { self.exact.get(name) }
    }

    /// The nearest one.
    #[inline]
    pub fn wildcard(&self, name: &[u8]) -> Option<&RecordSet> {
        if self.wildcards.is_empty() {
            None
        } else {
            name::ancestry(name).skip(1).find_map(|it| self.wildcards.get(it))
        }
    }

    /// Whether a wildcard is just below this name, which therefore exists.
    #[inline]
    pub fn is_above_wildcard(&self, name: &[u8]) -> bool {
        !self.wildcards.is_empty() && self.wildcards.contains_key(name)
    }
}
