//! One query to one upstream: over UDP if it may, and over TCP or TLS if it must.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select_ok};
use portolan_common::config::{UpstreamAddress, UpstreamTransport};
use rustls::ClientConfig;
use tokio::time::timeout;

use super::Key;
use super::connection::Peer;
use super::datagram::Sockets;
use super::pool::Pool;
use crate::Error;
use crate::wire::message::Message;
use crate::wire::{CLASS_IN, flag};

/// How long part of an answer is held back, for an upstream that may be silent to EDNS.
const EDNS_PATIENCE: Duration = Duration::from_secs(1);

pub struct Reply {
    pub message: Message,
    /// Whether the query that brought it had EDNS.
    pub with_edns: bool,
}

impl Reply {
    fn is_whole(&self) -> bool {
        let message = &self.message;
        message.flags & flag::TRUNCATED == 0 && (message.has_all_answers || message.rcode().is_failure())
    }
}

pub struct Exchange {
    udp: Option<SocketAddr>,
    sockets: Arc<Sockets>,
    pool: Pool,
}

impl Exchange {
    pub fn new(
        upstream: &UpstreamAddress,
        tls: Option<&Arc<ClientConfig>>,
        sockets: Arc<Sockets>,
    ) -> Result<Self, Error> {
        let server_name = match &upstream.transport {
            UpstreamTransport::Udp | UpstreamTransport::Tcp => None,
            UpstreamTransport::Tls(None) => Some(upstream.address.ip().into()),
            UpstreamTransport::Tls(Some(name)) => {
                Some(name.canonical().try_into().map_err(|error| Error::Tls(format!("{upstream}: {error}")))?)
            }
        };
        let tls =
            server_name.map(|name| tls.map(|tls| (name, tls.clone())).ok_or(Error::NoCertificates)).transpose()?;
        Ok(Self {
            udp: (upstream.transport == UpstreamTransport::Udp).then_some(upstream.address),
            sockets,
            pool: Pool::new(Peer { address: upstream.address, tls }),
        })
    }

    /// A reply to this very question, or one that names no question.
    pub async fn ask(&self, key: &Key, with_edns: bool) -> io::Result<Reply> {
        let mut partial = None;
        if let Some(address) = self.udp {
            let reply = self.over_udp(address, key, with_edns).await?;
            if reply.is_whole() {
                return Ok(reply);
            }
            partial = Some(Box::new(reply)).filter(|reply| !reply.message.records.is_empty());
        }
        // Boxed, so that the many queries that wait on UDP do not each carry room for this.
        let reply = Box::pin(self.with_more_room(key, with_edns)).await;
        // Where TCP is closed, part of an answer is better than none.
        reply.or_else(|error| partial.map(|partial| *partial).ok_or(error))
    }

    /// We may have been wrong to leave EDNS out, and where TCP is closed, only EDNS brings a large answer.
    async fn with_more_room(&self, key: &Key, with_edns: bool) -> io::Result<Reply> {
        let over_tcp = self.over_tcp(key, with_edns);
        let Some(address) = self.udp.filter(|_| !with_edns) else { return over_tcp.await };
        let larger_datagram = async {
            let reply = timeout(EDNS_PATIENCE, self.over_udp(address, key, true)).await??;
            let is_answer = reply.is_whole() && !reply.message.rcode().is_failure();
            is_answer.then_some(reply).ok_or_else(|| io::Error::other("its answer fits no datagram, and TCP failed"))
        };
        let ways = [Either::Left(pin!(over_tcp)), Either::Right(pin!(larger_datagram))];
        select_ok(ways).await.map(|(reply, _)| reply)
    }

    async fn over_tcp(&self, key: &Key, with_edns: bool) -> io::Result<Reply> {
        let reply = self.pool.exchange(&key.query(with_edns)).await?;
        let message = read(key, reply).ok_or_else(|| io::Error::other("it answers another question"))?;
        Ok(Reply { message, with_edns })
    }

    async fn over_udp(&self, address: SocketAddr, key: &Key, with_edns: bool) -> io::Result<Reply> {
        let message = self.sockets.exchange(address, key.query(with_edns), |reply| read(key, reply)).await?;
        Ok(Reply { message, with_edns })
    }
}

/// The transports match a reply by its id alone. Servers that turn a query down often leave its question out.
fn read(key: &Key, reply: Vec<u8>) -> Option<Message> {
    Message::read(reply).filter(|reply| {
        reply.flags & (flag::RESPONSE | flag::OPCODE) == flag::RESPONSE
            && reply.question.as_ref().is_none_or(|question| {
                question.name.eq_ignore_ascii_case(&key.name) && (question.kind, question.class) == (key.kind, CLASS_IN)
            })
    })
}
