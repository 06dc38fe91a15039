//! Turns the kernel's counters, which only grow until they expire, into what has happened since they were last read.

use std::io;

use foldhash::HashMap;
use portolan_common::model::Family;

use super::layout::Layout;
use crate::kernel::netlink::Netlink;
use crate::kernel::nftables::element::Peer;
use crate::kernel::nftables::read;
use crate::kernel::nftables::sets::{MAX_EVIDENCE, Set};
use crate::kernel::nftables::tag::Tag;
use crate::plan::failover::{Counter, Evidence};

/// Tries come first, so that none is read without an answer that it has had.
const COUNTED: [(Set, Counter); 4] = [
    (Set::Tried, |counts| &mut counts.known_tries),
    (Set::TriedByOthers, |counts| &mut counts.other_tries),
    (Set::Refused, |counts| &mut counts.refusals),
    (Set::Answered, |counts| &mut counts.answers),
];
/// Expired elements take up room until the kernel collects them, and are not listed.
const NEARLY_FULL: usize = MAX_EVIDENCE as usize / 10 * 9;

/// Those of one family's table.
#[derive(Default)]
pub(super) struct Counters {
    /// The last value of each, and the reading that gave it.
    last: HashMap<(Set, Tag, Peer), (u64, u64)>,
    readings: u64,
    /// If so, a backend may seem silent only because its answers find no room.
    pub is_full: bool,
}

impl Counters {
    pub fn read(
        &mut self,
        netlink: &mut Netlink,
        family: Family,
        layout: &Layout,
        evidence: &mut Evidence,
    ) -> io::Result<()> {
        let sets: Vec<_> =
            COUNTED.iter().map(|(set, _)| read::counters(netlink, family, *set)).collect::<Result<_, _>>()?;
        self.is_full = sets.iter().any(|counters| counters.len() >= NEARLY_FULL);
        self.readings += 1;
        // What the first reading finds happened before this daemon's time.
        let is_news = self.readings > 1 && !self.is_full;
        for ((set, field), counters) in COUNTED.into_iter().zip(sets) {
            for (tag, peer, count) in counters.into_iter().flatten() {
                let before = self.last.insert((set, tag, peer), (count, self.readings)).map_or(0, |(count, _)| count);
                // It has expired meanwhile, and begun again.
                let more = count.checked_sub(before).unwrap_or(count);
                if let Some(address) = layout.address(tag).filter(|_| is_news && more > 0) {
                    *field(evidence.entry(address).or_default().entry(peer.into()).or_default()) += more;
                }
            }
        }
        // A listing can miss an element while the kernel resizes its set.
        self.last.retain(|_, (_, reading)| *reading + 1 >= self.readings);
        self.last.shrink_to(self.last.len() * 2);
        Ok(())
    }
}
