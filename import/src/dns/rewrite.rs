//! The `rewrite` plugin, for names. A rule of CoreDNS sees only its block's names, while ours are one list for all.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use portolan_common::config::Rewrite;

use super::Dns;
use super::pattern::Search;
use super::server::Server;
use super::zone::Zone;
use crate::corefile::Line;
use crate::note::Setting;

/// The rules so far, each with the zone of the block that it came from.
#[derive(Default)]
pub struct Rewrites {
    rules: Vec<(Zone, Rewrite)>,
    /// Further cluster domains, each after the zone of its block.
    aliases: Vec<(Zone, Zone)>,
    /// Zones with a block of their own, whose names an outer block's rule would catch.
    shielded: BTreeSet<Zone>,
}

impl Rewrites {
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }
}

enum Matcher {
    Name(Zone),
    Search(Search),
}

impl Dns<'_> {
    pub(super) fn rewrite(&mut self, server: &Server, line: &Line) {
        let setting = &line.setting;
        // A block only spreads the rule over several lines.
        let words: Vec<_> = line.arguments().into_iter().chain(line.block().iter().flat_map(Line::words)).collect();
        let (goes_on, words) = match &words[..] {
            [mode @ ("stop" | "continue"), rest @ ..] => (*mode == "continue", rest),
            all => (false, all),
        };
        let (kind, from, to, answer) = match *words {
            ["name", from, to] => ("exact".to_owned(), from, to, &[][..]),
            ["name", kind, from, to, ref answer @ ..] => (kind.to_ascii_lowercase(), from, to, answer),
            _ => return self.draft.lost(setting, "Portolan rewrites only names, as in `rewrite name FROM TO`"),
        };
        // CoreDNS ends both with a dot.
        let dotted = |text: &str| format!("{}.", text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase());
        let substring =
            (kind == "substring").then(|| Rewrite { substring: Some(dotted(from)), ..leading_to(dotted(to)) });
        let (from, to) = match rule(&kind, from, to) {
            Ok(rule) => rule,
            Err(cause) => return self.draft.lost(setting, cause),
        };
        let is_carried = match &from {
            Matcher::Name(name) => self.rewrite_name(server, setting, name, &to),
            Matcher::Search(search) => {
                let by_regex = || Rewrite { regex: Some(search.for_rewrite(&to)), ..leading_to(to.clone()) };
                self.rewrite_matches(server, setting, search, substring.unwrap_or_else(by_regex))
            }
        };
        let differences = [
            (leaves(server, &to), "the new name is looked up as a client's would be, and not in this block"),
            (
                kind == "regex" && matches!(&from, Matcher::Search(search) if search.doubles_the_final_dot(&to)),
                "a name that it matches may now resolve. CoreDNS failed it, since the new name had two dots in a row",
            ),
            (goes_on, "the first rewrite that matches is the only one"),
            (
                kind != "exact" && !answer.contains(&"auto") && !answer.contains(&"name"),
                "the answer carries the name that was asked",
            ),
            (answer.contains(&"value"), "names inside records, such as the targets of SRV, are not rewritten"),
        ];
        for (_, difference) in differences.into_iter().filter(|(applies, _)| is_carried && *applies) {
            self.draft.changed(setting, difference);
        }
    }

    fn rewrite_name(&mut self, server: &Server, setting: &Setting, name: &Zone, to: &str) -> bool {
        let Some(zone) = server.zone_for(name) else {
            self.draft.unneeded(setting, format!("it had no effect, since {name} never reaches this block"));
            return false;
        };
        self.add_rewrite(setting, zone, Rewrite { name: Some(name.domain()), ..leading_to(to.into()) })
    }

    fn rewrite_matches(&mut self, server: &Server, setting: &Setting, search: &Search, rule: Rewrite) -> bool {
        if !self.draft.accepts(setting, |config| config.dns.rewrites.push(rule.clone())) {
            return false;
        }
        let zones: Vec<_> = server.zones.iter().filter(|zone| zone.is_root() || search.may_match_in(zone)).collect();
        if zones.is_empty() {
            self.draft.unneeded(setting, "it had no effect, since it matches no name that reaches this block");
        }
        for &zone in &zones {
            let rule = Rewrite { zone: (!zone.is_root()).then(|| zone.domain()), ..rule.clone() };
            self.rewrites.rules.push((zone.clone(), rule));
            self.rewrites.shielded.extend(server.exceptions(zone).filter(|it| search.may_match_in(it)).cloned());
        }
        !zones.is_empty()
    }

    fn add_rewrite(&mut self, setting: &Setting, zone: &Zone, rule: Rewrite) -> bool {
        let is_valid = self.draft.accepts(setting, |config| config.dns.rewrites.push(rule.clone()));
        self.rewrites.rules.extend(is_valid.then(|| (zone.clone(), rule)));
        is_valid
    }

    /// Has a further domain of `kubernetes` answered as the cluster domain is.
    pub(super) fn alias(&mut self, server: &Server, alias: &Zone) {
        self.rewrites.aliases.extend(server.zone_for(alias).map(|zone| (zone.clone(), alias.clone())));
        self.rewrites.shielded.extend(server.exceptions(alias).cloned());
    }

    /// The longest zones come first, as CoreDNS picks a block. A zone's rewrite to itself keeps later rules from it.
    pub(super) fn finish_rewrites(&mut self) {
        let Rewrites { mut rules, aliases, shielded } = std::mem::take(&mut self.rewrites);
        let cluster = self.cluster_domain();
        // A name is rewritten only once, so a rule that leads into an alias must lead to the cluster domain.
        for (_, rule) in &mut rules {
            let dot = if rule.substring.is_some() { "." } else { "" };
            if let Some(front) = aliases.iter().find_map(|(_, alias)| rule.to.strip_suffix(&format!(".{alias}{dot}"))) {
                rule.to = format!("{front}.{cluster}{dot}");
            }
        }
        rules.extend(aliases.into_iter().map(|(zone, alias)| (zone, for_suffix(&alias, &cluster))));
        rules.extend(shielded.into_iter().map(|zone| (zone.clone(), for_suffix(&zone, &zone))));
        rules.sort_by_key(|(zone, _)| Reverse(zone.depth()));
        self.draft.config.dns.rewrites = rules.into_iter().map(|(_, rule)| rule).collect();
    }
}

