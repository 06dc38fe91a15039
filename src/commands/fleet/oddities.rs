//! Tells in what a node stands out from the others.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::admin::report::{DataState, StatusReport};

/// As for the alert. A quiet cluster confirms its data about once a minute.
const STALE_AFTER: f64 = 120.0;

/// The worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Broken,
    Behind,
    Silent,
    Different,
    Warned,
    NoDaemon,
    Usual,
}

pub fn age(seconds: f64) -> String {
    let (seconds, unit) = (seconds as u64, [(86_400, 3600), (3600, 60)].into_iter());
    let unit = unit.filter(|(from, _)| seconds >= *from).map(|(_, unit)| unit).next().unwrap_or(1);
    humantime::format_duration(Duration::from_secs(seconds / unit * unit)).to_string().replace(' ', "")
}

/// What most nodes have.
pub struct Norm<'a> {
    version: Option<&'a String>,
    services: Option<usize>,
    problems: Option<usize>,
    /// Among the nodes with the same overrides.
    settings: BTreeMap<&'a [String], (Option<String>, Option<&'a String>)>,
    warned: BTreeMap<&'a String, usize>,
    count: usize,
}

impl<'a> Norm<'a> {
    pub fn of(all: &[&'a StatusReport]) -> Self {
        let (mut pools, mut warned) = (BTreeMap::<&[String], Vec<&StatusReport>>::new(), BTreeMap::new());
        for status in all {
            pools.entry(&status.config_overrides).or_default().push(status);
            status.warnings.iter().for_each(|warning| *warned.entry(warning).or_default() += 1);
        }
        let settings = |pool: Vec<&'a StatusReport>| {
            (
                commonest(pool.iter().map(|it| it.mode.to_string())),
                commonest(pool.iter().filter_map(|it| it.config_hash.as_ref())),
            )
        };
        Self {
            version: commonest(all.iter().map(|it| &it.version)),
            services: commonest(all.iter().map(|it| it.counts.services)),
            problems: commonest(all.iter().map(|it| it.problem_count)),
            settings: pools.into_iter().map(|(overrides, pool)| (overrides, settings(pool))).collect(),
            warned,
            count: all.len(),
        }
    }

    /// The worst first.
    pub fn oddities(&self, status: &StatusReport) -> Vec<(Rank, String)> {
        let (data, counts) = (&status.data, &status.counts);
        let (mode, hash) = self.settings.get(&status.config_overrides[..]).cloned().unwrap_or_default();
        let behind = match (data.state, data.faults.first(), data.age_seconds) {
            (DataState::Unsynced, ..) => Some("it has no data yet".into()),
            (DataState::Restored, ..) => Some("it serves its state file".into()),
            (_, Some(fault), _) => Some(fault.clone()),
            (.., seconds) => seconds.filter(|it| *it > STALE_AFTER).map(|it| format!("its data is {} old", age(it))),
        };
        let services = self.services.filter(|usual| *usual != counts.services);
        let own_hash = status.config_hash.as_ref();
        let found = [
            (Rank::Broken, (!status.ready).then(|| format!("not ready: {}", status.waiting_for.join("; ")))),
            (Rank::Behind, behind.map(|why| format!("behind: {why}"))),
            (Rank::Different, self.version.filter(|it| **it != status.version).map(|it| format!("most run {it}"))),
            (
                Rank::Different,
                mode.filter(|it| *it != status.mode.to_string()).map(|it| format!("most are in {it} mode")),
            ),
            (Rank::Different, hash.filter(|it| own_hash != Some(it)).map(|it| format!("most have the settings {it}"))),
            (
                Rank::Different,
                services.map(|usual| format!("it has {} Services, and most have {usual}", counts.services)),
            ),
            (
                Rank::Warned,
                self.problems.filter(|it| *it != status.problem_count).map(|it| format!("most have {it} problem(s)")),
            ),
            (Rank::Warned, (status.ejected_count > 0).then(|| format!("{} ejected backend(s)", status.ejected_count))),
            (Rank::Warned, status.dns_held_back.first().map(|client| format!("DNS holds back {}", client.summary))),
        ];
        let rare =
            status.warnings.iter().filter(|warning| !self.is_widespread(warning)).map(|it| (Rank::Warned, it.clone()));
        found.into_iter().filter_map(|(rank, text)| Some((rank, text?))).chain(rare).collect()
    }

    /// Those that make no node odd, each with the number of nodes that have it.
    pub fn widespread_warnings(&self) -> impl Iterator<Item = (&'a String, usize)> {
        self.warned.iter().filter(|(warning, _)| self.is_widespread(warning)).map(|(warning, count)| (*warning, *count))
    }

    fn is_widespread(&self, warning: &String) -> bool {
        self.warned.get(warning).is_some_and(|count| 2 * count > self.count)
    }
}

/// Of two that are as common, the greater.
fn commonest<T: Ord>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut counts = BTreeMap::<T, usize>::new();
    values.for_each(|value| *counts.entry(value).or_default() += 1);
    counts.into_iter().max_by_key(|(_, count)| *count).map(|(value, _)| value)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn status(changes: &Value) -> StatusReport {
        let mut status = json!({
            "version": "0.2.0", "node": "n", "pid": 1, "ready": true, "waitingFor": [], "mode": "nftables",
            "modeReason": "", "configHash": "aaaa", "driftRepairs": 0, "dnsAddresses": [], "warnings": ["shared"],
            "data": {"state": "live", "source": "", "ageSeconds": 70, "faults": []}, "problemCount": 1, "problems": [],
            "counts": {"services": 9, "endpoints": 0, "readyEndpoints": 0, "servedFromEndpoints": 0},
        });
        changes.as_object().unwrap().iter().for_each(|(path, value)| {
            *path.split('.').fold(&mut status, |it, key| &mut it[key]) = value.clone();
        });
        serde_json::from_value(status).unwrap()
    }

    #[test]
    fn a_node_is_odd_in_what_most_others_do_not_share() {
        for (changes, expected) in [
            (json!({}), ""),
            (json!({"data.ageSeconds": 3725}), "behind: its data is 1h2m old"),
            (
                json!({"data.faults": ["Service: refused"], "counts.services": 8}),
                "behind: Service: refused|it has 8 Services, and most have 9",
            ),
            (json!({"version": "0.1.0", "configHash": null}), "most run 0.2.0|most have the settings aaaa"),
            (json!({"mode": "userspace", "warnings": ["shared", "own"]}), "most are in nftables mode|own"),
            (json!({"mode": "ipvs", "configHash": "bbbb", "configOverrides": ["canary"]}), ""),
        ] {
            let (usual, odd) = (status(&json!({})), status(&changes));
            let norm = Norm::of(&[&usual, &odd, &usual]);
            assert_eq!(norm.oddities(&odd).into_iter().map(|(_, text)| text).collect::<Vec<_>>().join("|"), expected);
            assert_eq!((norm.oddities(&usual), norm.widespread_warnings().count()), (Vec::new(), 1));
        }
    }
}
