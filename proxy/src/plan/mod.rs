//! What every mode is asked to do for one port of one Service in one family. Working it out is pure: a Service and
//! the node go in, and frontends and backends come out.

mod candidates;
pub(crate) mod failover;
mod host;
pub(crate) mod planner;
#[cfg(test)]
pub(crate) mod testdata;
mod topology;
pub(crate) mod traffic;

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use portolan_common::model::{Family, Protocol, ServiceKey, TrafficPolicy};
use portolan_common::sorted::{Difference, differences};
use smallvec::SmallVec;

pub(crate) use self::host::{Host, LocalPods, merged};

/// Every plan, by its ClusterIP address. No two have a frontend in common.
pub type Plans = foldhash::HashMap<Address, Arc<Plan>>;

/// One entry of [`Plans`], before and after. A frontend may move from one plan to another in the same batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub old: Option<Arc<Plan>>,
    pub new: Option<Arc<Plan>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub service: ServiceKey,
    /// The ClusterIP and port. It also names the plan, since it is all that the kernel can tell a successor.
    pub address: Address,
    /// The ClusterIP first.
    pub frontends: SmallVec<[Frontend; 1]>,
    /// Backends anywhere, sorted. Their order means nothing.
    pub cluster: Box<[Backend]>,
    /// Backends on this node, sorted. Empty unless a frontend has the Local policy.
    pub local: Box<[Backend]>,
    /// Backends that get no new flows but still serve, so that their UDP flows stay. Sorted.
    pub draining: Box<[Backend]>,
    /// Who may use the load balancer frontends: sorted ranges that do not overlap. `None` admits everyone.
    pub source_ranges: Option<Box<[IpNet]>>,
    /// The timeout of ClientIP affinity, in seconds. One affinity entry serves all frontends.
    pub affinity: Option<u32>,
    /// The IPVS scheduler that the Service asks for. Unchecked text.
    pub scheduler: Option<Box<str>>,
    pub failover: Failover,
}

/// What is done about backends that fail while the cluster calls them ready.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Failover {
    /// Never for UDP, where silence means nothing.
    pub is_on: bool,
    /// Backends that a list lacks only because they fail. Sorted.
    pub ejected: Box<[Backend]>,
    /// Backends whose affinity entries are kept, but not followed for now. Sorted.
    pub doubted: Box<[SocketAddr]>,
    /// Whether ejection or hints keep any backend out. If not, a list of one has nothing to fail over to.
    pub has_spares: bool,
    /// Whether a backend is in doubt. A mode that counts only some connections must then count all.
    pub is_suspected: bool,
    /// Of the Cluster list and of the Local one.
    pub refusals: [Refusals; 2],
}

/// What becomes of a connection that a backend refuses, in a list of several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Refusals {
    /// It goes to another if the list has answered a moment ago. Otherwise the client hears of it.
    #[default]
    RetriedWhileAnswering,
    /// It goes to another, since an ejected backend is known to refuse, and will be tried again.
    Retried,
    /// The client hears of it, since all backends refuse.
    PassedOn,
}

impl Plan {
    pub fn family(&self) -> Family {
        self.address.family()
    }

    pub fn backends(&self, policy: TrafficPolicy) -> &[Backend] {
        match policy {
            TrafficPolicy::Cluster => &self.cluster,
            TrafficPolicy::Local => &self.local,
        }
    }

    /// With no backend anywhere, every frontend refuses. Otherwise a frontend whose list is empty drops.
    pub fn refuses(&self) -> bool {
        self.cluster.is_empty()
    }

    /// Whether a flow that already goes to `backend` may stay there.
    pub fn keeps(&self, backend: SocketAddr) -> bool {
        [&self.cluster, &self.local, &self.draining].iter().any(|list| has(list, backend))
    }

    /// The backends that a list of this plan has and the same list of the `next` one lacks.
    pub(crate) fn leavers<'a>(&'a self, next: &'a Self) -> impl Iterator<Item = SocketAddr> {
        let lists = [(&self.cluster, &next.cluster), (&self.local, &next.local), (&self.draining, &next.draining)];
        lists.into_iter().flat_map(|(old, new)| differences(old, new)).filter_map(|difference| match difference {
            Difference::Gone(_, backend) => Some(backend.socket()),
            Difference::New(..) => None,
        })
    }

    /// Whether failover is on, and has another backend to turn to.
    pub fn can_fail_over(&self) -> bool {
        self.failover.is_on && (self.cluster.len().max(self.local.len()) > 1 || self.failover.has_spares)
    }

    /// Whether `backend` gets new flows, or would if it were not ejected.
    pub fn would_use(&self, backend: SocketAddr) -> bool {
        [&self.cluster, &self.local, &self.failover.ejected].iter().any(|list| has(list, backend))
    }

    /// Whether the cluster no longer says that `backend` serves this port.
    pub fn has_lost(&self, backend: SocketAddr) -> bool {
        !self.keeps(backend) && !has(&self.failover.ejected, backend)
    }
}

fn has(sorted: &[Backend], backend: SocketAddr) -> bool {
    sorted.binary_search_by_key(&(backend.ip(), backend.port()), |it| (it.ip, it.port)).is_ok()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frontend {
    pub kind: FrontendKind,
    pub address: Address,
    /// The list that it uses. On an external frontend, pods and this host use the Cluster list whatever this says.
    pub policy: TrafficPolicy,
}

/// In the order in which they win an address that several claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FrontendKind {
    ClusterIp,
    /// Its address is the unspecified one of its family, and stands for every address that serves NodePorts.
    NodePort,
    LoadBalancer,
    ExternalIp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    pub ip: IpAddr,
    pub protocol: Protocol,
    pub port: u16,
}

impl Address {
    pub fn family(self) -> Family {
        Family::of(self.ip)
    }

    pub fn socket(self) -> SocketAddr {
        SocketAddr::new(self.ip, self.port)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.socket(), self.protocol)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Backend {
    pub ip: IpAddr,
    pub port: u16,
    /// It runs on this node, or its slice does not say where: its own connections may be sent back to it.
    pub hairpin: bool,
}

impl Backend {
    pub fn socket(self) -> SocketAddr {
        SocketAddr::new(self.ip, self.port)
    }
}
