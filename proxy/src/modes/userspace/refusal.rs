//! Refuses flows to an external IPv4 address. The kernel would, but sends nothing from an address that is not local.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;

use arc_swap::ArcSwap;
use portolan_common::model::Protocol;
use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;

use super::filter;
use super::target::Target;

const IP_HEADER: usize = 20;
const TCP_HEADER: usize = 20;
const UDP_HEADER: usize = 8;
/// The longest IPv4 and TCP headers together.
const LONGEST_HEADERS: usize = 120;

/// A raw socket, which gets a copy of each packet that opens a flow to `frontend`.
pub(super) fn open(frontend: SocketAddrV4, protocol: Protocol) -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::RAW.nonblocking(), Some(i32::from(protocol.number()).into()))?;
    socket.attach_filter(&filter::opening(frontend, protocol))?;
    socket.set_header_included_v4(true)?;
    socket.set_ip_transparent_v4(true)?;
    // Binding spares the filter all other traffic. Kernels before 5.17 do not allow it.
    let _ = socket.bind(&frontend.into());
    // What arrived before the filter did may be anyone's.
    while io::Read::read(&mut &socket, &mut [0]).is_ok() {}
    Ok(socket)
}

pub(super) async fn serve(socket: Arc<UdpSocket>, target: Arc<ArcSwap<Target>>) {
    let mut packet = [0; LONGEST_HEADERS];
    loop {
        let Ok(length) = socket.recv(&mut packet).await else { continue };
        if let Some((client, reply)) = refusal(&packet[..length])
            && target.load().admits(client.into())
        {
            // If it is lost, the client asks again.
            let _ = socket.send_to(&reply, SocketAddr::from((client, 0))).await;
        }
    }
}

/// The client, and the packet that refuses it.
fn refusal(packet: &[u8]) -> Option<(Ipv4Addr, Vec<u8>)> {
    let ip = packet.first_chunk::<IP_HEADER>()?;
    let (ip_length, protocol) = (usize::from(ip[0] & 0xf) * 4, ip[9]);
    let (client, frontend) = (&ip[12..16], &ip[16..20]);
    let (protocol, body) = if protocol == Protocol::Tcp.number() {
        let syn = packet.get(ip_length..)?.first_chunk::<TCP_HEADER>()?;
        let next = u32::from_be_bytes(*syn[4..].first_chunk()?).wrapping_add(1).to_be_bytes();
        let length_and_flags = [(TCP_HEADER as u8 / 4) << 4, 0x14];
        let mut reset = [&syn[2..4], &syn[..2], &[0; 4], &next, &length_and_flags, &[0; 6]].concat();
        let sum = checksum(&[frontend, client, &[0, protocol, 0, TCP_HEADER as u8], &reset].concat());
        reset[16..18].copy_from_slice(&sum);
        (protocol, reset)
    } else {
        let port_unreachable = [3, 3, 0, 0, 0, 0, 0, 0];
        let mut error = [&port_unreachable, packet.get(..ip_length + UDP_HEADER)?].concat();
        let sum = checksum(&error);
        error[2..4].copy_from_slice(&sum);
        (libc::IPPROTO_ICMP as u8, error)
    };
    // The kernel fills in the length, the id and the checksum.
    let header = [0x45, 0, 0, 0, 0, 0, 0, 0, 64, protocol, 0, 0];
    Some((Ipv4Addr::from(*client.first_chunk()?), [&header, frontend, client, &body].concat()))
}

/// RFC 1071, for a short and even number of bytes.
fn checksum(bytes: &[u8]) -> [u8; 2] {
    let sum: u32 = bytes.as_chunks().0.iter().map(|pair| u32::from(u16::from_be_bytes(*pair))).sum();
    let fold = |sum: u32| (sum & 0xffff) + (sum >> 16);
    (!(fold(fold(sum)) as u16)).to_be_bytes()
}
