//! Server blocks: which of them pods reach, and which names each one gets.

use super::zone::Zone;
use crate::corefile::Line;
use crate::draft::Draft;

/// Far more than any cluster has. Each rule is compared with each zone.
pub const MAX_ZONES: usize = 2000;

pub struct Server<'a> {
    pub line: &'a Line,
    pub zones: Vec<Zone>,
    /// The zones of the other blocks in its Corefile. A query goes to the block with the longest one.
    rivals: Vec<Zone>,
}

impl<'a> Server<'a> {
    /// The blocks behind the DNS Service. The one for `.` comes first, so that it wins where blocks disagree.
    pub fn all(blocks: &'a [Line], draft: &mut Draft) -> Vec<Self> {
        let main = blocks.iter().find(|block| has(block, "kubernetes")).or(blocks.first());
        let plain = main.into_iter().chain(blocks).flat_map(keys).find(|key| key.scheme == "dns");
        let port = plain.map_or("53", |key| key.port);

        let mut servers: Vec<Self> = Vec::new();
        let mut taken: Vec<Zone> = Vec::new();
        for line in blocks {
            if has(line, "view") {
                draft.lost(
                    &line.setting,
                    "this whole block is a `view` for some clients, and Portolan answers all alike",
                );
                continue;
            }
            let first = taken.len();
            for Key { word, scheme, zone, port: own } in keys(line) {
                match Zone::parse(zone) {
                    _ if scheme != "dns" => {
                        draft.lost(&line.setting, format!("the block for {word}: Portolan serves only plain DNS"))
                    }
                    _ if own != port => draft
                        .lost(&line.setting, format!("the block for {word}: pods are taken to reach only port {port}")),
                    Err(cause) => draft.lost(&line.setting, format!("the block for {word}: {cause}")),
                    Ok(zones) if zones.iter().any(|zone| taken[..first].contains(zone)) => {
                        draft.lost(&line.setting, format!("the block for {word}: an earlier block has this zone"));
                    }
                    Ok(zones) if taken.len() + zones.len() > MAX_ZONES => {
                        draft.lost(&line.setting, format!("the block for {word}: the limit is {MAX_ZONES} zones"));
                    }
                    Ok(zones) => taken.extend(zones),
                }
            }
            if taken.len() > first {
                servers.push(Self { line, zones: taken[first..].to_vec(), rivals: Vec::new() });
            }
        }
        for server in &mut servers {
            server.rivals = taken.iter().filter(|zone| !server.zones.contains(zone)).cloned().collect();
        }
        servers.sort_by_key(|server| !server.is_root());
        if let Some(server) = servers.first().filter(|_| port != "53") {
            draft.unneeded(
                &server.line.setting,
                format!("{port} is the port of CoreDNS's pods. Clients ask the Service on 53"),
            );
        }
        servers
    }

    pub fn is_root(&self) -> bool {
        self.zones.iter().any(Zone::is_root)
    }

    pub fn plugins(&self, name: &str) -> impl Iterator<Item = &'a Line> {
        self.line.block().iter().filter(move |plugin| plugin.name() == name)
    }

    pub fn has(&self, plugin: &str) -> bool {
        has(self.line, plugin)
    }

    /// Whether CoreDNS hands this name to this block.
    pub fn gets(&self, name: &Zone) -> bool {
        self.zone_for(name).is_some()
    }

    /// The zone for which CoreDNS hands this name to this block.
    pub fn zone_for(&self, name: &Zone) -> Option<&Zone> {
        let own = self.zones.iter().filter(|zone| zone.holds(name)).max_by_key(|zone| zone.depth())?;
        (!self.exceptions(own).any(|rival| rival.holds(name))).then_some(own)
    }

    /// The zones inside this one that other blocks take.
    pub fn exceptions(&self, zone: &Zone) -> impl Iterator<Item = &Zone> {
        self.rivals.iter().filter(move |rival| zone.holds(rival))
    }

    /// The zones that a plugin lists, by default the block's, cut down to what the block gets. A fault is noted.
    pub fn zones_of(&self, plugin: &Line, words: &[&str], draft: &mut Draft) -> Vec<Zone> {
        let mut zones = if words.is_empty() { self.zones.clone() } else { Vec::new() };
        for word in words {
            let listed = Zone::parse(word).unwrap_or_else(|cause| {
                draft.lost(&plugin.setting, cause);
                Vec::new()
            });
            let shared = listed.iter().flat_map(|listed| self.zones.iter().filter_map(|own| own.shared(listed)));
            let reached: Vec<_> = shared.filter(|zone| self.gets(zone)).collect();
            if reached.is_empty() && !listed.is_empty() {
                draft.unneeded(
                    &plugin.setting,
                    format!("it had no effect on {word}, whose names never reach this block"),
                );
            }
            zones.extend(reached);
        }
        let mut seen = std::collections::BTreeSet::new();
        zones.retain(|zone| seen.insert(zone.clone()));
        zones
    }
}

fn has(block: &Line, plugin: &str) -> bool {
    block.block().iter().any(|line| line.name() == plugin)
}

/// `[SCHEME://]ZONE[:PORT]`
struct Key<'a> {
    word: &'a str,
    scheme: &'a str,
    zone: &'a str,
    port: &'a str,
}

fn keys(block: &Line) -> impl Iterator<Item = Key<'_>> {
    block.words().into_iter().flat_map(|word| word.split(',')).filter(|word| !word.is_empty()).map(|word| {
        let (scheme, rest) = word.split_once("://").unwrap_or(("dns", word));
        // The last colon of an IPv6 range starts no port.
        let (zone, port) = rest.rsplit_once(':').filter(|(_, port)| !port.contains('/')).unwrap_or((rest, "53"));
        Key { word, scheme, zone: if zone.is_empty() { "." } else { zone }, port }
    })
}
