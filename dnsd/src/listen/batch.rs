//! Datagrams in batches, with `recvmmsg` and `sendmmsg`.
//!
//! nix's wrappers keep stale lengths in reused headers, and cannot give each reply its own source address. This is
//! sound because every pointer that the kernel gets is taken, just before the call, from a buffer that is
//! borrowed for the whole call and passed with its true length.
#![allow(unsafe_code)]

use std::io;
use std::mem::zeroed;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::os::fd::AsRawFd;

use libc::{c_int, cmsghdr, in_pktinfo, in6_pktinfo, iovec, mmsghdr, sockaddr_in, sockaddr_in6};
use nix::sys::socket::{setsockopt, sockopt};

use crate::wire::MAX_QUERY;

const BATCH: usize = 32;
/// One byte more shows that a query is too long.
const QUERY_ROOM: usize = MAX_QUERY + 1;
const REPLY_ROOM: usize = 4096;

/// Who sent a datagram and, on a wildcard socket, to which address. All of it is plain integers.
#[derive(Clone, Copy)]
pub struct Envelope {
    peer: Peer,
    peer_len: libc::socklen_t,
    control: Control,
    control_len: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
union Peer {
    v4: sockaddr_in,
    v6: sockaddr_in6,
}

/// One control message, as `CMSG_DATA` lays it out: on Linux the header's size is already aligned.
#[derive(Clone, Copy)]
#[repr(C)]
struct Control {
    _alignment: [usize; 0],
    header: cmsghdr,
    info: PacketInfo,
}

#[derive(Clone, Copy)]
#[repr(C)]
union PacketInfo {
    v4: in_pktinfo,
    v6: in6_pktinfo,
}

impl Envelope {
    pub fn peer(&self) -> SocketAddr {
        // SAFETY: the union was zeroed whole, and any bytes are valid for both members.
        let (v4, v6) = unsafe { (self.peer.v4, self.peer.v6) };
        if c_int::from(v4.sin_family) == libc::AF_INET {
            (Ipv4Addr::from(u32::from_be(v4.sin_addr.s_addr)), u16::from_be(v4.sin_port)).into()
        } else {
            (Ipv6Addr::from(v6.sin6_addr.s6_addr), u16::from_be(v6.sin6_port)).into()
        }
    }

    /// Sends one reply, apart from any batch.
    pub fn reply(mut self, socket: &UdpSocket, reply: &mut [u8]) -> bool {
        let mut vector = vector(reply);
        // SAFETY: the header points at `self`, `vector` and `reply`, which outlive the call.
        unsafe { libc::sendmsg(socket.as_raw_fd(), &self.header(&mut vector).msg_hdr, libc::MSG_DONTWAIT) >= 0 }
    }

    /// Makes the address that was asked the source of the reply, and leaves the way out to the routing table.
    fn turn_around(&mut self) {
        match (self.control_len, self.control.header.cmsg_level, self.control.header.cmsg_type) {
            (1.., libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                // SAFETY: the union was zeroed whole, and any bytes are valid for both members.
                let asked = unsafe { self.control.info.v4.ipi_addr };
                self.control.info.v4 = in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: asked, ipi_addr: asked };
            }
            (1.., libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => self.control.info.v6.ipi6_ifindex = 0,
            _ => self.control_len = 0,
        }
    }

    fn header(&mut self, vector: &mut iovec) -> mmsghdr {
        // SAFETY: the header holds only integers and raw pointers.
        let mut header: mmsghdr = unsafe { zeroed() };
        header.msg_hdr.msg_name = (&raw mut self.peer).cast();
        header.msg_hdr.msg_namelen = self.peer_len;
        header.msg_hdr.msg_control = (&raw mut self.control).cast();
        header.msg_hdr.msg_controllen = self.control_len as _;
        header.msg_hdr.msg_iov = vector;
        header.msg_hdr.msg_iovlen = 1;
        header
    }
}

fn vector(buffer: &mut [u8]) -> iovec {
    iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() }
}

