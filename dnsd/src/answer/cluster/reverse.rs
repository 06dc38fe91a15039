//! Reverse names. Those of the cluster's addresses are ours, and all others are external names.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use portolan_common::cache::View;
use portolan_common::model::Service;
use smallvec::SmallVec;

use super::Zone;
use super::roster::Member;
use crate::wire::{Rcode, Reply, Section, Type, name};

const V4_ZONE: &[u8] = b"\x07in-addr\x04arpa\0";
const V6_ZONE: &[u8] = b"\x03ip6\x04arpa\0";

/// The addresses that a reverse name covers: one, or a range if the name is partial.
pub struct Reverse(IpNet);

impl Reverse {
    pub fn parse(name: &[u8]) -> Option<Self> {
        if let Some(front) = name::below(name, V4_ZONE) {
            let octet = |label: &[u8]| match label {
                [b'0'] | [b'1'..=b'9', ..] => str::from_utf8(label).ok()?.parse().ok(),
                _ => None,
            };
            let (bits, len) = leading_bits(front, 8, octet)?;
            return IpNet::new(Ipv4Addr::from_bits((bits >> 96) as u32).into(), len).ok().map(Self);
        }
        let nibble =
            |label: &[u8]| if let [digit] = label { Some(char::from(*digit).to_digit(16)? as u8) } else { None };
        let (bits, len) = leading_bits(name::below(name, V6_ZONE)?, 4, nibble)?;
        IpNet::new(Ipv6Addr::from_bits(bits).into(), len).ok().map(Self)
    }

    pub fn zone(&self) -> &'static [u8] {
        if self.0.addr().is_ipv4() { V4_ZONE } else { V6_ZONE }
    }

    /// `None` for a partial name.
    pub fn address(&self) -> Option<IpAddr> {
        (self.0.prefix_len() == self.0.max_prefix_len()).then(|| self.0.addr())
    }

    /// Whether the cluster has an address at or below this name.
    pub fn has_children(&self, view: &View) -> bool {
        view.first_address_from(self.0.addr()).is_some_and(|address| self.0.contains(&address))
    }

    /// `None` if the name is not the cluster's to answer.
    pub fn answer(&self, zone: &Zone, view: &View, owner: &[u8], reply: &mut Reply) -> Option<Rcode> {
        let exists = self.has_children(view);
        let address = self.address().filter(|_| exists);
        if address.is_none() && !view.service_cidrs().iter().any(|range| range.contains(&self.0)) {
            return None;
        }
        let before = reply.answers();
        if let Some(address) = address.filter(|_| reply.kind() == Type::PTR) {
            write_holders(zone, view, address, owner, reply);
        }
        if reply.answers() == before {
            zone.soa(view, Section::Authority, self.zone(), reply);
        }
        Some(if exists { Rcode::NOERROR } else { Rcode::NXDOMAIN })
    }
}

/// Reads labels of `width` bits each, least significant first, into the top of a number. Also counts the bits.
fn leading_bits(labels: &[u8], width: u8, read: impl Fn(&[u8]) -> Option<u8>) -> Option<(u128, u8)> {
    name::labels(labels).try_fold((0, 0u8), |(bits, len), label| {
        Some((bits >> width | u128::from(read(label)?) << (128 - width), len.checked_add(width)?))
    })
}

/// The Service with this ClusterIP, or else the endpoints with this address. Most clients read only the first
/// record, so hostnames lead and the order never changes.
fn write_holders(zone: &Zone, view: &View, address: IpAddr, owner: &[u8], reply: &mut Reply) {
    let write = |reply: &mut Reply, service: &Service, member: Option<&Member>| {
        zone.name_of(service, member).inspect(|name| reply.record(Section::Answer, owner, Type::PTR, zone.ttl, name));
    };
    if let Some(service) = view.services_at(address).find(|service| service.spec.cluster_ips().contains(&address)) {
        return write(reply, service, None);
    }
    let rosters: SmallVec<[_; 8]> = view.services_at(address).map(|it| (it, zone.rosters.of(it))).collect();
    for with_hostname in [true, false] {
        reply.each(&rosters, |reply, (service, roster)| {
            let members = roster.members_at(address).map(|member| roster.member(member));
            for member in members.filter(|member| member.has_hostname == with_hostname) {
                write(reply, service, Some(member));
            }
        });
    }
}
