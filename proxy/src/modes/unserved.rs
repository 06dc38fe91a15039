//! What a mode does not serve. `status` gets all of it, and the log one line for each kind of cause.

use std::fmt::Display;
use std::hash::Hash;
use std::mem::{Discriminant, discriminant};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use portolan_common::model::ServiceKey;

/// The least time between two warnings of one kind.
const QUIET: Duration = Duration::from_secs(60);

/// A cause for each thing `K` that has one. Causes are of one kind if they are the same variant of `C`.
pub(crate) struct Unserved<K, C> {
    entries: HashMap<K, (ServiceKey, C)>,
    kinds: HashMap<Discriminant<C>, Kind<K>>,
}

struct Kind<K> {
    count: usize,
    /// The first to have come since the last warning.
    news: Option<K>,
    warned: Option<Instant>,
    /// The cause in that warning, until the log has said that it is over.
    example: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
enum Line {
    Begun(String),
    Over(String),
}

impl<K, C> Default for Unserved<K, C> {
    fn default() -> Self {
        Self { entries: HashMap::default(), kinds: HashMap::default() }
    }
}

impl<K: Copy + Eq + Hash, C: Display + PartialEq> Unserved<K, C> {
    /// No cause says that it is served in full.
    pub fn set(&mut self, key: K, service: &ServiceKey, cause: Option<C>) {
        if self.entries.get(&key).map(|(service, cause)| (service, cause)) == cause.as_ref().map(|it| (service, it)) {
            return;
        }
        self.remove(key);
        let Some(cause) = cause else { return };
        let unheard_of = Kind { count: 0, news: None, warned: None, example: None };
        let kind = self.kinds.entry(discriminant(&cause)).or_insert(unheard_of);
        kind.count += 1;
        kind.news.get_or_insert(key);
        self.entries.insert(key, (service.clone(), cause));
    }

    pub fn remove(&mut self, key: K) {
        if let Some(kind) = self.entries.remove(&key).and_then(|(_, cause)| self.kinds.get_mut(&discriminant(&cause))) {
            kind.count -= 1;
        }
    }

    pub fn retain(&mut self, keep: impl Fn(K) -> bool) {
        Vec::from_iter(self.keys().filter(|key| !keep(*key))).into_iter().for_each(|key| self.remove(key));
    }

    pub fn contains(&self, key: K) -> bool {
        self.entries.contains_key(&key)
    }

    pub fn keys(&self) -> impl Iterator<Item = K> {
        self.entries.keys().copied()
    }

    pub fn list(&self) -> impl Iterator<Item = (ServiceKey, String)> {
        self.entries.values().map(|(service, cause)| (service.clone(), cause.to_string()))
    }

    /// Logs what is due. With nothing due, it costs next to nothing.
    pub fn log(&mut self) {
        for line in self.lines(Instant::now()) {
            match line {
                Line::Begun(line) => tracing::warn!("{line}"),
                Line::Over(cause) => tracing::info!("no Service has a problem like this any more: {cause}"),
            }
        }
    }

    fn lines(&mut self, now: Instant) -> Vec<Line> {
        let line = |(variant, kind): (&Discriminant<C>, &mut Kind<K>)| {
            if kind.count == 0 {
                kind.news = None;
                return kind.example.take().map(Line::Over);
            }
            let news = kind.news.take_if(|_| kind.warned.is_none_or(|warned| now >= warned + QUIET))?;
            let mut candidates = self.entries.get(&news).into_iter().chain(self.entries.values());
            let (service, cause) = candidates.find(|(_, cause)| discriminant(cause) == *variant)?;
            (kind.warned, kind.example) = (Some(now), Some(cause.to_string()));
            Some(Line::Begun(match kind.count - 1 {
                0 => format!("Service {service}: {cause}"),
                more => format!("Service {service}: {cause} (and {more} more like it: see `portolan status`)"),
            }))
        };
        self.kinds.iter_mut().filter_map(line).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, thiserror::Error)]
    enum Cause {
        #[error("port {0} is taken")]
        Taken(u16),
        #[error("no SCTP")]
        Sctp,
    }

    #[test]
    fn each_kind_is_logged_once_a_minute_at_most_and_only_if_there_is_news() {
        let (mut unserved, web, start) = (Unserved::default(), ServiceKey::new("a", "web").unwrap(), Instant::now());
        let mut lines_at = |seconds, changes: Vec<(u16, Option<Cause>)>| {
            changes.into_iter().for_each(|(key, cause)| unserved.set(key, &web, cause));
            unserved.lines(start + Duration::from_secs(seconds))
        };
        let taken = |ports: std::ops::Range<u16>| ports.map(|port| (port, Some(Cause::Taken(port)))).collect();
        let warning = |port, more| {
            [Line::Begun(format!(
                "Service a/web: port {port} is taken (and {more} more like it: see `portolan status`)"
            ))]
        };
        assert_eq!(lines_at(0, taken(1..1001)), warning(1, 999));
        assert_eq!(lines_at(1, vec![(0, Some(Cause::Sctp))]), [Line::Begun("Service a/web: no SCTP".into())]);
        assert_eq!(lines_at(59, taken(1001..1003)), []);
        assert_eq!(lines_at(60, Vec::new()), warning(1001, 1001));
        assert_eq!(lines_at(600, taken(1..1003)), []);
        let mended = (1..1003).map(|port| (port, None)).collect();
        assert_eq!(lines_at(601, mended), [Line::Over("port 1001 is taken".into())]);
        assert_eq!(Vec::from_iter(unserved.list()), [(web, "no SCTP".into())]);
    }
}
