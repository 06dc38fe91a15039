//! Fills the cluster by writing to etcd while the API server is down, which takes seconds where the API takes minutes.

use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::Method;
use portolan_lab::Cluster;
use serde_json::{Value, json};

use super::objects::{self, NAMESPACES, Numbered};
use crate::api::{Api, Write};

/// etcd takes 128 operations in a transaction, and a Service has up to five objects.
const SERVICES_AT_ONCE: usize = 25;

pub fn add(cluster: &Cluster, numbers: Range<u32>) -> anyhow::Result<()> {
    if numbers.start == 0 {
        cluster.apply_all((0..NAMESPACES).map(|number| portolan_lab::namespace(&objects::namespace(number))));
    }
    cluster.api().stop();
    let etcd = Api::plain("http://127.0.0.1:2379")?;
    for chunk in numbers.collect::<Vec<_>>().chunks(SERVICES_AT_ONCE) {
        let puts: Vec<_> = chunk.iter().flat_map(|number| Numbered(*number).stored()).map(put).collect();
        etcd.write(&Write { method: Method::POST, path: "/v3/kv/txn".into(), body: json!({"success": puts}) })?;
    }
    cluster.api().restart();
    Ok(())
}

/// The API server reads JSON from etcd as well as its own encoding.
fn put(object: Value) -> Value {
    let [namespace, name] = ["namespace", "name"].map(|key| object["metadata"][key].as_str().unwrap_or_default());
    let key = match object["kind"].as_str() {
        Some("Service") => format!("/registry/services/specs/{namespace}/{name}"),
        Some("EndpointSlice") => format!("/registry/endpointslices/{namespace}/{name}"),
        _ => format!("/registry/ipaddresses/{name}"),
    };
    json!({"requestPut": {"key": BASE64_STANDARD.encode(key), "value": BASE64_STANDARD.encode(object.to_string())}})
}
