//! Says in words how the daemon's own state has changed.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use portolan_common::config::{Config, Difference};
use portolan_common::model::ServiceKey;
use portolan_common::source::{Source, SourceHealth};
use portolan_proxy::Ejection;
use serde_json::Value;
use tokio::time::Instant;

use crate::admin::history::Kind;
use crate::admin::report::{DnsPath, some_of};
use crate::daemon::state::{ConfigFileState, Leadership, Published};

/// A fight with another program must not push everything else out of the record.
const REPAIR_QUIET: Duration = Duration::from_secs(60);
/// Of a setting's value, in characters.
const MAX_VALUE: usize = 200;
const MAX_KEYS: usize = 20;

type Event = (Kind, Option<ServiceKey>, String);

#[derive(Clone, Default)]
pub struct Snapshot {
    leadership: Leadership,
    /// Empty while the daemon is ready.
    waiting_for: Vec<String>,
    config: Arc<Config>,
    config_file: ConfigFileState,
    source: SourceHealth,
    dns_paths: Vec<DnsPath>,
    ejected: Vec<Ejection>,
    repairs: u64,
}

pub struct Observer {
    pid: u32,
    last: Snapshot,
    was_ready: bool,
    repairs_recorded: (u64, Option<Instant>),
}

impl Snapshot {
    pub fn of(published: &Published, source: &Source) -> Self {
        Self {
            leadership: published.leadership.get(),
            waiting_for: published.readiness.waiting_for(),
            config: published.config.get(),
            config_file: published.config_file.get(),
            source: source.health(),
            dns_paths: published.dns.read(|dns| dns.paths.clone()),
            ejected: published.proxy.read(|proxy| proxy.failover.ejected.clone()),
            repairs: published.drift_repairs(),
        }
    }
}

impl Observer {
    pub fn new(config: Arc<Config>, pid: u32) -> Self {
        Self { pid, last: Snapshot { config, ..Snapshot::default() }, was_ready: false, repairs_recorded: (0, None) }
    }

    /// Only the leader speaks for the node. What another daemon sees meanwhile, it tells once it leads.
    pub fn observe(&mut self, new: Snapshot, now: Instant) -> Vec<Event> {
        let handover = handover(self.last.leadership, new.leadership).map(|what| format!("pid {} {what}", self.pid));
        let mut events = Vec::from_iter(handover.map(|text| (Kind::Handover, None, text)));
        self.last.leadership = new.leadership;
        if new.leadership != Leadership::Leading {
            return events;
        }
        let is_ready = new.waiting_for.is_empty();
        let readiness = (std::mem::replace(&mut self.was_ready, is_ready) != is_ready)
            .then(|| if is_ready { "ready".into() } else { format!("not ready: {}", new.waiting_for.join("; ")) });
        let repairs = self.repairs(new.repairs, now);
        let old = &self.last;
        let paths = new.dns_paths.iter().filter(|path| !old.dns_paths.contains(path)).map(ToString::to_string);
        let of_node = (settings(old, &new).into_iter().map(|text| (Kind::Settings, text)))
            .chain(source(&old.source, &new.source).into_iter().map(|text| (Kind::ApiServer, text)))
            .chain(paths.map(|text| (Kind::Dns, text)))
            .chain(repairs.map(|text| (Kind::Repair, text)))
            .chain(readiness.map(|text| (Kind::Daemon, text)));
        events.extend(of_node.map(|(kind, text)| (kind, None, text)));
        let ejection =
            |it: &Ejection, text| (Kind::Ejection, Some(it.service.clone()), format!("{} is {text}", it.backend));
        events.extend(only_in(&new.ejected, &old.ejected).map(|it| ejection(it, it.to_string())));
        events.extend(only_in(&old.ejected, &new.ejected).map(|it| ejection(it, "no longer ejected".into())));
        self.last = new;
        events
    }

    fn repairs(&mut self, total: u64, now: Instant) -> Option<String> {
        let (recorded, at) = self.repairs_recorded;
        (total > recorded && at.is_none_or(|at| now >= at + REPAIR_QUIET)).then(|| {
            self.repairs_recorded = (total, Some(now));
            format!("another program changed our rules or routes, and they were repaired {} time(s)", total - recorded)
        })
    }
}

fn handover(old: Leadership, new: Leadership) -> Option<&'static str> {
    use Leadership::{HandingOver, Leading, Retired, StandingBy, Starting, TakingOver};
    Some(match (old, new) {
        _ if old == new => return None,
        (Starting, Leading) => "leads this node",
        (TakingOver, Leading) => "takes over from another daemon",
        (_, Leading) => "leads again, since its successor has ended or given up",
        (Leading, TakingOver) => "gives the lead back, since the kernel does not take its rules",
        (Leading, HandingOver | StandingBy | Retired) => "hands over to a successor",
        _ => return None,
    })
}

