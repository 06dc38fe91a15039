//! Counts translated flows from conntrack's events. The kernel makes none while nobody listens.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use netlink_packet_core::NLM_F_CREATE;
use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};
use portolan_common::model::Protocol;

use super::flows::{FlowId, Flows, Translated};
use crate::kernel::netlink::{self, Attributes};
use crate::kernel::sysctl;
use crate::plan::traffic::{Path, Tally, Traffic};

/// Room for some 10,000 events. It takes memory only while they wait.
const BUFFER: usize = 8 << 20;
const DATAGRAM: usize = 8 << 10;
const GROUPS: [i32; 3] = [libc::NFNLGRP_CONNTRACK_NEW, libc::NFNLGRP_CONNTRACK_UPDATE, libc::NFNLGRP_CONNTRACK_DESTROY];
const DELETE: u16 = 2;
/// When a client repeats its SYN.
const ANSWER_TIME: Duration = Duration::from_secs(1);
/// Of those that wait for an answer, and of those whose bytes are followed.
const MAX_FLOWS: usize = 262_144;
/// So that a flood cannot keep a reading waiting.
const EVENTS_PER_TURN: usize = 20_000;

pub(crate) struct FlowEvents {
    socket: netlink_sys::Socket,
    flows: Flows,
    counts: Counts,
}

#[derive(Clone, Copy)]
enum Event {
    New,
    Update,
    Destroy,
}

#[derive(Default)]
struct Counts {
    tally: Tally,
    unanswered: HashMap<FlowId, (Path, Instant)>,
    /// The bytes that have been counted of each flow, and the last listing that had it.
    counted: HashMap<FlowId, ([u64; 2], u32)>,
    listings: u32,
}

impl FlowEvents {
    pub fn start() -> io::Result<Self> {
        if sysctl::read("net/netfilter/nf_conntrack_events").is_ok_and(|value| value == 0) {
            return Err(io::Error::other("the sysctl net.netfilter.nf_conntrack_events is 0"));
        }
        let mut socket = netlink_sys::Socket::new(NETLINK_NETFILTER)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        setsockopt(&socket, sockopt::RcvBufForce, &BUFFER)
            .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &BUFFER))?;
        let events = Self { socket, flows: Flows::open()?, counts: Counts::default() };
        events.subscribe()?;
        Ok(events)
    }

    pub fn kernel_counts_bytes() -> bool {
        sysctl::read("net/netfilter/nf_conntrack_acct").is_ok_and(|value| value != 0)
    }

    /// The kernel has one flag for "somebody listens", which the last listener of any network namespace clears as it
    /// leaves. Subscribing again sets it.
    fn subscribe(&self) -> io::Result<()> {
        GROUPS.into_iter().try_for_each(|group| self.socket.add_membership(group.cast_unsigned()))
    }

    /// Takes in the events of about that long.
    pub fn follow(&mut self, time: Duration) {
        /// Lets events gather, which costs less than waking for each.
        const PAUSE: Duration = Duration::from_millis(2);
        let (end, _) = (Instant::now() + time, self.subscribe());
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            let left = PollTimeout::try_from(left).unwrap_or(PollTimeout::ZERO);
            let _ = poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], left);
            if self.drain() {
                std::thread::sleep(PAUSE);
            }
        }
    }

    /// What has happened since the last call. `with_bytes` costs a listing of the whole table.
    pub fn take(&mut self, with_bytes: bool) -> io::Result<Tally> {
        if with_bytes {
            self.drain();
            self.flows.translated(|flow| self.counts.listed(&flow))?;
        }
        if self.drain() {
            self.counts.give_up_waiting(Instant::now());
        }
        self.counts.end_listing(with_bytes);
        Ok(std::mem::take(&mut self.counts.tally))
    }

    /// Says whether none is left.
    fn drain(&mut self) -> bool {
        let (mut datagram, now) = ([0; DATAGRAM], Instant::now());
        for _ in 0..EVENTS_PER_TURN {
            let length = match self.socket.recv(&mut &mut datagram[..], 0) {
                Ok(length) => length.min(DATAGRAM),
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                    self.counts.lose_track();
                    // Until the queue is empty, the kernel drops more and does not say so again.
                    while self.socket.recv(&mut &mut datagram[..], 0).is_ok() {}
                    return true;
                }
                Err(_) => return true,
            };
            for (header, payload) in netlink::messages(&datagram[..length]) {
                let event = match header.message_type & 0xff {
                    DELETE => Event::Destroy,
                    _ if header.flags & NLM_F_CREATE != 0 => Event::New,
                    _ => Event::Update,
                };
                Translated::decode(Attributes::of(payload)).inspect(|flow| self.counts.handle(event, flow, now));
            }
        }
        false
    }
}

