//! The record of what changed on a node: files of JSON lines in the state directory, which need no daemon to be read.
//!
//! Changes of Services have files apart, so that a busy cluster cannot push out the node's own few events.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use jiff::Timestamp;
use portolan_common::model::ServiceKey;
use serde::{Deserialize, Serialize};

/// A file that outgrows its limit replaces the older one.
struct Log {
    current: &'static str,
    older: &'static str,
    limit: u64,
}

const OF_NODE: Log = Log { current: "history-node.jsonl", older: "history-node.1.jsonl", limit: 512 << 10 };
const OF_SERVICES: Log = Log { current: "history-services.jsonl", older: "history-services.1.jsonl", limit: 4 << 20 };
/// The free bytes below which nothing is recorded.
const RESERVE: u64 = 16 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub time: Timestamp,
    pub kind: Kind,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceKey>,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Kind {
    Service,
    Backends,
    Ejection,
    Settings,
    Repair,
    ApiServer,
    Handover,
    Dns,
    Daemon,
    /// One that a later release has written.
    #[serde(other)]
    Other,
}

pub fn append(state_dir: &Path, entries: &[Entry]) -> io::Result<()> {
    let disk = nix::sys::statvfs::statvfs(state_dir)?;
    if disk.blocks_available().saturating_mul(disk.fragment_size()) < RESERVE {
        return Err(io::Error::other("the disk is nearly full, and what is left is for the state file"));
    }
    let (of_services, of_node) = entries.iter().partition::<Vec<_>, _>(|entry| entry.service.is_some());
    OF_NODE.append(state_dir, &of_node).and(OF_SERVICES.append(state_dir, &of_services))
}

/// Oldest first. A line that a crash or a full disk has cut short is passed over.
pub fn read(state_dir: &Path, mut is_wanted: impl FnMut(&Entry) -> bool) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for name in [OF_NODE.older, OF_NODE.current, OF_SERVICES.older, OF_SERVICES.current] {
        let file = match File::open(state_dir.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            file => file?,
        };
        for line in BufReader::new(file).split(b'\n') {
            entries.extend(serde_json::from_slice(&line?).ok().filter(&mut is_wanted));
        }
    }
    entries.sort_by_key(|entry| entry.time);
    Ok(entries)
}

impl Log {
    /// Each line starts with its line break, so that it is never joined to one that was cut short.
    fn append(&self, state_dir: &Path, entries: &[&Entry]) -> io::Result<()> {
        /// So that a file overshoots its limit by little.
        const PER_WRITE: usize = 256;
        let path = state_dir.join(self.current);
        for some in entries.chunks(PER_WRITE) {
            let mut lines = Vec::new();
            for entry in some {
                lines.push(b'\n');
                serde_json::to_writer(&mut lines, entry)?;
            }
            let mut file = File::options().create(true).append(true).mode(0o600).open(&path)?;
            file.write_all(&lines)?;
            if file.metadata()?.len() >= self.limit {
                fs::rename(&path, state_dir.join(self.older))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(second: i64, service: Option<&str>, text: &str) -> Entry {
        let (time, service) = (Timestamp::from_second(second).unwrap(), service.and_then(ServiceKey::parse));
        Entry { time, kind: Kind::Daemon, service, text: text.into() }
    }

    #[test]
    fn churn_is_bounded_and_pushes_out_only_older_churn() {
        let folder = tempfile::tempdir().unwrap();
        let churn = (1..=12_000).map(|second| entry(second, Some("shop/web"), &"x".repeat(1000)));
        append(folder.path(), &[entry(0, None, "started")].into_iter().chain(churn).collect::<Vec<_>>()).unwrap();
        let bytes: u64 = fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!((4 << 20..9 << 20).contains(&bytes), "{bytes}");
        let seconds: Vec<_> = read(folder.path(), |_| true).unwrap().iter().map(|it| it.time.as_second()).collect();
        assert!(seconds[1] > 1 && seconds.iter().copied().eq([0].into_iter().chain(seconds[1]..=12_000)));
    }

    #[test]
    fn a_torn_line_and_a_later_releases_kind_cost_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let written =
            "\n{\"time\":\"1970-01-01T00:00:01Z\",\"kind\":\"novel\",\"text\":\"a\",\"more\":1}\n{\"time\":\"19";
        fs::write(folder.path().join(OF_NODE.current), written).unwrap();
        append(folder.path(), &[entry(2, None, "b\n")]).unwrap();
        let expected = [Entry { kind: Kind::Other, ..entry(1, None, "a") }, entry(2, None, "b\n")];
        assert_eq!(read(folder.path(), |_| true).unwrap(), expected);
    }
}
