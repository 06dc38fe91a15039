//! The objects in one YAML or JSON text: several documents, lists, or the output of `kubectl get`.

use std::io;

use super::json::{self, Head};
use crate::model::{Kind, NetworkPolicy, Object, Policy, PolicyKind};
use crate::source::decode;
use crate::yaml;

/// Of lists within lists.
const MAX_NESTING: usize = 16;
/// In one object of a kind that we use. The largest EndpointSlice that an API server takes has about a tenth of it.
const MAX_VALUES: usize = 250_000;
/// Each costs a hundred times the `{}` that it can be written as.
const MAX_NAMELESS: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub enum ManifestError {
    #[error("{0}")]
    Read(#[from] std::io::Error),
    #[error("line {line}: {cause}")]
    Syntax { line: u64, cause: String },
    #[error("there is no kind {written:?}{}", nearest.map(|name| format!(". Did you mean `{name}`?")).unwrap_or_default())]
    Kind { written: String, nearest: Option<&'static str> },
}

#[derive(Clone, Debug, Default)]
pub struct Manifest {
    pub objects: Vec<Object>,
    pub network_policies: Vec<NetworkPolicy>,
    /// How many documents or items were not Kubernetes objects at all.
    pub strays: usize,
}

impl Manifest {
    /// Decodes the objects for the daemon on `node_name`. Kinds that it has no use for are passed over.
    pub fn parse(text: &str, node_name: &str) -> Result<Self, ManifestError> {
        Contents::parse(text, node_name).map(|contents| contents.manifest)
    }
}

#[derive(Clone, Default)]
pub(super) struct Contents {
    pub manifest: Manifest,
    /// Of every kind.
    pub policies: Vec<Policy>,
    nameless: usize,
}

/// The items of a `ServiceList` and its like do not repeat their kind and group, so the list lends them.
#[derive(Clone, Copy, Default)]
struct Lent<'a> {
    kind: Option<&'a str>,
    group: Option<&'a str>,
    nesting: usize,
}

impl Contents {
    pub fn parse(text: &str, node_name: &str) -> Result<Self, ManifestError> {
        // JSON is YAML too, but is read much faster as it is, and may be several objects in a row.
        if json::is_valid(text) {
            return Self::of_json(text, node_name);
        }
        let json = yaml::as_json(text)
            .map_err(|error| ManifestError::Syntax { line: error.line.unwrap_or(1), cause: error.cause })?;
        Self::of_json(&json, node_name)
    }

    fn of_json(text: &str, node_name: &str) -> Result<Self, ManifestError> {
        let mut contents = Self::default();
        json::documents(text).try_for_each(|document| contents.add(document, Lent::default(), node_name))?;
        Ok(contents)
    }

    fn add(&mut self, value: &str, lent: Lent<'_>, node_name: &str) -> Result<(), ManifestError> {
        let nesting = lent.nesting + 1;
        if nesting > MAX_NESTING {
            return Err(beyond_limit(format!("its lists are nested more than {MAX_NESTING} deep")));
        }
        if value == "null" {
            return Ok(());
        }
        if value.starts_with('[') {
            return json::items(value).try_for_each(|item| self.add(item, Lent { nesting, ..lent }, node_name));
        }
        let head = Head::of(value);
        let Some(kind) = head.kind.as_deref().or(lent.kind) else {
            self.manifest.strays += 1;
            return Ok(());
        };
        let group = head.api_version.as_deref().map_or(lent.group, |version| Some(version.split_once('/')?.0));
        let policy_kind = |kind: &str| {
            let is_in_group = |known: &PolicyKind| known.groups().contains(&group.unwrap_or("networking.k8s.io"));
            PolicyKind::ALL.into_iter().filter(is_in_group).find(|known| known.name() == kind)
        };
        // Other groups reuse our names: Knative has a Service, and Antrea a NetworkPolicy.
        let is_foreign = group.is_some_and(|group| !["discovery.k8s.io", "networking.k8s.io"].contains(&group));
        if is_foreign && policy_kind(kind.trim_end_matches("List")).is_none() {
            return Ok(());
        }
        if let Some(kind) = kind.strip_suffix("List") {
            let lent = Lent { kind: Some(kind).filter(|kind| !kind.is_empty()), group, nesting };
            head.items.map_or(Ok(()), |items| self.add(items, lent, node_name))?;
        } else if let Some(kind) = policy_kind(kind) {
            let json = for_decoding(kind.name(), value)?;
            let policy = decode::policy::decode(kind, &json).policy;
            self.count_if_nameless(&policy.name)?;
            self.policies.push(policy);
            if kind == PolicyKind::Kubernetes {
                self.manifest.network_policies.push(decode::policy::kubernetes::decode(&json));
            }
        } else if let Some(kind) = Kind::ALL.into_iter().find(|known| known.name() == kind) {
            let object =
                decode::decode(kind, decode::Encoded::Json(&for_decoding(kind.name(), value)?), node_name).object;
            self.count_if_nameless(&object.id.name)?;
            self.manifest.objects.push(object);
        } else {
            // Passing over a slip in one of our kinds would take its object away in silence.
            let is_near = |name: &&str| strsim::osa_distance(&name.to_lowercase(), &kind.to_lowercase()) <= 1;
            let nearest = Kind::ALL.into_iter().map(Kind::name).find(is_near);
            if nearest.is_some() || !kind.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
                return Err(ManifestError::Kind { written: kind.into(), nearest });
            }
        }
        Ok(())
    }

    fn count_if_nameless(&mut self, name: &str) -> Result<(), ManifestError> {
        self.nameless += usize::from(name.is_empty() || name.ends_with('/'));
        if self.nameless > MAX_NAMELESS {
            return Err(beyond_limit(format!("more than {MAX_NAMELESS} of its objects have no metadata.name")));
        }
        Ok(())
    }
}

/// Decoding takes many times the memory of the text, so the size of one object is limited.
fn for_decoding(kind: &str, object: &str) -> Result<String, ManifestError> {
    if json::count_values(object) > MAX_VALUES {
        return Err(beyond_limit(format!("one {kind} has more than the limit of {MAX_VALUES} values: split it")));
    }
    Ok(json::without_repeated_keys(object))
}

fn beyond_limit(cause: String) -> ManifestError {
    io::Error::new(io::ErrorKind::InvalidData, cause).into()
}