fn settings(old: &Snapshot, new: &Snapshot) -> Vec<String> {
    let mut texts = Vec::new();
    if !Arc::ptr_eq(&old.config, &new.config) && old.config != new.config {
        let key = |Difference { key, old, new }| format!("{key} from {} to {}", cut(&old), cut(&new));
        let keys = some_of(new.config.differences_from(&old.config).into_iter().map(key), MAX_KEYS);
        texts.push(format!("now {}: {keys}", new.config.hash()));
    }
    let (old, new) = (&old.config_file, &new.config_file);
    if old.overrides != new.overrides {
        texts.push(format!("the overrides in force are: {}", some_of(&new.overrides, MAX_KEYS)));
    }
    if old.fault != new.fault {
        let stand_in = |fault: &String| format!("the last good settings stand in: {fault}");
        texts.push(new.fault.as_ref().map_or("the file is good again".into(), stand_in));
    }
    texts.extend(new.restart_warning().filter(|_| old.needs_restart != new.needs_restart));
    texts
}

/// While nothing can be read, the daemon tries one server after another, which is not worth a line each.
fn source(old: &SourceHealth, new: &SourceHealth) -> Option<String> {
    let is_working = |health: &SourceHealth| health.faults.is_empty() && health.age.is_some();
    if is_working(new) {
        return (!is_working(old) || old.location != new.location).then(|| format!("reading from {}", new.location));
    }
    let faults = BTreeSet::from_iter(&new.faults);
    (old.faults.is_empty() && !faults.is_empty()).then(|| format!("cannot read: {}", some_of(faults, 1)))
}

fn only_in<'a>(all: &'a [Ejection], other: &'a [Ejection]) -> impl Iterator<Item = &'a Ejection> {
    let listed: HashSet<_> = other.iter().map(|it| (&it.port, it.backend)).collect();
    all.iter().filter(move |it| !listed.contains(&(&it.port, it.backend)))
}

fn cut(value: &Value) -> String {
    let text = value.to_string();
    text.char_indices().nth(MAX_VALUE).map_or(text.clone(), |(end, _)| format!("{}...", &text[..end]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leading() -> (Observer, Snapshot, Instant) {
        let snapshot = Snapshot { leadership: Leadership::Leading, ..Snapshot::default() };
        let (mut observer, now) = (Observer::new(snapshot.config.clone(), 7), Instant::now());
        assert_eq!(texts(observer.observe(snapshot.clone(), now)), ["pid 7 leads this node", "ready"]);
        (observer, snapshot, now)
    }

    fn texts(events: Vec<Event>) -> Vec<String> {
        events.into_iter().map(|(_, _, text)| text).collect()
    }

    #[test]
    fn repairs_are_recorded_once_a_minute_and_none_is_lost() {
        let (mut observer, snapshot, start) = leading();
        let mut at = |seconds, repairs| {
            texts(observer.observe(Snapshot { repairs, ..snapshot.clone() }, start + Duration::from_secs(seconds)))
                .concat()
        };
        assert!(at(0, 1).ends_with("repaired 1 time(s)"));
        assert_eq!(at(59, 40), "");
        assert!(at(60, 41).ends_with("repaired 40 time(s)"));
        assert_eq!(at(600, 41), "");
    }

    #[test]
    fn an_outage_is_two_entries_however_many_servers_are_tried() {
        let (mut observer, snapshot, now) = leading();
        let mut with = |location: &str, faults: &[&str]| {
            let faults = faults.iter().map(ToString::to_string).collect();
            let source = SourceHealth { location: location.into(), age: Some(Duration::ZERO), faults };
            texts(observer.observe(Snapshot { source, ..snapshot.clone() }, now)).concat()
        };
        let seen = [with("a", &[]), with("a", &["refused"]), with("b", &["silent"]), with("a", &[]), with("b", &[])];
        assert_eq!(seen, ["reading from a", "cannot read: refused", "", "reading from a", "reading from b"]);
    }

    #[test]
    fn a_daemon_that_stands_by_records_only_that() {
        let (mut observer, snapshot, now) = leading();
        let edited = Snapshot { config: Config::parse("dns: {port: 54}").unwrap().into(), ..snapshot };
        let standing_by = Snapshot { leadership: Leadership::StandingBy, ..edited.clone() };
        assert_eq!(texts(observer.observe(standing_by, now)), ["pid 7 hands over to a successor"]);
        assert!(texts(observer.observe(edited, now))[1].ends_with(": dns.port from 53 to 54"));
    }
}
