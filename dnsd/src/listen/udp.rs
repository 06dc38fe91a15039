//! The fast path: one thread for each socket, and two system calls for each batch.

use std::io::{self, ErrorKind, PipeReader, PipeWriter};
use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};

use super::batch::{self, Batch, Envelope};
use super::slice;
use crate::access::Client;
use crate::answer::{Need, Step, Waited};
use crate::engine::Engine;
use crate::liveness::{Liveness, Pulse};
use crate::wire::Shuffler;
use crate::{Audience, Transport};

/// While queries flow, a thread waits in the read itself and saves a call. After this long without one, it waits in
/// `poll`, where it can be told to stop.
const READ_TIMEOUT: Duration = Duration::from_millis(10);
/// The kernel doubles this, which makes room for a burst of about 2,500 queries.
const SOCKET_BUFFER: usize = 1 << 20;

/// A thread that serves one socket. When this is dropped, the thread answers what it has read, and ends.
pub struct Listener {
    stopped: Arc<AtomicBool>,
    _wake: PipeWriter,
}

impl Listener {
    pub fn start(
        engine: Arc<Engine>,
        socket: UdpSocket,
        audience: Audience,
        liveness: Arc<Liveness>,
    ) -> io::Result<Self> {
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(READ_TIMEOUT))?;
        batch::report_destinations(&socket)?;
        // Without the privilege to force them, the buffers grow as far as the system's limits allow.
        setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BUFFER)
            .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &SOCKET_BUFFER))?;
        setsockopt(&socket, sockopt::SndBufForce, &SOCKET_BUFFER)
            .or_else(|_| setsockopt(&socket, sockopt::SndBuf, &SOCKET_BUFFER))?;

        let (woken, _wake) = io::pipe()?;
        let stopped = Arc::new(AtomicBool::new(false));
        let worker = Worker { engine, socket: Arc::new(socket), audience, stopped: stopped.clone(), woken };
        std::thread::Builder::new().name("dns-udp".into()).spawn(move || {
            slice::shorten();
            let pulse = liveness.register();
            match worker.run(&pulse) {
                Ok(()) => pulse.retire(),
                Err(error) => tracing::error!("a DNS thread can no longer read its socket: {error}"),
            }
        })?;
        Ok(Self { stopped, _wake })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.stopped.store(true, Relaxed);
    }
}

struct Worker {
    engine: Arc<Engine>,
    socket: Arc<UdpSocket>,
    audience: Audience,
    stopped: Arc<AtomicBool>,
    woken: PipeReader,
}

impl Worker {
    fn run(&self, pulse: &Pulse) -> io::Result<()> {
        let (mut batch, mut shuffler, waited) = (Batch::new(), Shuffler::default(), Waited::default());
        let counters = self.engine.counters_for_a_thread();
        while !self.stopped.load(Relaxed) {
            let may_read = self.engine.may_read.read();
            if !*may_read {
                break;
            }
            let count = match batch.receive(&self.socket) {
                Ok(count) => count,
                Err(error) if is_passing(&error) => {
                    drop(may_read);
                    pulse.waiting();
                    self.wait();
                    continue;
                }
                Err(error) => return Err(error),
            };
            let now = Instant::now();
            pulse.busy(now);
            let (settings, view) = (self.engine.settings.load(), self.engine.view.load());
            let beside = self.engine.beside.load();
            let context = self.engine.context((&settings, &view, &beside), counters, now);
            for index in 0..count {
                batch.answer(index, |packet, envelope, out| {
                    let client =
                        Client { address: envelope.peer(), transport: Transport::Udp, audience: self.audience };
                    match context.answer(packet, client, &waited, &mut shuffler, out) {
                        Step::Send { len, refresh } => {
                            refresh.into_iter().for_each(|lookup| self.engine.refresh(lookup, counters));
                            return Some(len);
                        }
                        Step::Wait(need) => self.defer(packet, client, *envelope, need),
                        Step::Silence => {}
                    }
                    None
                });
            }
            let replies = batch.send(&self.socket, || counters.unsent.add());
            counters.durations.observe_many(now.elapsed(), replies as u64);
        }
        Ok(())
    }

    fn wait(&self) {
        let mut either = [self.socket.as_fd(), self.woken.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        // After an error, the next read waits instead.
        let _ = poll(&mut either, PollTimeout::NONE);
    }

    fn defer(&self, packet: &[u8], client: Client, envelope: Envelope, need: Need) {
        let (socket, engine, packet) = (self.socket.clone(), self.engine.clone(), packet.to_vec());
        let unfinished = engine.unfinished();
        self.engine.forwarding.spawn(async move {
            let _unfinished = unfinished;
            let Some(mut reply) = engine.clone().answer_later(packet, client, need).await else { return };
            if !envelope.reply(&socket, &mut reply) {
                engine.slow_counters().unsent.add();
            }
        });
    }
}

fn is_passing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted | ErrorKind::OutOfMemory)
}
