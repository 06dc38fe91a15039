//! An upstream's reply, taken apart so that it can be written behind any question or alias.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::relevant::{End, Relevant};
use super::{Caching, Plan};
use crate::wire::message::Message;
use crate::wire::{Name, Rcode, Reply, Section, Shuffler, Type, flag};

/// Enough to absorb the retries of clients, and too short to prolong an outage.
const FAILURE_TTL: u32 = 1;
/// How long after a failed refresh a stale entry is served without waiting for another.
const FAILURE_MEMORY: Duration = Duration::from_secs(5);
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// Entries with a shorter TTL, in seconds, would be fetched all the time.
const MIN_PREFETCH_TTL: u32 = 2;
/// Decompression must not turn a reply into many times its size.
const MAX_BYTES: usize = 256 << 10;

pub struct Entry {
    pub rcode: Rcode,
    pub authentic: bool,
    /// The position, in its route, of the upstream that sent it.
    pub(super) sender: Option<u8>,
    /// The shortest TTL of its answers, and of a negative answer's SOA, within the configured limits.
    pub ttl: u32,
    expires: Instant,
    /// For how long after that it may be served stale.
    serve_stale: Duration,
    prefetch: bool,
    /// Times, as milliseconds since the entry was fetched.
    next_refresh: AtomicU64,
    failed_until: AtomicU64,
    /// It is a whole answer, or a negative one with an SOA that says how long it holds, and its zone is cached.
    is_cacheable: bool,
    is_truncated: bool,
    /// The answers, the authorities from the first index on, and the additional records from the second.
    records: Box<[Record]>,
    sections: [u16; 2],
    /// The addresses among the answers.
    shuffled: Range<u16>,
    /// Owners and data, with no name compressed.
    bytes: Box<[u8]>,
    /// The cluster name that the last CNAME leads to, or empty.
    cluster_target: Range<u32>,
}

struct Record {
    kind: Type,
    /// By how much its own TTL is shorter than the entry's.
    shortfall: u32,
    /// Empty for the name that was asked.
    owner: Range<u32>,
    data: Range<u32>,
}

impl Entry {
    /// Takes apart the reply to a question. `None` if it is malformed.
    pub fn new(message: &Message, plan: &Plan, now: Instant) -> Option<Self> {
        let question = match (message.rcode(), &message.question) {
            (Rcode::NOERROR | Rcode::NXDOMAIN, question) if !is_referral(message) => question.as_ref()?,
            // FORMERR and the codes of EDNS are about our query, not the client's.
            (rcode @ Rcode(2 | 4..=15), _) => return Some(Self::failure(rcode, now)),
            _ => return Some(Self::failure(Rcode::SERVFAIL, now)),
        };
        let Relevant { answers, authorities, additionals, end, last_zone } =
            Relevant::of(message, question, |name| plan.is_cluster_name(name));
        let is_truncated = message.flags & flag::TRUNCATED != 0;
        let is_whole = message.has_all_answers && !is_truncated;
        if !is_whole && answers.is_empty() {
            return None;
        }

        let (mut records, mut bytes, mut negative_ttl) = (Vec::new(), Vec::new(), None);
        let all = || answers.iter().chain(&authorities).chain(&additionals);
        for record in all() {
            let start = bytes.len() as u32;
            if !record.owner.eq_ignore_ascii_case(&question.name) {
                bytes.extend_from_slice(&record.owner);
            }
            let middle = bytes.len() as u32;
            message.copy_data(record, &mut bytes).filter(|()| bytes.len() <= MAX_BYTES)?;
            let (owner, data) = (start..middle, middle..bytes.len() as u32);
            records.push(Record { kind: record.kind, shortfall: 0, owner, data });
            if last_zone.is_some_and(|soa| std::ptr::eq(soa, *record)) {
                negative_ttl = Some(record.ttl.min(u32::from_be_bytes(*bytes.last_chunk()?)));
            }
        }

        let Caching { is_kept, max_ttl, max_negative_ttl, prefetch, serve_stale } =
            plan.caching(&Name::lower(&question.name));
        let (mut rcode, target_start) = (message.rcode(), bytes.len() as u32);
        let limit = match &end {
            End::Answered if rcode == Rcode::NOERROR => Some(max_ttl),
            End::InCluster(target) => {
                bytes.extend_from_slice(target);
                rcode = Rcode::NOERROR;
                Some(max_ttl)
            }
            End::Answered | End::Unanswered => negative_ttl.map(|ttl| ttl.min(max_negative_ttl)),
        };
        let ttl = answers.iter().map(|record| record.ttl).fold(limit.unwrap_or(max_negative_ttl), u32::min);
        records.iter_mut().zip(all()).for_each(|(ours, theirs)| ours.shortfall = ttl.saturating_sub(theirs.ttl));
        let is_address = |record: &Record| record.kind == question.kind && record.kind.is_address();
        let first_address = records[..answers.len()].iter().position(is_address).unwrap_or(0);
        let addresses = records[first_address..answers.len()].iter().take_while(|record| is_address(record)).count();
        Some(Self {
            authentic: message.flags & flag::AUTHENTIC_DATA != 0 && !matches!(end, End::InCluster(_)),
            is_cacheable: is_kept && is_whole && limit.is_some(),
            serve_stale,
            prefetch,
            is_truncated,
            records: records.into(),
            sections: [answers.len(), answers.len() + authorities.len()].map(|index| index as u16),
            shuffled: first_address as u16..(first_address + addresses) as u16,
            cluster_target: target_start..bytes.len() as u32,
            bytes: bytes.into(),
            ..Self::empty(rcode, ttl, now)
        })
    }

