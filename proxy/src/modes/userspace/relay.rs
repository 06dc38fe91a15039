//! Moves the bytes of one TCP connection, and passes on how each direction ends.
//!
//! Short messages are copied through a buffer of the thread's, which takes fewer system calls. Long streams are
//! spliced through a borrowed pipe. A connection holds memory of its own only while its receiver is behind.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl};
use parking_lot::Mutex;
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};

const COPY_SIZE: usize = 16 << 10;
/// It is held while backends are tried.
const OPENING_SIZE: usize = 2 << 10;
const PIPE_SIZE: usize = 256 << 10;

thread_local! {
    static BUFFER: RefCell<Box<[u8]>> = RefCell::new(vec![0; COPY_SIZE].into());
}

/// Why a direction stopped before the end of its stream.
enum Broken {
    Sender(io::Error),
    Receiver(io::Error),
}

/// What a client has sent by the time that its connection is accepted.
pub(super) struct Opening {
    pub bytes: Vec<u8>,
    /// How many of them the backend has been sent.
    pub sent: usize,
}

impl Opening {
    /// It does not wait. It fails if the client has reset the connection already.
    pub fn read(client: &TcpStream) -> io::Result<Self> {
        let mut buffer = [0; OPENING_SIZE];
        let length = unless_blocked(io::Read::read(&mut &*SockRef::from(client), &mut buffer))?;
        Ok(Self { bytes: buffer[..length.unwrap_or(0)].to_vec(), sent: 0 })
    }
}

/// `count` is given the bytes from the client and to it, as they pass.
pub(super) async fn relay(
    client: &TcpStream,
    backend: &TcpStream,
    opening: Opening,
    pipes: &Pipes,
    count: impl Fn([u64; 2]),
) {
    let (was_reset, has_ended) = (AtomicBool::new(false), AtomicBool::new(false));
    let end = |outcome, to| match outcome {
        // A failed write took the error that the read would have had.
        Ok(()) if was_reset.load(Ordering::Relaxed) => Err(to),
        // The second end is passed on by closing the sockets.
        Ok(()) if has_ended.swap(true, Ordering::Relaxed) => Ok(()),
        Ok(()) => {
            let _ = SockRef::from(to).shutdown(Shutdown::Write);
            Ok(())
        }
        Err(Broken::Sender(error)) => {
            was_reset.fetch_or(error.kind() != ErrorKind::ConnectionReset, Ordering::Relaxed);
            Err(to)
        }
        // What the receiver said before it left is still to be delivered, by the other direction.
        Err(Broken::Receiver(error)) => {
            was_reset.fetch_or(error.kind() != ErrorKind::BrokenPipe, Ordering::Relaxed);
            Ok(())
        }
    };
    let from_client = async {
        let Opening { bytes, sent } = opening;
        if !bytes.is_empty() {
            count([bytes.len() as u64, 0]);
        }
        write_all(backend, bytes.len() - sent, |done| SockRef::from(backend).send(&bytes[sent + done..])).await?;
        drop(bytes);
        // Nagle's algorithm never holds back a first write, and switching it off sends what it does hold.
        let no_delay = Once::new();
        pump(client, backend, pipes, |length| {
            no_delay.call_once(|| drop(backend.set_nodelay(true)));
            count([length, 0]);
        })
        .await
    };
    let to_client = pump(backend, client, pipes, |length| count([0, length]));
    let outcome = tokio::try_join!(async { end(from_client.await, backend) }, async { end(to_client.await, client) });
    // A stream that was cut short must not look complete. A side that has sent a reset itself needs none.
    match outcome {
        _ if was_reset.load(Ordering::Relaxed) => [client, backend].into_iter().for_each(reset_on_close),
        Err(other_side) => reset_on_close(other_side),
        Ok(_) => {}
    }
}

pub(super) fn reset_on_close(stream: &TcpStream) {
    // At worst it is closed in the ordinary way.
    let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}

