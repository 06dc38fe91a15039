//! Clients for the lab's backends, and for HTTP.

use std::fmt;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::{Ipv4RecvErr, Ipv6RecvErr};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, UdpSocket};

use crate::{Family, Host, Protocol, RUNTIME, reply_timeout};

/// What became of one connection or datagram.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Answered(Answer),
    /// A reset in reply to the first packet, or ICMP "port unreachable".
    Refused,
    TimedOut,
    /// Anything else, such as no route, or a connection that was accepted and then closed.
    Failed(ErrorKind),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// The backend's name.
    pub backend: String,
    /// The client, as the backend saw it.
    pub source: SocketAddr,
    /// The port that the backend listens on.
    pub port: u16,
}

impl Outcome {
    /// The name of the backend that answered, if one did.
    pub fn backend(&self) -> Option<&str> {
        match self {
            Outcome::Answered(answer) => Some(&answer.backend),
            _ => None,
        }
    }

    /// Suits `expect` and [`crate::wait_for`].
    pub fn answer(self) -> Result<Answer, Outcome> {
        match self {
            Outcome::Answered(answer) => Ok(answer),
            other => Err(other),
        }
    }

    fn of(result: io::Result<Answer>) -> Self {
        result.map_or_else(Self::from, Outcome::Answered)
    }
}

impl From<io::Error> for Outcome {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::ConnectionRefused => Outcome::Refused,
            ErrorKind::TimedOut | ErrorKind::WouldBlock => Outcome::TimedOut,
            kind => Outcome::Failed(kind),
        }
    }
}

impl Answer {
    fn parse(reply: &[u8]) -> io::Result<Self> {
        let parse = || {
            let mut words = str::from_utf8(reply).ok()?.split_whitespace();
            let backend = words.next()?.into();
            Some(Self { backend, source: words.next()?.parse().ok()?, port: words.next()?.parse().ok()? })
        };
        parse().ok_or(if reply.is_empty() { ErrorKind::UnexpectedEof } else { ErrorKind::InvalidData }.into())
    }
}

/// One new connection, or one datagram from a new socket. A datagram is never sent twice.
#[derive(Clone, Debug)]
pub struct Probe {
    client: Host,
    protocol: Protocol,
    target: SocketAddr,
    source: Option<SocketAddr>,
    timeout: Duration,
    abortive: bool,
}

impl Probe {
    pub fn new(client: &Host, protocol: Protocol, target: impl Into<SocketAddr>) -> Self {
        Self {
            client: client.clone(),
            protocol,
            target: target.into(),
            source: None,
            timeout: reply_timeout(),
            abortive: false,
        }
    }

    /// Binds the client's end. Port 0 leaves the port to the kernel.
    pub fn source(self, source: impl Into<SocketAddr>) -> Self {
        Self { source: Some(source.into()), ..self }
    }

    /// Replaces the default, [`reply_timeout`].
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Ends the connection with a reset, so that thousands of probes leave no ports in TIME_WAIT.
    pub fn abortive(self) -> Self {
        Self { abortive: true, ..self }
    }

    pub fn send(&self) -> Outcome {
        RUNTIME.block_on(self.start())
    }

    /// Opens a connection that stays, to watch one flow over time. For UDP nothing is sent yet.
    pub fn connect(&self) -> Result<Connection, Outcome> {
        let socket = self.socket()?;
        socket.connect_timeout(&self.target.into(), self.timeout)?;
        socket.set_read_timeout(Some(self.timeout))?;
        Ok(Connection { socket, probe: self.clone(), greeting: None })
    }

    fn socket(&self) -> io::Result<socket2::Socket> {
        let socket = self.client.enter(|| self.protocol.socket(Family::of(self.target.ip())))?;
        if self.protocol == Protocol::Sctp {
            // SCTP otherwise ignores "port unreachable", and a refusal would look like a drop.
            match Family::of(self.target.ip()) {
                Family::V4 => setsockopt(&socket, Ipv4RecvErr, &true),
                Family::V6 => setsockopt(&socket, Ipv6RecvErr, &true),
            }?;
        }
        if self.abortive {
            socket.set_linger(Some(Duration::ZERO))?;
        }
        if let Some(source) = self.source {
            socket.bind(&source.into())?;
        }
        Ok(socket)
    }

    pub(crate) fn start(&self) -> impl Future<Output = Outcome> + use<> {
        let (socket, Self { protocol, target, timeout, .. }) = (self.socket(), self.clone());
        async move {
            let exchange = tokio::time::timeout(timeout, async { first_reply(socket?, protocol, target).await });
            exchange.await.map_or(Outcome::TimedOut, Outcome::of)
        }
    }
}

