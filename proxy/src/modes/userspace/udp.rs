//! Relays datagrams. A session is one client's address and port, with a socket of its own to one backend.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use dashmap::DashMap;
use foldhash::fast::RandomState;
use portolan_common::model::Protocol;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::AbortHandle;

use super::relayed::Relayed;
use super::target::Target;
use super::workers::Shared;
use crate::plan::Address;
use crate::plan::traffic::Traffic;

/// How long a new session waits for evicted ones to close their sockets.
const EVICTION_WAIT: Duration = Duration::from_secs(1);

thread_local! {
    static BUFFER: RefCell<Box<[u8]>> = RefCell::new(vec![0; 1 << 16].into());
}

pub(super) struct Sessions {
    sessions: DashMap<Key, Session, RandomState>,
    room: Arc<Semaphore>,
    pub limit: usize,
    idle_timeout: Duration,
    epoch: Instant,
    listeners: AtomicU64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    /// A serial number, so that a listener inherits no session from an earlier one at its address.
    listener: u64,
    client: SocketAddr,
}

struct Session {
    flow: Arc<Flow>,
    replies: AbortHandle,
}

struct Flow {
    client: SocketAddr,
    /// Weak, so that closing the listener frees its address.
    listener: Weak<UdpSocket>,
    frontend: Address,
    backend: SocketAddr,
    socket: UdpSocket,
    /// Microseconds from [`Sessions::epoch`].
    last_used: AtomicU64,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.replies.abort();
    }
}

pub(super) async fn serve(listener: Arc<UdpSocket>, target: Arc<ArcSwap<Target>>, shared: Arc<Shared>) {
    let sessions = &shared.sessions;
    let serial = sessions.listeners.fetch_add(1, Ordering::Relaxed);
    loop {
        let received = listener.async_io(Interest::READABLE, || {
            BUFFER.with_borrow_mut(|buffer| {
                let (length, client) = listener.try_recv_from(buffer)?;
                let (key, datagram) = (Key { listener: serial, client }, &buffer[..length]);
                Ok((!sessions.forward(key, datagram, &target.load(), &shared.relayed))
                    .then(|| (key, datagram.to_vec())))
            })
        });
        let Ok(Some((key, first))) = received.await else { continue };
        let target = target.load_full();
        // Boxed, or every idle listener would carry the room for it.
        if let Err(cause) = Box::pin(begin(key, &first, &listener, &target, &shared)).await
            && shared.failures.allows()
        {
            tracing::warn!("Service {}: cannot relay a datagram: {cause}", target.plan.service);
        }
    }
}

async fn begin(
    key: Key,
    first: &[u8],
    listener: &Arc<UdpSocket>,
    target: &Target,
    shared: &Arc<Shared>,
) -> io::Result<()> {
    let (sessions, client) = (&shared.sessions, key.client);
    sessions.sessions.remove(&key);
    let Some(backends) = target.backends(client.ip()) else { return Ok(()) };
    let backend = backends[shared.affinity.choose(&target.plan, backends, client.ip())].socket();
    shared.refuse_loop(Address { ip: backend.ip(), protocol: Protocol::Udp, port: backend.port() })?;

    let permit = sessions.make_room().await.ok_or_else(|| io::Error::other("there are too many sessions"))?;
    let socket = Socket::new(Domain::for_address(backend), Type::DGRAM.nonblocking(), None)?;
    socket.connect(&backend.into())?;
    socket.send(first)?;
    let frontend = target.frontend.address;
    shared.relayed.count(frontend, backend, Traffic { bytes_sent: first.len() as u64, ..Traffic::CONNECTION });
    let flow = Arc::new(Flow {
        client,
        listener: Arc::downgrade(listener),
        frontend,
        backend,
        socket: UdpSocket::from_std(socket.into())?,
        last_used: sessions.now().into(),
        _permit: permit,
    });
    let replies = tokio::spawn(relay_replies(flow.clone(), shared.clone())).abort_handle();
    sessions.sessions.insert(key, Session { flow, replies });
    Ok(())
}

async fn relay_replies(flow: Arc<Flow>, shared: Arc<Shared>) {
    loop {
        let relayed = flow.socket.async_io(Interest::READABLE, || {
            BUFFER.with_borrow_mut(|buffer| {
                let length = flow.socket.try_recv(buffer)?;
                flow.last_used.store(shared.sessions.now(), Ordering::Relaxed);
                shared.relayed.count(flow.frontend, flow.backend, Traffic::bytes([0, length as u64]));
                if let Some(listener) = flow.listener.upgrade() {
                    // A full buffer loses the datagram, as a router's would.
                    let _ = SockRef::from(&*listener).send_to(&buffer[..length], &flow.client.into());
                }
                Ok(())
            })
        });
        // An error is about one earlier datagram.
        let _ = relayed.await;
    }
}

impl Sessions {
    pub fn new(limit: usize, idle_timeout: Duration) -> Self {
        Self {
            sessions: DashMap::default(),
            room: Arc::new(Semaphore::new(limit)),
            limit,
            idle_timeout,
            epoch: Instant::now(),
            listeners: AtomicU64::new(0),
        }
    }

    pub fn expire(&self) {
        let oldest = self.now().saturating_sub(self.idle_timeout.as_micros() as u64);
        self.sessions.retain(|_, session| session.last_used() >= oldest && session.flow.listener.strong_count() > 0);
    }

    /// `false` if the datagram needs a new session: there is none, or its backend has left or refuses.
    fn forward(&self, key: Key, datagram: &[u8], target: &Target, relayed: &Relayed) -> bool {
        let Some(session) = self.sessions.get(&key) else { return false };
        let flow = &session.flow;
        flow.last_used.store(self.now(), Ordering::Relaxed);
        target.plan.keeps(flow.backend)
            && !SockRef::from(&flow.socket)
                .send(datagram)
                .inspect(|sent| relayed.count(flow.frontend, flow.backend, Traffic::bytes([*sent as u64, 0])))
                .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    }

    /// A full table loses its idlest eighth, so that the search is paid for seldom.
    async fn make_room(&self) -> Option<OwnedSemaphorePermit> {
        if let Ok(permit) = self.room.clone().try_acquire_owned() {
            return Some(permit);
        }
        let kept = self.limit - self.limit.div_ceil(8);
        // Otherwise room has been made already, and the sockets are about to close.
        if self.sessions.len() > kept.midpoint(self.limit) {
            let mut times: Vec<_> = self.sessions.iter().map(|session| session.last_used()).collect();
            if let Some(last_evicted) = times.len().checked_sub(kept + 1) {
                let cutoff = *times.select_nth_unstable(last_evicted).1;
                self.sessions.retain(|_, session| session.last_used() > cutoff);
            }
        }
        tokio::time::timeout(EVICTION_WAIT, self.room.clone().acquire_owned()).await.ok()?.ok()
    }

    fn now(&self) -> u64 {
        self.epoch.elapsed().as_micros() as u64
    }
}

impl Session {
    fn last_used(&self) -> u64 {
        self.flow.last_used.load(Ordering::Relaxed)
    }
}
