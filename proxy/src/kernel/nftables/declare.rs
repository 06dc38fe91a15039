//! How a set is declared to the kernel, with the notes that the host's `nft` needs to print it.
//!
//! The kernel stores types and notes without reading them. Their numbers are those of `nft` and libnftnl.

use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::nftables::{SetAttribute, SetDescription, SetFlags};
use portolan_common::model::Family;

use super::rule::Field;
use super::sets::{Set, Values};
use crate::kernel::netlink::nested;

const NOTE_KEY_ORDER: u8 = 0;
const NOTE_VALUE_ORDER: u8 = 1;
const NOTE_KEY_TYPEOF: u8 = 3;
const NOTE_VALUE_TYPEOF: u8 = 4;

const EXPRESSION_VERDICT: u32 = 1;
const EXPRESSION_PAYLOAD: u32 = 7;
const EXPRESSION_META: u32 = 9;
const EXPRESSION_CONCAT: u32 = 13;
const EXPRESSION_NUMGEN: u32 = 23;

pub fn attributes(set: Set, family: Family) -> Vec<SetAttribute> {
    let key = set.key();
    let mut attributes = vec![
        SetAttribute::Name(set.to_string()),
        SetAttribute::KeyType(data_type(key, family)),
        SetAttribute::KeyLen(length(key, family)),
    ];
    let mut notes = [number(NOTE_KEY_ORDER, byte_order(key)), note(NOTE_KEY_TYPEOF, &type_of(key, family))].concat();
    let mut flags = SetFlags::Map;
    match set.values() {
        Values::None => flags = SetFlags::empty(),
        Values::Verdict => {
            attributes.push(SetAttribute::DataType(libc::NFT_DATA_VERDICT));
            notes.extend(note(NOTE_VALUE_TYPEOF, &expression(EXPRESSION_VERDICT, &[])));
        }
        Values::Fields(value) => {
            attributes.push(SetAttribute::DataType(data_type(value, family)));
            attributes.push(SetAttribute::DataLen(length(value, family)));
            notes.extend(number(NOTE_VALUE_ORDER, byte_order(value)));
            notes.extend(note(NOTE_VALUE_TYPEOF, &type_of(value, family)));
        }
    }
    if let Some(limit) = set.limit() {
        flags |= SetFlags::Timeout | SetFlags::Eval;
        attributes.push(SetAttribute::Description(vec![SetDescription::Size(limit)]));
    } else if set == Set::Lease {
        flags |= SetFlags::Timeout | SetFlags::Eval;
    } else if set == Set::Ranges {
        flags |= SetFlags::Interval | SetFlags::Concat;
        let width = |field: &Field| DefaultNla::new(1, field.width(family).to_be_bytes().to_vec());
        let widths = key.iter().map(|field| nested(1, &width(field))).collect();
        attributes.push(SetAttribute::Description(vec![SetDescription::Concat(widths)]));
    }
    attributes.extend([SetAttribute::Flags(flags), SetAttribute::UserData(notes)]);
    attributes
}

/// The user data of a table with this comment.
pub fn comment(text: &str) -> Vec<u8> {
    note(0, format!("{text}\0").as_bytes())
}

fn length(fields: &[Field], family: Family) -> u32 {
    fields.iter().map(|field| field.width(family).next_multiple_of(4)).sum()
}

fn data_type(fields: &[Field], family: Family) -> u32 {
    let one = |field: &Field| match (field, family) {
        (Field::Source | Field::Destination, Family::V4) => 7,
        (Field::Source | Field::Destination, Family::V6) => 8,
        (Field::Protocol, _) => 12,
        (Field::Port | Field::SourcePort, _) => 13,
        (Field::Tag, _) => 23,
        _ => 4,
    };
    fields.iter().fold(0, |all, field| all << 6 | one(field))
}

fn byte_order(fields: &[Field]) -> u32 {
    match fields {
        [Field::Tag] => 1,
        [_] => 2,
        _ => 0,
    }
}

fn type_of(fields: &[Field], family: Family) -> Vec<u8> {
    let one = |field: &Field| {
        let (kind, numbers): (_, &[u32]) = match (field, family) {
            (Field::Source, Family::V4) => (EXPRESSION_PAYLOAD, &[12, 11]),
            (Field::Destination, Family::V4) => (EXPRESSION_PAYLOAD, &[12, 12]),
            (Field::Source, Family::V6) => (EXPRESSION_PAYLOAD, &[13, 8]),
            (Field::Destination, Family::V6) => (EXPRESSION_PAYLOAD, &[13, 9]),
            (Field::SourcePort, _) => (EXPRESSION_PAYLOAD, &[11, 1]),
            (Field::Port, _) => (EXPRESSION_PAYLOAD, &[11, 2]),
            (Field::Protocol, _) => (EXPRESSION_META, &[libc::NFT_META_L4PROTO as u32]),
            (Field::Random(below), _) => (EXPRESSION_NUMGEN, &[libc::NFT_NG_RANDOM as u32, *below, 0]),
            _ => (EXPRESSION_META, &[libc::NFT_META_PRIORITY as u32]),
        };
        expression(kind, &(0..).zip(numbers).flat_map(|(index, value)| number(index, *value)).collect::<Vec<_>>())
    };
    match fields {
        [field] => one(field),
        _ => {
            let parts: Vec<_> = (0..).zip(fields).flat_map(|(index, field)| note(index, &one(field))).collect();
            expression(EXPRESSION_CONCAT, &parts)
        }
    }
}

fn expression(kind: u32, details: &[u8]) -> Vec<u8> {
    [number(0, kind), note(1, details)].concat()
}

fn number(kind: u8, value: u32) -> Vec<u8> {
    note(kind, &value.to_ne_bytes())
}

fn note(kind: u8, bytes: &[u8]) -> Vec<u8> {
    [&[kind, bytes.len() as u8], bytes].concat()
}
