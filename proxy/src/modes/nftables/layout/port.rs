//! The elements of one Service port, and which backend has which slot.

use std::sync::Arc;

use foldhash::HashSet;
use portolan_common::model::{Protocol, TrafficPolicy};
use portolan_common::sorted::{Difference, differences};
use smallvec::SmallVec;

use crate::kernel::nftables::element::{Elements, Key, Peer, Value};
use crate::kernel::nftables::sets::{MAX_SIZE_CLASS, Set};
use crate::kernel::nftables::tag::Tag;
use crate::plan::{Backend, FrontendKind, Plan, Refusals};

pub(super) const MAX_BACKENDS: usize = 1 << MAX_SIZE_CLASS;
const LISTS: [TrafficPolicy; 2] = [TrafficPolicy::Cluster, TrafficPolicy::Local];

pub(super) struct Port {
    plan: Arc<Plan>,
    pub tag: Tag,
    /// For each list, the index of the backend in each slot.
    slots: [SmallVec<[u16; 8]>; 2],
    /// Sorted. Empty without affinity.
    pub members: Box<[(Peer, u16)]>,
}

/// The slots whose elements are wanted.
pub(super) enum Slots {
    All,
    /// For each list. It need not have them.
    Only([Vec<u16>; 2]),
}

impl Port {
    pub fn new(plan: Arc<Plan>, tag: Tag, held: &Elements) -> Self {
        let slots = LISTS.map(|policy| {
            let backends = list(&plan, policy);
            let occupant = |slot| match held.get(&Key::Slot(tag.list(policy), plan.address.protocol, slot)) {
                Some(Value::Peer(peer)) => backends.binary_search_by_key(peer, Peer::from).ok(),
                _ => None,
            };
            fill_slots(backends.len(), occupant)
        });
        let members = if plan.affinity.is_some() { number_members(&plan, tag, held) } else { Box::default() };
        Self { plan, tag, slots, members }
    }

    /// This port with its `next` plan, and the slots in which the two differ. `None` with affinity, where a backend's
    /// number can change although its slot does not.
    pub fn successor(&self, next: &Arc<Plan>) -> Option<(Self, Slots)> {
        if self.plan.affinity.or(next.affinity).is_some() {
            return None;
        }
        let mut changed = [Vec::new(), Vec::new()];
        let slots = std::array::from_fn(|which| {
            let [old, new] = [&self.plan, next].map(|plan| list(plan, LISTS[which]));
            let (old_slots, moved) = (&self.slots[which], new_indices(old, new));
            let occupant = |slot: u16| moved[usize::from(*old_slots.get(usize::from(slot))?)];
            let slots = fill_slots(new.len(), |slot| occupant(slot).map(usize::from));
            let differs = |slot: &u16| occupant(*slot).is_none() || usize::from(*slot) >= new.len();
            changed[which] = (0..=u16::MAX).take(old.len().max(new.len())).filter(differs).collect();
            slots
        });
        Some((Self { plan: next.clone(), tag: self.tag, slots, members: Box::default() }, Slots::Only(changed)))
    }

    pub fn elements(&self, wanted: &Slots, mut emit: impl FnMut(Key, Value)) {
        let (plan, tag, protocol) = (&*self.plan, self.tag, self.plan.address.protocol);
        emit(Key::ClusterIp(plan.address.ip), Value::None);
        for frontend in &plan.frontends {
            let entry = (tag.list(frontend.policy))
                .with_if(frontend.kind != FrontendKind::ClusterIp, Tag::EXTERNAL)
                .with_if(
                    frontend.kind == FrontendKind::LoadBalancer && plan.source_ranges.is_some(),
                    Tag::SOURCE_RANGES,
                )
                .with_if(plan.affinity.is_some(), Tag::AFFINITY);
            emit(Key::Frontend(frontend.address), Value::Tag(entry));
        }
        for range in plan.source_ranges.iter().flatten() {
            emit(Key::Range(tag, *range), Value::None);
        }
        for (which, (policy, slots)) in LISTS.into_iter().zip(&self.slots).enumerate() {
            let (backends, list_tag) = (list(plan, policy), tag.list(policy));
            if !backends.is_empty() {
                emit(Key::Size(backends.len().next_power_of_two().ilog2() as u8, list_tag), Value::None);
            } else if !plan.refuses() && plan.frontends.iter().any(|frontend| frontend.policy == policy) {
                emit(Key::Elsewhere(list_tag), Value::None);
            }
            let emit_slot = |slot: u16| {
                let Some(&index) = slots.get(usize::from(slot)) else { return };
                let backend = &backends[usize::from(index)];
                emit(Key::Slot(list_tag, protocol, slot), Value::Peer(backend.into()));
                if backend.hairpin {
                    emit(Key::Hairpin(backend.ip), Value::None);
                }
                if let Ok(at) = self.members.binary_search_by_key(&backend.into(), |(peer, _)| *peer) {
                    emit(Key::Member(list_tag.with(self.members[at].1.into()), protocol), Value::Peer(backend.into()));
                }
            };
            match wanted {
                Slots::All => (0..=u16::MAX).take(slots.len()).for_each(emit_slot),
                Slots::Only(some) => some[which].iter().copied().for_each(emit_slot),
            }
        }
        self.failover_flags(|set, tag| emit(Key::Flag(set, tag), Value::None));
        if let Some(seconds) = plan.affinity {
            emit(Key::AffinityChain(seconds), Value::None);
            emit(Key::Timeout(tag), Value::AffinityChain(seconds));
            for &(peer, number) in &self.members {
                emit(Key::MemberNumber(tag, peer), Value::Tag(tag.with(number.into())));
            }
        }
    }

