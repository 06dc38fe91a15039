//! What the kubelet and load balancers probe.

pub mod node;
pub mod probe;
pub mod services;

use hyper::StatusCode;

use crate::http::{self, Response};

fn verdict(healthy: bool, body: &serde_json::Value) -> Response {
    let status = if healthy { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    http::respond(status, "application/json", body.to_string())
}
