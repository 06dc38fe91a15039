//! A query, the answer that it must get, and a check that is cheap enough to run on every reply.

use std::fmt;
use std::net::IpAddr;

use anyhow::Context;
use hickory_proto::op::{Message, Query};
use hickory_proto::rr::{Name, RecordType};

const HEADER: usize = 12;
const IS_RESPONSE: u8 = 0x80;
const IS_TRUNCATED: u8 = 0x02;
const NOERROR: u8 = 0;
const NXDOMAIN: u8 = 3;

#[derive(Clone, Debug)]
pub enum Expect {
    /// Exactly these addresses, in any order. With none, the name exists and has no record of the type.
    Addresses(Vec<IpAddr>),
    /// NXDOMAIN.
    NxDomain,
    /// One SRV record, with this port and this target in wire form.
    Service { port: u16, target: Vec<u8> },
    /// At least one record of the type.
    Records,
    /// NOERROR, with or without records.
    Existence,
    /// NOERROR or NXDOMAIN.
    Reply,
    /// The query itself.
    Echo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Right,
    /// A resolver would have to ask again over TCP.
    Truncated,
    Wrong,
}

#[derive(Clone)]
pub struct Question {
    wire: Box<[u8]>,
    kind: u16,
    expect: Expect,
}

/// A name as it lies in a message, uncompressed.
pub fn wire_name(name: &str) -> Vec<u8> {
    let labels = name.split('.').filter(|label| !label.is_empty());
    labels.flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes())).chain([0]).collect()
}

impl Question {
    /// It asks for recursion and has no EDNS, like the queries of glibc and musl.
    pub fn new(name: &str, kind: RecordType, mut expect: Expect) -> anyhow::Result<Self> {
        let mut message = Message::query();
        message.metadata.recursion_desired = true;
        let mut parsed = Name::from_ascii(name).with_context(|| format!("{name:?} is not a DNS name"))?;
        parsed.set_fqdn(true);
        message.add_query(Query::query(parsed, kind));
        if let Expect::Addresses(addresses) = &mut expect {
            addresses.sort_unstable();
            addresses.dedup();
        }
        Ok(Self { wire: message.to_vec()?.into(), kind: kind.into(), expect })
    }

    /// External names with an address, numbered from `first` on.
    pub fn never_asked(first: u64, count: usize) -> anyhow::Result<Vec<Self>> {
        const DIGITS: usize = 12;
        // Parsing each name would take longer than asking for it.
        let pattern = Self::new(&format!("{:0DIGITS$}.example.com", 0), RecordType::A, Expect::Records)?;
        let numbered = |number: u64| {
            let mut question = pattern.clone();
            question.wire[HEADER + 1..][..DIGITS].copy_from_slice(format!("{number:0DIGITS$}").as_bytes());
            question
        };
        Ok((first..).take(count).map(numbered).collect())
    }

    /// The same query, for a server that only sends it back.
    pub fn echoed(&self) -> Self {
        Self { expect: Expect::Echo, ..self.clone() }
    }

    pub fn wire(&self) -> &[u8] {
        &self.wire
    }

    /// Judges all of a reply but its id.
    pub fn check(&self, reply: &[u8]) -> Verdict {
        self.judge(reply).unwrap_or(Verdict::Wrong)
    }

    fn judge(&self, reply: &[u8]) -> Option<Verdict> {
        let right_if = |right: bool| right.then_some(Verdict::Right);
        if let Expect::Echo = self.expect {
            return right_if(reply.get(2..)? == &self.wire[2..]);
        }
        let (asked, repeated) = (&self.wire[HEADER..], reply.get(HEADER..self.wire.len())?);
        let same_question = number(reply, 4)? == 1 && (asked == repeated || asked.eq_ignore_ascii_case(repeated));
        if reply[2] & IS_RESPONSE == 0 || !same_question {
            return None;
        }
        if reply[2] & IS_TRUNCATED != 0 {
            return Some(Verdict::Truncated);
        }
        let (code, answers) = (reply[3] & 0x0f, number(reply, 6)?);
        // A sum of squares tells a repeated address from a missing one, with no list of those seen.
        let (mut at, mut found, mut squares) = (self.wire.len(), 0, 0);
        for _ in 0..answers {
            at = after_name(reply, at)?;
            let (kind, start) = (number(reply, at)?, at + 10);
            at = start + usize::from(number(reply, at + 8)?);
            let data = reply.get(start..at)?;
            if kind != self.kind {
                continue;
            }
            found += 1;
            match &self.expect {
                Expect::Addresses(all) => squares += (all.binary_search(&address(data)?).ok()? + 1).pow(2),
                Expect::Service { port, target } => {
                    right_if(number(data, 4)? == *port && is_name(reply, start + 6, target)?)?;
                }
                _ => {}
            }
        }
        right_if(match &self.expect {
            Expect::Addresses(all) => {
                code == NOERROR && found == all.len() && squares == found * (found + 1) * (2 * found + 1) / 6
            }
            Expect::NxDomain => code == NXDOMAIN && found == 0,
            Expect::Service { .. } => code == NOERROR && found == 1,
            Expect::Records => code == NOERROR && found > 0,
            Expect::Existence => code == NOERROR,
            Expect::Reply | Expect::Echo => code == NOERROR || code == NXDOMAIN,
        })
    }

    /// Says what was asked, what was expected and what came.
    pub fn describe(&self, reply: &[u8]) -> String {
        let asked =
            Message::from_vec(&self.wire).ok().and_then(|message| message.queries.first().map(Query::to_string));
        let got = match Message::from_vec(reply) {
            Ok(reply) => {
                let records: Vec<_> = reply.answers.iter().take(8).map(|record| record.data.to_string()).collect();
                format!("{:?} with {records:?}", reply.metadata.response_code)
            }
            Err(_) => format!("{} bytes that are no DNS message", reply.len()),
        };
        format!("{}: expected {}, got {got}", asked.unwrap_or_default(), self.expect)
    }
}

impl fmt::Display for Expect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Addresses(all) if all.is_empty() => f.write_str("NOERROR with no record"),
            Self::Addresses(all) if all.len() > 8 => write!(f, "{} addresses", all.len()),
            Self::Addresses(all) => write!(f, "{all:?}"),
            Self::NxDomain => f.write_str("NXDOMAIN"),
            Self::Service { port, .. } => write!(f, "the Service's name and port {port}"),
            Self::Records => f.write_str("a record"),
            Self::Existence => f.write_str("NOERROR"),
            Self::Reply => f.write_str("NOERROR or NXDOMAIN"),
            Self::Echo => f.write_str("an echo"),
        }
    }
}

pub fn number(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn address(data: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(data).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(data).map(IpAddr::from)).ok()
}

pub fn after_name(message: &[u8], mut at: usize) -> Option<usize> {
    loop {
        match *message.get(at)? {
            0 => return Some(at + 1),
            0xc0.. => return Some(at + 2),
            length => at += 1 + usize::from(length),
        }
    }
}

fn is_name(message: &[u8], mut at: usize, mut name: &[u8]) -> Option<bool> {
    while !name.is_empty() {
        if *message.get(at)? >= 0xc0 {
            // Pointers lead only backwards, so this ends.
            at = Some(usize::from(number(message, at)? & 0x3fff)).filter(|target| *target < at)?;
            continue;
        }
        let label = name.split_off(..=usize::from(name[0]))?;
        if !message.get(at..at + label.len())?.eq_ignore_ascii_case(label) {
            return Some(false);
        }
        at += label.len();
    }
    Some(true)
}
