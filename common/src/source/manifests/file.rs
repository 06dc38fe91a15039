//! The objects in one YAML or JSON text: several documents, lists, or the output of `kubectl get`.

use serde_json::Value;

use crate::model::{Kind, NetworkPolicy, Object};
use crate::source::decode;
use crate::yaml;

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
        let mut manifest = Self::default();
        for document in documents(text)? {
            manifest.add(&document, None, node_name)?;
        }
        Ok(manifest)
    }

    /// The items of a `ServiceList` and its like do not repeat their kind, so the list lends it to them.
    fn add(&mut self, value: &Value, kind_of_list: Option<&str>, node_name: &str) -> Result<(), ManifestError> {
        if let Some(items) = value.as_array() {
            return items.iter().try_for_each(|item| self.add(item, kind_of_list, node_name));
        }
        let Some(kind) = value["kind"].as_str().or(kind_of_list) else {
            self.strays += usize::from(!value.is_null());
            return Ok(());
        };
        // Other groups reuse these names: Knative has a Service, and Calico a NetworkPolicy.
        let group = value["apiVersion"].as_str().and_then(|version| version.split_once('/'));
        if group.is_some_and(|(group, _)| !["discovery.k8s.io", "networking.k8s.io"].contains(&group)) {
            return Ok(());
        }
        if let Some(kind) = kind.strip_suffix("List") {
            self.add(&value["items"], Some(kind).filter(|kind| !kind.is_empty()), node_name)?;
        } else if kind == "NetworkPolicy" {
            self.network_policies.push(decode::policy::decode(&value.to_string()));
        } else if let Some(kind) = Kind::ALL.into_iter().find(|known| known.name() == kind) {
            self.objects.push(decode::decode(kind, decode::Encoded::Json(&value.to_string()), node_name).object);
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

fn documents(text: &str) -> Result<Vec<Value>, ManifestError> {
    // JSON is YAML too, but this is much faster, and takes several objects in a row.
    if let Ok(documents) = serde_json::Deserializer::from_str(text).into_iter().collect() {
        return Ok(documents);
    }
    // The size of the file bounds these. The limits on aliases, which can multiply it, stay.
    let budget = serde_saphyr::budget! {
        max_events: usize::MAX,
        max_nodes: usize::MAX,
        max_documents: usize::MAX,
        max_total_scalar_bytes: usize::MAX,
    };
    let options = serde_saphyr::options! { budget: budget, strict_booleans: true, with_snippet: false };
    yaml::documents(text, options)
        .map_err(|error| ManifestError::Syntax { line: error.line.unwrap_or(1), cause: error.cause })
}
