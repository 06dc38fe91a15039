//! A dual-stack Kubernetes cluster network on one machine, for tests and benchmarks.
//!
//! ```ignore
//! portolan_lab::sealed(|lab| {
//!     let node = lab.add_node(Wiring::Routed);
//!     let (client, web) = (node.add_pod("client"), node.add_pod("web"));
//!     web.serve(8080);
//!
//!     let cluster = Cluster::manifests(lab); // or Cluster::api_server(lab)
//!     let ips = Addresses::cluster_ip(20);
//!     let service = Service::new("shop", "web").cluster_ips(ips).port("http", Protocol::Tcp, 80, 8080);
//!     cluster.apply_service(&service, &[web.endpoint()]);
//!
//!     let _daemon = Portolan::start(env!("CARGO_BIN_EXE_portolan"), &node, &cluster, json!({}));
//!     assert_eq!(client.probe(Protocol::Tcp, (ips.v4, 80)).backend(), Some("web"));
//! });
//! ```
//!
//! Everything here is synchronous, and panics with a message when the lab itself cannot do what was asked.

mod addresses;
mod api_server;
mod arrivals;
mod backend;
mod black_hole;
mod clients;
mod cluster;
mod coredns;
pub mod dns;
mod dns_pod;
mod faults;
mod firewalls;
mod guest;
mod host;
mod kube_proxy;
mod kubelet;
mod network;
mod objects;
mod portolan;
mod probe;
mod process;
mod runtime;
mod seal;
mod simulated_kubelet;
mod tools;
mod upstream;
mod vm;
mod wait;

pub use addresses::{Addresses, Family, POD_CIDRS, Protocol, SERVICE_CIDRS};
pub use api_server::ApiServer;
pub use arrivals::{Arrivals, Attempt};
pub use backend::Backend;
pub use black_hole::BlackHole;
pub use clients::Clients;
pub use cluster::Cluster;
pub use coredns::CoreDns;
pub use dns_pod::DnsPod;
pub use faults::Fault;
pub use firewalls::{Firewalld, Ufw};
pub use guest::Guest;
pub use host::Host;
pub use kube_proxy::{KubeProxy, KubeProxyMode};
pub use kubelet::KubeletNode;
pub use network::{Lab, Node, Pod, Wiring};
pub use nix::sys::signal::Signal;
pub use objects::{Endpoint, EndpointSlice, NodeObject, PodObject, Service, namespace};
pub use portolan::Portolan;
pub use probe::{Answer, Connection, HttpResponse, Outcome, Probe, probe_all};
pub use process::{Process, first_child};
use runtime::RUNTIME;
pub use seal::{Ending, sealed, sealed_until};
pub use serde_json::json;
pub use simulated_kubelet::SimulatedKubelet;
pub use tools::{find_tool, tool};
pub use upstream::Upstream;
pub use vm::{in_vm, quote};
pub use wait::{EMULATED_PATIENCE, PATIENCE, is_emulated, reply_timeout, wait_for, wait_until, wait_within};