impl Counts {
    fn handle(&mut self, event: Event, flow: &Translated, now: Instant) {
        match event {
            Event::New => {
                self.tally.add(flow.path, Traffic::CONNECTION);
                // Silence to UDP means nothing.
                if flow.path.frontend.protocol != Protocol::Udp
                    && !flow.is_answered
                    && self.unanswered.len() < MAX_FLOWS
                {
                    self.unanswered.insert(flow.id, (flow.path, now));
                }
            }
            Event::Update if flow.is_answered => drop(self.unanswered.remove(&flow.id)),
            Event::Update => {}
            Event::Destroy => {
                // A reset ends the flow before it is marked as answered.
                if self.unanswered.remove(&flow.id).is_some() && !flow.is_answered {
                    self.tally.add(flow.path, Traffic::FAILURE);
                }
                self.count_bytes(flow);
                self.counted.remove(&flow.id);
            }
        }
    }

    fn give_up_waiting(&mut self, now: Instant) {
        for (_, (path, _)) in self.unanswered.extract_if(|_, (_, since)| now >= *since + ANSWER_TIME) {
            self.tally.add(path, Traffic::FAILURE);
        }
        self.unanswered.shrink_to(2 * self.unanswered.len());
    }

    /// An answer may be among the events that were lost.
    fn lose_track(&mut self) {
        self.unanswered.clear();
        self.tally.is_partial = true;
    }

    fn listed(&mut self, flow: &Translated) {
        self.count_bytes(flow);
        if let Some(bytes) = flow.bytes.filter(|_| self.has_room_for(flow)) {
            self.counted.insert(flow.id, (bytes, self.listings));
        }
    }

    /// What the first listing finds was sent before anybody looked.
    fn count_bytes(&mut self, flow: &Translated) {
        let Some(bytes) = flow.bytes.filter(|_| self.listings > 0) else { return };
        let before = self.counted.get(&flow.id).map_or([0; 2], |(bytes, _)| *bytes);
        match self.has_room_for(flow) {
            true => self.tally.add(flow.path, Traffic::bytes([0, 1].map(|way| bytes[way].saturating_sub(before[way])))),
            false => self.tally.is_partial = true,
        }
    }

    fn has_room_for(&self, flow: &Translated) -> bool {
        self.counted.len() < MAX_FLOWS || self.counted.contains_key(&flow.id)
    }

    /// A listing can miss a flow while the table changes, so one is forgotten when it has missed two.
    fn end_listing(&mut self, was_made: bool) {
        self.counted.retain(|_, (_, listing)| was_made && *listing + 1 >= self.listings);
        self.counted.shrink_to(2 * self.counted.len());
        self.listings = if was_made { self.listings + 1 } else { 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Address;

    fn flow(number: u16, protocol: Protocol, is_answered: bool, sent: u64) -> Translated {
        let frontend = Address { ip: [10, 96, 0, 1].into(), protocol, port: 80 };
        let path = Path { frontend, backend: Some(([10, 244, 0, 1], 80).into()) };
        Translated { id: FlowId(0, number), path, is_answered, bytes: Some([sent, 0]) }
    }

    fn total(counts: &mut Counts) -> (u64, u64, u64) {
        let mut sum = Traffic::default();
        std::mem::take(&mut counts.tally).paths.into_values().for_each(|traffic| sum += traffic);
        (sum.connections, sum.failures, sum.bytes_sent)
    }

    #[test]
    fn a_refusal_and_a_second_of_silence_are_one_failure_each() {
        let (mut counts, start) = (Counts::default(), Instant::now());
        (1..=3).for_each(|number| counts.handle(Event::New, &flow(number, Protocol::Tcp, false, 0), start));
        counts.handle(Event::New, &flow(4, Protocol::Udp, false, 0), start);
        counts.handle(Event::Update, &flow(1, Protocol::Tcp, true, 0), start);
        counts.handle(Event::Destroy, &flow(2, Protocol::Tcp, false, 0), start);
        counts.give_up_waiting(start + ANSWER_TIME / 2);
        assert_eq!(total(&mut counts), (4, 1, 0));
        counts.give_up_waiting(start + ANSWER_TIME);
        counts.handle(Event::Destroy, &flow(3, Protocol::Tcp, false, 0), start);
        assert_eq!(total(&mut counts), (0, 1, 0));
    }

    #[test]
    fn lost_events_are_no_failures() {
        let (mut counts, start) = (Counts::default(), Instant::now());
        counts.handle(Event::New, &flow(1, Protocol::Tcp, false, 0), start);
        counts.lose_track();
        counts.give_up_waiting(start + ANSWER_TIME);
        assert!(counts.tally.is_partial);
        assert_eq!(total(&mut counts), (1, 0, 0));
    }

    #[test]
    fn each_byte_is_counted_once_from_the_first_listing_on() {
        let (mut counts, at) = (Counts::default(), |sent| flow(1, Protocol::Tcp, true, sent));
        for (listed, expected) in [(Some(500), 0), (Some(520), 20), (None, 0), (Some(523), 3)] {
            listed.inspect(|sent| counts.listed(&at(*sent)));
            counts.end_listing(true);
            assert_eq!(total(&mut counts).2, expected);
        }
        counts.handle(Event::Destroy, &at(530), Instant::now());
        assert_eq!((total(&mut counts).2, counts.counted.len()), (7, 0));
    }
}
