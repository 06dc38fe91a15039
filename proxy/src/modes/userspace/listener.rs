//! One bound socket, and the task that serves it.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use ipnet::IpNet;
use portolan_common::model::Protocol;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::UdpSocket;
use tokio::task::JoinHandle;

use super::budget::Permit;
use super::target::Target;
use super::workers::Workers;
use super::{filter, refusal, tcp, udp};
use crate::plan::Address;

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
/// Frees the connections of clients that vanished, in under four minutes.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(120)).with_interval(Duration::from_secs(10));

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Relay,
    /// On an IPv4 address that is not local.
    RelayTransparently,
    /// On an IPv4 address that is not local. Anywhere else it is enough to have no listener.
    Refuse,
}

pub(super) struct Listener {
    pub address: Address,
    pub role: Role,
    socket: Arc<dyn AsFd + Send + Sync>,
    task: JoinHandle<()>,
    _permit: Permit,
}

impl Listener {
    pub fn open(address: Address, role: Role, target: &Arc<ArcSwap<Target>>, workers: &Workers) -> io::Result<Self> {
        let Workers { runtime, shared, .. } = workers;
        let permit = shared.budget.listener().ok_or_else(|| io::Error::from_raw_os_error(libc::EMFILE))?;
        let _context = runtime.enter();
        let (socket, task): (Arc<dyn AsFd + Send + Sync>, _) = match (role, address.socket()) {
            (Role::Refuse, SocketAddr::V4(frontend)) => {
                let socket = Arc::new(UdpSocket::from_std(refusal::open(frontend, address.protocol)?.into())?);
                (socket.clone(), runtime.spawn(refusal::serve(socket, target.clone())))
            }
            _ if address.protocol == Protocol::Tcp => {
                let socket = Arc::new(tcp::Listener::from_std(bind(address, role, &target.load())?.into())?);
                (socket.clone(), runtime.spawn(tcp::serve(socket, target.clone(), shared.clone())))
            }
            _ => {
                let socket = Arc::new(UdpSocket::from_std(bind(address, role, &target.load())?.into())?);
                (socket.clone(), runtime.spawn(udp::serve(socket, target.clone(), shared.clone())))
            }
        };
        shared.listening.insert(address);
        Ok(Self { address, role, socket, task, _permit: permit })
    }

    /// Follows a change of [`Target::admitted`].
    pub fn admit(&self, target: &Target) {
        if self.role != Role::Refuse {
            admit(self.socket.as_fd(), target);
        }
    }

    /// The address is free when this returns. Connections that were accepted go on.
    pub fn close(self, workers: &Workers) {
        self.task.abort();
        let _ = workers.runtime.block_on(self.task);
        workers.shared.listening.remove(&self.address);
    }
}

fn bind(address: Address, role: Role, target: &Target) -> io::Result<Socket> {
    let kind = if address.protocol == Protocol::Tcp { Type::STREAM } else { Type::DGRAM };
    let socket = Socket::new(Domain::for_address(address.socket()), kind.nonblocking(), None)?;
    // The route comes later, so that no client is refused meanwhile. The option serves IPv6 sockets too.
    if !address.ip.is_loopback() {
        socket.set_freebind_v4(true)?;
    }
    if role == Role::RelayTransparently {
        socket.set_ip_transparent_v4(true)?;
    }
    if target.admitted.is_some() {
        admit(socket.as_fd(), target);
    }
    if kind == Type::STREAM {
        socket.set_reuse_address(true)?;
        // Accepted sockets inherit these.
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(&KEEPALIVE)?;
    }
    socket.bind(&address.socket().into())?;
    if kind == Type::STREAM {
        socket.listen(BACKLOG)?;
    }
    Ok(socket)
}

/// Each flow is checked again when it starts, so a filter that does not fit lets nobody in.
fn admit(socket: BorrowedFd<'_>, target: &Target) {
    let socket = SockRef::from(&socket);
    let attach = |ranges: &[IpNet]| socket.attach_filter(&filter::from_sources(ranges, target.plan.family()));
    match target.admitted.as_deref().map(attach) {
        Some(Ok(())) => return,
        Some(Err(cause)) => tracing::warn!(
            "Service {}: {} resets the clients that it should drop, because its source ranges do not fit a socket \
             filter: {cause}",
            target.plan.service,
            target.frontend.address,
        ),
        None => {}
    }
    // It fails only if there is none.
    let _ = socket.detach_filter();
}
