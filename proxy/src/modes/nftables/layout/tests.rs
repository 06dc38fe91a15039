use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use portolan_common::cache::{Event, Index};
use portolan_common::model::{Family, Kind, Protocol, ServiceKey, TrafficPolicy};
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::kernel::nftables::element::Peer;
use crate::plan::planner::Planner;
use crate::plan::testdata::{object, seeded};
use crate::plan::{Frontend, FrontendKind};

/// Edits as the kernel does: it refuses to add what it has, and to delete what it lacks.
fn perform(kernel: &mut Elements, edit: Edit) {
    match edit {
        Edit::Add(key, value) => assert_eq!(kernel.insert(key, value), None, "{edit:?}"),
        Edit::Replace(key, value) => assert!(kernel.insert(key, value).is_some(), "{edit:?}"),
        Edit::Delete(key) => assert!(kernel.remove(&key).is_some(), "{edit:?}"),
    }
}

/// The backends that the rules would draw from for this frontend.
fn reached(kernel: &Elements, frontend: Address) -> Option<BTreeSet<Peer>> {
    let Value::Tag(tag) = kernel.get(&Key::Frontend(frontend))? else { panic!("a frontend without a tag") };
    let list = Tag(tag.0 & Tag::LIST);
    let slots = (0..).map_while(|slot| match kernel.get(&Key::Slot(list, frontend.protocol, slot))? {
        Value::Peer(peer) => Some(*peer),
        _ => None,
    });
    Some(slots.collect())
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn edits_lead_to_the_plans_and_never_leave_a_served_frontend_empty(
        batches in vec(vec((object(), proptest::bool::weighted(0.8)), 1..6), 1..12),
    ) {
        let (mut index, mut planner) = (Index::default(), Planner::default());
        let (mut layout, mut kernel) = (Layout::default(), Elements::default());
        Kind::ALL.into_iter().for_each(|kind| index.handle(Event::ListFinished(kind)));
        for batch in batches {
            for (object, apply) in batch {
                index.handle(if apply { Event::Apply(object) } else { Event::Delete(object.id) });
            }
            let changed = index.commit(0).unwrap_or_default().services.into_iter().map(|(key, _)| key);
            let changes = planner.update(index.view(), changed);
            let old = changes.iter().filter_map(|change| change.old.as_ref()).map(|plan| plan.address);
            let edits = layout.update(old, changes.iter().filter_map(|change| change.new.as_ref()));

            let wanted = planner.plans().values().flat_map(|plan| {
                plan.frontends.iter().map(|it| (it, plan.backends(it.policy).iter().map(Peer::from).collect()))
            });
            let wanted: Vec<(&Frontend, BTreeSet<_>)> = wanted.collect();
            // Those whose list is in use before and after. A list that falls out of use may empty a moment early.
            let served: Vec<_> = (wanted.iter())
                .filter(|(it, peers)| !peers.is_empty() && reached(&kernel, it.address).is_some_and(|old| !old.is_empty()))
                .map(|(frontend, _)| frontend.address)
                .collect();
            for edit in edits {
                perform(&mut kernel, edit);
                for address in &served {
                    prop_assert!(reached(&kernel, *address).is_some_and(|peers| !peers.is_empty()), "after {edit:?}");
                }
            }
            for (frontend, peers) in &wanted {
                prop_assert_eq!(reached(&kernel, frontend.address), Some(peers.clone()));
            }

            // Nothing is left over, and a restart would write nothing.
            let (_, from_nothing) = Layout::from_kernel(Elements::default(), planner.plans().values());
            prop_assert_eq!(kernel.len(), from_nothing.len());
            prop_assert_eq!(Layout::from_kernel(kernel.clone(), planner.plans().values()).1, vec![]);
            for (key, value) in &kernel {
                let Some(set) = key.set() else { continue };
                let (bytes, end) = key.encode();
                prop_assert!(Family::ALL.iter().any(|it| Key::decode(set, *it, &bytes, end.as_deref()) == Some(*key)));
                if let Some(bytes) = value.encode() {
                    let family = if bytes.len() > 8 { Family::V6 } else { Family::V4 };
                    prop_assert_eq!(Value::decode(family, &bytes), Some(*value));
                }
            }
        }
    }
}

