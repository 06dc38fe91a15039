//! The node's resolv.conf, the hosts file and zone files, followed as they change.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use portolan_common::config::{Domain, UpstreamAddress, UpstreamTransport};
use portolan_common::{hosts_file, text_file};
use resolv_conf::ScopedIp;

use crate::answer::ZoneData;

const MAX_FILE: u64 = 4 << 20;
const MAX_NAMESERVERS: usize = 15;

/// The last good contents of a file. A file that is missing or unusable changes nothing.
#[derive(Clone)]
pub struct Followed<T> {
    /// `None` until it has been read.
    pub contents: Option<T>,
    path: Option<PathBuf>,
    parse: Arc<Parse<T>>,
    /// `None` before the first look.
    seen: Option<Version>,
    fault: Option<String>,
}

type Parse<T> = dyn Fn(&Path, &str) -> Result<T, String> + Send + Sync;

/// The inode, size and time of change. `None` for a missing file.
type Version = Option<(u64, u64, Option<SystemTime>)>;

impl Followed<Vec<UpstreamAddress>> {
    pub fn nameservers() -> Self {
        Self::new(parse_resolv_conf)
    }
}

impl Followed<Vec<Domain>> {
    pub fn search() -> Self {
        Self::new(parse_search)
    }
}

impl Followed<Vec<(Domain, IpAddr)>> {
    pub fn hosts() -> Self {
        Self::new(parse_hosts)
    }
}

impl Followed<Arc<ZoneData>> {
    pub fn zone(zone: &Domain) -> Self {
        let zone = zone.clone();
        Self::new(move |_, text| ZoneData::parse(text, &zone).map(Arc::new))
    }
}

impl<T: PartialEq> Followed<T> {
    fn new(parse: impl Fn(&Path, &str) -> Result<T, String> + Send + Sync + 'static) -> Self {
        Self { contents: None, path: None, parse: Arc::new(parse), seen: None, fault: None }
    }

    /// Turns to this file, or to none. The next poll reads it.
    pub fn follow(&mut self, path: Option<&Path>) {
        if self.path.as_deref() != path {
            (self.path, self.seen, self.contents, self.fault) = (path.map(Path::to_owned), None, None, None);
        }
    }

    pub fn fault(&self) -> Option<String> {
        self.fault.clone()
    }

    /// Says whether the contents or the fault have changed.
    pub fn poll(&mut self) -> bool {
        let Some(path) = &self.path else { return false };
        let version = path.metadata().ok().map(|file| (file.ino(), file.len(), file.modified().ok()));
        if self.seen.replace(version) == Some(version) {
            return false;
        }
        let text = text_file::read(path, MAX_FILE).map_err(|error| error.to_string());
        match text.and_then(|text| (self.parse)(path, &text)) {
            Ok(contents) => (self.contents.replace(contents) != self.contents) | self.fault.take().is_some(),
            Err(cause) => {
                let kept = if self.contents.is_some() { ", and keeps what it last held" } else { "" };
                let fault = format!("DNS cannot use {}{kept}: {cause}", path.display());
                tracing::warn!("{fault}");
                self.fault.replace(fault) != self.fault
            }
        }
    }
}

/// A file that cannot be used has none.
pub fn search_domains(path: &Path) -> Vec<Domain> {
    text_file::read(path, MAX_FILE).ok().and_then(|text| parse_search(path, &text).ok()).unwrap_or_default()
}

/// As the kubelet reads it: the last `search` line counts, and `domain` does not.
fn parse_search(_: &Path, text: &str) -> Result<Vec<Domain>, String> {
    let (file, _) = resolv_conf::Config::parse_with_errors(text.as_bytes());
    if file.nameservers.is_empty() {
        return Err(
            "it has no nameserver line, so dns.autopath cannot trust its search list. Set dns.nodeSearch".into()
        );
    }
    file.get_search().into_iter().flatten().map(|domain| domain.parse()).collect()
}

