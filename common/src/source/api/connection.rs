//! Makes the client for one API server: TCP, a proxy if there is one, TLS and credentials.

use std::time::Duration;

use http::Uri;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::client::ConfigExt;
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};
use tower_http::decompression::DecompressionLayer;

use super::with_causes;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// For reaching a proxy, and for the proxy to reach the server.
const TUNNEL_TIMEOUT: Duration = Duration::from_secs(10);
/// A server whose packets stop arriving is given up within this time.
const NOTICE_LOSS: Duration = Duration::from_secs(11);
/// The same behind a load balancer, which answers for TCP even when it has lost the server. Only the server answers
/// HTTP/2's ping.
const NOTICE_SILENCE: Duration = Duration::from_secs(30);
const PING_WHEN_IDLE: Duration = Duration::from_secs(3);
const PING_TIMEOUT: Duration = NOTICE_SILENCE.checked_sub(PING_WHEN_IDLE).unwrap();
/// TCP counts afresh from a ping that is not acknowledged, so the wait for the ping is part of the time.
const UNACKNOWLEDGED_TIMEOUT: Duration = NOTICE_LOSS.checked_sub(PING_WHEN_IDLE).unwrap();
/// For HTTP/1.1, which has no ping.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(5);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
const KEEPALIVE_PROBES: u32 = 3;
/// What the server may send ahead of our reading. A few lists that wait for the reconciler must not stall the others.
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = 8 * STREAM_WINDOW;
const SOCKS_PORT: u16 = 1080;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Http {
    /// A connection for each request under way, as a WebSocket needs.
    One,
    /// One connection for all requests, if the server agrees.
    Two,
}

/// Gives a stream that ends at the server. It has TLS only if it starts with TLS to a proxy.
type Route = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

/// kube runs an exec plugin that `config` names here, twice, and waits for it. So the daemon's names none.
pub(super) fn client(config: &kube::Config, proxy: Option<&Intercept>, http: Http) -> Result<kube::Client, BoxError> {
    let route = match proxy {
        Some(proxy) => through(proxy, config)?,
        None => plain(),
    };
    let transport = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        // The pool takes a shared connection for idle while only watches use it, and would open a second one.
        .pool_idle_timeout(None)
        .timer(TokioTimer::new())
        .http2_keep_alive_interval(PING_WHEN_IDLE)
        .http2_keep_alive_timeout(PING_TIMEOUT)
        .http2_initial_stream_window_size(STREAM_WINDOW)
        .http2_initial_connection_window_size(CONNECTION_WINDOW)
        .build(tls(config, route, http)?);
    let service = tower::ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .layer(DecompressionLayer::new().gzip(!config.disable_compression))
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(transport);
    Ok(kube::Client::new(service, &config.default_namespace))
}

fn tls(config: &kube::Config, route: Route, http: Http) -> Result<HttpsConnector<Route>, BoxError> {
    let mut tls = HttpsConnectorBuilder::new().with_tls_config(config.rustls_client_config()?).https_or_http();
    if let Some(name) = &config.tls_server_name {
        tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name.clone().try_into()?));
    }
    Ok(match http {
        Http::One => tls.enable_http1().wrap_connector(route),
        Http::Two => tls.enable_all_versions().wrap_connector(route),
    })
}

/// kube's own connector has no keepalive, and so cannot tell a dead watch from a quiet one.
fn tcp() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp.set_keepalive(Some(KEEPALIVE_IDLE));
    tcp.set_keepalive_interval(Some(KEEPALIVE_INTERVAL));
    tcp.set_keepalive_retries(Some(KEEPALIVE_PROBES));
    tcp.set_tcp_user_timeout(Some(UNACKNOWLEDGED_TIMEOUT));
    tcp
}

fn plain() -> Route {
    Route::new(tcp().map_response(MaybeHttpsStream::Http).map_err(BoxError::from))
}

fn through(proxy: &Intercept, config: &kube::Config) -> Result<Route, BoxError> {
    let url = proxy.uri().clone();
    let tunnel = match url.scheme_str() {
        Some("socks5" | "socks5h") => {
            let (host, port) = (url.host().unwrap_or_default(), url.port_u16().unwrap_or(SOCKS_PORT));
            let mut socks = SocksV5::new(format!("socks5://{host}:{port}").parse()?, tcp());
            if let Some((user, password)) = proxy.raw_auth() {
                socks = socks.with_auth(user.into(), password.into());
            }
            Route::new(socks.map_response(MaybeHttpsStream::Http).map_err(BoxError::from))
        }
        _ => {
            // As in client-go, the kubeconfig's certificate authorities vouch for an https proxy too.
            let mut config = config.clone();
            config.tls_server_name = None;
            let mut connect = Tunnel::new(url.clone(), config.rustls_https_connector_with_connector(tcp())?);
            if let Some(credentials) = proxy.basic_auth() {
                connect = connect.with_auth(credentials.clone());
            }
            Route::new(connect.map_err(BoxError::from))
        }
    };
    Ok(Route::new(tunnel.map_future(move |opening| {
        let url = url.clone();
        async move {
            let opened = tokio::time::timeout(TUNNEL_TIMEOUT, opening).await.unwrap_or_else(|late| Err(late.into()));
            opened.map_err(|error: BoxError| format!("through the proxy {url}: {}", with_causes(&*error)).into())
        }
    })))
}
