use std::collections::BTreeMap;

use portolan_common::cache::{Event, Index};
use portolan_common::model::{Kind, Object, ObjectRef};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::plan::Backend;
use crate::plan::testdata::{object, objects, seeded};

fn planned(view: &View) -> Plans {
    let mut planner = Planner::default();
    planner.update(view, view.services().map(|service| service.spec.key.clone()));
    planner.plans
}

#[derive(Clone, Debug)]
enum Step {
    Apply(Object),
    Delete(Object),
    /// A list that finds the objects of its kind changed: those that `kept` picks remain, and others have come.
    Relist {
        kind: Kind,
        kept: u32,
        new: Vec<Object>,
    },
    /// A list that breaks off.
    HalfList(Object),
    Commit,
}

fn step() -> impl Strategy<Value = Step> {
    let relist = (select(Kind::ALL.to_vec()), any::<u32>(), vec(object(), 0..4));
    prop_oneof![
        10 => object().prop_map(Step::Apply),
        3 => object().prop_map(Step::Delete),
        3 => relist.prop_map(|(kind, kept, new)| Step::Relist { kind, kept, new }),
        1 => object().prop_map(Step::HalfList),
        6 => Just(Step::Commit),
    ]
}

fn list(index: &mut Index, kind: Kind, cluster: &BTreeMap<ObjectRef, Object>) {
    index.handle(Event::ListStarted(kind));
    for object in cluster.values().filter(|object| object.id.kind == kind) {
        index.handle(Event::Listed(vec![object.clone()]));
    }
    index.handle(Event::ListFinished(kind));
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn any_order_of_events_gives_the_view_and_plans_of_the_final_objects(
        steps in vec(step(), 0..60),
        synced_after in 0..20usize,
    ) {
        let (mut index, mut planner) = (Index::default(), Planner::default());
        let (mut cluster, mut followed) = (BTreeMap::new(), Plans::default());
        let synced_after = synced_after.min(steps.len());
        for (number, step) in steps.into_iter().chain([Step::Commit]).enumerate() {
            if number == synced_after {
                Kind::ALL.into_iter().for_each(|kind| list(&mut index, kind, &cluster));
            }
            match step {
                Step::Apply(object) => {
                    cluster.insert(object.id.clone(), object.clone());
                    index.handle(Event::Apply(object));
                }
                Step::Delete(object) => {
                    cluster.remove(&object.id);
                    index.handle(Event::Delete(object.id));
                }
                Step::Relist { kind, mut kept, new } => {
                    cluster.retain(|id, _| {
                        kept = kept.rotate_left(1);
                        id.kind != kind || kept & 3 != 0
                    });
                    cluster.extend(new.into_iter().filter(|it| it.id.kind == kind).map(|it| (it.id.clone(), it)));
                    list(&mut index, kind, &cluster);
                }
                Step::HalfList(object) => {
                    index.handle(Event::ListStarted(object.id.kind));
                    index.handle(Event::Listed(vec![object]));
                }
                Step::Commit => {
                    let changed = index.commit(0).unwrap_or_default().services.into_iter().map(|(key, _)| key);
                    for Change { old, new } in planner.update(index.view(), changed) {
                        prop_assert_ne!(&old, &new);
                        let address = old.as_ref().or(new.as_ref()).unwrap().address;
                        prop_assert_eq!(followed.remove(&address), old);
                        followed.extend(new.map(|new| (address, new)));
                    }
                    let synced = index.view().is_synced();
                    prop_assert!(synced || number < synced_after);
                    let expected = if synced { cluster.values().cloned().collect() } else { View::default() };
                    prop_assert_eq!(index.view().service_count(), expected.service_count());
                    prop_assert!(!synced || *index.view() == expected);
                    prop_assert_eq!(planner.plans(), &planned(&expected));
                    prop_assert_eq!(planner.plans(), &followed);

                    let frontends: Vec<_> = followed.values().flat_map(|plan| &plan.frontends).collect();
                    let distinct: HashSet<_> = frontends.iter().map(|frontend| frontend.address).collect();
                    prop_assert_eq!(frontends.len(), distinct.len());
                }
            }
        }
    }
}

/// The one plan of a Service with both policies Local, on a node in zone `east`.
fn plan_for(endpoints: &str) -> Arc<Plan> {
    planned(&view_with(endpoints)).into_values().next().unwrap()
}

fn view_with(endpoints: &str) -> View {
    let yaml = format!(
        "{{kind: Node, metadata: {{name: node1, labels: {{topology.kubernetes.io/zone: east}}}}, \
           status: {{addresses: [{{type: InternalIP, address: 10.0.0.9}}]}}}}\n---\n\
         {{kind: Service, metadata: {{name: web}}, spec: {{clusterIP: 10.96.0.1, ports: [{{port: 80}}], \
           internalTrafficPolicy: Local}}}}\n---\n\
         {{kind: EndpointSlice, metadata: {{name: s, labels: {{kubernetes.io/service-name: web}}}}, addressType: IPv4, \
           ports: [{{port: 8080}}], endpoints: [{endpoints}]}}"
    );
    objects(&yaml).into_iter().collect()
}

fn last_bytes(list: &[Backend]) -> Vec<u8> {
    list.iter().map(|backend| backend.ip.to_string().rsplit('.').next().unwrap().parse().unwrap()).collect()
}

