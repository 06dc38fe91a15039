//! The node's links, with their addresses and their place on a bridge.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;

use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{InfoBridgePort, InfoKind, InfoPortData, LinkAttribute, LinkInfo, LinkMessage};
use netlink_sys::protocols::NETLINK_ROUTE;

use crate::kernel::netlink::Netlink;
use crate::kernel::routes::{KUBE_IPVS_LINK, Lenient, dump};

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// Empty for `kube-ipvs0`, whose addresses are Services' and not the host's.
    pub addresses: Vec<IpAddr>,
    pub is_veth: bool,
    pub is_promiscuous: bool,
    /// The index of the bridge, or the like, of which it is a port.
    pub controller: Option<u32>,
    /// Whether that bridge sends a frame back out of the port that it came in by.
    pub hairpin: bool,
}

pub fn links() -> io::Result<Vec<Link>> {
    let mut netlink = Netlink::open(NETLINK_ROUTE)?;
    let mut addresses = HashMap::<_, Vec<_>>::new();
    for (link, address) in dump(&mut netlink, &RouteNetlinkMessage::GetAddress(AddressMessage::default()), address)? {
        addresses.entry(link).or_default().push(address);
    }
    let mut links = dump(&mut netlink, &RouteNetlinkMessage::GetLink(LinkMessage::default()), link)?;
    for link in links.iter_mut().filter(|link| link.name != KUBE_IPVS_LINK) {
        link.addresses = addresses.remove(&link.index).unwrap_or_default();
    }
    Ok(links)
}

fn address(Lenient(reply): Lenient) -> Option<(u32, IpAddr)> {
    let RouteNetlinkMessage::NewAddress(message) = reply else { return None };
    // On a point-to-point link `Address` is the peer, and `Local` is ours.
    let address = message.attributes.iter().fold(None, |found, attribute| match attribute {
        AddressAttribute::Local(ip) => Some(*ip),
        AddressAttribute::Address(ip) => found.or(Some(*ip)),
        _ => found,
    });
    Some((message.header.index, address?))
}

fn link(Lenient(reply): Lenient) -> Option<Link> {
    let RouteNetlinkMessage::NewLink(message) = reply else { return None };
    let mut link = Link { index: message.header.index, ..Link::default() };
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Promiscuity(count) => link.is_promiscuous = count > 0,
            LinkAttribute::Controller(index) => link.controller = Some(index),
            LinkAttribute::LinkInfo(info) => {
                link.is_veth = info.contains(&LinkInfo::Kind(InfoKind::Veth));
                link.hairpin = info.iter().any(|it| {
                    matches!(it, LinkInfo::PortData(InfoPortData::BridgePort(port))
                        if port.contains(&InfoBridgePort::HairpinMode(true)))
                });
            }
            _ => {}
        }
    }
    Some(link)
}
