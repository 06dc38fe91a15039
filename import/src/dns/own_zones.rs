//! The plugins that answer a zone themselves: `file`, `k8s_external` and `multicluster`.

use portolan_common::config::{Config, ExternalZone, ZoneFile};
use portolan_common::zone_file;

use super::cache::Cache;
use super::server::Server;
use super::zone::Zone;
use super::{Dns, number, unknown_options};
use crate::corefile::Line;
use crate::note::{Error, Setting};

const DEFAULT_EXTERNAL_TTL: u32 = 5;

pub struct OwnZone {
    pub zone: Zone,
    pub falls_through: bool,
}

impl Dns<'_> {
    /// The file is copied if it is at hand, since the daemon's pod does not have it.
    pub(super) fn file(&mut self, server: &Server, line: &Line) -> Result<(), Error> {
        let [path, ref zones @ ..] = line.arguments()[..] else {
            self.draft.lost(&line.setting, "expected a file");
            return Ok(());
        };
        for option in line.block() {
            match option.name() {
                "reload" | "reload_by_mtime" => self.draft.unneeded(&option.setting, "a zone is always followed"),
                "upstream" => self.draft.unneeded(&option.setting, "CoreDNS has dropped this option too"),
                "fallthrough" => {}
                _ => unknown_options([option], self.draft),
            }
        }
        let text = self.files.find(path)?.into_iter().next().map(|text| text.body.to_string());
        for zone in server.zones_of(line, zones, self.draft) {
            if let Some(Err(cause)) = text.as_ref().map(|text| zone_file::parse(text, &zone.to_string())) {
                self.draft.lost(&line.setting, format!("in {path}, {cause}"));
                continue;
            }
            let (fallthrough, path) = (falls_through(line, &zone), text.is_none().then(|| path.into()));
            let file = ZoneFile { zone: zone.domain(), path, text: text.clone(), fallthrough };
            if !self.claim(&line.setting, &zone, fallthrough, |config| config.dns.zone_files.push(file.clone())) {
                continue;
            }
            let reason = match &file.path {
                Some(path) => {
                    format!("mount {} in Portolan's pod, or {zone} fails. {}", path.display(), self.files.advice())
                }
                None => "dns.zoneFiles has a copy of the file. To follow its edits, mount it and set `path`".into(),
            };
            self.draft.changed(&line.setting, reason);
            if server.has("kubernetes") && self.cluster_zones.iter().any(|own| own.holds(&zone)) {
                let reason = format!("the file answers for all of {zone}, even where `kubernetes` answered first");
                self.draft.changed(&line.setting, reason);
            }
        }
        Ok(())
    }

    pub(super) fn k8s_external(&mut self, server: &Server, line: &Line, cache: &Cache) {
        let (mut ttl, mut headless) = (DEFAULT_EXTERNAL_TTL, false);
        for option in line.block() {
            match option.words()[..] {
                ["ttl", ..] => ttl = number(option, self.draft).unwrap_or(ttl),
                ["headless"] => headless = true,
                ["fallthrough", ..] | ["apex", "dns"] => {}
                ["apex", ..] => self.draft.changed(&option.setting, "the zone's name server is always ns1.dns in it"),
                _ => unknown_options([option], self.draft),
            }
        }
        for zone in server.zones_of(line, &line.arguments(), self.draft) {
            if zone.is_reverse() {
                self.draft.lost(&line.setting, format!("{zone}: external addresses have no PTR records"));
                continue;
            }
            let (ttl, fallthrough) = (Some(cache.seen(&zone, ttl.into())), falls_through(line, &zone));
            let own = ExternalZone { zone: zone.domain(), ttl, headless, fallthrough };
            self.claim(&line.setting, &zone, fallthrough, |config| config.dns.external_zones.push(own.clone()));
        }
    }

    /// `line` is the plugin, or the option of `kubernetes`.
    pub(super) fn multicluster(&mut self, server: &Server, line: &Line) {
        for zone in &server.zones_of(line, &line.arguments(), self.draft) {
            if self.draft.config.dns.multicluster {
                self.draft.lost(&line.setting, format!("{zone}: there is only one zone of multicluster Services"));
            } else {
                self.claim(&line.setting, zone, false, |config| {
                    (config.dns.multicluster, config.dns.clusterset_domain) = (true, zone.domain());
                });
            }
        }
        unknown_options(line.block(), self.draft);
    }

    /// Makes the change, unless another setting has the zone.
    fn claim(&mut self, setting: &Setting, zone: &Zone, falls_through: bool, change: impl Fn(&mut Config)) -> bool {
        if self.own_zones.iter().any(|own| own.zone == *zone) {
            self.draft.lost(setting, format!("another plugin answers for {zone}, and a zone has only one source"));
            return false;
        }
        let cluster = self.cluster_domain();
        let is_set = self.draft.set(setting, |config| {
            // The check of a zone needs this.
            config.dns.cluster_domain = cluster.domain();
            change(config);
        });
        self.own_zones.extend(is_set.then(|| OwnZone { zone: zone.clone(), falls_through }));
        is_set
    }
}

fn falls_through(line: &Line, zone: &Zone) -> bool {
    let holds = |word: &&str| Zone::named(word).is_ok_and(|passed| passed.holds(zone));
    let mut options = line.block().iter().filter(|option| option.name() == "fallthrough").map(Line::arguments);
    options.any(|zones| zones.is_empty() || zones.iter().any(holds))
}
