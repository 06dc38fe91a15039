//! One question to one upstream, in hickory's messages: over UDP, or over hickory's shared TCP or TLS connection.
//!
//! hickory's resolver and its pool are not used. They turn negative answers into errors, which loses the reply.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hickory_net::runtime::TokioRuntimeProvider;
use hickory_net::tcp::TcpClientStream;
use hickory_net::xfer::{DnsClientStream, DnsExchange, FirstAnswer};
use hickory_net::{BufDnsStreamHandle, DnsHandle, DnsMultiplexer, NetError};
use hickory_proto::op::{DnsRequest, DnsRequestOptions, DnsResponse, Edns, Message, MessageType, Query, ResponseCode};
use hickory_proto::rr::Name;
use portolan_common::config::{UpstreamAddress, UpstreamTransport};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::sync::OnceCell;

use super::{Key, datagram};
use crate::Error;
use crate::wire::name;

/// Small enough never to be fragmented.
const UDP_SIZE: u16 = 1232;
/// Callers give up sooner. This only frees what they leave behind.
const TIMEOUT: Duration = Duration::from_secs(5);

type Connection = Arc<OnceCell<DnsExchange<TokioRuntimeProvider>>>;

pub struct Exchange {
    address: SocketAddr,
    udp_first: bool,
    tls: Option<(ServerName<'static>, Arc<ClientConfig>)>,
    provider: TokioRuntimeProvider,
    /// Opened by the first query that needs it.
    connection: parking_lot::Mutex<Connection>,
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
        Ok(Self {
            address: upstream.address,
            udp_first: upstream.transport == UpstreamTransport::Udp,
            tls: server_name.map(|name| tls.map(|tls| (name, tls.clone())).ok_or(Error::NoCertificates)).transpose()?,
            provider: TokioRuntimeProvider::new(),
            connection: parking_lot::Mutex::default(),
        })
    }

    /// A whole reply, to this very question.
    pub async fn ask(&self, key: &Key) -> Result<DnsResponse, NetError> {
        let mut with_edns = true;
        loop {
            let reply = self.send(key, with_edns).await?;
            // This is how a server from before EDNS turns it down.
            if !(with_edns && reply.response_code == ResponseCode::FormErr && reply.edns.is_none()) {
                return Ok(reply);
            }
            with_edns = false;
        }
    }

    /// Makes the next query open a new connection.
    pub fn disconnect(&self) {
        *self.connection.lock() = Connection::default();
    }

    async fn send(&self, key: &Key, with_edns: bool) -> Result<DnsResponse, NetError> {
        if self.udp_first {
            let query = request(key, with_edns)?.to_vec()?;
            let read = |reply: &[u8]| checked(key, DnsResponse::from_buffer(reply.to_vec()).ok()?).ok();
            if let Some(reply) = datagram::exchange(self.address, query, read).await? {
                return Ok(reply);
            }
        }
        // Boxed, so that the many queries that wait on UDP do not each carry room for a TLS handshake.
        checked(key, Box::pin(self.send_on_connection(key, with_edns)).await?)
    }

    async fn send_on_connection(&self, key: &Key, with_edns: bool) -> Result<DnsResponse, NetError> {
        // Servers close a connection when it idles, or after so many queries. Those under way then start again.
        let mut attempts_left = 4;
        loop {
            let connection = self.connection.lock().clone();
            let exchange = connection.get_or_try_init(|| self.connect()).await?;
            let error = match exchange.send(request(key, with_edns)?).first_answer().await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            let mut current = self.connection.lock();
            if Arc::ptr_eq(&current, &connection) {
                *current = Connection::default();
            }
            attempts_left -= 1;
            if attempts_left == 0 {
                return Err(error);
            }
        }
    }

    async fn connect(&self) -> Result<DnsExchange<TokioRuntimeProvider>, NetError> {
        let provider = self.provider.clone();
        if let Some((name, config)) = self.tls.clone() {
            let (stream, sender) = hickory_net::tls::tls_client_connect(self.address, name, config, provider);
            Ok(multiplex(stream.await?, sender))
        } else {
            let (stream, sender) = TcpClientStream::new(self.address, None, Some(TIMEOUT), provider);
            Ok(multiplex(stream.await?, sender))
        }
    }
}

fn multiplex(stream: impl DnsClientStream, sender: BufDnsStreamHandle) -> DnsExchange<TokioRuntimeProvider> {
    // The route already limits how many questions are in flight.
    let multiplexer = DnsMultiplexer::new(stream, sender).with_timeout(TIMEOUT).with_max_active_requests(usize::MAX);
    let (exchange, background) = DnsExchange::from_stream(multiplexer);
    tokio::spawn(background);
    exchange
}

fn question(key: &Key) -> Result<Query, NetError> {
    Ok(Query::query(Name::from_labels(name::labels(&key.name))?, key.kind.0.into()))
}

/// It has a random id, and nothing of the client's but the question.
fn request(key: &Key, with_edns: bool) -> Result<DnsRequest, NetError> {
    let mut message = Message::query();
    message.metadata.recursion_desired = true;
    message.metadata.authentic_data = with_edns;
    message.metadata.checking_disabled = key.checking_disabled;
    message.queries.push(question(key)?);
    if with_edns {
        message.edns.insert(Edns::new()).set_max_payload(UDP_SIZE).set_dnssec_ok(key.dnssec_ok);
    }
    Ok(DnsRequest::new(message, DnsRequestOptions::default()))
}

/// The transports match a reply by its id alone.
fn checked(key: &Key, reply: DnsResponse) -> Result<DnsResponse, NetError> {
    let matches = reply.message_type == MessageType::Response && reply.queries == [question(key)?];
    if matches { Ok(reply) } else { Err("the reply does not match the question".into()) }
}

pub fn tls_config(ca_file: Option<&Path>) -> Result<Arc<ClientConfig>, Error> {
    let mut roots = RootCertStore::empty();
    if let Some(path) = ca_file {
        let fault = |cause: String| Error::CaFile { path: path.to_owned(), cause };
        let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        if roots.add_parsable_certificates(read.map_err(|error| fault(error.to_string()))?).0 == 0 {
            return Err(fault("expected PEM, with a BEGIN CERTIFICATE line".into()));
        }
    } else if roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs).0 == 0 {
        return Err(Error::NoCertificates);
    }
    let builder = ClientConfig::builder_with_provider(hickory_net::tls::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().map_err(|error| Error::Tls(error.to_string()))?;
    Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()))
}
