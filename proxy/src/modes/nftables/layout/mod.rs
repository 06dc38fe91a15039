//! Lays plans out as set elements, and works out the fewest edits that get the kernel there. It does no I/O.
//!
//! Tags, slots and member numbers are taken over from the elements that the kernel holds. So a restart and an
//! update are the same thing, and neither moves what is right already.

mod port;

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use self::port::{MAX_BACKENDS, Port, Slots};
use crate::kernel::nftables::element::{Edit, Elements, Key, Value};
use crate::kernel::nftables::tag::Tag;
use crate::plan::{Address, Backend, Plan};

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

impl Layout {
    /// Starts from what the kernel holds.
    pub fn from_kernel<'a>(held: Elements, plans: impl Iterator<Item = &'a Arc<Plan>>) -> (Self, Vec<Edit>) {
        let mut layout = Self::default();
        let edits = layout.reconcile(held, plans, HashMap::default());
        (layout, edits)
    }

    /// Takes out the ports at the `old` addresses, and puts in the `new` plans.
    pub fn update<'a>(
        &mut self,
        old: impl Iterator<Item = Address>,
        new: impl Iterator<Item = &'a Arc<Plan>>,
    ) -> Vec<Edit> {
        let new: Vec<_> = new.collect();
        let by_address: HashMap<_, _> = new.iter().map(|plan| (plan.address, *plan)).collect();
        let (mut held, mut successors) = (Elements::default(), HashMap::default());
        for (address, port) in old.filter_map(|address| self.ports.remove_entry(&address)) {
            self.watched.remove(&port.tag);
            let successor = by_address.get(&address).and_then(|plan| port.successor(plan));
            port.elements(successor.as_ref().map_or(&Slots::All, |(_, changed)| changed), |key, value| {
                held.insert(key, value);
                match self.shares.get_mut(&key) {
                    Some(count) if *count > 1 => *count -= 1,
                    Some(_) => drop(self.shares.remove(&key)),
                    None => {}
                }
            });
            successors.extend(successor.map(|successor| (address, successor)));
        }
        self.reconcile(held, new.into_iter(), successors)
    }

    /// The edits that put some keys right, given what the kernel has for them.
    pub fn repair(&self, mut found: HashMap<Key, Option<Value>>) -> Vec<Edit> {
        let mut edits = Vec::new();
        for port in self.ports.values() {
            port.elements(&Slots::All, |key, value| match found.remove(&key) {
                Some(None) => edits.push(Edit::Add(key, value)),
                Some(Some(other)) if other != value => edits.push(Edit::Replace(key, value)),
                _ => {}
            });
        }
        edits.extend(found.into_iter().filter_map(|(key, value)| value.map(|_| Edit::Delete(key))));
        edits.sort_unstable_by_key(Edit::order);
        edits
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

    /// Of a port that is among the `successors`, only the changed slots are in `held`.
    fn reconcile<'a>(
        &mut self,
        mut held: Elements,
        plans: impl Iterator<Item = &'a Arc<Plan>>,
        mut successors: HashMap<Address, (Port, Slots)>,
    ) -> Vec<Edit> {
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
            let anew = || (Port::new(plan.clone(), tag, &held), Slots::All);
            let (port, slots) = successors.remove(&plan.address).unwrap_or_else(anew);
            port.elements(&slots, |key, value| {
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

#[cfg(test)]
mod tests;
