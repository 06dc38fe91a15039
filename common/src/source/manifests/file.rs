//! The objects in one YAML or JSON text: several documents, lists, or the output of `kubectl get`.

use std::sync::Arc;

use super::allowance::{Allowance, beyond_limit};
use super::json::{self, Head};
use crate::model::{Kind, NetworkPolicy, Object, Pod, Policy, PolicyKind, ServiceSpec, Slice};
use crate::source::decode::{self, Encoded, Scope, clusterset};
use crate::yaml;

/// Of lists within lists.
const MAX_NESTING: usize = 16;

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

#[derive(Default)]
pub(super) struct Contents {
    pub manifest: Manifest,
    /// Of every kind.
    pub policies: Vec<Policy>,
    pub pods: Vec<Arc<Pod>>,
    pub imports: Vec<Arc<ServiceSpec>>,
    pub imported_slices: Vec<Arc<Slice>>,
}

struct Reader<'a> {
    node_name: &'a str,
    allowance: Allowance,
    /// For Pods and ServiceImports. Few settings need them, so one beyond it is passed over and fails no file.
    spare_allowance: Allowance,
    contents: Contents,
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
        let reader = Reader {
            node_name,
            allowance: Allowance::of_file(text),
            spare_allowance: Allowance::of_file(text),
            contents: Self::default(),
        };
        // JSON is YAML too, but is read much faster as it is, and may be several objects in a row.
        if json::is_valid(text) {
            return reader.read(text);
        }
        let json = yaml::as_json(text)
            .map_err(|error| ManifestError::Syntax { line: error.line.unwrap_or(1), cause: error.cause })?;
        reader.read(&json)
    }
}

impl Reader<'_> {
    fn read(mut self, json: &str) -> Result<Contents, ManifestError> {
        json::documents(json).try_for_each(|document| self.add(document, Lent::default()))?;
        Ok(self.contents)
    }

    fn for_decoding(&mut self, kind: &str, object: &str) -> Result<String, ManifestError> {
        self.allowance.admit(kind, object)?;
        Ok(json::without_repeated_keys(object))
    }

    fn add(&mut self, value: &str, lent: Lent<'_>) -> Result<(), ManifestError> {
        let nesting = lent.nesting + 1;
        if nesting > MAX_NESTING {
            return Err(beyond_limit(format!("its lists are nested more than {MAX_NESTING} deep")).into());
        }
        if value == "null" {
            return Ok(());
        }
        if value.starts_with('[') {
            return json::items(value).try_for_each(|item| self.add(item, Lent { nesting, ..lent }));
        }
        let head = Head::of(value);
        let Some(kind) = head.kind.as_deref().or(lent.kind) else {
            self.contents.manifest.strays += 1;
            return Ok(());
        };
        let group = head.api_version.as_deref().map_or(lent.group, |version| Some(version.split_once('/')?.0));
        let policy_kind = |kind: &str| {
            let is_in_group = |known: &PolicyKind| known.groups().contains(&group.unwrap_or("networking.k8s.io"));
            PolicyKind::ALL.into_iter().filter(is_in_group).find(|known| known.name() == kind)
        };
        // Other groups reuse our names: Knative has a Service, and Antrea a NetworkPolicy.
        let is_foreign = group.is_some_and(|group| !["discovery.k8s.io", "networking.k8s.io"].contains(&group));
        let is_import = group == Some(clusterset::GROUP) && kind.trim_end_matches("List") == "ServiceImport";
        if is_foreign && !is_import && policy_kind(kind.trim_end_matches("List")).is_none() {
            return Ok(());
        }
        if let Some(kind) = kind.strip_suffix("List") {
            let lent = Lent { kind: Some(kind).filter(|kind| !kind.is_empty()), group, nesting };
            head.items.map_or(Ok(()), |items| self.add(items, lent))?;
        } else if is_import || kind == "Pod" {
            match self.spare_allowance.admit(kind, value).map(|()| json::without_repeated_keys(value)) {
                Ok(json) if is_import => self.contents.imports.extend(clusterset::import(&json).item),
                Ok(json) => self.contents.pods.extend(decode::pod::decode(&json, self.node_name).item),
                Err(error) => tracing::debug!("passing over a {kind}: {error}"),
            }
        } else if let Some(kind) = policy_kind(kind) {
            let json = self.for_decoding(kind.name(), value)?;
            self.contents.policies.push(decode::policy::decode(kind, &json).policy);
            if kind == PolicyKind::Kubernetes {
                self.contents.manifest.network_policies.push(decode::policy::kubernetes::decode(&json));
            }
        } else if let Some(kind) = Kind::ALL.into_iter().find(|known| known.name() == kind) {
            let json = self.for_decoding(kind.name(), value)?;
            if kind == Kind::EndpointSlice && json.contains(clusterset::IMPORT_LABEL) {
                self.contents.imported_slices.extend(clusterset::slice(&json).item);
            }
            let object = decode::decode(kind, Encoded::Json(&json), Scope::whole(self.node_name)).object;
            self.contents.manifest.objects.push(object);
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
}
