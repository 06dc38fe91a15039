//! Where the cache gets its objects: an API server, or a folder of manifests. Kubernetes types stop here.

mod api;
pub(crate) mod decode;
mod manifests;
#[cfg(any(test, fuzzing))]
pub mod oracle;
mod protobuf;

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use tokio::sync::mpsc;

pub use api::{Api, ApiError, Authorities, PlacedPod, Printed, Traffic, UserApi};
pub use manifests::{Manifest, ManifestError, ManifestFolder};

use crate::cache::{Event, Request, SavedList};
use crate::model::{Clusterset, Labels, NetworkPolicy, NodePods, Policies, Service, Watched};

/// Carries events to the reconciler. The events of one message take effect together.
pub type Feed = mpsc::Sender<Vec<Event>>;

/// The name of each endpoint's pod, as unchecked text.
pub type PodNames = HashMap<IpAddr, String>;

#[derive(Clone, Debug, Default)]
pub struct SourceHealth {
    /// The API server in use, or the folder.
    pub location: String,
    /// Since the source last showed that all our data is current. `None` before it ever has.
    pub age: Option<Duration>,
    /// What keeps data from arriving now.
    pub faults: Vec<String>,
}

pub enum Source {
    Api(Box<Api>),
    Manifests(ManifestFolder),
}

impl Source {
    /// Feeds the cache until the reconciler goes away. Every other failure is logged and tried again.
    pub async fn run(&self, feed: Feed, requests: mpsc::UnboundedReceiver<Request>) {
        self.resume(Vec::new(), feed, requests).await;
    }

    /// [`Source::run`], which asks an API server only for what has changed in the `saved` lists, if it still knows.
    pub async fn resume(&self, saved: Vec<SavedList>, feed: Feed, requests: mpsc::UnboundedReceiver<Request>) {
        match self {
            Self::Api(api) => api.run(saved, feed, requests).await,
            // Files are read whole, so there is nothing more to ask of them.
            Self::Manifests(folder) => {
                drop(requests);
                folder.run(feed).await;
            }
        }
    }

    pub fn health(&self) -> SourceHealth {
        match self {
            Self::Api(api) => api.health(),
            Self::Manifests(folder) => folder.health(),
        }
    }

    /// Reads the policies of every kind once. Those of a folder are known only while [`Source::run`] runs.
    pub async fn all_policies(&self) -> Policies {
        match self {
            Self::Api(api) => api.all_policies().await,
            Self::Manifests(folder) => folder.all_policies(),
        }
    }

    /// Calls `changed` once each kind has been read or has failed, and then whenever the result differs. It never
    /// returns. A kind that was read keeps its policies while the API server is away, and does not become unreadable.
    pub async fn watch_policies(&self, changed: impl FnMut(Policies)) {
        match self {
            Self::Api(api) => api.watch_policies(changed).await,
            Self::Manifests(folder) => folder.watch_policies(changed).await,
        }
    }

    /// Calls `changed` once the node's Pods have been listed or that has failed, and then at each change. It never
    /// returns.
    pub async fn watch_pods(&self, changed: impl FnMut(Watched<NodePods>)) {
        match self {
            Self::Api(api) => api.watch_pods(changed).await,
            Self::Manifests(folder) => folder.watch_pods(changed).await,
        }
    }

    /// The same for the ServiceImports and their slices. Where their CRD is not installed, there are none.
    pub async fn watch_clusterset(&self, changed: impl FnMut(Watched<Clusterset>)) {
        match self {
            Self::Api(api) => api.watch_clusterset(changed).await,
            Self::Manifests(folder) => folder.watch_clusterset(changed).await,
        }
    }

    /// Reads the labels of this daemon's Node once, before [`Source::run`]. The caller limits the time.
    pub async fn node_labels(&self) -> Result<Labels, ApiError> {
        match self {
            Self::Api(api) => api.node_labels().await,
            Self::Manifests(folder) => Ok(folder.node_labels()),
        }
    }

    /// The cache does not keep these for an API server, which is therefore asked. The caller limits the time.
    pub async fn pod_names(&self, service: &Service) -> Result<PodNames, ApiError> {
        match self {
            Self::Api(api) => api.pod_names(service).await,
            Self::Manifests(_) => {
                Ok(service.endpoints().filter_map(|it| Some((it.address, it.pod_name()?.to_owned()))).collect())
            }
        }
    }

    /// Reads the policies of Kubernetes's own kind once.
    pub async fn network_policies(&self) -> Result<Vec<NetworkPolicy>, ApiError> {
        match self {
            Self::Api(api) => api.network_policies().await,
            Self::Manifests(folder) => Ok(folder.network_policies()),
        }
    }
}
