//! Passes the leader's lock and the listeners from a daemon to its successor, over the control socket.
//!
//! Each message is one byte with descriptors attached. The lock comes last, so that a handover which breaks off
//! leaves it with the predecessor, or with nobody. The successor sends one byte once it serves, and keeps
//! the connection for as long as the predecessor may count on it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::admin::descriptors::{PER_MESSAGE, receive, send};
use crate::admin::{self, Request};

const LISTENERS: u8 = b'l';
const LOCK: u8 = b'k';
const SERVING: u8 = b's';

pub struct Inheritance {
    pub lock: File,
    pub listeners: Vec<OwnedFd>,
    pub predecessor: Link,
}

/// The connection between a predecessor and its successor.
pub struct Link {
    /// `None` once a handover has failed.
    stream: Option<UnixStream>,
    has_relieved: bool,
}

impl Link {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream: Some(stream), has_relieved: false }
    }

    /// If it fails, the successor counts as gone.
    pub async fn hand_over(&mut self, lock: File, listeners: io::Result<Vec<OwnedFd>>) {
        let Some(stream) = self.stream.take() else { return };
        let send_all = async {
            let (listeners, last) = (listeners?, [lock.as_fd()]);
            let listeners: Vec<_> = listeners.iter().map(AsFd::as_fd).collect();
            let messages = listeners.chunks(PER_MESSAGE).map(|some| (LISTENERS, some)).chain([(LOCK, &last[..])]);
            for (kind, descriptors) in messages {
                send(&stream, kind, descriptors).await?;
            }
            io::Result::Ok(())
        };
        match send_all.await {
            Ok(()) => self.stream = Some(stream),
            Err(error) => tracing::warn!("cannot hand over: {error}"),
        }
    }

    /// Tells the predecessor, once, that it may stop answering. If it has ended, there is nobody to tell.
    pub async fn relieve(&mut self) {
        if let (false, Some(stream)) = (std::mem::replace(&mut self.has_relieved, true), &mut self.stream) {
            let _ = stream.write_all(&[SERVING]).await;
        }
    }

    /// True when the successor says that it serves, and false when the other end has gone. It loses nothing if it is
    /// cancelled.
    pub async fn hear(&mut self) -> bool {
        let Some(stream) = &mut self.stream else { return false };
        stream.read_u8().await.is_ok()
    }
}

pub async fn take_over(state_dir: PathBuf) -> io::Result<Inheritance> {
    let stream = admin::connect(&state_dir, &Request::TakeOver)?;
    stream.set_nonblocking(true)?;
    let (stream, mut listeners) = (UnixStream::from_std(stream)?, Vec::new());
    loop {
        let (kind, mut descriptors) = receive(&stream).await?;
        match (kind, descriptors.pop()) {
            (LISTENERS, last) => listeners.extend(descriptors.into_iter().chain(last)),
            (LOCK, Some(lock)) => {
                return Ok(Inheritance { lock: lock.into(), listeners, predecessor: Link::new(stream) });
            }
            _ => return Err(io::Error::other("it did not hand over")),
        }
    }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;
    use crate::daemon::state_dir::StateDir;

    /// Runs `predecessor` on the connection of a successor, and gives what the successor got.
    async fn inherit(folder: &TempDir, predecessor: impl AsyncFnOnce(UnixStream)) -> io::Result<usize> {
        let listener = admin::listen(&folder.path().join(admin::SOCKET)).unwrap();
        let old = async {
            let (mut stream, _) = listener.accept().await.unwrap();
            admin::read_request(&mut stream).await.unwrap();
            predecessor(stream).await;
        };
        let new = async {
            let Inheritance { lock: _lock, listeners, mut predecessor } = take_over(folder.path().into()).await?;
            assert!(StateDir::is_in_use(folder.path()));
            predecessor.relieve().await;
            Ok(listeners.len())
        };
        tokio::join!(old, new).1
    }

    #[tokio::test(start_paused = true)]
    async fn more_listeners_than_fit_one_message_arrive_and_the_lock_goes_with_them() {
        let folder = TempDir::new().unwrap();
        let lock = StateDir::open(folder.path()).unwrap().try_lock().unwrap().unwrap();
        let listeners: Vec<_> = (0..=PER_MESSAGE).map(|_| File::open("/dev/null").unwrap().into()).collect();
        let inherited = inherit(&folder, async |stream| {
            let mut successor = Link::new(stream);
            successor.hand_over(lock, Ok(listeners)).await;
            assert_eq!([successor.hear().await, successor.hear().await], [true, false]);
        })
        .await;
        assert_eq!(inherited.unwrap(), PER_MESSAGE + 1);
        assert!(!StateDir::is_in_use(folder.path()), "the predecessor has kept a copy of the lock");
    }

    #[tokio::test(start_paused = true)]
    async fn a_handover_that_breaks_off_before_the_lock_gives_the_successor_nothing() {
        let (folder, listener) = (TempDir::new().unwrap(), File::open("/dev/null").unwrap());
        let inherited = inherit(&folder, async |stream| send(&stream, LISTENERS, &[listener.as_fd()]).await.unwrap());
        assert_eq!(inherited.await.unwrap_err().to_string(), "it did not hand over");
    }
}
