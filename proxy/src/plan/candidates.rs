//! Merges a Service's slices into one sorted list for a port, and keeps that list up to date for a large Service.

use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use portolan_common::model::{Endpoint, Family, Locality, Service, ServicePort, Slice, changed_slices};
use portolan_common::sorted::{Difference, differences};

use crate::plan::{Address, Backend};

/// With fewer, sorting all endpoints again costs little, and keeping them would only take memory.
const MANY_SLICES: usize = 3;

/// An endpoint at one port, with all that the choice of backends depends on.
///
/// An address that is reused shows twice for a while. The order of the fields puts the new pod first, which is the one
/// that is not terminating.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Candidate {
    pub ip: IpAddr,
    pub port: u16,
    pub terminating: bool,
    unready: bool,
    unserving: bool,
    pub node: Locality,
    pub node_hint: Locality,
    /// Whether its hints name this node's zone.
    pub zone_hint: Locality,
}

impl Candidate {
    fn new(endpoint: &Endpoint, port: u16, zone: Option<&str>) -> Self {
        let place = |hint: &str| if Some(hint) == zone { Locality::Here } else { Locality::Elsewhere };
        let zone_hint = endpoint.zone_hints().iter().map(|hint| place(hint)).min().unwrap_or(Locality::Unstated);
        let Endpoint { address: ip, ready, serving, terminating, node, node_hint, .. } = *endpoint;
        Self { ip, port, terminating, unready: !ready, unserving: !serving, node, node_hint, zone_hint }
    }

    pub fn is_ready(&self) -> bool {
        !self.unready
    }

    pub fn is_serving(&self) -> bool {
        !self.unserving
    }

    pub fn backend(&self) -> Backend {
        Backend { ip: self.ip, port: self.port, hairpin: self.node != Locality::Elsewhere }
    }
}

/// Which of a Service's endpoints are wanted, and from where they are seen.
#[derive(Clone, PartialEq)]
pub(crate) struct Selection {
    pub port: ServicePort,
    pub family: Family,
    pub zone: Option<Box<str>>,
}

impl Selection {
    /// Sorted. An address and port may come more than once.
    pub fn among<'a>(&self, slices: impl IntoIterator<Item = &'a Slice>) -> Vec<Candidate> {
        let Self { port, family, zone } = self;
        let mut all = Vec::new();
        for slice in slices.into_iter().filter(|slice| slice.family == *family) {
            for target in slice.ports.iter().filter(|it| it.name == port.name && it.protocol == port.protocol) {
                all.extend(slice.endpoints.iter().map(|it| Candidate::new(it, target.port, zone.as_deref())));
            }
        }
        all.sort_unstable();
        all
    }
}

/// The candidates of each large Service port, by its ClusterIP address.
#[derive(Default)]
pub(crate) struct Candidates(HashMap<Address, Merged>);

struct Merged {
    selection: Selection,
    slices: Vec<Arc<Slice>>,
    all: Vec<Candidate>,
}

impl Candidates {
    /// Sorted, with each address and port once.
    pub fn of(&mut self, address: Address, service: &Service, selection: Selection) -> Vec<Candidate> {
        let mut all = match self.0.remove(&address).filter(|known| known.selection == selection) {
            Some(known) => {
                let [gone, added] = changed_slices(&known.slices, &service.slices).map(|it| selection.among(it));
                edited(known.all, &gone, &added)
            }
            None => selection.among(service.slices.iter().map(|slice| &**slice)),
        };
        if service.slices.len() >= MANY_SLICES {
            self.0.insert(address, Merged { selection, slices: service.slices.to_vec(), all: all.clone() });
        }
        all.dedup_by(|later, first| later.ip == first.ip && later.port == first.port);
        all
    }

    pub fn forget(&mut self, address: Address) {
        self.0.remove(&address);
    }
}

/// `all`, which has everything in `gone`, without that and with `added`.
fn edited(all: Vec<Candidate>, gone: &[Candidate], added: &[Candidate]) -> Vec<Candidate> {
    let (mut edited, mut rest) = (Vec::with_capacity(all.len() + added.len() - gone.len()), &all[..]);
    for difference in differences(gone, added) {
        let (Difference::Gone(_, item) | Difference::New(_, item)) = difference;
        let (before, from_here) = rest.split_at(rest.partition_point(|other| other < item));
        edited.extend_from_slice(before);
        rest = match difference {
            Difference::Gone(..) => &from_here[1..],
            Difference::New(..) => {
                edited.push(*item);
                from_here
            }
        };
    }
    edited.extend_from_slice(rest);
    edited
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use portolan_common::model::Body;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::plan::planner::cluster_addresses;
    use crate::plan::testdata::{objects, seeded, slice};

    proptest! {
        #![proptest_config(seeded(100))]

        #[test]
        fn a_list_that_is_kept_up_to_date_equals_one_that_is_merged_anew(
            steps in vec((0..6u8, proptest::option::weighted(0.8, slice()), select(vec!["east", "east", "west"])), 30),
        ) {
            let web = "{kind: Service, metadata: {name: web}, spec: {clusterIP: 10.96.0.1, ports: [{name: http, port: 80}]}}";
            let Body::Service(spec) = objects(web).remove(0).body else { panic!() };
            let (port, address) = cluster_addresses(&spec).next().unwrap();
            let (mut kept, mut slices) = (Candidates::default(), BTreeMap::new());
            for (number, slice, zone) in steps {
                match slice.map(|json| objects(&json.to_string()).remove(0).body) {
                    Some(Body::Slice(slice)) => {
                        slices.insert(number, Arc::new(Slice { name: number.to_string().into(), ..Slice::clone(&slice) }))
                    }
                    _ => slices.remove(&number),
                };
                let service = Service { spec: spec.clone(), slices: slices.values().cloned().collect(), from_endpoints: false };
                let selection = Selection { port: port.clone(), family: Family::V4, zone: Some(zone.into()) };
                let anew = Candidates::default().of(address, &service, selection.clone());
                prop_assert_eq!(kept.of(address, &service, selection), anew);
                prop_assert_eq!(kept.0.len(), usize::from(slices.len() >= MANY_SLICES));
            }
        }
    }
}
