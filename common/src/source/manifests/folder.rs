//! Follows a folder of manifests. It polls, which sees through symbolic links and works on every file system.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::ManifestError;
use super::file::Contents;
use crate::cache::Event;
use crate::model::{
    Body, Clusterset, Kind, Labels, NetworkPolicy, NodePods, Policies, PolicyKind, Unreadable, Watched,
};
use crate::source::{Feed, SourceHealth};
use crate::text_file;

const POLL: Duration = Duration::from_millis(100);
const MAX_FILE: u64 = 256 << 20;
const MAX_DEPTH: usize = 8;

/// Inode, size and time of change: enough to tell that a file was edited.
type Stamp = (u64, u64, i64, i64);
type Listing = BTreeMap<PathBuf, Stamp>;

pub struct ManifestFolder(Arc<Folder>);

struct Folder {
    path: PathBuf,
    node_name: String,
    files: Mutex<BTreeMap<PathBuf, (Stamp, Arc<Contents>)>>,
    /// These are `None` until the files have been read.
    policies: watch::Sender<Option<Policies>>,
    pods: watch::Sender<Option<NodePods>>,
    clusterset: watch::Sender<Option<Clusterset>>,
    last_read: Mutex<Option<Instant>>,
    /// Why the folder, or a file in it, cannot be read.
    faults: Mutex<BTreeMap<PathBuf, String>>,
}

impl ManifestFolder {
    pub fn open(path: &Path, node_name: &str) -> io::Result<Self> {
        fs::read_dir(path)?;
        let (files, policies, pods, clusterset, last_read, faults) = Default::default();
        Ok(Self(Arc::new(Folder {
            path: path.to_owned(),
            node_name: node_name.to_owned(),
            files,
            policies,
            pods,
            clusterset,
            last_read,
            faults,
        })))
    }

    pub(in crate::source) async fn run(&self, feed: Feed) {
        let folder = self.0.clone();
        // The thread ends by itself, once the feed is closed.
        let _ = tokio::task::spawn_blocking(move || folder.follow(&feed)).await;
    }

    pub(in crate::source) fn health(&self) -> SourceHealth {
        SourceHealth {
            location: format!("{:?}", self.0.path),
            age: self.0.last_read.lock().map(|instant| instant.elapsed()),
            faults: self.0.faults.lock().values().cloned().collect(),
        }
    }

    /// It reads the files, which [`Self::run`] then need not do again.
    pub(in crate::source) fn node_labels(&self) -> Labels {
        let mut listing = Listing::new();
        if list(&self.0.path, MAX_DEPTH, &mut listing).is_ok() {
            self.0.load(&listing);
        }
        let files = self.0.files.lock();
        let mut objects = files.values().flat_map(|(_, file)| &file.manifest.objects).rev();
        let labels =
            objects.find_map(|it| if let Body::Node(node) = &it.body { Some(node.labels.clone()) } else { None });
        labels.unwrap_or_default()
    }

    pub(in crate::source) fn network_policies(&self) -> Vec<NetworkPolicy> {
        self.0.files.lock().values().flat_map(|(_, file)| file.manifest.network_policies.clone()).collect()
    }

    pub(in crate::source) fn all_policies(&self) -> Policies {
        let unread = |kind| Unreadable { kind, cause: "the manifests have not been read yet".into() };
        let known = self.0.policies.borrow().clone();
        known.unwrap_or_else(|| Policies { found: Vec::new(), unreadable: PolicyKind::ALL.map(unread).into() })
    }

    pub(in crate::source) async fn watch_policies(&self, changed: impl FnMut(Policies)) {
        report(&self.0.policies, changed).await;
    }

    pub(in crate::source) async fn watch_pods(&self, mut changed: impl FnMut(Watched<NodePods>)) {
        report(&self.0.pods, |pods| changed(Watched::current(pods))).await;
    }

    pub(in crate::source) async fn watch_clusterset(&self, mut changed: impl FnMut(Watched<Clusterset>)) {
        report(&self.0.clusterset, |clusterset| changed(Watched::current(clusterset))).await;
    }
}

async fn report<T: Clone>(channel: &watch::Sender<Option<T>>, mut changed: impl FnMut(T)) {
    let mut values = channel.subscribe();
    values.mark_changed();
    while values.changed().await.is_ok() {
        let latest = values.borrow_and_update().clone();
        latest.into_iter().for_each(&mut changed);
    }
}

