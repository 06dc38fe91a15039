//! One query over UDP, from a socket of its own.
//!
//! It holds no buffer while it waits, hears only from the upstream, and learns at once of a closed port.

use std::io::{self, Read};
use std::net::SocketAddr;

use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::Interest;
use tokio::net::UdpSocket;

use crate::wire::u16_at;

/// More than we offer, because some servers send more anyway.
const MAX_DATAGRAM: usize = 4096;

/// Waits for a reply with the query's id that `read` accepts.
pub async fn exchange<T>(upstream: SocketAddr, query: Vec<u8>, read: impl Fn(Vec<u8>) -> Option<T>) -> io::Result<T> {
    let socket = Socket::new(Domain::for_address(upstream), Type::DGRAM.nonblocking(), None)?;
    // The kernel picks a random port, and keeps clear of NodePorts.
    socket.connect(&upstream.into())?;
    socket.send(&query)?;
    let (socket, id) = (UdpSocket::from_std(socket.into())?, u16_at(&query, 0));
    drop(query);

    let receive = || {
        let mut buffer = [0; MAX_DATAGRAM];
        let len = (&*SockRef::from(&socket)).read(&mut buffer)?;
        Ok(buffer[..len].to_vec())
    };
    loop {
        let reply = socket.async_io(Interest::READABLE | Interest::ERROR, receive).await?;
        if u16_at(&reply, 0) == id
            && let Some(reply) = read(reply)
        {
            return Ok(reply);
        }
    }
}
