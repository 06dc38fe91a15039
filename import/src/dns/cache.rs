//! The `cache` plugin. It also sets the TTLs that clients see from the plugins behind it.

use std::collections::BTreeMap;

use portolan_common::config::{DnsCacheConfig, Period, ZoneCacheConfig};

use super::server::Server;
use super::zone::Zone;
use super::{Dns, unknown_options};
use crate::corefile::Line;
use crate::draft::Draft;

/// The longest TTL that our settings take.
const WEEK: u64 = 7 * 86_400;
const DEFAULT_CAPACITY: u64 = 9984;
const ANSWERS_PER_MIB: u64 = 2500;

#[derive(Default)]
pub struct Cache<'a>(Option<Plugin<'a>>);

struct Plugin<'a> {
    line: &'a Line,
    zones: Vec<Zone>,
    success: Limits,
    denial: Limits,
    prefetch: bool,
    serve_stale: Period,
}

#[derive(Clone, Copy)]
struct Limits {
    capacity: u64,
    max_ttl: u64,
    min_ttl: u64,
}

/// What the blocks that forward ask for.
#[derive(Default)]
pub struct Caching {
    zones: BTreeMap<Zone, Policy>,
    /// That of the first block, for names that no block has.
    first: Option<Policy>,
    size_mib: u16,
}

#[derive(Clone, Copy, PartialEq)]
struct Policy {
    enabled: bool,
    max_ttl: Period,
    max_denial_ttl: Period,
    prefetch: bool,
    serve_stale: Period,
}

impl Policy {
    fn without_cache() -> Self {
        let DnsCacheConfig { prefetch, serve_stale, .. } = DnsCacheConfig::default();
        let uncut = Period::seconds(WEEK);
        Self { enabled: false, max_ttl: uncut, max_denial_ttl: uncut, prefetch, serve_stale }
    }
}

impl<'a> Cache<'a> {
    pub fn read(server: &Server<'a>, draft: &mut Draft) -> Self {
        let mut lines = server.plugins("cache");
        let Some(line) = lines.next() else { return Self::default() };
        lines.for_each(|line| draft.lost(&line.setting, "a block has one cache"));
        let mut words = line.arguments();
        let ttl = words.first().and_then(|word| word.parse().ok()).inspect(|_| _ = words.remove(0));
        let limits = |default| Limits { capacity: DEFAULT_CAPACITY, max_ttl: ttl.unwrap_or(default), min_ttl: 5 };
        let zones = server.zones_of(line, &words, draft);
        let mut plugin = Plugin {
            line,
            zones,
            success: limits(3600),
            denial: limits(1800),
            prefetch: false,
            serve_stale: Period::default(),
        };
        line.block().iter().for_each(|option| plugin.read_option(option, draft));
        Self(Some(plugin))
    }

    /// The TTL that a client sees, if a plugin gives `ttl` to a name in `zone`.
    pub fn seen(&self, zone: &Zone, ttl: u64) -> Period {
        let limits = self
            .0
            .as_ref()
            .filter(|plugin| plugin.zones.iter().any(|own| own.holds(zone)))
            .map(|plugin| plugin.success);
        Period::seconds(limits.map_or(ttl, |limits| ttl.max(limits.min_ttl).min(limits.max_ttl)).min(WEEK))
    }
}

impl Plugin<'_> {
    fn read_option(&mut self, option: &Line, draft: &mut Draft) {
        let setting = &option.setting;
        match option.words()[..] {
            [kind @ ("success" | "denial"), ref numbers @ ..] => {
                let limits = if kind == "success" { &mut self.success } else { &mut self.denial };
                let numbers: Option<Vec<u32>> = numbers.iter().map(|word| word.parse().ok()).collect();
                let Some(numbers @ ([_] | [_, _] | [_, _, _])) = numbers.as_deref() else {
                    return draft.lost(setting, "expected a capacity, and perhaps the longest and the shortest TTL");
                };
                for (limit, number) in
                    [&mut limits.capacity, &mut limits.max_ttl, &mut limits.min_ttl].into_iter().zip(numbers)
                {
                    *limit = u64::from(*number);
                }
                if numbers.get(2).is_some_and(|shortest| *shortest > 0) {
                    draft.changed(setting, "the TTL of an external name is never raised");
                }
            }
            ["prefetch", ..] => {
                self.prefetch = true;
                draft.changed(setting, "any name that is asked for in the last tenth of its TTL is fetched again");
            }
            ["serve_stale", ref rest @ ..] => {
                match serde_json::from_value(rest.first().copied().unwrap_or("1h").into()) {
                    Ok(period) => {
                        self.serve_stale = period;
                        if rest.get(1) != Some(&"verify") {
                            draft.changed(
                                setting,
                                "upstreams are asked first, and a stale answer is given if they fail or take 1 s",
                            );
                        }
                    }
                    Err(error) => draft.lost(setting, error.to_string()),
                }
            }
            // This needs the cluster domain.
            ["disable", "success" | "denial", ..] => {}
            _ => unknown_options([option], draft),
        }
    }

    fn policy(&self) -> Policy {
        Policy {
            enabled: true,
            max_ttl: Period::seconds(self.success.max_ttl.min(WEEK)),
            max_denial_ttl: Period::seconds(self.denial.max_ttl.min(WEEK)),
            prefetch: self.prefetch,
            serve_stale: self.serve_stale,
        }
    }

    /// The usual capacity is for a whole cluster. Ours is for one node.
    fn size_mib(&self) -> u16 {
        let answers = self.success.capacity.max(self.denial.capacity);
        answers.div_ceil(ANSWERS_PER_MIB).clamp(DnsCacheConfig::default().size_mib.into(), 1024) as u16
    }
}

