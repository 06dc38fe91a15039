//! Builds a rule clause by clause, as the expressions that `nft` would compile it to.

use std::net::SocketAddr;
use std::time::Duration;

use ipnet::IpNet;
use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, Expressions, Immediate, InetHookNumber, Lookup, Meta, MetaKey, Operator, Payload,
    Register, Verdict, VerdictAttribute,
};
use portolan_common::model::{Family, Protocol};

use super::element::octets;
use super::sets::Set;
use super::tag::Tag;
use super::timeout;
use crate::kernel::netlink::nested;

/// The first of the 32-bit registers. Every clause starts afresh from it.
const FIRST: u32 = libc::NFT_REG32_00 as u32;
/// Clear of the longest key.
const SECOND_OPERAND: u32 = FIRST + 8;
/// The directions of a flow.
const ORIGINAL: u8 = 0;
const REPLY: u8 = 1;

pub const CT_STATUS_ASSURED: u32 = 1 << 2;
pub const CT_STATUS_CONFIRMED: u32 = 1 << 3;
pub const CT_STATUS_DNAT: u32 = 1 << 5;
pub const CT_STATE_INVALID: u32 = 1;
pub const CT_STATE_NEW: u32 = 1 << 3;

/// Something that a rule reads from a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Tag,
    /// The tag without its list and flags.
    PortTag,
    Source,
    Destination,
    Protocol,
    SourcePort,
    /// The destination port.
    Port,
    /// What the client of the packet's flow asked for.
    FlowDestination,
    FlowProtocol,
    FlowPort,
    /// Where the flow was sent.
    FlowBackend,
    FlowBackendPort,
    /// A number below this one.
    Random(u32),
    Mark,
    CtState,
    CtStatus,
}

impl Field {
    /// In bytes, before padding.
    pub fn width(self, family: Family) -> u32 {
        let address = if family == Family::V4 { 4 } else { 16 };
        match self {
            Self::Source | Self::Destination | Self::FlowDestination | Self::FlowBackend => address,
            Self::Protocol | Self::FlowProtocol => 1,
            Self::SourcePort | Self::Port | Self::FlowPort | Self::FlowBackendPort => 2,
            Self::Tag | Self::PortTag | Self::Random(_) | Self::Mark | Self::CtState | Self::CtStatus => 4,
        }
    }
}

/// A packet of TCP's or SCTP's handshake.
#[derive(Clone, Copy)]
pub enum Handshake {
    Opening,
    Answer,
    /// Of an opening. TCP's reset of any other segment lacks the ACK flag.
    Refusal,
}

#[derive(Clone)]
pub struct Chain {
    pub name: String,
    pub hook: Option<Hook>,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Copy)]
pub struct Hook {
    /// Whether it may translate. It then sees only the first packet of each flow.
    pub nat: bool,
    pub at: InetHookNumber,
    pub priority: i32,
}

impl Chain {
    pub fn new(name: impl Into<String>, rules: impl IntoIterator<Item = Rule>) -> Self {
        Self { name: name.into(), hook: None, rules: rules.into_iter().collect() }
    }

    pub fn nat(self, at: InetHookNumber, priority: i32) -> Self {
        Self { hook: Some(Hook { nat: true, at, priority }), ..self }
    }

    pub fn filter(self, at: InetHookNumber, priority: i32) -> Self {
        Self { hook: Some(Hook { nat: false, at, priority }), ..self }
    }
}

#[derive(Clone)]
#[must_use]
pub struct Rule {
    family: Family,
    pub expressions: Vec<Expressions>,
}

/// Matches. A rule ends at the first that fails.
impl Rule {
    pub fn new(family: Family) -> Self {
        Self { family, expressions: Vec::new() }
    }

