//! The zones that are made from Services: the cluster domain, that of the cluster set, and external zones.

mod endpoint;
mod place;
mod reverse;
mod roster;
mod service;

use std::net::IpAddr;

use foldhash::HashSet;
use portolan_common::cache::View;
use portolan_common::config::{DnsConfig, Domain, ExternalZone};
use portolan_common::model::{Service, ServiceKey};
use smallvec::SmallVec;

use self::place::Place;
pub use self::reverse::Reverse;
use self::roster::{Member, Roster};
use super::{Context, Found, sorted};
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
const EXTERNAL_SOA_LABELS: [&[u8]; 2] = [b"\x03ns1\x03dns", b"\x0ahostmaster\x03dns"];
const MAX_SOA_TTL: u32 = 300;

pub struct Zone {
    pub name: Box<[u8]>,
    pub ttl: u32,
    scheme: Scheme,
    ignores_empty_services: bool,
    soa_labels: [&'static [u8]; 2],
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

/// How names are laid out in a zone.
#[derive(Clone, Copy)]
enum Scheme {
    Cluster(PodNames),
    Clusterset,
    /// With no `svc` in its names.
    External {
        headless: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PodNames {
    Off,
    Any,
    Verified,
}

impl Zone {
    pub fn cluster<'a>(config: &DnsConfig, configured: impl Iterator<Item = &'a [u8]>) -> Self {
        let pod_names = match (config.pod_names, config.verify_pod_names) {
            (false, _) => PodNames::Off,
            (true, false) => PodNames::Any,
            (true, true) => PodNames::Verified,
        };
        let zone = Self::new(config, &config.cluster_domain, Scheme::Cluster(pod_names), SOA_LABELS);
        let parents = configured.flat_map(|name| name::ancestry(name).skip(1));
        Self { parents: parents.filter(|it| name::below(it, &zone.name).is_some()).map(Box::from).collect(), ..zone }
    }

    pub fn clusterset(config: &DnsConfig) -> Self {
        Self::new(config, &config.clusterset_domain, Scheme::Clusterset, SOA_LABELS)
    }

    pub fn external(config: &DnsConfig, own: &ExternalZone) -> Self {
        let zone = Self::new(config, &own.zone, Scheme::External { headless: own.headless }, EXTERNAL_SOA_LABELS);
        Self { ttl: own.ttl.map_or(zone.ttl, seconds), ..zone }
    }

    fn new(config: &DnsConfig, domain: &Domain, scheme: Scheme, soa_labels: [&'static [u8]; 2]) -> Self {
        let zone = name::of(domain);
        let server_name: Box<[u8]> = [soa_labels[0], &*zone].concat().into();
        Self {
            ttl: seconds(config.ttl),
            scheme,
            ignores_empty_services: config.ignore_empty_services,
            soa_labels,
            soa_names: [&*server_name, soa_labels[1], &*zone].concat().into(),
            server_name,
            dns_service: config.service.clone(),
            dns_addresses: sorted(&config.addresses),
            parents: HashSet::default(),
            rosters: PerService::new(match config.endpoint_pod_names {
                true => |service| Roster::new(service, true),
                false => |service| Roster::new(service, false),
            }),
            name: zone,
        }
    }

    /// Answers for `owner` with the records of `name`, which has the labels `front` before the zone.
    pub(super) fn answer<'a>(
        &self,
        context: &Context<'a>,
        owner: &[u8],
        name: &[u8],
        front: &[u8],
        reply: &mut Reply,
        shuffler: &mut Shuffler,
    ) -> Found<'a> {
        let (view, before) = (context.view, reply.answers());
        let place = self.locate(context, front).or_else(|| self.parents.contains(name).then_some(Place::Parent));
        let rcode = if place.is_some() { Rcode::NOERROR } else { Rcode::NXDOMAIN };
        match (place, reply.kind()) {
            (Some(Place::Alias(target)), _) => return Found::Alias { target, ttl: self.ttl },
            (Some(Place::Unknown(awaited)), _) => return Found::Lacks(awaited),
            (Some(Place::Service(service)), _) => service.answer(self, owner, reply, shuffler),
            (Some(Place::Pod(address)), _) => reply.few_addresses(owner, self.ttl, &[address]),
            (Some(Place::Server), _) => reply.few_addresses(owner, self.ttl, &self.server_addresses(view)),
            (Some(Place::Version), Type::TXT) => {
                reply.record(Section::Answer, owner, Type::TXT, SCHEMA_VERSION_TTL, SCHEMA_VERSION);
            }
            (Some(Place::Apex), Type::SOA) => self.soa(view, Section::Answer, owner, reply),
            (Some(Place::Apex), Type::NS) => self.name_server(view, owner, reply),
            _ => {}
        }
        if reply.answers() == before && !reply.is_draft {
            self.soa(view, Section::Authority, &self.name, reply);
        }
        Found::Done(rcode)
    }

    /// The name of a Service, or of one of its endpoints. `None` if that is too long for DNS.
    fn name_of(&self, service: &Service, endpoint: Option<&Member>) -> Option<Name> {
        let (key, svc) = (&service.spec.key, (!matches!(self.scheme, Scheme::External { .. })).then_some(&b"svc"[..]));
        let labels =
            endpoint.into_iter().flat_map(Member::labels).chain([key.name(), key.namespace()].map(str::as_bytes));
        Name::join(labels.chain(svc), &self.name)
    }

    fn soa(&self, view: &View, section: Section, owner: &[u8], reply: &mut Reply) {
        let [refresh, retry, expiry] = SOA_TIMERS;
        let (numbers, ttl) =
            ([view.serial(), refresh, retry, expiry, self.ttl].map(u32::to_be_bytes), self.ttl.min(MAX_SOA_TTL));
        if section == Section::Authority && reply.negative_soa_in(owner, ttl, self.soa_labels, numbers.as_flattened()) {
            return;
        }
        let mut data = SmallVec::<[u8; 512]>::from_slice(&self.soa_names);
        data.extend_from_slice(numbers.as_flattened());
        reply.record(section, owner, Type::SOA, ttl, &data);
    }

    fn dns_service<'a>(&self, view: &'a View) -> Option<&'a Service> {
        view.dns_service(self.dns_service.as_ref()).filter(|_| self.dns_addresses.is_empty()).map(|service| &**service)
    }

    fn server_addresses(&self, view: &View) -> SmallVec<[IpAddr; 4]> {
        match (self.scheme, self.dns_service(view)) {
            (Scheme::External { .. }, found) => found.map(service::external_addresses).unwrap_or_default(),
            (_, found) => found.map_or(&*self.dns_addresses, |service| service.spec.cluster_ips()).into(),
        }
    }

    fn name_server(&self, view: &View, owner: &[u8], reply: &mut Reply) {
        let service = self.dns_service(view).filter(|_| matches!(self.scheme, Scheme::Cluster(_)));
        let service = service.and_then(|service| self.name_of(service, None));
        let server = service.as_deref().unwrap_or(&self.server_name);
        reply.record(Section::Answer, owner, Type::NS, self.ttl, server);
        reply.optional(|reply| {
            for address in self.server_addresses(view) {
                reply.address(Section::Additional, server, self.ttl, address);
            }
        });
    }
}
