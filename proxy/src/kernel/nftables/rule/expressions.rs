//! The kernel's expressions that clauses are made of. The numbers given to `other` are those of
//! linux/netfilter/nf_tables.h.

use std::time::Duration;

use ipnet::IpNet;
use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, Expressions, Immediate, Lookup, Meta, MetaKey, Operator, Payload, Register, Verdict,
    VerdictAttribute,
};
use portolan_common::model::Family;

use super::{FIRST, Field, ORIGINAL, REPLY, Rule, SECOND_OPERAND};
use crate::kernel::nftables::element::octets;
use crate::kernel::nftables::sets::Set;
use crate::kernel::nftables::tag::Tag;

impl Rule {
    fn push(mut self, expression: Expressions) -> Self {
        self.expressions.push(expression);
        self
    }

    pub(super) fn other(self, name: &str, attributes: impl IntoIterator<Item = DefaultNla>) -> Self {
        self.push(Expressions::Other { expression_type: name.into(), attributes: attributes.into_iter().collect() })
    }

    pub(super) fn load(self, field: Field, register: u32) -> Self {
        let (network, transport) = (libc::NFT_PAYLOAD_NETWORK_HEADER, libc::NFT_PAYLOAD_TRANSPORT_HEADER);
        let (base, offset) = match (field, self.family) {
            (Field::Source, Family::V4) => (network, 12),
            (Field::Destination, Family::V4) => (network, 16),
            (Field::Source, Family::V6) => (network, 8),
            (Field::Destination, Family::V6) => (network, 24),
            (Field::SourcePort, _) => (transport, 0),
            (Field::Port, _) => (transport, 2),
            (Field::Tag, _) => return self.meta(MetaKey::Priority, register),
            (Field::PortTag, _) => return self.load(Field::Tag, register).mask_number(register, Tag::PORT, 0),
            (Field::Protocol, _) => return self.meta(MetaKey::L4Proto, register),
            (Field::Mark, _) => return self.meta(MetaKey::Mark, register),
            (Field::CtState, _) => return self.conntrack(libc::NFT_CT_STATE, None, register),
            (Field::CtStatus, _) => return self.conntrack(libc::NFT_CT_STATUS, None, register),
            (Field::FlowProtocol, _) => return self.conntrack(libc::NFT_CT_PROTOCOL, None, register),
            (Field::FlowDestination, Family::V4) => {
                return self.conntrack(libc::NFT_CT_DST_IP, Some(ORIGINAL), register);
            }
            (Field::FlowDestination, _) => return self.conntrack(libc::NFT_CT_DST_IP6, Some(ORIGINAL), register),
            (Field::FlowPort, _) => return self.conntrack(libc::NFT_CT_PROTO_DST, Some(ORIGINAL), register),
            (Field::FlowBackend, Family::V4) => return self.conntrack(libc::NFT_CT_SRC_IP, Some(REPLY), register),
            (Field::FlowBackend, _) => return self.conntrack(libc::NFT_CT_SRC_IP6, Some(REPLY), register),
            (Field::FlowBackendPort, _) => return self.conntrack(libc::NFT_CT_PROTO_SRC, Some(REPLY), register),
            (Field::Random(below), _) => {
                return self
                    .other("numgen", [number(1, register), number(2, below), number(3, libc::NFT_NG_RANDOM as u32)]);
            }
        };
        let length = field.width(self.family);
        self.payload(base, offset, length, register)
    }

    fn payload(self, base: i32, offset: u32, length: u32, register: u32) -> Self {
        let (destination, base) = (Payload::DestinationRegister(register.into()), Payload::Base(base as u32));
        self.push(Expressions::Payload(vec![destination, base, Payload::Offset(offset), Payload::Len(length)]))
    }

