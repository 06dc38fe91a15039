use super::*;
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
