//! Chooses the backends of a Service port. Every mode shares this one pure function.

use std::net::IpAddr;

use portolan_common::model::{Locality, Node};

use crate::plan::Backend;
use crate::plan::candidates::Candidate;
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

/// `all` is sorted, and has each address and port once. `wants_local` says whether any frontend has the Local policy,
/// and `own_dns` whether this daemon answers on the port.
pub(crate) fn choose(
    all: &[Candidate],
    node: &Node,
    wants_local: bool,
    own_dns: bool,
    verdicts: Option<&Verdicts>,
) -> Choice {
    let standing = |backend: &Backend| verdicts?.standings.get(&backend.socket()).copied();
    // A pod that is shutting down but still serves is better than none.
    let is_leaving = |it: &Candidate| it.is_serving() && it.terminating;

    // The rules for our own DNS get queries only while this daemon or its DNS pod is down. Endpoints on this node are
    // likely to be down with it, so only the most distant kind is used. This comes before hints, which may name them.
    let distance = |it: &Candidate| if own_dns { Distance::of(it, &node.addresses) } else { Distance::OtherNode };
    let farthest = |wanted: &dyn Fn(&Candidate) -> bool| match own_dns {
        true => all.iter().filter(|it| wanted(it)).map(distance).max(),
        false => Some(Distance::OtherNode),
    };
    let (farthest_ready, farthest_leaving) = (farthest(&Candidate::is_ready), farthest(&is_leaving));
    let eligible = |it: &Candidate| it.is_ready() && Some(distance(it)) == farthest_ready;

    let candidates = all.iter().filter(|it| eligible(it));
    let hints = Hints::in_force(candidates.clone(), |it| standing(&it.backend()).is_none());
    let mut cluster = those(all, |it| eligible(it) && hints.admit(it));
    if cluster.is_empty() {
        cluster = those(all, |it| is_leaving(it) && Some(distance(it)) == farthest_leaving);
    }
    let (maybe_local, is_here) = (if wants_local { all } else { &[] }, |it: &Candidate| it.node == Locality::Here);
    let mut local = those(maybe_local, |it| it.is_ready() && is_here(it));
    if local.is_empty() {
        local = those(maybe_local, |it| is_leaving(it) && is_here(it));
    }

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
    let may_stay = |it: &Backend| {
        ejected.binary_search(it).is_err() || standing(it) == Some(Standing::Ejected { may_yet_answer: true })
    };
    // The lists are in the order of `all`.
    let unused = if cluster.len() == all.len() { &[] } else { all }.iter();
    let mut listed = [&cluster, &local].map(|list| list.iter().peekable());
    let draining = unused
        .filter(|it| listed.each_mut().map(|list| list.next_if_eq(&&it.backend()).is_none()) == [true; 2])
        .filter(|it| it.is_ready() || it.is_serving())
        .map(Candidate::backend)
        .filter(may_stay)
        .collect();
    let has_spares = !ejected.is_empty() || (cluster.len() < all.len() && candidates.count() > cluster.len());
    Choice { cluster, local, draining, ejected: ejected.into(), has_spares }
}

fn those(all: &[Candidate], wanted: impl Fn(&Candidate) -> bool) -> Box<[Backend]> {
    let mut backends = Vec::with_capacity(all.iter().filter(|it| wanted(it)).count());
    backends.extend(all.iter().filter(|it| wanted(it)).map(Candidate::backend));
    backends.into()
}

/// How far an endpoint is from this daemon.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Distance {
    ThisHost,
    LocalPod,
    OtherNode,
}

impl Distance {
    fn of(endpoint: &Candidate, node_addresses: &[IpAddr]) -> Self {
        match endpoint.node {
            _ if node_addresses.contains(&endpoint.ip) => Self::ThisHost,
            Locality::Here => Self::LocalPod,
            _ => Self::OtherNode,
        }
    }
}

#[derive(Clone, Copy)]
enum Hints {
    Node,
    Zone,
    Ignored,
}

impl Hints {
    /// A level of hints counts only if every ready endpoint has one, and at least one of them names us and is sound.
    /// An endpoint is sound unless it keeps failing.
    fn in_force<'a>(ready: impl Iterator<Item = &'a Candidate> + Clone, is_sound: impl Fn(&Candidate) -> bool) -> Self {
        let complete = |hints: &Self| {
            ready.clone().all(|it| hints.of(it) != Locality::Unstated)
                && ready.clone().any(|it| hints.admit(it) && is_sound(it))
        };
        [Self::Node, Self::Zone].into_iter().find(complete).unwrap_or(Self::Ignored)
    }

    fn of(self, endpoint: &Candidate) -> Locality {
        match self {
            Self::Node => endpoint.node_hint,
            Self::Zone => endpoint.zone_hint,
            Self::Ignored => Locality::Here,
        }
    }

    fn admit(self, endpoint: &Candidate) -> bool {
        self.of(endpoint) == Locality::Here
    }
}
