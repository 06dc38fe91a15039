//! What `explain` is given: whatever an operator has copied from an error message.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use portolan_common::model::ServiceKey;

use crate::admin::report::Place;

const EXPECTED: &str = "expected NAMESPACE/NAME in lower case, an address, a port or a DNS name";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    Service(ServiceKey),
    Address(Place),
    Name(String),
}

impl FromStr for Subject {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let host = match (text.split_once("://"), text.split_once('/')) {
            (Some((_, rest)), _) => {
                rest.split(['/', '?', '#']).next().and_then(|it| it.rsplit('@').next()).unwrap_or_default()
            }
            // A protocol or a path follows a port.
            (None, Some((front, last))) if front.contains(':') && !last.starts_with(|it: char| it.is_ascii_digit()) => {
                front
            }
            (None, Some((front, last))) if is_protocol(last) && front.parse::<u16>().is_ok() => front,
            (None, Some(_)) => return ServiceKey::parse(text).map(Self::Service).ok_or(EXPECTED),
            (None, None) => text,
        };
        // In `dial tcp 10.96.0.80:80: connect: ...`, a colon follows.
        let host = host.strip_suffix(':').filter(|_| !host.ends_with("::")).unwrap_or(host);
        if let Some(place) = place(host) {
            return Ok(Self::Address(place));
        }
        let name = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(name, _)| name);
        if name.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') && name != "." {
            return Err("that is neither an address nor a port");
        }
        let is_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_*".contains(&byte));
        is_name.then(|| Self::Name(name.into())).ok_or(EXPECTED)
    }
}

/// As [`FromStr`] reads it.
impl std::fmt::Display for Subject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Service(key) => key.fmt(f),
            Self::Address(Place { ip: None, port }) => port.unwrap_or_default().fmt(f),
            Self::Address(place) => place.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

fn is_protocol(text: &str) -> bool {
    ["tcp", "udp", "sctp"].iter().any(|protocol| text.eq_ignore_ascii_case(protocol))
}

fn place(text: &str) -> Option<Place> {
    let (ip, port) = match (text.parse::<SocketAddr>(), text.trim_matches(['[', ']']).parse::<IpAddr>()) {
        (Ok(socket), _) => (Some(socket.ip()), Some(socket.port())),
        (_, Ok(ip)) => (Some(ip), None),
        _ => (None, Some(text.strip_prefix(':').unwrap_or(text).parse().ok()?)),
    };
    Some(Place { ip: ip.map(|ip| ip.to_canonical()), port })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_error_messages_hold_is_understood() {
        for (text, expected) in [
            ("shop/web", "Service shop/web"),
            ("shop1/tcp", "Service shop1/tcp"),
            ("10.96.0.80", "Address 10.96.0.80"),
            (" 10.96.0.80:80: ", "Address 10.96.0.80:80"),
            ("10.96.0.80:80/TCP", "Address 10.96.0.80:80"),
            ("https://user@[fd00::1]:443/a/b?c", "Address [fd00::1]:443"),
            ("10.96.0.80:80/health/live", "Address 10.96.0.80:80"),
            ("[fd00::1]", "Address fd00::1"),
            ("fd00::", "Address fd00::"),
            ("::ffff:10.0.0.1", "Address 10.0.0.1"),
            (":30080", "Address 30080"),
            ("30080/udp", "Address 30080"),
            ("web", "Name web"),
            ("http://Web.shop:8080/health", "Name Web.shop"),
            ("_http._tcp.web.shop.svc.cluster.local.", "Name _http._tcp.web.shop.svc.cluster.local."),
        ] {
            let subject: Subject = text.parse().unwrap();
            assert_eq!(format!("{} {subject}", format!("{subject:?}").split('(').next().unwrap()), expected);
            assert_eq!(subject.to_string().parse(), Ok(subject));
        }
        for text in [
            "",
            "Shop/Web",
            "a/b/c",
            "10.96.0.800",
            "10.96.0.0/12",
            "fd00::/64",
            "70000",
            "a b",
            "a\u{1b}[2J",
            "10.0.0.1:99999",
        ] {
            assert!(text.parse::<Subject>().is_err(), "{text:?}");
        }
    }
}
