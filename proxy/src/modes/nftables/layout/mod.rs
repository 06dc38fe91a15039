//! Lays plans out as set elements, and works out the fewest edits that get the kernel there. It does no I/O.
//!
//! Tags, slots and member numbers are taken over from the elements that the kernel holds. So a restart and an
//! update are the same thing, and neither moves what is right already.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use portolan_common::model::{Protocol, TrafficPolicy};
use smallvec::SmallVec;

use crate::kernel::nftables::element::{Edit, Elements, Key, Peer, Value};
use crate::kernel::nftables::sets::{MAX_SIZE_CLASS, Set};
use crate::kernel::nftables::tag::Tag;
use crate::plan::{Address, Backend, FrontendKind, Plan, Refusals};

const MAX_BACKENDS: usize = 1 << MAX_SIZE_CLASS;
const LISTS: [TrafficPolicy; 2] = [TrafficPolicy::Cluster, TrafficPolicy::Local];

/// What a Service port loses to a limit of the layout.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Excess {
    #[error("{0} is left out: the limit is {limit} Service ports in each IP family", limit = Tag::MAX_PORTS)]
    Ports(Address),
    #[error("nftables uses only {MAX_BACKENDS} of the backends of {0}")]
    Backends(Address),
    #[error("clients can stick to only {limit} of the backends of {0}", limit = Tag::MEMBER)]
    Members(Address),
}

/// What one family's table holds.
#[derive(Default)]
pub(super) struct Layout {
    ports: HashMap<Address, Port>,
    tags: HashSet<Tag>,
    /// The ports that fail over.
    watched: HashMap<Tag, Address>,
    last_number: u32,
    /// How many ports want each shared key.
    shares: HashMap<Key, u32>,
}

struct Port {
    plan: Arc<Plan>,
    tag: Tag,
    /// For each list, the index of the backend in each slot.
    slots: [SmallVec<[u16; 8]>; 2],
    /// Sorted. Empty without affinity.
    members: Box<[(Peer, u16)]>,
}

impl Layout {
    /// Starts from what the kernel holds.
    pub fn from_kernel<'a>(held: Elements, plans: impl Iterator<Item = &'a Arc<Plan>>) -> (Self, Vec<Edit>) {
        let mut layout = Self::default();
        let edits = layout.reconcile(held, plans);
        (layout, edits)
    }

    /// Takes out the ports at the `old` addresses, and puts in the `new` plans.
    pub fn update<'a>(
        &mut self,
        old: impl Iterator<Item = Address>,
        new: impl Iterator<Item = &'a Arc<Plan>>,
    ) -> Vec<Edit> {
        let mut held = Elements::default();
        for port in old.filter_map(|address| self.ports.remove(&address)) {
            self.watched.remove(&port.tag);
            port.elements(|key, value| {
                held.insert(key, value);
                match self.shares.get_mut(&key) {
                    Some(count) if *count > 1 => *count -= 1,
                    Some(_) => drop(self.shares.remove(&key)),
                    None => {}
                }
            });
        }
        self.reconcile(held, new)
    }

    /// Whether any port wants this shared key.
    pub fn shares(&self, key: Key) -> bool {
        self.shares.contains_key(&key)
    }

    /// That of the port with this tag, if its backends' counts are of any use.
    pub fn address(&self, tag: Tag) -> Option<Address> {
        self.watched.get(&tag).copied()
    }

    /// For a plan that has been put in.
    pub fn excess(&self, plan: &Plan) -> Option<Excess> {
        let Some(port) = self.ports.get(&plan.address) else { return Some(Excess::Ports(plan.address)) };
        let has_number = |backend: &Backend| port.members.binary_search_by_key(&backend.into(), |it| it.0).is_ok();
        if plan.cluster.len().max(plan.local.len()) > MAX_BACKENDS {
            Some(Excess::Backends(plan.address))
        } else if plan.affinity.is_some() && !plan.cluster.iter().chain(&plan.local).all(has_number) {
            Some(Excess::Members(plan.address))
        } else {
            None
        }
    }

    fn reconcile<'a>(&mut self, mut held: Elements, plans: impl Iterator<Item = &'a Arc<Plan>>) -> Vec<Edit> {
        // A tag that is on its way out stays taken until it is gone, or packets could reach another Service.
        let mut unclaimed: HashSet<Tag> = held.iter().filter_map(|(key, value)| frontend_tag(key, value)).collect();
        self.tags.extend(&unclaimed);

        let mut edits = Vec::new();
        for plan in plans {
            let inherited = match held.get(&Key::Frontend(plan.address)) {
                Some(Value::Tag(tag)) if tag.0 & Tag::EXTERNAL == 0 => unclaimed.take(&tag.port()),
                _ => None,
            };
            let Some(tag) = inherited.or_else(|| self.new_tag()) else { continue };
            let port = Port::new(plan.clone(), tag, &held);
            port.elements(|key, value| {
                let shared_already = key.is_shared() && {
                    let count = self.shares.entry(key).or_default();
                    *count += 1;
                    *count > 1
                };
                match held.remove(&key) {
                    Some(old) if old != value => edits.push(Edit::Replace(key, value)),
                    None if !shared_already => edits.push(Edit::Add(key, value)),
                    _ => {}
                }
            });
            if plan.can_fail_over() {
                self.watched.insert(tag, plan.address);
            }
            self.ports.insert(plan.address, port);
        }
        edits.extend(held.into_keys().filter(|key| !self.shares(*key)).map(Edit::Delete));
        for tag in unclaimed {
            self.tags.remove(&tag);
        }
        edits.sort_unstable_by_key(Edit::order);
        edits
    }

    /// Goes round, so that the affinity entries of a deleted Service expire before its tag is used again.
    fn new_tag(&mut self) -> Option<Tag> {
        if self.tags.len() >= Tag::MAX_PORTS as usize {
            return None;
        }
        (0..Tag::MAX_PORTS).find_map(|_| {
            self.last_number = self.last_number % Tag::MAX_PORTS + 1;
            Some(Tag::of_port(self.last_number)).filter(|tag| self.tags.insert(*tag))
        })
    }
}

