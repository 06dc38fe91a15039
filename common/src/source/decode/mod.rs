//! Decodes Kubernetes objects into the model. A bad field costs only that field, and a bad object only that object.

mod address;
pub(super) mod clusterset;
mod endpoints;
pub(super) mod node;
pub(super) mod pod;
pub(super) mod policy;
mod service;
mod slice;

use std::borrow::Cow;
use std::fmt;
use std::time::SystemTime;

use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;

use super::protobuf::{Decode, Malformed, Value, message};
use crate::model::{Body, Kind, Object, ObjectRef, Protocol};

/// An object's problems beyond this many are not listed.
const MAX_PROBLEMS: usize = 8;

/// An object as it arrived.
#[derive(Clone, Copy)]
pub(crate) enum Encoded<'a> {
    Json(&'a str),
    /// Only of the kinds for which [`reads_protobuf`] holds.
    Protobuf(&'a [u8]),
}

impl<'a> Encoded<'a> {
    /// For a list that was not asked for in protobuf.
    pub fn json(self) -> &'a str {
        if let Self::Json(json) = self { json } else { "" }
    }

    fn decode<T: Deserialize<'a> + Decode<'a>>(self) -> serde_json::Result<T> {
        match self {
            Self::Json(json) => from_json(json),
            Self::Protobuf(bytes) => T::decode(bytes).map_err(serde::de::Error::custom),
        }
    }
}

/// These are nearly all that a daemon reads, and JSON costs the API server several times as much to write.
pub(crate) fn reads_protobuf(kind: Kind) -> bool {
    matches!(kind, Kind::Service | Kind::EndpointSlice | Kind::Endpoints | Kind::Namespace)
}

/// A string that is borrowed from the object unless it has escapes.
#[derive(Default, Deserialize)]
#[serde(transparent)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Decode<'a> for Text<'a> {
    fn merge(&mut self, value: Value<'a>) -> Result<(), Malformed> {
        self.0.merge(value)
    }
}

/// A missing, null or empty string all mean the same to Kubernetes.
fn text<'a>(field: &'a Option<Text<'_>>) -> Option<&'a str> {
    field.as_ref().map(|text| &*text.0).filter(|text| !text.is_empty())
}

/// In seconds since 1970. `None` if it is missing or unreadable.
fn timestamp(field: &Option<Text<'_>>) -> Option<i64> {
    text(field)?.parse().ok().map(Timestamp::as_second)
}

/// An API server insists on the quotes around `"false"`. Nothing does in a folder of manifests.
fn text_or_boolean<'de: 'a, 'a, D: serde::Deserializer<'de>>(from: D) -> Result<Option<Text<'a>>, D::Error> {
    Ok(match serde_json::Value::deserialize(from)? {
        serde_json::Value::Null => None,
        serde_json::Value::String(text) => Some(Text(text.into())),
        other => Some(Text(other.to_string().into())),
    })
}

fn list<T>(field: &Option<Vec<T>>) -> &[T] {
    field.as_deref().unwrap_or_default()
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Metadata<'a> {
    name: Option<Text<'a>>,
    namespace: Option<Text<'a>>,
    resource_version: Option<Text<'a>>,
    creation_timestamp: Option<Text<'a>>,
    deletion_timestamp: Option<Text<'a>>,
    labels: Option<Labels<'a>>,
    annotations: Option<Annotations<'a>>,
    /// The creation time, as protobuf has it.
    #[serde(skip)]
    created: Time,
}

#[derive(Default)]
struct Time {
    seconds: i64,
}

/// Of a map, in protobuf.
#[derive(Default)]
struct Entry<'a> {
    key: &'a [u8],
    value: &'a [u8],
}

message! {
    Metadata<'a> { 1 => name, 3 => namespace, 6 => resource_version, 8 => created, 11 => labels, 12 => annotations }
    Time { 1 => seconds }
    Entry<'a> { 1 => key, 2 => value }
}

