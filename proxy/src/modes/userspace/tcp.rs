//! Accepts connections, and finds a backend for each.

use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use portolan_common::model::Protocol;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::budget::Permit;
use super::relay::{relay, reset_on_close};
use super::target::Target;
use super::workers::Shared;
use crate::plan::Address;

/// Backends that one connection tries at the most.
const ATTEMPTS: usize = 8;
/// The wait after `accept` failed for want of memory or descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(super) async fn serve(listener: Arc<TcpListener>, target: Arc<ArcSwap<Target>>, shared: Arc<Shared>) {
    loop {
        let cause = match listener.accept().await {
            Ok((client, peer)) => match shared.budget.connection() {
                Some(permit) => {
                    tokio::spawn(connection(client, peer.ip(), target.load_full(), shared.clone(), permit));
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

async fn connection(client: TcpStream, peer: IpAddr, target: Arc<Target>, shared: Arc<Shared>, _permit: Permit) {
    let has_spoken = SockRef::from(&client).peek(&mut [MaybeUninit::uninit()]).is_ok_and(|length| length > 0);
    let backend = dial(&target, peer, has_spoken, &shared).await;
    // A connection may last for days, and must not keep an old list of backends in memory.
    drop(target);
    match backend {
        Some(backend) => relay(client, backend, &shared.pipes).await,
        None => reset_on_close(&client),
    }
}

async fn dial(target: &Target, client: IpAddr, has_spoken: bool, shared: &Shared) -> Option<TcpStream> {
    let (plan, backends) = (&target.plan, target.backends(client)?);
    let first = shared.affinity.choose(plan, backends, client);
    let attempts = backends.len().min(ATTEMPTS);
    // Neighbours in the list tend to share a node, and so to fail together.
    let stride = backends.len() / attempts;
    for attempt in 0..attempts {
        let backend = backends[(first + attempt * stride) % backends.len()].socket();
        match connect(backend, has_spoken, shared).await {
            Ok(stream) => {
                if attempt > 0 {
                    shared.affinity.moved(plan, client, backend);
                }
                return Some(stream);
            }
            Err(cause) if shared.failures.allows() => {
                tracing::warn!("Service {}: cannot connect to the backend {backend}: {cause}", plan.service);
            }
            Err(_) => {}
        }
    }
    None
}

async fn connect(backend: SocketAddr, has_spoken: bool, shared: &Shared) -> io::Result<TcpStream> {
    shared.refuse_loop(Address { ip: backend.ip(), protocol: Protocol::Tcp, port: backend.port() })?;
    let socket = if backend.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_nodelay(true)?;
    socket.set_keepalive(true)?;
    if has_spoken {
        // The client's bytes can then carry the last step of the handshake, which saves a packet.
        SockRef::from(&socket).set_tcp_quickack(false)?;
    }
    tokio::time::timeout(shared.connect_timeout, socket.connect(backend)).await?
}
