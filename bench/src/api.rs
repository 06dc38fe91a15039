//! A client of the Kubernetes API, for callers that block.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use http::Method;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::runtime::Runtime;

const DEADLINE: Duration = Duration::from_secs(60);

pub struct Api {
    pub client: Client,
    pub runtime: Runtime,
}

#[derive(Clone)]
pub struct Client {
    kube: kube::Client,
    server: http::Uri,
}

/// One request that changes something.
pub struct Write {
    pub method: Method,
    pub path: String,
    pub body: Value,
}

impl Write {
    /// Creates a Service or an EndpointSlice.
    pub fn create(object: Value) -> Self {
        Self { method: Method::POST, path: collection(&object), body: object }
    }

    /// Replaces an EndpointSlice, whatever its version.
    pub fn replace(object: Value) -> Self {
        Self { method: Method::PUT, path: path(&object), body: object }
    }

    pub fn delete(path: String) -> Self {
        Self { method: Method::DELETE, path, body: Value::Null }
    }
}

fn collection(object: &Value) -> String {
    let namespace = object["metadata"]["namespace"].as_str().unwrap_or_default();
    match object["kind"].as_str() {
        Some("EndpointSlice") => slices_in(namespace),
        _ => services_in(namespace),
    }
}

pub fn path(object: &Value) -> String {
    format!("{}/{}", collection(object), object["metadata"]["name"].as_str().unwrap_or_default())
}

pub fn services_in(namespace: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/services")
}

pub fn slices_in(namespace: &str) -> String {
    format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices")
}

impl Api {
    /// With no file, it uses `$KUBECONFIG`, `~/.kube/config` or the pod's service account.
    pub fn connect(kubeconfig: Option<&Path>) -> anyhow::Result<Self> {
        Self::new(async {
            match kubeconfig {
                Some(path) => {
                    let file = Kubeconfig::read_from(path).context("cannot use the kubeconfig")?;
                    Ok(kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?)
                }
                // kube's error repeats itself, and its last cause says it all.
                None => kube::Config::infer().await.map_err(|error| {
                    let error = anyhow::Error::from(error);
                    anyhow!(
                        "no cluster found: pass --kubeconfig FILE, or run in a pod. $KUBECONFIG or ~/.kube/config: {}",
                        error.root_cause()
                    )
                }),
            }
        })
    }

    /// For a server that takes JSON with no credentials, as etcd does.
    pub fn plain(url: &str) -> anyhow::Result<Self> {
        Self::new(async { Ok(kube::Config::new(url.parse()?)) })
    }

    fn new(config: impl Future<Output = anyhow::Result<kube::Config>>) -> anyhow::Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let client = runtime.block_on(async {
            let config = config.await?;
            anyhow::Ok(Client { server: config.cluster_url.clone(), kube: config.try_into()? })
        })?;
        Ok(Self { client, runtime })
    }

    pub fn write(&self, write: &Write) -> anyhow::Result<Value> {
        Ok(serde_json::from_slice(&self.runtime.block_on(self.client.send(write))?)?)
    }

    pub fn get(&self, path: &str) -> anyhow::Result<Vec<u8>> {
        self.runtime.block_on(self.client.request(&Method::GET, path, Vec::new()))
    }

    pub fn list<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<Vec<T>> {
        #[derive(Deserialize)]
        struct Page<T> {
            metadata: Metadata,
            items: Option<Vec<T>>,
        }
        #[derive(Deserialize)]
        struct Metadata {
            #[serde(default)]
            r#continue: String,
        }
        let (mut items, mut token) = (Vec::new(), String::new());
        loop {
            let page = self.get(&format!("{path}?limit=500&continue={token}"))?;
            let page: Page<T> = serde_json::from_slice(&page).with_context(|| format!("cannot read {path}"))?;
            items.extend(page.items.into_iter().flatten());
            token = page.metadata.r#continue;
            if token.is_empty() {
                return Ok(items);
            }
        }
    }
}

impl Client {
    pub async fn send(&self, Write { method, path, body }: &Write) -> anyhow::Result<Vec<u8>> {
        self.request(method, path, if body.is_null() { Vec::new() } else { serde_json::to_vec(body)? }).await
    }

    async fn request(&self, method: &Method, path: &str, body: Vec<u8>) -> anyhow::Result<Vec<u8>> {
        let request = http::Request::builder().method(method).uri(path).header("content-type", "application/json");
        let exchange = async {
            let unreached =
                |error| anyhow!("cannot reach {}: {}", self.server, anyhow::Error::from(error).root_cause());
            let (head, body) = self.kube.send(request.body(body.into())?).await.map_err(unreached)?.into_parts();
            let bytes = Vec::from(body.collect_bytes().await?);
            if !head.status.is_success() {
                let status: Value = serde_json::from_slice(&bytes).unwrap_or_default();
                anyhow::bail!("{}: {}", head.status, status["message"]);
            }
            Ok(bytes)
        };
        let outcome = tokio::time::timeout(DEADLINE, exchange).await;
        outcome
            .unwrap_or_else(|_| Err(anyhow!("no answer for {DEADLINE:?}")))
            .with_context(|| format!("{method} {path}"))
    }
}
