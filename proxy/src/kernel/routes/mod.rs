//! `local` routes, which make the host take in packets for addresses that no link has.
//!
//! A route's link makes no difference to packets. It is loopback, unless a neighbour reads a meaning into it.

mod frontends;
mod lenient;
mod monitor;
mod rules;

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE, NetlinkDeserializable, NetlinkHeader};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteScope, RouteType};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::protocols::NETLINK_ROUTE;
use portolan_common::model::Family;

pub(crate) use self::lenient::Lenient;
use crate::kernel::netlink::Netlink;

pub(crate) use frontends::{FrontendRoutes, HostAddresses, Reach};

/// The link on which kube-proxy's IPVS mode puts the addresses of Services.
pub const KUBE_IPVS_LINK: &str = "kube-ipvs0";
/// Marks our routes and rules: `ip route show table all proto 80` lists them.
const PROTOCOL: u8 = 80;
/// Where a route's header has its protocol.
const PROTOCOL_OFFSET: usize = 5;
const LOCAL_TABLE: u32 = libc::RT_TABLE_LOCAL as u32;
/// The same in every network namespace.
pub(crate) const LOOPBACK_INDEX: u32 = 1;
const DUMP_ATTEMPTS: usize = 8;

/// Each has a metric of its own, so that several can hold one address, and each finds its routes after a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    Dns = 1,
    Userspace = 2,
    Ipvs = 3,
}

impl Owner {
    fn metric(self) -> u32 {
        8000 + self as u32
    }
}

/// One owner's routes for whole addresses.
pub(crate) struct LocalRoutes {
    netlink: Netlink,
    owner: Owner,
    /// The index of the link that new routes are put on.
    link: u32,
}

/// One of our routes, as the kernel lists it.
struct Listed {
    table: u32,
    address: IpAddr,
    link: u32,
    source: Option<IpAddr>,
}

impl LocalRoutes {
    pub fn open(owner: Owner) -> io::Result<Self> {
        Ok(Self { netlink: Netlink::open(NETLINK_ROUTE)?, owner, link: LOOPBACK_INDEX })
    }

    /// `source` is the address that clients on this host then use, and must be on one of its links. Without it, IPv4
    /// clients use `address` itself.
    pub fn add(&mut self, address: IpAddr, source: Option<IpAddr>) -> io::Result<()> {
        self.add_to(LOCAL_TABLE, address, source)
    }

    pub fn remove(&mut self, address: IpAddr) -> io::Result<()> {
        self.remove_from(LOCAL_TABLE, address)
    }

    pub fn list(&mut self) -> io::Result<Vec<IpAddr>> {
        let routes = self.list_all()?.into_iter();
        Ok(routes.filter(|route| route.table == LOCAL_TABLE).map(|route| route.address).collect())
    }

    /// Whether the kernel takes packets for `address` in, by anyone's route. It costs one look-up, unlike a list.
    pub fn is_local(&mut self, address: IpAddr) -> bool {
        self.look_up(address, RouteFlags::empty()).is_some_and(|route| route.header.kind == RouteType::Local)
    }

    /// Whether packets for `address` take the owner's route, and its source is none of `sources`. One look-up too.
    pub fn lacks_source(&mut self, address: IpAddr, sources: &[IpAddr]) -> bool {
        self.look_up(address, RouteFlags::FibMatch).is_some_and(|route| {
            let has = |attribute| route.attributes.contains(&attribute);
            has(RouteAttribute::Priority(self.owner.metric()))
                && !sources.iter().any(|&source| has(RouteAttribute::PrefSource(source.into())))
        })
    }

    fn look_up(&mut self, address: IpAddr, flags: RouteFlags) -> Option<RouteMessage> {
        let mut question = RouteMessage::default();
        question.header.address_family = address_family(Family::of(address));
        question.header.destination_prefix_length = if address.is_ipv4() { 32 } else { 128 };
        question.header.flags = flags;
        question.attributes = vec![RouteAttribute::Destination(address.into())];
        match self.netlink.get(&RouteNetlinkMessage::GetRoute(question)) {
            Ok(RouteNetlinkMessage::NewRoute(route)) => Some(route),
            _ => None,
        }
    }

    /// Puts the owner's routes on this link, those to come included. No address is without a route meanwhile.
    ///
    /// The kernel reports no deletion for a route that is replaced, so whoever follows its reports would go on seeing
    /// the address on the old link. Hence each is added, and then deleted.
    fn move_to(&mut self, link: u32) -> io::Result<()> {
        self.link = link;
        for old in self.list_all()?.into_iter().filter(|route| route.link != link) {
            // A route that is still wanted is written again afterwards, and a failure is reported then.
            let _ = self.write(old.table, old.address, old.source, NLM_F_CREATE);
            self.delete(old.table, old.address, Some(old.link))?;
        }
        Ok(())
    }

    fn add_to(&mut self, table: u32, address: IpAddr, source: Option<IpAddr>) -> io::Result<()> {
        self.write(table, address, source, NLM_F_CREATE | NLM_F_REPLACE)
    }

    fn remove_from(&mut self, table: u32, address: IpAddr) -> io::Result<()> {
        self.delete(table, address, None)
    }

    fn write(&mut self, table: u32, address: IpAddr, source: Option<IpAddr>, flags: u16) -> io::Result<()> {
        let mut route = self.route(table, address);
        route.attributes.push(RouteAttribute::Oif(self.link));
        route.attributes.extend(source.map(|source| RouteAttribute::PrefSource(source.into())));
        self.netlink.request(&RouteNetlinkMessage::NewRoute(route), flags)
    }

