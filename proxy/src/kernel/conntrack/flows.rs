//! Lists, reads and deletes conntrack entries over netlink.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use netlink_packet_core::{DefaultNla, NLA_F_NESTED};
use netlink_packet_netfilter::conntrack::{ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple, Tuple};
use netlink_sys::protocols::NETLINK_NETFILTER;
use portolan_common::model::{Family, Protocol};

use crate::kernel::netlink::{Attributes, Netlink, RawNetfilter, nested, netfilter_message};
use crate::plan::Address;
use crate::plan::traffic::Path;

// From linux/netfilter/nfnetlink_conntrack.h.
const TUPLE_ORIGINAL: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_INFO: u16 = 4;
const TIMEOUT: u16 = 7;
const COUNTERS: [u16; 2] = [9, 10];
const BYTES: u16 = 2;
const ID: u16 = 12;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const STATUS_MASK: u16 = 26;
const TUPLE_ZONE: u16 = 3;
const FILTER_PROTOCOL: u32 = 1 << 3;
const FILTER_DESTINATION_PORT: u32 = 1 << 5;
const GET: u8 = 1;

// From linux/netfilter/nf_conntrack_common.h and nf_conntrack_tcp.h.
const SEEN_REPLY: u32 = 1 << 1;
const CONFIRMED: u32 = 1 << 3;
const DESTINATION_NAT: u32 = 1 << 5;
const FIXED_TIMEOUT: u32 = 1 << 10;
const OFFLOADED: u32 = 1 << 14;
/// Established, or closed by one side.
const OPEN_STATES: [u8; 3] = [3, 4, 5];
const DATA_UNACKNOWLEDGED: u8 = 0x10;

/// What the kernel is asked to list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Filter {
    pub family: Family,
    pub protocol: Protocol,
    pub port: Option<u16>,
}

pub(super) struct Flow {
    /// What the client asked for.
    pub frontend: Address,
    /// Where its packets go. The same, if they are not translated.
    pub backend: SocketAddr,
    /// Flows in a zone are our own DNS's, or another program's.
    pub is_zoned: bool,
}

/// An open TCP connection that leads to a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Connection {
    pub client: SocketAddr,
    pub frontend: SocketAddr,
    pub backend: SocketAddr,
    /// The client, as the backend sees it.
    pub seen_as: SocketAddr,
    /// If not, by IPVS.
    pub is_translated_by_nftables: bool,
    id: [u8; 4],
}

#[derive(Clone, Copy)]
pub(super) struct Progress {
    /// Of the backend, for something that the client has sent.
    pub awaits_acknowledgement: bool,
    pub expires_in: Duration,
}

/// A flow that was sent elsewhere than its client asked.
pub(super) struct Translated {
    pub id: FlowId,
    pub path: Path,
    pub is_answered: bool,
    /// From the client and to it, if the kernel counts them.
    pub bytes: Option<[u64; 2]>,
}

/// The kernel's id, which is a hash, and the client's port.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct FlowId(pub u32, pub u16);

impl Translated {
    pub fn decode(entry: Attributes<'_>) -> Option<Self> {
        let Tuples { protocol, original: [client, asked], reply: [backend, _], .. } = Tuples::of(entry)?;
        let bytes = |kind| entry.nested(kind)?.array(BYTES).map(u64::from_be_bytes);
        (backend != asked).then_some(())?;
        Some(Self {
            id: FlowId(u32::from_ne_bytes(entry.array(ID)?), client.port()),
            path: Path { frontend: Address { ip: asked.ip(), protocol, port: asked.port() }, backend: Some(backend) },
            is_answered: entry.array(STATUS).is_some_and(|status| u32::from_be_bytes(status) & SEEN_REPLY != 0),
            bytes: bytes(COUNTERS[0]).zip(bytes(COUNTERS[1])).map(Into::into),
        })
    }
}

pub(super) struct Flows {
    lister: Netlink,
    deleter: Netlink,
}

impl Flows {
    pub fn open() -> io::Result<Self> {
        Ok(Self { lister: Netlink::open(NETLINK_NETFILTER)?, deleter: Netlink::open(NETLINK_NETFILTER)? })
    }