/// Whether a new name may be one that a client's query would take to another block.
fn leaves(server: &Server, to: &str) -> bool {
    let Some((_, after_groups)) = to.rsplit_once('}') else {
        return Zone::named(to).is_ok_and(|name| !server.gets(&name));
    };
    let end = after_groups.split_once('.').and_then(|(_, labels)| Zone::named(labels).ok()).unwrap_or_else(Zone::root);
    !server.gets(&end) || server.exceptions(&end).next().is_some()
}

/// It matches nothing yet.
fn leading_to(to: String) -> Rewrite {
    Rewrite { zone: None, name: None, suffix: None, substring: None, regex: None, to }
}

fn for_suffix(suffix: &Zone, to: &Zone) -> Rewrite {
    Rewrite { suffix: Some(suffix.domain()), ..leading_to(to.to_string()) }
}

/// CoreDNS compares text where our `suffix` compares labels, so only a regular expression matches the same names.
fn rule(kind: &str, from: &str, to: &str) -> Result<(Matcher, String), String> {
    let plain = |name: &str| name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase();
    let (text, to) = (regex::escape(&plain(from)), plain(to));
    let (search, to) = match kind {
        "exact" => return Ok((Matcher::Name(Zone::named(from)?), to)),
        "suffix" => (format!(r"(.*){text}\.$"), format!("{{1}}{to}")),
        // CoreDNS ends each of these with a dot, too.
        "prefix" => (format!(r"^{text}\.(.*)"), format!("{to}.{{1}}")),
        "substring" => (format!(r"(.*?){text}\.(.*)"), format!("{{1}}{to}.{{2}}")),
        "regex" if to.contains("{0}") => {
            return Err("put the whole match in a group, and use its number for {0}".into());
        }
        "regex" => (from.into(), to),
        _ => return Err(format!("{kind:?} is not exact, prefix, suffix, substring or regex")),
    };
    Ok((Matcher::Search(Search::new(&search)?), to))
}
