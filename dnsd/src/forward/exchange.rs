//! One query to one upstream: over UDP if it may, and over TCP or TLS if it must.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use portolan_common::config::{UpstreamAddress, UpstreamTransport};
use rustls::ClientConfig;

use super::connection::Peer;
use super::pool::Pool;
use super::{Key, datagram};
use crate::Error;
use crate::wire::message::Message;
use crate::wire::{CLASS_IN, flag, opt_record};

/// Small enough never to be fragmented.
const UDP_SIZE: u16 = 1232;

pub struct Exchange {
    udp: Option<SocketAddr>,
    pool: Pool,
}

impl Exchange {
    pub fn new(upstream: &UpstreamAddress, tls: Option<&Arc<ClientConfig>>) -> Result<Self, Error> {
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
            pool: Pool::new(Peer { address: upstream.address, tls }),
        })
    }

    /// A reply to this very question, or one that names no question.
    pub async fn ask(&self, key: &Key, with_edns: bool) -> io::Result<Message> {
        let mut partial = None;
        if let Some(address) = self.udp {
            let reply = datagram::exchange(address, query(key, with_edns), |reply| read(key, reply)).await?;
            if reply.flags & flag::TRUNCATED == 0 && (reply.has_all_answers || reply.rcode().is_failure()) {
                return Ok(reply);
            }
            partial = Some(Box::new(reply)).filter(|reply| !reply.records.is_empty());
        }
        // Boxed, so that the many queries that wait on UDP do not each carry room for this.
        let reply = Box::pin(self.pool.exchange(&query(key, with_edns))).await;
        let reply =
            reply.and_then(|reply| read(key, reply).ok_or_else(|| io::Error::other("it answers another question")));
        // Where TCP is closed, part of an answer is better than none.
        reply.or_else(|error| partial.map(|partial| *partial).ok_or(error))
    }
}

/// It has a random id, and nothing of the client's but the question and the DNSSEC flags.
fn query(key: &Key, with_edns: bool) -> Vec<u8> {
    let flags = flag::RECURSION_DESIRED
        | if with_edns { flag::AUTHENTIC_DATA } else { 0 }
        | if key.checking_disabled { flag::CHECKING_DISABLED } else { 0 };
    let header = [rand::random(), flags, 1, 0, 0, with_edns.into()].map(u16::to_be_bytes);
    let (ending, opt) = ([key.kind.0, CLASS_IN].map(u16::to_be_bytes), opt_record(UDP_SIZE, 0, key.dnssec_ok));
    [header.as_flattened(), &key.name, ending.as_flattened(), if with_edns { &opt } else { &[] }].concat()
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
