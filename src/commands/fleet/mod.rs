//! Reaches daemons: this node's through its socket, and the others' through the API server.
//!
//! There, the same command is run in the daemon's pod with `--output json`, as `kubectl exec` would run it. So it takes
//! the user's own rights and no port, and works with a daemon of any release.

mod explain;
mod oddities;
mod overview;
mod progress;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use futures_util::StreamExt;
use portolan_common::source::{ApiError, PlacedPod, PodNames, Printed, UserApi};
use serde::de::DeserializeOwned;
use tokio::runtime::Runtime;
use tokio::time::timeout;

pub use self::explain::{Facts, explain};
pub use self::overview::{doctor, status};
use self::progress::Progress;
use crate::admin::{self, Request};
use crate::cli::{self, DEFAULT_STATE_DIR, Query};

const CONTAINER: &str = "portolan";
/// Nodes that are asked at a time.
const AT_ONCE: usize = 50;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);
const LIST_DEADLINE: Duration = Duration::from_secs(60);

pub enum Daemons {
    One(Daemon),
    Many(Box<Fleet>),
}

pub enum Daemon {
    Here(PathBuf),
    /// It has a single node.
    Remote(Box<Fleet>),
}

pub struct Fleet {
    runtime: Runtime,
    api: UserApi,
    namespace: String,
    state_dir: PathBuf,
    timeout: Option<Duration>,
    /// Each with the pod to ask, if it has one.
    nodes: BTreeMap<String, Option<PlacedPod>>,
    /// That of the pod which the command is about.
    pod_address: Option<IpAddr>,
    notes: Vec<String>,
}

/// Why a node has given no report.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Silence {
    #[error("it has no daemon's pod")]
    NoDaemon,
    #[error("{0}")]
    Unreachable(String),
    /// Its pod does not run, or is of a release that lacks the command.
    #[error("{0}")]
    Unable(String),
    /// What the command has said instead.
    #[error("{0}")]
    Failed(String),
}

impl Daemons {
    /// A command about one `pod`, given as `namespace/name`, goes to that pod's node.
    pub fn find(query: &Query, pod: Option<&str>) -> anyhow::Result<Self> {
        if !query.cluster.is_used() {
            return Ok(Self::One(Daemon::Here(query.state.state_dir.clone())));
        }
        let mut fleet = Box::new(Fleet::connect(query)?);
        let mut wanted = query.cluster.nodes.clone();
        if let Some((namespace, name)) = pod.and_then(|pod| pod.split_once('/')) {
            let found = fleet.wait(fleet.api.pod(namespace, name));
            fleet.pod_address = found.as_ref().ok().and_then(|pod| pod.address);
            if wanted.is_empty() {
                let node = found.with_context(|| format!("cannot find the node of the pod {namespace}/{name}"))?.node;
                ensure!(!node.is_empty(), "the pod {namespace}/{name} is on no node yet");
                wanted.push(node);
            }
        }
        fleet.discover(&query.cluster)?;
        if let Some(unknown) = wanted.iter().find(|node| !fleet.nodes.contains_key(*node)) {
            bail!("the cluster has no node {unknown:?}");
        }
        fleet.nodes.retain(|node, _| wanted.is_empty() || wanted.contains(node));
        Ok(if wanted.len() == 1 { Self::One(Daemon::Remote(fleet)) } else { Self::Many(fleet) })
    }

    /// The daemon may lack the right to look it up.
    pub fn pod_address(&self) -> Option<IpAddr> {
        match self {
            Self::One(Daemon::Here(_)) => None,
            Self::One(Daemon::Remote(fleet)) | Self::Many(fleet) => fleet.pod_address,
        }
    }

    /// For a command that is about one node.
    pub fn one(self) -> anyhow::Result<Daemon> {
        match self {
            Self::One(daemon) => Ok(daemon),
            Self::Many(fleet) if fleet.nodes.len() == 1 => Ok(Daemon::Remote(fleet)),
            Self::Many(_) => bail!("this command is about one node: name it with --node NAME"),
        }
    }
}

impl Daemon {
    /// `request` and `command` ask the same.
    pub fn ask<T: DeserializeOwned>(&self, request: &Request, command: &[impl ToString]) -> anyhow::Result<T> {
        match self {
            Self::Here(state_dir) => admin::ask(state_dir, request),
            Self::Remote(fleet) => fleet.ask_one(command, request.span()),
        }
    }
}