    /// The kinds of expression in it that a kernel may have been built without.
    pub fn summary(&self) -> String {
        let names = self.expressions.iter().filter_map(|expression| match expression {
            Expressions::Other { expression_type, .. } => Some(expression_type.as_str()),
            Expressions::Lookup(_) => Some("lookup"),
            _ => None,
        });
        let names: Vec<_> = names.collect();
        if names.is_empty() { String::new() } else { format!(" (it uses {})", names.join(", ")) }
    }

    /// `field & mask == value`
    pub fn bits(self, field: Field, mask: u32, value: u32) -> Self {
        self.load(field, FIRST).mask_number(FIRST, mask, 0).compare(true, value.to_ne_bytes())
    }

    /// `field & mask != 0`
    pub fn any_bit(self, field: Field, mask: u32) -> Self {
        self.load(field, FIRST).mask_number(FIRST, mask, 0).compare(false, 0u32.to_ne_bytes())
    }

    pub fn within(self, address: Field, range: IpNet) -> Self {
        self.range(address, range, true)
    }

    pub fn outside(self, address: Field, range: IpNet) -> Self {
        self.range(address, range, false)
    }

    pub fn protocol(self, protocol: Protocol) -> Self {
        self.load(Field::Protocol, FIRST).compare(true, [protocol.number()])
    }

    pub fn other_than(self, protocol: Protocol) -> Self {
        self.load(Field::Protocol, FIRST).compare(false, [protocol.number()])
    }

    pub fn handshake(self, protocol: Protocol, step: Handshake) -> Self {
        const SYN: u8 = 0x02;
        const RST: u8 = 0x04;
        const ACK: u8 = 0x10;
        let (tcp_flags, sctp_chunk) = match step {
            Handshake::Opening => (SYN, 1),
            Handshake::Answer => (SYN | ACK, 2),
            Handshake::Refusal => (RST | ACK, 6),
        };
        match protocol {
            Protocol::Sctp => self.protocol(protocol).transport_byte(12).compare(true, [sctp_chunk]),
            _ => {
                let flags = self.protocol(protocol).transport_byte(13);
                flags.mask(FIRST, vec![SYN | RST | ACK], vec![0]).compare(true, [tcp_flags])
            }
        }
    }

    /// `icmp type destination-unreachable`
    pub fn unreachable(self) -> Self {
        let (icmp, kind) = if self.family == Family::V4 { (libc::IPPROTO_ICMP, 3) } else { (libc::IPPROTO_ICMPV6, 1) };
        self.load(Field::Protocol, FIRST).compare(true, [icmp as u8]).transport_byte(0).compare(true, [kind])
    }

    /// `ct protocol`, which for an ICMP error is that of the flow which it is about.
    pub fn about(self, protocol: Protocol) -> Self {
        self.load(Field::FlowProtocol, FIRST).compare(true, [protocol.number()])
    }

    /// `ct direction reply`
    pub fn is_reply(self) -> Self {
        self.conntrack(libc::NFT_CT_DIRECTION, None, FIRST).compare(true, [REPLY])
    }

    pub fn port(self, protocol: Protocol, port: u16) -> Self {
        self.protocol(protocol).load(Field::Port, FIRST).compare(true, port.to_be_bytes())
    }

    /// `iifname == name`, or `!=`. A name that is not `whole` is a prefix.
    pub fn arrives_on(self, name: &str, whole: bool, wanted: bool) -> Self {
        let mut name = name.as_bytes().to_vec();
        if whole {
            name.resize(libc::IFNAMSIZ, 0);
        }
        self.meta(MetaKey::Iifname, FIRST).compare(wanted, name)
    }

