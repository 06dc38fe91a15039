//! Netfilter messages. Dumps are read in place: decoding each attribute into a value is several times slower.

use std::convert::Infallible;

use netlink_packet_core::{NetlinkDeserializable, NetlinkHeader, NlaBuffer, NlasIterator};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use portolan_common::model::Family;

const HEADER: usize = 4;

pub(crate) fn netfilter_message(family: Option<Family>, body: impl Into<NetfilterMessageInner>) -> NetfilterMessage {
    let family = match family {
        None => NetfilterProtoFamily::Unspec,
        Some(Family::V4) => NetfilterProtoFamily::IPv4,
        Some(Family::V6) => NetfilterProtoFamily::IPv6,
    };
    NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), body)
}

pub(crate) struct RawNetfilter(Vec<u8>);

impl RawNetfilter {
    pub fn attributes(&self) -> Attributes<'_> {
        Attributes::of(&self.0)
    }
}

impl NetlinkDeserializable for RawNetfilter {
    type Error = Infallible;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self(payload.to_vec()))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    /// Those of a message, which follow its netfilter header.
    pub fn of(payload: &'a [u8]) -> Self {
        Self(payload.get(HEADER..).unwrap_or_default())
    }

    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        self.all().find(|attribute| attribute.kind() == kind).map(|attribute| value(&attribute))
    }

    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.bytes(kind)?.try_into().ok()
    }

    pub fn text(self, kind: u16) -> Option<&'a str> {
        str::from_utf8(self.bytes(kind)?.strip_suffix(b"\0")?).ok()
    }

    pub fn nested(self, kind: u16) -> Option<Self> {
        self.bytes(kind).map(Self)
    }

    /// The items of a list.
    pub fn items(self) -> impl Iterator<Item = Self> {
        self.all().map(|attribute| Self(value(&attribute)))
    }

    fn all(self) -> impl Iterator<Item = NlaBuffer<&'a [u8]>> {
        NlasIterator::new(self.0).map_while(Result::ok)
    }
}

fn value<'a>(attribute: &NlaBuffer<&'a [u8]>) -> &'a [u8] {
    &attribute.into_inner()[4..usize::from(attribute.length())]
}
