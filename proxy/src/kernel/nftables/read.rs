//! Reads our table back from the kernel.

use std::io;
use std::net::SocketAddr;

use netlink_packet_netfilter::nftables::{
    ChainMessage, NfTablesMessage, RuleAttribute, RuleMessage, SetElementList, SetElementMessage, TableMessage,
};
use portolan_common::model::Family;

use super::element::{Elements, Key, Peer, Value, affinity_chain_seconds, decode_counted};
use super::sets::Set;
use super::tag::Tag;
use super::{LAYOUT, TABLE, declare};
use crate::kernel::netlink::{Attributes, Netlink, RawNetfilter, netfilter_message};
use crate::plan::Address;

/// Other programs' commits interrupt a dump.
const ATTEMPTS: usize = 5;
/// Attributes of an element, and of the data in it.
const KEY: u16 = 1;
const VALUE: u16 = 1;

pub enum Found {
    Nothing,
    /// A table of our name that we cannot build on: another layout, or one that someone has altered.
    Unusable,
    Table {
        elements: Elements,
        chains: Vec<String>,
    },
}

/// Whether the table exists, and if so whether it is awake and has our layout.
pub fn table_is_ours(netlink: &mut Netlink, family: Family) -> io::Result<Option<bool>> {
    const NAME: u16 = 1;
    const FLAGS: u16 = 2;
    const USER_DATA: u16 = 6;
    let request = NfTablesMessage::GetTable(TableMessage { attributes: Vec::new() });
    dump(netlink, family, request, |table, found: &mut Option<bool>| {
        if table.text(NAME) == Some(TABLE) {
            // Kernels before 5.10 keep no comment.
            let layout = table.bytes(USER_DATA).is_none_or(|comment| comment == declare::comment(LAYOUT));
            *found = Some(layout && table.bytes(FLAGS) == Some(&[0; 4]));
        }
    })
}

/// Whether the table has no rules, as after `nft flush table` or a clean-up that was cut short.
pub fn is_flushed(netlink: &mut Netlink, family: Family) -> io::Result<bool> {
    let request = NfTablesMessage::GetRule(RuleMessage { attributes: vec![RuleAttribute::Table(TABLE.into())] });
    dump(netlink, family, request, |_, found: &mut bool| *found = true).map(|found| !found)
}

pub fn chains(netlink: &mut Netlink, family: Family) -> io::Result<Vec<String>> {
    const CHAIN_TABLE: u16 = 1;
    const CHAIN_NAME: u16 = 3;
    let request = NfTablesMessage::GetChain(ChainMessage { attributes: Vec::new() });
    dump(netlink, family, request, |chain, names: &mut Vec<String>| {
        if chain.text(CHAIN_TABLE) == Some(TABLE) {
            names.extend(chain.text(CHAIN_NAME).map(str::to_owned));
        }
    })
}

