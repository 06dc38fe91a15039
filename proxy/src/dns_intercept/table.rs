//! Sends the queries for a DNS address to our listener, for as long as this process lives.
//!
//! The table belongs to our socket. However the daemon ends, the kernel removes it, and queries go to the DNS
//! Service's endpoints like any other traffic.

use std::net::SocketAddr;

use netlink_packet_netfilter::nftables::InetHookNumber::{LocalIn, LocalOut, PreRouting};
use netlink_packet_netfilter::nftables::{NfTablesMessage, TableMessage};
use portolan_common::model::{Family, Protocol};

use crate::error::Error;
use crate::kernel::netlink::Netlink;
use crate::kernel::nftables::rule::{CT_STATE_NEW, Chain, Field, Rule};
use crate::kernel::nftables::transaction::Transaction;
use crate::kernel::nftables::{TRANSLATE_PRIORITY, open, read};

const TABLE_PREFIX: &str = "portolan_dns_";
/// After every proxy's rules, which are at -100 or before.
const AFTER_PROXIES: i32 = -98;
const BEFORE_CONNTRACK: i32 = -300;

/// One address on which DNS answers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diversion {
    /// What clients ask.
    pub address: SocketAddr,
    /// The port that we listen on at that address. It differs if a daemon of the host holds the usual one.
    pub listening_port: u16,
    /// Whether it outranks proxies. If not, we get only the queries that no proxy sends elsewhere.
    pub outranks: bool,
    /// Other ports of the address that a proxy may serve. The rest refuse, or the host's daemons would answer.
    pub other_ports: Vec<(Protocol, u16)>,
}

pub(crate) struct Interception {
    netlink: Netlink,
    families: Vec<Family>,
}

impl Interception {
    pub fn open() -> Result<Self, Error> {
        Ok(Self { netlink: open()?.0, families: Vec::new() })
    }

    pub fn set(&mut self, diversions: &[Diversion]) -> Result<(), Error> {
        // Named for the socket, since an old and a new daemon each have one while they overlap.
        let table = format!("{TABLE_PREFIX}{}", self.netlink.port());
        for family in Family::ALL {
            let wanted: Vec<_> = diversions.iter().filter(|it| Family::of(it.address.ip()) == family).collect();
            let mut transaction = Transaction::new(family, &table);
            match (self.families.contains(&family), wanted.is_empty()) {
                (false, true) => continue,
                (true, true) => transaction.delete_table(),
                (_, false) => {
                    transaction.add_table("Portolan's DNS, while it runs", true);
                    transaction.delete_all_rules();
                    transaction.add_chains(chains(family, &wanted));
                }
            }
            transaction.commit(&mut self.netlink)?;
            self.families.retain(|other| *other != family);
            self.families.extend((!wanted.is_empty()).then_some(family));
        }
        Ok(())
    }
}

/// Whether a daemon other than the one with `own` has such a table.
pub(crate) fn others_intercept(own: Option<&Interception>) -> bool {
    const NAME: u16 = 1;
    let Ok((mut netlink, _)) = open() else { return false };
    let own = own.map(|own| own.netlink.port().to_string());
    Family::ALL.into_iter().any(|family| {
        let request = NfTablesMessage::GetTable(TableMessage { attributes: Vec::new() });
        let found = read::dump(&mut netlink, family, request, |table, found: &mut bool| {
            let owner = table.text(NAME).and_then(|name| name.strip_prefix(TABLE_PREFIX));
            *found |= owner.is_some() && owner != own.as_deref();
        });
        found.unwrap_or(false)
    })
}

fn chains(family: Family, diversions: &[&Diversion]) -> Vec<Chain> {
    let [mut zone, mut divert, mut catch, mut guard] = std::array::from_fn(|_| Vec::new());
    for Diversion { address, listening_port, outranks, other_ports } in diversions {
        let to_address = Rule::new(family).within(Field::Destination, address.ip().into());
        let new = to_address.clone().any_bit(Field::CtState, CT_STATE_NEW);
        // A zone keeps a client with a fixed source port off the conntrack entry that it had before, and has again
        // after. It is numbered for our port, so that an entry which leads to another port is not used either.
        zone.extend(outranks.then(|| to_address.clone().port(Protocol::Udp, address.port()).zone(*listening_port)));
        let translate = if *outranks { &mut divert } else { &mut catch };
        for protocol in [Protocol::Udp, Protocol::Tcp] {
            // Even to the same port: the first chain that translates a flow is the last to see it.
            let listener = SocketAddr::new(address.ip(), *listening_port);
            translate.push(to_address.clone().port(protocol, address.port()).dnat_to(listener));
            guard.push(to_address.clone().port(protocol, *listening_port).accept());
        }
        guard.extend(other_ports.iter().map(|(protocol, port)| to_address.clone().port(*protocol, *port).accept()));
        guard.extend(new.refuse());
    }
    let mut chains = vec![Chain::new("guard", guard).filter(LocalIn, 0)];
    for (name, hook) in [("prerouting", PreRouting), ("output", LocalOut)] {
        chains.push(Chain::new(format!("zone_{name}"), zone.clone()).filter(hook, BEFORE_CONNTRACK));
        chains.push(Chain::new(format!("divert_{name}"), divert.clone()).nat(hook, TRANSLATE_PRIORITY - 1));
        chains.push(Chain::new(format!("catch_{name}"), catch.clone()).nat(hook, AFTER_PROXIES));
    }
    chains
}