fn publish<T: PartialEq>(channel: &watch::Sender<Option<T>>, value: T) {
    channel.send_if_modified(|known| known.replace(value) != *known);
}

impl Folder {
    fn follow(&self, feed: &Feed) {
        let (mut loaded, mut previous) = (None, None);
        while !feed.is_closed() {
            let mut listing = Listing::new();
            match list(&self.path, MAX_DEPTH, &mut listing) {
                Ok(()) => {
                    self.faults.lock().retain(|path, _| listing.contains_key(path));
                    // Editors truncate or rename before they write, so a change counts once it has stood still.
                    let settled = previous.as_ref().is_none_or(|previous| *previous == listing);
                    if settled && loaded.as_ref() != Some(&listing) {
                        let _ = feed.blocking_send(self.load(&listing));
                        loaded = Some(listing.clone());
                    }
                    previous = Some(listing);
                    *self.last_read.lock() = Some(Instant::now());
                }
                Err(error) => self.fail(&self.path, &error),
            }
            std::thread::sleep(POLL);
        }
    }

    fn load(&self, listing: &Listing) -> Vec<Event> {
        let mut old = self.files.lock().clone();
        let mut files = BTreeMap::new();
        for (path, stamp) in listing {
            let contents = match old.remove(path) {
                Some((known, contents)) if known == *stamp => contents,
                last_good => self.read(path).map(Arc::new).unwrap_or_else(|error| {
                    self.fail(path, &error);
                    last_good.map(|(_, contents)| contents).unwrap_or_default()
                }),
            };
            files.insert(path.clone(), (*stamp, contents));
        }

        let mut objects = BTreeMap::new();
        for (path, (_, contents)) in &files {
            for mut object in contents.manifest.objects.iter().cloned() {
                if objects.contains_key(&object.id) {
                    let twice = format!("it is defined more than once, and the last, in {path:?}, counts");
                    object.problems = object.problems.into_iter().chain([twice]).collect();
                }
                objects.insert(object.id.clone(), object);
            }
        }
        let policies = files.values().flat_map(|(_, contents)| &contents.policies);
        let policies: BTreeMap<_, _> = policies.map(|policy| ((policy.kind, &policy.name), policy.clone())).collect();
        publish(&self.policies, Policies { found: policies.into_values().collect(), unreadable: Vec::new() });
        let all = || files.values().map(|(_, contents)| contents);
        publish(&self.pods, all().flat_map(|it| it.pods.iter().cloned()).collect());
        let (imports, slices) = (all().flat_map(|it| &it.imports), all().flat_map(|it| &it.imported_slices));
        publish(&self.clusterset, Clusterset::new(imports, slices));
        *self.files.lock() = files;
        let page = Event::Listed(objects.into_values().collect());
        Kind::ALL.map(Event::ListStarted).into_iter().chain([page]).chain(Kind::ALL.map(Event::ListFinished)).collect()
    }

    fn fail(&self, path: &Path, error: &dyn std::error::Error) {
        let fault = format!("cannot read {path:?}, so its objects stay as they were: {error}");
        if self.faults.lock().insert(path.to_owned(), fault.clone()).as_ref() != Some(&fault) {
            tracing::warn!("{fault}");
        }
    }

    fn read(&self, path: &Path) -> Result<Contents, ManifestError> {
        let contents = Contents::parse(&text_file::read(path, MAX_FILE)?, &self.node_name)?;
        self.faults.lock().remove(path);
        if contents.manifest.strays > 0 {
            tracing::warn!("{path:?}: passing over {} document(s) with no `kind`", contents.manifest.strays);
        }
        Ok(contents)
    }
}

/// Hidden names are passed over: they are editors' scratch files, and the inner folders of a mounted ConfigMap.
fn list(folder: &Path, depth: usize, listing: &mut Listing) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let path = entry.path();
        if entry.file_name().as_encoded_bytes().starts_with(b".") {
            continue;
        }
        let metadata = match fs::metadata(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            metadata => metadata?,
        };
        let extension = path.extension().unwrap_or_default();
        if metadata.is_dir() && depth > 0 {
            list(&path, depth - 1, listing)?;
        } else if metadata.is_file()
            && ["yaml", "yml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known))
        {
            listing.insert(path, (metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec()));
        }
    }
    Ok(())
}
