//! The one registry of the sockets that the daemon itself listens on, so that a successor can take them over.
//!
//! Binding a second socket to the port would not do: the kernel drops what is queued on the one that closes.

use std::collections::HashSet;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};

const BACKLOG: i32 = 1024;

/// Whom the IPv6 wildcard address serves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wildcard {
    BothFamilies,
    OwnFamily,
}

#[derive(Clone, Default)]
pub struct Listeners(Arc<Mutex<Registry>>);

#[derive(Default)]
struct Registry {
    in_use: Vec<Weak<Vec<Socket>>>,
    /// Open already: a predecessor's, or our own while we stand by. They are used before anything is bound.
    spare: Vec<Socket>,
}

/// Keeps sockets in the registry, and open, until it is dropped.
pub struct Entry {
    _sockets: Arc<Vec<Socket>>,
}

impl Listeners {
    pub fn tcp(&self, address: SocketAddr, wildcard: Wildcard) -> io::Result<(TcpListener, Entry)> {
        let (mut sockets, entry) = self.open(address, Type::STREAM, || {
            let socket = bind(address, Type::STREAM, wildcard, |socket| socket.set_reuse_address(true))?;
            socket.listen(BACKLOG)?;
            socket.set_nonblocking(true)?;
            Ok(vec![socket])
        })?;
        Ok((sockets.swap_remove(0), entry))
    }

    /// Several sockets on one address, among which the kernel spreads the clients.
    pub fn udp(&self, address: SocketAddr, count: usize) -> io::Result<(Vec<UdpSocket>, Entry)> {
        let one = |_| bind(address, Type::DGRAM, Wildcard::BothFamilies, |socket| socket.set_reuse_port(true));
        self.open(address, Type::DGRAM, || (0..count).map(one).collect())
    }

    /// Where the UDP sockets in use are bound.
    pub fn udp_addresses(&self) -> Vec<SocketAddr> {
        let in_use: Vec<_> = self.0.lock().in_use.iter().filter_map(Weak::upgrade).collect();
        let udp =
            in_use.iter().filter_map(|sockets| sockets.first()).filter(|it| it.r#type().ok() == Some(Type::DGRAM));
        udp.filter_map(|socket| socket.local_addr().ok()?.as_socket()).collect()
    }

    /// Makes every socket stay open when its part stops, and gives a copy of each, whether it is in use or spare.
    pub fn keep_all(&self) -> io::Result<Vec<OwnedFd>> {
        let Registry { in_use, spare } = &mut *self.0.lock();
        let inode = |socket: &Socket| Ok(nix::sys::stat::fstat(socket)?.st_ino);
        let kept: HashSet<_> = spare.iter().map(inode).collect::<io::Result<_>>()?;
        for socket in in_use.iter().filter_map(Weak::upgrade).collect::<Vec<_>>().iter().flat_map(|all| &**all) {
            if !kept.contains(&inode(socket)?) {
                spare.push(socket.try_clone()?);
            }
        }
        spare.iter().map(|socket| Ok(socket.try_clone()?.into())).collect()
    }

    #[cfg(test)]
    pub fn count(&self) -> usize {
        let registry = self.0.lock();
        registry.spare.len() + registry.in_use.iter().filter(|entry| entry.strong_count() > 0).count()
    }

    pub fn set_spare(&self, sockets: Vec<OwnedFd>) {
        self.0.lock().spare = sockets.into_iter().map(Socket::from).collect();
    }

    fn open<T: From<Socket>>(
        &self,
        address: SocketAddr,
        kind: Type,
        bind: impl FnOnce() -> io::Result<Vec<Socket>>,
    ) -> io::Result<(Vec<T>, Entry)> {
        let registry = &mut *self.0.lock();
        let fits = |socket: &mut Socket| {
            let bound = socket.local_addr().ok().and_then(|bound| bound.as_socket());
            // Without IPv6, the wildcard of both families was bound as IPv4's.
            let same = |bound: SocketAddr| bound == address || (bound == without_ipv6(address) && !has_ipv6());
            bound.is_some_and(same) && socket.r#type().is_ok_and(|found| found == kind)
        };
        let spare: Vec<_> = registry.spare.extract_if(.., fits).collect();
        let sockets = Arc::new(if spare.is_empty() { bind()? } else { spare });
        registry.in_use.retain(|entry| entry.strong_count() > 0);
        registry.in_use.push(Arc::downgrade(&sockets));
        let copies = sockets.iter().map(|socket| Ok(socket.try_clone()?.into())).collect::<io::Result<_>>()?;
        Ok((copies, Entry { _sockets: sockets }))
    }
}

fn has_ipv6() -> bool {
    !Socket::new(Domain::IPV6, Type::DGRAM, None).is_err_and(|error| error.raw_os_error() == Some(libc::EAFNOSUPPORT))
}

fn without_ipv6(address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() { (Ipv4Addr::UNSPECIFIED, address.port()).into() } else { address }
}

/// The address need not be local yet, so that a listener is in place before the route that draws traffic to it.
fn bind(
    address: SocketAddr,
    kind: Type,
    wildcard: Wildcard,
    prepare: fn(&Socket) -> io::Result<()>,
) -> io::Result<Socket> {
    let both = wildcard == Wildcard::BothFamilies && address.is_ipv6() && address.ip().is_unspecified();
    let address = if both && !has_ipv6() { without_ipv6(address) } else { address };
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    prepare(&socket)?;
    if address.is_ipv6() {
        socket.set_only_v6(!both)?;
        socket.set_freebind_v6(true)?;
    } else {
        socket.set_freebind_v4(true)?;
    }
    socket.bind(&address.into())?;
    Ok(socket)
}
