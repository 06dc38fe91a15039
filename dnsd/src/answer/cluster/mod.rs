//! The cluster domain. A name is first located, whatever its type, so that it exists for every type or for none.

mod endpoint;
mod reverse;
mod roster;
mod service;

use std::net::IpAddr;

use foldhash::HashSet;
use portolan_common::cache::View;
use portolan_common::config::DnsConfig;
use portolan_common::model::{Service, ServiceKey};
use smallvec::SmallVec;

pub use self::reverse::Reverse;
use self::roster::Roster;
use self::service::ServiceName;
use super::{Found, sorted};
use crate::per_service::PerService;
use crate::ttl::seconds;
use crate::wire::{Name, Rcode, Reply, Section, Shuffler, Type, name};

/// The version of the Kubernetes DNS specification, as TXT data.
const SCHEMA_VERSION: &[u8] = b"\x051.1.0";
const SCHEMA_VERSION_TTL: u32 = 28_800;
/// Refresh, retry and expiry. They matter only to secondaries, and there are none.
const SOA_TIMERS: [u32; 3] = [7200, 1800, 86_400];
/// The name server and the mailbox, before the zone.
const SOA_LABELS: [&[u8]; 2] = [b"\x02ns\x03dns", b"\x0ahostmaster"];
const MAX_SOA_TTL: u32 = 300;

pub struct Zone {
    pub name: Box<[u8]>,
    pub ttl: u32,
    pod_names: bool,
    /// `ns.dns` in the zone.
    server_name: Box<[u8]>,
    /// The two names that an SOA starts with.
    soa_names: Box<[u8]>,
    /// The configured DNS Service, and the addresses that stand in for it.
    dns_service: Option<ServiceKey>,
    dns_addresses: Vec<IpAddr>,
    /// Names that exist because the configuration puts names below them.
    parents: HashSet<Box<[u8]>>,
    rosters: PerService<Roster>,
}

/// What a name that exists stands for.
enum Place<'a> {
    Apex,
    /// It has names below it, and no records.
    Parent,
    Version,
    Server,
    Pod(IpAddr),
    Service(ServiceName<'a>),
    Alias(&'a str),
}

impl Zone {
    pub fn new<'a>(config: &DnsConfig, configured: impl Iterator<Item = &'a [u8]>) -> Self {
        let zone = name::of(&config.cluster_domain);
        let server_name: Box<[u8]> = [SOA_LABELS[0], &*zone].concat().into();
        let parents = configured.flat_map(|name| name::ancestry(name).skip(1));
        Self {
            ttl: seconds(config.ttl),
            pod_names: config.pod_names,
            soa_names: [&*server_name, SOA_LABELS[1], &*zone].concat().into(),
            server_name,
            dns_service: config.service.clone(),
            dns_addresses: sorted(&config.addresses),
            parents: parents.filter(|parent| name::below(parent, &zone).is_some()).map(Box::from).collect(),
            rosters: PerService::new(Roster::new),
            name: zone,
        }
    }

    /// Answers for `owner` with the records of `name`, which has the labels `front` before the zone.
    pub(super) fn answer<'a>(
        &self,
        view: &'a View,
        owner: &[u8],
        name: &[u8],
        front: &[u8],
        reply: &mut Reply,
        shuffler: &mut Shuffler,
    ) -> Found<'a> {
        let before = reply.answers();
        let place = self.locate(view, front).or_else(|| self.parents.contains(name).then_some(Place::Parent));
        let rcode = if place.is_some() { Rcode::NOERROR } else { Rcode::NXDOMAIN };
        match (place, reply.kind()) {
            (Some(Place::Alias(target)), _) => return Found::Alias(target),
            (Some(Place::Service(service)), _) => service.answer(self, owner, reply, shuffler),
            (Some(Place::Pod(address)), _) => reply.few_addresses(owner, self.ttl, &[address]),
            (Some(Place::Server), _) => reply.few_addresses(owner, self.ttl, self.server_addresses(view)),
            (Some(Place::Version), Type::TXT) => {
                reply.record(Section::Answer, owner, Type::TXT, SCHEMA_VERSION_TTL, SCHEMA_VERSION);
            }
            (Some(Place::Apex), Type::SOA) => self.soa(view, Section::Answer, owner, reply),
            (Some(Place::Apex), Type::NS) => self.name_server(view, owner, reply),
            _ => {}
        }
        if reply.answers() == before {
            self.soa(view, Section::Authority, &self.name, reply);
        }
        Found::Done(rcode)
    }

    fn locate<'a>(&self, view: &'a View, front: &[u8]) -> Option<Place<'a>> {
        // No name has more labels than `_port._protocol.service.namespace.svc`, so a sixth is all it takes to know.
        let labels: SmallVec<[&[u8]; 6]> = name::labels(front).take(6).collect();
        match *labels {
            [] => Some(Place::Apex),
            [b"svc" | b"pod" | b"dns"] => Some(Place::Parent),
            [b"dns-version"] => Some(Place::Version),
            [b"ns", b"dns"] => Some(Place::Server),
            [namespace, b"svc"] => view.has_namespace(namespace).then_some(Place::Parent),
            [namespace, b"pod"] if self.pod_names => view.has_namespace(namespace).then_some(Place::Parent),
            [address, namespace, b"pod"] if self.pod_names && view.has_namespace(namespace) => {
                endpoint::undash(address).map(Place::Pod)
            }
            [ref front @ .., service, namespace, b"svc"] if front.len() <= 2 => {
                service::locate(self, view.service_named(namespace, service)?, front)
            }
            _ => None,
        }
    }

    /// The name of a Service, or of one of its endpoints. `None` if that is too long for DNS.
    fn name_of(&self, service: &Service, endpoint: Option<&[u8]>) -> Option<Name> {
        let key = &service.spec.key;
        Name::join(endpoint.into_iter().chain([key.name().as_bytes(), key.namespace().as_bytes(), b"svc"]), &self.name)
    }

    fn soa(&self, view: &View, section: Section, owner: &[u8], reply: &mut Reply) {
        let [refresh, retry, expiry] = SOA_TIMERS;
        let (numbers, ttl) =
            ([view.serial(), refresh, retry, expiry, self.ttl].map(u32::to_be_bytes), self.ttl.min(MAX_SOA_TTL));
        if section == Section::Authority && reply.negative_soa_in(owner, ttl, SOA_LABELS, numbers.as_flattened()) {
            return;
        }
        let mut data = SmallVec::<[u8; 512]>::from_slice(&self.soa_names);
        data.extend_from_slice(numbers.as_flattened());
        reply.record(section, owner, Type::SOA, ttl, &data);
    }

    fn dns_service<'a>(&self, view: &'a View) -> Option<&'a Service> {
        view.dns_service(self.dns_service.as_ref()).filter(|_| self.dns_addresses.is_empty()).map(|service| &**service)
    }

    fn server_addresses<'a>(&'a self, view: &'a View) -> &'a [IpAddr] {
        self.dns_service(view).map_or(&self.dns_addresses, |service| service.spec.cluster_ips())
    }

    fn name_server(&self, view: &View, owner: &[u8], reply: &mut Reply) {
        let service = self.dns_service(view).and_then(|service| self.name_of(service, None));
        let server = service.as_deref().unwrap_or(&self.server_name);
        reply.record(Section::Answer, owner, Type::NS, self.ttl, server);
        reply.optional(|reply| {
            for address in self.server_addresses(view) {
                reply.address(Section::Additional, server, self.ttl, *address);
            }
        });
    }
}