    /// `fib saddr type local`, or `daddr`
    pub fn on_this_host(self, address: Field) -> Self {
        const ADDRESS_TYPE: u32 = 3;
        let which = if address == Field::Source { 1 } else { 2 };
        self.other("fib", [number(1, FIRST), number(2, ADDRESS_TYPE), number(3, which)])
            .compare(true, u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    /// Not for a map: Linux 6.1 refuses a look-up in one that does not fetch the value.
    pub fn found_in(self, set: Set) -> Self {
        self.found_by(set, set.key())
    }

    /// [`Self::found_in`], with a key made of other fields.
    pub fn found_by(self, set: Set, key: &[Field]) -> Self {
        self.key(set, key).lookup(set, [])
    }

    /// `ct original daddr @set`
    pub fn first_sent_to(self, set: Set) -> Self {
        self.found_by(set, &[Field::FlowDestination])
    }

    pub fn absent_from(self, set: Set) -> Self {
        self.key(set, set.key()).lookup(set, [Lookup::Flags(libc::NFT_LOOKUP_F_INV as u32)])
    }
}

/// Statements.
impl Rule {
    pub fn clear_tag(self) -> Self {
        self.immediate(FIRST, 0u32.to_ne_bytes()).store(MetaKey::Priority)
    }

    /// `tag = tag & mask`
    pub fn keep_tag(self, mask: u32) -> Self {
        self.load(Field::Tag, FIRST).mask_number(FIRST, mask, 0).store(MetaKey::Priority)
    }

    /// `tag = tag | bits`
    pub fn add_to_tag(self, bits: u32) -> Self {
        self.load(Field::Tag, FIRST).mask_number(FIRST, !bits, bits).store(MetaKey::Priority)
    }

    /// Sets the tag to what the map holds. The rule ends if it holds nothing.
    pub fn tag_from(self, map: Set) -> Self {
        self.tag_by(map, map.key())
    }

    /// [`Self::tag_from`], with a key made of other fields.
    pub fn tag_by(self, map: Set, key: &[Field]) -> Self {
        self.key(map, key).fetch(map).store(MetaKey::Priority)
    }

    pub fn add_mark(self, bits: u32) -> Self {
        self.load(Field::Mark, FIRST).mask_number(FIRST, !bits, bits).store(MetaKey::Mark)
    }

    /// [`Self::add_mark`] as iptables writes it. Older versions refuse a whole table that holds the native form.
    pub fn add_mark_as_iptables(self, bits: u32) -> Self {
        let value_and_mask = [bits.to_ne_bytes(); 2].concat();
        self.other("target", [DefaultNla::new(1, b"MARK\0".to_vec()), number(2, 2), DefaultNla::new(3, value_and_mask)])
    }

    pub fn clear_mark(self, bits: u32) -> Self {
        self.load(Field::Mark, FIRST).mask_number(FIRST, !bits, 0).store(MetaKey::Mark)
    }

    /// `ct original zone set`
    pub fn zone(self, zone: u16) -> Self {
        let original = DefaultNla::new(3, vec![0]);
        self.immediate(FIRST, zone.to_ne_bytes())
            .other("ct", [number(2, libc::NFT_CT_ZONE as u32), original, number(4, FIRST)])
    }

    /// Sets the client's affinity entry to the member in the tag, or renews it.
    pub fn keep_affinity(self, seconds: u32) -> Self {
        let timeout = DefaultNla::new(6, (u64::from(seconds) * 1000).to_be_bytes().to_vec());
        self.edit_affinity(libc::NFT_DYNSET_OP_UPDATE as u32, &[Field::Source, Field::PortTag], Some(timeout))
    }

    /// `update @set { key timeout … }`. The rule ends if the set is full.
    pub fn update(self, set: Set, key: &[Field], term: Duration) -> Self {
        self.update_with(set, key, term, None)
    }

    /// `update @set { key timeout … counter }`
    pub fn count(self, set: Set, key: &[Field], term: Duration) -> Self {
        self.update_with(set, key, term, Some(nested(7, &DefaultNla::new(1, b"counter\0".to_vec()))))
    }

    /// `ct timeout set`. It takes effect only on the first packet of a flow.
    pub fn set_timeout(self, name: &str) -> Self {
        self.other("objref", [number(1, timeout::OBJECT_TYPE), DefaultNla::new(2, format!("{name}\0").into_bytes())])
    }

    pub fn forget_affinity(self) -> Self {
        const NFT_DYNSET_OP_DELETE: u32 = 2;
        self.edit_affinity(NFT_DYNSET_OP_DELETE, Set::Affinity.key(), None)
    }
}

/// Verdicts.
impl Rule {
    /// Translates to the backend that the map holds under `key`. The rule ends if it holds none.
    pub fn dnat_from(self, map: Set, key: &[Field]) -> Self {
        let port = FIRST + Field::Destination.width(self.family) / 4;
        self.key(map, key).fetch(map).dnat(port)
    }

    pub fn dnat_to(self, to: SocketAddr) -> Self {
        self.immediate(FIRST, octets(to.ip())).immediate(SECOND_OPERAND, to.port().to_be_bytes()).dnat(SECOND_OPERAND)
    }

    /// `dnat to daddr : dport`, which changes nothing, but ends all chains that might.
    pub fn dnat_in_place(self) -> Self {
        self.load(Field::Destination, FIRST).load(Field::Port, SECOND_OPERAND).dnat(SECOND_OPERAND)
    }

    /// With fully random ports, so that flows which start together do not race for one.
    pub fn masquerade(self) -> Self {
        const NF_NAT_RANGE_PROTO_RANDOM_FULLY: u32 = 1 << 4;
        self.other("masq", [number(1, NF_NAT_RANGE_PROTO_RANDOM_FULLY)])
    }

    /// Two rules. TCP gets a reset, since ICMP errors are rate-limited and some clients wait after one.
    pub fn refuse(self) -> [Self; 2] {
        let port_unreachable = DefaultNla::new(2, vec![if self.family == Family::V4 { 3 } else { 4 }]);
        [
            self.clone().reset(),
            self.other("reject", [number(1, libc::NFT_REJECT_ICMP_UNREACH as u32), port_unreachable]),
        ]
    }

    pub fn reset(self) -> Self {
        self.protocol(Protocol::Tcp).other("reject", [number(1, libc::NFT_REJECT_TCP_RST as u32)])
    }

    /// `vmap`
    pub fn follow(self, map: Set) -> Self {
        self.key(map, map.key()).lookup(map, [Lookup::DestinationRegister(Register::Verdict)])
    }

    pub fn accept(self) -> Self {
        self.verdict(Verdict::Other(libc::NF_ACCEPT as u32), None)
    }

    pub fn drop(self) -> Self {
        self.verdict(Verdict::Other(libc::NF_DROP as u32), None)
    }

    /// `return`
    pub fn leave(self) -> Self {
        self.verdict(Verdict::Return, None)
    }

    pub fn jump(self, chain: &str) -> Self {
        self.verdict(Verdict::Jump, Some(chain))
    }

    pub fn goto(self, chain: &str) -> Self {
        self.verdict(Verdict::Goto, Some(chain))
    }
}

/// Expressions. The numbers given to `other` are those of linux/netfilter/nf_tables.h.
impl Rule {
    fn push(mut self, expression: Expressions) -> Self {
        self.expressions.push(expression);
        self
    }

    fn other(self, name: &str, attributes: impl IntoIterator<Item = DefaultNla>) -> Self {
        self.push(Expressions::Other { expression_type: name.into(), attributes: attributes.into_iter().collect() })
    }

    fn load(self, field: Field, register: u32) -> Self {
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

    fn transport_byte(self, offset: u32) -> Self {
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset, 1, FIRST)
    }

    fn conntrack(self, key: i32, direction: Option<u8>, register: u32) -> Self {
        let direction = direction.map(|direction| DefaultNla::new(3, vec![direction]));
        self.other("ct", [number(1, register), number(2, key as u32)].into_iter().chain(direction))
    }

    fn update_with(self, set: Set, key: &[Field], term: Duration, statement: Option<DefaultNla>) -> Self {
        let name = DefaultNla::new(1, format!("{set}\0").into_bytes());
        let timeout = DefaultNla::new(6, (term.as_millis() as u64).to_be_bytes().to_vec());
        let attributes = [name, number(3, libc::NFT_DYNSET_OP_UPDATE as u32), number(4, FIRST), timeout];
        self.key(set, key).other("dynset", attributes.into_iter().chain(statement))
    }

    fn key(mut self, set: Set, fields: &[Field]) -> Self {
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

    fn lookup(self, set: Set, more: impl IntoIterator<Item = Lookup>) -> Self {
        let basics = [Lookup::Set(set.to_string()), Lookup::SourceRegister(FIRST.into())];
        self.push(Expressions::Lookup(basics.into_iter().chain(more).collect()))
    }

    fn fetch(self, map: Set) -> Self {
        self.lookup(map, [Lookup::DestinationRegister(FIRST.into())])
    }

    fn meta(self, key: MetaKey, register: u32) -> Self {
        self.push(Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(register.into())]))
    }

    fn store(self, key: MetaKey) -> Self {
        self.push(Expressions::Meta(vec![Meta::Key(key), Meta::SourceRegister(FIRST.into())]))
    }

    fn immediate(self, register: u32, bytes: impl Into<Vec<u8>>) -> Self {
        let data = Immediate::Data(DataAttribute::Value(bytes.into()));
        self.push(Expressions::Immediate(vec![Immediate::DestinationRegister(register.into()), data]))
    }

    fn mask_number(self, register: u32, and: u32, xor: u32) -> Self {
        self.mask(register, and.to_ne_bytes().into(), xor.to_ne_bytes().into())
    }

    fn mask(self, register: u32, and: Vec<u8>, xor: Vec<u8>) -> Self {
        self.push(Expressions::Bitwise(vec![
            Bitwise::SourceRegister(register.into()),
            Bitwise::DestinationRegister(register.into()),
            Bitwise::Length(and.len() as u32),
            Bitwise::Mask(DataAttribute::Value(and)),
            Bitwise::Xor(DataAttribute::Value(xor)),
        ]))
    }

    fn compare(self, equal: bool, bytes: impl Into<Vec<u8>>) -> Self {
        let operator = Cmp::Op(if equal { Operator::Equal } else { Operator::NotEqual });
        let data = Cmp::Data(DataAttribute::Value(bytes.into()));
        self.push(Expressions::Cmp(vec![Cmp::SourceRegister(FIRST.into()), operator, data]))
    }

    fn range(self, address: Field, range: IpNet, inside: bool) -> Self {
        let zeros = octets(self.family.unspecified());
        let rule = match range.prefix_len() {
            0 if inside => return self,
            length if length == range.max_prefix_len() => self.load(address, FIRST),
            _ => self.load(address, FIRST).mask(FIRST, octets(range.netmask()), zeros),
        };
        rule.compare(inside, octets(range.network()))
    }

    fn dnat(self, port_register: u32) -> Self {
        let family = if self.family == Family::V4 { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 };
        let kind = number(1, libc::NFT_NAT_DNAT as u32);
        self.other("nat", [kind, number(2, family as u32), number(3, FIRST), number(5, port_register)])
    }

    fn edit_affinity(self, operation: u32, key: &[Field], timeout: Option<DefaultNla>) -> Self {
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

    fn verdict(self, code: Verdict, chain: Option<&str>) -> Self {
        let data = Immediate::Data(verdict(code, chain));
        self.push(Expressions::Immediate(vec![Immediate::DestinationRegister(Register::Verdict), data]))
    }
}

pub fn verdict(code: Verdict, chain: Option<&str>) -> DataAttribute {
    let chain = chain.map(|chain| VerdictAttribute::Chain(chain.into()));
    DataAttribute::Verdict(std::iter::once(VerdictAttribute::Code(code)).chain(chain).collect())
}

fn number(kind: u16, value: u32) -> DefaultNla {
    DefaultNla::new(kind, value.to_be_bytes().to_vec())
}
