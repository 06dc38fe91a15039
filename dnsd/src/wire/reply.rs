//! Writes a reply into the caller's buffer: names compressed, and as many whole records as fit.

use std::net::IpAddr;

use super::name::{self, POINTER};
use super::{
    CLASS_IN, HEADER_LEN, Malformed, Name, OPT_LEN, Query, Rcode, Shuffler, Translation, Transport, Type, flag,
    opt_record, u16_at,
};

const MIN_UDP_SIZE: u16 = 512;
/// How many names later ones may point at.
const MAX_TARGETS: usize = 64;
const MAX_POINTER: usize = 0x3fff;

/// Sections are written in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Section {
    Answer,
    Authority,
    Additional,
}

pub struct Reply<'a> {
    query: &'a Query<'a>,
    kind: Type,
    translation: Option<Translation>,
    buffer: &'a mut [u8],
    at: usize,
    /// Where records must end, to leave room for OPT.
    limit: usize,
    max_udp_size: u16,
    counts: [u16; 3],
    flags: u16,
    /// The position and the uncompressed length of each name, or end of a name, written so far.
    targets: [(u16, u8); MAX_TARGETS],
    target_count: usize,
    /// How many of them are in the question.
    question_targets: usize,
    /// It will be taken back, so negative answers need no SOA.
    pub is_draft: bool,
}

/// How far a reply had been written.
#[derive(Clone, Copy)]
pub struct Mark {
    at: usize,
    target_count: usize,
    counts: [u16; 3],
    flags: u16,
}

impl<'a> Reply<'a> {
    /// Writes the question. `buffer` must hold the largest reply for the transport.
    pub fn new(query: &'a Query<'a>, transport: Transport, max_udp_size: u16, buffer: &'a mut [u8]) -> Self {
        let size = match (transport, query.edns) {
            (Transport::Tcp, _) => u16::MAX,
            (Transport::Udp, Some(edns)) => edns.size.min(max_udp_size).max(MIN_UDP_SIZE),
            (Transport::Udp, None) => MIN_UDP_SIZE,
        };
        let mut reply = Self {
            query,
            kind: query.kind,
            translation: None,
            limit: usize::from(size).min(buffer.len()) - if query.edns.is_some() { OPT_LEN } else { 0 },
            buffer,
            at: HEADER_LEN,
            max_udp_size,
            counts: [0; 3],
            flags: 0,
            targets: [(0, 0); MAX_TARGETS],
            target_count: 0,
            question_targets: 0,
            is_draft: false,
        };
        reply.question();
        reply
    }

    /// Writes the reply to a message whose question is unknown, and gives its length.
    pub fn bare(query: &Malformed, max_udp_size: u16, buffer: &mut [u8]) -> usize {
        let flags = echoed(query.flags) | query.rcode.0;
        write_header(buffer, [query.id, flags, 0, 0, 0, query.dnssec_ok.is_some().into()]);
        let Some(dnssec_ok) = query.dnssec_ok else { return HEADER_LEN };
        buffer[HEADER_LEN..][..OPT_LEN].copy_from_slice(&opt_record(max_udp_size, 0, dnssec_ok));
        HEADER_LEN + OPT_LEN
    }

    /// The type that is being looked for. It starts as the one that was asked for.
    pub fn kind(&self) -> Type {
        self.kind
    }

    pub fn look_for(&mut self, kind: Type, translation: Option<Translation>) {
        (self.kind, self.translation) = (kind, translation);
    }

    /// The TTL of the first such record in the reply.
    pub fn ttl_of(&self, section: Section, kind: Type) -> Option<u32> {
        let (written, mut at) = (&self.buffer[..self.at], HEADER_LEN + self.query.name.len() + 4);
        let earlier: u16 = self.counts[..section as usize].iter().sum();
        for index in 0..earlier + self.counts[section as usize] {
            let fields = Name::read(written, at)?.1;
            if index >= earlier && u16_at(written, fields)? == kind.0 {
                return Some(u32::from_be_bytes(*written.get(fields + 4..)?.first_chunk()?));
            }
            at = fields + 10 + usize::from(u16_at(written, fields + 8)?);
        }
        None
    }

    pub fn answers(&self) -> u16 {
        self.counts[Section::Answer as usize]
    }

    pub fn is_truncated(&self) -> bool {
        self.flags & flag::TRUNCATED != 0
    }

    pub fn set(&mut self, flag: u16) {
        self.flags |= flag;
    }

    pub fn unset(&mut self, flag: u16) {
        self.flags &= !flag;
    }

    pub fn mark(&self) -> Mark {
        Mark { at: self.at, target_count: self.target_count, counts: self.counts, flags: self.flags }
    }

