//! The API server as an operator's commands use it: with the user's own kubeconfig, to reach the daemons' pods.

use std::net::IpAddr;
use std::path::Path;

use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, ListParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::connection::Http;
use super::http_proxy::Proxies;
use super::{ApiError, connection, proxy_url, with_causes};
use crate::model::Labels;
use crate::source::PodNames;

const PAGE_SIZE: u32 = 500;
/// Of each stream of a command.
const MAX_OUTPUT: u64 = 64 << 20;

pub struct UserApi(kube::Client);

pub struct PlacedPod {
    /// Unchecked text, as is the next.
    pub name: String,
    /// Empty until it is scheduled.
    pub node: String,
    pub address: Option<IpAddr>,
    pub is_running: bool,
    pub is_terminating: bool,
}

/// What a command in a container has printed.
pub struct Printed {
    pub output: String,
    pub errors: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: Metadata,
    spec: Spec,
    status: Status,
    items: Option<Vec<Object>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: String,
    labels: Labels,
    deletion_timestamp: Option<String>,
    r#continue: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    host_network: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    container_statuses: Vec<Container>,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<Address>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Address {
    ip: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    state: State,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct State {
    running: Option<serde::de::IgnoredAny>,
}

impl UserApi {
    /// Without a `path`, the kubeconfig is found as kubectl finds it. It connects to nothing yet.
    pub async fn new(path: Option<&Path>, context: Option<&str>) -> Result<Self, ApiError> {
        let unusable = |error: &dyn std::error::Error| ApiError::Kubeconfig(with_causes(error));
        let mut file = path.map_or_else(Kubeconfig::read, Kubeconfig::read_from).map_err(|it| unusable(&it))?;
        file.current_context = context.map(str::to_owned).or(file.current_context);
        let proxies = Proxies::new(proxy_url(&file).as_deref(), |name| std::env::var(name).ok());
        let proxies = proxies.map_err(ApiError::Kubeconfig)?;
        let config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
        let config = config.map_err(|error| unusable(&error))?;
        let client = connection::client(&config, proxies.for_server(&config.cluster_url), Http::One);
        client.map(Self).map_err(|it| unusable(&*it))
    }

    pub async fn node_names(&self) -> Result<Vec<String>, ApiError> {
        let nodes = kube::core::Request::new("/api/v1/nodes");
        let listed = self.list(ListParams::default(), |params| nodes.list_metadata(params)).await?;
        Ok(listed.into_iter().map(|node| node.metadata.name).collect())
    }

    pub async fn node_labels(&self, name: &str) -> Result<Labels, ApiError> {
        let request = kube::core::Request::new("/api/v1/nodes").get_metadata(name, &Default::default());
        self.read::<Object>(request).await.map(|node| node.metadata.labels)
    }

    pub async fn pods(&self, namespace: &str, selector: &str) -> Result<Vec<PlacedPod>, ApiError> {
        let listed =
            self.list(ListParams::default().labels(selector), |params| pods_in(namespace).list(params)).await?;
        Ok(listed.into_iter().map(placed).collect())
    }

    /// As `namespace/name`. Those on the host's network, and those that have ended, have no address of their own.
    pub async fn pods_on(&self, node: &str) -> Result<PodNames, ApiError> {
        let running = format!("spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed");
        let (params, all) =
            (ListParams::default().fields(&running).match_any(), kube::core::Request::new("/api/v1/pods"));
        let Object { items, .. } = self.read(all.list(&params)).await?;
        let own = items.into_iter().flatten().filter(|pod| !pod.spec.host_network);
        let named = |Object { metadata, status, .. }| {
            let name = format!("{}/{}", metadata.namespace, metadata.name);
            status.pod_ips.into_iter().filter_map(move |it| Some((it.ip.parse().ok()?, name.clone())))
        };
        Ok(own.flat_map(named).collect())
    }

    pub async fn pod(&self, namespace: &str, name: &str) -> Result<PlacedPod, ApiError> {
        self.read(pods_in(namespace).get(name, &Default::default())).await.map(placed)
    }

    /// As `kubectl exec` does. A command that fails is no error here. The caller limits the time.
    pub async fn exec(
        &self,
        namespace: &str,
        pod: &str,
        container: &str,
        command: &[String],
    ) -> Result<Printed, ApiError> {
        let pods = kube::Api::<Pod>::namespaced(self.0.clone(), namespace);
        let mut process = pods.exec(pod, command, &AttachParams::default().container(container)).await?;
        let (output, errors) = tokio::join!(read_all(process.stdout()), read_all(process.stderr()));
        let status = futures_util::future::OptionFuture::from(process.take_status()).await.flatten();
        match status {
            None => Err(ApiError::Transport("the connection ended before the command did".into())),
            // The runtime says why it could not start the command.
            Some(status) if output.is_empty() && errors.is_empty() => {
                Ok(Printed { output, errors: status.message.unwrap_or_default() })
            }
            Some(_) => Ok(Printed { output, errors }),
        }
    }

    async fn list(&self, params: ListParams, page: impl Fn(&ListParams) -> Request) -> Result<Vec<Object>, ApiError> {
        let (mut params, mut all) = (params.limit(PAGE_SIZE), Vec::new());
        loop {
            let Object { metadata, items, .. } = self.read(page(&params)).await?;
            all.extend(items.into_iter().flatten());
            if metadata.r#continue.is_empty() {
                return Ok(all);
            }
            params.continue_token = Some(metadata.r#continue);
        }
    }

    async fn read<T: DeserializeOwned>(&self, request: Request) -> Result<T, ApiError> {
        Ok(self.0.request(request.map_err(kube::Error::BuildRequest)?).await?)
    }
}

type Request = Result<http::Request<Vec<u8>>, kube::core::request::Error>;

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Status { code: status.code, message: status.message },
            other => Self::Transport(with_causes(&other)),
        }
    }
}

fn pods_in(namespace: &str) -> kube::core::Request {
    kube::core::Request::new(format!("/api/v1/namespaces/{namespace}/pods"))
}

fn placed(Object { metadata, spec, status, .. }: Object) -> PlacedPod {
    PlacedPod {
        name: metadata.name,
        node: spec.node_name,
        address: status.pod_ips.first().and_then(|it| it.ip.parse().ok()),
        is_running: status.container_statuses.iter().any(|container| container.state.running.is_some()),
        is_terminating: metadata.deletion_timestamp.is_some(),
    }
}

/// A stream that breaks off shows in the missing status.
async fn read_all(stream: Option<impl AsyncRead + Unpin>) -> String {
    let mut bytes = Vec::new();
    if let Some(stream) = stream {
        let _ = stream.take(MAX_OUTPUT).read_to_end(&mut bytes).await;
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