    /// The usual port has none. They are not bits of a frontend's value, since a packet can miss one that is replaced.
    fn failover_flags(&self, mut emit: impl FnMut(Set, Tag)) {
        let failover = &self.plan.failover;
        if !failover.is_on && self.plan.address.protocol != Protocol::Udp {
            emit(Set::NoFailover, self.tag);
        }
        if failover.is_suspected || (failover.is_on && self.plan.affinity.is_some()) {
            emit(Set::Suspected, self.tag);
        }
        let is_doubted = |Peer(ip, port): Peer| failover.doubted.binary_search(&(ip, port).into()).is_ok();
        for (_, number) in self.members.iter().filter(|(peer, _)| is_doubted(*peer)) {
            emit(Set::Doubted, self.tag.with((*number).into()));
        }
        for (policy, refusals) in LISTS.into_iter().zip(failover.refusals).filter(|_| failover.is_on) {
            if failover.has_spares && self.plan.backends(policy).len() == 1 {
                emit(Set::Spares, self.tag.list(policy));
            }
            match refusals {
                Refusals::RetriedWhileAnswering => {}
                Refusals::Retried => emit(Set::RefusalsRetried, self.tag.list(policy)),
                Refusals::PassedOn => emit(Set::RefusalsPassedOn, self.tag.list(policy)),
            }
        }
    }
}

fn list(plan: &Plan, policy: TrafficPolicy) -> &[Backend] {
    let backends = plan.backends(policy);
    &backends[..backends.len().min(MAX_BACKENDS)]
}

/// Where each backend of the `old` list is in the `new` one.
fn new_indices(old: &[Backend], new: &[Backend]) -> Vec<Option<u16>> {
    let (mut indices, mut next) = (Vec::with_capacity(old.len()), 0);
    let copy = |indices: &mut Vec<_>, next: &mut usize, count: usize| {
        indices.extend((*next..*next + count).map(|index| Some(index as u16)));
        *next += count;
    };
    for difference in differences(old, new) {
        match difference {
            Difference::Gone(index, _) => {
                let unchanged = index - indices.len();
                copy(&mut indices, &mut next, unchanged);
                indices.push(None);
            }
            Difference::New(index, _) => {
                let unchanged = index - next;
                copy(&mut indices, &mut next, unchanged);
                next += 1;
            }
        }
    }
    let unchanged = old.len() - indices.len();
    copy(&mut indices, &mut next, unchanged);
    indices
}

/// Leaves each backend in the slot that it has, if that slot remains, and puts the others in the gaps.
/// `occupant` gives the index of the backend that a slot has.
fn fill_slots(backends: usize, occupant: impl Fn(u16) -> Option<usize>) -> SmallVec<[u16; 8]> {
    let mut placed = vec![false; backends];
    let keep = |slot| {
        let index = occupant(slot)?;
        (!std::mem::replace(&mut placed[index], true)).then_some(index as u16)
    };
    let kept: Vec<_> = (0..=u16::MAX).take(backends).map(keep).collect();
    let mut rest = (0..=u16::MAX).zip(placed).filter(|(_, placed)| !placed).map(|(index, _)| index);
    kept.into_iter().filter_map(|kept| kept.or_else(|| rest.next())).collect()
}

/// Keeps each backend's number, since affinity entries hold it. Only the first [`Tag::MEMBER`] backends get one.
/// An ejected backend keeps its own, so that clients who stay away meanwhile are still its own afterwards.
fn number_members(plan: &Plan, tag: Tag, held: &Elements) -> Box<[(Peer, u16)]> {
    const LAST: u16 = Tag::MEMBER as u16;
    let listed = LISTS.iter().flat_map(|policy| list(plan, *policy));
    let mut peers: Vec<_> = listed.chain(&plan.failover.ejected).map(Peer::from).collect();
    peers.sort_unstable();
    peers.dedup();
    let mut taken = HashSet::default();
    let keep = |peer: &Peer| match held.get(&Key::MemberNumber(tag, *peer)) {
        Some(Value::Tag(old)) => {
            Some((old.0 & Tag::MEMBER) as u16).filter(|number| *number > 0 && taken.insert(*number))
        }
        _ => None,
    };
    let kept: Vec<_> = peers.iter().map(keep).collect();
    // A number that was just freed would hand all the clients of the old backend to the new one.
    let just_freed = |number: u16| {
        LISTS
            .iter()
            .any(|policy| held.contains_key(&Key::Member(tag.list(*policy).with(number.into()), plan.address.protocol)))
    };
    let highest = taken.iter().max().copied().unwrap_or(0);
    let mut free = (highest + 1..=LAST).chain(1..highest).filter(|it| !taken.contains(it) && !just_freed(*it));
    peers.into_iter().zip(kept).filter_map(|(peer, kept)| Some((peer, kept.or_else(|| free.next())?))).collect()
}
