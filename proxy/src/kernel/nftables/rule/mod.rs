//! Builds a rule clause by clause, as the expressions that `nft` would compile it to.

mod expressions;
mod field;

use std::net::SocketAddr;
use std::time::Duration;

use ipnet::IpNet;
use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::nftables::{Expressions, InetHookNumber, Lookup, MetaKey, Register, Verdict};
use portolan_common::model::{Family, Protocol};

use self::expressions::number;
pub use self::expressions::verdict;
pub use self::field::Field;
use super::element::octets;
use super::sets::Set;
use super::timeout;
use crate::kernel::netlink::nested;

/// The first of the 32-bit registers. Every clause starts afresh from it.
const FIRST: u32 = libc::NFT_REG32_00 as u32;
/// Clear of the longest key.
const SECOND_OPERAND: u32 = FIRST + 8;
/// The directions of a flow.
const ORIGINAL: u8 = 0;
const REPLY: u8 = 1;

const NFT_DYNSET_OP_DELETE: u32 = 2;
pub const CT_STATUS_ASSURED: u32 = 1 << 2;
pub const CT_STATUS_CONFIRMED: u32 = 1 << 3;
pub const CT_STATUS_DNAT: u32 = 1 << 5;
pub const CT_STATE_INVALID: u32 = 1;
pub const CT_STATE_NEW: u32 = 1 << 3;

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
    pub fn of_reply(self) -> Self {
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
        self.absent_by(set, set.key())
    }

    pub fn absent_by(self, set: Set, key: &[Field]) -> Self {
        self.key(set, key).lookup(set, [Lookup::Flags(libc::NFT_LOOKUP_F_INV as u32)])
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

    /// `delete @set { key }`
    pub fn remove(self, set: Set, key: &[Field]) -> Self {
        let name = DefaultNla::new(1, format!("{set}\0").into_bytes());
        self.key(set, key).other("dynset", [name, number(3, NFT_DYNSET_OP_DELETE), number(4, FIRST)])
    }

    /// `ct timeout set`. It takes effect only on the first packet of a flow.
    pub fn set_timeout(self, name: &str) -> Self {
        self.other("objref", [number(1, timeout::OBJECT_TYPE), DefaultNla::new(2, format!("{name}\0").into_bytes())])
    }

    pub fn forget_affinity(self) -> Self {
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
