//! The benchmark's Services and slices, with the fields that controllers and the API server give real ones.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde_json::{Value, json};

use crate::services::{Port, ServiceName};

/// The lab's Service range has no room for more.
pub const MOST_SERVICES: i64 = 60_000;
pub const NAMESPACES: u32 = 100;
pub const TARGET_PORT: u16 = 8080;
const PORT: u16 = 80;
const ENDPOINTS: u32 = 5;
/// Every twentieth Service has a headless one beside it, which kube-proxy does not watch.
const HEADLESS_EVERY: u32 = 20;
const CREATED: &str = "2026-01-01T00:00:00Z";

/// One of two pods. Each answers for a whole range, so that every endpoint has an address of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    First,
    Second,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::First, Self::Second];
    pub const PREFIX: u32 = 12;

    pub fn range(self) -> Ipv4Addr {
        Ipv4Addr::new(10, if self == Self::First { 128 } else { 144 }, 0, 0)
    }

    /// The numbers go round, after a million.
    pub fn backend(self, number: u32) -> SocketAddr {
        let addresses = (1 << (32 - Self::PREFIX)) - 2;
        (Ipv4Addr::from_bits(self.range().to_bits() + 1 + number % addresses), TARGET_PORT).into()
    }

    pub fn after(moves: u32) -> Self {
        Self::BOTH[moves as usize % 2]
    }
}

/// The Service with this number.
#[derive(Clone, Copy)]
pub struct Numbered(pub u32);

impl Numbered {
    pub fn frontend(self) -> SocketAddr {
        (Ipv4Addr::from_bits(Ipv4Addr::new(10, 96, 1, 0).to_bits() + self.0), PORT).into()
    }

    pub fn backends(self, side: Side) -> impl Iterator<Item = SocketAddr> {
        (0..ENDPOINTS).map(move |index| side.backend(self.0 * ENDPOINTS + index))
    }

    pub fn namespace(self) -> String {
        namespace(self.0 % NAMESPACES)
    }

    pub fn name(self) -> String {
        format!("service-{}", self.0)
    }

    pub fn in_dns(self) -> ServiceName {
        let ports = vec![Port { name: "http".into(), protocol: "TCP".into(), port: PORT }];
        let addresses = vec![self.frontend().ip()];
        ServiceName { namespace: self.namespace(), name: self.name(), headless: false, addresses, ports }
    }

    /// Its slice, for a write that moves it. The API server keeps the managed fields.
    pub fn slice(self, side: Side) -> Value {
        self.slice_named(&self.name(), self.backends(side))
    }

    /// All that etcd holds for it.
    pub fn stored(self) -> Vec<Value> {
        let (name, address) = (self.name(), self.frontend().ip());
        let mut objects =
            vec![self.service(&name, Some(address)), managed(self.slice(Side::First)), self.claim(address)];
        if self.0.is_multiple_of(HEADLESS_EVERY) {
            let name = format!("{name}-headless");
            let mut slice = managed(self.slice_named(&name, self.backends(Side::First)));
            slice["metadata"]["labels"]["service.kubernetes.io/headless"] = "".into();
            objects.extend([self.service(&name, None), slice]);
        }
        objects
    }

    /// One more Service in its namespace, for the API server to give an address.
    pub fn neighbour(self, name: &str) -> Value {
        let ports = json!([{"name": "http", "port": PORT, "targetPort": TARGET_PORT}]);
        let metadata = json!({"namespace": self.namespace(), "name": name});
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": ports}})
    }

    fn metadata(self, kind: &str, name: &str) -> Value {
        json!({"namespace": self.namespace(), "name": name, "uid": uid(kind, name), "creationTimestamp": CREATED})
    }

