//! The Corefile of NodeLocal DNSCache: it binds an address of its own, and forwards cluster names to CoreDNS.

use std::net::IpAddr;

use super::Dns;
use super::server::Server;
use super::zone::Zone;

/// The cache fills these in as it starts, so they are still in its ConfigMap.
const CLUSTER_DNS: &str = "__PILLAR__CLUSTER__DNS__";
pub const UPSTREAM_SERVERS: &str = "__PILLAR__UPSTREAM__SERVERS__";
/// An installer fills this in, so it is only in the manifest.
const DOMAIN: &str = "__pillar__dns__domain__";

pub struct NodeLocal<'a> {
    /// How its `forward` lines name CoreDNS.
    cluster_dns: Vec<&'a str>,
}

impl<'a> NodeLocal<'a> {
    pub fn detect(servers: &[Server<'a>]) -> Option<Self> {
        if servers.iter().any(|server| server.has("kubernetes")) || !servers.iter().any(|server| server.has("bind")) {
            return None;
        }
        // Only CoreDNS gets the whole of one of these zones.
        let to_cluster_dns = ["cluster.local", "in-addr.arpa"].into_iter().find_map(|zone| {
            let server = servers.iter().find(|server| server.zones.contains(&Zone::known(zone)))?;
            targets(server)
        });
        Some(Self { cluster_dns: to_cluster_dns.unwrap_or_else(|| vec![CLUSTER_DNS]) })
    }

    pub fn is_cluster_dns(&self, targets: &[&str]) -> bool {
        targets == self.cluster_dns || targets == [CLUSTER_DNS]
    }
}

fn targets<'a>(server: &Server<'a>) -> Option<Vec<&'a str>> {
    Some(server.plugins("forward").next()?.arguments().get(1..)?.to_vec())
}

impl Dns<'_> {
    /// `is_alone` says that CoreDNS's own Corefile was not given.
    pub(super) fn node_local(&mut self, node_local: &NodeLocal, servers: &[Server], is_alone: bool) {
        let passed_on: Vec<_> =
            servers.iter().filter(|server| targets(server).is_some_and(|to| node_local.is_cluster_dns(&to))).collect();
        let setting = &servers[0].line.setting;
        if is_alone {
            self.guess_cluster_domain(&passed_on);
        }
        if is_alone && self.kube_dns.is_none() {
            let reason = "this cache passes queries to CoreDNS or kube-dns, whose settings are not here. Pass both \
                          ConfigMaps in one List";
            self.draft.lost(setting, reason);
        }
        let has_rules =
            !self.draft.config.dns.hosts.is_empty() || !self.answers.is_empty() || !self.rewrites.is_empty();
        let has_stub_zones = self.routes.keys().any(|zone| !zone.is_root());
        if (has_rules || has_stub_zones) && !passed_on.iter().any(|server| server.is_root()) {
            let reason = "CoreDNS's hosts, rules and stub zones now also hold for names that this cache kept from it";
            self.draft.changed(setting, reason);
        }
        self.bound_addresses(servers);
    }

    /// Operators pass further zones to CoreDNS, for its hosts and stub zones, and write them in any order. Installers
    /// put `health` in the block of the cluster domain.
    fn guess_cluster_domain(&mut self, passed_on: &[&Server]) {
        let zones = passed_on.iter().flat_map(|server| server.zones.iter().map(move |zone| (server, zone)));
        let mut zones: Vec<_> = zones.filter(|(_, zone)| !zone.is_reverse() && !zone.is_root()).collect();
        if zones.iter().any(|(_, zone)| **zone == self.cluster_domain()) {
            return;
        }
        if zones.iter().any(|(server, _)| server.has("health")) {
            zones.retain(|(server, _)| server.has("health"));
        } else if passed_on.iter().any(|server| server.is_root()) {
            // The cluster domain needs no block of its own then.
            zones.clear();
        }
        match zones[..] {
            [] => {}
            [(server, zone)] if *zone != Zone::known(DOMAIN) => {
                let setting = &server.line.setting;
                self.settle(setting, "clusterDomain", zone.domain(), |config| &mut config.dns.cluster_domain);
                let reason =
                    format!("{zone} is taken for the cluster domain. Compare it with the kubelets' clusterDomain");
                self.draft.changed(setting, reason);
            }
            [(server, _), ..] => self.draft.lost(
                &server.line.setting,
                "this Corefile does not tell the cluster domain. Set dns.clusterDomain if it is not cluster.local",
            ),
        }
    }

    fn bound_addresses(&mut self, servers: &[Server]) {
        for line in servers.iter().flat_map(|server| server.plugins("bind")) {
            for (index, word) in line.arguments().into_iter().enumerate() {
                let extra = &mut self.draft.config.dns.extra_addresses;
                match word.parse::<IpAddr>() {
                    Ok(address) if extra.contains(&address) => {}
                    Ok(address) if address.is_unspecified() => {
                        self.draft.lost(&line.setting, "put a listener on every address in dns.listen")
                    }
                    // Its own address comes first, and then perhaps the DNS Service's.
                    Ok(address) if index == 0 || matches!(address, IpAddr::V4(ip) if ip.is_link_local()) => {
                        extra.push(address)
                    }
                    Ok(_) => self.draft.unneeded(
                        &line.setting,
                        format!("{word} is taken for the DNS Service's address, which is found in the cluster"),
                    ),
                    Err(_) => self.draft.lost(&line.setting, format!("{word} is not an address")),
                }
            }
        }
    }
}