    /// Deletes the stale flows as they are listed, and counts them. A TCP or SCTP flow is considered only while it
    /// has had no reply: to cut an established one would undo its backend's graceful shutdown.
    pub fn delete(&mut self, filter: Filter, is_stale: impl Fn(&Flow) -> bool) -> io::Result<usize> {
        let mut outcome = Ok(0);
        let unanswered = (filter.protocol != Protocol::Udp).then_some(CONFIRMED);
        self.lister.dump(
            &netfilter_message(Some(filter.family), request(filter, unanswered)),
            |entry: RawNetfilter| {
                let entry = entry.attributes();
                if !decode(entry).is_some_and(|flow| is_stale(&flow)) {
                    return;
                }
                // With its id, so that a newer flow between the same ports is spared.
                let names = [(TUPLE_ORIGINAL, NLA_F_NESTED), (ZONE, 0), (ID, 0)]
                    .into_iter()
                    .filter_map(|(kind, flags)| Some(DefaultNla::new(kind | flags, entry.bytes(kind)?.to_vec())));
                match (delete_listed(&mut self.deleter, filter, names.collect()), &mut outcome) {
                    (Ok(was_deleted), Ok(count)) => *count += usize::from(was_deleted),
                    (Err(error), _) if error.kind() != io::ErrorKind::NotFound => outcome = Err(error),
                    _ => {}
                }
            },
        )?;
        outcome
    }

    /// Hands each to `each` as it is listed.
    pub fn connections(&mut self, filter: Filter, mut each: impl FnMut(Connection)) -> io::Result<()> {
        let request = netfilter_message(Some(filter.family), request(filter, Some(CONFIRMED | SEEN_REPLY)));
        self.lister.dump(&request, |entry: RawNetfilter| {
            decode_connection(entry.attributes()).into_iter().for_each(|(connection, _)| each(connection));
        })
    }

    /// Hands each to `each` as it is listed.
    pub fn translated(&mut self, mut each: impl FnMut(Translated)) -> io::Result<()> {
        let request = netfilter_message(None, ConntrackMessage::Other { message_type: GET, attributes: Vec::new() });
        self.lister.dump(&request, |entry: RawNetfilter| {
            Translated::decode(entry.attributes()).into_iter().for_each(&mut each)
        })
    }

