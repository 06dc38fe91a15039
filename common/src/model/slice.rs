//! An EndpointSlice.

use std::net::IpAddr;
use std::sync::Arc;

use super::{Family, Protocol, ServiceKey, ServicePort};
use crate::sorted::{Difference, differences_by};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    pub name: Box<str>,
    pub service: ServiceKey,
    /// The family of every address in it.
    pub family: Family,
    pub ports: Box<[SlicePort]>,
    pub endpoints: Box<[Endpoint]>,
    /// For the slice of a ServiceImport: the cluster of its endpoints, as one or two DNS labels.
    pub source_cluster: Option<Box<str>>,
}

impl Slice {
    /// Where its endpoints take the traffic of a Service's port.
    pub fn target_port(&self, port: &ServicePort) -> Option<u16> {
        self.ports.iter().find(|it| it.name == port.name && it.protocol == port.protocol).map(|it| it.port)
    }
}

/// The slices that only the `old` list has, and those that only the `new` one has. It is quick for lists in the order
/// of their names.
pub fn changed_slices<'a>(old: &'a [Arc<Slice>], new: &'a [Arc<Slice>]) -> [Vec<&'a Slice>; 2] {
    let (mut gone, mut added) = (Vec::new(), Vec::new());
    for difference in differences_by(old, new, |old, new| old.name.cmp(&new.name)) {
        match difference {
            Difference::Gone(_, slice) => gone.push(&**slice),
            Difference::New(_, slice) => added.push(&**slice),
        }
    }
    [gone, added]
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlicePort {
    /// Empty for an unnamed port.
    pub name: Box<str>,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// The first address, and the only one that the proxy uses.
    pub address: IpAddr,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    /// Where it runs.
    pub node: Locality,
    /// Whom its `forNodes` hint names.
    pub node_hint: Locality,
    /// Apart, because most endpoints have none and a cluster has very many.
    pub details: Option<Box<EndpointDetails>>,
}

impl Endpoint {
    /// Every address, as DNS publishes them.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        let more = self.details.as_ref().map_or(&[][..], |details| &details.more_addresses);
        std::iter::once(self.address).chain(more.iter().copied())
    }

    /// Whether a proxy may choose it. One that is shutting down but still serves is chosen only if none is ready.
    pub fn is_usable(&self) -> bool {
        self.ready || (self.serving && self.terminating)
    }

    /// A DNS label.
    pub fn hostname(&self) -> Option<&str> {
        self.details.as_ref()?.hostname.as_deref()
    }

    /// A DNS label. `None` unless the source was asked to keep it.
    pub fn pod_name(&self) -> Option<&str> {
        self.details.as_ref()?.pod_name.as_deref()
    }

    pub fn zone_hints(&self) -> &[Box<str>] {
        self.details.as_ref().map_or(&[], |details| &details.zone_hints)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EndpointDetails {
    pub hostname: Option<Box<str>>,
    pub pod_name: Option<Box<str>>,
    pub more_addresses: Box<[IpAddr]>,
    pub zone_hints: Box<[Box<str>]>,
}

/// A node name, reduced to what matters to this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Locality {
    Here,
    Unstated,
    Elsewhere,
}
