//! Chooses the backends of a Service port. Every mode shares this one pure function.

use std::net::IpAddr;

use portolan_common::model::{Endpoint, Family, Locality, Node, Service, ServicePort};

use crate::plan::Backend;
use crate::plan::failover::{Standing, Verdicts};

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Choice {
    pub cluster: Box<[Backend]>,
    pub local: Box<[Backend]>,
    pub draining: Box<[Backend]>,
    pub ejected: Box<[Backend]>,
    /// Whether the lists leave out a backend that is ready.
    pub has_spares: bool,
}

/// `wants_local` says whether any frontend has the Local policy, and `own_dns` whether this daemon answers on the port.
pub(crate) fn choose(
    service: &Service,
    port: &ServicePort,
    family: Family,
    node: &Node,
    wants_local: bool,
    own_dns: bool,
    verdicts: Option<&Verdicts>,
) -> Choice {
    let all = merge_slices(service, port, family);
    let standing = |backend: &Backend| verdicts?.standings.get(&backend.socket()).copied();
    let those = |wanted: &dyn Fn(&Endpoint) -> bool| -> Box<[Backend]> {
        all.iter().filter(|(_, endpoint)| wanted(endpoint)).map(|(backend, _)| *backend).collect()
    };
    // A pod that is shutting down but still serves is better than none.
    let or_terminating = |ready: Box<[Backend]>, wanted: &dyn Fn(&Endpoint) -> bool| {
        if ready.is_empty() { those(&|it| it.serving && it.terminating && wanted(it)) } else { ready }
    };

    // The rules for our own DNS get queries only while this daemon or its DNS pod is down. Endpoints on this node are
    // likely to be down with it, so only the most distant kind is used. This comes before hints, which may name them.
    let distance = |it: &Endpoint| if own_dns { Distance::of(it, &node.addresses) } else { Distance::OtherNode };
    let endpoints = all.iter().map(|(_, endpoint)| *endpoint);
    let farthest_ready = endpoints.clone().filter(|it| it.ready).map(distance).max();
    let eligible = |it: &Endpoint| it.ready && Some(distance(it)) == farthest_ready;
    let farthest_leaving = endpoints.filter(|it| it.serving && it.terminating).map(distance).max();

    let candidates = all.iter().filter(|(_, it)| eligible(it)).map(|(backend, it)| (*it, standing(backend).is_none()));
    let hints = Hints::in_force(candidates.clone(), node.zone.as_deref());
    let ready = those(&|it| eligible(it) && hints.admit(it));
    let cluster = or_terminating(ready, &|it| Some(distance(it)) == farthest_leaving);
    let here = |endpoint: &Endpoint| wants_local && endpoint.node == Locality::Here;
    let local = or_terminating(those(&|it| it.ready && here(it)), &here);

    let mut ejected = Vec::new();
    let [cluster, local] = [cluster, local].map(|list| {
        let is_out = |backend: &Backend| matches!(standing(backend), Some(Standing::Ejected { .. }));
        if verdicts.is_none() || list.iter().all(is_out) {
            return list;
        }
        ejected.extend(list.iter().copied().filter(is_out));
        list.into_iter().filter(|backend| !is_out(backend)).collect()
    });
    ejected.sort_unstable();
    ejected.dedup();

    // An attempt that an ejected backend has not answered must not stay with it.
    let draining = (all.iter())
        .filter(|(_, endpoint)| endpoint.ready || endpoint.serving)
        .map(|(backend, _)| *backend)
        .filter(|backend| cluster.binary_search(backend).is_err() && local.binary_search(backend).is_err())
        .filter(|it| {
            ejected.binary_search(it).is_err() || standing(it) == Some(Standing::Ejected { may_yet_answer: true })
        })
        .collect();
    let has_spares = !ejected.is_empty() || candidates.count() > cluster.len();
    Choice { cluster, local, draining, ejected: ejected.into(), has_spares }
}

/// The endpoints of all slices for this port, sorted, each address and port once.
fn merge_slices<'a>(service: &'a Service, port: &ServicePort, family: Family) -> Vec<(Backend, &'a Endpoint)> {
    let mut all = Vec::new();
    for slice in service.slices.iter().filter(|slice| slice.family == family) {
        for target in slice.ports.iter().filter(|target| target.name == port.name && target.protocol == port.protocol) {
            all.extend(slice.endpoints.iter().map(|endpoint| {
                let hairpin = endpoint.node != Locality::Elsewhere;
                (Backend { ip: endpoint.address, port: target.port, hairpin }, endpoint)
            }));
        }
    }
    // An address that is reused shows twice for a while, and the entry that is not terminating is the new pod.
    all.sort_by_key(|(backend, it)| (backend.ip, backend.port, it.terminating, !it.ready, !it.serving, it.node));
    all.dedup_by_key(|(backend, _)| backend.socket());
    all
}

/// How far an endpoint is from this daemon.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Distance {
    ThisHost,
    LocalPod,
    OtherNode,
}

impl Distance {
    fn of(endpoint: &Endpoint, node_addresses: &[IpAddr]) -> Self {
        match endpoint.node {
            _ if node_addresses.contains(&endpoint.address) => Self::ThisHost,
            Locality::Here => Self::LocalPod,
            _ => Self::OtherNode,
        }
    }
}

#[derive(Clone, Copy)]
enum Hints<'a> {
    Node,
    Zone(&'a str),
    Ignored,
}

impl<'a> Hints<'a> {
    /// A level of hints counts only if every ready endpoint has one, and at least one of them names us and is sound.
    /// An endpoint is sound unless it keeps failing.
    fn in_force<'e>(ready: impl Iterator<Item = (&'e Endpoint, bool)> + Clone, zone: Option<&'a str>) -> Self {
        let complete = |hints: &Self| {
            let hinted = |(endpoint, _): (&Endpoint, bool)| match hints {
                Self::Node => endpoint.node_hint != Locality::Unstated,
                _ => !endpoint.zone_hints().is_empty(),
            };
            ready.clone().all(hinted) && ready.clone().any(|(endpoint, is_sound)| is_sound && hints.admit(endpoint))
        };
        [Some(Self::Node), zone.map(Self::Zone)].into_iter().flatten().find(complete).unwrap_or(Self::Ignored)
    }

    fn admit(self, endpoint: &Endpoint) -> bool {
        match self {
            Self::Node => endpoint.node_hint == Locality::Here,
            Self::Zone(zone) => endpoint.zone_hints().iter().any(|hint| **hint == *zone),
            Self::Ignored => true,
        }
    }
}
