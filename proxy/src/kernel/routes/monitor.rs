//! Notices when another program deletes one of our routes or rules, from the kernel's own reports.

use std::io;
use std::os::fd::AsFd;

use libc::{BPF_ABS, BPF_B, BPF_H, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, RTM_DELROUTE, RTM_DELRULE};
use netlink_packet_core::NetlinkDeserializable;
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::route::RouteAttribute;
use netlink_sys::protocols::NETLINK_ROUTE;
use socket2::{SockFilter, SockRef};

use super::rules::PortRule;
use super::{LocalRoutes, Owner, PROTOCOL, PROTOCOL_OFFSET};
use crate::kernel::{Drift, netlink};

/// Far more than a report takes.
const DATAGRAM: usize = 8 << 10;

pub(super) struct Monitor {
    socket: netlink_sys::Socket,
    owner: Owner,
}

impl Monitor {
    /// The kernel drops the reports of what `routes` does itself, and of all other programs' routes.
    pub fn start(routes: &LocalRoutes) -> io::Result<Self> {
        const TYPE_OFFSET: u32 = 4;
        const PORT_OFFSET: u32 = 12;
        const HEADER: u32 = 16;
        let op = |code: u32, operand| SockFilter::new(code as u16, 0, 0, operand);
        let skip = |value, if_equal, if_not| SockFilter::new((BPF_JMP | BPF_JEQ) as u16, if_equal, if_not, value);
        let mut socket = netlink_sys::Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        // A filter reads numbers as big-endian.
        SockRef::from(&socket.as_fd()).attach_filter(&[
            op(BPF_LD | BPF_ABS, PORT_OFFSET),
            skip(routes.netlink.port().to_be(), 6, 0),
            op(BPF_LD | BPF_H | BPF_ABS, TYPE_OFFSET),
            skip(RTM_DELRULE.to_be().into(), 3, 0),
            skip(RTM_DELROUTE.to_be().into(), 0, 3),
            op(BPF_LD | BPF_B | BPF_ABS, HEADER + PROTOCOL_OFFSET as u32),
            skip(PROTOCOL.into(), 0, 1),
            op(BPF_RET, u32::MAX),
            op(BPF_RET, 0),
        ])?;
        for group in
            [libc::RTNLGRP_IPV4_ROUTE, libc::RTNLGRP_IPV6_ROUTE, libc::RTNLGRP_IPV4_RULE, libc::RTNLGRP_IPV6_RULE]
        {
            socket.add_membership(group)?;
        }
        Ok(Self { socket, owner: routes.owner })
    }

    /// What has happened since the last call.
    pub fn drift(&mut self) -> Drift {
        let (mut drift, mut datagram) = (Drift::None, [0; DATAGRAM]);
        loop {
            match self.socket.recv(&mut &mut datagram[..], 0) {
                Ok(length) => {
                    let reports = netlink::messages(&datagram[..length.min(DATAGRAM)]);
                    let mut reports =
                        reports.flat_map(|(header, body)| RouteNetlinkMessage::deserialize(&header, body));
                    if reports.any(|report| self.is_ours(&report)) {
                        drift = Drift::Seen;
                    }
                }
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => drift = drift.max(Drift::Possible),
                Err(_) => return drift,
            }
        }
    }

    fn is_ours(&self, report: &RouteNetlinkMessage) -> bool {
        match report {
            RouteNetlinkMessage::DelRoute(route) => {
                route.attributes.contains(&RouteAttribute::Priority(self.owner.metric()))
            }
            RouteNetlinkMessage::DelRule(rule) => PortRule::decode(rule, self.owner).is_some(),
            _ => false,
        }
    }
}
