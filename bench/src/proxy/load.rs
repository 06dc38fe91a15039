//! Loads that go through an address to an echo, and check what comes back.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::Serialize;
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};

use crate::dns::link::connect_udp;
use crate::interrupt;
use crate::latency::{Latencies, Percentiles};
use crate::output::{SATURATED, figure};
use crate::sys::clock::Busy;

const TIMEOUT: Duration = Duration::from_secs(3);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(10);
/// A prime, so that bytes which are lost or repeated in whole buffers do not look right.
const PATTERN: usize = 131_071;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Work {
    /// Connect, exchange 16 bytes, and close
    Connections,
    /// Connect and close, which any TCP server allows
    Handshakes,
    /// 16 bytes there and back on one open connection
    RoundTrips,
    /// 16 bytes there and back over UDP
    UdpRoundTrips,
    /// A stream there and back
    Throughput,
}

impl Work {
    pub fn unit(self) -> &'static str {
        match self {
            Self::Connections => "connections",
            Self::Handshakes => "handshakes",
            Self::RoundTrips => "round trips",
            Self::UdpRoundTrips => "UDP round trips",
            Self::Throughput => "bytes each way",
        }
    }
}

pub struct Load<'a> {
    /// New connections take these in turn.
    pub targets: &'a [SocketAddr],
    pub work: Work,
    pub parallel: u16,
    pub duration: Duration,
    pub shows_progress: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    pub work: Work,
    pub seconds: f64,
    /// Connections, round trips or bytes that came back right.
    pub done: u64,
    pub per_second: f64,
    pub failures: u64,
    pub first_failure: Option<String>,
    pub latency: Option<Percentiles>,
    pub generator_busy: f64,
    pub generator_was_the_limit: bool,
}

struct Session<'a> {
    load: &'a Load<'a>,
    started: Instant,
    turn: Cell<usize>,
    done: Cell<u64>,
    failures: Cell<u64>,
    first_failure: RefCell<Option<String>>,
    latencies: RefCell<Latencies>,
    /// The pattern twice over, so that a piece of it can start anywhere.
    pattern: Vec<u8>,
}

impl Load<'_> {
    /// Runs on the calling thread, and so in its namespace.
    pub fn run(&self) -> io::Result<Run> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut random = StdRng::seed_from_u64(1);
        let pattern = (0..PATTERN).map(|_| random.random()).collect::<Vec<u8>>().repeat(2);
        let (turn, done, failures, first_failure, latencies) = Default::default();
        let session =
            Session { load: self, started: Instant::now(), turn, done, failures, first_failure, latencies, pattern };
        let busy = Busy::start();
        runtime.block_on(async {
            tokio::select! {
                _ = join_all((0..self.parallel).map(|_| session.client())) => {}
                () = session.show_progress(), if self.shows_progress => {}
            }
        });
        let (seconds, done, generator_busy) =
            (session.started.elapsed().as_secs_f64(), session.done.get(), busy.share());
        Ok(Run {
            work: self.work,
            seconds,
            done,
            per_second: done as f64 / seconds,
            failures: session.failures.get(),
            first_failure: session.first_failure.into_inner(),
            latency: session.latencies.into_inner().percentiles(),
            generator_busy,
            generator_was_the_limit: generator_busy > SATURATED,
        })
    }
}

impl Session<'_> {
    fn goes_on(&self) -> bool {
        self.started.elapsed() < self.load.duration && !interrupt::is_requested()
    }

    async fn show_progress(&self) {
        for second in 1_u32.. {
            tokio::time::sleep_until((self.started + Duration::from_secs(second.into())).into()).await;
            let rate = figure(self.done.get() as f64 / f64::from(second));
            eprintln!("{second:>3} s: {rate} {} a second, {} failures", self.load.work.unit(), self.failures.get());
        }
    }

    async fn client(&self) {
        while self.goes_on() {
            let turn = self.turn.replace(self.turn.get() + 1);
            let target = self.load.targets[turn % self.load.targets.len()];
            let outcome = match self.load.work {
                Work::Handshakes => self.timed(async { connect(target).await.map(drop) }).await,
                Work::Connections => {
                    self.timed(async { exchange(&mut connect(target).await?, turn as u64).await }).await
                }
                Work::RoundTrips => self.round_trips(target).await,
                Work::UdpRoundTrips => self.udp_round_trips(target).await,
                Work::Throughput => self.stream(target).await,
            };
            if let Err(error) = outcome {
                self.failures.update(|failures| failures + 1);
                self.first_failure.borrow_mut().get_or_insert_with(|| format!("{target}: {error}"));
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
    }

    async fn timed(&self, work: impl Future<Output = io::Result<()>>) -> io::Result<()> {
        let started = Instant::now();
        patiently(work).await?;
        self.latencies.borrow_mut().record(started.elapsed());
        self.done.update(|done| done + 1);
        Ok(())
    }

    async fn round_trips(&self, target: SocketAddr) -> io::Result<()> {
        let mut stream = patiently(connect(target)).await?;
        while self.goes_on() {
            self.timed(exchange(&mut stream, self.done.get())).await?;
        }
        Ok(())
    }

    async fn udp_round_trips(&self, target: SocketAddr) -> io::Result<()> {
        let socket = connect_udp(target, 0)?;
        socket.set_nonblocking(true)?;
        let socket = UdpSocket::from_std(socket)?;
        while self.goes_on() {
            self.timed(async {
                let (sent, mut received) = (token(self.done.get()), [0; 64]);
                socket.send(&sent).await?;
                let length = socket.recv(&mut received).await?;
                same(&sent, &received[..length])
            })
            .await?;
        }
        Ok(())
    }

    async fn stream(&self, target: SocketAddr) -> io::Result<()> {
        let mut stream = patiently(connect(target)).await?;
        let (mut reader, mut writer) = stream.split();
        let write = async {
            loop {
                writer.write_all(&self.pattern[..PATTERN]).await?;
                // Writing must not keep the readers from their turn.
                tokio::task::yield_now().await;
            }
        };
        let read = async {
            let (mut buffer, mut at) = (vec![0; PATTERN], 0);
            while self.goes_on() {
                let length = patiently(reader.read(&mut buffer)).await?;
                if length == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                same(&self.pattern[at..at + length], &buffer[..length])?;
                at = (at + length) % PATTERN;
                self.done.update(|done| done + length as u64);
            }
            Ok(())
        };
        tokio::select! {
            outcome = write => outcome,
            outcome = read => outcome,
        }
    }
}

async fn patiently<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    // Much more than the timeout shows that the generator itself stood still.
    let started = Instant::now();
    let silent = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no reply for {:.3?}", started.elapsed()));
    tokio::time::timeout(TIMEOUT, work).await.map_err(silent)?
}

/// The connection ends with a reset, or TIME_WAIT would use up the client's ports within seconds.
async fn connect(target: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(target).await?;
    SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
    Ok(stream)
}

async fn exchange(stream: &mut TcpStream, number: u64) -> io::Result<()> {
    let (sent, mut received) = (token(number), [0; 16]);
    stream.write_all(&sent).await?;
    stream.read_exact(&mut received).await?;
    same(&sent, &received)
}

fn token(number: u64) -> [u8; 16] {
    u128::from(number).to_be_bytes()
}

fn same(sent: &[u8], received: &[u8]) -> io::Result<()> {
    if sent == received { Ok(()) } else { Err(io::Error::other("what came back is not what was sent")) }
}
