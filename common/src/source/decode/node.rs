//! Decodes this daemon's Node.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use super::{Metadata, Problems, Text, from_json, list, text};
use crate::model::{Body, Labels, Node};

const DELETION_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Wire<'a> {
    metadata: Metadata<'a>,
    spec: Option<Spec<'a>>,
    status: Option<Status<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Spec<'a> {
    #[serde(rename = "podCIDR")]
    pod_cidr: Option<Text<'a>>,
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Option<Vec<Text<'a>>>,
    taints: Option<Vec<Taint<'a>>>,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Taint<'a> {
    key: Option<Text<'a>>,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Status<'a> {
    addresses: Option<Vec<Address<'a>>>,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Address<'a> {
    r#type: Option<Text<'a>>,
    address: Option<Text<'a>>,
}

pub(super) fn decode<'a>(
    json: &'a str,
    node_name: &str,
    problems: &mut Problems,
) -> serde_json::Result<(Metadata<'a>, Body)> {
    let Wire { metadata, spec, status } = from_json(json)?;
    if metadata.name() != node_name {
        return Ok((metadata, Body::Unused));
    }
    let spec = spec.unwrap_or_default();
    let listed = status.and_then(|status| status.addresses);
    let mut addresses = Vec::new();
    for wanted in ["InternalIP", "ExternalIP"] {
        let of_type = list(&listed).iter().filter(|address| text(&address.r#type) == Some(wanted));
        addresses.extend(of_type.filter_map(|address| problems.address(wanted, text(&address.address)?)));
    }
    let node = Node {
        addresses,
        pod_cidrs: problems.ranges("podCIDR", spec.pod_cidrs.as_deref().unwrap_or(spec.pod_cidr.as_slice())),
        labels: labels(json),
        zone: metadata.labels.as_ref().and_then(|labels| text(&labels.zone)).map(Into::into),
        leaving: metadata.deletion_timestamp.is_some()
            || list(&spec.taints).iter().any(|taint| text(&taint.key) == Some(DELETION_TAINT)),
    };
    Ok((metadata, Body::Node(Arc::new(node))))
}

/// All of them, where [`Metadata`] keeps a few. In a manifest, a value such as `true` may lack its quotes.
pub(in crate::source) fn labels(json: &str) -> Labels {
    #[derive(Deserialize)]
    struct Object {
        metadata: Labelled,
    }
    #[derive(Deserialize)]
    struct Labelled {
        labels: BTreeMap<String, serde_json::Value>,
    }
    let written = serde_json::from_str::<Object>(json).map(|it| it.metadata.labels).unwrap_or_default();
    let values = written.into_iter().filter(|(_, value)| !value.is_null());
    values.map(|(label, value)| (label, value.as_str().map_or_else(|| value.to_string(), str::to_owned))).collect()
}
