//! An upstream's reply, taken apart so that it can be written behind any question or alias.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use portolan_common::config::DnsCacheConfig;

use crate::ttl::seconds;
use crate::wire::{CLASS_IN, HEADER_LEN, Name, Rcode, Reply, Section, Shuffler, Type, flag, u16_at};

/// For a negative answer with no SOA to say how long it holds.
const BARE_NEGATIVE_TTL: u32 = 5;
/// Enough to absorb the retries of clients, and too short to prolong an outage.
const FAILURE_TTL: u32 = 1;
/// How long after a failed refresh a stale entry is served without waiting for another.
const FAILURE_MEMORY: Duration = Duration::from_secs(5);
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// Decompression must not turn a reply into many times its size.
const MAX_BYTES: usize = 256 << 10;

pub struct Entry {
    pub rcode: Rcode,
    pub authentic: bool,
    /// The shortest TTL of its records, within the configured limits.
    pub ttl: u32,
    pub(super) expires: Instant,
    /// Times, as milliseconds since the entry was fetched.
    next_refresh: AtomicU64,
    failed_until: AtomicU64,
    records: Box<[Record]>,
    /// Owners and data, with no name compressed.
    bytes: Box<[u8]>,
}

struct Record {
    section: Section,
    kind: Type,
    /// Empty for the name that was asked.
    owner: Range<u32>,
    data: Range<u32>,
}

impl Entry {
    /// Takes apart the reply to a question. `None` if it is malformed.
    pub fn parse(message: &[u8], limits: &DnsCacheConfig, now: Instant) -> Option<Self> {
        let flags = u16_at(message, 2).filter(|_| u16_at(message, 4) == Some(1))?;
        let rcode = Rcode(flags & 0xf);
        if rcode.is_failure() {
            return Some(Self::failure(if rcode == Rcode::REFUSED { rcode } else { Rcode::SERVFAIL }, now));
        }
        let (question, end) = Name::read(message, HEADER_LEN)?;
        let asked = Type(u16_at(message, end)?);
        let (mut at, mut records, mut bytes) = (end + 4, Vec::new(), Vec::new());
        let (mut ttl, mut negative_ttl, mut answered) = (u32::MAX, None, false);
        for (section, count_at) in [(Section::Answer, 6), (Section::Authority, 8), (Section::Additional, 10)] {
            for _ in 0..u16_at(message, count_at)? {
                let (owner, end) = Name::read(message, at)?;
                let (kind, class) = (Type(u16_at(message, end)?), u16_at(message, end + 2)?);
                let record_ttl = u32::from_be_bytes(*message.get(end + 4..)?.first_chunk()?);
                at = end + 10 + usize::from(u16_at(message, end + 8)?);
                if kind == Type::OPT && record_ttl >> 24 != 0 {
                    return Some(Self::failure(Rcode::SERVFAIL, now));
                }
                if class != CLASS_IN || matches!(kind, Type::OPT | Type::TSIG) {
                    continue;
                }
                let start = bytes.len() as u32;
                if !owner.eq_ignore_ascii_case(&question) {
                    bytes.extend_from_slice(&owner);
                }
                let middle = bytes.len() as u32;
                expand(kind, message.get(..at)?, end + 10, &mut bytes).filter(|()| bytes.len() <= MAX_BYTES)?;
                records.push(Record { section, kind, owner: start..middle, data: middle..bytes.len() as u32 });
                // RFC 2181 reads a TTL with its top bit set as zero.
                ttl = ttl.min(if record_ttl >> 31 == 0 { record_ttl } else { 0 });
                answered |= section == Section::Answer && (kind == asked || asked == Type::ANY);
                if (section, kind) == (Section::Authority, Type::SOA) {
                    negative_ttl = Some(u32::from_be_bytes(*bytes.last_chunk()?));
                }
            }
        }
        let limit = if answered && rcode == Rcode::NOERROR {
            seconds(limits.max_ttl)
        } else {
            negative_ttl.unwrap_or(BARE_NEGATIVE_TTL).min(seconds(limits.max_denial_ttl))
        };
        let authentic = flags & flag::AUTHENTIC_DATA != 0;
        Some(Self {
            authentic,
            records: records.into(),
            bytes: bytes.into(),
            ..Self::empty(rcode, ttl.min(limit), now)
        })
    }

