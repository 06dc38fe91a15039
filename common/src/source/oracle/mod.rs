//! Holds our protobuf reader against `prost` and the JSON path. The tests and the fuzz target share it.

mod messages;
#[cfg(test)]
mod tests;

use serde::Serialize;

use super::api::frames;
use super::decode::{Decoded, Encoded, Scope, decode};
use super::protobuf::{self, Malformed, Stream, Value};
use crate::model::Kind;

const NODE: Scope<'static> = Scope { node_name: "node1", pod_names: true };

/// Takes the bytes as an object of each kind, as a list and as the body of a watch. Panics if a rule is broken.
pub fn check(bytes: &[u8]) {
    check_object::<messages::Service>(Kind::Service, bytes);
    check_object::<messages::EndpointSlice>(Kind::EndpointSlice, bytes);
    check_object::<messages::Endpoints>(Kind::Endpoints, bytes);

    let list = [protobuf::MAGIC, bytes].concat();
    let whole = read_list(&list, list.len());
    for piece in [1, 7] {
        assert_eq!(read_list(&list, piece), whole, "in pieces of {piece}");
    }

    let (mut body, mut left) = (bytes, bytes.len());
    while let Ok(Some(frame)) = frames::next(&mut body) {
        assert!(std::mem::replace(&mut left, body.len()) > body.len(), "an event took no bytes");
        decode(Kind::Service, frame.object, NODE);
    }
}

/// Gives whether the bytes themselves were compared, and not only what `prost` writes for them.
fn check_object<M: prost::Message + Default + Serialize>(kind: Kind, bytes: &[u8]) -> bool {
    let read = |object| {
        let Decoded { object, resource_version, triggered } = decode(kind, object, NODE);
        (object, resource_version, triggered)
    };
    let ours = read(Encoded::Protobuf(bytes));
    let Ok(message) = M::decode(bytes) else { return false };
    let Ok(json) = serde_json::to_string(&message) else { return false };
    let (expected, rewritten) = (read(Encoded::Json(&json)), message.encode_to_vec());
    assert_eq!(read(Encoded::Protobuf(&rewritten)), expected, "{json}");
    // `prost` passes over groups, which we refuse. Kubernetes has none.
    if ours.0.problems.iter().any(|problem| problem.ends_with(&Malformed::WrongType.to_string())) {
        return false;
    }
    assert_eq!(ours, expected, "{json}");
    true
}

/// A field's number, and its value as a number or as bytes.
type Field = (u64, Result<u64, Vec<u8>>);

/// The fields, and whether the list was whole.
fn read_list(list: &[u8], piece: usize) -> (Vec<Field>, Result<bool, Malformed>) {
    let (mut stream, mut unread, mut fields) = (Stream::default(), Vec::new(), Vec::new());
    let outcome = list.chunks(piece).try_for_each(|piece| {
        unread.extend(piece);
        stream.read(&mut unread, |number, value| {
            fields.push(match value {
                Value::Number(value) => (number, Ok(value)),
                Value::Bytes(value) => (number, Err(value.to_vec())),
            });
            Ok(())
        })
    });
    (fields, outcome.map(|()| stream.is_whole()))
}
