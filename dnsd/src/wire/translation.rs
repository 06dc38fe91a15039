//! IPv4 addresses inside IPv6 ones (RFC 6052).

use ipnet::Ipv6Net;

/// The byte of an IPv6 address that such an address leaves out.
const RESERVED: usize = 8;

/// Turns the A records of an answer into AAAA records.
#[derive(Clone, Copy)]
pub struct Translation {
    pub prefix: Ipv6Net,
    pub max_ttl: u32,
}

impl Translation {
    pub fn embed(self, ipv4: &[u8]) -> [u8; 16] {
        let mut address = self.prefix.network().octets();
        let places = (usize::from(self.prefix.prefix_len() / 8)..address.len()).filter(|place| *place != RESERVED);
        places.zip(ipv4).for_each(|(place, byte)| address[place] = *byte);
        address
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_follows_a_prefix_of_any_length_around_the_reserved_byte() {
        for (prefix, expected) in [
            ("2001:db8::/32", "2001:db8:102:304::"),
            ("2001:db8:aa00::/40", "2001:db8:aa01:203:4::"),
            ("2001:db8:aaaa::/48", "2001:db8:aaaa:102:3:400::"),
            ("2001:db8:aaaa:bb00::/56", "2001:db8:aaaa:bb01:2:304::"),
            ("2001:db8:aaaa:bbbb::/64", "2001:db8:aaaa:bbbb:1:203:400:0"),
            ("64:ff9b::/96", "64:ff9b::102:304"),
        ] {
            let address = Translation { prefix: prefix.parse().unwrap(), max_ttl: 0 }.embed(&[1, 2, 3, 4]);
            assert_eq!(std::net::Ipv6Addr::from(address).to_string(), expected);
        }
    }
}