    pub fn failure(rcode: Rcode, now: Instant) -> Self {
        Self::empty(rcode, FAILURE_TTL, now)
    }

    /// The TTL that is left, rounded up. `None` once it has run out.
    pub fn remaining(&self, now: Instant) -> Option<u32> {
        let left = self.expires.checked_duration_since(now).filter(|left| !left.is_zero())?;
        Some((left.as_secs() as u32 + u32::from(left.subsec_nanos() > 0)).min(self.ttl))
    }

    /// True for one caller in each interval, who should then fetch the entry again.
    pub fn claim_refresh(&self, now: Instant) -> bool {
        let (due, next) = (self.next_refresh.load(Relaxed), self.age(now + REFRESH_INTERVAL));
        self.age(now) >= due && self.next_refresh.compare_exchange(due, next, Relaxed, Relaxed).is_ok()
    }

    pub fn failed_lately(&self, now: Instant) -> bool {
        self.age(now) < self.failed_until.load(Relaxed)
    }

    pub(super) fn note_failure(&self, now: Instant) {
        self.failed_until.store(self.age(now + FAILURE_MEMORY), Relaxed);
    }

    pub(super) fn size(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.records) + self.bytes.len()
    }

    /// Writes the records, with `owner` in place of the name that the upstream was asked.
    pub fn write(&self, owner: &[u8], ttl: u32, dnssec_ok: bool, reply: &mut Reply, shuffler: &mut Shuffler) {
        let write = |reply: &mut Reply, record: &Record| {
            let owner = if record.owner.is_empty() { owner } else { self.slice(&record.owner) };
            reply.record(record.section, owner, record.kind, ttl, self.slice(&record.data));
        };
        let (answers, rest) = self.records.split_at(self.records.partition_point(|one| one.section == Section::Answer));
        for run in answers.chunk_by(|a, b| a.kind == b.kind && a.kind.is_address()) {
            shuffler.distinct(0..run.len() as u128).for_each(|index| write(reply, &run[index as usize]));
        }
        // Negative answers and DNSSEC proofs are in the authority section. Otherwise it only names servers.
        let authorities = rest.partition_point(|record| record.section == Section::Authority);
        let (needed, extra) = rest.split_at(if answers.is_empty() || dnssec_ok { authorities } else { 0 });
        needed.iter().for_each(|record| write(reply, record));
        reply.optional(|reply| extra.iter().for_each(|record| write(reply, record)));
    }

    fn empty(rcode: Rcode, ttl: u32, now: Instant) -> Self {
        Self {
            rcode,
            authentic: false,
            ttl,
            expires: now + Duration::from_secs(ttl.into()),
            next_refresh: AtomicU64::new(0),
            failed_until: AtomicU64::new(0),
            records: Box::default(),
            bytes: Box::default(),
        }
    }

    fn age(&self, now: Instant) -> u64 {
        (now + Duration::from_secs(self.ttl.into())).saturating_duration_since(self.expires).as_millis() as u64
    }

    fn slice(&self, range: &Range<u32>) -> &[u8] {
        &self.bytes[range.start as usize..range.end as usize]
    }
}

/// Copies the record data from `at` to the end of `message`, with its names written out. RFC 3597 lists the types
/// in which they may be compressed.
fn expand(kind: Type, message: &[u8], at: usize, out: &mut Vec<u8>) -> Option<()> {
    let behind_text = |at: usize| Some(at + 1 + usize::from(*message.get(at)?));
    let (mut next, names) = match kind {
        // NS, MD, MF and CNAME; MB, MG and MR; PTR; DNAME.
        Type(2..=5 | 7..=9 | 12 | 39) => (at, 1),
        // SOA, MINFO and RP.
        Type(6 | 14 | 17) => (at, 2),
        // MX, AFSDB, RT and KX.
        Type(15 | 18 | 21 | 36) => (at + 2, 1),
        Type::SRV => (at + 6, 1),
        Type::NAPTR => (behind_text(behind_text(behind_text(at + 4)?)?)?, 1),
        _ => (at, 0),
    };
    out.extend_from_slice(message.get(at..next)?);
    for _ in 0..names {
        let name;
        (name, next) = Name::read(message, next)?;
        out.extend_from_slice(&name);
    }
    out.extend_from_slice(message.get(next..)?);
    Some(())
}
