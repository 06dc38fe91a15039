//! DNS messages as bytes. The usual query is read, and every reply written, without allocating.

pub mod framing;
pub mod message;
pub mod name;
mod query;
mod reply;
mod shuffler;
mod translation;

pub use name::Name;
pub use query::{Malformed, Query, Unreadable};
pub use reply::{Reply, Section};
pub use shuffler::Shuffler;
pub use translation::Translation;

pub const HEADER_LEN: usize = 12;
/// Far above the longest question with its options and padding.
pub const MAX_QUERY: usize = 2048;
pub const CLASS_IN: u16 = 1;
pub const CLASS_ANY: u16 = 255;
const OPT_LEN: usize = 11;

/// How a query arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Udp,
    Tcp,
}

impl Transport {
    pub fn name(self) -> &'static str {
        match self {
            Self::Udp => "udp",
            Self::Tcp => "tcp",
        }
    }
}

/// The bits of a header's second word.
pub mod flag {
    pub const RESPONSE: u16 = 0x8000;
    pub const OPCODE: u16 = 0x7800;
    pub const AUTHORITATIVE: u16 = 0x0400;
    pub const TRUNCATED: u16 = 0x0200;
    pub const RECURSION_DESIRED: u16 = 0x0100;
    pub const RECURSION_AVAILABLE: u16 = 0x0080;
    pub const AUTHENTIC_DATA: u16 = 0x0020;
    pub const CHECKING_DISABLED: u16 = 0x0010;
}

/// A record type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Type(pub u16);

impl Type {
    pub const A: Self = Self(1);
    pub const NS: Self = Self(2);
    pub const CNAME: Self = Self(5);
    pub const SOA: Self = Self(6);
    pub const PTR: Self = Self(12);
    pub const HINFO: Self = Self(13);
    pub const MX: Self = Self(15);
    pub const TXT: Self = Self(16);
    pub const AAAA: Self = Self(28);
    pub const SRV: Self = Self(33);
    pub const NAPTR: Self = Self(35);
    pub const DNAME: Self = Self(39);
    pub const OPT: Self = Self(41);
    pub const RRSIG: Self = Self(46);
    pub const NSEC: Self = Self(47);
    pub const NSEC3: Self = Self(50);
    pub const SVCB: Self = Self(64);
    pub const HTTPS: Self = Self(65);
    pub const IXFR: Self = Self(251);
    pub const AXFR: Self = Self(252);

    pub fn is_address(self) -> bool {
        self == Self::A || self == Self::AAAA
    }

    /// Whether a question of this type is answered by a record of the other.
    pub fn asks_for(self, record: Self) -> bool {
        // MAILB, MAILA and ANY each stand for several types. OPT and those from 128 to 255 are no data.
        matches!(self.0, 253..=255) && !matches!(record.0, 41 | 128..=255) || self == record && record != Self::OPT
    }

    /// Whether its data names a host whose records a client will want next.
    pub fn names_a_host(self) -> bool {
        matches!(self, Self::NS | Self::MX | Self::SRV | Self::NAPTR | Self::SVCB | Self::HTTPS)
    }
}

/// A response code, with the bits that EDNS adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rcode(pub u16);

impl Rcode {
    pub const NOERROR: Self = Self(0);
    pub const FORMERR: Self = Self(1);
    pub const SERVFAIL: Self = Self(2);
    pub const NXDOMAIN: Self = Self(3);
    pub const NOTIMP: Self = Self(4);
    pub const REFUSED: Self = Self(5);
    pub const BADVERS: Self = Self(16);

    /// Whether the reply says nothing about the name.
    pub fn is_failure(self) -> bool {
        self != Self::NOERROR && self != Self::NXDOMAIN
    }
}

pub fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// An OPT record with no options. `rcode_high` holds the bits of the response code that the header has no room for.
pub fn opt_record(udp_size: u16, rcode_high: u8, dnssec_ok: bool) -> [u8; OPT_LEN] {
    let [high, low] = udp_size.to_be_bytes();
    [0, 0, 41, high, low, rcode_high, 0, u8::from(dnssec_ok) << 7, 0, 0, 0]
}
