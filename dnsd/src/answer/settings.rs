//! Everything but the cluster that answers depend on. It is immutable, and replaced whole.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use portolan_common::config::{Config, Domain, UpstreamAddress};

use super::cluster::Zone;
use super::hosts::Hosts;
use super::rules::Rules;
use crate::Error;
use crate::access::Access;
use crate::forward::{Forwarder, Plan};
use crate::query_log::QueryLog;

pub struct Settings {
    pub access: Access,
    pub rules: Rules,
    pub hosts: Hosts,
    pub zone: Zone,
    pub forwarder: Arc<Forwarder>,
    pub query_log: Option<QueryLog>,
    pub max_udp_size: u16,
    pub max_tcp_connections: usize,
}

/// What the node adds to the configuration.
#[derive(Default)]
pub struct NodeFacts<'a> {
    pub nameservers: &'a [UpstreamAddress],
    pub hosts: &'a [(Domain, IpAddr)],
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
        let (rules, hosts) = (Rules::new(dns), Hosts::new(dns, node.hosts));
        Ok(Self {
            access: Access::new(config, node.interfaces),
            zone: Zone::new(dns, rules.names().chain(hosts.names()).chain(forwarder.stub_zones())),
            rules,
            hosts,
            forwarder,
            query_log: dns.query_log.enabled.then(|| QueryLog::start(&dns.query_log)).transpose()?,
            max_udp_size: dns.max_udp_size,
            max_tcp_connections: dns.max_tcp_connections.into(),
        })
    }
}
