//! The lease on DNS addresses. A daemon that hangs keeps its table, but stops renewing this, and the kernel ends it.
//!
//! A packet renews it, and not a transaction. Every transaction makes all readers of any table start again, and a
//! large one would never be read to its end. The packet goes to the listener's address and port, and so also renews the
//! table of a predecessor that stands by with the same socket, but not that of one whose socket we do not have.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use netlink_packet_netfilter::nftables::InetHookNumber::LocalOut;
use nix::sys::socket::{setsockopt, sockopt};
use parking_lot::Mutex;
use portolan_common::model::{Family, Protocol};
use socket2::{Domain, Socket, Type};

use super::table::Diversion;
use crate::kernel::nftables::rule::{Chain, Field, Rule};
use crate::kernel::nftables::sets::Set;

/// The `SO_PRIORITY` that marks the packet. It takes a capability to set it.
const MARK: u32 = 0x1ea5_e000;
/// Before conntrack and any firewall, which never see the packet.
const RENEW_PRIORITY: i32 = -1000;

/// Clones renew the same addresses.
#[derive(Clone, Default)]
pub struct Lease(Arc<Mutex<Vec<(Socket, SocketAddr)>>>);

impl Lease {
    /// How long queries are still diverted after the last renewal.
    pub const TERM: Duration = Duration::from_secs(4);

    pub fn renew(&self) {
        for (socket, address) in &*self.0.lock() {
            // It always fails, since the rules drop it.
            let _ = socket.send_to(&[], &(*address).into());
        }
    }

    /// Renews nothing any more.
    pub fn leave(&self) {
        self.0.lock().clear();
    }

    /// The sockets are kept, so that a process which has run out of descriptors keeps its lease.
    pub(super) fn cover(&self, diversions: &[Diversion]) -> io::Result<()> {
        let mut covered = self.0.lock();
        let wanted: Vec<_> = diversions.iter().map(Diversion::listener).collect();
        covered.retain(|(_, address)| wanted.contains(address));
        for address in wanted {
            if !covered.iter().any(|(_, other)| *other == address) {
                let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
                setsockopt(&socket, sockopt::Priority, &(MARK as i32))?;
                covered.push((socket, address));
            }
        }
        Ok(())
    }
}

pub(super) fn chains(family: Family, diversions: &[&Diversion]) -> [Chain; 2] {
    let marked = || {
        diversions.iter().map(|it| it.listener()).map(|listener| {
            let rule = Rule::new(family).bits(Field::Tag, u32::MAX, MARK);
            rule.within(Field::Destination, listener.ip().into()).port(Protocol::Udp, listener.port())
        })
    };
    [
        Chain::new("renew", marked().map(|rule| rule.update(Set::Lease, Set::Lease.key(), Lease::TERM)))
            .filter(LocalOut, RENEW_PRIORITY),
        Chain::new("renewed", marked().map(Rule::drop)).filter(LocalOut, RENEW_PRIORITY + 1),
    ]
}
