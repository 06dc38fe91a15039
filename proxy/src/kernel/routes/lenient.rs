//! Reads links and addresses whose names are any bytes, as Linux allows. The library takes only UTF-8.

use netlink_packet_core::{DecodeError, NetlinkDeserializable, NetlinkHeader, NlasIterator};
use netlink_packet_route::RouteNetlinkMessage;

/// `IFLA_IFNAME`, and also `IFA_LABEL`.
const NAME: u16 = 3;
const ATTRIBUTE_HEADER: usize = 4;

/// A name has `?` for each byte that is not ASCII, and any other attribute that cannot be read is left out.
pub(crate) struct Lenient(pub RouteNetlinkMessage);

impl NetlinkDeserializable for Lenient {
    type Error = DecodeError;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        let read = |payload: &[u8]| RouteNetlinkMessage::deserialize(header, payload).map(Self);
        read(payload).or_else(|error| {
            let length = match header.message_type {
                libc::RTM_NEWLINK => 16,
                libc::RTM_NEWADDR => 8,
                _ => return Err(error),
            };
            let (fixed, attributes) = payload.split_at_checked(length).ok_or(error)?;
            let mut kept = fixed.to_vec();
            for attribute in NlasIterator::new(attributes).map_while(Result::ok) {
                let mut bytes = attribute.into_inner()[..attribute.length().into()].to_vec();
                if attribute.kind() == NAME {
                    bytes[ATTRIBUTE_HEADER..].iter_mut().filter(|byte| !byte.is_ascii()).for_each(|byte| *byte = b'?');
                }
                bytes.resize(bytes.len().next_multiple_of(4), 0);
                if read(&[fixed, &bytes].concat()).is_ok() {
                    kept.extend(bytes);
                }
            }
            read(&kept)
        })
    }
}
