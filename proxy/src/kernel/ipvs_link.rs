//! The link `kube-ipvs0`. It carries no address and no packet: Calico looks for it to learn that IPVS is in use.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::net::if_::if_nametoindex;

use crate::kernel::netlink::Netlink;
use crate::kernel::routes::{KUBE_IPVS_LINK, link_addresses};

/// Tells our link from kube-proxy's.
const ALIAS: &str = "Portolan";

pub fn ensure() -> io::Result<()> {
    let mut netlink = Netlink::open(NETLINK_ROUTE)?;
    let dummy = link(Some(LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Dummy)])));
    match netlink.request(&RouteNetlinkMessage::NewLink(dummy), NLM_F_CREATE | NLM_F_EXCL) {
        Ok(()) => netlink.request(&RouteNetlinkMessage::SetLink(link(Some(LinkAttribute::IfAlias(ALIAS.into())))), 0),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        Err(error) => Err(error),
    }
}

/// Leaves a link that another program made, or has since put addresses on.
pub fn remove() -> io::Result<()> {
    let mut netlink = Netlink::open(NETLINK_ROUTE)?;
    match netlink.get(&RouteNetlinkMessage::GetLink(link(None))) {
        Ok(RouteNetlinkMessage::NewLink(found)) if found.attributes.contains(&LinkAttribute::IfAlias(ALIAS.into())) => {
            if addresses()?.is_empty() {
                delete()
            } else {
                Ok(())
            }
        }
        Err(error) if error.raw_os_error() != Some(libc::ENODEV) => Err(error),
        _ => Ok(()),
    }
}

pub fn delete() -> io::Result<()> {
    Netlink::open(NETLINK_ROUTE)?.request(&RouteNetlinkMessage::DelLink(link(None)), 0)
}

/// Those that kube-proxy has put there: one for each frontend.
pub fn addresses() -> io::Result<Vec<IpAddr>> {
    let Ok(index) = if_nametoindex(KUBE_IPVS_LINK) else { return Ok(Vec::new()) };
    let mut addresses = link_addresses(|link| link == index)?;
    addresses.retain(|address| !matches!(address, IpAddr::V6(address) if address.is_unicast_link_local()));
    Ok(addresses)
}

pub fn remove_addresses(addresses: &[IpAddr]) -> io::Result<()> {
    let (mut netlink, index) = (Netlink::open(NETLINK_ROUTE)?, if_nametoindex(KUBE_IPVS_LINK)?);
    addresses.iter().try_for_each(|address| {
        let mut message = AddressMessage::default();
        message.header.index = index;
        (message.header.family, message.header.prefix_len) =
            if address.is_ipv4() { (AddressFamily::Inet, 32) } else { (AddressFamily::Inet6, 128) };
        message.attributes.push(AddressAttribute::Local(*address));
        netlink.request(&RouteNetlinkMessage::DelAddress(message), 0)
    })
}

fn link(attribute: Option<LinkAttribute>) -> LinkMessage {
    let mut link = LinkMessage::default();
    link.attributes.push(LinkAttribute::IfName(KUBE_IPVS_LINK.into()));
    link.attributes.extend(attribute);
    link
}
