//! The main routing table, with the links that its routes use.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteType};
use netlink_sys::protocols::NETLINK_ROUTE;

use crate::kernel::netlink::Netlink;
use crate::kernel::routes::{Lenient, dump};

/// A unicast route other than the default one.
#[derive(Clone, Debug)]
pub struct Route {
    pub destination: IpNet,
    pub link: String,
    pub on_bridge: bool,
    pub has_gateway: bool,
}

pub fn routes() -> io::Result<Vec<Route>> {
    let mut netlink = Netlink::open(NETLINK_ROUTE)?;
    let links = dump(&mut netlink, &RouteNetlinkMessage::GetLink(LinkMessage::default()), |Lenient(reply)| {
        let RouteNetlinkMessage::NewLink(link) = reply else { return None };
        let (mut name, mut is_bridge) = (String::new(), false);
        for attribute in link.attributes {
            match attribute {
                LinkAttribute::IfName(found) => name = found,
                LinkAttribute::LinkInfo(info) => is_bridge = info.contains(&LinkInfo::Kind(InfoKind::Bridge)),
                _ => {}
            }
        }
        Some((link.header.index, (name, is_bridge)))
    })?;
    let links: HashMap<_, _> = links.into_iter().collect();
    dump(&mut netlink, &RouteNetlinkMessage::GetRoute(RouteMessage::default()), |reply| {
        let RouteNetlinkMessage::NewRoute(route) = reply else { return None };
        if route.header.table != RouteHeader::RT_TABLE_MAIN || route.header.kind != RouteType::Unicast {
            return None;
        }
        let (mut address, mut link, mut has_gateway) = (None::<IpAddr>, None, false);
        for attribute in route.attributes {
            match attribute {
                RouteAttribute::Destination(RouteAddress::Inet(ip)) => address = Some(ip.into()),
                RouteAttribute::Destination(RouteAddress::Inet6(ip)) => address = Some(ip.into()),
                RouteAttribute::Oif(index) => link = links.get(&index),
                RouteAttribute::Gateway(_) | RouteAttribute::Via(_) => has_gateway = true,
                _ => {}
            }
        }
        let (link, on_bridge) = link?.clone();
        let destination = IpNet::new(address?, route.header.destination_prefix_length).ok()?;
        Some(Route { destination, link, on_bridge, has_gateway })
    })
}
