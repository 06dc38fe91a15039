//! One query over UDP, from a random port of its own.
//!
//! It holds no buffer while it waits, hears only from the upstream, and learns at once of a closed port.

use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;

use parking_lot::Mutex;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::Interest;
use tokio::net::UdpSocket;

use crate::wire::u16_at;

/// More than we offer, because some servers send more anyway.
const MAX_DATAGRAM: usize = 4096;
/// For each IP family.
const MAX_IDLE: usize = 128;

/// Sockets that have given their port back. Opening and closing one costs more than all the rest of a query.
#[derive(Default)]
pub struct Sockets {
    /// By whether they are for IPv6.
    idle: [Mutex<Vec<UdpSocket>>; 2],
}

impl Sockets {
    /// Waits for a reply with the query's id that `read` accepts.
    pub async fn exchange<T>(
        &self,
        upstream: SocketAddr,
        query: Vec<u8>,
        read: impl Fn(Vec<u8>) -> Option<T>,
    ) -> io::Result<T> {
        let idle = &self.idle[usize::from(upstream.is_ipv6())];
        let open =
            || UdpSocket::from_std(Socket::new(Domain::for_address(upstream), Type::DGRAM.nonblocking(), None)?.into());
        let socket = idle.lock().pop().map_or_else(open, Ok)?;
        // The kernel picks a random port, and keeps clear of NodePorts.
        SockRef::from(&socket).connect(&upstream.into())?;
        SockRef::from(&socket).send(&query)?;
        let id = u16_at(&query, 0);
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
                let mut idle = idle.lock();
                if idle.len() < MAX_IDLE && release_port(&socket) {
                    idle.push(socket);
                }
                return Ok(reply);
            }
        }
    }
}

/// Whether the socket is as good as new. A datagram that had reached its old port could pass for the next reply.
fn release_port(socket: &UdpSocket) -> bool {
    let is_empty = || match socket.try_recv(&mut []) {
        Err(error) => error.kind() == ErrorKind::WouldBlock,
        Ok(_) => false,
    };
    rustix::net::connect_unspec(socket).is_ok() && is_empty()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[tokio::test]
    async fn a_socket_that_is_used_again_has_a_new_port_and_nothing_from_the_old_one() {
        for loopback in ["127.0.0.1:0", "[::1]:0"] {
            let (upstream, sockets) = (UdpSocket::bind(loopback).await.unwrap(), Sockets::default());
            let (address, mut ports) = (upstream.local_addr().unwrap(), HashSet::new());
            for round in 0..50 {
                let is_repeated = round % 5 == 0;
                let answer = async {
                    let (_, client) = upstream.recv_from(&mut [0; 16]).await.unwrap();
                    for _ in 0..=u8::from(is_repeated) {
                        SockRef::from(&upstream).send_to(&[0, 7, round], &client.into()).unwrap();
                    }
                    client.port()
                };
                let (reply, port) = tokio::join!(sockets.exchange(address, vec![0, 7], Some), answer);
                assert_eq!(reply.unwrap(), [0, 7, round]);
                assert_eq!(sockets.idle.iter().map(|it| it.lock().len()).sum::<usize>(), usize::from(!is_repeated));
                ports.insert(port);
            }
            assert!(ports.len() > 45, "{ports:?}");
        }
    }
}
