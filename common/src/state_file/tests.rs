use super::*;
use crate::cache::{Event, Index};
use crate::source::Manifest;

const SAVED_AT: u64 = 1_700_000_000;
const DAY: Duration = Duration::from_secs(86_400);

fn owner() -> Owner {
    Owner { node: "node1".into(), cluster: 7, boot: "first".into() }
}

fn cluster() -> View {
    Manifest::parse(include_str!("cluster.yaml"), "node1").unwrap().objects.into_iter().collect()
}

fn load_bytes(bytes: &[u8], owner: &Owner, now: u64) -> Result<(Header, View), StateError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    load(file.path(), owner, now, DAY)
}

fn saved() -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    save(&path, &owner(), &cluster(), SAVED_AT).unwrap();
    fs::read(path).unwrap()
}

#[test]
fn a_view_comes_back_whole_from_today_and_from_version_1() {
    for bytes in [&saved()[..], include_bytes!("version-1.state")] {
        let (header, view) = load_bytes(bytes, &owner(), SAVED_AT).unwrap();
        assert_eq!(view, cluster());
        assert!(view.is_synced() && !view.is_live());
        assert_eq!(header.api_servers, ["192.0.2.1:6443".parse().unwrap()]);
    }
}

/// The daemon of release 55a787c wrote it, from a real API server.
#[test]
fn a_released_daemons_file_loses_no_line_on_its_way_through_a_view() {
    let released = include_str!("version-1-daemon.state");
    let header: Header = serde_json::from_str(released.lines().next().unwrap()).unwrap();
    let (_, view) = load_bytes(released.as_bytes(), &header.owner, header.current_at).unwrap();
    assert_eq!(view.service_count(), 5);

    let folder = tempfile::tempdir().unwrap();
    save(&folder.path().join("state"), &header.owner, &view, header.current_at).unwrap();
    let again = fs::read_to_string(folder.path().join("state")).unwrap();
    // The order of objects is free, and the checksum depends on it.
    let lines = |text: &str| text.lines().rev().skip(1).map(str::to_owned).collect::<std::collections::BTreeSet<_>>();
    assert_eq!(lines(&again), lines(released));
}

#[test]
fn after_a_reboot_the_endpoints_of_this_node_are_gone() {
    let (_, view) = load_bytes(&saved(), &Owner { boot: "second".into(), ..owner() }, SAVED_AT).unwrap();
    let left = view.service_named(b"shop", b"web").unwrap().endpoints().map(|it| it.address.to_string());
    assert_eq!(left.collect::<Vec<_>>(), ["10.244.2.2"]);
}

#[test]
fn any_changed_byte_or_lost_end_is_noticed() {
    let bytes = saved();
    for at in (0..bytes.len() - 1).step_by(7) {
        let mut changed = bytes.clone();
        changed[at] ^= 1;
        assert!(load_bytes(&changed, &owner(), SAVED_AT).is_err(), "byte {at}");
        assert!(load_bytes(&bytes[..at], &owner(), SAVED_AT).is_err(), "{at} bytes");
    }
}

#[test]
fn a_foreign_old_or_newer_file_is_refused_with_its_cause() {
    let cause = |bytes: &[u8], owner, now| load_bytes(bytes, &owner, now).unwrap_err().to_string();
    assert_eq!(cause(&saved(), Owner { node: "node2".into(), ..owner() }, SAVED_AT), "it was written for another node");
    assert_eq!(cause(&saved(), Owner { cluster: 8, ..owner() }, SAVED_AT), "it was written for another cluster");
    assert!(cause(&saved(), owner(), SAVED_AT + 2 * 86_400).starts_with("it is 2days old"));
    assert!(cause(b"{\"version\":2}\n", owner(), SAVED_AT).starts_with("it has format version 2"));
}

/// `a` and `r` have one key, as after a renewal. `b` and `c` each have their own.
fn trusting(names: &str) -> Identity {
    use rustls::pki_types::CertificateDer;
    use rustls::pki_types::pem::PemObject;
    let all: Vec<_> = CertificateDer::pem_slice_iter(include_bytes!("authorities.pem")).map(Result::unwrap).collect();
    let bundle = names.chars().map(|name| all["arbc".find(name).unwrap()].to_vec()).collect();
    Identity::new("node1".into(), "first".into(), Authorities::new(bundle))
}

#[test]
fn a_file_outlives_each_step_of_a_rotation_but_no_change_of_cluster() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    // The bundle then and now, and whether the file is kept: ours, and that of a release which knew no keys.
    for (then, now, expected) in [
        ("a", "a", [true, true]),
        ("a", "ab", [true, true]),
        ("ac", "bac", [true, true]),
        ("ab", "b", [true, false]),
        ("ab", "ba", [true, false]),
        ("a", "r", [true, false]),
        ("a", "b", [false, false]),
        ("ac", "bc", [false, false]),
        ("a", "", [false, false]),
    ] {
        let kept = [trusting(then), Identity::exactly(&trusting(then).owner)].map(|writer| {
            save_as(&path, &writer, &cluster(), SAVED_AT).unwrap();
            !matches!(load_as(&path, &trusting(now), SAVED_AT, DAY), Err(StateError::Foreign("cluster")))
        });
        assert_eq!(kept, expected, "from {then} to {now}");
    }
}

