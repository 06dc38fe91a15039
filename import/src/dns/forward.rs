//! The `forward` plugin, and `proxy`, which came before it.

use portolan_common::config::UpstreamPolicy;

use super::kube_dns::KubeDns;
use super::node_local::{NodeLocal, UPSTREAM_SERVERS};
use super::server::Server;
use super::upstreams::{RESOLV_CONF, Transport, upstream};
use super::zone::{REVERSE, Zone};
use super::{Dns, number, unknown_options};
use crate::corefile::Line;
use crate::note::{Error, Setting};

fn lines<'a>(server: &Server<'a>) -> impl Iterator<Item = &'a Line> {
    server.plugins("forward").chain(server.plugins("proxy"))
}

impl Dns<'_> {
    /// Says whether the block still sends anything out of the cluster.
    pub(super) fn forwards(&mut self, server: &Server, node_local: Option<&NodeLocal>) -> Result<bool, Error> {
        let mut forwards = false;
        // The first line that covers a name gets it.
        let mut covered: Vec<Zone> = Vec::new();
        // The zones that lines have excepted, and that no later one has taken.
        let mut holes: Vec<(Zone, Setting)> = Vec::new();
        for line in lines(server) {
            let [from, ref targets @ ..] = line.arguments()[..] else {
                self.draft.lost(&line.setting, "expected a zone and its upstreams");
                continue;
            };
            let mut zones = server.zones_of(line, &[from], self.draft);
            let excepted = self.exceptions(server, line, &zones);
            let takes = |hole: &Zone| {
                zones.iter().any(|zone| zone.holds(hole)) && !excepted.iter().any(|(zone, _)| zone.holds(hole))
            };
            let filled: Vec<_> = holes.extract_if(.., |(hole, _)| takes(hole)).map(|(hole, _)| hole).collect();
            zones.retain(|zone| {
                let is_open = holes.iter().any(|(hole, _)| hole.holds(zone));
                let obstacle = self.obstacle(server, zone, if is_open { &[] } else { &covered });
                if let Some(obstacle) = obstacle.filter(|_| filled.is_empty()) {
                    self.draft.unneeded(&line.setting, format!("it had no effect on {zone}: {obstacle}"));
                }
                obstacle.is_none()
            });
            zones.extend(filled);
            covered.extend(zones.iter().cloned());
            holes.extend(excepted.into_iter().filter(|(hole, _)| zones.iter().any(|zone| zone.holds(hole))));
            if node_local.is_some_and(|node_local| node_local.is_cluster_dns(targets)) {
                self.draft.unneeded(&line.setting, "Portolan answers in the place of the cluster's DNS");
                continue;
            }
            zones.retain(|zone| {
                let is_cluster = *zone == self.cluster_domain();
                if is_cluster {
                    self.draft.lost(&line.setting, format!("{zone} is the cluster domain, which is never forwarded"));
                }
                !is_cluster
            });
            if zones.is_empty() {
                continue;
            }
            // NodeLocal DNSCache puts these in the place of its placeholder, and then asks over UDP.
            let of_kube_dns = self.kube_dns.filter(|_| targets == [UPSTREAM_SERVERS]).and_then(KubeDns::upstreams);
            let transport = self.options(line);
            let target = match &of_kube_dns {
                Some(words) => self.target(&line.setting, words, &Transport::default())?,
                None => self.target(&line.setting, targets, &transport)?,
            };
            let Some(target) = target else { continue };
            forwards = true;
            for zone in zones {
                self.note_overlap(server, line, &zone);
                self.route(&line.setting, zone, &target);
            }
        }
        self.excepted.extend(holes);
        let is_answered = |zone: &Zone| {
            covered.iter().any(|outer| outer.holds(zone))
                || self.own_zones.iter().any(|own| own.zone == *zone && !own.falls_through)
                || (server.has("kubernetes") && self.cluster_zones.contains(zone))
        };
        if !server.is_root() && !server.zones.iter().all(is_answered) {
            self.draft.changed(&server.line.setting, "names that this block does not answer are forwarded like others");
        }
        Ok(forwards)
    }

    /// The zones inside `zones` that the line leaves to later ones.
    fn exceptions(&mut self, server: &Server, line: &Line, zones: &[Zone]) -> Vec<(Zone, Setting)> {
        let mut all = Vec::new();
        for option in line.block().iter().filter(|option| option.name() == "except" && !option.arguments().is_empty()) {
            for zone in server.zones_of(option, &option.arguments(), self.draft) {
                if self.cluster_domain().holds(&zone) {
                    self.draft.unneeded(&option.setting, format!("cluster names such as {zone} are never forwarded"));
                } else if zones.iter().any(|outer| outer.holds(&zone) && *outer != zone) {
                    all.push((zone, option.setting.clone()));
                } else {
                    self.draft.lost(&option.setting, format!("{zone} is not inside the zone that is forwarded"));
                }
            }
        }
        all
    }

    /// For us the longest zone decides between the cluster and a stub zone, and the cluster wins a tie.
    fn note_overlap(&mut self, server: &Server, line: &Line, zone: &Zone) {
        let is_all_reverse = REVERSE.into_iter().any(|reverse| zone.holds(&Zone::known(reverse)));
        if server.has("kubernetes") {
            if !is_all_reverse && self.cluster_zones.iter().any(|own| own.holds(zone)) {
                let reason = format!("all names in {zone} are forwarded, even those that `kubernetes` answered first");
                self.draft.changed(&line.setting, reason);
            }
        } else if is_all_reverse && !zone.is_root() {
            self.draft.changed(&line.setting, "the reverse names of Services and endpoints are answered first");
        }
    }

    /// What answers for the whole zone before a `forward` line is reached.
    fn obstacle(&self, server: &Server, zone: &Zone, covered: &[Zone]) -> Option<&'static str> {
        let passes = |option: &Line| {
            let holds = |word: &&str| Zone::named(word).is_ok_and(|passed| passed.shared(zone).is_some());
            option.name() == "fallthrough" && (option.arguments().is_empty() || option.arguments().iter().any(holds))
        };
        if covered.iter().any(|earlier| earlier.holds(zone)) {
            Some("an earlier `forward` takes it")
        } else if self.own_zones.iter().any(|own| !own.falls_through && own.zone.holds(zone) && server.gets(&own.zone))
        {
            Some("another plugin of this block answers first")
        } else if self.cluster_domain().holds(zone)
            && server.plugins("kubernetes").any(|line| !line.block().iter().any(passes))
        {
            Some("`kubernetes` answers first")
        } else {
            None
        }
    }

    /// Returns the options that belong to each upstream.
    fn options<'a>(&mut self, line: &'a Line) -> Transport<'a> {
        let (mut force_tcp, mut server_name, mut policy) = (None, None, UpstreamPolicy::Random);
        for option in line.block() {
            let setting = &option.setting;
            match option.words()[..] {
                ["force_tcp"] => force_tcp = Some(option),
                ["tls_servername", name] => {
                    server_name = name.parse().map_err(|cause: String| self.draft.lost(setting, cause)).ok()
                }
                ["tls"] | ["policy", "random"] => {}
                ["tls", ref paths @ ..] => {
                    if paths.len() > 1 {
                        self.draft.lost(setting, "Portolan shows no client certificate");
                    }
                    if let [authority] | [_, _, authority] = paths {
                        self.settle(setting, "caFile", Some(authority.into()), |config| &mut config.dns.ca_file);
                        self.draft
                            .changed(setting, format!("mount {authority} in Portolan's pod, or DNS cannot start"));
                    }
                }
                ["policy", "sequential"] => policy = UpstreamPolicy::Sequential,
                ["policy", "round_robin"] => self.draft.changed(setting, "upstreams are picked at random"),
                ["max_concurrent", ..] => {
                    if let Some(limit) = number::<u64>(option, self.draft) {
                        // For CoreDNS, 0 is no limit.
                        let own = u16::try_from(limit).ok().filter(|limit| *limit > 0).unwrap_or(u16::MAX);
                        if u64::from(own) != limit {
                            self.draft.changed(setting, format!("the highest limit is {own}"));
                        }
                        self.settle(setting, "maxConcurrent", own, |config| &mut config.dns.max_concurrent);
                    }
                }
                ["prefer_udp"] => self.draft.unneeded(setting, "upstreams are asked over UDP first"),
                ["health_check" | "max_fails" | "expire" | "fail_timeout", ..] => {
                    self.draft.changed(setting, "upstreams are checked, and connections closed, by fixed rules");
                }
                ["except", ..] => {}
                _ => unknown_options([option], self.draft),
            }
        }
        // With one upstream there is no choice to make.
        if !matches!(line.arguments()[..], [_, only] if upstream(only, &Transport::default()).is_ok()) {
            self.settle(&line.setting, "upstreamPolicy", policy, |config| &mut config.dns.upstream_policy);
        }
        Transport { force_tcp, server_name }
    }

    /// CoreDNS fails external names unless a line forwards them.
    pub(super) fn without_default_route(&mut self, servers: &[Server]) {
        let setting = &servers[0].line.setting;
        if self.routes.contains_key(&Zone::root()) {
            return;
        }
        let forwards = |server: &Server| lines(server).next().is_some() || server.has("grpc");
        if !self.routes.is_empty() || servers.iter().any(forwards) {
            self.draft.changed(
                setting,
                format!("no `forward .` is carried over, so other names go to the servers of {RESOLV_CONF}"),
            );
        } else {
            self.draft.config.dns.forward = false;
            self.draft
                .changed(setting, "nothing is forwarded, and external names get NXDOMAIN where CoreDNS fails them");
        }
    }
}