    /// Takes back the records and flags that came after the mark.
    pub fn rewind(&mut self, mark: Mark) {
        (self.at, self.target_count, self.counts, self.flags) = (mark.at, mark.target_count, mark.counts, mark.flags);
    }

    /// Takes back all records and flags.
    pub fn clear(&mut self) {
        let (at, target_count) = (HEADER_LEN + self.query.name.len() + 4, self.question_targets);
        self.rewind(Mark { at, target_count, counts: [0; 3], flags: 0 });
    }

    /// Adds a record, in whose `data` no name is compressed. One that does not fit truncates the reply.
    pub fn record(&mut self, section: Section, owner: &[u8], kind: Type, ttl: u32, data: &[u8]) {
        if self.is_truncated() {
            return;
        }
        let before = (self.at, self.target_count);
        let written = match self.translation.as_ref().filter(|_| section == Section::Answer) {
            Some(&it) if kind == Type::A => self.try_record(owner, Type::AAAA, ttl.min(it.max_ttl), &it.embed(data)),
            Some(_) if kind == Type::RRSIG => return,
            _ => self.try_record(owner, kind, ttl, data),
        };
        if written.is_some() {
            self.counts[section as usize] += 1;
        } else {
            (self.at, self.target_count) = before;
            self.set(flag::TRUNCATED);
        }
    }

    /// [`Self::record`] for the SOA in a negative answer, which is most replies. Its two names are given by their
    /// labels before the zone. It does nothing and gives `false` unless the question ends in the zone, and the
    /// record fits.
    #[inline]
    pub fn negative_soa_in(&mut self, zone: &[u8], ttl: u32, [server, mailbox]: [&[u8]; 2], numbers: &[u8]) -> bool {
        let length = server.len() + mailbox.len() + 4 + numbers.len();
        let fits = self.counts == [0; 3] && !self.is_truncated() && self.at + 12 + length <= self.limit;
        let Some([p0, p1]) = self.find(zone).filter(|_| fits).map(|at| (at | 0xc000).to_be_bytes()) else {
            return false;
        };
        let ([k0, k1], [c0, c1], [t0, t1, t2, t3]) =
            (Type::SOA.0.to_be_bytes(), CLASS_IN.to_be_bytes(), ttl.to_be_bytes());
        self.put(&[p0, p1, k0, k1, c0, c1, t0, t1, t2, t3, 0, length as u8]);
        for labels in [server, mailbox] {
            self.put(labels);
            self.put(&[p0, p1]);
        }
        self.put(numbers);
        self.counts[Section::Authority as usize] += 1;
        true
    }

    /// Adds an A or AAAA record.
    pub fn address(&mut self, section: Section, owner: &[u8], ttl: u32, address: IpAddr) {
        match address {
            IpAddr::V4(address) => self.record(section, owner, Type::A, ttl, &address.octets()),
            IpAddr::V6(address) => self.record(section, owner, Type::AAAA, ttl, &address.octets()),
        }
    }

    /// Answers with those of the sorted addresses that are of the family that was asked for, in random order.
    pub fn addresses(&mut self, owner: &[u8], ttl: u32, sorted: &[IpAddr], shuffler: &mut Shuffler) {
        let (v4, v6) = sorted.split_at(sorted.partition_point(IpAddr::is_ipv4));
        let wanted = match self.kind() {
            Type::A => v4,
            Type::AAAA => v6,
            _ => return,
        };
        self.each(shuffler.shuffled(wanted), |reply, address| reply.address(Section::Answer, owner, ttl, *address));
    }

    /// [`Self::addresses`] for a list in any order that has about one address of each family.
    pub fn few_addresses(&mut self, owner: &[u8], ttl: u32, all: &[IpAddr]) {
        for &address in all {
            if self.kind() == if address.is_ipv4() { Type::A } else { Type::AAAA } {
                self.address(Section::Answer, owner, ttl, address);
            }
        }
    }

    /// Adds records for one item after the other, until the reply is full.
    pub fn each<T>(&mut self, items: impl IntoIterator<Item = T>, mut add: impl FnMut(&mut Self, T)) {
        for item in items {
            if self.is_truncated() {
                break;
            }
            add(self, item);
        }
    }

    /// Adds records that a client can do without: all of them, or none and no truncation. Says whether they fit.
    pub fn optional(&mut self, add: impl FnOnce(&mut Self)) -> bool {
        let before = self.mark();
        if !self.is_truncated() {
            add(self);
        }
        let fit = !self.is_truncated();
        if !fit {
            self.rewind(before);
        }
        fit
    }

