//! The `acl` plugin. Its rules see only their block's names, while ours are one list for all.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use portolan_common::config::{AclAction, AclRule};

use super::Dns;
use super::server::Server;
use super::zone::Zone;
use crate::corefile::Line;
use crate::draft::Draft;

/// The rules so far, each after the depth of its block's zone.
#[derive(Default)]
pub struct Acl {
    rules: Vec<(usize, AclRule)>,
    /// Zones with a block of their own, whose names an outer block's rule would catch.
    shielded: BTreeSet<Zone>,
}

impl Dns<'_> {
    pub(super) fn acl(&mut self, server: &Server, line: &Line) {
        let zones = server.zones_of(line, &line.arguments(), self.draft);
        if server.has("rewrite") {
            self.draft.changed(&line.setting, "a name that is rewritten must be allowed both before and after");
        }
        for option in line.block() {
            match rule(option, self.draft) {
                Ok(None) => {}
                Ok(Some(rule)) => {
                    for zone in &zones {
                        let zones = Vec::from_iter((!zone.is_root()).then(|| zone.domain()));
                        let depth = server.zone_for(zone).map_or(0, Zone::depth);
                        self.acl.rules.push((depth, AclRule { zones, ..rule.clone() }));
                        self.acl.shielded.extend(server.exceptions(zone).cloned());
                    }
                }
                Err(cause) => self.draft.lost(&option.setting, cause),
            }
        }
    }

    /// The longest zones come first, as CoreDNS picks a block.
    pub(super) fn finish_acl(&mut self) {
        let Acl { mut rules, shielded } = std::mem::take(&mut self.acl);
        let allow = |zone: Zone| (zone.depth(), AclRule { zones: vec![zone.domain()], ..for_all(AclAction::Allow) });
        rules.extend(shielded.into_iter().map(allow));
        rules.sort_by_key(|(depth, _)| Reverse(*depth));
        self.draft.config.dns.acl = rules.into_iter().map(|(_, rule)| rule).collect();
    }
}

fn for_all(action: AclAction) -> AclRule {
    AclRule { action, zones: Vec::new(), types: Vec::new(), clients: Vec::new() }
}

/// `ACTION [type TYPE...] [net RANGE...]`. `None` if none of its types is left.
fn rule(line: &Line, draft: &mut Draft) -> Result<Option<AclRule>, String> {
    let action = serde_json::from_value(line.name().to_ascii_lowercase().into());
    let mut rule = for_all(action.map_err(|_| "expected allow, block, filter or drop")?);
    let (mut types, mut ranges, mut section) = (Vec::new(), Vec::new(), None);
    for word in line.arguments() {
        match (&*word.to_ascii_lowercase(), section) {
            ("type", _) => section = Some(true),
            ("net", _) => section = Some(false),
            (_, Some(is_type)) => if is_type { &mut types } else { &mut ranges }.push(word),
            (_, None) => return Err(format!("expected `type` or `net` before {word:?}")),
        }
    }
    if !types.is_empty() && !types.contains(&"*") {
        // Without the whole of an `allow`, a `block` behind it would catch everything.
        for kind in types {
            match serde_json::from_value(kind.into()) {
                Ok(known) => rule.types.push(known),
                Err(_) if ["AXFR", "IXFR"].contains(&kind) => {
                    draft.unneeded(&line.setting, "zone transfers are always refused")
                }
                Err(_) => draft.lost(&line.setting, format!("the type {kind}, which dns.acl cannot pick")),
            }
        }
        if rule.types.is_empty() {
            return Ok(None);
        }
    }
    for word in ranges.iter().filter(|_| !ranges.contains(&"*")) {
        let range = word.parse::<IpNet>().or_else(|_| word.parse::<IpAddr>().map(IpNet::from));
        rule.clients.push(range.map_err(|_| format!("{word:?} is not an address or a range"))?.trunc());
    }
    Ok(Some(rule))
}
