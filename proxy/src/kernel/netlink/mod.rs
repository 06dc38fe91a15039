//! A blocking netlink socket that stays open, for the threads that talk to the kernel.

mod netfilter;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NLM_F_ACK, NLM_F_ACK_TLVS, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST,
    NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkDeserializable, NetlinkHeader, NetlinkSerializable, NlasIterator,
    Parseable,
};
use nix::sys::socket::{getsockopt, setsockopt, sockopt};
use nix::sys::time::TimeVal;

pub(crate) use self::netfilter::{Attributes, RawNetfilter, netfilter_message};

const HEADER: usize = 16;
/// The kernel fills no message beyond 32 KiB.
const RECEIVE_BUFFER: usize = 64 << 10;
/// The kernel answers before `send` returns. This only keeps a bug from hanging the thread.
const REPLY_TIMEOUT_SECONDS: i64 = 10;
const NLMSGERR_ATTR_MSG: u16 = 1;

pub(crate) struct Netlink {
    socket: netlink_sys::Socket,
    port: u32,
    sequence: u32,
    buffer: Vec<u8>,
}

/// Messages that are sent together.
#[derive(Default)]
pub(crate) struct Outgoing {
    bytes: Vec<u8>,
    offsets: Vec<usize>,
}

/// The kernel's refusal of one message of an [`Outgoing`], or a failure of the socket.
pub(crate) struct Refusal {
    pub index: Option<usize>,
    pub cause: io::Error,
}

impl Outgoing {
    pub fn push(&mut self, message: &impl NetlinkSerializable, flags: u16) {
        let (start, length) = (self.bytes.len(), HEADER + message.buffer_len());
        self.bytes.resize(start + length.next_multiple_of(4), 0);
        let mut header = NetlinkBuffer::new(&mut self.bytes[start..]);
        header.set_length(length as u32);
        header.set_message_type(message.message_type());
        header.set_flags(flags | NLM_F_REQUEST);
        message.serialize(&mut self.bytes[start + HEADER..start + length]);
        self.offsets.push(start);
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    fn one(message: &impl NetlinkSerializable, flags: u16) -> Self {
        let mut outgoing = Self::default();
        outgoing.push(message, flags);
        outgoing
    }
}

impl Netlink {
    /// `protocol` is one of `netlink_sys::protocols`.
    pub fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = netlink_sys::Socket::new(protocol)?;
        let port = socket.bind_auto()?.port_number();
        // A refusal then carries the kernel's own words, and not a copy of the request.
        socket.set_cap_ack(true)?;
        socket.set_ext_ack(true)?;
        setsockopt(&socket, sockopt::ReceiveTimeout, &TimeVal::new(REPLY_TIMEOUT_SECONDS, 0))?;
        Ok(Self { socket, port, sequence: 0, buffer: vec![0; RECEIVE_BUFFER] })
    }

    /// What marks the kernel's notifications as caused by this socket.
    pub fn port(&self) -> u32 {
        self.port
    }

    /// Asks for room to send `bytes` at once, and says how much there is. A user namespace may not force it.
    pub fn reserve(&self, bytes: usize) -> io::Result<usize> {
        setsockopt(&self.socket, sockopt::SndBufForce, &bytes)
            .or_else(|_| setsockopt(&self.socket, sockopt::SndBuf, &bytes))?;
        Ok(getsockopt(&self.socket, sockopt::SndBuf)?.saturating_sub(HEADER * 2))
    }

    /// Sends one message, and waits for the kernel's verdict.
    pub fn request(&mut self, message: &impl NetlinkSerializable, flags: u16) -> io::Result<()> {
        self.send_all(Outgoing::one(message, flags)).map_err(|refusal| refusal.cause)
    }

