//! A Service's own name, and the names of its endpoints and ports below it.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use portolan_common::model::{Protocol, Service, ServicePort, Target};
use smallvec::SmallVec;

use super::roster::{Destination, Group, Labelled, Roster};
use super::{Place, Zone};
use crate::wire::{Name, Reply, Section, Shuffler, Type};

pub struct ServiceName<'a> {
    service: &'a Service,
    leads_to: LeadsTo<'a>,
}

enum LeadsTo<'a> {
    /// With the port that the name is for, if any.
    ClusterIp(Option<&'a ServicePort>),
    /// The same for the addresses outside the cluster.
    External(Option<&'a ServicePort>),
    Endpoints(Arc<Roster>, Part),
}

/// A part of a roster.
#[derive(Clone, Copy)]
enum Part {
    Whole,
    Member(u32),
    Port(usize),
}

/// Finds the name that has the labels `front` before the Service's own.
pub(super) fn locate<'a>(zone: &Zone, service: &'a Arc<Service>, front: &[&[u8]]) -> Option<Place<'a>> {
    if let Target::ExternalName(target) = &service.spec.target {
        // The API accepts an address here, but as a name it leads nowhere.
        return (front.is_empty() && target.parse::<Ipv4Addr>().is_err()).then_some(Place::Alias(target));
    }
    if zone.ignores_empty_services && !service.endpoints().any(|endpoint| endpoint.ready) {
        return None;
    }
    let leads_to = match *front {
        [] if service.spec.target != Target::Headless => LeadsTo::ClusterIp(None),
        [] => LeadsTo::Endpoints(Some(zone.rosters.of(service)).filter(|it| !it.members.is_empty())?, Part::Whole),
        [[b'_', protocol @ ..]] => return find_port(zone, service, None, protocol).map(|_| Place::Parent),
        [[b'_', port @ ..], [b'_', protocol @ ..]] => find_port(zone, service, Some(port), protocol)?,
        _ => {
            let roster = zone.rosters.of(service);
            match roster.labelled(front)? {
                Labelled::Member(member) => LeadsTo::Endpoints(roster, Part::Member(member)),
                Labelled::Parent => return Some(Place::Parent),
            }
        }
    };
    Some(Place::Service(ServiceName { service, leads_to }))
}

/// [`locate`], in an external zone.
pub(super) fn locate_external<'a>(
    zone: &Zone,
    service: &'a Arc<Service>,
    front: &[&[u8]],
    with_headless: bool,
) -> Option<Place<'a>> {
    let hostname = load_balancer_hostname(service);
    if hostname.is_none() && external_addresses(service).is_empty() {
        return (with_headless && service.spec.target == Target::Headless).then(|| locate(zone, service, front))?;
    }
    let port = match (front, hostname) {
        ([], Some(hostname)) => return Some(Place::Alias(hostname)),
        ([], None) => None,
        ([[b'_', protocol @ ..]], _) => return own_port(service, None, protocol).map(|_| Place::Parent),
        ([[b'_', port @ ..], [b'_', protocol @ ..]], _) => Some(own_port(service, Some(port), protocol)?),
        _ => return None,
    };
    Some(Place::Service(ServiceName { service, leads_to: LeadsTo::External(port) }))
}

/// Sorted.
pub(super) fn external_addresses(service: &Service) -> SmallVec<[IpAddr; 4]> {
    let lists = service.spec.exposure.iter().flat_map(|it| [&it.external_ips, &it.load_balancer_ips, &it.proxy_ips]);
    let mut addresses: SmallVec<_> = lists.flatten().copied().collect();
    addresses.sort_unstable();
    addresses.dedup();
    addresses
}

/// A name cannot have both a CNAME and addresses.
fn load_balancer_hostname(service: &Service) -> Option<&str> {
    service.spec.exposure.as_ref()?.load_balancer_hostname.as_deref().filter(|_| external_addresses(service).is_empty())
}

/// A named port that has an SRV record: this one, or any. Those of a headless Service come from its slices.
fn find_port<'a>(zone: &Zone, service: &'a Arc<Service>, port: Option<&[u8]>, protocol: &[u8]) -> Option<LeadsTo<'a>> {
    if service.spec.target == Target::Headless {
        let roster = zone.rosters.of(service);
        let port = roster.ports.iter().position(|it| is_port(&it.name, it.protocol, port, protocol))?;
        Some(LeadsTo::Endpoints(roster, Part::Port(port)))
    } else {
        Some(LeadsTo::ClusterIp(Some(own_port(service, port, protocol)?)))
    }
}

fn own_port<'a>(service: &'a Service, port: Option<&[u8]>, protocol: &[u8]) -> Option<&'a ServicePort> {
    service.spec.ports.iter().find(|it| is_port(&it.name, it.protocol, port, protocol))
}

