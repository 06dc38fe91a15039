//! Finds what a name stands for, whatever the type that is asked, so that it exists for every type or for none.

use std::net::IpAddr;

use smallvec::SmallVec;

use super::service::{self, ServiceName};
use super::{PodNames, Scheme, Zone, endpoint};
use crate::answer::{Awaited, Context};
use crate::wire::name;

/// What a name that exists stands for.
pub enum Place<'a> {
    Apex,
    /// It has names below it, and no records.
    Parent,
    Version,
    Server,
    Pod(IpAddr),
    Service(ServiceName<'a>),
    Alias(&'a str),
    /// Whether it exists depends on a list that is not there.
    Unknown(Awaited),
}

impl Zone {
    /// `front` holds the name's labels before the zone.
    pub(super) fn locate<'a>(&self, context: &Context<'a>, front: &[u8]) -> Option<Place<'a>> {
        let view = context.view;
        if !view.is_synced() {
            return Some(Place::Unknown(Awaited::View));
        }
        // No name has more labels than `host.cluster.region.service.namespace.svc`, so a seventh is all it takes to know.
        let labels: SmallVec<[&[u8]; 7]> = name::labels(front).take(7).collect();
        let parent = |exists: bool| exists.then_some(Place::Parent);
        match (self.scheme, &*labels) {
            (Scheme::Cluster(_), [front @ .., service, namespace, b"svc"]) => {
                service::locate(self, view.service_named(namespace, service)?, front)
            }
            (_, []) => Some(Place::Apex),
            (_, [b"dns"]) => Some(Place::Parent),
            (Scheme::External { .. }, [b"ns1", b"dns"]) => Some(Place::Server),
            (Scheme::External { .. }, [namespace]) => parent(view.has_namespace(namespace)),
            (Scheme::External { headless }, [front @ .., service, namespace]) => {
                service::locate_external(self, view.service_named(namespace, service)?, front, headless)
            }
            (_, [b"svc"]) | (Scheme::Cluster(_), [b"pod"]) => Some(Place::Parent),
            (_, [b"dns-version"]) => Some(Place::Version),
            (_, [b"ns", b"dns"]) => Some(Place::Server),
            (Scheme::Cluster(_), [namespace, b"svc"]) => parent(view.has_namespace(namespace)),
            (Scheme::Cluster(PodNames::Off), _) => None,
            (Scheme::Cluster(_), [namespace, b"pod"]) => parent(view.has_namespace(namespace)),
            (Scheme::Cluster(names), [address, namespace, b"pod"]) if view.has_namespace(namespace) => {
                let address = endpoint::undash(address)?;
                if names == PodNames::Verified {
                    verified(context, address, namespace)
                } else {
                    Some(Place::Pod(address))
                }
            }
            (Scheme::Clusterset, [front @ .., namespace, b"svc"]) => {
                let Some(imports) = &context.beside.clusterset.known else {
                    return Some(Place::Unknown(Awaited::Clusterset));
                };
                match front {
                    [] => parent(view.has_namespace(namespace) || imports.has_namespace(namespace)),
                    [front @ .., service] => service::locate(self, imports.service_named(namespace, service)?, front),
                }
            }
            _ => None,
        }
    }
}

/// Of the pods on other nodes, only those that are ready endpoints are known.
fn verified<'a>(Context { view, beside, .. }: &Context, address: IpAddr, namespace: &[u8]) -> Option<Place<'a>> {
    let mut services = view.services_at(address).map(|service| &service.spec);
    let mut pods = beside.pods.known.iter().flat_map(|pods| pods.at(address));
    if services.any(|it| it.key.namespace().as_bytes() == namespace && !it.cluster_ips().contains(&address))
        || pods.any(|pod| pod.namespace.as_bytes() == namespace && !pod.is_terminating)
    {
        return Some(Place::Pod(address));
    }
    beside.pods.is_awaited().then_some(Place::Unknown(Awaited::Pods))
}
