//! Everything but the cluster that answers depend on. It is immutable, and replaced whole.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use portolan_common::config::{Config, Domain, UpstreamAddress};

use super::acl::Acl;
use super::autopath::{Autopath, NodeSearch};
use super::cluster::Zone;
use super::dns64::Dns64;
use super::hosts::Hosts;
use super::records::Records;
use super::rules::Rules;
use super::zone_file::ZoneData;
use super::zones::Zones;
use crate::Error;
use crate::access::Access;
use crate::fairness::RateLimit;
use crate::forward::{Forwarder, Plan};
use crate::query_log::QueryLog;

pub struct Settings {
    pub access: Access,
    pub rate_limit: Option<RateLimit>,
    pub acl: Acl,
    pub rules: Rules,
    pub hosts: Hosts,
    pub records: Records,
    /// The cluster domain.
    pub zone: Zone,
    pub zones: Zones,
    pub dns64: Option<Dns64>,
    pub autopath: Option<Autopath>,
    pub forwarder: Arc<Forwarder>,
    pub query_log: Option<QueryLog>,
    pub needs_pods: bool,
    pub max_udp_size: u16,
    pub max_tcp_connections: usize,
    /// What is wrong with the files that they are made from.
    pub faults: Vec<String>,
}

/// What the node adds to the configuration.
#[derive(Default)]
pub struct NodeFacts<'a> {
    pub nameservers: &'a [UpstreamAddress],
    pub search: Option<NodeSearch<'a>>,
    pub hosts: &'a [(Domain, IpAddr)],
    /// What the `path` of each of `dns.zoneFiles` holds.
    pub zones: Vec<Option<Arc<ZoneData>>>,
    pub faults: Vec<String>,
    pub interfaces: &'a [IpNet],
}

impl Settings {
    /// Takes over the forwarder of `previous`, with its cache, unless something about forwarding has changed.
    pub fn new(config: &Config, node: &NodeFacts, previous: Option<&Self>) -> Result<Self, Error> {
        let dns = &config.dns;
        let plan = Plan::new(dns, node.nameservers);
        let forwarder = match previous.filter(|previous| previous.forwarder.plan == plan) {
            Some(previous) => previous.forwarder.clone(),
            None => Arc::new(Forwarder::new(plan)?),
        };
        let (rules, hosts, records) = (Rules::new(dns), Hosts::new(dns, node.hosts), Records::new(dns));
        let zones = Zones::new(dns, &node.zones);
        let names = rules.names().chain(hosts.names()).chain(records.names()).chain(zones.names());
        Ok(Self {
            access: Access::new(config, node.interfaces),
            rate_limit: RateLimit::new(&dns.rate_limit),
            acl: Acl::new(&dns.acl),
            zone: Zone::cluster(dns, names.chain(forwarder.stub_zones())),
            rules,
            hosts,
            records,
            zones,
            dns64: Dns64::new(&dns.dns64),
            autopath: Autopath::new(dns, node.search),
            forwarder,
            query_log: dns.query_log.enabled.then(|| QueryLog::start(&dns.query_log)).transpose()?,
            needs_pods: dns.needs_pods(),
            max_udp_size: dns.max_udp_size,
            max_tcp_connections: dns.max_tcp_connections.into(),
            faults: node.faults.clone(),
        })
    }
}
