//! Follows what only some settings of DNS need, and the cache does not hold: the node's Pods, and the cluster set.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::discovery::Discovery;
use super::objects::FORBIDDEN_PAUSE;
use super::watch::{Collection, Store, Update, Watcher};
use super::{Api, ApiError, retry};
use crate::model::{Clusterset, Kind, NodePods, ServiceSpec, Watched};
use crate::source::decode::{Aside, Encoded, clusterset, pod};

/// The objects of one kind, by namespace and name.
type Objects<T> = Watched<BTreeMap<String, T>>;

impl Api {
    pub(in crate::source) async fn watch_pods(&self, mut changed: impl FnMut(Watched<NodePods>)) {
        let (pods, mut changes) = watch::channel(Objects::default());
        let selector = Some(format!("spec.nodeName={}", self.node_name));
        // To pick one node's Pods, etcd would read those of all.
        let collection = Collection { selector, is_large: true, ..Collection::json("pods", "/api/v1/pods") };
        let report = async {
            while changes.changed().await.is_ok() {
                let Watched { known, fault } = changes.borrow_and_update().clone();
                changed(Watched { known: known.map(|pods| pods.into_values().collect()), fault });
            }
        };
        tokio::join!(report, self.follow_aside(collection, |json| pod::decode(json, &self.node_name), &pods));
    }

    pub(in crate::source) async fn watch_clusterset(&self, mut changed: impl FnMut(Watched<Clusterset>)) {
        let (imports, mut import_changes) = watch::channel(Objects::default());
        let (slices, mut slice_changes) = watch::channel(Objects::default());
        let collection = Collection {
            label_selector: Some(clusterset::IMPORT_LABEL.into()),
            is_large: true,
            ..Collection::json("the endpointslices of ServiceImports", &Kind::EndpointSlice.path(None))
        };
        let report = async {
            loop {
                tokio::select! {
                    _ = import_changes.changed() => {}
                    _ = slice_changes.changed() => {}
                }
                let (imports, slices) = (import_changes.borrow_and_update(), slice_changes.borrow_and_update());
                let both = imports.known.as_ref().zip(slices.known.as_ref());
                changed(Watched {
                    known: both.map(|(imports, slices)| Clusterset::new(imports.values(), slices.values())),
                    fault: imports.fault.clone().or(slices.fault.clone()),
                });
            }
        };
        tokio::join!(report, self.follow_imports(&imports), self.follow_aside(collection, clusterset::slice, &slices));
    }

    async fn follow_imports(&self, imports: &watch::Sender<Objects<Arc<ServiceSpec>>>) {
        let (discovery, mut failures) = (Discovery::new(self), 0);
        loop {
            match discovery.find(&[clusterset::GROUP], "serviceimports").await {
                Ok(Some(path)) => {
                    let collection = Collection::json("serviceimports", &path);
                    self.follow_until_gone(collection, clusterset::import, imports).await;
                }
                Ok(None) => {
                    let fault = format!("the CRD serviceimports.{} is not installed", clusterset::GROUP);
                    imports.send_replace(Watched { known: Some(BTreeMap::new()), fault: Some(fault) });
                }
                Err(cause) => {
                    imports.send_modify(|imports| imports.fault = Some(cause));
                    tokio::time::sleep(retry::pause(failures, Duration::ZERO)).await;
                    failures += 1;
                    continue;
                }
            }
            failures = 0;
            tokio::time::sleep_until(discovery.next_round()).await;
        }
    }

    async fn follow_aside<T: PartialEq>(
        &self,
        collection: Collection,
        decode: impl Fn(&str) -> Aside<T>,
        objects: &watch::Sender<Objects<T>>,
    ) {
        loop {
            self.follow_until_gone(collection.clone(), &decode, objects).await;
            tokio::time::sleep(FORBIDDEN_PAUSE).await;
        }
    }

    /// Returns when the server no longer has the kind.
    async fn follow_until_gone<T: PartialEq>(
        &self,
        collection: Collection,
        decode: impl Fn(&str) -> Aside<T>,
        objects: &watch::Sender<Objects<T>>,
    ) {
        let mut watcher = Watcher::new(self, collection, Mirror { decode, objects, listed: BTreeMap::new() });
        loop {
            let server = self.servers.current();
            let pause = match watcher.follow(&server).await {
                Ok(()) => continue,
                Err(error @ ApiError::Status { code: 404, .. }) => return watcher.store.set_fault(error.to_string()),
                // Whether that is worth a warning depends on what they are wanted for.
                Err(error @ ApiError::Status { code: 403, .. }) => {
                    watcher.store.set_fault(error.to_string());
                    FORBIDDEN_PAUSE
                }
                Err(error) => watcher.recover(&server, &error),
            };
            tokio::time::sleep(pause).await;
        }
    }
}

struct Mirror<'a, T, Decode> {
    decode: Decode,
    objects: &'a watch::Sender<Objects<T>>,
    /// The pages of a list that has not finished.
    listed: BTreeMap<String, T>,
}

impl<T: PartialEq, Decode: Fn(&str) -> Aside<T>> Mirror<'_, T, Decode> {
    /// Most changes of a Pod are of fields that we do not keep, and wake nobody.
    fn set(&self, name: String, item: Option<T>) {
        self.objects.send_if_modified(|objects| {
            let Some(known) = objects.known.as_mut().filter(|known| known.get(&name) != item.as_ref()) else {
                return false;
            };
            known.remove(&name);
            known.extend(item.map(|item| (name, item)));
            true
        });
    }
}

impl<T: PartialEq, Decode: Fn(&str) -> Aside<T>> Store for Mirror<'_, T, Decode> {
    type Item = (String, Option<T>);

    fn decode(&self, object: Encoded<'_>) -> (Self::Item, String) {
        let Aside { name, item, resource_version } = (self.decode)(object.json());
        ((name, item), resource_version)
    }

    async fn update(&mut self, updates: Vec<Update<Self::Item>>) {
        for update in updates {
            match update {
                Update::ListStarted => self.listed.clear(),
                Update::Listed(page) => self.listed.extend(page.into_iter().filter_map(|(name, it)| Some((name, it?)))),
                Update::ListFinished => {
                    drop(self.objects.send_replace(Watched::current(std::mem::take(&mut self.listed))))
                }
                Update::Changed((name, item)) => self.set(name, item),
                Update::Deleted((name, _)) => self.set(name, None),
                Update::Reached(_) => {}
            }
        }
    }

    fn confirm(&mut self) {
        self.objects.send_if_modified(|objects| objects.fault.take().is_some());
    }

    fn set_fault(&mut self, fault: String) {
        self.objects.send_modify(|objects| objects.fault = Some(fault));
    }
}
