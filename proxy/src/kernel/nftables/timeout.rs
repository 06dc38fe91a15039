//! Conntrack timeout policies: the one that lets an unanswered connection attempt expire before its client repeats it,
//! and those that end the flows of DNS early.
//!
//! A policy copies every other timeout from the sysctls when it is made, and cannot be changed. So the first is named
//! for their values: other values need another policy.

use std::hash::BuildHasher;
use std::io;

use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::nftables::NfTablesMessage;
use portolan_common::model::{Family, Protocol};

use super::{TABLE, read};
use crate::kernel::netlink::{Netlink, nested};
use crate::kernel::sysctl;

/// `NFT_OBJECT_CT_TIMEOUT`
pub const OBJECT_TYPE: u32 = 7;
const PREFIX: &str = "retry_syn_";
const COPIED: [&str; 9] = [
    "syn_recv",
    "established",
    "fin_wait",
    "close_wait",
    "last_ack",
    "time_wait",
    "close",
    "max_retrans",
    "unacknowledged",
];

// From linux/netfilter/nf_tables.h.
const OBJECT_TABLE: u16 = 1;
const OBJECT_NAME: u16 = 2;

// From linux/netfilter/nfnetlink_cttimeout.h.
const TCP_SYN_SENT: u16 = 1;
const TCP_TIME_WAIT: u16 = 7;
const TCP_CLOSE: u16 = 8;
const UDP_UNREPLIED: u16 = 1;
const UDP_REPLIED: u16 = 2;

#[derive(Clone, Copy)]
pub struct Policy {
    pub protocol: Protocol,
    states: &'static [u16],
    seconds: u32,
}

impl Policy {
    /// A second is the least that the kernel takes, and what TCP waits before it first repeats a SYN.
    pub const RETRY_SYN: Self = Self { protocol: Protocol::Tcp, states: &[TCP_SYN_SENT], seconds: 1 };
    /// Longer than any query waits for its answer.
    pub const DNS: [Self; 2] = [
        Self { protocol: Protocol::Udp, states: &[UDP_UNREPLIED, UDP_REPLIED], seconds: 5 },
        Self { protocol: Protocol::Tcp, states: &[TCP_TIME_WAIT, TCP_CLOSE], seconds: 5 },
    ];
}

/// That of a [`Policy::RETRY_SYN`] which is made now.
pub fn name() -> String {
    let values = COPIED.map(|state| sysctl::read(&format!("net/netfilter/nf_conntrack_tcp_timeout_{state}")).ok());
    format!("{PREFIX}{:08x}", foldhash::quality::FixedState::default().hash_one(values) as u32)
}

/// The names of those in our table.
pub fn held(netlink: &mut Netlink, family: Family) -> io::Result<Vec<String>> {
    let request = NfTablesMessage::GetObject(vec![text(OBJECT_TABLE, TABLE)]);
    read::dump(netlink, family, request, |object, names: &mut Vec<String>| {
        names.extend(object.text(OBJECT_NAME).filter(|name| name.starts_with(PREFIX)).map(str::to_owned));
    })
}

pub(super) fn identity(table: &str, name: &str) -> Vec<DefaultNla> {
    vec![text(OBJECT_TABLE, table), text(OBJECT_NAME, name), DefaultNla::new(3, OBJECT_TYPE.to_be_bytes().into())]
}

pub(super) fn contents(family: Family, Policy { protocol, states, seconds }: Policy) -> DefaultNla {
    let timeouts: Vec<_> = states.iter().map(|state| DefaultNla::new(*state, seconds.to_be_bytes().into())).collect();
    let family = if family == Family::V4 { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 };
    let policy = [
        DefaultNla::new(1, (family as u16).to_be_bytes().into()),
        DefaultNla::new(2, vec![protocol.number()]),
        nested(3, &&timeouts[..]),
    ];
    nested(4, &&policy[..])
}

fn text(kind: u16, text: &str) -> DefaultNla {
    DefaultNla::new(kind, format!("{text}\0").into_bytes())
}