    pub fn failure(rcode: Rcode, now: Instant) -> Self {
        Self::empty(rcode, FAILURE_TTL, now)
    }

    /// No upstream replied. That is remembered for so many seconds.
    pub(super) fn timeout(ttl: u32, now: Instant) -> Self {
        Self::empty(Rcode::SERVFAIL, ttl, now)
    }

    /// Whether the cache may give it out, fresh or stale.
    pub(super) fn is_usable(&self, now: Instant) -> bool {
        self.is_cacheable && self.ttl > 0 && now < self.expires + self.serve_stale
    }

    /// Whether it is fresh, and close enough to its end to be fetched again.
    pub fn is_due(&self, now: Instant) -> bool {
        let near_end = || self.remaining(now).is_some_and(|left| left <= self.ttl.div_ceil(10));
        self.prefetch && self.ttl >= MIN_PREFETCH_TTL && near_end()
    }

    /// The cluster name, in lower case, whose records must follow these.
    pub fn cluster_target(&self) -> Option<&[u8]> {
        (!self.cluster_target.is_empty()).then(|| self.slice(&self.cluster_target))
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
        let write = |section| {
            move |reply: &mut Reply, record: &Record| {
                let owner = if record.owner.is_empty() { owner } else { self.slice(&record.owner) };
                let ttl = ttl.saturating_sub(record.shortfall);
                reply.record(section, owner, record.kind, ttl, self.slice(&record.data));
            }
        };
        let [first, last, authority, additional] =
            [self.shuffled.start, self.shuffled.end, self.sections[0], self.sections[1]].map(usize::from);
        reply.each(&self.records[..first], write(Section::Answer));
        reply.each(shuffler.shuffled(&self.records[first..last]), write(Section::Answer));
        reply.each(&self.records[last..authority], write(Section::Answer));
        // Negative answers and DNSSEC proofs are in the authority section. Otherwise it only names servers.
        let needed = if authority == 0 || dnssec_ok { additional } else { authority };
        reply.each(&self.records[authority..needed], write(Section::Authority));
        if needed < self.records.len() {
            reply.optional(|reply| {
                reply.each(&self.records[needed..additional], write(Section::Authority));
                reply.each(&self.records[additional..], write(Section::Additional));
            });
        }
        if self.is_truncated {
            reply.set(flag::TRUNCATED);
        }
    }

    fn empty(rcode: Rcode, ttl: u32, now: Instant) -> Self {
        Self {
            rcode,
            authentic: false,
            sender: None,
            ttl,
            expires: now + Duration::from_secs(ttl.into()),
            serve_stale: Duration::ZERO,
            prefetch: false,
            next_refresh: AtomicU64::new(0),
            failed_until: AtomicU64::new(0),
            is_cacheable: true,
            is_truncated: false,
            records: Box::default(),
            sections: [0; 2],
            shuffled: 0..0,
            bytes: Box::default(),
            cluster_target: 0..0,
        }
    }

    fn age(&self, now: Instant) -> u64 {
        (now + Duration::from_secs(self.ttl.into())).saturating_duration_since(self.expires).as_millis() as u64
    }

    fn slice(&self, range: &Range<u32>) -> &[u8] {
        &self.bytes[range.start as usize..range.end as usize]
    }
}

/// A server that does not recurse only names others to ask. A client would take that for an empty answer.
pub(super) fn is_referral(message: &Message) -> bool {
    let has = |kind| message.section(Section::Authority).any(|record| record.kind == kind);
    message.flags & (flag::AUTHORITATIVE | flag::RECURSION_AVAILABLE) == 0
        && message.rcode() == Rcode::NOERROR
        && message.section(Section::Answer).next().is_none()
        && has(Type::NS)
        && !has(Type::SOA)
}
