//! The cluster as Portolan sees it: only the fields it uses, already checked, with no Kubernetes types.

mod clusterset;
mod key;
mod net;
mod node;
mod object;
mod pod;
mod policy;
mod service;
mod slice;
mod watched;

pub use clusterset::Clusterset;
pub use key::{ServiceKey, is_dns_label};
pub use net::{Family, Protocol};
pub use node::{Labels, Node};
pub use object::{Body, Kind, Object, ObjectRef};
pub use pod::{DnsPolicy, NodePods, Pod, Resolver};
pub use policy::{Action, DnsEgress, DnsPeer, DnsRule, NetworkPolicy, Policies, Policy, PolicyKind, Unreadable};
pub use service::{Exposure, Service, ServicePort, ServiceSpec, Target, TrafficPolicy};
pub use slice::{Endpoint, EndpointDetails, Locality, Slice, SlicePort, changed_slices};
pub use watched::Watched;
