//! Which upstreams each zone gets, whichever line or key asked for them.

use std::collections::BTreeMap;

use super::Dns;
use super::upstreams::{RESOLV_CONF, Target, Transport};
use super::zone::Zone;
use crate::note::{Error, Setting};

#[derive(Clone)]
pub struct Route {
    target: Target,
    by: Setting,
}

impl Dns<'_> {
    /// The first to ask for a zone gets it.
    pub(super) fn route(&mut self, setting: &Setting, zone: Zone, target: &Target) {
        if let Some(first) = self.routes.get(&zone) {
            if first.target != *target {
                self.draft.lost(setting, format!("{zone} has its upstreams from {}", first.by.place));
            }
        } else if self.set_route(setting, &zone, target) {
            self.routes.insert(zone, Route { target: target.clone(), by: setting.clone() });
        }
    }

    fn set_route(&mut self, setting: &Setting, zone: &Zone, target: &Target) -> bool {
        match target {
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
            // This depends on the zones around it, so `finish_routes` decides.
            Target::File(_) => true,
        }
    }

    /// A stub zone cannot follow a file. It needs none if its names go to that file's servers anyway.
    pub(super) fn finish_routes(&mut self) -> Result<(), Error> {
        for own in self.own_zones.iter().filter(|own| !own.falls_through) {
            if let Some(Route { by, .. }) = self.routes.remove(&own.zone) {
                self.draft.config.dns.stub_zones.remove(&own.zone.domain());
                self.draft.unneeded(&by, format!("it had no effect on {}, which is answered first", own.zone));
            }
        }
        let excepted: BTreeMap<_, _> = std::mem::take(&mut self.excepted).into_iter().collect();
        for (zone, by) in excepted.iter().filter(|(zone, _)| !self.routes.contains_key(zone)) {
            self.draft.config.dns.forward_except.push(zone.domain());
            self.draft.changed(by, "these names get NXDOMAIN, where CoreDNS fails them");
        }
        let mut routes: Vec<_> = self.routes.clone().into_iter().filter(|(zone, _)| !zone.is_root()).collect();
        routes.sort_by_key(|(zone, _)| zone.depth());
        for (zone, Route { target, by }) in routes {
            let Target::File(path) = &target else { continue };
            let default =
                self.routes.get(&Zone::root()).map_or(Target::File(RESOLV_CONF.into()), |it| it.target.clone());
            let dns = &self.draft.config.dns;
            let mut taken =
                dns.stub_zones.keys().chain(&dns.forward_except).map(Zone::of).chain([self.cluster_domain()]);
            let path = path.to_string_lossy();
            if default == target && !taken.any(|outer| outer.holds(&zone)) {
                self.draft.unneeded(&by, format!("{zone} goes to the default upstreams, which are the same"));
            } else if let Some(servers) = self.servers_in(&by, &path, &Transport::default())? {
                if let Some(copy) = self.listed(&by, servers) {
                    self.set_route(&by, &zone, &copy);
                }
            } else {
                let advice = self.advice_for(&path);
                self.draft.lost(&by, format!("the stub zone {zone} cannot follow a file. {advice}"));
            }
        }
        Ok(())
    }
}