fn is_port(name: &str, over: Protocol, port: Option<&[u8]>, protocol: &[u8]) -> bool {
    !name.is_empty()
        && over.name().as_bytes().eq_ignore_ascii_case(protocol)
        && port.is_none_or(|port| name.as_bytes().eq_ignore_ascii_case(port))
}

impl ServiceName<'_> {
    pub fn answer(&self, zone: &Zone, owner: &[u8], reply: &mut Reply, shuffler: &mut Shuffler) {
        let (service, own_name) = (self.service, || zone.name_of(self.service, None));
        match (&self.leads_to, reply.kind()) {
            (LeadsTo::ClusterIp(port), Type::SRV) => {
                self.own_srv(zone, *port, owner, (own_name(), service.spec.cluster_ips()), reply);
            }
            (LeadsTo::External(port), Type::SRV) => {
                let target = load_balancer_hostname(service).map_or_else(own_name, Name::parse);
                self.own_srv(zone, *port, owner, (target, &external_addresses(service)), reply);
            }
            (LeadsTo::ClusterIp(None), _) => reply.few_addresses(owner, zone.ttl, service.spec.cluster_ips()),
            (LeadsTo::External(None), _) => reply.addresses(owner, zone.ttl, &external_addresses(service), shuffler),
            (LeadsTo::ClusterIp(Some(_)) | LeadsTo::External(Some(_)), _) => {}
            (LeadsTo::Endpoints(roster, part), kind) => {
                let group = match *part {
                    Part::Whole => &roster.whole,
                    Part::Member(member) => &roster.member(member).group,
                    Part::Port(port) => &roster.ports[port].group,
                };
                if kind == Type::SRV {
                    self.endpoints_srv(zone, roster, group, owner, reply, shuffler);
                } else {
                    reply.addresses(owner, zone.ttl, &group.addresses, shuffler);
                }
            }
        }
    }

    /// The Service's own ports, at a name with these addresses.
    fn own_srv(
        &self,
        zone: &Zone,
        port: Option<&ServicePort>,
        owner: &[u8],
        (target, addresses): (Option<Name>, &[IpAddr]),
        reply: &mut Reply,
    ) {
        let Some(target) = target else { return };
        let ports = port.map_or(&*self.service.spec.ports, std::slice::from_ref);
        let pairs = (ports.len() * addresses.len().max(1)) as u32;
        // Ports that differ only in their protocol give the same record.
        let mut numbers: SmallVec<[u16; 16]> = ports.iter().map(|port| port.port).collect();
        numbers.sort_unstable();
        numbers.dedup();
        numbers.iter().for_each(|port| srv(zone, owner, pairs, *port, &target, reply));
        let mut addresses: SmallVec<[IpAddr; 2]> = addresses.iter().copied().filter(|_| pairs > 0).collect();
        addresses.sort_unstable();
        reply.optional(|reply| {
            addresses.iter().for_each(|address| reply.address(Section::Additional, &target, zone.ttl, *address));
        });
    }

    fn endpoints_srv(
        &self,
        zone: &Zone,
        roster: &Roster,
        group: &Group,
        owner: &[u8],
        reply: &mut Reply,
        shuffler: &mut Shuffler,
    ) {
        let name_of = |member| zone.name_of(self.service, Some(roster.member(member)));
        let write = |reply: &mut Reply, to: &Destination| {
            name_of(to.member).inspect(|target| srv(zone, owner, group.pairs, to.port, target, reply));
        };
        // A whole answer keeps its order. Of one that does not fit, each client gets another part.
        if !reply.optional(|reply| reply.each(&group.destinations, write)) {
            return reply.each(shuffler.shuffled(&group.destinations), write);
        }
        reply.optional(|reply| {
            reply.each(group.destinations.chunk_by(|a, b| a.member == b.member), |reply, same| {
                let Some(target) = name_of(same[0].member) else { return };
                reply.each(&roster.member(same[0].member).group.addresses, |reply, address| {
                    reply.address(Section::Additional, &target, zone.ttl, *address);
                });
            });
        });
    }
}

/// The weights of `pairs` records add up to about 100.
fn srv(zone: &Zone, owner: &[u8], pairs: u32, port: u16, target: &[u8], reply: &mut Reply) {
    let weight = (100 / pairs.max(1)).max(1) as u16;
    let mut data = SmallVec::<[u8; 512]>::from_slice([0, weight, port].map(u16::to_be_bytes).as_flattened());
    data.extend_from_slice(target);
    reply.record(Section::Answer, owner, Type::SRV, zone.ttl, &data);
}
