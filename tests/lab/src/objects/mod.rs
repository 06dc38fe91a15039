//! Kubernetes objects as JSON. The builders fill in what the API server would, so that an object means the same in a
//! manifest folder. Wherever one is taken, a plain `json!` value will do too.

mod node;
mod pod;
mod service;
mod slice;

pub use node::NodeObject;
pub use pod::PodObject;
use serde_json::{Value, json};
pub use service::Service;
pub use slice::{Endpoint, EndpointSlice};

pub fn namespace(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
}

/// Gives a builder around a JSON value the methods that all objects share.
macro_rules! object {
    ($builder:ident) => {
        impl $builder {
            pub fn label(mut self, key: &str, value: &str) -> Self {
                self.0["metadata"]["labels"][key] = value.into();
                self
            }

            pub fn annotation(mut self, key: &str, value: &str) -> Self {
                self.0["metadata"]["annotations"][key] = value.into();
                self
            }

            /// Sets any field, named by a path such as `spec.ports.0.appProtocol`.
            pub fn set(mut self, path: &str, value: impl serde::Serialize) -> Self {
                *$crate::objects::field(&mut self.0, path) = serde_json::json!(value);
                self
            }

            pub fn json(&self) -> &serde_json::Value {
                &self.0
            }
        }
    };
}
use object;

fn field<'a>(object: &'a mut Value, path: &str) -> &'a mut Value {
    path.split('.').fold(object, |value, step| match step.parse::<usize>() {
        Ok(index) => &mut value[index],
        Err(_) => &mut value[step],
    })
}

/// Appends to the list at `path`, which need not exist yet.
fn push(object: &mut Value, path: &str, item: Value) {
    match field(object, path) {
        Value::Array(items) => items.push(item),
        absent => *absent = json!([item]),
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
