//! The last live view on disk, so that a daemon which starts while the control plane is down can still serve.
//!
//! It is text. The first line is the [`Header`] as JSON. Each further line is a kind, a space, and an object as the
//! API server would send it, read by the same code. The last line is `crc32` and the checksum of all before it.

mod lists;
mod objects;
#[cfg(any(test, fuzzing))]
pub mod oracle;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::net::SocketAddr;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::lists::Lists;
use crate::cache::{Checkpoint, SavedList, View};
use crate::model::{Body, Kind, Locality, Object};
use crate::source::Authorities;
use crate::source::decode::{Encoded, Scope, decode};

const VERSION: u32 = 1;
const CHECKSUM: &str = "crc32 ";

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("it is damaged: {0}")]
    Damaged(&'static str),
    #[error("it has format version {0}, and this daemon knows {VERSION}")]
    Version(u32),
    #[error("it was written for another {0}")]
    Foreign(&'static str),
    #[error("it is {} old, which is more than state.maxAge", humantime::format_duration(*.0))]
    TooOld(Duration),
}

/// Whose file it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Owner {
    pub node: String,
    pub cluster: u32,
    /// The kernel's boot id.
    pub boot: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    version: u32,
    #[serde(flatten)]
    owner: Owner,
    /// The Unix time at which the view was known to be current.
    pub current_at: u64,
    pub api_servers: Vec<SocketAddr>,
    /// The checksums of the keys of the cluster's certificate authorities. Earlier releases pass this over.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    authorities: BTreeSet<u32>,
    /// [`Lists`]. It is read apart, so that a release which gives it another form costs a list, and not the file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lists: Option<serde_json::Value>,
}

/// An [`Owner`] that knows its cluster's file through a rotation of the certificate authorities.
pub struct Identity {
    owner: Owner,
    authorities: Authorities,
}

impl Identity {
    pub fn new(node: String, boot: String, authorities: Authorities) -> Self {
        Self { owner: Owner { node, cluster: authorities.cluster_id(), boot }, authorities }
    }

    fn exactly(owner: &Owner) -> Self {
        Self { owner: owner.clone(), authorities: Authorities::default() }
    }

    fn is_of_the_cluster_in(&self, header: &Header) -> bool {
        header.owner.cluster == self.owner.cluster || self.authorities.follow(header.owner.cluster, &header.authorities)
    }
}

/// [`save_as`], for an owner whose cluster never changes its authorities.
pub fn save(path: &Path, owner: &Owner, view: &View, current_at: u64) -> io::Result<u64> {
    save_as(path, &Identity::exactly(owner), view, current_at)
}

/// [`check_as`], in the same way.
pub fn check(path: &Path, owner: &Owner, now: u64, max_age: Duration) -> Result<Header, StateError> {
    check_as(path, &Identity::exactly(owner), now, max_age)
}

/// [`load_as`], in the same way.
pub fn load(path: &Path, owner: &Owner, now: u64, max_age: Duration) -> Result<(Header, View), StateError> {
    load_as(path, &Identity::exactly(owner), now, max_age)
}

/// Replaces the file in one step, and gives its size. After a failure the old file is still whole.
pub fn save_as(path: &Path, identity: &Identity, view: &View, current_at: u64) -> io::Result<u64> {
    save_checkpoint(path, identity, &view.clone().into(), false, current_at)
}

/// [`save_as`], with what [`load_lists`] needs. `pod_names` says whether the source kept those.
pub fn save_checkpoint(
    path: &Path,
    identity: &Identity,
    checkpoint: &Checkpoint,
    pod_names: bool,
    current_at: u64,
) -> io::Result<u64> {
    replace(path, |file| write(BufWriter::new(file), identity, checkpoint, pod_names, current_at))
}

/// The lists from which a source that keeps `pod_names`, or does not, can resume its watches, if the file has any.
pub fn load_lists(
    path: &Path,
    identity: &Identity,
    now: u64,
    max_age: Duration,
    pod_names: bool,
) -> Result<Option<Vec<SavedList>>, StateError> {
    lists::load(BufReader::new(File::open(path)?), identity, now, max_age, pod_names)
}