fn parse_resolv_conf(_: &Path, text: &str) -> Result<Vec<UpstreamAddress>, String> {
    // Like libc, pass over the lines that make no sense.
    let (file, _) = resolv_conf::Config::parse_with_errors(text.as_bytes());
    let address = |nameserver: ScopedIp| match nameserver {
        ScopedIp::V4(ip) => SocketAddr::from((ip, 53)),
        ScopedIp::V6(ip, link) => {
            let index = link.and_then(|link| link.parse().ok().or_else(|| nix::net::if_::if_nametoindex(&*link).ok()));
            SocketAddrV6::new(ip, 53, 0, index.unwrap_or(0)).into()
        }
    };
    if file.nameservers.is_empty() {
        return Err("it has no nameserver line. External names need one, or dns.upstreams".into());
    }
    let addresses = file.nameservers.into_iter().take(MAX_NAMESERVERS).map(address);
    Ok(addresses.map(|address| UpstreamAddress { address, transport: UpstreamTransport::Udp }).collect())
}

/// A bad line costs only itself.
fn parse_hosts(path: &Path, text: &str) -> Result<Vec<(Domain, IpAddr)>, String> {
    let (mut hosts, mut faults) = (Vec::new(), Vec::new());
    for (line, entry) in hosts_file::entries(text) {
        match entry {
            Ok(host) => hosts.push(host),
            Err(cause) => faults.push(format!("line {line}: {cause}")),
        }
    }
    if let Some(first) = faults.first() {
        tracing::warn!("{}: {first}. Entries left out: {}", path.display(), faults.len());
    }
    Ok(hosts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_line_in_a_hosts_file_costs_only_itself() {
        let text =
            "# ours\r\n192.0.2.1\ta.test b.test # two\r\nnonsense c.test\n192.0.2.2\nfe80::1%lo d.test e..test\n";
        let hosts = parse_hosts(Path::new("hosts"), text).unwrap();
        let hosts: Vec<_> = hosts.iter().map(|(name, address)| format!("{name} {address}")).collect();
        assert_eq!(hosts, ["a.test 192.0.2.1", "b.test 192.0.2.1", "d.test fe80::1"]);
    }

    #[test]
    fn a_latin_1_byte_in_a_comment_costs_no_nameserver() {
        let written = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&written, b"# g\xe9n\xe9r\xe9\nnameserver 192.0.2.1 # caf\xe9\nnameserver 192.0.2.2\n").unwrap();
        let mut file = Followed::nameservers();
        file.follow(Some(written.path()));
        file.poll();
        assert_eq!(
            file.contents.iter().flatten().map(ToString::to_string).collect::<Vec<_>>(),
            ["192.0.2.1:53", "192.0.2.2:53"]
        );
    }

    #[test]
    fn a_hosts_file_whose_end_is_zeroed_keeps_its_last_entries() {
        let written = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&written, "192.0.2.1 a.test\n192.0.2.2 b.test\n").unwrap();
        let mut file = Followed::hosts();
        file.follow(Some(written.path()));
        file.poll();
        std::fs::write(&written, "192.0.2.1 a.test\n\0\0\0").unwrap();
        assert_eq!((file.poll(), file.fault().is_some(), file.contents.iter().flatten().count()), (true, true, 2));
        std::fs::write(&written, "nonsense\n").unwrap();
        assert_eq!((file.poll(), file.fault(), file.contents), (true, None, Some(Vec::new())));
    }

    #[test]
    fn the_last_good_nameservers_outlive_an_emptied_or_missing_resolv_conf() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("resolv.conf");
        let mut file = Followed::nameservers();
        file.follow(Some(&path));
        std::fs::write(&path, "options novel\r\nnameserver 192.0.2.1\r\nnameserver fe80::1%7\r\n").unwrap();
        assert!(file.poll());
        std::fs::write(&path, "").unwrap();
        assert!(file.poll() && file.fault().is_some());
        std::fs::remove_file(&path).unwrap();
        assert!(file.poll() && file.fault().is_some());
        assert_eq!(
            file.contents.iter().flatten().map(ToString::to_string).collect::<Vec<_>>(),
            ["192.0.2.1:53", "[fe80::1%7]:53"]
        );
    }
}
