//! Notices when another program changes our table, from the kernel's own reports.

use std::io;
use std::os::fd::AsFd;

use foldhash::HashSet;
use netlink_packet_netfilter::nftables::{GenMessage, NfTablesMessage};
use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::sys::socket::{setsockopt, sockopt};
use portolan_common::model::Family;
use socket2::{SockFilter, SockRef};

use super::element::Key;
use super::transaction::COMMITS;
use super::{TABLE, read};
use crate::kernel::Drift;
use crate::kernel::netlink::{self, Attributes, Netlink, RawNetfilter, netfilter_message};

/// Room for some 50,000 reports between two looks. It takes memory only while they wait.
const BUFFER: usize = 8 << 20;
const DATAGRAM: usize = 32 << 10;
/// Each is looked up alone. For more, the whole table is read.
const MAX_DAMAGED: usize = 4096;

pub struct Monitor {
    socket: netlink_sys::Socket,
    datagram: Vec<u8>,
    damage: Damage,
}

/// What other programs have changed in our tables.
pub enum Damage {
    /// These, and nothing else.
    Elements(HashSet<(Family, Key)>),
    Anything,
}

impl Default for Damage {
    fn default() -> Self {
        Self::Elements(HashSet::default())
    }
}

impl Damage {
    fn add(&mut self, message_type: u16, report: &[u8]) {
        let Self::Elements(known) = self else { return };
        let is_of_elements =
            matches!(i32::from(message_type & 0xff), libc::NFT_MSG_NEWSETELEM | libc::NFT_MSG_DELSETELEM);
        let family = match report.first().copied().map(i32::from) {
            Some(libc::NFPROTO_IPV4) => Some(Family::V4),
            Some(libc::NFPROTO_IPV6) => Some(Family::V6),
            _ => None,
        };
        let family = family.filter(|_| is_of_elements && known.len() < MAX_DAMAGED);
        match family.and_then(|family| Some((family, read::reported_keys(family, Attributes::of(report))?))) {
            Some((family, keys)) => known.extend(keys.into_iter().map(|key| (family, key))),
            None => *self = Self::Anything,
        }
    }
}

impl Monitor {
    /// `own_port` is that of the socket that we write with. The kernel drops the reports of those writes.
    pub fn start(own_port: u32) -> io::Result<Self> {
        const LOAD_WORD: u16 = 0x20;
        const JUMP_IF_EQUAL: u16 = 0x15;
        const RETURN: u16 = 0x06;
        const PORT_OFFSET: u32 = 12;
        let mut socket = netlink_sys::Socket::new(NETLINK_NETFILTER)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        setsockopt(&socket, sockopt::RcvBufForce, &BUFFER)
            .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &BUFFER))?;
        SockRef::from(&socket.as_fd()).attach_filter(&[
            SockFilter::new(LOAD_WORD, 0, 0, PORT_OFFSET),
            // A filter reads words as big-endian.
            SockFilter::new(JUMP_IF_EQUAL, 0, 1, own_port.to_be()),
            SockFilter::new(RETURN, 0, 0, 0),
            SockFilter::new(RETURN, 0, 0, u32::MAX),
        ])?;
        socket.add_membership(libc::NFNLGRP_NFTABLES as u32)?;
        Ok(Self { socket, datagram: vec![0; DATAGRAM], damage: Damage::default() })
    }

    /// What has happened since the last call.
    pub fn drift(&mut self) -> Drift {
        // In every kind of report but that of a new generation, this attribute names the table.
        const TABLE_NAME: u16 = 1;
        let mut drift = Drift::None;
        loop {
            match self.socket.recv(&mut &mut self.datagram[..], 0) {
                Ok(length) => {
                    for (header, payload) in netlink::messages(&self.datagram[..length.min(DATAGRAM)]) {
                        if Attributes::of(payload).text(TABLE_NAME) == Some(TABLE) {
                            drift = Drift::Seen;
                            self.damage.add(header.message_type, payload);
                        }
                    }
                }
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                    (drift, self.damage) = (drift.max(Drift::Possible), Damage::Anything);
                }
                Err(_) => return drift,
            }
        }
    }

    /// All that [`Self::drift`] has met since the last call.
    pub fn take_damage(&mut self) -> Damage {
        std::mem::take(&mut self.damage)
    }
}

/// The number of commits so far by other processes, to any table.
pub fn foreign_commits(netlink: &mut Netlink) -> Option<u32> {
    let own = COMMITS.lock();
    Some(commits(netlink)?.wrapping_sub(*own))
}

/// The same by any process.
pub fn commits(netlink: &mut Netlink) -> Option<u32> {
    const ID: u16 = 1;
    let request = netfilter_message(None, NfTablesMessage::GetGen(GenMessage { attributes: Vec::new() }));
    netlink.get::<RawNetfilter>(&request).ok()?.attributes().array(ID).map(u32::from_be_bytes)
}

#[cfg(test)]
mod tests {
    use portolan_lab::{Addresses, sealed};

    use super::*;
    use crate::dns_intercept::lease::Lease;
    use crate::dns_intercept::table::{Diversion, Interception};

    #[test]
    fn commits_to_our_dns_table_are_not_foreign_in_lab() {
        sealed(|lab| {
            let host = lab.gateway();
            let mut netlink = host.enter(|| Netlink::open(NETLINK_NETFILTER)).expect("a socket");
            let mut interception = host.enter(Interception::open).expect("a socket");
            let before = foreign_commits(&mut netlink).expect("a count");

            let address = (Addresses::CLUSTER_DNS.v4, 53).into();
            let diversion = Diversion { address, listening_port: 53, outranks: true, other_ports: Vec::new() };
            interception.set(&[diversion], &[], Some(&Lease::default()), &[]).expect("a commit");
            assert_eq!(foreign_commits(&mut netlink), Some(before));

            host.run("nft", &["add table ip other"]);
            assert_eq!(foreign_commits(&mut netlink), Some(before.wrapping_add(1)));
        });
    }
}
