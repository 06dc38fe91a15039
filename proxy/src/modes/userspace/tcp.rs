//! Accepts connections, and finds a backend for each.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use portolan_common::model::Protocol;
use smallvec::SmallVec;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::budget::Permit;
use super::relay::{Opening, relay, reset_on_close};
use super::stuck;
use super::target::Target;
use super::workers::Shared;
use crate::plan::traffic::Traffic;
use crate::plan::{Address, Plan};

/// Backends that one connection tries at the most.
const ATTEMPTS: usize = 8;
/// The wait after `accept` failed for want of memory or descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// A listening socket. tokio's own type for one cannot be told that its queue is empty, and this one can.
pub(super) type Listener = TcpStream;

/// An `accept` that finds nobody has made a socket first, so `poll` is the cheaper way to learn that.
async fn accept(listener: &Listener) -> io::Result<(TcpStream, SocketAddr)> {
    let accept = || SockRef::from(listener).accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
    let (client, peer) = listener.async_io(Interest::READABLE, accept).await?;
    let _ = listener.try_io(Interest::READABLE, || {
        match poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) {
            Ok(0) => Err(io::ErrorKind::WouldBlock.into()),
            _ => Ok(()),
        }
    });
    Ok((TcpStream::from_std(client.into())?, peer.as_socket().ok_or(io::ErrorKind::ConnectionAborted)?))
}

pub(super) async fn serve(listener: Arc<Listener>, target: Arc<ArcSwap<Target>>, shared: Arc<Shared>) {
    loop {
        let cause = match accept(&listener).await {
            Ok((client, peer)) => match shared.budget.connection() {
                Some(permit) => {
                    tokio::spawn(connection(client, peer.ip(), target.clone(), shared.clone(), permit));
                    continue;
                }
                None => {
                    shared.turned_away.insert(target.load().plan.service.clone(), Instant::now());
                    reset_on_close(&client);
                    "too many are open: raise proxy.userspace.maxConnections, or the limit on open files".into()
                }
            },
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
            Err(error) => {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                error.to_string()
            }
        };
        if shared.overload.allows() {
            tracing::warn!("Service {}: cannot take a connection: {cause}", target.load().plan.service);
        }
    }
}

async fn connection(
    client: TcpStream,
    peer: IpAddr,
    target: Arc<ArcSwap<Target>>,
    shared: Arc<Shared>,
    _permit: Permit,
) {
    let Ok(mut opening) = Opening::read(&client) else { return };
    let Some((stream, backend)) = dial(&target, peer, &mut opening, &shared).await else {
        return reset_on_close(&client);
    };
    let frontend = target.load().frontend.address;
    let count = |bytes| shared.relayed.count(frontend, backend, Traffic::bytes(bytes));
    tokio::select! {
        biased;
        () = relay(&client, &stream, opening, &shared.pipes, count) => {}
        () = stuck::wait(&stream, backend, &target, &shared) => [&client, &stream].into_iter().for_each(reset_on_close),
    }
}

/// Each attempt takes the list as it is by then, since the failures of other connections may have changed it.
async fn dial(
    current: &ArcSwap<Target>,
    client: IpAddr,
    opening: &mut Opening,
    shared: &Shared,
) -> Option<(TcpStream, SocketAddr)> {
    let (mut first, mut failed) = (None, SmallVec::<[SocketAddr; 1]>::new());
    let mut has_changed = false;
    while failed.len() < ATTEMPTS {
        let target = current.load_full();
        let (plan, backends) = (&target.plan, target.backends(client)?);
        let first = *first.get_or_insert_with(|| shared.affinity.choose(plan, backends, client));
        let attempts = backends.len().min(ATTEMPTS);
        // Neighbours in the list tend to share a node, and so to fail together.
        let stride = backends.len() / attempts;
        let mut in_turn = (0..attempts).map(|attempt| backends[(first + attempt * stride) % backends.len()].socket());
        // A backend that has come back meanwhile can have put its stand-ins out of the list.
        let again = has_changed.then(|| backends[first % backends.len()].socket());
        let backend = in_turn.find(|backend| !failed.contains(backend)).or(again)?;
        shared.relayed.count(target.frontend.address, backend, Traffic::CONNECTION);
        match connect(plan, backend, opening, shared).await {
            Ok(stream) => {
                if !failed.is_empty() {
                    shared.affinity.moved(plan, client, backend);
                }
                return Some((stream, backend));
            }
            Err(cause) if shared.failures.allows() => {
                tracing::warn!("Service {}: cannot connect to the backend {backend}: {cause}", plan.service);
            }
            Err(_) => {}
        }
        shared.relayed.count(target.frontend.address, backend, Traffic::FAILURE);
        failed.push(backend);
        has_changed = !Arc::ptr_eq(&target, &current.load());
    }
    None
}

async fn connect(plan: &Plan, backend: SocketAddr, opening: &mut Opening, shared: &Shared) -> io::Result<TcpStream> {
    shared.refuse_loop(Address { ip: backend.ip(), protocol: Protocol::Tcp, port: backend.port() })?;
    let socket = Socket::new(Domain::for_address(backend), Type::STREAM.nonblocking(), None)?;
    if !opening.bytes.is_empty() {
        // The client's bytes can then carry the last step of the handshake, which saves a packet.
        socket.set_tcp_quickack(false)?;
    }
    // Backends see every connection come from the node, so no policy can tell one client from another.
    shared.count(plan, backend, |counts| &mut counts.known_tries);
    let outcome = tokio::time::timeout(shared.connect_timeout, handshake(socket, backend, opening)).await?;
    match &outcome {
        Ok(_) => shared.count(plan, backend, |counts| &mut counts.answers),
        Err(_) => shared.count(plan, backend, |counts| &mut counts.refusals),
    }
    outcome
}

/// A socket takes no bytes until it is connected, so sending the opening also tells how the handshake went. After an
/// error, none of it has left.
async fn handshake(socket: Socket, backend: SocketAddr, opening: &mut Opening) -> io::Result<TcpStream> {
    match socket.connect(&backend.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
        _ => {}
    }
    let stream = TcpStream::from_std(socket.into())?;
    if opening.bytes.is_empty() {
        stream.writable().await?;
        return stream.take_error()?.map_or(Ok(stream), Err);
    }
    let send = || SockRef::from(&stream).send(&opening.bytes);
    opening.sent = match send() {
        // Only a backend on this node has answered by now.
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => stream.async_io(Interest::WRITABLE, send).await?,
        sent => sent?,
    };
    Ok(stream)
}
