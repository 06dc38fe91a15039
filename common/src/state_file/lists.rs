//! The part of the file that lets a daemon resume its watches: with it, the Services and slices are exact lists.

use std::collections::BTreeMap;
use std::io::BufRead;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::{Identity, StateError, read};
use crate::cache::{Checkpoint, SAVED_KINDS, SavedList};
use crate::model::{Body, Kind, Object, ObjectRef, ServiceKey};
use crate::source::decode::{Encoded, Scope, decode};

/// If etcd is restored from a backup, its versions start again from there, and in time pass the saved ones. Nothing
/// would show that they mean other things now. This is longer than a running daemon leaves its file alone.
const MAX_AGE: Duration = Duration::from_secs(15 * 60);

/// The file has only the fields that its writer read. Any change of the code that decides which makes the next
/// release list the objects, without anyone having to remember that.
const DECODER: u64 = fingerprint(&[
    include_bytes!("../model/key.rs"),
    include_bytes!("../source/decode/address.rs"),
    include_bytes!("../source/decode/mod.rs"),
    include_bytes!("../source/decode/service.rs"),
    include_bytes!("../source/decode/slice.rs"),
    include_bytes!("../source/protobuf.rs"),
    include_bytes!("objects.rs"),
]);

/// FNV-1a, at compile time.
const fn fingerprint(mut files: &[&[u8]]) -> u64 {
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    while let [file, others @ ..] = files {
        let mut at = 0;
        while at < file.len() {
            (hash, at) = ((hash ^ file[at] as u64).wrapping_mul(0x100_0000_01b3), at + 1);
        }
        files = others;
    }
    hash
}

/// A field of the header, which earlier releases pass over.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Lists {
    decoder: u64,
    pod_names: bool,
    /// By kind.
    kinds: BTreeMap<String, List>,
    /// The slices of these Services stand for Endpoints objects, and are in no list.
    from_endpoints: Vec<ServiceKey>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct List {
    version: u64,
    /// By object. What caused them is not in the file.
    problems: BTreeMap<Box<str>, Box<[String]>>,
}

impl Lists {
    pub fn of(Checkpoint { view, versions, problems, .. }: &Checkpoint, pod_names: bool) -> Option<Self> {
        let list = |(kind, version): (Kind, u64)| {
            let own = problems.iter().filter(|(id, _)| id.kind == kind);
            let problems = own.map(|(id, causes)| (id.name.clone(), causes.clone())).collect();
            (kind.name().to_owned(), List { version, problems })
        };
        let kinds = SAVED_KINDS.into_iter().zip((*versions)?).map(list).collect();
        let from_endpoints = view.services().filter(|it| it.from_endpoints).map(|it| it.spec.key.clone()).collect();
        Some(Self { decoder: DECODER, pod_names, kinds, from_endpoints })
    }
}

/// `None` if the file has no lists that this daemon would have read in the same way, or has only old ones.
pub(super) fn load(
    file: impl BufRead,
    identity: &Identity,
    now: u64,
    max_age: Duration,
    pod_names: bool,
) -> Result<Option<Vec<SavedList>>, StateError> {
    let mut objects = HashMap::<Kind, Vec<Object>>::default();
    let header = read(file, identity, now, max_age.min(MAX_AGE), |kind, json| {
        if SAVED_KINDS.contains(&kind) {
            let object = decode(kind, Encoded::Json(json), Scope::whole(&identity.owner.node)).object;
            objects.entry(kind).or_default().push(object);
        }
    })?;
    let lists = header.lists.and_then(|lists| serde_json::from_value::<Lists>(lists).ok());
    let Some(mut lists) = lists.filter(|lists| (lists.decoder, lists.pod_names) == (DECODER, pod_names)) else {
        return Ok(None);
    };
    let from_endpoints: HashSet<_> = lists.from_endpoints.iter().collect();
    let saved = |kind: Kind| {
        let List { version, mut problems } = lists.kinds.remove(kind.name())?;
        let mut objects = objects.remove(&kind).unwrap_or_default();
        objects.retain(|object| !matches!(&object.body, Body::Slice(slice) if from_endpoints.contains(&slice.service)));
        for object in &mut objects {
            object.problems = problems.remove(&object.id.name).unwrap_or_default();
        }
        let unused = |(name, problems)| Object { id: ObjectRef { kind, name }, body: Body::Unused, problems };
        objects.extend(problems.into_iter().map(unused));
        Some(SavedList { kind, version, objects })
    };
    Ok(SAVED_KINDS.into_iter().map(saved).collect())
}
