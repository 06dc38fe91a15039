//! Reads a query: the usual shape in place, and any other through hickory.

use std::borrow::Cow;

use super::message::Message;
use super::{HEADER_LEN, MAX_QUERY, Name, Rcode, Type, flag, name, u16_at};

/// The EDNS options that stub resolvers send, none of which needs decoding: NSID, cookie, keepalive and padding.
const OPAQUE_OPTIONS: [u16; 4] = [3, 10, 11, 12];

pub struct Query<'a> {
    pub id: u16,
    pub flags: u16,
    /// In the client's case.
    pub name: Cow<'a, [u8]>,
    pub kind: Type,
    pub class: u16,
    pub edns: Option<Edns>,
}

#[derive(Clone, Copy)]
pub struct Edns {
    pub size: u16,
    pub version: u8,
    pub dnssec_ok: bool,
}

pub enum Unreadable {
    /// A reply, or less than a header. To answer could start an endless exchange.
    Ignored,
    Malformed(Malformed),
}

/// What the reply to a malformed query is made from.
pub struct Malformed {
    pub id: u16,
    pub flags: u16,
    pub rcode: Rcode,
    /// `None` if no OPT record can be found. Without one in the reply, a client would give up EDNS (RFC 6891).
    pub dnssec_ok: Option<bool>,
}

impl<'a> Query<'a> {
    pub fn read(packet: &'a [u8]) -> Result<Self, Unreadable> {
        let header: &[u8; HEADER_LEN] = packet.first_chunk().ok_or(Unreadable::Ignored)?;
        let (id, flags) = (u16::from_be_bytes([header[0], header[1]]), u16::from_be_bytes([header[2], header[3]]));
        if flags & flag::RESPONSE != 0 {
            return Err(Unreadable::Ignored);
        }
        let rcode = if flags & flag::OPCODE == 0 { Rcode::FORMERR } else { Rcode::NOTIMP };
        let readable = header[4..6] == [0, 1] && packet.len() <= MAX_QUERY;
        let query = readable.then(|| Self::read_usual(id, flags, packet).or_else(|| Self::read_any(id, flags, packet)));
        query.flatten().ok_or_else(|| {
            let dnssec_ok = Message::read(packet.to_vec()).and_then(|query| query.opt).map(|opt| opt & 0x8000 != 0);
            Unreadable::Malformed(Malformed { id, flags, rcode, dnssec_ok })
        })
    }

    pub fn dnssec_ok(&self) -> bool {
        self.edns.is_some_and(|edns| edns.dnssec_ok)
    }

    /// One uncompressed question, and perhaps an OPT record.
    fn read_usual(id: u16, flags: u16, packet: &'a [u8]) -> Option<Self> {
        let body = packet.get(HEADER_LEN..)?;
        let (name, rest) = body.split_at_checked(name::measure(body)?)?;
        let (kind, class) = (Type(u16_at(rest, 0)?), u16_at(rest, 2)?);
        let edns = match (packet.get(6..HEADER_LEN)?, rest.get(4..)?) {
            ([0, 0, 0, 0, 0, 0], []) => None,
            ([0, 0, 0, 0, 0, 1], record @ [0, 0, 41, _, _, _, version, bits, _, _, _, options @ ..])
                if usize::from(u16_at(record, 9)?) == options.len() && are_opaque(options) =>
            {
                Some(Edns { size: u16_at(record, 3)?, version: *version, dnssec_ok: bits & 0x80 != 0 })
            }
            _ => return None,
        };
        Some(Self { id, flags, name: name.into(), kind, class, edns })
    }

    #[cold]
    fn read_any(id: u16, flags: u16, packet: &[u8]) -> Option<Self> {
        let request = hickory_proto::op::Message::from_vec(packet).ok()?;
        let question = request.queries.first()?;
        let edns = request.edns.as_ref().map(|edns| Edns {
            size: edns.max_payload(),
            version: edns.version(),
            dnssec_ok: edns.flags().dnssec_ok,
        });
        let name = Name::join(question.name.iter(), name::ROOT)?.to_vec().into();
        Some(Self { id, flags, name, kind: Type(question.query_type.into()), class: question.query_class.into(), edns })
    }
}

fn are_opaque(mut options: &[u8]) -> bool {
    while let Some((code, len)) = u16_at(options, 0).zip(u16_at(options, 2)) {
        match options.get(4 + usize::from(len)..) {
            Some(rest) if OPAQUE_OPTIONS.contains(&code) => options = rest,
            _ => return false,
        }
    }
    options.is_empty()
}
