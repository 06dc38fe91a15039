//! The link `kube-ipvs0`. It carries no packet, and is there for Calico, which learns from it that IPVS is in use.
//!
//! IPVS mode's routes are on it. Calico takes the address of a `local` route on any other link for the host's own, and
//! then does not apply a backend's ingress policy to what IPVS forwards from that address.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::address::{AddressAttribute, AddressMessage, AddressScope};
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::net::if_::if_nametoindex;

use crate::kernel::netlink::Netlink;
use crate::kernel::routes::{KUBE_IPVS_LINK, link_addresses, needs_link};

/// Tells our link from kube-proxy's.
const ALIAS: &str = "Portolan";
/// The kernel flushes a link's IPv4 routes with its last IPv4 address. This one, which is local anyway, stays behind.
const LAST_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 80));

/// Gives its index. It is set up, since a link that is down takes no IPv6 route.
pub fn ensure() -> io::Result<u32> {
    let mut netlink = Netlink::open(NETLINK_ROUTE)?;
    let dummy = link(Some(LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Dummy)])));
    let alias = match netlink.request(&RouteNetlinkMessage::NewLink(dummy), NLM_F_CREATE | NLM_F_EXCL) {
        Ok(()) => Some(LinkAttribute::IfAlias(ALIAS.into())),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => None,
        Err(error) => return Err(error),
    };
    let mut up = link(alias);
    (up.header.flags, up.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
    netlink.request(&RouteNetlinkMessage::SetLink(up), 0)?;
    Ok(if_nametoindex(KUBE_IPVS_LINK)?)
}

/// Leaves a link that another program made, or has since put addresses on.
pub fn remove() -> io::Result<()> {
    let mut netlink = Netlink::open(NETLINK_ROUTE)?;
    let found = match netlink.get(&RouteNetlinkMessage::GetLink(link(None))) {
        Ok(RouteNetlinkMessage::NewLink(found)) => found,
        Err(error) if error.raw_os_error() != Some(libc::ENODEV) => return Err(error),
        _ => return Ok(()),
    };
    if found.attributes.contains(&LinkAttribute::IfAlias(ALIAS.into())) && addresses()?.is_empty() {
        return delete();
    }
    match remove_addresses(&[LAST_ADDRESS]) {
        Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => Ok(()),
        outcome => outcome,
    }
}

pub fn delete() -> io::Result<()> {
    Netlink::open(NETLINK_ROUTE)?.request(&RouteNetlinkMessage::DelLink(link(None)), 0)
}

/// Those that kube-proxy has put there: one for each frontend.
pub fn addresses() -> io::Result<Vec<IpAddr>> {
    let Ok(index) = if_nametoindex(KUBE_IPVS_LINK) else { return Ok(Vec::new()) };
    let mut addresses = link_addresses(|link| link == index)?.all;
    addresses.retain(|address| !needs_link(*address));
    addresses.retain(|address| *address != LAST_ADDRESS);
    Ok(addresses)
}

/// Lets the link's routes outlast the removal of all [`addresses`].
pub fn protect_routes() -> io::Result<()> {
    let mut message = address_on(if_nametoindex(KUBE_IPVS_LINK)?, LAST_ADDRESS);
    message.header.scope = AddressScope::Host;
    match Netlink::open(NETLINK_ROUTE)?.request(&RouteNetlinkMessage::NewAddress(message), NLM_F_CREATE | NLM_F_EXCL) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome,
    }
}

pub fn remove_addresses(addresses: &[IpAddr]) -> io::Result<()> {
    let (mut netlink, index) = (Netlink::open(NETLINK_ROUTE)?, if_nametoindex(KUBE_IPVS_LINK)?);
    addresses.iter().try_for_each(|it| netlink.request(&RouteNetlinkMessage::DelAddress(address_on(index, *it)), 0))
}

fn address_on(index: u32, address: IpAddr) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.index = index;
    (message.header.family, message.header.prefix_len) =
        if address.is_ipv4() { (AddressFamily::Inet, 32) } else { (AddressFamily::Inet6, 128) };
    message.attributes.push(AddressAttribute::Local(address));
    message
}

fn link(attribute: Option<LinkAttribute>) -> LinkMessage {
    let mut link = LinkMessage::default();
    link.attributes.push(LinkAttribute::IfName(KUBE_IPVS_LINK.into()));
    link.attributes.extend(attribute);
    link
}
