//! Objects from a Kubernetes API server.

mod aside;
mod authorities;
mod connection;
mod discovery;
mod endpoints;
mod events;
mod exec;
pub(super) mod frames;
mod http_proxy;
mod lookups;
mod objects;
mod pages;
mod paths;
mod policies;
mod retry;
mod servers;
mod traffic;
mod user;
mod watch;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use kube::config::{KubeConfigOptions, Kubeconfig};
use parking_lot::Mutex;
use tokio::sync::mpsc;

pub use self::authorities::Authorities;
use self::http_proxy::Proxies;
use self::servers::{Server, Servers};
pub use self::traffic::Traffic;
pub use self::user::{PlacedPod, Printed, UserApi};
use super::{Feed, SourceHealth};
use crate::cache::{Request, SavedList};
use crate::config::ServerUrl;
use crate::model::Kind;
use crate::source::protobuf::Malformed;

const TRIAL_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("cannot use the kubeconfig: {0}")]
    Kubeconfig(String),
    #[error("no cluster to watch: pass --kubeconfig FILE or --manifests DIR, or run in a pod ({0})")]
    NotInCluster(String),
    #[error("{0}")]
    Transport(String),
    #[error("no answer for {} s", .0.as_secs())]
    Silent(Duration),
    #[error("status {code}: {message:?}")]
    Status { code: u16, message: String },
    #[error("its answer cannot be read: {0}")]
    Malformed(String),
}

impl From<Malformed> for ApiError {
    fn from(error: Malformed) -> Self {
        Self::Malformed(error.to_string())
    }
}

impl ApiError {
    /// Whether another server might do better, or this one later.
    pub fn is_transient(&self) -> bool {
        !matches!(self, Self::Status { code: 403 | 404, .. })
    }
}

/// An error with its causes, since the outermost one says little more than "client error".
fn with_causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// kube's own field mixes it with `HTTPS_PROXY`, to which `NO_PROXY` applies.
fn proxy_url(file: &Kubeconfig) -> Option<String> {
    let context = file.contexts.iter().find(|it| Some(&it.name) == file.current_context.as_ref())?.context.as_ref()?;
    file.clusters.iter().find(|it| it.name == context.cluster)?.cluster.as_ref()?.proxy_url.clone()
}

pub struct Api {
    servers: Servers,
    node_name: String,
    keeps_pod_names: bool,
    is_resuming: AtomicBool,
    watches: Mutex<BTreeMap<Kind, WatchHealth>>,
}

#[derive(Default)]
struct WatchHealth {
    last_heard: Option<Instant>,
    fault: Option<String>,
}

impl Api {
    /// Takes its credentials from `kubeconfig`, or else from the pod's service account. It connects to nothing yet.
    pub async fn new(kubeconfig: Option<&Path>, urls: &[ServerUrl], node_name: &str) -> Result<Self, ApiError> {
        let (config, proxy_url) = match kubeconfig {
            Some(path) => {
                let read = async {
                    let file = Kubeconfig::read_from(path)?;
                    let proxy_url = proxy_url(&file);
                    kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default())
                        .await
                        .map(|it| (it, proxy_url))
                };
                read.await.map_err(|error| ApiError::Kubeconfig(with_causes(&error)))?
            }
            None => {
                let config = if urls.is_empty() { kube::Config::incluster() } else { kube::Config::incluster_dns() };
                let config = config.map_err(|error| ApiError::NotInCluster(with_causes(&error)))?;
                if urls.is_empty() {
                    tracing::warn!(
                        "reaching the API server at {}, which works only while a Service proxy does: set apiServers",
                        config.cluster_url
                    );
                }
                (config, None)
            }
        };
        let proxies =
            Proxies::new(proxy_url.as_deref(), |name| std::env::var(name).ok()).map_err(ApiError::Kubeconfig)?;
        Ok(Self {
            servers: Servers::new(config, proxies, urls)?,
            node_name: node_name.to_owned(),
            keeps_pod_names: false,
            is_resuming: AtomicBool::default(),
            watches: Mutex::default(),
        })
    }

    /// Whether each endpoint keeps the name of its pod. That about doubles the memory that endpoints take.
    pub fn keeping_pod_names(self, keeps_pod_names: bool) -> Self {
        Self { keeps_pod_names, ..self }
    }

    pub fn keeps_pod_names(&self) -> bool {
        self.keeps_pod_names
    }

    /// Whether a server has answered the first step of resuming a watch. The rest can take seconds even so.
    pub fn has_begun_to_resume(&self) -> bool {
        self.is_resuming.load(Relaxed)
    }

    /// Adds the API servers' own addresses to those that are tried, in place of the ones learned before.
    pub fn learn_servers(&self, addresses: &[SocketAddr]) {
        self.servers.learn(addresses);
    }

    /// Tells clusters apart, by their certificate authority.
    pub fn cluster_id(&self) -> u32 {
        self.authorities().cluster_id()
    }

    /// Those that are trusted now. In a pod, this reads their file.
    pub fn authorities(&self) -> Authorities {
        Authorities::of(&self.servers.shared.config)
    }

    /// Waits for the kubeconfig's exec plugin, if it has one. Requests do so too, but within their own deadlines.
    pub async fn wait_for_credentials(&self) {
        if let Some(plugin) = &self.servers.shared.plugin {
            // The next request reports a failure.
            let _ = plugin.credential().await;
        }
    }

    pub fn traffic(&self) -> Vec<Traffic> {
        self.servers.shared.tally.read()
    }

    /// Asks each known server for its version. Gives its URL, and what is wrong if it does not answer.
    pub async fn try_servers(&self) -> Vec<(String, Result<(), ApiError>)> {
        let attempt = async |server: std::sync::Arc<Server>| {
            (server.url.to_string(), pages::within(TRIAL_DEADLINE, server.get("/version")).await.map(drop))
        };
        futures_util::future::join_all(self.servers.all().into_iter().map(attempt)).await
    }

    pub(super) async fn run(&self, mut saved: Vec<SavedList>, feed: Feed, requests: mpsc::UnboundedReceiver<Request>) {
        let watchers = Kind::REQUIRED.map(|kind| {
            let saved = saved.extract_if(.., |list| list.kind == kind).next();
            objects::follow(self, kind, None, saved, &feed)
        });
        tokio::select! {
            _ = futures_util::future::join_all(watchers) => {}
            () = endpoints::follow(self, &feed, requests) => {}
            () = feed.closed() => {}
        }
    }

    pub(super) fn health(&self) -> SourceHealth {
        let watches = self.watches.lock();
        // ServiceCIDRs may rightly be absent, and hardly ever change.
        let vital = Kind::REQUIRED.iter().filter(|kind| **kind != Kind::ServiceCidr);
        let ages: Option<Vec<_>> = vital.map(|kind| Some(watches.get(kind)?.last_heard?.elapsed())).collect();
        let fault = |(kind, watch): (&Kind, &WatchHealth)| Some(format!("{kind}: {}", watch.fault.as_ref()?));
        SourceHealth {
            location: self.servers.current().url.to_string(),
            age: ages.and_then(|ages| ages.into_iter().max()),
            faults: watches.iter().filter_map(fault).collect(),
        }
    }
}