fn frontend_tag(key: &Key, value: &Value) -> Option<Tag> {
    match (key, value) {
        (Key::Frontend(_), Value::Tag(tag)) if tag.port().0 != 0 => Some(tag.port()),
        _ => None,
    }
}

impl Edit {
    /// Edits that do not fit one transaction may be cut anywhere in this order, and no packet goes astray: what a
    /// frontend leads to comes before it and goes after it. Intervals must not overlap, so old ones go first.
    fn order(&self) -> (u8, Key) {
        let phase = match (matches!(self, Self::Delete(_)), self.key()) {
            (false, Key::AffinityChain(_)) => 0,
            (true, Key::Range(..)) => 1,
            (false, Key::Frontend(_)) => 3,
            (false, Key::ClusterIp(_)) => 4,
            (false, _) => 2,
            (true, Key::Frontend(_)) => 5,
            (true, Key::AffinityChain(_)) => 7,
            (true, _) => 6,
        };
        (phase, self.key())
    }
}

impl Port {
    fn new(plan: Arc<Plan>, tag: Tag, held: &Elements) -> Self {
        let slots = LISTS.map(|policy| {
            let occupant = |slot| match held.get(&Key::Slot(tag.list(policy), plan.address.protocol, slot)) {
                Some(Value::Peer(peer)) => Some(*peer),
                _ => None,
            };
            fill_slots(list(&plan, policy), occupant)
        });
        let members = if plan.affinity.is_some() { number_members(&plan, tag, held) } else { Box::default() };
        Self { plan, tag, slots, members }
    }

    fn elements(&self, mut emit: impl FnMut(Key, Value)) {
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
        for (policy, slots) in LISTS.into_iter().zip(&self.slots) {
            let (backends, list_tag) = (list(plan, policy), tag.list(policy));
            if !backends.is_empty() {
                emit(Key::Size(backends.len().next_power_of_two().ilog2() as u8, list_tag), Value::None);
            } else if !plan.refuses() && plan.frontends.iter().any(|frontend| frontend.policy == policy) {
                emit(Key::Elsewhere(list_tag), Value::None);
            }
            for (slot, &index) in (0..=u16::MAX).zip(slots) {
                let backend = &backends[usize::from(index)];
                emit(Key::Slot(list_tag, protocol, slot), Value::Peer(backend.into()));
                if backend.hairpin {
                    emit(Key::Hairpin(backend.ip), Value::None);
                }
                if let Ok(at) = self.members.binary_search_by_key(&backend.into(), |(peer, _)| *peer) {
                    emit(Key::Member(list_tag.with(self.members[at].1.into()), protocol), Value::Peer(backend.into()));
                }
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

/// Leaves each backend in the slot that it has, if that slot remains, and puts the others in the gaps.
fn fill_slots(backends: &[Backend], occupant: impl Fn(u16) -> Option<Peer>) -> SmallVec<[u16; 8]> {
    let mut placed = vec![false; backends.len()];
    let keep = |slot| {
        let index = backends.binary_search_by_key(&occupant(slot)?, Peer::from).ok()?;
        (!std::mem::replace(&mut placed[index], true)).then_some(index as u16)
    };
    let kept: Vec<_> = (0..=u16::MAX).take(backends.len()).map(keep).collect();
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

#[cfg(test)]
mod tests;
