//! IPVS's generic netlink interface. The numbers are those of linux/ip_vs.h.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NetlinkDeserializable, NetlinkHeader, NetlinkSerializable,
};
use netlink_packet_generic::GenlMessage;
use netlink_packet_generic::ctrl::nlas::GenlCtrlAttrs;
use netlink_packet_generic::ctrl::{GenlCtrl, GenlCtrlCmd};
use netlink_sys::protocols::NETLINK_GENERIC;
use portolan_common::config::{IpvsConfig, Scheduler};
use portolan_common::model::{Family, Protocol};

use crate::kernel::netlink::{Attributes, Netlink};
use crate::plan::Address;

const VERSION: u8 = 1;
const HEADER: usize = 4;

#[derive(Clone, Copy)]
enum Command {
    NewServer = 1,
    SetServer = 2,
    DeleteServer = 3,
    GetServers = 4,
    NewReal = 5,
    SetReal = 6,
    DeleteReal = 7,
    GetReals = 8,
    SetTimeouts = 12,
}

const SERVER: u16 = 1;
const REAL: u16 = 2;
/// Of a virtual server and of a real one.
const STATISTICS: u16 = 12;
const BYTES: [u16; 2] = [4, 5];
const TIMEOUTS: [u16; 3] = [4, 5, 6];

mod server {
    pub const FAMILY: u16 = 1;
    pub const PROTOCOL: u16 = 2;
    pub const ADDRESS: u16 = 3;
    pub const PORT: u16 = 4;
    pub const MARK: u16 = 5;
    pub const SCHEDULER: u16 = 6;
    pub const FLAGS: u16 = 7;
    pub const TIMEOUT: u16 = 8;
    pub const NETMASK: u16 = 9;
}

mod real {
    pub const ADDRESS: u16 = 1;
    pub const PORT: u16 = 2;
    pub const METHOD: u16 = 3;
    pub const WEIGHT: u16 = 4;
    pub const THRESHOLDS: [u16; 2] = [5, 6];
    pub const CONNECTIONS: [u16; 2] = [7, 8];
}

mod flag {
    pub const PERSISTENT: u32 = 0x01;
    /// The kernel's own.
    pub const HASHED: u32 = 0x02;
    pub const HASH_FALLBACK: u32 = 0x08;
    pub const HASH_PORT: u32 = 0x10;
    /// `flag-3`, which no scheduler reads. It is the only place to say that a virtual server is ours.
    pub const OURS: u32 = 0x20;
}

const NAT_METHOD: u32 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    pub scheduler: Scheduler,
    /// In seconds.
    pub persistence: Option<u32>,
}

