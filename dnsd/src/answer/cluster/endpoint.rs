//! The label of an endpoint: its hostname, perhaps its pod's name, or else its address with dashes.

use std::io::Write;
use std::net::IpAddr;

use portolan_common::model::Endpoint;
use smallvec::SmallVec;

/// The longest address in text, and one more.
const MAX_ADDRESS: usize = 46;

/// One address of an endpoint, as its label tells it from the others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host<'a> {
    Named(&'a [u8]),
    Unnamed(IpAddr),
}

impl<'a> Host<'a> {
    /// Each address of the endpoint with its label, or nothing if it is not ready.
    pub fn all_of(endpoint: &'a Endpoint, pod_names: bool) -> impl Iterator<Item = (Self, IpAddr)> {
        let hostname = endpoint.hostname().or(endpoint.pod_name().filter(|_| pod_names));
        let hostname = hostname.map(|name| Self::labelled(name.as_bytes()));
        let addresses = endpoint.addresses().filter(|_| endpoint.ready);
        addresses.map(move |address| (hostname.unwrap_or(Self::Unnamed(address)), address))
    }

    /// A hostname that spells an address is the same label as that of an endpoint with the address and no hostname.
    fn labelled(hostname: &'a [u8]) -> Self {
        undash(hostname).map(Self::Unnamed).filter(|host| *host.label() == *hostname).unwrap_or(Self::Named(hostname))
    }

    pub fn is_named(self) -> bool {
        matches!(self, Self::Named(_))
    }

    pub fn label(self) -> SmallVec<[u8; 16]> {
        let address = match self {
            Self::Named(name) => return SmallVec::from_slice(name),
            Self::Unnamed(address) => address,
        };
        let mut text = [0; MAX_ADDRESS];
        // Every address fits.
        let _ = write!(&mut text[..], "{address}");
        let text = text.into_iter().take_while(|byte| *byte != 0);
        let mut label: SmallVec<_> = text.map(|byte| if byte.is_ascii_hexdigit() { byte } else { b'-' }).collect();
        if label.ends_with(b"-") {
            label.push(b'0');
        }
        label
    }
}

/// Reads `10-244-1-7` or `fd00--7`.
pub fn undash(label: &[u8]) -> Option<IpAddr> {
    if !label.iter().all(|byte| byte.is_ascii_hexdigit() || *byte == b'-') {
        return None;
    }
    [b'.', b':'].into_iter().find_map(|separator| {
        let text: SmallVec<[u8; 64]> = label.iter().map(|&byte| if byte == b'-' { separator } else { byte }).collect();
        str::from_utf8(&text).ok()?.parse().ok()
    })
}
