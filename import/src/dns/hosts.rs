//! The `hosts` plugin. The entries of its file are copied, since the daemon's pod does not have that file.

use std::collections::HashMap;
use std::net::IpAddr;

use portolan_common::hosts_file::{self, Entry};

use super::cache::Cache;
use super::server::Server;
use super::zone::Zone;
use super::{Dns, number};
use crate::corefile::Line;
use crate::note::{Error, Setting};

const DEFAULT_TTL: u32 = 3600;
/// In CoreDNS's pod the kubelet writes it, with only `localhost`, the pod's name and its `hostAliases`.
const POD_HOSTS: &str = "/etc/hosts";

impl Dns<'_> {
    pub(super) fn hosts(&mut self, server: &Server, line: &Line, cache: &Cache) -> Result<(), Error> {
        let words = line.arguments();
        let zones = server.zones_of(line, words.get(1..).unwrap_or_default(), self.draft);
        let mut entries: Vec<(Setting, Entry)> = Vec::new();
        let (mut ttl, mut falls_through) = (DEFAULT_TTL, false);
        for option in line.block() {
            match option.words()[..] {
                ["ttl", ..] => ttl = number(option, self.draft).unwrap_or(ttl),
                ["fallthrough", ref zones @ ..] => falls_through = zones.is_empty() || zones.contains(&"."),
                ["reload", ..] => {
                    self.draft.unneeded(&option.setting, "dns.hosts and dns.hostsFile are always followed")
                }
                ["no_reverse"] => self.draft.lost(&option.setting, "every host gets its PTR record"),
                ref words => entries
                    .extend(hosts_file::entries(&words.join(" ")).map(|(_, entry)| (option.setting.clone(), entry))),
            }
        }
        match words.first().copied() {
            None if !entries.is_empty() => {}
            None | Some(POD_HOSTS) => self
                .draft
                .lost(&line.setting, "this is the /etc/hosts of CoreDNS's pod. Put its `hostAliases` in dns.hosts"),
            Some(path) => entries.extend(self.hosts_file(line, path)?),
        }
        if !falls_through {
            self.draft.changed(&line.setting, "names that it lacks are looked up further, as with `fallthrough`");
        }
        if let Some(zone) = zones.first() {
            self.settle(&line.setting, "hostsTtl", cache.seen(zone, ttl.into()), |config| &mut config.dns.hosts_ttl);
        }

        let mut first_names: HashMap<IpAddr, Zone> = HashMap::new();
        for (setting, entry) in entries {
            match entry.map(|(name, address)| (Zone::of(&name), address)) {
                Err(cause) => self.draft.lost(&setting, cause),
                Ok((name, _)) if !server.gets(&name) || !zones.iter().any(|zone| zone.holds(&name)) => {
                    self.draft
                        .unneeded(&setting, format!("it had no effect on {name}, which never reaches this `hosts`"));
                }
                Ok((name, address)) => {
                    if Zone::reverse_of(address).is_some_and(|reverse| !server.gets(&reverse)) {
                        let reason = "its addresses get PTR records, though another block had their reverse names";
                        self.draft.changed(&line.setting, reason);
                    }
                    let first = first_names.entry(address).or_insert_with(|| name.clone());
                    if name < *first {
                        self.draft.changed(
                            &setting,
                            format!("the PTR records of {address} are sorted, so {first} is not the first"),
                        );
                    }
                    let addresses = self.draft.config.dns.hosts.entry(name.domain()).or_default();
                    if !addresses.contains(&address) {
                        addresses.push(address);
                    }
                }
            }
        }
        Ok(())
    }

    fn hosts_file(&mut self, line: &Line, path: &str) -> Result<Vec<(Setting, Entry)>, Error> {
        let Some(text) = self.files.find(path)?.into_iter().next() else {
            let advice = self.files.advice();
            self.draft
                .lost(&line.setting, format!("{path} was not given. {advice}. Or mount it, and set dns.hostsFile"));
            return Ok(Vec::new());
        };
        let lines: Vec<_> = text.body.lines().collect();
        let located = |(number, entry): (u64, Entry)| {
            let written = lines[number as usize - 1].trim().chars().take(200).collect();
            (Setting { place: text.place(number), text: written }, entry)
        };
        let entries: Vec<_> = hosts_file::entries(&text.body).map(located).collect();
        let names = entries.iter().filter(|(_, entry)| entry.is_ok()).count();
        let reason = format!(
            "dns.hosts has a copy of the file, with {names} names. To follow its edits, mount it and set dns.hostsFile"
        );
        self.draft.changed(&line.setting, reason);
        Ok(entries)
    }
}
