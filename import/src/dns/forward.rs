//! The `forward` plugin, and `proxy`, which came before it.

use std::path::PathBuf;

use portolan_common::config::{Domain, UpstreamAddress, UpstreamPolicy, UpstreamTransport};

use super::node_local::{NodeLocal, UPSTREAM_SERVERS};
use super::server::Server;
use super::zone::Zone;
use super::{Dns, number, unknown_options};
use crate::corefile::Line;
use crate::note::Setting;

const RESOLV_CONF: &str = "/etc/resolv.conf";

pub struct Route {
    target: Target,
    by: Setting,
}

#[derive(Clone, PartialEq)]
enum Target {
    File(PathBuf),
    Servers(Vec<UpstreamAddress>),
}

fn lines<'a>(server: &Server<'a>) -> impl Iterator<Item = &'a Line> {
    server.plugins("forward").chain(server.plugins("proxy"))
}

impl Dns<'_> {
    /// Says whether the block still sends anything out of the cluster.
    pub(super) fn forwards(&mut self, server: &Server, node_local: Option<&NodeLocal>) -> bool {
        let mut forwards = false;
        // The first line that covers a name gets it.
        let mut covered: Vec<Zone> = Vec::new();
        for line in lines(server) {
            let [from, ref targets @ ..] = line.arguments()[..] else {
                self.draft.lost(&line.setting, "expected a zone and its upstreams");
                continue;
            };
            let mut zones = server.zones_of(line, &[from], self.draft);
            let has_exceptions = line.block().iter().any(|option| option.name() == "except");
            zones.retain(|zone| {
                let obstacle = self.obstacle(server, zone, &covered);
                obstacle
                    .inspect(|obstacle| {
                        self.draft.unneeded(&line.setting, format!("it had no effect on {zone}: {obstacle}"))
                    })
                    .is_none()
            });
            covered.extend(zones.iter().filter(|_| !has_exceptions).cloned());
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
            if let Some(target) = if zones.is_empty() { None } else { self.target(line, targets) } {
                forwards = true;
                zones.into_iter().for_each(|zone| self.route(line, zone, &target));
            }
        }
        if !server.is_root() && lines(server).next().is_none() && !server.has("kubernetes") {
            self.draft
                .changed(&server.line.setting, "names that this block does not answer go to the default upstreams");
        }
        forwards
    }

    /// What answers for the whole zone before a `forward` line is reached.
    fn obstacle(&self, server: &Server, zone: &Zone, covered: &[Zone]) -> Option<&'static str> {
        let passes = |option: &Line| {
            let holds = |word: &&str| Zone::named(word).is_ok_and(|passed| passed.shared(zone).is_some());
            option.name() == "fallthrough" && (option.arguments().is_empty() || option.arguments().iter().any(holds))
        };
        if covered.iter().any(|earlier| earlier.holds(zone)) {
            Some("an earlier `forward` takes it")
        } else if self.cluster_domain().holds(zone)
            && server.plugins("kubernetes").any(|line| !line.block().iter().any(passes))
        {
            Some("`kubernetes` answers first")
        } else {
            None
        }
    }

    fn target(&mut self, line: &Line, words: &[&str]) -> Option<Target> {
        let (force_tcp, server_name) = self.options(line);
        let is_file = |word: &&str| word.starts_with('/') || *word == UPSTREAM_SERVERS;
        let (files, addresses): (Vec<&str>, Vec<&str>) = words.iter().copied().partition(is_file);
        let mut servers = Vec::new();
        for word in addresses {
            match upstream(word, force_tcp.is_some(), server_name.as_ref()) {
                Ok(server) => {
                    if server.address.ip().is_loopback() {
                        self.draft.changed(
                            &line.setting,
                            format!("{word} was inside CoreDNS's pod, and is now the node itself"),
                        );
                    }
                    servers.push(server);
                }
                Err(cause) => self.draft.lost(&line.setting, cause),
            }
        }
        for file in files.iter().skip(servers.is_empty().into()) {
            self.draft
                .lost(&line.setting, format!("{file}: a zone has either addresses or one file. List its servers"));
        }
        match files.first() {
            _ if !servers.is_empty() => Some(Target::Servers(servers)),
            Some(&file) => {
                if let Some(option) = force_tcp {
                    self.draft
                        .lost(&option.setting, "the servers of a file are asked over UDP. List them as tcp://ADDRESS");
                }
                Some(Target::File(if file == UPSTREAM_SERVERS { RESOLV_CONF } else { file }.into()))
            }
            None => {
                self.draft.lost(&line.setting, "it has no upstream that Portolan can use");
                None
            }
        }
    }

    /// Returns the options that belong to each upstream: `force_tcp` and `tls_servername`.
    fn options<'a>(&mut self, line: &'a Line) -> (Option<&'a Line>, Option<Domain>) {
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
                ["except", ..] => self
                    .draft
                    .lost(setting, "these names are forwarded too. Deny them in dns.answers, or give them a stub zone"),
                _ => unknown_options([option], self.draft),
            }
        }
        // With one upstream there is no choice to make.
        if !matches!(line.arguments()[..], [_, only] if !only.starts_with('/')) {
            self.settle(&line.setting, "upstreamPolicy", policy, |config| &mut config.dns.upstream_policy);
        }
        (force_tcp, server_name)
    }

    fn route(&mut self, line: &Line, zone: Zone, target: &Target) {
        let setting = &line.setting;
        if let Some(first) = self.routes.get(&zone) {
            if first.target != *target {
                self.draft.lost(setting, format!("{zone} has its upstreams from {}", first.by.place));
            }
            return;
        }
        let is_set = match target {
            Target::Servers(servers) if zone.is_root() => {
                self.draft.set(setting, |config| config.dns.upstreams = servers.clone())
            }
            Target::Servers(servers) => {
                let cluster = self.cluster_domain();
                self.draft.set(setting, |config| {
                    // The check of a stub zone needs this.
                    config.dns.cluster_domain = cluster.domain();
                    config.dns.stub_zones.insert(zone.domain(), servers.clone());
                })
            }
            Target::File(path) if zone.is_root() => {
                if path != RESOLV_CONF {
                    self.draft.changed(setting, format!("mount {} in Portolan's pod", path.display()));
                }
                self.draft.set(setting, |config| config.dns.resolv_conf = path.clone())
            }
            Target::File(_) => {
                let outer = self.routes.iter().filter(|(outer, _)| outer.holds(&zone));
                let nearest = outer.max_by_key(|(outer, _)| outer.domain().canonical().len());
                if nearest.is_some_and(|(_, route)| route.target == *target) && !self.cluster_domain().holds(&zone) {
                    self.draft.unneeded(setting, format!("{zone} goes to the default upstreams, which are the same"));
                } else {
                    self.draft.lost(
                        setting,
                        format!("a stub zone cannot follow a file. List the servers for {zone} in dns.stubZones"),
                    );
                }
                false
            }
        };
        if is_set {
            self.routes.insert(zone, Route { target: target.clone(), by: setting.clone() });
        }
    }

    /// CoreDNS fails external names unless a line forwards them.
    pub(super) fn without_default_route(&mut self, servers: &[Server]) {
        let setting = &servers[0].line.setting;
        if self.routes.contains_key(&Zone::root()) {
            return;
        }
        if servers.iter().any(|server| lines(server).next().is_some() || server.has("grpc")) {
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

/// `[dns://|tls://]ADDRESS[%SERVER_NAME][:PORT]`
fn upstream(word: &str, force_tcp: bool, server_name: Option<&Domain>) -> Result<UpstreamAddress, String> {
    let (scheme, rest) = word.split_once("://").unwrap_or(("dns", word));
    let text = match (scheme, rest.split_once('%')) {
        ("dns", _) => format!("{}{rest}", if force_tcp { "tcp://" } else { "" }),
        ("tls", Some((address, rest))) => match rest.split_once(':') {
            Some((name, port)) => format!("tls://{address}:{port}#{name}"),
            None => format!("tls://{address}#{rest}"),
        },
        ("tls", None) => word.to_owned(),
        _ => return Err(format!("{word}: upstreams are asked over UDP, TCP or TLS")),
    };
    let mut upstream: UpstreamAddress = text.parse()?;
    if let UpstreamTransport::Tls(name @ None) = &mut upstream.transport {
        *name = server_name.cloned();
    }
    Ok(upstream)
}
