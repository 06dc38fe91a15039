//! Accepts connections, and finds a backend for each.

use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use portolan_common::model::Protocol;
use smallvec::SmallVec;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::budget::Permit;
use super::relay::{relay, reset_on_close};
use super::stuck;
use super::target::Target;
use super::workers::Shared;
use crate::plan::traffic::Traffic;
use crate::plan::{Address, Plan};

/// Backends that one connection tries at the most.
const ATTEMPTS: usize = 8;
/// The wait after `accept` failed for want of memory or descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(super) async fn serve(listener: Arc<TcpListener>, target: Arc<ArcSwap<Target>>, shared: Arc<Shared>) {
    loop {
        let cause = match listener.accept().await {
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
    let has_spoken = SockRef::from(&client).peek(&mut [MaybeUninit::uninit()]).is_ok_and(|length| length > 0);
    let Some((stream, backend)) = dial(&target, peer, has_spoken, &shared).await else {
        return reset_on_close(&client);
    };
    let frontend = target.load().frontend.address;
    let count = |bytes| shared.relayed.count(frontend, backend, Traffic::bytes(bytes));
    tokio::select! {
        biased;
        () = relay(&client, &stream, &shared.pipes, count) => {}
        () = stuck::wait(&stream, backend, &target, &shared) => [&client, &stream].into_iter().for_each(reset_on_close),
    }
}

/// Each attempt takes the list as it is by then, since the failures of other connections may have changed it.
async fn dial(
    current: &ArcSwap<Target>,
    client: IpAddr,
    has_spoken: bool,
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
        match connect(plan, backend, has_spoken, shared).await {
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

async fn connect(plan: &Plan, backend: SocketAddr, has_spoken: bool, shared: &Shared) -> io::Result<TcpStream> {
    shared.refuse_loop(Address { ip: backend.ip(), protocol: Protocol::Tcp, port: backend.port() })?;
    let socket = if backend.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_nodelay(true)?;
    socket.set_keepalive(true)?;
    if has_spoken {
        // The client's bytes can then carry the last step of the handshake, which saves a packet.
        SockRef::from(&socket).set_tcp_quickack(false)?;
    }
    // Backends see every connection come from the node, so no policy can tell one client from another.
    shared.count(plan, backend, |counts| &mut counts.known_tries);
    let outcome = tokio::time::timeout(shared.connect_timeout, socket.connect(backend)).await?;
    match &outcome {
        Ok(_) => shared.count(plan, backend, |counts| &mut counts.answers),
        Err(_) => shared.count(plan, backend, |counts| &mut counts.refusals),
    }
    outcome
}