pub fn table(netlink: &mut Netlink, family: Family) -> io::Result<Found> {
    match table_is_ours(netlink, family)? {
        None => return Ok(Found::Nothing),
        Some(false) => return Ok(Found::Unusable),
        Some(true) => {}
    }
    let chains = chains(netlink, family)?;
    let mut elements = Elements::default();
    for set in Set::all().filter(|set| *set != Set::Affinity) {
        match elements_of(netlink, family, set) {
            Ok(Some(found)) => elements.extend(found),
            Ok(None) => return Ok(Found::Unusable),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(Found::Table { elements, chains })
}

/// Follows a frontend to its backends as a packet would, asking for one element at a time.
pub fn backends(netlink: &mut Netlink, frontend: Address) -> io::Result<Option<Vec<SocketAddr>>> {
    let family = frontend.family();
    let Some(Value::Tag(tag)) = value_of(netlink, family, Key::Frontend(frontend))? else { return Ok(None) };
    let mut backends = Vec::new();
    for slot in 0..=u16::MAX {
        match value_of(netlink, family, Key::Slot(Tag(tag.0 & Tag::LIST), frontend.protocol, slot))? {
            Some(Value::Peer(peer)) => backends.push(peer.into()),
            _ => break,
        }
    }
    backends.sort_unstable();
    Ok(Some(backends))
}

pub fn value_of(netlink: &mut Netlink, family: Family, key: Key) -> io::Result<Option<Value>> {
    let Some(set) = key.set() else { return Ok(None) };
    let wanted = SetElementList::Elements(vec![super::transaction::element(key, Value::None)]);
    let attributes = vec![SetElementList::Table(TABLE.into()), SetElementList::Set(set.to_string()), wanted];
    let request = netfilter_message(Some(family), NfTablesMessage::GetSetElement(SetElementMessage { attributes }));
    match netlink.get::<RawNetfilter>(&request) {
        Ok(reply) => Ok(listed(reply.attributes()).find_map(|element| Some(decode(set, family, element)?.1))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// The keys in the kernel's report of added or deleted elements. `None` unless we might have written them all, and
/// [`value_of`] can look them up, which it cannot for an interval.
pub fn reported_keys(family: Family, report: Attributes<'_>) -> Option<Vec<Key>> {
    const SET: u16 = 2;
    let name = report.text(SET)?;
    let set = Set::all().find(|set| *set != Set::Ranges && set.to_string() == name)?;
    let key = |element: Attributes<'_>| Key::decode(set, family, element.nested(KEY)?.bytes(VALUE)?, None);
    listed(report).map(key).collect::<Option<Vec<_>>>().filter(|keys| !keys.is_empty())
}

fn listed(message: Attributes<'_>) -> impl Iterator<Item = Attributes<'_>> {
    const ELEMENTS: u16 = 3;
    message.nested(ELEMENTS).into_iter().flat_map(Attributes::items)
}

/// `None` if the set holds something that we would not have written.
fn elements_of(netlink: &mut Netlink, family: Family, set: Set) -> io::Result<Option<Vec<(Key, Value)>>> {
    Ok(list(netlink, family, set, |element| decode(set, family, element))?.into_iter().collect())
}

/// The packets that a set has counted for each backend of a port. `None` stands for anything else in it.
pub fn counters(netlink: &mut Netlink, family: Family, set: Set) -> io::Result<Vec<Option<(Tag, Peer, u64)>>> {
    list(netlink, family, set, |element| {
        let (tag, peer) = decode_counted(family, element.nested(KEY)?.bytes(VALUE)?)?;
        Some((tag, peer, packets(element)?))
    })
}

/// The packets that each frontend has lately had no backend for.
pub fn turned_away(netlink: &mut Netlink, family: Family) -> io::Result<Vec<(Address, u64)>> {
    let listed = list(netlink, family, Set::TurnedAway, |element| {
        match Key::decode(Set::Frontends, family, element.nested(KEY)?.bytes(VALUE)?, None)? {
            Key::Frontend(address) => Some((address, packets(element)?)),
            _ => None,
        }
    });
    Ok(listed?.into_iter().flatten().collect())
}

fn packets(element: Attributes<'_>) -> Option<u64> {
    const EXPRESSION: u16 = 7;
    const EXPRESSION_DATA: u16 = 2;
    const PACKETS: u16 = 2;
    element.nested(EXPRESSION)?.nested(EXPRESSION_DATA)?.array(PACKETS).map(u64::from_be_bytes)
}

fn list<T>(
    netlink: &mut Netlink,
    family: Family,
    set: Set,
    decode: impl Fn(Attributes<'_>) -> T,
) -> io::Result<Vec<T>> {
    let attributes = vec![SetElementList::Table(TABLE.into()), SetElementList::Set(set.to_string())];
    let request = NfTablesMessage::GetSetElement(SetElementMessage { attributes });
    dump(netlink, family, request, |message, found: &mut Vec<T>| found.extend(listed(message).map(&decode)))
}

fn decode(set: Set, family: Family, element: Attributes<'_>) -> Option<(Key, Value)> {
    const DATA: u16 = 2;
    const KEY_END: u16 = 10;
    const VERDICT: u16 = 2;
    const CHAIN: u16 = 2;
    let plain = |kind| element.nested(kind)?.bytes(VALUE);
    let value = match (element.nested(DATA), plain(DATA)) {
        (None, _) => Value::None,
        (_, Some(bytes)) => Value::decode(family, bytes)?,
        (Some(data), None) => Value::AffinityChain(affinity_chain_seconds(data.nested(VERDICT)?.text(CHAIN)?)?),
    };
    Some((Key::decode(set, family, plain(KEY)?, plain(KEY_END))?, value))
}

pub fn dump<T: Default>(
    netlink: &mut Netlink,
    family: Family,
    request: NfTablesMessage,
    each: impl Fn(Attributes<'_>, &mut T),
) -> io::Result<T> {
    let request = netfilter_message(Some(family), request);
    let mut attempts = 0;
    loop {
        let mut found = T::default();
        attempts += 1;
        match netlink.dump(&request, |message: RawNetfilter| each(message.attributes(), &mut found)) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted && attempts < ATTEMPTS => {}
            outcome => return outcome.map(|()| found),
        }
    }
}