#[test]
fn backends_are_chosen_as_kube_proxy_chooses_them() {
    let (here, away) = ("nodeName: node1", "nodeName: node2");
    let leaving = "conditions: {ready: false, terminating: true}";
    let (unready, dead) =
        ("conditions: {ready: false}", "conditions: {ready: false, serving: false, terminating: true}");
    let (east, west) = ("hints: {forZones: [{name: east}]}", "hints: {forZones: [{name: west}]}");
    let (mine, theirs) =
        ("hints: {forNodes: [{name: node1}]}", "hints: {forNodes: [{name: node2}], forZones: [{name: east}]}");
    // The conditions of endpoints 1, 2 and so on; then the Cluster list, the Local list and those that drain.
    type Row<'a> = (&'a [[&'a str; 2]], [&'a [u8]; 3]);
    let table: [Row; 9] = [
        (&[[here, ""], [away, ""], [here, dead]], [&[1, 2], &[1], &[]]),
        (&[[here, leaving], [away, ""]], [&[2], &[1], &[]]),
        (&[[here, ""], [away, leaving]], [&[1], &[1], &[2]]),
        (&[[away, leaving], [here, dead]], [&[1], &[], &[]]),
        (&[[here, unready]], [&[], &[], &[1]]),
        (&[[away, east], [here, west], [away, unready]], [&[1], &[2], &[3]]),
        (&[[away, east], [away, ""]], [&[1, 2], &[], &[]]),
        (&[[away, west], [away, west]], [&[1, 2], &[], &[]]),
        (&[[away, mine], [away, theirs]], [&[1], &[], &[2]]),
    ];
    for (endpoints, expected) in table {
        let written =
            (1..).zip(endpoints).map(|(host, [node, more])| format!("{{addresses: [10.0.0.{host}], {node}, {more}}}"));
        let plan = plan_for(&written.collect::<Vec<_>>().join(", "));
        let found = [&plan.cluster, &plan.local, &plan.draining].map(|list| last_bytes(list));
        assert_eq!(found, expected, "{endpoints:?}");
    }
}

#[test]
fn our_own_dns_falls_back_to_other_nodes_before_this_one() {
    let at = |host: u8, more: &str| format!("{{addresses: [10.0.0.{host}], {more}}}");
    let (pod, daemon, away) = (at(1, "nodeName: node1"), at(9, "nodeName: node1"), at(2, "nodeName: node2"));
    let unready = at(2, "nodeName: node2, conditions: {ready: false, serving: false}");
    let hinted = |host: u8| at(host, &format!("nodeName: node{host}, hints: {{forNodes: [{{name: node{host}}}]}}"));
    // The endpoints; then the Cluster list, and those that drain.
    let table: [(&[&str], [&[u8]; 2]); 5] = [
        (&[&pod, &daemon, &away], [&[2], &[1, 9]]),
        (&[&hinted(1), &hinted(2)], [&[2], &[1]]),
        (&[&pod, &unready], [&[1], &[]]),
        (&[&pod, &daemon], [&[1], &[9]]),
        (&[&daemon], [&[9], &[]]),
    ];
    for (endpoints, expected) in table {
        let view = view_with(&endpoints.join(", "));
        let service = view.services().next().unwrap();
        let port = &service.spec.ports[0];
        let node = view.node().unwrap();
        let selection = Selection { port: port.clone(), family: Family::V4, zone: node.zone.clone() };
        let choice = topology::choose(&selection.among(service.slices.iter().map(|it| &**it)), node, false, true, None);
        assert_eq!([&choice.cluster, &choice.draining].map(|list| last_bytes(list)), expected, "{endpoints:?}");
    }
}

#[test]
fn a_reused_address_counts_as_the_new_pod() {
    let plan = plan_for(
        "{addresses: [10.0.0.1], nodeName: node1, conditions: {ready: false, terminating: true}}, \
         {addresses: [10.0.0.1], nodeName: node2}",
    );
    assert_eq!((plan.cluster.len(), plan.cluster[0].hairpin, plan.local.len()), (1, false, 0));
}

#[test]
fn a_cluster_ip_beats_an_external_address_and_then_the_older_service_wins() {
    let service = |name: &str, year: u32, cluster_ip: &str, external: &str| {
        format!(
            "{{kind: Service, metadata: {{name: {name}, creationTimestamp: '{year}-01-01T00:00:00Z'}}, \
               spec: {{clusterIP: {cluster_ip}, externalIPs: [{external}], ports: [{{port: 80}}]}}}}\n---\n"
        )
    };
    let yaml = service("b", 2020, "10.96.0.1", "10.96.0.2, 192.0.2.1") + &service("a", 2024, "10.96.0.2", "192.0.2.1");
    let owners: BTreeMap<_, _> = (planned(&objects(&yaml).into_iter().collect()).values())
        .flat_map(|plan| plan.frontends.iter().map(|it| (it.address.ip.to_string(), plan.service.name().to_owned())))
        .collect();
    let expected = [("10.96.0.1", "b"), ("10.96.0.2", "a"), ("192.0.2.1", "b")];
    assert_eq!(owners, expected.map(|(ip, name)| (ip.to_owned(), name.to_owned())).into());
}