impl Fleet {
    fn connect(Query { cluster, state, .. }: &Query) -> anyhow::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let api = runtime.block_on(UserApi::new(cluster.kubeconfig.as_deref(), cluster.context.as_deref()))?;
        let (namespace, state_dir) = (cluster.namespace.clone(), state.state_dir.clone());
        Ok(Self {
            runtime,
            api,
            namespace,
            state_dir,
            timeout: cluster.timeout,
            nodes: BTreeMap::new(),
            pod_address: None,
            notes: Vec::new(),
        })
    }

    fn discover(&mut self, cli::Cluster { namespace, selector, .. }: &cli::Cluster) -> anyhow::Result<()> {
        let mut pods = self.wait(self.api.pods(namespace, selector)).context("cannot list the daemons' pods")?;
        ensure!(
            !pods.is_empty(),
            "the namespace {namespace} has no pod with the labels {selector:?}: see --namespace and --selector"
        );
        match self.wait(self.api.node_names()) {
            Ok(names) => self.nodes.extend(names.into_iter().map(|name| (name, None))),
            Err(error) => {
                self.notes.push(format!("nodes with no daemon are not shown, since Nodes cannot be listed: {error}"))
            }
        }
        // During an update a node has two, which share the state directory. The last of these is the surest to answer.
        pods.sort_by_key(|pod| (pod.is_running, !pod.is_terminating));
        self.nodes.extend(pods.into_iter().filter(|pod| !pod.node.is_empty()).map(|pod| (pod.node.clone(), Some(pod))));
        Ok(())
    }

    pub fn has_node(&self, name: &str) -> bool {
        self.nodes.contains_key(name)
    }

    /// As `namespace/name`, by address.
    pub fn pods_on(&self, node: &str) -> Result<PodNames, ApiError> {
        self.wait(self.api.pods_on(node))
    }

    /// `more` is the time that the command takes by design.
    pub fn ask_one<T: DeserializeOwned>(&self, command: &[impl ToString], more: Duration) -> anyhow::Result<T> {
        let (node, pod) = self.nodes.first_key_value().context("there is no node to ask")?;
        let answer = self.runtime.block_on(self.run(pod.as_ref(), command, more));
        answer.map_err(|silence| anyhow!("the node {}: {silence}", node.escape_debug()))
    }

    /// In the order of the nodes' names. It fails only if no daemon could be reached.
    fn ask_all<T>(
        &self,
        ask: impl AsyncFn(Option<&PlacedPod>) -> Result<T, Silence>,
    ) -> anyhow::Result<Vec<(&str, Result<T, Silence>)>> {
        let asking = self.nodes.iter().map(async |(node, pod)| (node.as_str(), ask(pod.as_ref()).await));
        let answers = futures_util::stream::iter(asking).buffer_unordered(AT_ONCE);
        let mut answers = self.runtime.block_on(Progress::of(self.nodes.len()).collect(answers));
        answers.sort_by_key(|(node, _)| *node);
        let mut of_daemons = answers.iter().filter(|(_, answer)| !matches!(answer, Err(Silence::NoDaemon)));
        if of_daemons.clone().all(|(_, answer)| matches!(answer, Err(Silence::Unreachable(_))))
            && let Some((node, Err(cause))) = of_daemons.next()
        {
            bail!("no daemon could be reached. For {}: {cause}", node.escape_debug());
        }
        Ok(answers)
    }

    async fn run<T: DeserializeOwned>(
        &self,
        pod: Option<&PlacedPod>,
        command: &[impl ToString],
        more: Duration,
    ) -> Result<T, Silence> {
        let pod = pod.ok_or(Silence::NoDaemon)?;
        if !pod.is_running {
            return Err(Silence::Unable(format!("its pod {} is not running", pod.name)));
        }
        let mut words: Vec<_> =
            ["portolan".into()].into_iter().chain(command.iter().map(ToString::to_string)).collect();
        let options = words.iter().position(|word| word == "--").unwrap_or(words.len());
        let state_dir = (self.state_dir.as_os_str() != DEFAULT_STATE_DIR)
            .then(|| format!("--state-dir={}", self.state_dir.display()));
        words.splice(options..options, state_dir.into_iter().chain(["--output=json".into()]));

        let limit = self.timeout.unwrap_or(DEFAULT_TIMEOUT) + more;
        let printed = timeout(limit, self.api.exec(&self.namespace, &pod.name, CONTAINER, &words)).await;
        let printed = printed.map_err(|_| format!("no answer within {}", humantime::format_duration(limit)));
        let Printed { output, errors } = printed.and_then(|it| it.map_err(refusal)).map_err(Silence::Unreachable)?;
        serde_json::from_str(&output).map_err(|error| match errors.lines().next() {
            // That is how the parser of arguments begins.
            Some(line) if line.starts_with("error: ") => {
                Silence::Unable("its daemon is too old for this command".into())
            }
            Some(line) => Silence::Failed(line.into()),
            None => Silence::Unable(format!("its report cannot be read: {error}")),
        })
    }

    fn wait<T>(&self, request: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
        self.runtime
            .block_on(async { timeout(LIST_DEADLINE, request).await })
            .unwrap_or(Err(ApiError::Silent(LIST_DEADLINE)))
    }

    /// The `more` of a command whose `usual` limit is longer than that of the others.
    pub fn allowance(&self, usual: Duration) -> Duration {
        if self.timeout.is_some() { Duration::ZERO } else { usual.saturating_sub(DEFAULT_TIMEOUT) }
    }
}

fn refusal(error: ApiError) -> String {
    match error {
        ApiError::Status { message, .. } => message,
        other => other.to_string(),
    }
}
