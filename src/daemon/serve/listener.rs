//! An HTTP port that a successor can take over.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpListener;

use crate::daemon::listeners::{Entry, Listeners, Wildcard};
use crate::http::{self, Response};

/// How often a busy port is tried again.
pub const RETRY: Duration = Duration::from_secs(1);

pub struct Listener {
    socket: TcpListener,
    _entry: Entry,
}

impl Listener {
    pub fn open(listeners: &Listeners, address: SocketAddr, wildcard: Wildcard) -> io::Result<Self> {
        let (socket, _entry) = listeners.tcp(address, wildcard)?;
        Ok(Self { socket: TcpListener::from_std(socket)?, _entry })
    }

    /// A busy port is never fatal: kube-proxy holds ours for as long as a migration takes.
    pub async fn open_when_free(listeners: &Listeners, address: SocketAddr, purpose: &str) -> Self {
        let mut told = false;
        loop {
            match Self::open(listeners, address, Wildcard::BothFamilies) {
                Ok(listener) => return listener,
                Err(error) if !std::mem::replace(&mut told, true) => {
                    tracing::warn!("cannot serve {purpose} on {address}, trying again: {error}");
                }
                Err(_) => tokio::time::sleep(RETRY).await,
            }
        }
    }

    /// See [`http::serve`].
    pub async fn serve(self, answer: impl Fn(&str) -> Response + Send + Sync + 'static) {
        let Self { socket, _entry } = self;
        http::serve(socket, answer).await;
    }
}
