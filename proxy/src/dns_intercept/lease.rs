//! The lease on DNS addresses. A daemon that hangs keeps its table, but stops renewing this, and the kernel ends it.
//!
//! A packet renews it, and not a transaction. Every transaction makes all readers of any table start again, and a
//! large one would never be read to its end. The packet goes to the listener's address and port, and so also renews the
//! table of a predecessor that stands by with the same socket, but not that of one whose socket we do not have.

use std::collections::BTreeSet;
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
use crate::error::Error;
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

    /// Renews exactly these addresses of the family, and a new one only once `write_rules` has succeeded: without the
    /// rules, the packet would reach the listener.
    ///
    /// The sockets are kept, so that a process which has run out of descriptors keeps its lease.
    pub(super) fn cover(
        &self,
        family: Family,
        diversions: &[&Diversion],
        write_rules: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut missing: BTreeSet<_> = diversions.iter().map(|it| it.listener()).collect();
        self.0.lock().retain(|(_, address)| Family::of(address.ip()) != family || missing.remove(address));
        let open = |address| {
            let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
            setsockopt(&socket, sockopt::Priority, &(MARK as i32))?;
            Ok((socket, address))
        };
        let opened: io::Result<Vec<_>> = missing.into_iter().map(open).collect();
        let opened = opened.map_err(Error::when("cannot open a socket to renew the lease on a DNS address"))?;
        // Not under the lock: another program's transaction can hold ours up for longer than the term.
        write_rules()?;
        self.0.lock().extend(opened);
        self.renew();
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

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use portolan_lab::{Addresses, PATIENCE, sealed};

    use super::*;
    use crate::DnsAddresses;

    const ADDRESS: SocketAddr = SocketAddr::new(Addresses::CLUSTER_DNS.v4, 5300);

    /// Gives `steps` a lease, the routed address that holds it, and its diversion.
    fn assert_no_renewal_arrives(steps: fn(&Lease, &mut Option<DnsAddresses>, &[Diversion])) {
        sealed(|lab| {
            lab.gateway().enter(|| {
                let lease = Lease::default();
                let mut addresses = DnsAddresses::leased(lease.clone());
                addresses.route(&[ADDRESS.ip()], &[]).expect("a route");
                let listener = UdpSocket::bind(ADDRESS).expect("a listener");
                let diversion =
                    Diversion { address: ADDRESS, listening_port: ADDRESS.port(), outranks: true, other_ports: vec![] };
                let mut addresses = Some(addresses);
                steps(&lease, &mut addresses, &[diversion]);

                lease.renew();
                listener.send_to(b"query", ADDRESS).expect("a query");
                listener.set_read_timeout(Some(PATIENCE)).expect("a timeout");
                let mut first = [0; 16];
                let length = listener.recv(&mut first).expect("a datagram");
                assert_eq!(&first[..length], b"query");
            });
        });
    }

    #[test]
    fn no_renewal_is_sent_before_the_rules_are_written_in_lab() {
        assert_no_renewal_arrives(|lease, _, diversions| {
            let outcome = lease.cover(Family::V4, &[&diversions[0]], || {
                lease.renew();
                Err(Error::when("cannot write the rules")(io::Error::from(io::ErrorKind::Unsupported)))
            });
            assert!(outcome.is_err());
        });
    }

    #[test]
    fn no_renewal_is_sent_once_diverting_has_stopped_in_lab() {
        assert_no_renewal_arrives(|_, addresses, diversions| {
            let addresses = addresses.as_mut().expect("the addresses");
            addresses.divert(diversions).expect("the rules");
            addresses.stop_diverting();
        });
    }

    #[test]
    fn no_renewal_is_sent_once_the_addresses_are_dropped_in_lab() {
        assert_no_renewal_arrives(|_, addresses, diversions| {
            addresses.take().expect("the addresses").divert(diversions).expect("the rules");
        });
    }
}
