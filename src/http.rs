//! HTTP for probes: one request to a connection, with limits that slow peers cannot use up.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::AbortHandle;

/// For each listener. One more ends the oldest, so idle connections cannot keep the kubelet's probe out.
const MAX_CONNECTIONS: usize = 256;
const DEADLINE: Duration = Duration::from_secs(10);
const MAX_REQUEST: usize = 16 << 10;
const MAX_RESPONSE: u64 = 4 << 20;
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

/// The status and body of a page.
pub async fn get(server: SocketAddr, path: &str) -> io::Result<(u16, String)> {
    let exchange = async {
        let mut stream = TcpStream::connect(server).await?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        let mut response = String::new();
        stream.take(MAX_RESPONSE).read_to_string(&mut response).await.map(|_| response)
    };
    let response = tokio::time::timeout(DEADLINE / 2, exchange).await??;
    let parts = || Some((response.split(' ').nth(1)?.parse().ok()?, response.split_once("\r\n\r\n")?.1.to_owned()));
    parts().ok_or_else(|| io::Error::other("the response is not HTTP"))
}