/// A struct that keeps some keys of a map.
macro_rules! map {
    ($name:ident { $($(#[$option:meta])* $key:literal => $field:ident,)* }) => {
        #[derive(Default, Deserialize)]
        #[serde(bound(deserialize = "'de: 'a"))]
        struct $name<'a> {
            $($(#[$option])* #[serde(rename = $key)] $field: Option<Text<'a>>,)*
        }

        impl<'a> Decode<'a> for $name<'a> {
            fn merge(&mut self, entry: Value<'a>) -> Result<(), Malformed> {
                let Entry { key, value } = Entry::decode(entry.bytes()?)?;
                $(if key == $key.as_bytes() {
                    self.$field.merge(Value::Bytes(value))?;
                })*
                Ok(())
            }
        }
    };
}

map!(Labels {
    "k8s-app" => app,
    "kubernetes.io/service-name" => service_name,
    "multicluster.kubernetes.io/service-name" => import_name,
    "multicluster.kubernetes.io/source-cluster" => source_cluster,
    "service.kubernetes.io/service-proxy-name" => proxy_name,
    "topology.kubernetes.io/zone" => zone,
});

map!(Annotations {
    #[serde(default, deserialize_with = "text_or_boolean")]
    "portolan/failover" => failover,
    "portolan/ipvs-scheduler" => scheduler,
    "endpoints.kubernetes.io/last-change-trigger-time" => triggered,
});

impl Metadata<'_> {
    fn name(&self) -> &str {
        text(&self.name).unwrap_or_default()
    }

    fn namespace(&self) -> &str {
        text(&self.namespace).unwrap_or("default")
    }

    fn id(&self, kind: Kind) -> ObjectRef {
        let name = match kind {
            Kind::Service | Kind::EndpointSlice | Kind::Endpoints => [self.namespace(), self.name()].join("/").into(),
            Kind::Namespace | Kind::Node | Kind::ServiceCidr => self.name().into(),
        };
        ObjectRef { kind, name }
    }
}

/// Why parts of one object are left out. Text from the object goes in with `{:?}`, which escapes it.
#[derive(Default)]
struct Problems(Vec<String>);

impl Problems {
    fn note(&mut self, problem: fmt::Arguments<'_>) {
        if self.0.len() < MAX_PROBLEMS {
            self.0.push(problem.to_string());
        }
    }

    /// The protocol and number of a port, if both can be served.
    fn port(&mut self, protocol: &Option<Text<'_>>, number: i64) -> Option<(Protocol, u16)> {
        let name = text(protocol).unwrap_or("TCP");
        let protocol = Protocol::ALL.into_iter().find(|protocol| protocol.name() == name);
        if protocol.is_none() {
            self.note(format_args!("port {number} is left out: its protocol {name:?} is not TCP, UDP or SCTP"));
        }
        protocol.zip(self.port_number("port", number))
    }

    fn port_number(&mut self, field: &str, number: i64) -> Option<u16> {
        let port = u16::try_from(number).ok().filter(|port| *port != 0);
        if port.is_none() {
            self.note(format_args!("{field} {number} is left out: it is not between 1 and 65535"));
        }
        port
    }
}

/// A decoded object, and the resource version that it had.
pub(crate) struct Decoded {
    pub object: Object,
    pub resource_version: String,
    /// When the pod or Service changed that made a controller write it.
    pub triggered: Option<SystemTime>,
}

/// An object of a kind that the cache does not hold.
pub(super) struct Aside<T> {
    /// With its namespace.
    pub name: String,
    /// `None` if it is of no use.
    pub item: Option<T>,
    pub resource_version: String,
}

impl<T> Aside<T> {
    fn new(json: &str, item: Option<T>) -> Self {
        let metadata = identify(Encoded::Json(json)).unwrap_or_default();
        let resource_version = text(&metadata.resource_version).unwrap_or_default().to_owned();
        Self { name: [metadata.namespace(), metadata.name()].join("/"), item, resource_version }
    }
}

/// What of an object matters to this daemon.
#[derive(Clone, Copy)]
pub(crate) struct Scope<'a> {
    pub node_name: &'a str,
    /// Whether endpoints keep the names of their pods.
    pub pod_names: bool,
}

impl<'a> Scope<'a> {
    pub fn whole(node_name: &'a str) -> Self {
        Self { node_name, pod_names: true }
    }
}

/// Decodes one object. It never fails: what cannot be decoded comes back unused, with its name and the cause.
pub(crate) fn decode(kind: Kind, object: Encoded<'_>, scope: Scope<'_>) -> Decoded {
    let mut problems = Problems::default();
    let decoded = match kind {
        Kind::Service => service::decode(object, &mut problems),
        Kind::EndpointSlice => slice::decode(object, scope, &mut problems),
        Kind::Endpoints => endpoints::decode(object, scope, &mut problems),
        Kind::Namespace => identify(object).map(|metadata| (metadata, Body::Namespace)),
        Kind::Node => node::decode(object.json(), scope.node_name, &mut problems),
        Kind::ServiceCidr => address::service_cidr(object.json(), &mut problems),
    };
    let (metadata, body) = decoded.unwrap_or_else(|error| {
        problems.note(format_args!("it is not served, because it cannot be decoded: {}", cause(&error)));
        (identify(object).unwrap_or_default(), Body::Unused)
    });
    let triggered = metadata.annotations.as_ref().and_then(|annotations| text(&annotations.triggered));
    Decoded {
        triggered: triggered.and_then(|time| humantime::parse_rfc3339(time).ok()),
        resource_version: text(&metadata.resource_version).unwrap_or_default().to_owned(),
        object: Object { id: metadata.id(kind), body, problems: problems.0.into() },
    }
}

/// Reads only what names an object, which works when the rest is broken.
fn identify(object: Encoded<'_>) -> serde_json::Result<Metadata<'_>> {
    #[derive(Default, Deserialize)]
    #[serde(bound(deserialize = "'de: 'a"))]
    struct Named<'a> {
        metadata: Name<'a>,
    }
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
    struct Name<'a> {
        name: Option<Text<'a>>,
        namespace: Option<Text<'a>>,
        resource_version: Option<Text<'a>>,
    }
    message! {
        Named<'a> { 1 => metadata }
        Name<'a> { 1 => name, 3 => namespace, 6 => resource_version }
    }
    let Name { name, namespace, resource_version } = object.decode::<Named>()?.metadata;
    Ok(Metadata { name, namespace, resource_version, ..Metadata::default() })
}

/// Decodes an object. Tracking the path is slow, so only a failure is decoded again to name its field.
fn from_json<'a, T: Deserialize<'a>>(json: &'a str) -> serde_json::Result<T> {
    serde_json::from_str(json).or_else(|_| {
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json))
            .map_err(|error| serde::de::Error::custom(format_args!("{}: {}", error.path(), cause(error.inner()))))
    })
}

/// The message without its place, which counts columns of JSON that nobody sees.
fn cause(error: &serde_json::Error) -> String {
    let message = error.to_string();
    message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause).to_owned()
}

#[cfg(test)]
mod tests;
