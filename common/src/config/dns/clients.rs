//! The settings that tell one client from another: access rules, the rate limit and DNS64.

use ipnet::{IpNet, Ipv6Net};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Domain, QueryType};
use crate::config::values::ranges;
use crate::config::{Faults, schema};

/// What to do with the queries that match all of `zones`, `types` and `clients`.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct AclRule {
    /// `block` answers REFUSED, `filter` gives an empty answer, and `drop` gives no reply.
    pub action: AclAction,
    /// Only names in these zones. By default, all.
    #[serde(default)]
    pub zones: Vec<Domain>,
    /// Only questions of these types. By default, all.
    #[serde(default)]
    pub types: Vec<QueryType>,
    /// Only clients in these ranges. By default, all.
    #[serde(default, deserialize_with = "ranges")]
    #[schemars(with = "Vec<schema::Range>")]
    pub clients: Vec<IpNet>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum AclAction {
    Allow,
    Block,
    Filter,
    Drop,
}

/// A limit on the queries of each client address. Those beyond it get SERVFAIL.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct RateLimitConfig {
    /// The steady rate. With 0, there is no limit.
    pub queries_per_second: u32,
    /// How many queries a client that has been quiet may send at once. With 0, those of one second.
    pub burst: u32,
}

impl RateLimitConfig {
    pub(super) fn validate(&self, faults: &mut Faults) {
        if self.burst > 0 && self.queries_per_second == 0 {
            faults.add("dns.rateLimit.burst", "it has no effect without queriesPerSecond");
        }
    }
}

/// Makes up IPv6 addresses, which lead to a NAT64 gateway, for names that have only IPv4 ones (RFC 6147).
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Dns64Config {
    /// Whether it does.
    pub enabled: bool,
    /// The gateway's prefix, of 32, 40, 48, 56, 64 or 96 bits.
    #[schemars(with = "schema::Range")]
    pub prefix: Ipv6Net,
    /// Only names in these zones. By default, all.
    pub zones: Vec<Domain>,
    /// Whether made-up addresses also replace a name's own IPv6 addresses.
    pub translate_all: bool,
    /// Whether clients that ask over IPv4 get them too.
    #[serde(rename = "allowIPv4")]
    pub allow_ipv4: bool,
}

impl Default for Dns64Config {
    fn default() -> Self {
        let prefix = Ipv6Net::new_assert([0x64, 0xff9b, 0, 0, 0, 0, 0, 0].into(), 96);
        Self { enabled: false, prefix, zones: Vec::new(), translate_all: false, allow_ipv4: false }
    }
}

impl Dns64Config {
    pub(super) fn validate(&self, faults: &mut Faults) {
        if ![32, 40, 48, 56, 64, 96].contains(&self.prefix.prefix_len()) {
            faults.add("dns.dns64.prefix", "expected a prefix of 32, 40, 48, 56, 64 or 96 bits");
        }
    }
}
