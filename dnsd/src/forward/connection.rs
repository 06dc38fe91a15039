//! One TCP or TLS connection to an upstream. Queries are pipelined, and replies may come in any order (RFC 7766).

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::StreamExt;
use parking_lot::Mutex;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;

use super::lookup::FLIGHT_TIME;
use crate::wire::{framing, u16_at};

/// Room for one lost SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Servers have few connections to spare, and NAT gateways forget idle ones.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Peer {
    pub address: SocketAddr,
    pub tls: Option<(ServerName<'static>, Arc<ClientConfig>)>,
}

/// The connection closes when the last clone of this is dropped.
#[derive(Clone)]
pub struct Connection {
    queries: mpsc::UnboundedSender<Vec<u8>>,
    state: Arc<Mutex<State>>,
    opened: Instant,
}

struct State {
    /// By id. A query that nobody waits for any more stays, since the server is still busy with it.
    pending: HashMap<u16, (Instant, oneshot::Sender<Vec<u8>>)>,
    /// When it was opened, or the last reply came.
    heard: Instant,
    /// When the first query since the last reply was sent.
    awaited_since: Option<Instant>,
    has_answered: bool,
    /// Why it has ended.
    end: Option<String>,
}

/// The connection ended before the reply came.
pub struct Lost {
    pub cause: String,
    pub had_answered: bool,
    pub opened: Instant,
}

impl Connection {
    /// Takes queries at once, and sends them when it is connected.
    pub fn open(peer: Peer) -> Self {
        let (queries, outgoing) = mpsc::unbounded_channel();
        let opened = Instant::now();
        let state =
            State { pending: HashMap::default(), heard: opened, awaited_since: None, has_answered: false, end: None };
        let connection = Self { queries, state: Arc::new(Mutex::new(state)), opened };
        let state = connection.state.clone();
        tokio::spawn(async move {
            let ended = run(peer, outgoing, &state).await;
            let mut state = state.lock();
            state.end = Some(ended.map_or_else(|error| error.to_string(), |()| "it closed the connection".into()));
            state.pending.clear();
        });
        connection
    }

    /// Queues the query now, under an id that is free on this connection.
    pub fn send(&self, query: &[u8]) -> impl Future<Output = Result<Vec<u8>, Lost>> + use<> {
        let (reply, replied) = oneshot::channel();
        let (mut state, now) = (self.state.lock(), Instant::now());
        state.pending.retain(|_, (sent, _)| now - *sent <= FLIGHT_TIME);
        let start: u16 = rand::random();
        let free = (0..=u16::MAX).map(|step| start.wrapping_add(step)).find(|id| !state.pending.contains_key(id));
        if let Some(id) = free.filter(|_| state.end.is_none()) {
            state.pending.insert(id, (now, reply));
            state.awaited_since.get_or_insert(now);
            // If the task is ending, it clears what is pending.
            let _ = self.queries.send(framing::frame(&[&id.to_be_bytes(), &query[2..]].concat()));
        }
        let connection = self.clone();
        async move { replied.await.map_err(|_| connection.lost()) }
    }

    /// How many queries the server has yet to answer.
    pub fn load(&self) -> usize {
        self.state.lock().pending.len()
    }

    pub fn has_ended(&self) -> bool {
        self.state.lock().end.is_some()
    }

    pub fn has_answered(&self) -> bool {
        self.state.lock().has_answered
    }

    /// When it was opened, or last brought a reply.
    pub fn heard(&self) -> Instant {
        self.state.lock().heard
    }

    /// Since when it has owed a reply and brought none.
    pub fn silent_since(&self) -> Option<Instant> {
        self.state.lock().awaited_since
    }

    fn lost(&self) -> Lost {
        let state = self.state.lock();
        let cause = state.end.clone().unwrap_or("it does not answer".into());
        Lost { cause, had_answered: state.has_answered, opened: self.opened }
    }
}

async fn run(peer: Peer, queries: mpsc::UnboundedReceiver<Vec<u8>>, state: &Mutex<State>) -> io::Result<()> {
    let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(peer.address)).await??;
    stream.set_nodelay(true)?;
    match peer.tls {
        None => converse(stream, queries, state).await,
        Some((name, config)) => {
            let stream = timeout(FLIGHT_TIME, TlsConnector::from(config).connect(name, stream)).await??;
            converse(stream, queries, state).await
        }
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite,
    mut queries: mpsc::UnboundedReceiver<Vec<u8>>,
    state: &Mutex<State>,
) -> io::Result<()> {
    let (reader, mut writer) = tokio::io::split(stream);
    let write = async {
        while let Ok(Some(query)) = timeout(IDLE_TIMEOUT, queries.recv()).await {
            timeout(FLIGHT_TIME, async { writer.write_all(&query).await.and(writer.flush().await) }).await??;
        }
        Ok(())
    };
    let read = async {
        let mut replies = framing::messages(reader, u16::MAX.into());
        while let Some(reply) = replies.next().await.transpose()? {
            let mut state = state.lock();
            if let Some((_, waiter)) = u16_at(&reply, 0).and_then(|id| state.pending.remove(&id)) {
                let now = Instant::now();
                (state.heard, state.has_answered) = (now, true);
                state.awaited_since = (!state.pending.is_empty()).then_some(now);
                let _ = waiter.send(reply.to_vec());
            }
        }
        Ok(())
    };
    // Replies that have arrived are taken before a failed write ends the connection.
    tokio::select! {
        biased;
        ended = read => ended,
        ended = write => ended,
    }
}
