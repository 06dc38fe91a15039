//! The TCP or TLS connections to one upstream.
//!
//! Many servers answer a connection's queries one at a time, so a query takes an idle connection or opens one. Only
//! at the limit does it queue behind others.

use std::io;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::select_ok;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::connection::{Connection, Lost, Peer};

/// Below the 20 that dnsmasq serves at once.
const MAX_CONNECTIONS: usize = 16;
/// A connection that owes a reply and brings none for this long may be dead, and takes no more queries.
const SILENCE: Duration = Duration::from_secs(1);
/// How many connections may end without a single reply, before a query fails.
const MAX_FAILURES: usize = 3;

pub struct Pool {
    peer: Peer,
    connections: Mutex<Vec<Connection>>,
}

impl Pool {
    pub fn new(peer: Peer) -> Self {
        Self { peer, connections: Mutex::default() }
    }

    /// The reply with the query's id. The caller limits the time.
    pub async fn exchange(&self, query: &[u8]) -> io::Result<Vec<u8>> {
        let (mut failures, mut last_failure) = (0, None);
        loop {
            match self.attempt(query, failures > 0).await {
                Ok(reply) => return Ok(reply),
                // Servers close a connection when it idles, or after so many queries.
                Err(Lost { had_answered: true, .. }) => {}
                // Connections that were open together count once, since a server at its limit may have taken any one.
                Err(Lost { opened, .. }) if last_failure.is_some_and(|last| opened < last) => {}
                Err(_) if failures + 1 < MAX_FAILURES => {
                    failures += 1;
                    last_failure = Some(Instant::now());
                }
                Err(Lost { cause, .. }) => return Err(io::Error::other(cause)),
            }
        }
    }

    /// If the connection falls silent, another one is tried as well. The first may only be slow.
    async fn attempt(&self, query: &[u8], prefer_proven: bool) -> Result<Vec<u8>, Lost> {
        let connection = self.choose(prefer_proven);
        let mut first = pin!(connection.send(query));
        while !is_silent(&connection) {
            let left = connection.silent_since().map_or(SILENCE, |since| SILENCE.saturating_sub(since.elapsed()));
            if let Ok(outcome) = timeout(left, &mut first).await {
                return outcome;
            }
        }
        let second = pin!(self.choose(prefer_proven).send(query));
        select_ok([first, second]).await.map(|(reply, _)| reply)
    }

    /// With `prefer_proven`, the server may be refusing further connections, so a busy one will do, or the oldest.
    fn choose(&self, prefer_proven: bool) -> Connection {
        let mut all = self.connections.lock();
        // What cut one connection off has most likely cut off all that have not been heard from since.
        let cut: Option<Instant> = all.iter().filter(|it| is_silent(it)).filter_map(Connection::silent_since).max();
        all.retain(|it| !it.has_ended() && !is_silent(it) && cut.is_none_or(|cut| it.heard() > cut));

        let answering = all.iter().filter(|it| it.has_answered()).min_by_key(|it| it.load());
        let proven = answering.or(all.first()).filter(|_| prefer_proven);
        let freest = all.iter().min_by_key(|it| it.load()).filter(|it| it.load() == 0 || all.len() >= MAX_CONNECTIONS);
        proven.or(freest).cloned().unwrap_or_else(|| {
            let new = Connection::open(self.peer.clone());
            all.push(new.clone());
            new
        })
    }
}

fn is_silent(connection: &Connection) -> bool {
    connection.silent_since().is_some_and(|since| since.elapsed() >= SILENCE)
}