    /// Without a `link`, on whichever one it is.
    fn delete(&mut self, table: u32, address: IpAddr, link: Option<u32>) -> io::Result<()> {
        let mut route = self.route(table, address);
        route.attributes.extend(link.map(RouteAttribute::Oif));
        match self.netlink.request(&RouteNetlinkMessage::DelRoute(route), 0) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
            outcome => outcome,
        }
    }

    fn list_all(&mut self) -> io::Result<Vec<Listed>> {
        let metric = RouteAttribute::Priority(self.owner.metric());
        let ip = |address| match address {
            RouteAddress::Inet(ip) => Some(IpAddr::from(ip)),
            RouteAddress::Inet6(ip) => Some(IpAddr::from(ip)),
            _ => None,
        };
        dump(&mut self.netlink, &RouteNetlinkMessage::GetRoute(RouteMessage::default()), |OurRoute(route)| {
            let attributes = route.filter(|route| route.attributes.contains(&metric))?.attributes;
            let (mut table, mut address, mut link, mut source) = (None, None, LOOPBACK_INDEX, None);
            for attribute in attributes {
                match attribute {
                    RouteAttribute::Table(id) => table = Some(id),
                    RouteAttribute::Destination(found) => address = ip(found),
                    RouteAttribute::Oif(index) => link = index,
                    RouteAttribute::PrefSource(found) => source = ip(found),
                    _ => {}
                }
            }
            Some(Listed { table: table?, address: address?, link, source })
        })
    }

    fn route(&self, table: u32, address: IpAddr) -> RouteMessage {
        let mut route = RouteMessage::default();
        route.header.address_family = address_family(Family::of(address));
        route.header.destination_prefix_length = if address.is_ipv4() { 32 } else { 128 };
        route.header.protocol = PROTOCOL.into();
        route.header.scope = RouteScope::Host;
        route.header.kind = RouteType::Local;
        route.attributes = vec![
            RouteAttribute::Table(table),
            RouteAttribute::Destination(address.into()),
            RouteAttribute::Priority(self.owner.metric()),
        ];
        route
    }
}

/// Other programs' routes are not decoded: there may be very many, and one that is strange must not fail the dump.
struct OurRoute(Option<RouteMessage>);

impl NetlinkDeserializable for OurRoute {
    type Error = <RouteNetlinkMessage as NetlinkDeserializable>::Error;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, Self::Error> {
        if payload.get(PROTOCOL_OFFSET) != Some(&PROTOCOL) {
            return Ok(Self(None));
        }
        Ok(Self(match RouteNetlinkMessage::deserialize(header, payload)? {
            RouteNetlinkMessage::NewRoute(route) => Some(route),
            _ => None,
        }))
    }
}

/// The addresses on this host's links, those of loopback included. Sorted.
///
/// Those that kube-proxy's IPVS mode has put on its link are Services' and not the host's, and will be removed.
pub fn host_addresses() -> io::Result<Vec<IpAddr>> {
    Ok(LinkAddresses::of_host()?.all)
}

/// The addresses on some links. Both lists are sorted.
pub(crate) struct LinkAddresses {
    pub all: Vec<IpAddr>,
    /// Without the IPv6 addresses that are tentative, which on a link without a carrier lasts for ever. The kernel takes
    /// in no packet for those, and refuses them as a route's source.
    pub usable: Vec<IpAddr>,
}

impl LinkAddresses {
    /// The links of [`host_addresses`].
    pub fn of_host() -> io::Result<Self> {
        let kube_proxys = nix::net::if_::if_nametoindex(KUBE_IPVS_LINK).ok();
        link_addresses(|link| Some(link) != kube_proxys)
    }
}

/// The addresses on the links with these indexes.
pub(crate) fn link_addresses(wanted: impl Fn(u32) -> bool) -> io::Result<LinkAddresses> {
    let request = RouteNetlinkMessage::GetAddress(AddressMessage::default());
    let mut addresses = dump(&mut Netlink::open(NETLINK_ROUTE)?, &request, |Lenient(reply)| {
        let RouteNetlinkMessage::NewAddress(message) = reply else { return None };
        if !wanted(message.header.index) {
            return None;
        }
        // On a point-to-point link `Address` is the peer, and `Local` is ours.
        let ip = message.attributes.iter().fold(None, |found, attribute| match attribute {
            AddressAttribute::Local(ip) => Some(*ip),
            AddressAttribute::Address(ip) => found.or(Some(*ip)),
            _ => found,
        })?;
        Some((ip, message.header.flags.contains(AddressHeaderFlags::Tentative)))
    })?;
    addresses.sort_unstable();
    addresses.dedup_by_key(|(ip, _)| *ip);
    Ok(LinkAddresses {
        all: addresses.iter().map(|(ip, _)| *ip).collect(),
        usable: addresses.iter().filter(|(_, is_tentative)| !is_tentative).map(|(ip, _)| *ip).collect(),
    })
}

/// Whether it is an IPv6 link-local address, which means nothing without the name of a link.
pub(crate) fn needs_link(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

/// Starts again if the kernel's tables change meanwhile, as they do whenever a pod starts.
pub(crate) fn dump<R: NetlinkDeserializable, T>(
    netlink: &mut Netlink,
    request: &RouteNetlinkMessage,
    pick: impl Fn(R) -> Option<T>,
) -> io::Result<Vec<T>> {
    let mut attempts = 1;
    loop {
        let mut found = Vec::new();
        match netlink.dump(request, |reply| found.extend(pick(reply))) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted && attempts < DUMP_ATTEMPTS => attempts += 1,
            outcome => return outcome.map(|()| found),
        }
    }
}

fn address_family(family: Family) -> AddressFamily {
    match family {
        Family::V4 => AddressFamily::Inet,
        Family::V6 => AddressFamily::Inet6,
    }
}
