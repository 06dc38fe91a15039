//! The API servers, and which of them is in use.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use http_body_util::{BodyExt, Limited};
use kube::client::Body;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::connection::Http;
use super::exec::{Credential, Plugin};
use super::http_proxy::Proxies;
use super::retry::{self, Holds};
use super::traffic::Tally;
use super::{ApiError, connection, with_causes};
use crate::config::ServerUrl;
use crate::source::decode::Encoded;
use crate::source::protobuf::{self, Decode, message};

const MAX_STATUS: usize = 64 << 10;

/// Every API server's certificate has this name, whatever address it is reached at.
const LEARNED_TLS_NAME: &str = "kubernetes.default.svc";
const MAX_LEARNED: usize = 16;
/// How long other requests wait for the first one's connection, before they open their own.
const FIRST_REQUEST: Duration = Duration::from_secs(1);

pub(super) struct Servers {
    configured: usize,
    ring: Mutex<Ring>,
    pub shared: Arc<Shared>,
}

/// What outlives the client of any one server.
pub(super) struct Shared {
    pub config: kube::Config,
    pub plugin: Option<Plugin>,
    proxies: Proxies,
    holds: Holds,
    pub tally: Tally,
}

struct Ring {
    /// Those that are configured, then those learned from the cluster.
    all: Vec<Arc<Server>>,
    /// It stays in use until it fails, even if the cluster no longer lists it.
    current: Arc<Server>,
}

impl Servers {
    pub fn new(mut config: kube::Config, proxies: Proxies, urls: &[ServerUrl]) -> Result<Self, ApiError> {
        let urls = match urls {
            [] => vec![config.cluster_url.clone()],
            urls => urls.iter().map(|url| url.0.clone()).collect(),
        };
        for (url, proxy) in urls.iter().filter_map(|url| Some((url, proxies.for_server(url)?))) {
            tracing::info!("reaching the API server {url} through the proxy {}", proxy.uri());
        }
        let plugin = Plugin::take(&mut config.auth_info);
        let shared = Arc::new(Shared { config, plugin, proxies, holds: Holds::default(), tally: Tally::default() });
        let connect = |url| Server::new(&shared, url, None).map_err(|error| ApiError::Kubeconfig(with_causes(&*error)));
        let all = urls.into_iter().map(connect).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { configured: all.len(), ring: Mutex::new(Ring { current: all[0].clone(), all }), shared })
    }

    pub fn current(&self) -> Arc<Server> {
        self.ring.lock().current.clone()
    }

    pub fn all(&self) -> Vec<Arc<Server>> {
        self.ring.lock().all.clone()
    }

    pub fn count(&self) -> usize {
        self.ring.lock().all.len()
    }

    pub fn learn(&self, addresses: &[SocketAddr]) {
        // A server that is about to stop takes itself off the list. With no other, it is still our best hope.
        if addresses.is_empty() {
            return;
        }
        let all = &mut self.ring.lock().all;
        let old = all.split_off(self.configured);
        for address in addresses.iter().take(MAX_LEARNED) {
            let Ok(url) = format!("https://{address}").parse::<http::Uri>() else { continue };
            if !all.iter().any(|server| server.url == url) {
                let known = old.iter().find(|server| server.url == url).cloned();
                all.extend(known.or_else(|| Server::new(&self.shared, url, Some(LEARNED_TLS_NAME)).ok()));
            }
        }
    }

    /// Moves on to the next server, unless another watch has done so already.
    pub fn failed(&self, server: &Arc<Server>) {
        let ring = &mut *self.ring.lock();
        if !Arc::ptr_eq(&ring.current, server) {
            return;
        }
        let position = ring.all.iter().position(|other| other.url == server.url);
        // A new client has no pooled connection that may be dead too, and reads a rotated token at once.
        if let (Some(position), Ok(fresh)) = (position, Server::new(&self.shared, server.url.clone(), server.tls_name))
        {
            ring.all[position] = fresh;
        }
        ring.current = ring.all[position.map_or(0, |position| (position + 1) % ring.all.len())].clone();
    }
}

pub(super) struct Server {
    pub url: http::Uri,
    tls_name: Option<&'static str>,
    client: Mutex<Client>,
    shared: Arc<Shared>,
}

#[derive(Clone)]
struct Client {
    http: kube::Client,
    /// What the exec plugin gave. A client certificate is part of each connection, so a new one needs a new client.
    credential: Option<Arc<Credential>>,
    /// It has one permit, and is closed when that request has been answered or has failed.
    first_request: Arc<Semaphore>,
}

impl Client {
    fn new(
        shared: &Shared,
        url: &http::Uri,
        tls_name: Option<&str>,
        credential: Option<Arc<Credential>>,
    ) -> Result<Self, tower::BoxError> {
        let mut config = shared.config.clone();
        config.cluster_url = url.clone();
        config.tls_server_name = tls_name.map(str::to_owned).or(config.tls_server_name);
        if let Some(credential) = &credential {
            credential.add_to(&mut config.auth_info);
        }
        let http = connection::client(&config, shared.proxies.for_server(url), Http::Two)?;
        Ok(Self { http, credential, first_request: Arc::new(Semaphore::new(1)) })
    }

