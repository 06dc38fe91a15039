//! Passes the leader's lock and the listeners from a daemon to its successor, over the control socket.
//!
//! Each message is one byte with descriptors attached. The lock comes last, so that a handover which breaks off
//! leaves it with the predecessor, or with nobody. The successor sends one byte once it serves.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

use crate::admin::{self, Request};

const LISTENERS: u8 = b'l';
const LOCK: u8 = b'k';
const SERVING: u8 = b's';
/// The kernel takes 253 in a message.
const PER_MESSAGE: usize = 200;
const SPACE: usize = rustix::cmsg_space!(ScmRights(PER_MESSAGE));

pub struct Inheritance {
    pub lock: File,
    pub listeners: Vec<OwnedFd>,
    pub predecessor: Predecessor,
}

pub struct Predecessor(UnixStream);

impl Predecessor {
    /// Until now it has gone on answering. If it has ended, there is nobody to tell.
    pub async fn relieve(mut self) {
        let _ = self.0.write_all(&[SERVING]).await;
    }
}

pub async fn take_over(state_dir: &Path) -> io::Result<Inheritance> {
    let stream = admin::connect(state_dir, &Request::TakeOver)?;
    stream.set_nonblocking(true)?;
    let (stream, mut listeners) = (UnixStream::from_std(stream)?, Vec::new());
    loop {
        let (kind, mut descriptors) = stream.async_io(Interest::READABLE, || receive(stream.as_fd())).await?;
        match (kind, descriptors.pop()) {
            (LISTENERS, last) => listeners.extend(descriptors.into_iter().chain(last)),
            (LOCK, Some(lock)) => {
                return Ok(Inheritance { lock: lock.into(), listeners, predecessor: Predecessor(stream) });
            }
            _ => return Err(io::Error::other("it did not hand over")),
        }
    }
}

/// Returns once the successor serves, or with an error if it ends before that.
pub async fn hand_over(mut successor: UnixStream, lock: File, listeners: &[OwnedFd]) -> io::Result<()> {
    let listeners: Vec<_> = listeners.iter().map(AsFd::as_fd).collect();
    let last = [lock.as_fd()];
    for (kind, descriptors) in listeners.chunks(PER_MESSAGE).map(|some| (LISTENERS, some)).chain([(LOCK, &last[..])]) {
        successor.async_io(Interest::WRITABLE, || send(successor.as_fd(), kind, descriptors)).await?;
    }
    drop(lock);
    successor.read_u8().await.map(drop)
}

fn send(socket: BorrowedFd<'_>, kind: u8, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(descriptors));
    rustix::net::sendmsg(socket, &[IoSlice::new(&[kind])], &mut attached, SendFlags::NOSIGNAL)?;
    Ok(())
}

fn receive(socket: BorrowedFd<'_>) -> io::Result<(u8, Vec<OwnedFd>)> {
    let (mut kind, mut space) = ([0], [MaybeUninit::uninit(); SPACE]);
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let received =
        rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut kind)], &mut attached, RecvFlags::CMSG_CLOEXEC)?;
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(io::Error::other("its listeners do not fit within our file limit"));
    }
    let descriptors = attached.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
        _ => None,
    });
    Ok((kind[0], descriptors.flatten().collect()))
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
            let Inheritance { lock: _lock, listeners, predecessor } = take_over(folder.path()).await?;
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
        let inherited = inherit(&folder, async |stream| hand_over(stream, lock, &listeners).await.unwrap()).await;
        assert_eq!(inherited.unwrap(), PER_MESSAGE + 1);
        assert!(!StateDir::is_in_use(folder.path()), "the predecessor has kept a copy of the lock");
    }

    #[tokio::test(start_paused = true)]
    async fn a_handover_that_breaks_off_before_the_lock_gives_the_successor_nothing() {
        let (folder, listener) = (TempDir::new().unwrap(), File::open("/dev/null").unwrap());
        let inherited = inherit(&folder, async |stream| send(stream.as_fd(), LISTENERS, &[listener.as_fd()]).unwrap());
        assert_eq!(inherited.await.unwrap_err().to_string(), "it did not hand over");
    }
}
