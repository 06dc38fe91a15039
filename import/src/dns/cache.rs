//! The `cache` plugin. It also sets the TTLs that clients see from the plugins behind it.

use portolan_common::config::{DnsCacheConfig, Period};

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

    fn settings(&self) -> DnsCacheConfig {
        let mut config = DnsCacheConfig {
            max_ttl: Period::seconds(self.success.max_ttl.min(WEEK)),
            max_denial_ttl: Period::seconds(self.denial.max_ttl.min(WEEK)),
            prefetch: self.prefetch,
            serve_stale: self.serve_stale,
            ..DnsCacheConfig::default()
        };
        // The usual capacity is for a whole cluster. Ours is for one node.
        let answers = self.success.capacity.max(self.denial.capacity);
        config.size_mib = answers.div_ceil(ANSWERS_PER_MIB).clamp(config.size_mib.into(), 1024) as u16;
        config
    }
}

impl Dns<'_> {
    /// Our cache holds only what is forwarded, so only a block that `forwards` has a say in it.
    pub(super) fn cache(&mut self, server: &Server, cache: &Cache, forwards: bool) {
        let Some(plugin) = &cache.0 else {
            if forwards {
                let uncut = Period::seconds(WEEK);
                let none =
                    DnsCacheConfig { size_mib: 0, max_ttl: uncut, max_denial_ttl: uncut, ..DnsCacheConfig::default() };
                self.settle(&server.line.setting, "cache", none, |config| &mut config.dns.cache);
            }
            return;
        };
        if !forwards {
            return self.draft.unneeded(&plugin.line.setting, "only answers from outside the cluster are cached");
        }
        if !server.zones.iter().all(|zone| plugin.zones.contains(zone)) {
            self.draft.changed(&plugin.line.setting, "the cache is for all external names");
        }
        let mut settings = plugin.settings();
        let cluster = self.cluster_domain();
        for option in plugin.line.block() {
            let ["disable", kind @ ("success" | "denial"), ref zones @ ..] = option.words()[..] else { continue };
            if zones.is_empty() || zones == ["."] {
                *(if kind == "success" { &mut settings.max_ttl } else { &mut settings.max_denial_ttl }) =
                    Period::default();
                self.draft
                    .changed(&option.setting, "such answers get a TTL of 0, so that clients do not keep them either");
            } else if zones.iter().all(|zone| Zone::named(zone).is_ok_and(|zone| cluster.holds(&zone))) {
                self.draft.unneeded(&option.setting, "cluster answers are never cached");
            } else {
                self.draft.lost(&option.setting, "the cache is for all external names");
            }
        }
        self.settle(&plugin.line.setting, "cache", settings, |config| &mut config.dns.cache);
    }
}