/// Sends all the probes at once, so that those which are dropped share one timeout. Outcomes keep their order.
pub fn probe_all(probes: &[Probe]) -> Vec<Outcome> {
    let running: Vec<_> = probes.iter().map(|probe| RUNTIME.spawn(probe.start())).collect();
    running.into_iter().map(|probe| RUNTIME.block_on(probe).expect("a probe does not panic")).collect()
}

async fn first_reply(socket: socket2::Socket, protocol: Protocol, target: SocketAddr) -> io::Result<Answer> {
    socket.set_nonblocking(true)?;
    let mut reply = Vec::with_capacity(512);
    if protocol == Protocol::Udp {
        socket.connect(&target.into())?;
        send_datagram(&socket)?;
        let socket = UdpSocket::from_std(socket.into())?;
        reply.resize(512, 0);
        let length = socket.recv(&mut reply).await?;
        reply.truncate(length);
    } else {
        let stream = TcpSocket::from_std_stream(socket.into()).connect(target).await?;
        BufReader::with_capacity(512, stream).read_until(b'\n', &mut reply).await?;
    }
    Answer::parse(&reply)
}

fn send_datagram(socket: &socket2::Socket) -> io::Result<()> {
    match socket.send(b"?") {
        // The sender's own netfilter stopped it. Only what comes back tells a refusal from a drop.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
        result => result.map(drop),
    }
}

/// An established connection, or a UDP socket that keeps its source port.
pub struct Connection {
    socket: socket2::Socket,
    probe: Probe,
    greeting: Option<Answer>,
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} from {} to {}", self.probe.protocol, self.probe.client.name(), self.probe.target)
    }
}

impl Connection {
    /// Makes one round trip, and says who is at the other end now.
    pub fn ask(&mut self) -> Outcome {
        Outcome::of(if self.probe.protocol == Protocol::Udp { self.ask_datagram() } else { self.ask_stream() })
    }

    fn ask_datagram(&mut self) -> io::Result<Answer> {
        send_datagram(&self.socket)?;
        let mut reply = [0; 512];
        let length = self.socket.read(&mut reply)?;
        Answer::parse(&reply[..length])
    }

    fn ask_stream(&mut self) -> io::Result<Answer> {
        let greeting = match self.greeting.clone() {
            Some(greeting) => greeting,
            None => {
                let mut line = Vec::new();
                io::BufRead::read_until(&mut io::BufReader::new(&self.socket), b'\n', &mut line)?;
                self.greeting.insert(Answer::parse(&line)?).clone()
            }
        };
        self.socket.write_all(b"?")?;
        self.socket.read_exact(&mut [0])?;
        Ok(greeting)
    }
}

#[derive(Clone, Debug)]
pub struct HttpResponse {
    pub status: u16,
    pub body: String,
    head: String,
}

impl HttpResponse {
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(':'));
        headers.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }

    fn parse(text: &str) -> Option<Self> {
        let (head, body) = text.split_once("\r\n\r\n")?;
        Some(Self { status: head.split(' ').nth(1)?.parse().ok()?, body: body.into(), head: head.into() })
    }
}

impl Host {
    /// Sends one [`Probe`] from this host.
    pub fn probe(&self, protocol: Protocol, target: impl Into<SocketAddr>) -> Outcome {
        Probe::new(self, protocol, target).send()
    }

    pub fn http_get(&self, server: impl Into<SocketAddr>, path: &str) -> io::Result<HttpResponse> {
        let server = server.into();
        let stream = self.enter(|| TcpStream::connect_timeout(&server, reply_timeout()))?;
        stream.set_nonblocking(true)?;
        let exchange = async {
            let (mut stream, mut text) = (tokio::net::TcpStream::from_std(stream)?, String::new());
            // HTTP/1.0 gets a body that is not chunked, and that ends with the connection.
            stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {server}\r\n\r\n").as_bytes()).await?;
            stream.read_to_string(&mut text).await?;
            HttpResponse::parse(&text).ok_or_else(|| io::Error::other(format!("not an HTTP response: {text:?}")))
        };
        RUNTIME.block_on(async { tokio::time::timeout(reply_timeout(), exchange).await? })
    }

    /// `Ok` if a server on this host's loopback answers 200.
    pub(crate) fn http_ok(&self, port: u16, path: &str) -> Result<(), io::Result<HttpResponse>> {
        match self.http_get(([127, 0, 0, 1], port), path) {
            Ok(response) if response.status == 200 => Ok(()),
            other => Err(other),
        }
    }
}
