//! Datagrams in batches, with `recvmmsg` and `sendmmsg`.
//!
//! It is sound because every pointer that the kernel gets is taken, just before the call, from a buffer that is
//! borrowed for the whole call and passed with its true length.
#![allow(unsafe_code)]

use std::io;
use std::mem::zeroed;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;

use libc::{iovec, mmsghdr, sockaddr_in6};

/// The same as Portolan's, so that the echo is a fair ceiling for it.
pub const BATCH: usize = 32;
/// A longer datagram is cut to this.
const ROOM: usize = 2048;

pub struct Batch {
    bytes: Vec<u8>,
    lengths: [usize; BATCH],
    count: usize,
    /// Each is large enough for an address of either family.
    peers: [sockaddr_in6; BATCH],
    vectors: [iovec; BATCH],
    headers: [mmsghdr; BATCH],
}

impl Batch {
    pub fn new() -> Self {
        // SAFETY: these hold only integers and raw pointers.
        let (peers, vectors, headers) = unsafe { zeroed() };
        Self { bytes: vec![0; BATCH * ROOM], lengths: [0; BATCH], count: 0, peers, vectors, headers }
    }

    pub fn clear(&mut self) {
        self.count = 0;
    }

    /// Adds a datagram to send, and lends it for changes.
    pub fn push(&mut self, datagram: &[u8]) -> &mut [u8] {
        let room = &mut self.bytes[self.count * ROOM..][..ROOM][..datagram.len()];
        room.copy_from_slice(datagram);
        self.lengths[self.count] = datagram.len();
        self.count += 1;
        room
    }

    pub fn datagrams(&self) -> impl Iterator<Item = &[u8]> {
        self.bytes.chunks_exact(ROOM).zip(&self.lengths[..self.count]).map(|(room, length)| &room[..*length])
    }

    /// Lends each datagram with all its room, and its length. `edit` gives the new length.
    pub fn edit(&mut self, edit: impl Fn(&mut [u8], usize) -> usize) -> &mut Self {
        for (room, length) in self.bytes.chunks_exact_mut(ROOM).zip(&mut self.lengths[..self.count]) {
            *length = edit(room, *length).min(ROOM);
        }
        self
    }

    /// Takes what has arrived. On a blocking socket it waits for the first datagram.
    pub fn receive(&mut self, socket: &UdpSocket) -> io::Result<usize> {
        self.lengths = [ROOM; BATCH];
        self.aim(BATCH, true);
        self.count = 0;
        let (headers, flags) = (self.headers.as_mut_ptr(), libc::MSG_WAITFORONE as _);
        // SAFETY: each header has just been pointed at buffers in `self`, with their lengths.
        self.count =
            counted(unsafe { libc::recvmmsg(socket.as_raw_fd(), headers, BATCH as _, flags, std::ptr::null_mut()) })?;
        for (length, header) in self.lengths.iter_mut().zip(&self.headers[..self.count]) {
            *length = ROOM.min(header.msg_len as usize);
        }
        Ok(self.count)
    }

    /// Sends what was pushed, on a connected socket. Gives how many left.
    pub fn send(&mut self, socket: &UdpSocket) -> io::Result<usize> {
        self.transmit(socket, false)
    }

    /// Sends what was received back to where it came from.
    pub fn send_back(&mut self, socket: &UdpSocket) -> io::Result<usize> {
        self.transmit(socket, true)
    }

    fn transmit(&mut self, socket: &UdpSocket, addressed: bool) -> io::Result<usize> {
        self.aim(self.count, addressed);
        let (headers, flags) = (self.headers.as_mut_ptr(), libc::MSG_DONTWAIT as _);
        // SAFETY: the first `count` headers have just been pointed at buffers in `self`, with their lengths.
        counted(unsafe { libc::sendmmsg(socket.as_raw_fd(), headers, self.count as _, flags) })
    }

    fn aim(&mut self, count: usize, addressed: bool) {
        let rooms = self.bytes.chunks_exact_mut(ROOM).zip(self.lengths).zip(&mut self.peers);
        for (((room, length), peer), (vector, header)) in
            rooms.zip(self.vectors.iter_mut().zip(&mut self.headers)).take(count)
        {
            *vector = iovec { iov_base: room.as_mut_ptr().cast(), iov_len: length };
            (header.msg_hdr.msg_iov, header.msg_hdr.msg_iovlen) = (vector, 1);
            (header.msg_hdr.msg_name, header.msg_hdr.msg_namelen) = match addressed {
                true => (std::ptr::from_mut(peer).cast(), size_of::<sockaddr_in6>() as _),
                false => (std::ptr::null_mut(), 0),
            };
        }
    }
}

fn counted(outcome: libc::c_int) -> io::Result<usize> {
    usize::try_from(outcome).map_err(|_| io::Error::last_os_error())
}
