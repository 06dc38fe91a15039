//! Makes one end of a connection speak, with a segment that is sent in the name of the other.
//!
//! TCP answers a SYN within an established connection with an acknowledgement, and changes nothing (RFC 5961).
//! Conntrack lets such a segment pass and translates it, but does not renew the entry for it.

use std::io;
use std::net::SocketAddr;

use etherparse::PacketBuilder;
use socket2::{Domain, Socket, Type};

use crate::kernel::conntrack::flows::Connection;

const HOP_LIMIT: u8 = 64;

pub(super) fn challenge_backend(connection: &Connection) -> io::Result<()> {
    send_syn(connection.client, connection.frontend, false)
}

/// From this side, conntrack takes a SYN only with the ACK flag.
pub(super) fn challenge_client(connection: &Connection) -> io::Result<()> {
    send_syn(connection.backend, connection.seen_as, true)
}

/// Fails if no segment could be sent for this connection, so that the want of an answer would prove nothing.
pub(super) fn check(connection: &Connection) -> io::Result<()> {
    open(connection.frontend).map(drop)
}

fn open(to: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(to), Type::RAW.nonblocking(), Some(libc::IPPROTO_RAW.into()))
        .map_err(|cause| io::Error::new(cause.kind(), format!("it needs a raw socket, and so NET_RAW: {cause}")))
}

fn send_syn(from: SocketAddr, to: SocketAddr, with_ack: bool) -> io::Result<()> {
    let ip = match (from, to) {
        (SocketAddr::V4(from), SocketAddr::V4(to)) => {
            PacketBuilder::ipv4(from.ip().octets(), to.ip().octets(), HOP_LIMIT)
        }
        (SocketAddr::V6(from), SocketAddr::V6(to)) => {
            PacketBuilder::ipv6(from.ip().octets(), to.ip().octets(), HOP_LIMIT)
        }
        _ => return Ok(()),
    };
    let syn = ip.tcp(from.port(), to.port(), rand::random(), u16::MAX).syn();
    let mut packet = Vec::new();
    if with_ack { syn.ack(rand::random()) } else { syn }.write(&mut packet, &[]).map_err(io::Error::other)?;

    let socket = open(to)?;
    // No route, or a firewall that drops it, is one more way of getting no answer.
    let _ = socket.send_to(&packet, &SocketAddr::new(to.ip(), 0).into());
    Ok(())
}
