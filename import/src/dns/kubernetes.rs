//! The `kubernetes` plugin.

use super::cache::Cache;
use super::server::Server;
use super::zone::{REVERSE, Zone};
use super::{Dns, number, unknown_options};
use crate::corefile::Line;

const DEFAULT_TTL: u32 = 5;

impl Dns<'_> {
    /// Every use of the plugin in one Corefile.
    pub(super) fn cluster_names(&mut self, servers: &[Server], caches: &[Cache]) {
        let mut first = None;
        for (server, cache) in servers.iter().zip(caches) {
            for line in server.plugins("kubernetes") {
                first.get_or_insert((server, line));
                self.kubernetes(server, line, cache);
            }
        }
        let Some((server, Line { setting, .. })) = first else { return };
        if !self.settled.contains_key("clusterDomain") {
            self.draft.changed(setting, "it served no cluster domain, but Portolan serves cluster.local");
        }
        if !REVERSE.into_iter().all(|zone| self.cluster_zones.contains(&Zone::known(zone))) {
            self.draft.changed(setting, "the reverse names of all Services and endpoints are served too");
        }
        if !server.has("loadbalance") {
            self.draft.changed(&server.line.setting, "addresses are shuffled, as with `loadbalance`");
        }
    }

    pub(super) fn autopath(&mut self, server: &Server, line: &Line) {
        let [ref zones @ .., source] = line.arguments()[..] else {
            return self.draft.lost(&line.setting, "expected @kubernetes");
        };
        let cluster = self.cluster_domain();
        if !server.zones_of(line, zones, self.draft).iter().any(|zone| zone.holds(&cluster)) {
            return self.draft.lost(&line.setting, format!("only searches that start in {cluster} are shortened"));
        }
        self.draft.config.dns.autopath = true;
        let reason = match source {
            "@kubernetes" => "names of one label, and pods with their own search list, are left to the client",
            _ => "the search list is the one that the kubelet gives to each pod, and not this one",
        };
        self.draft.changed(&line.setting, reason);
    }

    fn kubernetes(&mut self, server: &Server, line: &Line, cache: &Cache) {
        let mut zones = server.zones_of(line, &line.arguments(), self.draft);
        self.cluster_zones.extend(zones.iter().cloned());
        let multicluster = || line.block().iter().filter(|option| option.name() == "multicluster");
        let imported: Vec<_> = multicluster().flat_map(Line::arguments).flat_map(Zone::named).collect();
        zones.retain(|zone| !imported.contains(zone));
        let (reverse, domains): (Vec<_>, Vec<_>) = zones.into_iter().partition(Zone::is_reverse);
        if let Some(first) = domains.first().filter(|_| !self.settled.contains_key("clusterDomain")) {
            self.settle(&line.setting, "clusterDomain", first.domain(), |config| &mut config.dns.cluster_domain);
        }
        let cluster = self.cluster_domain();

        let (mut ttl, mut pod_names, mut passes_reverse) = (DEFAULT_TTL, false, false);
        let (mut verifies, mut endpoint_pod_names, mut ignores_empty) = (false, false, false);
        for option in line.block() {
            let setting = &option.setting;
            match option.words()[..] {
                ["ttl", ..] => ttl = number(option, self.draft).unwrap_or(ttl),
                ["pods", "disabled"] => pod_names = false,
                ["pods", "insecure"] => pod_names = true,
                ["pods", "verified"] => {
                    (pod_names, verifies) = (true, true);
                    self.draft.changed(setting, "a pod on another node is known only while it is a ready endpoint");
                }
                ["endpoint_pod_names"] => endpoint_pod_names = true,
                ["ignore", "empty_service"] => ignores_empty = true,
                ["multicluster", ..] => self.multicluster(server, option),
                ["fallthrough", ref words @ ..] => {
                    let passed = if words.is_empty() {
                        vec![Zone::root()]
                    } else {
                        words.iter().flat_map(|word| Zone::parse(word)).flatten().collect()
                    };
                    let passes = |zone: &Zone| passed.iter().any(|passed| passed.shared(zone).is_some());
                    passes_reverse = reverse.iter().all(passes);
                    if domains.iter().any(passes) {
                        self.draft
                            .changed(setting, format!("a name in {cluster} is forwarded only if it is in a stub zone"));
                    }
                }
                ["endpoint" | "kubeconfig" | "tls", ..] => {
                    self.draft.unneeded(setting, "DNS shares the daemon's connection to the API server")
                }
                ["upstream" | "resyncperiod", ..] => {
                    self.draft.unneeded(setting, "CoreDNS has dropped this option too")
                }
                ["namespaces" | "labels" | "namespace_labels" | "noendpoints", ..] => {
                    self.draft.lost(setting, "Portolan hides no Service or endpoint, so more names resolve");
                }
                _ => unknown_options([option], self.draft),
            }
        }
        if !reverse.is_empty() && !passes_reverse {
            self.draft.changed(&line.setting, "reverse names outside the cluster are forwarded, as with `fallthrough`");
        }
        self.settle(&line.setting, "ttl", cache.seen(&cluster, ttl.into()), |config| &mut config.dns.ttl);
        if !domains.is_empty() {
            self.settle(&line.setting, "podNames", pod_names, |config| &mut config.dns.pod_names);
            let verifies = verifies && self.draft.config.dns.pod_names;
            self.settle(&line.setting, "verifyPodNames", verifies, |config| &mut config.dns.verify_pod_names);
            self.settle(&line.setting, "endpointPodNames", endpoint_pod_names, |it| &mut it.dns.endpoint_pod_names);
            self.settle(&line.setting, "ignoreEmptyServices", ignores_empty, |it| &mut it.dns.ignore_empty_services);
        }

        for alias in domains.iter().filter(|zone| **zone != cluster) {
            if alias.shared(&cluster).is_some() {
                self.draft.lost(&line.setting, format!("{alias} overlaps the cluster domain, {cluster}"));
            } else {
                self.draft.changed(
                    &line.setting,
                    format!("{alias} is rewritten to {cluster}, which SRV and PTR records name"),
                );
                self.alias(server, alias);
            }
        }
    }
}