    /// Only TLS tells whether a connection can be shared, so requests that began together would each open one.
    async fn send(&self, request: http::Request<Body>) -> kube::Result<http::Response<Body>> {
        let turn = tokio::time::timeout(FIRST_REQUEST, self.first_request.acquire()).await;
        let response = self.http.send(request).await;
        self.first_request.close();
        drop(turn);
        response
    }
}

/// The body of a failure, as a response or inside a watch.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Status {
    code: u16,
    message: String,
    details: Option<Details>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Details {
    retry_after_seconds: i64,
}

message! {
    Status { 3 => message, 5 => details, 6 => code }
    Details { 5 => retry_after_seconds }
}

impl Status {
    pub fn of(object: Encoded<'_>) -> Option<Self> {
        match object {
            Encoded::Json(json) => serde_json::from_str(json).ok(),
            Encoded::Protobuf(bytes) => Self::decode(bytes).ok(),
        }
    }
}

impl Server {
    fn new(shared: &Arc<Shared>, url: http::Uri, tls_name: Option<&'static str>) -> Result<Arc<Self>, tower::BoxError> {
        let client = Mutex::new(Client::new(shared, &url, tls_name, None)?);
        Ok(Arc::new(Self { url, tls_name, client, shared: shared.clone() }))
    }

    async fn client(&self) -> Result<Client, ApiError> {
        let Some(plugin) = &self.shared.plugin else { return Ok(self.client.lock().clone()) };
        let credential = plugin.credential().await.map_err(ApiError::Transport)?;
        let mut client = self.client.lock();
        if !client.credential.as_ref().is_some_and(|old| Arc::ptr_eq(old, &credential)) {
            *client = Client::new(&self.shared, &self.url, self.tls_name, Some(credential)).map_err(|error| {
                ApiError::Transport(format!("cannot use what the credential plugin gave: {}", with_causes(&*error)))
            })?;
        }
        Ok(client.clone())
    }

    /// What is left of the time for which the server asked us to leave `path` alone.
    pub fn asked_to_wait(&self, path: &str) -> Duration {
        self.shared.holds.remaining(&self.url, path)
    }

    /// Makes a failure's error, and notes how long it asks us to wait, in a header or else in its body.
    pub fn refused(&self, path: &str, status: Status, retry_after: Option<Duration>) -> ApiError {
        let Status { code, message, details } = status;
        let in_body = details.and_then(|it| it.retry_after_seconds.try_into().ok()).map(Duration::from_secs);
        if let Some(wait) = retry_after.or(in_body) {
            self.shared.holds.add(&self.url, path, wait, code, &message);
        }
        ApiError::Status { code, message }
    }

    pub async fn get(&self, path: &str) -> Result<Body, ApiError> {
        let request = http::Request::get(path).body(Vec::new());
        self.send(request.map_err(kube::core::request::Error::BuildRequest), false).await
    }

    /// The body of a successful response, still to be read. While a `Retry-After` runs for the request's path, it
    /// fails as it did then, and sends nothing.
    pub async fn send(
        &self,
        request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
        prefers_protobuf: bool,
    ) -> Result<Body, ApiError> {
        let mut request = request.map_err(|error| ApiError::Transport(with_causes(&error)))?.map(Body::from);
        let path = request.uri().path().to_owned();
        self.shared.holds.check(&self.url, &path)?;
        let agent = http::HeaderValue::from_static(concat!("portolan/", env!("CARGO_PKG_VERSION")));
        request.headers_mut().insert(http::header::USER_AGENT, agent);
        if prefers_protobuf {
            let either = http::HeaderValue::from_static("application/vnd.kubernetes.protobuf, application/json");
            request.headers_mut().insert(http::header::ACCEPT, either);
        }
        let client = self.client().await?;
        let (method, started) = (request.method().clone(), Instant::now());
        let response = client.send(request).await;
        self.shared.tally.count(&method, response.as_ref().ok().map(|it| it.status().as_u16()), started.elapsed());
        let response = response.map_err(|error| ApiError::Transport(with_causes(&error)))?;
        let code = response.status();
        if code.is_success() {
            return Ok(response.into_body());
        }
        if let (http::StatusCode::UNAUTHORIZED, Some(credential)) = (code, &client.credential) {
            credential.reject();
        }
        let retry_after = response.headers().get(http::header::RETRY_AFTER);
        let retry_after = retry_after.and_then(|value| retry::parse(value.to_str().ok()?, SystemTime::now()));
        let body = Limited::new(response.into_body(), MAX_STATUS).collect().await.unwrap_or_default().to_bytes();
        let object = protobuf::unwrap(&body).map(Encoded::Protobuf).or(str::from_utf8(&body).map(Encoded::Json));
        let reason = || Status { message: code.canonical_reason().unwrap_or_default().to_owned(), ..Status::default() };
        let status = Status { code: code.as_u16(), ..object.ok().and_then(Status::of).unwrap_or_else(reason) };
        Err(self.refused(&path, status, retry_after))
    }
}