/// A daemon that has handed over may still be stuck in a save, so each save has a draft of its own.
fn replace(path: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<u64> {
    let draft = path.with_extension("new");
    let _ = fs::remove_file(&draft);
    let file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let filled = fill(&file).and_then(|()| file.sync_data());
    let metadata = file.metadata()?;
    if metadata.nlink() == 0 {
        return Err(io::Error::other("a later save has overtaken this one"));
    }
    let replaced = filled.and_then(|()| fs::rename(&draft, path));
    replaced.map(|()| metadata.len()).inspect_err(|_| drop(fs::remove_file(&draft)))
}

fn write(
    mut out: impl Write,
    Identity { owner, authorities }: &Identity,
    checkpoint: &Checkpoint,
    pod_names: bool,
    current_at: u64,
) -> io::Result<()> {
    let header = Header {
        version: VERSION,
        owner: owner.clone(),
        current_at,
        api_servers: checkpoint.view.api_servers(),
        authorities: authorities.keys(),
        lists: Lists::of(checkpoint, pod_names).map(|lists| serde_json::json!(lists)),
    };
    let objects = objects::of(checkpoint, &owner.node).map(|(kind, object)| format!("{kind} {object}\n"));
    let mut checksum = crc32fast::Hasher::new();
    for line in std::iter::once(serde_json::to_string(&header)? + "\n").chain(objects) {
        checksum.update(line.as_bytes());
        out.write_all(line.as_bytes())?;
    }
    writeln!(out, "{CHECKSUM}{:08x}", checksum.finalize())?;
    out.flush()
}

/// Checks the whole file, without decoding its objects.
pub fn check_as(path: &Path, identity: &Identity, now: u64, max_age: Duration) -> Result<Header, StateError> {
    read(BufReader::new(File::open(path)?), identity, now, max_age, |_, _| {})
}

pub fn load_as(path: &Path, identity: &Identity, now: u64, max_age: Duration) -> Result<(Header, View), StateError> {
    load_from(BufReader::new(File::open(path)?), identity, now, max_age)
}

fn load_from(
    file: impl BufRead,
    identity: &Identity,
    now: u64,
    max_age: Duration,
) -> Result<(Header, View), StateError> {
    let (owner, mut objects) = (&identity.owner, Vec::new());
    let header = read(file, identity, now, max_age, |kind, json| {
        objects.push(decode(kind, Encoded::Json(json), Scope::whole(&owner.node)).object)
    })?;
    if header.owner.boot != owner.boot {
        objects.iter_mut().for_each(forget_local_endpoints);
    }
    Ok((header, objects.into_iter().collect::<View>().into_restored()))
}

/// The pods of this node ended with it, and other pods will get their addresses.
fn forget_local_endpoints(object: &mut Object) {
    if let Body::Slice(slice) = &mut object.body {
        let kept = slice.endpoints.iter().filter(|endpoint| endpoint.node != Locality::Here).cloned().collect();
        Arc::make_mut(slice).endpoints = kept;
    }
}

fn read(
    file: impl BufRead,
    identity: &Identity,
    now: u64,
    max_age: Duration,
    mut each: impl FnMut(Kind, &str),
) -> Result<Header, StateError> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let mut lines = file.split(b'\n');
    let mut next = || {
        String::from_utf8(lines.next().ok_or(StateError::Damaged("it ends early"))??)
            .map_err(|_| StateError::Damaged("it is not text"))
    };
    let first = next()?;
    let no_header = |_| StateError::Damaged("its first line is no header");
    match serde_json::from_str::<Versioned>(&first).map_err(no_header)?.version {
        VERSION => {}
        other => return Err(StateError::Version(other)),
    }
    let header: Header = serde_json::from_str(&first).map_err(no_header)?;

    let mut checksum = crc32fast::Hasher::new();
    let mut line = first;
    while !line.starts_with(CHECKSUM) {
        checksum.update(line.as_bytes());
        checksum.update(b"\n");
        line = next()?;
        let (kind, json) = line.split_once(' ').unwrap_or_default();
        Kind::ALL.into_iter().filter(|known| known.name() == kind).for_each(|kind| each(kind, json));
    }
    let age = Duration::from_secs(now.saturating_sub(header.current_at));
    if line != format!("{CHECKSUM}{:08x}", checksum.finalize()) {
        Err(StateError::Damaged("its checksum does not match"))
    } else if header.owner.node != identity.owner.node {
        Err(StateError::Foreign("node"))
    } else if !identity.is_of_the_cluster_in(&header) {
        Err(StateError::Foreign("cluster"))
    } else if age > max_age {
        Err(StateError::TooOld(age))
    } else {
        Ok(header)
    }
}

#[cfg(test)]
mod tests;
