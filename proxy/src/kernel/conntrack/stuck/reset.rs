//! Resets connections at their clients.
//!
//! A client believes only a reset with the exact sequence number, which conntrack does not tell. So the client is made
//! to send a packet, and a rule answers that. The rule's table belongs to our socket, and lasts a moment.

use std::io;
use std::time::{Duration, Instant};

use netlink_packet_netfilter::nftables::InetHookNumber::{LocalOut, PreRouting};
use portolan_common::model::{Family, Protocol};

use super::segment;
use crate::kernel::conntrack::flows::{Connection, Flows};
use crate::kernel::netlink::Netlink;
use crate::kernel::nftables::element::encode_flow;
use crate::kernel::nftables::rule::{Chain, Rule};
use crate::kernel::nftables::sets::Set;
use crate::kernel::nftables::transaction::Transaction;
use crate::kernel::nftables::{TABLE, open};

/// After conntrack, so that firewalls take the reset for a reply, and before translation.
const PRIORITY: i32 = -150;
/// For the most distant client to answer.
const PATIENCE: Duration = Duration::from_millis(900);
/// Few enough for one transaction in a user namespace.
const AT_ONCE: usize = 2048;

pub(super) struct Resets {
    connections: Vec<Connection>,
    began: Instant,
    owner: Option<Netlink>,
}

impl Resets {
    pub fn new(connections: Vec<Connection>) -> Self {
        Self { connections, began: Instant::now(), owner: None }
    }

    pub fn begin(&mut self) -> io::Result<()> {
        let owner = self.owner.insert(open().map_err(io::Error::other)?.0);
        let table = format!("{TABLE}_reset_{}", owner.port());
        for family in Family::ALL {
            let of_family = self.connections.iter().filter(|it| it.family() == family);
            for (number, some) in Vec::from_iter(of_family).chunks(AT_ONCE).enumerate() {
                let mut transaction = Transaction::new(family, &table);
                if number == 0 {
                    declare(&mut transaction);
                }
                transaction.add_keys(Set::Stuck, some.iter().map(|it| encode_flow(it.client, it.frontend)));
                transaction.commit(owner).map_err(io::Error::other)?;
            }
        }
        let challenged = self.connections.iter().map(segment::challenge_client).fold(Ok(()), Result::and);
        self.began = Instant::now();
        challenged
    }

    pub fn have_had_their_time(&self) -> bool {
        self.began.elapsed() >= PATIENCE
    }

    /// If a client has missed its reset, its next packet now goes to a live backend, which sends another.
    pub fn finish(self, flows: &mut Flows) -> io::Result<()> {
        self.connections.iter().try_for_each(|connection| flows.forget(connection))
    }
}

fn declare(transaction: &mut Transaction) {
    let reset = Rule::new(transaction.family()).protocol(Protocol::Tcp).found_in(Set::Stuck).reset();
    transaction.add_table("Portolan resets stuck connections", true);
    transaction.add_set(Set::Stuck);
    let chain = |name, hook| Chain::new(name, [reset.clone()]).filter(hook, PRIORITY);
    transaction.add_chains(vec![chain("prerouting", PreRouting), chain("output", LocalOut)]);
}