    /// `None` once the connection is over.
    pub fn progress(&mut self, connection: &Connection) -> io::Result<Option<Progress>> {
        let request = ConntrackMessage::Other { message_type: GET, attributes: vec![connection.tuple()] };
        match self.lister.get::<RawNetfilter>(&netfilter_message(Some(connection.family()), request)) {
            Ok(entry) => Ok(decode_connection(entry.attributes()).filter(|now| now.0 == *connection).map(|now| now.1)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn forget(&mut self, connection: &Connection) -> io::Result<()> {
        let names = [connection.tuple(), DefaultNla::new(ID, connection.id.into())].map(ConntrackAttribute::Other);
        match self
            .deleter
            .request(&netfilter_message(Some(connection.family()), ConntrackMessage::Delete(names.into())), 0)
        {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }
}

impl Connection {
    pub fn family(&self) -> Family {
        Family::of(self.client.ip())
    }

    fn tuple(&self) -> DefaultNla {
        let (from, to) = (self.client, self.frontend);
        let protocol = ProtoTuple::Protocol(Protocol::Tcp.number().into());
        let tuple = [
            Tuple::Ip(vec![IPTuple::SourceAddress(from.ip()), IPTuple::DestinationAddress(to.ip())]),
            Tuple::Proto(vec![protocol, ProtoTuple::SourcePort(from.port()), ProtoTuple::DestinationPort(to.port())]),
        ];
        nested(TUPLE_ORIGINAL, &&tuple[..])
    }
}

/// A listing is many milliseconds old, and a stream may have had its reply since. So that is looked up once more.
fn delete_listed(netlink: &mut Netlink, filter: Filter, names: Vec<DefaultNla>) -> io::Result<bool> {
    if filter.protocol != Protocol::Udp {
        let request = ConntrackMessage::Other { message_type: GET, attributes: names.clone() };
        let entry = netlink.get::<RawNetfilter>(&netfilter_message(Some(filter.family), request))?;
        if decode(entry.attributes()).is_none() {
            return Ok(false);
        }
    }
    let delete = ConntrackMessage::Delete(names.into_iter().map(ConntrackAttribute::Other).collect());
    netlink.request(&netfilter_message(Some(filter.family), delete), 0).map(|()| true)
}

/// Deletes the translated flows that lead to these backends, in whichever zone they are.
pub(crate) fn sweep_backends(backends: &[SocketAddr]) -> io::Result<()> {
    let mut flows = Flows::open()?;
    for family in Family::ALL.into_iter().filter(|family| backends.iter().any(|it| Family::of(it.ip()) == *family)) {
        for protocol in [Protocol::Udp, Protocol::Tcp] {
            let is_stale = |flow: &Flow| backends.contains(&flow.backend) && flow.backend != flow.frontend.socket();
            flows.delete(Filter { family, protocol, port: None }, is_stale)?;
        }
    }
    Ok(())
}

/// As plain attributes, because the typed ones lose the flag that the kernel demands on a filter.
///
/// `status` says whether the flows have had a reply. One of zero is refused, so it also says that they are confirmed,
/// as all listed ones are.
fn request(Filter { protocol, port, .. }: Filter, status: Option<u32>) -> ConntrackMessage {
    let fields = [Some(ProtoTuple::Protocol(protocol.number().into())), port.map(ProtoTuple::DestinationPort)];
    let compared = FILTER_PROTOCOL | port.map_or(0, |_| FILTER_DESTINATION_PORT);
    let mut attributes = vec![
        nested(TUPLE_ORIGINAL, &Tuple::Proto(fields.into_iter().flatten().collect())),
        nested(FILTER, &DefaultNla::new(1, compared.to_ne_bytes().to_vec())),
    ];
    if let Some(status) = status {
        let number = |kind, value: u32| DefaultNla::new(kind, value.to_be_bytes().to_vec());
        attributes.extend([number(STATUS, status), number(STATUS_MASK, CONFIRMED | SEEN_REPLY)]);
    }
    ConntrackMessage::Other { message_type: GET, attributes }
}

/// `None` for a flow that must stay whatever the plans say. Older kernels ignore filters, so nothing rests on them.
fn decode(entry: Attributes<'_>) -> Option<Flow> {
    let Tuples { protocol, original: [_, asked], reply: [backend, _], is_zoned } = Tuples::of(entry)?;
    let replied = u32::from_be_bytes(entry.array(STATUS)?) & SEEN_REPLY != 0;
    let flow = Flow { frontend: Address { ip: asked.ip(), protocol, port: asked.port() }, backend, is_zoned };
    // It goes before its client's next try. That one's entry tends to get the same memory, and with it the same id, so
    // a deletion that comes a moment late would cut a good connection.
    let is_expiring = || entry.array(TIMEOUT).is_some_and(|seconds| u32::from_be_bytes(seconds) <= 1);
    (protocol == Protocol::Udp || !(replied || is_expiring())).then_some(flow)
}

/// `None` also for one whose entry is not renewed by its packets, and so says nothing about them.
fn decode_connection(entry: Attributes<'_>) -> Option<(Connection, Progress)> {
    const TCP: u16 = 1;
    const STATE: u16 = 1;
    const CLIENT_FLAGS: u16 = 4;
    let (status, tcp) = (u32::from_be_bytes(entry.array(STATUS)?), entry.nested(PROTOCOL_INFO)?.nested(TCP)?);
    let Tuples { original: [client, frontend], reply: [backend, seen_as], is_zoned, .. } = Tuples::of(entry)?;
    let is_open = OPEN_STATES.contains(&tcp.array::<1>(STATE)?[0]);
    if !is_open || is_zoned || backend == frontend || status & (FIXED_TIMEOUT | OFFLOADED) != 0 {
        return None;
    }
    let (is_translated_by_nftables, id) = (status & DESTINATION_NAT != 0, entry.array(ID)?);
    let progress = Progress {
        awaits_acknowledgement: tcp.array::<2>(CLIENT_FLAGS)?[0] & DATA_UNACKNOWLEDGED != 0,
        expires_in: Duration::from_secs(u32::from_be_bytes(entry.array(TIMEOUT)?).into()),
    };
    Some((Connection { client, frontend, backend, seen_as, is_translated_by_nftables, id }, progress))
}

struct Tuples {
    protocol: Protocol,
    /// The source and the destination.
    original: [SocketAddr; 2],
    reply: [SocketAddr; 2],
    is_zoned: bool,
}

impl Tuples {
    fn of(entry: Attributes<'_>) -> Option<Self> {
        const ADDRESSES: u16 = 1;
        const PORTS: u16 = 2;
        const PROTOCOL: u16 = 1;
        let (original, reply) = (entry.nested(TUPLE_ORIGINAL)?, entry.nested(TUPLE_REPLY)?);
        // The source's attributes are numbered 1 (IPv4), 3 (IPv6) and 2 (port), and the destination's one higher.
        let end = |tuple: Attributes<'_>, offset: u16| {
            let addresses = tuple.nested(ADDRESSES)?;
            let v4 = addresses.array::<4>(1 + offset).map(IpAddr::from);
            let ip = v4.or_else(|| addresses.array::<16>(3 + offset).map(IpAddr::from))?;
            Some(SocketAddr::new(ip, u16::from_be_bytes(tuple.nested(PORTS)?.array(2 + offset)?)))
        };
        Some(Self {
            protocol: Protocol::from_number(original.nested(PORTS)?.array::<1>(PROTOCOL)?[0])?,
            original: [end(original, 0)?, end(original, 1)?],
            reply: [end(reply, 0)?, end(reply, 1)?],
            is_zoned: entry.bytes(ZONE).or(original.bytes(TUPLE_ZONE)).is_some(),
        })
    }
}
