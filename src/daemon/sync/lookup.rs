//! Answers to the questions that need the index, which only the reconciler has.

use std::sync::Arc;

use anyhow::Context;
use portolan_common::cache::{Index, View};
use portolan_common::model::{Body, Kind, ObjectRef, Service, ServiceKey};

/// Why an object is not served in full.
pub struct Problem {
    pub object: ObjectRef,
    pub cause: String,
}

pub fn problems(index: &Index, view: &View) -> Vec<Problem> {
    let odd = index
        .problems()
        .flat_map(|(id, causes)| causes.iter().map(|cause| Problem { object: id.clone(), cause: cause.clone() }));
    let sliceless = view.services().filter(|service| service.from_endpoints).map(|service| Problem {
        object: ObjectRef::of(Kind::Service, &service.spec.key),
        cause: "it has no EndpointSlice, and is served from its Endpoints".into(),
    });
    odd.chain(sliceless).collect()
}

/// The Service, with the problems of its object and of the slices that are, or look like, its own.
pub fn service(index: &Index, view: &View, key: &ServiceKey) -> anyhow::Result<(Arc<Service>, Vec<String>)> {
    let own = ObjectRef::of(Kind::Service, key);
    let related = |id: &ObjectRef| match index.body(id) {
        Some(Body::Slice(slice)) => slice.service == *key,
        _ => id.name == own.name || (id.kind == Kind::EndpointSlice && id.name.starts_with(&format!("{key}-"))),
    };
    let problems = index.problems().filter(|(id, _)| related(id));
    let problems: Vec<_> =
        problems.flat_map(|(id, causes)| causes.iter().map(move |cause| format!("{id}: {cause}"))).collect();
    anyhow::ensure!(view.is_synced(), "the cache is not synced yet: `portolan status` says what it waits for");
    let service = view.service(key).with_context(|| match problems.is_empty() {
        true => format!("there is no Service {key}"),
        false => problems.join("\n"),
    })?;
    Ok((service.clone(), problems))
}
