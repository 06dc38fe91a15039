//! Finds the records in any message. Their data is not decoded, so that no opinion of ours can lose an answer.

use std::ops::Range;

use super::{HEADER_LEN, Name, Rcode, Section, Type, name, u16_at};

/// What can be read of a message, up to its first fault.
pub struct Message {
    bytes: Vec<u8>,
    pub flags: u16,
    /// `None` unless there is exactly one.
    pub question: Option<Question>,
    pub records: Vec<Record>,
    /// It holds as many answers as its header says.
    pub has_all_answers: bool,
    /// The TTL field of its OPT record, which holds flags and the high bits of the response code.
    pub opt: Option<u32>,
}

pub struct Question {
    pub name: Name,
    pub kind: Type,
    pub class: u16,
}

pub struct Record {
    pub section: Section,
    pub owner: Name,
    pub kind: Type,
    pub class: u16,
    pub ttl: u32,
    data: Range<usize>,
}

impl Message {
    /// `None` for less than a header.
    pub fn read(bytes: Vec<u8>) -> Option<Self> {
        let (flags, answers) = (u16_at(&bytes, 2).filter(|_| bytes.len() >= HEADER_LEN)?, u16_at(&bytes, 6)?);
        let mut message = Self { bytes, flags, question: None, records: Vec::new(), has_all_answers: false, opt: None };
        message.read_sections();
        let found = message.records.partition_point(|record| record.section == Section::Answer);
        message.has_all_answers = found == usize::from(answers);
        Some(message)
    }

    pub fn rcode(&self) -> Rcode {
        Rcode(self.flags & 0xf | self.opt.map_or(0, |opt| (opt >> 24) as u16) << 4)
    }

    pub fn section(&self, section: Section) -> impl Iterator<Item = &Record> + Clone {
        self.records.iter().filter(move |record| record.section == section)
    }

    /// The type of the records that an RRSIG signs, or else the record's own.
    pub fn covered_type(&self, record: &Record) -> Type {
        let signed = u16_at(&self.bytes[record.data.clone()], 0).filter(|_| record.kind == Type::RRSIG);
        signed.map_or(record.kind, Type)
    }

    /// The first name in a record's data, if its type has one.
    pub fn target(&self, record: &Record) -> Option<Name> {
        let (at, _) = self.names_in(record)?;
        Some(Name::read(&self.bytes[..record.data.end], at)?.0)
    }

    /// Copies a record's data, with its names written out. `None` if it is of a type that clients or replies rely on,
    /// and malformed.
    pub fn copy_data(&self, record: &Record, out: &mut Vec<u8>) -> Option<()> {
        let start = out.len();
        let rest = self.expand(record, out);
        let is_sound = match record.kind {
            Type::A => record.data.len() == 4,
            Type::AAAA => record.data.len() == 16,
            Type::NS | Type::CNAME | Type::PTR | Type::MX | Type::SRV => rest == Some(0),
            Type::SOA => rest == Some(20),
            _ => true,
        };
        if rest.is_none() {
            out.truncate(start);
            out.extend_from_slice(&self.bytes[record.data.clone()]);
        }
        is_sound.then_some(())
    }

    fn read_sections(&mut self) -> Option<()> {
        let (bytes, mut at) = (&self.bytes, HEADER_LEN);
        let questions = u16_at(bytes, 4)?;
        for _ in 0..questions {
            let (name, end) = Name::read(bytes, at)?;
            let question = Question { name, kind: Type(u16_at(bytes, end)?), class: u16_at(bytes, end + 2)? };
            (self.question, at) = (Some(question).filter(|_| questions == 1), end + 4);
        }
        for (section, count_at) in [(Section::Answer, 6), (Section::Authority, 8), (Section::Additional, 10)] {
            for _ in 0..u16_at(bytes, count_at)? {
                let (owner, end) = Name::read(bytes, at)?;
                let (kind, class) = (Type(u16_at(bytes, end)?), u16_at(bytes, end + 2)?);
                let ttl = u32::from_be_bytes(*bytes.get(end + 4..)?.first_chunk()?);
                let len = usize::from(u16_at(bytes, end + 8)?);
                if kind == Type::OPT && *owner == *name::ROOT {
                    self.opt = Some(ttl);
                }
                at = Some(end + 10 + len).filter(|at| *at <= bytes.len())?;
                // RFC 2181 reads a TTL with its top bit set as zero.
                let ttl = if ttl >> 31 == 0 { ttl } else { 0 };
                self.records.push(Record { section, owner, kind, class, ttl, data: end + 10..at });
            }
        }
        Some(())
    }

    /// Gives the number of bytes behind the last name. `None` if there is no name, or one cannot be read.
    fn expand(&self, record: &Record, out: &mut Vec<u8>) -> Option<usize> {
        let (bytes, (mut at, names)) = (&self.bytes[..record.data.end], self.names_in(record)?);
        out.extend_from_slice(bytes.get(record.data.start..at)?);
        for _ in 0..names {
            let name;
            (name, at) = Name::read(bytes, at)?;
            out.extend_from_slice(&name);
        }
        out.extend_from_slice(bytes.get(at..)?);
        Some(bytes.len() - at)
    }

    /// Where the names in a record's data start, and how many there are. A pointer would lead astray in another
    /// message, and some servers compress more names than RFC 3597 allows.
    fn names_in(&self, record: &Record) -> Option<(usize, usize)> {
        let at = record.data.start;
        let behind_text = |at: usize| Some(at + 1 + usize::from(*self.bytes.get(at)?));
        Some(match record.kind {
            // NS, MD, MF and CNAME; MB, MG and MR; PTR; NXT; DNAME; NSEC.
            Type(2..=5 | 7..=9 | 12 | 30 | 39 | 47) => (at, 1),
            // SOA, MINFO and RP.
            Type(6 | 14 | 17) => (at, 2),
            // MX, AFSDB, RT and KX; SVCB and HTTPS.
            Type(15 | 18 | 21 | 36 | 64 | 65) => (at + 2, 1),
            // PX.
            Type(26) => (at + 2, 2),
            // SIG and RRSIG.
            Type(24 | 46) => (at + 18, 1),
            Type::SRV => (at + 6, 1),
            Type::NAPTR => (behind_text(behind_text(behind_text(at + 4)?)?)?, 1),
            _ => return None,
        })
    }
}
