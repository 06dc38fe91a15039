//! Addresses and ranges as Kubernetes reads them, which is more leniently than Rust does.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use serde::Deserialize;

use super::{Metadata, Problems, Text, from_json, list};
use crate::model::Body;

/// Old objects may have leading zeros, which are decimal, or an IPv4 address mapped into IPv6.
fn parse_address(text: &str) -> Option<IpAddr> {
    let text = text.trim();
    text.parse::<IpAddr>().map(|address| address.to_canonical()).ok().or_else(|| {
        let dotted = text.strip_prefix("::ffff:").unwrap_or(text);
        let decimal = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit()).then(|| part.parse().ok())?;
        let octets: Vec<u8> = dotted.split('.').map(decimal).collect::<Option<_>>()?;
        Some(Ipv4Addr::from(<[u8; 4]>::try_from(octets).ok()?).into())
    })
}

fn parse_range(text: &str) -> Option<IpNet> {
    let (written, length) = text.trim().split_once('/')?;
    let (address, length) = (parse_address(written)?, length.parse::<u8>().ok()?);
    let mapped = address.is_ipv4() && written.contains(':');
    IpNet::new(address, if mapped { length.checked_sub(96)? } else { length }).ok().map(|range| range.trunc())
}

impl Problems {
    pub(super) fn address(&mut self, field: &str, text: &str) -> Option<IpAddr> {
        let address = parse_address(text).filter(|address| !address.is_unspecified() && !address.is_multicast());
        if address.is_none() {
            self.note(format_args!("{field} {text:?} is left out: it is not a unicast IP address"));
        }
        address
    }

    pub(super) fn ranges(&mut self, field: &str, texts: &[Text<'_>]) -> Vec<IpNet> {
        let read = |Text(text): &Text<'_>| {
            let range = parse_range(text);
            if range.is_none() {
                self.note(format_args!("{field} {text:?} is left out: it is not a range such as 192.0.2.0/24"));
            }
            range
        };
        texts.iter().filter_map(read).collect()
    }
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct ServiceCidr<'a> {
    metadata: Metadata<'a>,
    spec: Option<Spec<'a>>,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Spec<'a> {
    cidrs: Option<Vec<Text<'a>>>,
}

pub(super) fn service_cidr<'a>(json: &'a str, problems: &mut Problems) -> serde_json::Result<(Metadata<'a>, Body)> {
    let ServiceCidr { metadata, spec } = from_json(json)?;
    let ranges = problems.ranges("cidr", list(&spec.and_then(|spec| spec.cidrs)));
    Ok((metadata, Body::ServiceCidr(ranges.into())))
}
