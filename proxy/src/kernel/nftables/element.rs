//! The elements of our sets as typed values, and their bytes in the kernel.

use std::net::{IpAddr, SocketAddr};

use foldhash::HashMap;
use ipnet::IpNet;
use portolan_common::model::{Family, Protocol};

use super::sets::Set;
use super::tag::Tag;
use crate::plan::{Address, Backend};

/// A smaller `SocketAddr`: a first load holds one for every backend in the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer(pub IpAddr, pub u16);

impl From<&Backend> for Peer {
    fn from(backend: &Backend) -> Self {
        Self(backend.ip, backend.port)
    }
}

impl From<Peer> for SocketAddr {
    fn from(Peer(ip, port): Peer) -> Self {
        Self::new(ip, port)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Key {
    /// A NodePort if the address is unspecified.
    Frontend(Address),
    ClusterIp(IpAddr),
    Slot(Tag, Protocol, u16),
    Size(u8, Tag),
    Elsewhere(Tag),
    Range(Tag, IpNet),
    Hairpin(IpAddr),
    Member(Tag, Protocol),
    MemberNumber(Tag, Peer),
    Timeout(Tag),
    /// In one of the sets that only say something about a list or a port.
    Flag(Set, Tag),
    /// No element, but the chain that writes affinity entries for this many seconds. It comes and goes like one.
    AffinityChain(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    None,
    Tag(Tag),
    Peer(Peer),
    AffinityChain(u32),
}

pub type Elements = HashMap<Key, Value>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edit {
    Add(Key, Value),
    Replace(Key, Value),
    Delete(Key),
}

impl Edit {
    pub fn key(self) -> Key {
        let (Self::Add(key, _) | Self::Replace(key, _) | Self::Delete(key)) = self;
        key
    }
}

impl Key {
    pub fn set(self) -> Option<Set> {
        Some(match self {
            Self::Frontend(address) if address.ip.is_unspecified() => Set::NodePorts,
            Self::Frontend(_) => Set::Frontends,
            Self::ClusterIp(_) => Set::ClusterIps,
            Self::Slot(..) => Set::Backends,
            Self::Size(class, _) => Set::Size(class),
            Self::Elsewhere(_) => Set::Elsewhere,
            Self::Range(..) => Set::Ranges,
            Self::Hairpin(_) => Set::Hairpin,
            Self::Member(..) => Set::Members,
            Self::MemberNumber(..) => Set::MemberNumbers,
            Self::Timeout(_) => Set::Timeouts,
            Self::Flag(set, _) => set,
            Self::AffinityChain(_) => return None,
        })
    }

    /// Whether several Service ports may want it.
    pub fn is_shared(self) -> bool {
        matches!(self, Self::ClusterIp(_) | Self::Hairpin(_) | Self::AffinityChain(_))
    }

    /// The key, and for an interval its end.
    pub fn encode(self) -> (Vec<u8>, Option<Vec<u8>>) {
        let bytes = Bytes::default();
        let key = match self {
            Self::Frontend(Address { ip, protocol, port }) if ip.is_unspecified() => {
                bytes.protocol(protocol).port(port)
            }
            Self::Frontend(Address { ip, protocol, port }) => bytes.ip(ip).protocol(protocol).port(port),
            Self::ClusterIp(ip) => bytes.ip(ip),
            Self::Slot(tag, protocol, slot) => bytes.number(tag.0).protocol(protocol).number(slot.into()),
            Self::Size(_, tag) | Self::Elsewhere(tag) | Self::Timeout(tag) | Self::Flag(_, tag) => bytes.number(tag.0),
            Self::Hairpin(ip) => bytes.ip(ip).ip(ip),
            Self::Member(tag, protocol) => bytes.number(tag.0).protocol(protocol),
            Self::MemberNumber(tag, Peer(ip, port)) => bytes.number(tag.0).ip(ip).port(port),
            Self::AffinityChain(_) => bytes,
            // Intervals compare as big-endian. This one covers the port's tag whatever its flags.
            Self::Range(tag, range) => {
                let end = Bytes::default().number(tag.with(!Tag::PORT).0.to_be()).ip(range.broadcast());
                return (bytes.number(tag.0.to_be()).ip(range.network()).0, Some(end.0));
            }
        };
        (key.0, None)
    }

    /// `None` for anything that we would not have written.
    pub fn decode(set: Set, family: Family, key: &[u8], end: Option<&[u8]>) -> Option<Self> {
        let mut bytes = Reader(key, family);
        let decoded = match set {
            Set::Frontends | Set::NodePorts => {
                let ip = if set == Set::Frontends { bytes.ip()? } else { family.unspecified() };
                Self::Frontend(Address { ip, protocol: bytes.protocol()?, port: bytes.port()? })
            }
            Set::ClusterIps => Self::ClusterIp(bytes.ip()?),
            Set::Backends => Self::Slot(bytes.tag()?, bytes.protocol()?, bytes.tag()?.0.try_into().ok()?),
            Set::Size(class) => Self::Size(class, bytes.tag()?),
            Set::Elsewhere => Self::Elsewhere(bytes.tag()?),
            Set::Hairpin => Self::Hairpin(bytes.ip()?),
            Set::Members => Self::Member(bytes.tag()?, bytes.protocol()?),
            Set::MemberNumbers => Self::MemberNumber(bytes.tag()?, bytes.peer()?),
            Set::Timeouts => Self::Timeout(bytes.tag()?),
            Set::Ranges => {
                let tag = Tag(u32::from_be(bytes.tag()?.0));
                let same_bits = bytes.0.iter().zip(end?.get(4..)?).map(|(first, last)| (first ^ last).count_zeros());
                let length = same_bits.sum::<u32>().try_into().ok()?;
                Self::Range(tag.port(), IpNet::new(bytes.ip()?, length).ok()?)
            }
            Set::NoFailover
            | Set::Spares
            | Set::RefusalsRetried
            | Set::RefusalsPassedOn
            | Set::Suspected
            | Set::Doubted => Self::Flag(set, bytes.tag()?),
            _ => return None,
        };
        let (again, end_again) = decoded.encode();
        (decoded.set() == Some(set) && again == key && end_again.as_deref() == end).then_some(decoded)
    }
}

impl Value {
    /// `None` unless it is plain data.
    pub fn encode(self) -> Option<Vec<u8>> {
        match self {
            Self::Tag(tag) => Some(Bytes::default().number(tag.0).0),
            Self::Peer(Peer(ip, port)) => Some(Bytes::default().ip(ip).port(port).0),
            Self::None | Self::AffinityChain(_) => None,
        }
    }

    pub fn decode(family: Family, data: &[u8]) -> Option<Self> {
        let mut bytes = Reader(data, family);
        if data.len() == size_of::<Tag>() { bytes.tag().map(Self::Tag) } else { bytes.peer().map(Self::Peer) }
    }
}

/// The key of a set that counts for each backend of a port.
pub fn decode_counted(family: Family, key: &[u8]) -> Option<(Tag, Peer)> {
    let mut bytes = Reader(key, family);
    Some((bytes.tag()?, bytes.peer()?))
}

/// The key of [`Set::Stuck`].
pub fn encode_flow(client: SocketAddr, frontend: SocketAddr) -> Vec<u8> {
    Bytes::default().ip(client.ip()).port(client.port()).ip(frontend.ip()).port(frontend.port()).0
}

pub fn affinity_chain_name(seconds: u32) -> String {
    format!("pin_for_{seconds}s")
}

pub fn affinity_chain_seconds(name: &str) -> Option<u32> {
    let seconds = name.strip_prefix("pin_for_")?.strip_suffix('s')?.parse().ok()?;
    (affinity_chain_name(seconds) == name).then_some(seconds)
}

pub fn octets(ip: IpAddr) -> Vec<u8> {
    Bytes::default().ip(ip).0
}

/// Fields one after another, each padded to whole 32-bit registers.
struct Bytes(Vec<u8>);

impl Default for Bytes {
    fn default() -> Self {
        Self(Vec::with_capacity(32))
    }
}

impl Bytes {
    fn field(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    fn ip(self, ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => self.field(&ip.octets()),
            IpAddr::V6(ip) => self.field(&ip.octets()),
        }
    }

    fn number(self, number: u32) -> Self {
        self.field(&number.to_ne_bytes())
    }

    fn protocol(self, protocol: Protocol) -> Self {
        self.field(&[protocol.number()])
    }

    fn port(self, port: u16) -> Self {
        self.field(&port.to_be_bytes())
    }
}

struct Reader<'a>(&'a [u8], Family);

impl Reader<'_> {
    fn field<const N: usize>(&mut self) -> Option<[u8; N]> {
        let field = *self.0.first_chunk()?;
        self.0 = self.0.get(N.next_multiple_of(4)..)?;
        Some(field)
    }

    fn ip(&mut self) -> Option<IpAddr> {
        match self.1 {
            Family::V4 => self.field::<4>().map(IpAddr::from),
            Family::V6 => self.field::<16>().map(IpAddr::from),
        }
    }

    fn tag(&mut self) -> Option<Tag> {
        self.field().map(u32::from_ne_bytes).map(Tag)
    }

    fn protocol(&mut self) -> Option<Protocol> {
        Protocol::from_number(self.field::<1>()?[0])
    }

    fn port(&mut self) -> Option<u16> {
        self.field().map(u16::from_be_bytes)
    }

    fn peer(&mut self) -> Option<Peer> {
        Some(Peer(self.ip()?, self.port()?))
    }
}
