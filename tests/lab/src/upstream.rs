//! A stand-in for the resolver outside the cluster.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hickory_proto::op::Edns;
use hickory_proto::rr::rdata::{NS, SOA};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use crate::dns::{Message, Name, Query, RData, Record, ResponseCode, framed, fully_qualified};
use crate::{Host, Protocol, RUNTIME};

const TTL: u32 = 60;

/// Answers from the records it was given, over UDP and TCP, and denies every other name.
#[derive(Clone)]
pub struct Upstream {
    addresses: Vec<SocketAddr>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    records: Vec<Record>,
    asked: Vec<Query>,
    silent: bool,
    refers: bool,
    ignored: Option<Name>,
    delay: Duration,
}

impl Upstream {
    /// Starts one more, beside [`crate::Lab::upstream`]. It runs until the lab ends.
    pub fn start(host: &Host, addresses: impl IntoIterator<Item = SocketAddr>) -> Self {
        let upstream = Self { addresses: addresses.into_iter().collect(), state: Arc::default() };
        let _runtime = RUNTIME.enter();
        for &address in &upstream.addresses {
            let socket = UdpSocket::from_std(host.listen(Protocol::Udp, address).into()).expect("poll");
            let listener = TcpListener::from_std(host.listen(Protocol::Tcp, address).into()).expect("poll");
            tokio::spawn(upstream.clone().serve_datagrams(socket));
            tokio::spawn(upstream.clone().serve_streams(listener));
        }
        upstream
    }

    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// Adds an A or AAAA record that lives for a minute.
    pub fn add_address(&self, name: &str, address: IpAddr) {
        self.add_record(Record::from_rdata(fully_qualified(name), TTL, address.into()));
    }

    pub fn add_record(&self, record: Record) {
        self.state.lock().records.push(record);
    }

    pub fn remove(&self, name: &str) {
        let name = fully_qualified(name);
        self.state.lock().records.retain(|record| record.name != name);
    }

    /// While silent it takes queries and connections, and answers nothing.
    pub fn set_silent(&self, silent: bool) {
        self.state.lock().silent = silent;
    }

    /// From now on it is a server that does not recurse.
    pub fn refer_to_the_root(&self) {
        self.state.lock().refers = true;
    }

    /// It never answers a name in this zone.
    pub fn ignore_zone(&self, zone: &str) {
        self.state.lock().ignored = Some(fully_qualified(zone));
    }

    /// Each reply over UDP takes this long.
    pub fn set_delay(&self, delay: Duration) {
        self.state.lock().delay = delay;
    }

    /// Every question so far, in order.
    pub fn asked(&self) -> Vec<Query> {
        self.state.lock().asked.clone()
    }

    async fn serve_datagrams(self, socket: UdpSocket) -> io::Result<()> {
        let (socket, mut buffer) = (Arc::new(socket), [0; 4096]);
        loop {
            let (length, client) = socket.recv_from(&mut buffer).await?;
            if let Some(reply) = self.reply(&buffer[..length], Protocol::Udp) {
                let (socket, delay) = (socket.clone(), self.state.lock().delay);
                // The client sees a reply that could not be sent as a timeout.
                let send = async move { drop(socket.send_to(&reply, client).await) };
                if delay.is_zero() {
                    send.await;
                } else {
                    tokio::spawn(async move {
                        tokio::time::sleep(delay).await;
                        send.await;
                    });
                }
            }
        }
    }

    async fn serve_streams(self, listener: TcpListener) -> io::Result<()> {
        loop {
            tokio::spawn(self.clone().serve_stream(listener.accept().await?.0));
        }
    }

    async fn serve_stream(self, mut stream: TcpStream) -> io::Result<()> {
        loop {
            let mut query = vec![0; stream.read_u16().await?.into()];
            stream.read_exact(&mut query).await?;
            if let Some(reply) = self.reply(&query, Protocol::Tcp) {
                stream.write_all(&framed(&reply)).await?;
            }
        }
    }

    fn reply(&self, query: &[u8], over: Protocol) -> Option<Vec<u8>> {
        let query = Message::from_vec(query).ok()?;
        let question = query.queries.first()?;
        let mut state = self.state.lock();
        state.asked.push(question.clone());
        if state.silent || state.ignored.as_ref().is_some_and(|zone| zone.zone_of(question.name())) {
            return None;
        }
        let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
        reply.metadata.recursion_desired = query.metadata.recursion_desired;
        reply.metadata.recursion_available = true;
        reply.add_query(question.clone());
        reply.edns = query.edns.as_ref().map(|_| Edns::new());
        if state.refers {
            reply.metadata.recursion_available = false;
            reply.authorities.push(Record::from_rdata(Name::root(), TTL, RData::NS(NS(fully_qualified("ns.test")))));
            return reply.to_vec().ok();
        }
        let named: Vec<_> = state.records.iter().filter(|record| record.name == *question.name()).collect();
        reply.answers = named.iter().copied().filter(|r| r.record_type() == question.query_type()).cloned().collect();
        if named.is_empty() {
            reply.metadata.response_code = ResponseCode::NXDomain;
        }
        if reply.answers.is_empty() {
            let soa = SOA::new(fully_qualified("ns.test"), fully_qualified("admin.test"), 1, 60, 60, 60, TTL);
            reply.authorities.push(Record::from_rdata(Name::root(), TTL, RData::SOA(soa)));
        }
        let bytes = reply.to_vec().ok()?;
        let fits = over != Protocol::Udp || bytes.len() <= query.max_payload().into();
        if fits { Some(bytes) } else { reply.truncate().to_vec().ok() }
    }
}