    pub(super) fn transport_byte(self, offset: u32) -> Self {
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset, 1, FIRST)
    }

    pub(super) fn conntrack(self, key: i32, direction: Option<u8>, register: u32) -> Self {
        let direction = direction.map(|direction| DefaultNla::new(3, vec![direction]));
        self.other("ct", [number(1, register), number(2, key as u32)].into_iter().chain(direction))
    }

    pub(super) fn update_with(self, set: Set, key: &[Field], term: Duration, statement: Option<DefaultNla>) -> Self {
        let name = DefaultNla::new(1, format!("{set}\0").into_bytes());
        let timeout = DefaultNla::new(6, (term.as_millis() as u64).to_be_bytes().to_vec());
        let attributes = [name, number(3, libc::NFT_DYNSET_OP_UPDATE as u32), number(4, FIRST), timeout];
        self.key(set, key).other("dynset", attributes.into_iter().chain(statement))
    }

    pub(super) fn key(mut self, set: Set, fields: &[Field]) -> Self {
        let mut register = FIRST;
        for &field in fields {
            self = self.load(field, register);
            if set == Set::Ranges && field == Field::Tag {
                let to_network_order = number(3, libc::NFT_BYTEORDER_HTON as u32);
                self = self.other(
                    "byteorder",
                    [number(1, register), number(2, register), to_network_order, number(4, 4), number(5, 4)],
                );
            }
            register += field.width(self.family).div_ceil(4);
        }
        self
    }

    pub(super) fn lookup(self, set: Set, more: impl IntoIterator<Item = Lookup>) -> Self {
        let basics = [Lookup::Set(set.to_string()), Lookup::SourceRegister(FIRST.into())];
        self.push(Expressions::Lookup(basics.into_iter().chain(more).collect()))
    }

    pub(super) fn fetch(self, map: Set) -> Self {
        self.lookup(map, [Lookup::DestinationRegister(FIRST.into())])
    }

    pub(super) fn meta(self, key: MetaKey, register: u32) -> Self {
        self.push(Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(register.into())]))
    }

    pub(super) fn store(self, key: MetaKey) -> Self {
        self.push(Expressions::Meta(vec![Meta::Key(key), Meta::SourceRegister(FIRST.into())]))
    }

    pub(super) fn immediate(self, register: u32, bytes: impl Into<Vec<u8>>) -> Self {
        let data = Immediate::Data(DataAttribute::Value(bytes.into()));
        self.push(Expressions::Immediate(vec![Immediate::DestinationRegister(register.into()), data]))
    }

    pub(super) fn mask_number(self, register: u32, and: u32, xor: u32) -> Self {
        self.mask(register, and.to_ne_bytes().into(), xor.to_ne_bytes().into())
    }

    pub(super) fn mask(self, register: u32, and: Vec<u8>, xor: Vec<u8>) -> Self {
        self.push(Expressions::Bitwise(vec![
            Bitwise::SourceRegister(register.into()),
            Bitwise::DestinationRegister(register.into()),
            Bitwise::Length(and.len() as u32),
            Bitwise::Mask(DataAttribute::Value(and)),
            Bitwise::Xor(DataAttribute::Value(xor)),
        ]))
    }

    pub(super) fn compare(self, equal: bool, bytes: impl Into<Vec<u8>>) -> Self {
        let operator = Cmp::Op(if equal { Operator::Equal } else { Operator::NotEqual });
        let data = Cmp::Data(DataAttribute::Value(bytes.into()));
        self.push(Expressions::Cmp(vec![Cmp::SourceRegister(FIRST.into()), operator, data]))
    }

    pub(super) fn range(self, address: Field, range: IpNet, inside: bool) -> Self {
        let zeros = octets(self.family.unspecified());
        let rule = match range.prefix_len() {
            0 if inside => return self,
            length if length == range.max_prefix_len() => self.load(address, FIRST),
            _ => self.load(address, FIRST).mask(FIRST, octets(range.netmask()), zeros),
        };
        rule.compare(inside, octets(range.network()))
    }

    pub(super) fn dnat(self, port_register: u32) -> Self {
        let family = if self.family == Family::V4 { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 };
        let kind = number(1, libc::NFT_NAT_DNAT as u32);
        self.other("nat", [kind, number(2, family as u32), number(3, FIRST), number(5, port_register)])
    }

    pub(super) fn edit_affinity(self, operation: u32, key: &[Field], timeout: Option<DefaultNla>) -> Self {
        let name = DefaultNla::new(1, format!("{}\0", Set::Affinity).into_bytes());
        let attributes = [name, number(3, operation), number(4, FIRST), number(5, SECOND_OPERAND)];
        let rule = if self.family == Family::V6 { self.rest_is_not_saved() } else { self };
        rule.key(Set::Affinity, key)
            .load(Field::Tag, SECOND_OPERAND)
            .other("dynset", attributes.into_iter().chain(timeout))
    }

    /// Makes `nft` print the rest of the rule as a comment, by a match that always holds: no link's name has a space.
    ///
    /// `nft` 1.0.6 aborts on loading a statement that writes a map under a key of more than 16 bytes. A host that had
    /// saved its ruleset with one would start with no firewall at all.
    fn rest_is_not_saved(self) -> Self {
        self.arrives_on("none\" # \"", true, false)
    }

    pub(super) fn verdict(self, code: Verdict, chain: Option<&str>) -> Self {
        let data = Immediate::Data(verdict(code, chain));
        self.push(Expressions::Immediate(vec![Immediate::DestinationRegister(Register::Verdict), data]))
    }
}

pub fn verdict(code: Verdict, chain: Option<&str>) -> DataAttribute {
    let chain = chain.map(|chain| VerdictAttribute::Chain(chain.into()));
    DataAttribute::Verdict(std::iter::once(VerdictAttribute::Code(code)).chain(chain).collect())
}

pub(super) fn number(kind: u16, value: u32) -> DefaultNla {
    DefaultNla::new(kind, value.to_be_bytes().to_vec())
}