    /// Sends messages that have no reply but a refusal, and gives the first of those.
    pub fn send_all(&mut self, outgoing: Outgoing) -> Result<(), Refusal> {
        let failure = |cause| Refusal { index: None, cause };
        let first = self.send(outgoing).map_err(failure)?;
        let mut refusal = None;
        // The kernel has handled them all by now, so an empty socket means that it took them.
        loop {
            match self.socket.recv(&mut &mut self.buffer[..], libc::MSG_DONTWAIT) {
                Ok(length) => {
                    for (header, payload) in messages(&self.buffer[..length]) {
                        if let (NLMSG_ERROR, Err(cause)) = (header.message_type, verdict(&header, payload)) {
                            let index = Some(header.sequence_number.wrapping_sub(first) as usize);
                            refusal.get_or_insert(Refusal { index, cause });
                        }
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return refusal.map_or(Ok(()), Err),
                // So many were refused that some refusals were lost. The first ones are still queued.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {}
                Err(error) => return Err(failure(error)),
            }
        }
    }

    /// Sends one message, and gives the one that answers it.
    pub fn get<R: NetlinkDeserializable>(&mut self, message: &impl NetlinkSerializable) -> io::Result<R> {
        let mut reply = None;
        self.exchange(Outgoing::one(message, NLM_F_ACK), |message| reply = Some(message))?;
        reply.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "the kernel sent no reply"))
    }

    /// Hands each message of a dump to `each` as it arrives, so that memory does not grow with the dump.
    /// Fails with `Interrupted`, after the last one, if the kernel's tables changed meanwhile.
    pub fn dump<R: NetlinkDeserializable>(
        &mut self,
        message: &impl NetlinkSerializable,
        each: impl FnMut(R),
    ) -> io::Result<()> {
        self.exchange(Outgoing::one(message, NLM_F_DUMP), each)
    }

    fn exchange<R: NetlinkDeserializable>(&mut self, outgoing: Outgoing, mut each: impl FnMut(R)) -> io::Result<()> {
        let sequence = self.send(outgoing)?;
        let mut outcome = Ok(());
        loop {
            let length = match self.socket.recv(&mut &mut self.buffer[..], 0) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                received => received?,
            };
            let replies = messages(&self.buffer[..length]).filter(|(header, _)| header.sequence_number == sequence);
            for (header, payload) in replies {
                if header.flags & NLM_F_DUMP_INTR != 0 {
                    outcome = Err(io::Error::new(io::ErrorKind::Interrupted, "it changed while it was being read"));
                }
                if matches!(header.message_type, NLMSG_ERROR | NLMSG_DONE) {
                    return verdict(&header, payload).and(outcome);
                }
                // The dump is read to its end even so, or the socket would refuse the next one.
                match R::deserialize(&header, payload) {
                    Ok(message) => each(message),
                    Err(error) => outcome = Err(io::Error::new(io::ErrorKind::InvalidData, error.to_string())),
                }
            }
        }
    }

    /// Gives the sequence number of the first message.
    fn send(&mut self, Outgoing { mut bytes, offsets }: Outgoing) -> io::Result<u32> {
        let first = self.sequence.wrapping_add(1);
        for offset in offsets {
            self.sequence = self.sequence.wrapping_add(1);
            NetlinkBuffer::new(&mut bytes[offset..]).set_sequence_number(self.sequence);
        }
        self.socket.send(&bytes, 0)?;
        Ok(first)
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// An attribute that holds another.
pub(crate) fn nested(kind: u16, inner: &impl Emitable) -> DefaultNla {
    let mut bytes = vec![0; inner.buffer_len()];
    inner.emit(&mut bytes);
    DefaultNla::new(kind | NLA_F_NESTED, bytes)
}

/// The headers and payloads in one datagram.
pub(crate) fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (NetlinkHeader, &[u8])> {
    std::iter::from_fn(move || {
        let header = NetlinkHeader::parse(&NetlinkBuffer::new_checked(&bytes).ok()?).ok()?;
        let length = header.length as usize;
        let payload = bytes.get(HEADER..length)?;
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((header, payload))
    })
}

/// Reads an acknowledgement, or the end of a dump. The error keeps its number, so that callers can match on it.
fn verdict(header: &NetlinkHeader, payload: &[u8]) -> io::Result<()> {
    let code = payload.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code));
    if code >= 0 {
        return Ok(());
    }
    let notes = payload.get(4 + HEADER..).filter(|_| header.flags & NLM_F_ACK_TLVS != 0).unwrap_or_default();
    for note in NlasIterator::new(notes).flatten().filter(|note| note.kind() == NLMSGERR_ATTR_MSG) {
        tracing::debug!("the kernel says: {:?}", String::from_utf8_lossy(note.value()).trim_end_matches('\0'));
    }
    Err(io::Error::from_raw_os_error(-code))
}
