//! Routing rules that send the packets for one port to a table of their own.

use std::convert::Infallible;
use std::io;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NetlinkDeserializable, NetlinkHeader};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use portolan_common::model::{Family, Protocol};

use super::{LocalRoutes, Owner, PROTOCOL, address_family, dump};
use crate::plan::Address;

/// After the local table, and before the rules with which network plugins route what pods send.
const PRIORITY: u32 = 80;

/// `ip rule add ipproto PROTOCOL dport PORT lookup TABLE`. Rules are searched one by one, so addresses share them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct PortRule {
    family: Family,
    protocol: Protocol,
    port: u16,
}

impl PortRule {
    pub fn of(address: Address) -> Self {
        Self { family: address.family(), protocol: address.protocol, port: address.port }
    }

    /// The number spells out whose table it is, and for which port.
    pub fn table(self, owner: Owner) -> u32 {
        let [high, low] = self.port.to_be_bytes();
        u32::from_be_bytes([PROTOCOL + owner as u8, self.protocol.number(), high, low])
    }

    /// `None` unless the rule is the owner's.
    pub fn decode(message: &RuleMessage, owner: Owner) -> Option<Self> {
        let table = message.attributes.iter().find_map(|attribute| match attribute {
            RuleAttribute::Table(table) => Some(*table),
            _ => None,
        })?;
        let family = if message.header.family == AddressFamily::Inet { Family::V4 } else { Family::V6 };
        let [_, protocol, high, low] = table.to_be_bytes();
        let rule = Self { family, protocol: Protocol::from_number(protocol)?, port: u16::from_be_bytes([high, low]) };
        let marked = message.attributes.contains(&RuleAttribute::Protocol(PROTOCOL.into()));
        (marked && rule.table(owner) == table).then_some(rule)
    }

    fn message(self, owner: Owner) -> RuleMessage {
        let mut rule = RuleMessage::default();
        rule.header.family = address_family(self.family);
        rule.header.action = RuleAction::ToTable;
        rule.attributes = vec![
            RuleAttribute::Priority(PRIORITY),
            RuleAttribute::Protocol(PROTOCOL.into()),
            RuleAttribute::IpProtocol(self.protocol.number().into()),
            RuleAttribute::DestinationPortRange(RulePortRange { start: self.port, end: self.port }),
            RuleAttribute::Table(self.table(owner)),
        ];
        rule
    }
}

impl LocalRoutes {
    pub(super) fn add_rule(&mut self, rule: PortRule) -> io::Result<()> {
        match self.netlink.request(&RouteNetlinkMessage::NewRule(rule.message(self.owner)), NLM_F_CREATE | NLM_F_EXCL) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            outcome => outcome,
        }
    }

    pub(super) fn remove_rule(&mut self, rule: PortRule) -> io::Result<()> {
        match self.netlink.request(&RouteNetlinkMessage::DelRule(rule.message(self.owner)), 0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    pub(super) fn list_rules(&mut self) -> io::Result<Vec<PortRule>> {
        let owner = self.owner;
        let request = RouteNetlinkMessage::GetRule(RuleMessage::default());
        let rules = dump(&mut self.netlink, &request, |AnyRule(rule)| PortRule::decode(&rule?, owner));
        match rules {
            // The kernel was built without policy routing.
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(Vec::new()),
            rules => rules,
        }
    }
}

/// A rule that cannot be decoded is another program's, and must not fail the dump.
struct AnyRule(Option<RuleMessage>);

impl NetlinkDeserializable for AnyRule {
    type Error = Infallible;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self(match RouteNetlinkMessage::deserialize(header, payload) {
            Ok(RouteNetlinkMessage::NewRule(rule)) => Some(rule),
            _ => None,
        }))
    }
}
