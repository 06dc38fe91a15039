//! The limit on TCP connections. At the limit the client that has most loses its idlest one, so it can lock nobody out.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;

#[derive(Default)]
pub struct Connections(Mutex<Open>);

#[derive(Default)]
struct Open {
    /// Each client's, in the order of their last query. Dropping a sender closes its connection.
    by_client: HashMap<IpAddr, BTreeMap<u64, oneshot::Sender<()>>>,
    count: usize,
    turns: u64,
}

impl Open {
    fn push(&mut self, client: IpAddr, connection: oneshot::Sender<()>) -> u64 {
        (self.turns, self.count) = (self.turns + 1, self.count + 1);
        self.by_client.entry(client).or_default().insert(self.turns, connection);
        self.turns
    }

    fn remove(&mut self, client: IpAddr, turn: u64) -> Option<oneshot::Sender<()>> {
        let own = self.by_client.get_mut(&client)?;
        let connection = own.remove(&turn)?;
        if own.is_empty() {
            self.by_client.remove(&client);
        }
        self.count -= 1;
        Some(connection)
    }

    fn most_expendable(&self) -> Option<(IpAddr, u64)> {
        let idlest = self.by_client.iter().filter_map(|(client, own)| Some((own.len(), *own.keys().next()?, *client)));
        idlest.min_by_key(|(count, turn, _)| (Reverse(*count), *turn)).map(|(_, turn, client)| (client, turn))
    }
}

/// One connection's place.
pub struct Seat {
    all: Arc<Connections>,
    client: IpAddr,
    turn: u64,
}

impl Connections {
    pub fn count(&self) -> usize {
        self.0.lock().count
    }

    /// Closes connections until one more fits under `limit`, and reports the client of each.
    pub fn make_room(&self, limit: usize, mut evicted: impl FnMut(IpAddr)) {
        let mut open = self.0.lock();
        while open.count >= limit
            && let Some((client, turn)) = open.most_expendable()
        {
            open.remove(client, turn);
            evicted(client);
        }
    }

    /// The future ends when the connection must close.
    pub fn seat(self: &Arc<Self>, client: IpAddr) -> (Seat, oneshot::Receiver<()>) {
        let (connection, evicted) = oneshot::channel();
        (Seat { all: self.clone(), client, turn: self.0.lock().push(client, connection) }, evicted)
    }
}

impl Seat {
    pub fn mark_active(&mut self) {
        let mut open = self.all.0.lock();
        if let Some(connection) = open.remove(self.client, self.turn) {
            self.turn = open.push(self.client, connection);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.all.0.lock().remove(self.client, self.turn);
    }
}