    fn service(self, name: &str, address: Option<IpAddr>) -> Value {
        let address = address.map_or("None".into(), |address| address.to_string());
        let mut metadata = self.metadata("Service", name);
        metadata["labels"] = json!({"app": name});
        let port = json!({".": {}, "f:name": {}, "f:port": {}, "f:protocol": {}, "f:targetPort": {}});
        let fields = json!({
            "f:metadata": {"f:labels": {".": {}, "f:app": {}}},
            "f:spec": {
                "f:internalTrafficPolicy": {}, "f:selector": {}, "f:sessionAffinity": {}, "f:type": {},
                "f:ports": {".": {}, r#"k:{"port":80,"protocol":"TCP"}"#: port},
            },
        });
        metadata["managedFields"] = manager("kubectl-create", "v1", fields);
        json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": metadata,
            "spec": {
                "type": "ClusterIP",
                "clusterIP": address,
                "clusterIPs": [address],
                "ipFamilies": ["IPv4"],
                "ipFamilyPolicy": "SingleStack",
                "selector": {"app": name},
                "ports": [{"name": "http", "protocol": "TCP", "port": PORT, "targetPort": TARGET_PORT}],
            },
        })
    }

    /// The slice of any Service in its namespace.
    pub fn slice_named(self, service: &str, backends: impl Iterator<Item = SocketAddr>) -> Value {
        let mut metadata = self.metadata("EndpointSlice", &format!("{service}-slice"));
        metadata["labels"] = json!({
            "app": service,
            "kubernetes.io/service-name": service,
            "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io",
        });
        metadata["ownerReferences"] = json!([{
            "apiVersion": "v1", "kind": "Service", "name": service, "uid": uid("Service", service),
            "controller": true, "blockOwnerDeletion": true,
        }]);
        let endpoint = |(index, backend): (usize, SocketAddr)| {
            let pod = format!("{service}-6d4cf56db6-{index:05}");
            json!({
                "addresses": [backend.ip()],
                "conditions": {"ready": true, "serving": true, "terminating": false},
                "nodeName": format!("worker-{}", (self.0 as usize + index * 97) % 500),
                "targetRef": {"kind": "Pod", "namespace": self.namespace(), "uid": uid("Pod", &pod), "name": pod},
            })
        };
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": metadata,
            "addressType": "IPv4",
            "ports": [{"name": "http", "protocol": "TCP", "port": TARGET_PORT}],
            "endpoints": backends.enumerate().map(endpoint).collect::<Vec<_>>(),
        })
    }

    /// The record with which the API server's allocator holds a ClusterIP.
    fn claim(self, address: IpAddr) -> Value {
        let labels = json!({
            "ipaddress.kubernetes.io/ip-family": "IPv4",
            "ipaddress.kubernetes.io/managed-by": "ipallocator.k8s.io",
        });
        let uid = uid("IPAddress", &self.name());
        json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "IPAddress",
            "metadata": {"name": address, "uid": uid, "creationTimestamp": CREATED, "labels": labels},
            "spec": {"parentRef": {"resource": "services", "namespace": self.namespace(), "name": self.name()}},
        })
    }
}

pub fn namespace(number: u32) -> String {
    format!("team-{number}")
}

fn managed(mut slice: Value) -> Value {
    let owner = format!("k:{}", json!({"uid": slice["metadata"]["ownerReferences"][0]["uid"]}));
    let labels = json!({
        ".": {}, "f:app": {}, "f:endpointslice.kubernetes.io/managed-by": {}, "f:kubernetes.io/service-name": {},
    });
    let fields = json!({
        "f:addressType": {}, "f:endpoints": {}, "f:ports": {},
        "f:metadata": {"f:labels": labels, "f:ownerReferences": {".": {}, owner: {}}},
    });
    slice["metadata"]["managedFields"] = manager("kube-controller-manager", "discovery.k8s.io/v1", fields);
    slice
}

fn manager(name: &str, version: &str, fields: Value) -> Value {
    json!([{
        "manager": name, "operation": "Update", "apiVersion": version, "time": CREATED,
        "fieldsType": "FieldsV1", "fieldsV1": fields,
    }])
}

/// As random to a compressor as a real one, and the same on every run.
fn uid(kind: &str, name: &str) -> String {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    let [high, low] = [0, 1].map(|half| BuildHasherDefault::<DefaultHasher>::new().hash_one((kind, name, half)));
    let digits = format!("{high:016x}{low:016x}");
    [&digits[..8], &digits[8..12], &digits[12..16], &digits[16..20], &digits[20..]].join("-")
}
