//! What must hold for any bytes in the state file's place. The tests and the fuzz target share it.

use std::time::Duration;

use super::{CHECKSUM, Header, Identity, lists, load_from, read, write};

/// Panics if a rule is broken. The checksum is put right first, so that changes reach the objects behind it.
/// Gives whether the file loaded then.
pub fn check(bytes: &[u8]) -> bool {
    let lines = || bytes.split(|byte| *byte == b'\n');
    let Some(header) = lines().next().and_then(|line| serde_json::from_slice::<Header>(line).ok()) else {
        let owner = super::Owner { node: "node1".into(), cluster: 0, boot: String::new() };
        assert!(load_from(bytes, &Identity::exactly(&owner), 0, Duration::MAX).is_err());
        return false;
    };
    let identity = Identity::exactly(&header.owner);
    let load = |bytes: &[u8]| load_from(bytes, &identity, header.current_at, Duration::ZERO).map(|(_, view)| view);

    let body = lines().take_while(|line| !line.starts_with(CHECKSUM.as_bytes()));
    let mut sealed: Vec<u8> = body.flat_map(|line| [line, b"\n"]).flatten().copied().collect();
    assert!(
        read(&sealed[..], &identity, 0, Duration::MAX, |_, _| {}).is_err(),
        "a file without its checksum was taken"
    );
    sealed.extend(format!("{CHECKSUM}{:08x}", crc32fast::hash(&sealed)).bytes());
    let _ = lists::load(&sealed[..], &identity, header.current_at, Duration::ZERO, true);
    let Ok(view) = load(&sealed) else { return false };

    let mut saved = Vec::new();
    write(&mut saved, &identity, &view.clone().into(), true, header.current_at).expect("a write to memory");
    let again = load(&saved).expect("what was saved loads");
    assert_eq!((again.node(), again.service_cidrs()), (view.node(), view.service_cidrs()));
    assert_eq!(again.service_count(), view.service_count());
    assert!(view.namespaces().all(|name| again.has_namespace(name)));
    for service in view.services() {
        let restored = again.service(&service.spec.key).expect("each Service comes back");
        assert_eq!(restored.spec, service.spec);
        assert!(restored.endpoints().eq(service.endpoints()), "{service:?} came back as {restored:?}");
        // Slices that stand for an Endpoints object are saved under other names.
        assert!(service.from_endpoints || restored.slices == service.slices, "{service:?} came back as {restored:?}");
    }
    true
}
