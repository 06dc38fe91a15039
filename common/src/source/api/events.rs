//! Writes Events, so that a problem shows in `kubectl describe`.

use std::time::{Duration, SystemTime};

use kube::api::PostParams;
use serde_json::{Value, json};

use super::pages::{Pages, within};
use super::{Api, ApiError};
use crate::model::{Kind, ObjectRef};
use crate::source::decode::Encoded;

const DEADLINE: Duration = Duration::from_secs(10);
/// The API server's limits, less room for what we add to a name.
const MAX_NOTE: usize = 1024;
const MAX_NAME: usize = 200;
const MAX_INSTANCE: usize = 128;

impl Api {
    /// A warning about `object`. Its name depends only on the object, the note and the hour, so that however many
    /// nodes see one problem, the cluster keeps one Event.
    pub async fn warn(&self, object: &ObjectRef, reason: &str, note: &str) -> Result<(), ApiError> {
        let (namespace, name) = object.name.split_once('/').map_or((None, &*object.name), |(a, b)| (Some(a), b));
        let server = self.servers.current();
        // `kubectl describe` finds Events by UID, which the cache does not keep. A Node's are found by its name.
        let uid = if object.kind == Kind::Node {
            name.into()
        } else {
            let mut pages = Pages::new(&server, &object.kind.path(namespace), Some(format!("metadata.name={name}")));
            let uid = |it: Encoded<'_>| Some(serde_json::from_str::<Value>(it.json()).ok()?["metadata"]["uid"].take());
            let Some(uid) = pages.next(uid).await?.into_iter().flatten().flatten().next() else { return Ok(()) };
            uid
        };
        let now = SystemTime::now();
        let hour = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs() / 3600;
        let digest = crc32fast::hash(format!("{object}: {note}").as_bytes());
        let stem = cut(name, MAX_NAME).trim_end_matches(['.', '-']);
        let event = json!({
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "metadata": {"name": format!("{stem}.{digest:08x}{hour:x}")},
            "regarding": {
                "apiVersion": object.kind.api_version(),
                "kind": object.kind.name(),
                "namespace": namespace,
                "name": name,
                "uid": uid,
            },
            "type": "Warning",
            "reason": reason,
            "action": "Serve",
            "note": cut(note, MAX_NOTE),
            "eventTime": humantime::format_rfc3339_micros(now).to_string(),
            "reportingController": "portolan",
            "reportingInstance": cut(&self.node_name, MAX_INSTANCE),
        });
        let path = format!("/apis/events.k8s.io/v1/namespaces/{}/events", namespace.unwrap_or("default"));
        let request = kube::core::Request::new(path).create(&PostParams::default(), event.to_string().into());
        match within(DEADLINE, server.send(request, false)).await {
            Ok(_) | Err(ApiError::Status { code: 409, .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}
