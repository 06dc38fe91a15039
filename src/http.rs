//! HTTP for probes: one request to a connection, with limits that slow peers cannot use up.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Empty, Full, Limited};
use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpListener;
use tokio::task::AbortHandle;

/// For each listener. One more ends the oldest, so idle connections cannot keep the kubelet's probe out.
const MAX_CONNECTIONS: usize = 256;
const DEADLINE: Duration = Duration::from_secs(10);
const MAX_REQUEST: usize = 16 << 10;
const MAX_RESPONSE: usize = 4 << 20;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub type Response = hyper::Response<Full<Bytes>>;

pub fn respond(status: StatusCode, content_type: &'static str, body: String) -> Response {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub fn text(status: StatusCode, body: String) -> Response {
    respond(status, "text/plain; charset=utf-8", body)
}

/// Answers by path until it is dropped. Requests that have arrived by then are still answered.
pub async fn serve(listener: TcpListener, answer: impl Fn(&str) -> Response + Send + Sync + 'static) {
    let answer = Arc::new(answer);
    let mut oldest_first = VecDeque::<AbortHandle>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let answer = answer.clone();
        let service = service_fn(move |request: Request<_>| {
            std::future::ready(Ok::<_, Infallible>(answer(request.uri().path())))
        });
        let connection = hyper::server::conn::http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(MAX_REQUEST)
            .serve_connection(TokioIo::new(stream), service);
        oldest_first.push_back(tokio::spawn(tokio::time::timeout(DEADLINE, connection)).abort_handle());
        oldest_first.retain(|connection| !connection.is_finished());
        if oldest_first.len() > MAX_CONNECTIONS
            && let Some(oldest) = oldest_first.pop_front()
        {
            oldest.abort();
        }
    }
}

/// The status and body of a page, over a connection of its own.
pub async fn get(server: SocketAddr, path: &str) -> anyhow::Result<(u16, String)> {
    let client = Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build_http::<Empty<Bytes>>();
    let exchange = async {
        let (head, body) = client.get(format!("http://{server}{path}").parse()?).await?.into_parts();
        let body = Limited::new(body, MAX_RESPONSE).collect().await.map_err(anyhow::Error::from_boxed)?;
        Ok((head.status.as_u16(), String::from_utf8_lossy(&body.to_bytes()).into_owned()))
    };
    tokio::time::timeout(DEADLINE / 2, exchange).await?
}