impl Dns<'_> {
    /// Our cache holds only what is forwarded, so only a block that `forwards` has a say in it.
    pub(super) fn cache(&mut self, server: &Server, cache: &Cache, forwards: bool) {
        if !forwards {
            let reason = "only answers from outside the cluster are cached";
            return cache.0.iter().for_each(|plugin| self.draft.unneeded(&plugin.line.setting, reason));
        }
        let mut own: BTreeMap<_, _> = server.zones.iter().map(|zone| (zone.clone(), Policy::without_cache())).collect();
        if let Some(plugin) = &cache.0 {
            own.extend(plugin.zones.iter().map(|zone| (zone.clone(), plugin.policy())));
            self.caching.size_mib = self.caching.size_mib.max(plugin.size_mib());
            plugin.line.block().iter().for_each(|option| self.disable(server, option, &mut own));
        }
        self.caching.first.get_or_insert(own[&server.zones[0]]);
        // The cluster's own Corefile comes first, and wins.
        for (zone, policy) in own {
            if *self.caching.zones.entry(zone).or_insert(policy) != policy {
                let setting = cache.0.as_ref().map_or(&server.line.setting, |plugin| &plugin.line.setting);
                self.draft.changed(setting, "these names are cached as the first Corefile says");
            }
        }
    }

    fn disable(&mut self, server: &Server, option: &Line, policies: &mut BTreeMap<Zone, Policy>) {
        let ["disable", kind @ ("success" | "denial"), ref words @ ..] = option.words()[..] else { return };
        for zone in server.zones_of(option, words, self.draft) {
            if self.cluster_domain().holds(&zone) {
                self.draft.unneeded(&option.setting, "cluster answers are never cached");
                continue;
            }
            policies.extend(nearest(policies, |outer| outer.holds(&zone)).map(|policy| (zone.clone(), policy)));
            for (_, policy) in policies.iter_mut().filter(|(inner, policy)| zone.holds(inner) && policy.enabled) {
                *(if kind == "success" { &mut policy.max_ttl } else { &mut policy.max_denial_ttl }) = Period::default();
            }
            self.draft.changed(&option.setting, "such answers get a TTL of 0, so that clients do not keep them either");
        }
    }

    /// A zone is listed if it differs from the one around it.
    pub(super) fn finish_cache(&mut self) {
        let Caching { zones, first, size_mib } = std::mem::take(&mut self.caching);
        let Some(all) = zones.get(&Zone::root()).copied().or(first) else { return };
        let around = |zone: &Zone| nearest(&zones, |outer| outer.holds(zone) && outer != zone).unwrap_or(all);
        let differs = |(zone, policy): &(&Zone, &Policy)| {
            size_mib > 0 && if zone.is_root() { !policy.enabled } else { **policy != around(zone) }
        };
        let listed = |(zone, own): (&Zone, &Policy)| ZoneCacheConfig {
            zone: zone.domain(),
            enabled: Some(false).filter(|_| !own.enabled),
            max_ttl: Some(own.max_ttl).filter(|it| *it != all.max_ttl),
            max_denial_ttl: Some(own.max_denial_ttl).filter(|it| *it != all.max_denial_ttl),
            prefetch: Some(own.prefetch).filter(|it| own.enabled && *it != all.prefetch),
            serve_stale: Some(own.serve_stale).filter(|it| own.enabled && *it != all.serve_stale),
        };
        let zones = zones.iter().filter(differs).map(listed).collect();
        let Policy { max_ttl, max_denial_ttl, prefetch, serve_stale, .. } = all;
        self.draft.config.dns.cache =
            DnsCacheConfig { size_mib, max_ttl, max_denial_ttl, prefetch, serve_stale, zones };
    }
}

/// That of the longest zone that is `wanted`.
fn nearest(policies: &BTreeMap<Zone, Policy>, wanted: impl Fn(&Zone) -> bool) -> Option<Policy> {
    policies.iter().filter(|(zone, _)| wanted(zone)).max_by_key(|(zone, _)| zone.depth()).map(|(_, policy)| *policy)
}