pub struct ListedServer {
    pub address: Address,
    pub ours: bool,
    /// `None` unless they are just as we would write them.
    pub settings: Option<Settings>,
    /// From clients and to them. The kernel adds them up every two seconds.
    pub bytes: [u64; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weight {
    /// It keeps its flows, and gets no new ones.
    Draining = 0,
    Serving = 1,
}

pub struct ListedReal {
    pub address: SocketAddr,
    /// `None` unless the real server is just as we would write it.
    pub weight: Option<Weight>,
    pub has_connections: bool,
    pub bytes: [u64; 2],
}

pub struct Kernel {
    netlink: Netlink,
    family_id: u16,
}

impl Kernel {
    /// Loads the module if need be. Fails with `NotFound` if there is none.
    pub fn open() -> io::Result<Self> {
        let mut netlink = Netlink::open(NETLINK_GENERIC)?;
        let question = GenlCtrl { cmd: GenlCtrlCmd::GetFamily, nlas: vec![GenlCtrlAttrs::FamilyName("IPVS".into())] };
        let answer: GenlMessage<GenlCtrl> = netlink.get(&GenlMessage::from_payload(question))?;
        let family_id = answer.payload.nlas.iter().find_map(|attribute| match attribute {
            GenlCtrlAttrs::FamilyId(id) => Some(*id),
            _ => None,
        });
        Ok(Self { netlink, family_id: family_id.ok_or(io::ErrorKind::InvalidData)? })
    }

    /// Fails with `NotFound` if the kernel lacks it. Only making a virtual server tells, so this makes one, for a
    /// packet mark that nothing has.
    pub fn try_scheduler(&mut self, scheduler: Scheduler) -> io::Result<()> {
        let name = [short(server::FAMILY, libc::AF_INET as u16), number(server::MARK, u32::from_be_bytes(*b"port"))];
        let settings = Settings { scheduler, persistence: None }.attributes(Family::V4);
        match self.send(Command::NewServer, [nested(SERVER, &[&name[..], &settings].concat())]) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => self.send(Command::DeleteServer, [nested(SERVER, &name)]),
        }
    }

    pub fn set_timeouts(&mut self, config: &IpvsConfig) -> io::Result<()> {
        let periods = [config.tcp_timeout, config.tcp_fin_timeout, config.udp_timeout];
        let timeouts = TIMEOUTS.into_iter().zip(periods).map(|(kind, period)| number(kind, period.0.as_secs() as u32));
        self.send(Command::SetTimeouts, timeouts)
    }

    /// Those that have an address, and not a packet mark.
    pub fn servers(&mut self) -> io::Result<Vec<ListedServer>> {
        self.list(Command::GetServers, None, |reply| decode_server(reply.nested(SERVER)?))
    }

    pub fn has_server(&mut self, address: Address) -> io::Result<bool> {
        let attributes = vec![nested(SERVER, &name(address))];
        match self.netlink.get::<Reply>(&Request {
            family_id: self.family_id,
            command: Command::GetServers,
            attributes,
        }) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    pub fn put_server(&mut self, address: Address, settings: Settings, exists: bool) -> io::Result<()> {
        let attributes = [&name(address)[..], &settings.attributes(address.family())].concat();
        self.send(if exists { Command::SetServer } else { Command::NewServer }, [nested(SERVER, &attributes)])
    }

    /// It is no error if there is none.
    pub fn delete_server(&mut self, address: Address) -> io::Result<()> {
        unless_gone(self.send(Command::DeleteServer, [nested(SERVER, &name(address))]))
    }

    pub fn reals(&mut self, server: Address) -> io::Result<Vec<ListedReal>> {
        let of_server = Some(nested(SERVER, &name(server)));
        self.list(Command::GetReals, of_server, |reply| decode_real(reply.nested(REAL)?, server.family()))
    }

    pub fn put_real(&mut self, server: Address, real: SocketAddr, weight: Weight, exists: bool) -> io::Result<()> {
        let mut attributes = Vec::from(endpoint(real::ADDRESS, real::PORT, real));
        attributes.extend([number(real::METHOD, NAT_METHOD), number(real::WEIGHT, weight as u32)]);
        attributes.extend(real::THRESHOLDS.map(|kind| number(kind, 0)));
        let command = if exists { Command::SetReal } else { Command::NewReal };
        self.send(command, [nested(SERVER, &name(server)), nested(REAL, &attributes)])
    }

    /// It is no error if there is none.
    pub fn delete_real(&mut self, server: Address, real: SocketAddr) -> io::Result<()> {
        let real = nested(REAL, &endpoint(real::ADDRESS, real::PORT, real));
        unless_gone(self.send(Command::DeleteReal, [nested(SERVER, &name(server)), real]))
    }

    fn send(&mut self, command: Command, attributes: impl IntoIterator<Item = DefaultNla>) -> io::Result<()> {
        let attributes = attributes.into_iter().collect();
        self.netlink.request(&Request { family_id: self.family_id, command, attributes }, 0)
    }

    fn list<T>(
        &mut self,
        command: Command,
        attribute: Option<DefaultNla>,
        decode: impl Fn(Attributes<'_>) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let request = Request { family_id: self.family_id, command, attributes: attribute.into_iter().collect() };
        let mut found = Vec::new();
        self.netlink.dump(&request, |Reply(bytes)| found.extend(decode(Attributes::new(&bytes))))?;
        Ok(found)
    }
}

impl Settings {
    fn flags(self) -> u32 {
        // Without the fallback, a client that hashes to a draining backend gets none.
        let hashing = match self.scheduler.name() {
            "sh" => flag::HASH_FALLBACK,
            "mh" => flag::HASH_FALLBACK | flag::HASH_PORT,
            _ => 0,
        };
        flag::OURS | hashing | self.persistence.map_or(0, |_| flag::PERSISTENT)
    }

    fn attributes(self, family: Family) -> [DefaultNla; 4] {
        [
            DefaultNla::new(server::SCHEDULER, format!("{}\0", self.scheduler).into_bytes()),
            DefaultNla::new(server::FLAGS, [self.flags(), u32::MAX].map(u32::to_ne_bytes).concat()),
            number(server::TIMEOUT, self.persistence.unwrap_or(0)),
            number(server::NETMASK, one_client(family)),
        ]
    }
}

/// The persistence mask: a netmask in IPv4, and a prefix length in IPv6.
fn one_client(family: Family) -> u32 {
    if family == Family::V4 { u32::MAX } else { 128 }
}

fn decode_server(attributes: Attributes<'_>) -> Option<ListedServer> {
    let short = |kind| attributes.array(kind).map(u16::from_ne_bytes);
    let number = |kind| attributes.array(kind).map(u32::from_ne_bytes);
    let family = if i32::from(short(server::FAMILY)?) == libc::AF_INET { Family::V4 } else { Family::V6 };
    let socket = decode_endpoint(attributes, server::ADDRESS, server::PORT, family)?;
    let protocol = Protocol::from_number(short(server::PROTOCOL)?.try_into().ok()?)?;
    let flags = u32::from_ne_bytes(*attributes.bytes(server::FLAGS)?.first_chunk()?) & !flag::HASHED;
    let persistence = number(server::TIMEOUT).filter(|_| flags & flag::PERSISTENT != 0);
    let scheduler = attributes.text(server::SCHEDULER).and_then(|name| name.parse().ok());
    let as_ours = |it: &Settings| it.flags() == flags && number(server::NETMASK) == Some(one_client(family));
    Some(ListedServer {
        address: Address { ip: socket.ip(), protocol, port: socket.port() },
        ours: flags & flag::OURS != 0,
        settings: scheduler.map(|scheduler| Settings { scheduler, persistence }).filter(as_ours),
        bytes: decode_bytes(attributes),
    })
}

fn decode_real(attributes: Attributes<'_>, family: Family) -> Option<ListedReal> {
    let number = |kind| attributes.array(kind).map(u32::from_ne_bytes);
    let plain = number(real::METHOD) == Some(NAT_METHOD) && real::THRESHOLDS.map(number) == [Some(0); 2];
    let weight = [Weight::Draining, Weight::Serving].into_iter().find(|it| number(real::WEIGHT) == Some(*it as u32));
    Some(ListedReal {
        address: decode_endpoint(attributes, real::ADDRESS, real::PORT, family)?,
        weight: weight.filter(|_| plain),
        has_connections: real::CONNECTIONS.map(number) != [Some(0); 2],
        bytes: decode_bytes(attributes),
    })
}

fn decode_bytes(attributes: Attributes<'_>) -> [u64; 2] {
    BYTES.map(|kind| attributes.nested(STATISTICS).and_then(|all| all.array(kind)).map_or(0, u64::from_ne_bytes))
}

fn decode_endpoint(attributes: Attributes<'_>, address: u16, port: u16, family: Family) -> Option<SocketAddr> {
    let octets: [u8; 16] = attributes.array(address)?;
    let ip = if family == Family::V4 { IpAddr::from(*octets.first_chunk::<4>()?) } else { octets.into() };
    Some(SocketAddr::new(ip, u16::from_be_bytes(attributes.array(port)?)))
}

fn name(address: Address) -> [DefaultNla; 4] {
    let family = if address.family() == Family::V4 { libc::AF_INET } else { libc::AF_INET6 };
    let [ip, port] = endpoint(server::ADDRESS, server::PORT, address.socket());
    [short(server::FAMILY, family as u16), short(server::PROTOCOL, address.protocol.number().into()), ip, port]
}

fn endpoint(address: u16, port: u16, socket: SocketAddr) -> [DefaultNla; 2] {
    let octets = match socket.ip() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().into(),
    };
    [DefaultNla::new(address, octets), DefaultNla::new(port, socket.port().to_be_bytes().into())]
}

fn short(kind: u16, value: u16) -> DefaultNla {
    DefaultNla::new(kind, value.to_ne_bytes().into())
}

fn number(kind: u16, value: u32) -> DefaultNla {
    DefaultNla::new(kind, value.to_ne_bytes().into())
}

fn nested(kind: u16, attributes: &[DefaultNla]) -> DefaultNla {
    let mut bytes = vec![0; attributes.buffer_len()];
    attributes.emit(&mut bytes);
    DefaultNla::new(kind | NLA_F_NESTED, bytes)
}

fn unless_gone(outcome: io::Result<()>) -> io::Result<()> {
    match outcome {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => Ok(()),
        outcome => outcome,
    }
}

struct Request {
    family_id: u16,
    command: Command,
    attributes: Vec<DefaultNla>,
}

impl NetlinkSerializable for Request {
    fn message_type(&self) -> u16 {
        self.family_id
    }

    fn buffer_len(&self) -> usize {
        HEADER + self.attributes.as_slice().buffer_len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer[..HEADER].copy_from_slice(&[self.command as u8, VERSION, 0, 0]);
        self.attributes.as_slice().emit(&mut buffer[HEADER..]);
    }
}

struct Reply(Vec<u8>);

impl NetlinkDeserializable for Reply {
    type Error = Infallible;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self(payload.get(HEADER..).unwrap_or_default().into()))
    }
}
