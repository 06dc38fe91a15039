//! A running server, and clients for it.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use hickory_proto::op::{Message, Query};
use hickory_proto::rr::{Name, RecordType};
use portolan_common::cache::{SharedView, View};
use portolan_common::config::Config;
use portolan_common::model::Pod;
use portolan_common::source::Manifest;
use portolan_dnsd::{Audience, Server, Serving, Sockets, Source};
use serde_json::{Value, json};

pub const PATIENCE: Duration = Duration::from_secs(30);
pub const WEB: &str = "web.shop.svc.cluster.local";

pub struct Fixture {
    pub server: Server,
    pub address: SocketAddr,
    pub serving: Option<Serving>,
}

pub fn cluster() -> View {
    Manifest::parse(include_str!("../answers/cluster.yaml"), "node1").unwrap().objects.into_iter().collect()
}

/// A configuration with this `dns` section, which never reads this machine's resolv.conf.
pub fn config(mut dns: Value) -> Config {
    dns["resolvConf"] = "/dev/null".into();
    Config::parse(&json!({"dns": dns}).to_string()).unwrap()
}

/// The pod that the clients here are, to a server that is told of it.
pub fn own_pod() -> Pod {
    Pod {
        namespace: "shop".into(),
        name: "client".into(),
        addresses: [[127, 0, 0, 1].into()].into_iter().collect(),
        started: None,
        is_on_host_network: false,
        is_terminating: false,
        resolver: Default::default(),
    }
}

/// A free port on loopback, for both protocols.
pub fn bind() -> (UdpSocket, TcpListener) {
    loop {
        let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
        if let Ok(tcp) = TcpListener::bind(udp.local_addr().unwrap()) {
            return (udp, tcp);
        }
    }
}

impl Fixture {
    pub fn start(dns: Value) -> Self {
        Self::with_view(dns, SharedView::new(cluster()))
    }

    pub fn with_view(dns: Value, view: SharedView) -> Self {
        let server = Server::start(&config(dns), view).unwrap();
        let (udp, tcp) = bind();
        let address = udp.local_addr().unwrap();
        let serving = Some(server.serve(Sockets { udp: vec![udp], tcp, audience: Audience::Node }).unwrap());
        Self { server, address, serving }
    }

    pub fn udp(&self) -> UdpSocket {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.connect(self.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    }

    pub fn tcp(&self) -> TcpStream {
        let stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream
    }

    /// Sends a query over UDP. The reply can be read from the socket.
    pub fn send(&self, query: &Message) -> UdpSocket {
        let socket = self.udp();
        socket.send(&query.to_vec().unwrap()).unwrap();
        socket
    }

    /// Asks for an IPv4 address, over UDP.
    pub fn ask(&self, name: &str) -> Message {
        receive(&self.send(&query(name)))
    }

    pub fn replies_from(&self, source: Source) -> u64 {
        self.server.stats().sources.into_iter().find(|(found, _)| *found == source).unwrap().1
    }
}

pub fn query(name: &str) -> Message {
    let mut query = Message::query();
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(Name::from_ascii(format!("{name}.")).unwrap(), RecordType::A));
    query
}

pub fn receive(socket: &UdpSocket) -> Message {
    let mut buffer = [0; 4096];
    let len = socket.recv(&mut buffer).unwrap();
    Message::from_vec(&buffer[..len]).unwrap()
}

pub fn write(mut stream: &TcpStream, message: &Message) {
    let bytes = message.to_vec().unwrap();
    stream.write_all(&[&(bytes.len() as u16).to_be_bytes(), &*bytes].concat()).unwrap();
}

/// `None` once the other end has closed.
pub fn read(mut stream: &TcpStream) -> Option<Message> {
    let mut len = [0; 2];
    if let Err(error) = stream.read_exact(&mut len) {
        assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock, "neither a message nor the end came");
        return None;
    }
    let mut bytes = vec![0; u16::from_be_bytes(len).into()];
    stream.read_exact(&mut bytes).unwrap();
    Some(Message::from_vec(&bytes).unwrap())
}

/// The last byte of each address in the answer.
pub fn hosts(reply: &Message) -> Vec<u8> {
    let last = |address| if let IpAddr::V4(address) = address { Some(address.octets()[3]) } else { None };
    reply.answers.iter().filter_map(|record| last(record.data.ip_addr()?)).collect()
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