/// Returns at the end of the stream.
async fn pump(from: &TcpStream, to: &TcpStream, pipes: &Pipes, count: impl Fn(u64)) -> Result<(), Broken> {
    let mut streaming = false;
    loop {
        poll_fn(|context| from.poll_read_ready(context)).await.map_err(Broken::Sender)?;
        let moved = match streaming.then(|| pipes.borrow()).flatten() {
            Some(pipe) => splice_some(from, to, pipe, pipes).await?,
            None => copy_some(from, to).await?,
        };
        match moved {
            // `splice` says the same of urgent data as of the end, so only a plain read is believed.
            Some(0) if !streaming => return Ok(()),
            Some(length) => {
                count(length as u64);
                streaming = length >= COPY_SIZE;
            }
            None => {}
        }
    }
}

/// `None` if there was nothing to read after all.
async fn copy_some(from: &TcpStream, to: &TcpStream) -> Result<Option<usize>, Broken> {
    let (moved, unsent) = BUFFER.with_borrow_mut(|buffer| {
        let Some(length) = read(from, buffer).map_err(Broken::Sender)? else { return Ok((None, Vec::new())) };
        let sent = if length == 0 {
            None
        } else {
            unless_blocked(to.try_write(&buffer[..length])).map_err(Broken::Receiver)?
        };
        Ok((Some(length), buffer[sent.unwrap_or(0)..length].to_vec()))
    })?;
    let sent = write_all(to, unsent.len(), |done| SockRef::from(to).send(&unsent[done..])).await;
    sent.map(|()| moved)
}

/// A short read has emptied the socket. Telling the runtime so saves the read that would only find that out.
fn read(from: &TcpStream, buffer: &mut [u8]) -> io::Result<Option<usize>> {
    let mut length = None;
    let outcome = from.try_io(Interest::READABLE, || {
        let read = *length.insert(io::Read::read(&mut &*SockRef::from(from), buffer)?);
        if (1..buffer.len()).contains(&read) { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
    });
    unless_blocked(outcome).map(|_| length)
}

async fn splice_some(
    from: &TcpStream,
    to: &TcpStream,
    (pipe, _permit): (Pipe, SemaphorePermit<'_>),
    pipes: &Pipes,
) -> Result<Option<usize>, Broken> {
    let filled = from.try_io(Interest::READABLE, || splice(from, &pipe.inlet, PIPE_SIZE));
    let moved = unless_blocked(filled).map_err(Broken::Sender)?;
    let length = moved.unwrap_or(0);
    write_all(to, length, |done| splice(&pipe.outlet, to, length - done)).await?;
    // Only an empty pipe goes back. On any other path it is closed, with what it holds.
    pipes.idle.lock().push(pipe);
    Ok(moved)
}

async fn write_all(to: &TcpStream, length: usize, write: impl Fn(usize) -> io::Result<usize>) -> Result<(), Broken> {
    let mut done = 0;
    while done < length {
        done += to.async_io(Interest::WRITABLE, || write(done)).await.map_err(Broken::Receiver)?;
    }
    Ok(())
}

fn splice(from: impl AsFd, to: impl AsFd, length: usize) -> io::Result<usize> {
    Ok(nix::fcntl::splice(from, None, to, None, length, SpliceFFlags::SPLICE_F_MOVE | SpliceFFlags::SPLICE_F_NONBLOCK)?)
}

fn unless_blocked<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// A bounded pool. Without a pipe, bytes are copied.
pub(super) struct Pipes {
    idle: Mutex<Vec<Pipe>>,
    loans: Semaphore,
}

struct Pipe {
    inlet: OwnedFd,
    outlet: OwnedFd,
}

impl Pipes {
    pub fn new(limit: usize) -> Self {
        Self { idle: Mutex::default(), loans: Semaphore::new(limit) }
    }

    fn borrow(&self) -> Option<(Pipe, SemaphorePermit<'_>)> {
        let permit = self.loans.try_acquire().ok()?;
        let idle = self.idle.lock().pop();
        Some((idle.or_else(Pipe::open)?, permit))
    }
}

impl Pipe {
    fn open() -> Option<Self> {
        let (outlet, inlet) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK).ok()?;
        // A smaller one works too.
        let _ = fcntl(&inlet, FcntlArg::F_SETPIPE_SZ(PIPE_SIZE as i32));
        Some(Self { inlet, outlet })
    }
}