    /// Writes OPT and the header, and gives the length of the reply.
    pub fn finish(mut self, rcode: Rcode) -> usize {
        if let Some(edns) = self.query.edns {
            self.limit += OPT_LEN;
            self.put(&opt_record(self.max_udp_size, (rcode.0 >> 4) as u8, edns.dnssec_ok));
            self.counts[Section::Additional as usize] += 1;
        }
        let [answers, authorities, additionals] = self.counts;
        let flags = echoed(self.query.flags) | self.flags | rcode.0 & 0xf;
        write_header(self.buffer, [self.query.id, flags, 1, answers, authorities, additionals]);
        self.at
    }

    /// The longest question fits the smallest reply.
    fn question(&mut self) {
        let query = self.query;
        let ([k0, k1], [c0, c1]) = (query.kind.0.to_be_bytes(), query.class.to_be_bytes());
        self.put(&query.name);
        self.put(&[k0, k1, c0, c1]);
        self.remember(HEADER_LEN, &query.name, query.name.len());
        self.question_targets = self.target_count;
    }

    fn try_record(&mut self, owner: &[u8], kind: Type, ttl: u32, mut data: &[u8]) -> Option<()> {
        self.name(owner, true)?;
        let ([k0, k1], [c0, c1], [t0, t1, t2, t3]) = (kind.0.to_be_bytes(), CLASS_IN.to_be_bytes(), ttl.to_be_bytes());
        self.put(&[k0, k1, c0, c1, t0, t1, t2, t3, 0, 0])?;
        let start = self.at;
        let (lead, names) = match kind {
            Type::NS | Type::CNAME | Type::PTR => (0, 1),
            Type::SOA => (0, 2),
            Type::MX => (2, 1),
            Type::SRV => (6, 1),
            _ => (0, 0),
        };
        self.put(data.split_off(..lead)?)?;
        for _ in 0..names {
            // RFC 2782 forbids compressing an SRV target, and older Go resolvers reject one that is.
            self.name(data.split_off(..name::measure(data)?)?, kind != Type::SRV)?;
        }
        self.put(data)?;
        self.buffer[start - 2..start].copy_from_slice(&((self.at - start) as u16).to_be_bytes());
        Some(())
    }

    fn name(&mut self, name: &[u8], compress: bool) -> Option<()> {
        let mut new = name.len();
        let mut pointer = None;
        for end in name::ancestry(name).take_while(|end| end.len() > 1) {
            if let Some(target) = self.find(end) {
                (new, pointer) = (name.len() - end.len(), Some(target));
                break;
            }
        }
        let start = self.at;
        match pointer.filter(|_| compress) {
            Some(target) => self.put(&name[..new]).and_then(|()| self.put(&(target | 0xc000).to_be_bytes()))?,
            None => self.put(name)?,
        }
        self.remember(start, name, new);
        Some(())
    }

    /// Lets later names point into the first `new` bytes of the one at `start`.
    fn remember(&mut self, start: usize, name: &[u8], new: usize) {
        for end in name::ancestry(name).take_while(|end| end.len() > 1 && name.len() - end.len() < new) {
            let position = start + name.len() - end.len();
            if self.target_count < MAX_TARGETS && position <= MAX_POINTER {
                self.targets[self.target_count] = (position as u16, end.len() as u8);
                self.target_count += 1;
            }
        }
    }

    /// Where the reply already holds `name`, in any case.
    fn find(&self, name: &[u8]) -> Option<u16> {
        let mut targets = self.targets[..self.target_count].iter();
        targets.find(|(at, len)| usize::from(*len) == name.len() && self.holds(usize::from(*at), name)).map(|at| at.0)
    }

    fn holds(&self, mut at: usize, name: &[u8]) -> bool {
        self.buffer[at..].starts_with(name)
            || name::labels(name).all(|label| {
                if let [high @ POINTER..=u8::MAX, low, ..] = self.buffer[at..] {
                    at = usize::from(u16::from_be_bytes([high & !POINTER, low]));
                }
                let written = name::split(&self.buffer[at..]);
                at += 1 + label.len();
                written.is_some_and(|(written, _)| written.eq_ignore_ascii_case(label))
            })
    }

    #[inline]
    fn put(&mut self, bytes: &[u8]) -> Option<()> {
        self.buffer[..self.limit].get_mut(self.at..self.at + bytes.len())?.copy_from_slice(bytes);
        self.at += bytes.len();
        Some(())
    }
}

fn echoed(query_flags: u16) -> u16 {
    flag::RESPONSE | query_flags & (flag::OPCODE | flag::RECURSION_DESIRED | flag::CHECKING_DISABLED)
}

fn write_header(buffer: &mut [u8], words: [u16; 6]) {
    buffer.as_chunks_mut().0.iter_mut().zip(words).for_each(|(place, word)| *place = word.to_be_bytes());
}