/// Has the kernel say which address each datagram was sent to, if the socket has more than one.
pub fn report_destinations(socket: &UdpSocket) -> io::Result<()> {
    match socket.local_addr()? {
        local if !local.ip().is_unspecified() => {}
        SocketAddr::V4(_) => setsockopt(socket, sockopt::Ipv4PacketInfo, &true)?,
        SocketAddr::V6(_) => setsockopt(socket, sockopt::Ipv6RecvPacketInfo, &true)?,
    }
    Ok(())
}

pub struct Batch {
    envelopes: [Envelope; BATCH],
    vectors: [iovec; BATCH],
    headers: [mmsghdr; BATCH],
    queries: Vec<u8>,
    /// Replies lie end to end, so that little of this is ever touched.
    replies: Vec<u8>,
    /// For each reply, which datagram it answers and where it lies.
    queued: Vec<(usize, Range<usize>)>,
}

impl Batch {
    pub fn new() -> Self {
        // SAFETY: these hold only integers and raw pointers.
        let (envelopes, vectors, headers) = unsafe { zeroed() };
        let (queries, replies) = (vec![0; BATCH * QUERY_ROOM], vec![0; BATCH * REPLY_ROOM]);
        Self { envelopes, vectors, headers, queries, replies, queued: Vec::with_capacity(BATCH) }
    }

    /// Waits for one datagram, as long as the socket's timeout allows, and takes those behind it too.
    pub fn receive(&mut self, socket: &UdpSocket) -> io::Result<usize> {
        let places = self.envelopes.iter_mut().zip(&mut self.vectors).zip(&mut self.headers);
        for (((envelope, place), header), room) in places.zip(self.queries.chunks_exact_mut(QUERY_ROOM)) {
            (envelope.peer_len, envelope.control_len) = (size_of::<Peer>() as _, size_of::<Control>());
            *place = vector(room);
            *header = envelope.header(place);
        }
        let (headers, flags) = (self.headers.as_mut_ptr(), libc::MSG_WAITFORONE as _);
        // SAFETY: each header has just been pointed at buffers in `self`, with their lengths.
        let count = unsafe { libc::recvmmsg(socket.as_raw_fd(), headers, BATCH as _, flags, std::ptr::null_mut()) };
        let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
        for (envelope, header) in self.envelopes.iter_mut().zip(&self.headers).take(count) {
            envelope.peer_len = header.msg_hdr.msg_namelen.min(envelope.peer_len);
            envelope.control_len = envelope.control_len.min(header.msg_hdr.msg_controllen as _);
            envelope.turn_around();
        }
        Ok(count)
    }

    /// Lends a received datagram and room for its reply. `answer` gives the length of that, if it wrote one.
    pub fn answer(&mut self, index: usize, answer: impl FnOnce(&[u8], &Envelope, &mut [u8]) -> Option<usize>) {
        let query = &self.queries[index * QUERY_ROOM..][..QUERY_ROOM.min(self.headers[index].msg_len as usize)];
        let start = self.queued.last().map_or(0, |(_, last)| last.end);
        if let Some(len) = answer(query, &self.envelopes[index], &mut self.replies[start..start + REPLY_ROOM]) {
            self.queued.push((index, start..start + len));
        }
    }

    /// Sends the replies without waiting. One that fails is reported, and holds up no other. Gives their number.
    pub fn send(&mut self, socket: &UdpSocket, mut failed: impl FnMut()) -> usize {
        let count = self.queued.len();
        let (mut replies, mut envelopes) = (&mut self.replies[..], self.envelopes.iter_mut().enumerate());
        for (((index, range), place), header) in self.queued.drain(..).zip(&mut self.vectors).zip(&mut self.headers) {
            let reply = replies.split_off_mut(..range.len());
            let (Some(reply), Some((_, envelope))) = (reply, envelopes.find(|(at, _)| *at == index)) else { return 0 };
            *place = vector(reply);
            *header = envelope.header(place);
        }
        let mut sent = 0;
        while sent < count {
            let left = &mut self.headers[sent..count];
            // SAFETY: each of these headers has just been pointed at buffers in `self`, with their lengths.
            let done = unsafe {
                libc::sendmmsg(socket.as_raw_fd(), left.as_mut_ptr(), left.len() as _, libc::MSG_DONTWAIT as _)
            };
            if done <= 0 {
                failed();
            }
            sent += done.max(1) as usize;
        }
        count
    }
}
