//! A Pod.

use serde::Serialize;
use serde_json::{Value, json};

use super::object;
use crate::Addresses;

#[derive(Clone, Debug, Serialize)]
pub struct PodObject(Value);

object!(PodObject);

impl PodObject {
    pub fn running(namespace: &str, name: &str, node: &str, Addresses { v4, v6 }: Addresses) -> Self {
        let containers = json!([{"name": "main", "image": "none"}]);
        Self(json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"namespace": namespace, "name": name},
            "spec": {"nodeName": node, "automountServiceAccountToken": false, "containers": containers},
            "status": {"phase": "Running", "podIP": v4, "podIPs": [{"ip": v4}, {"ip": v6}]},
        }))
    }
}