fn plan(hosts: impl IntoIterator<Item = u32>, affinity: Option<u32>) -> Arc<Plan> {
    let address = Address { ip: Ipv4Addr::new(10, 96, 0, 1).into(), protocol: Protocol::Tcp, port: 80 };
    let backend = |host| Backend { ip: Ipv4Addr::from(0x0af4_0000 + host).into(), port: 8080, hairpin: false };
    Arc::new(Plan {
        service: ServiceKey::parse("shop/web").unwrap(),
        address,
        frontends: [Frontend { kind: FrontendKind::ClusterIp, address, policy: TrafficPolicy::Cluster }].into(),
        cluster: hosts.into_iter().map(backend).collect(),
        local: Box::default(),
        draining: Box::default(),
        source_ranges: None,
        affinity,
        scheduler: None,
        failover: Default::default(),
    })
}

fn edits_between(old: &Arc<Plan>, new: &Arc<Plan>) -> Vec<Edit> {
    let (mut layout, _) = Layout::from_kernel(Elements::default(), [old].into_iter());
    layout.update([old.address].into_iter(), [new].into_iter())
}

#[test]
fn one_backend_of_thousands_costs_an_edit_or_two() {
    let old = plan(1..=5000, None);
    assert!(matches!(edits_between(&old, &plan(0..=5000, None))[..], [Edit::Add(..)]));
    assert!(matches!(edits_between(&old, &plan(2..=5001, None))[..], [Edit::Replace(..)]));
    assert!(matches!(edits_between(&old, &plan(2..=5000, None))[..], [Edit::Replace(..), Edit::Delete(_)]));
}

#[test]
fn a_new_backend_does_not_inherit_the_clients_of_the_one_that_it_replaces() {
    let edits = edits_between(&plan([1, 2, 3], Some(60)), &plan([1, 2, 4], Some(60)));
    let members: Vec<_> = edits.into_iter().filter(|edit| matches!(edit.key(), Key::Member(..))).collect();
    assert!(matches!(members[..], [Edit::Add(..), Edit::Delete(_)]), "{members:?}");
}

#[test]
fn what_is_past_a_limit_is_told() {
    let excess = |plan: Arc<Plan>| Layout::from_kernel(Elements::default(), [&plan].into_iter()).0.excess(&plan);
    let address = plan([], None).address;
    assert_eq!(excess(plan(0..65_536, None)), None);
    assert_eq!(excess(plan(0..65_537, None)), Some(Excess::Backends(address)));
    assert_eq!(excess(plan(0..8191, Some(60))), None);
    assert_eq!(excess(plan(0..8192, Some(60))), Some(Excess::Members(address)));

    let mut full = Layout { tags: (1..=Tag::MAX_PORTS).map(Tag::of_port).collect(), ..Layout::default() };
    assert_eq!(full.update([].into_iter(), [&plan([1], None)].into_iter()), []);
    assert_eq!(full.excess(&plan([1], None)), Some(Excess::Ports(address)));
}

#[test]
fn a_repair_edits_only_the_given_keys_that_are_wrong() {
    let (layout, edits) = Layout::from_kernel(Elements::default(), [&plan([1, 2, 3], None)].into_iter());
    let slots = edits.iter().filter_map(|edit| match edit {
        Edit::Add(key @ Key::Slot(..), value) => Some((*key, *value)),
        _ => None,
    });
    let [(lost, first), (changed, second), (right, third)] = slots.collect::<Vec<_>>()[..] else { panic!() };
    let [added, added_and_deleted] = [8, 9].map(|last| Key::ClusterIp(Ipv4Addr::new(10, 96, 0, last).into()));
    let found = [
        (lost, None),
        (changed, Some(third)),
        (right, Some(third)),
        (added, Some(Value::None)),
        (added_and_deleted, None),
    ];
    let expected = [Edit::Add(lost, first), Edit::Replace(changed, second), Edit::Delete(added)];
    assert_eq!(layout.repair(found.into_iter().collect()), expected);
}