#[test]
fn a_save_that_is_overtaken_leaves_the_later_one_whole() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    let slow = replace(&path, |mut file| {
        file.write_all(b"begun ")?;
        save(&path, &owner(), &cluster(), SAVED_AT)?;
        file.write_all(b"and ended")
    });
    assert!(slow.unwrap_err().to_string().contains("overtaken"));
    assert_eq!(load(&path, &owner(), SAVED_AT, DAY).unwrap().1, cluster());
}

#[test]
fn a_file_that_loads_with_a_changed_byte_survives_another_save() {
    let bytes = include_bytes!("version-1.state");
    let loads = |at: &usize| {
        let mut changed = bytes.to_vec();
        changed[*at] ^= 1;
        oracle::check(&changed)
    };
    assert!((0..bytes.len()).step_by(11).filter(loads).count() > bytes.len() / 22);
}

/// With a slice that has no Service, one that cannot be used, a bad field, and a Service that has only Endpoints.
const ODD_OBJECTS: &str = "
---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, endpoints: [{addresses: [10.244.9.1]}],
 metadata: {namespace: shop, name: early, labels: {kubernetes.io/service-name: coming}}}
---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: FQDN,
 metadata: {namespace: shop, name: named, labels: {kubernetes.io/service-name: web}}}
---
{apiVersion: v1, kind: Service, metadata: {namespace: shop, name: legacy},
 spec: {clusterIP: 10.96.9.9, ports: [{port: 80}, {port: 70000}]}}
---
{apiVersion: v1, kind: Endpoints, metadata: {namespace: shop, name: legacy},
 subsets: [{addresses: [{ip: 10.244.9.2}], ports: [{port: 80}]}]}
";

fn watched_cluster() -> (Vec<Object>, Index) {
    let objects = Manifest::parse(&[include_str!("cluster.yaml"), ODD_OBJECTS].concat(), "node1").unwrap().objects;
    let mut index = Index::default();
    index.handle(Event::Listed(objects.clone()));
    Kind::ALL.into_iter().for_each(|kind| index.handle(Event::ListFinished(kind)));
    index.handle(Event::Reached(Kind::Service, 70));
    index.handle(Event::Reached(Kind::EndpointSlice, 80));
    index.commit(0);
    (objects, index)
}

fn lists_after(checkpoint: &Checkpoint, seconds: u64, pod_names: bool) -> Option<Vec<SavedList>> {
    let (folder, identity) = (tempfile::tempdir().unwrap(), Identity::exactly(&owner()));
    let path = folder.path().join("state");
    save_checkpoint(&path, &identity, checkpoint, true, SAVED_AT).unwrap();
    load_lists(&path, &identity, SAVED_AT + seconds, DAY, pod_names).ok()?
}

#[test]
fn the_saved_lists_are_what_the_source_gave_with_their_problems() {
    let (objects, index) = watched_cluster();
    assert!(index.view().service_named(b"shop", b"legacy").unwrap().from_endpoints);
    assert!(index.problems().count() >= 2);
    let lists = lists_after(&index.checkpoint(), 0, true).unwrap();
    let versions: Vec<_> = lists.iter().map(|list| (list.kind, list.version)).collect();
    assert_eq!(versions, [(Kind::Service, 70), (Kind::EndpointSlice, 80)]);
    for SavedList { kind, objects: mut saved, .. } in lists {
        let mut given: Vec<_> = objects.iter().filter(|object| object.id.kind == kind).cloned().collect();
        [&mut saved, &mut given].into_iter().for_each(|list| list.sort_by_key(|object| object.id.clone()));
        assert_eq!(saved, given);
    }
}

#[test]
fn no_watch_resumes_from_lists_that_are_old_incomplete_or_read_in_another_way() {
    let (objects, mut index) = watched_cluster();
    let checkpoint = index.checkpoint();
    assert_eq!([900, 901].map(|age| lists_after(&checkpoint, age, true).is_some()), [true, false]);
    assert!(lists_after(&checkpoint, 0, false).is_none());

    let mut bytes = Vec::new();
    write(&mut bytes, &Identity::exactly(&owner()), &checkpoint, true, SAVED_AT).unwrap();
    let text = String::from_utf8(bytes).unwrap();
    for (decoder, resumes) in [("\"decoder\":", true), ("\"decoder\":0,\"was\":", false), ("\"renamed\":", false)] {
        let body = text[..text.rfind(CHECKSUM).unwrap()].replace("\"decoder\":", decoder);
        let sealed = format!("{body}{CHECKSUM}{:08x}\n", crc32fast::hash(body.as_bytes()));
        let lists = lists::load(sealed.as_bytes(), &Identity::exactly(&owner()), SAVED_AT, DAY, true).unwrap();
        assert_eq!(lists.is_some(), resumes, "{decoder}");
    }

    // `web` keeps its backends in the view until its Endpoints have been read.
    index.handle(Event::EndpointsNarrowed(Vec::new()));
    let is_webs = |object: &&Object| matches!(&object.body, Body::Slice(slice) if slice.service.name() == "web");
    objects.iter().filter(is_webs).for_each(|slice| index.handle(Event::Delete(slice.id.clone())));
    index.commit(0);
    assert!(lists_after(&index.checkpoint(), 0, true).is_none());
}
