//! Keeps the plans in step with the view, and settles which Service gets an address that several claim.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use portolan_common::cache::View;
use portolan_common::config::{FailoverConfig, ProxyConfig};
use portolan_common::model::{
    Exposure, Family, Node, Protocol, Service, ServiceKey, ServicePort, ServiceSpec, TrafficPolicy,
};
use smallvec::SmallVec;

use crate::plan::candidates::{Candidates, Selection};
use crate::plan::failover::{Evidence, Judge, Verdicts};
use crate::plan::{Address, Change, Failover, Frontend, FrontendKind, Plan, Plans, merged, topology};

/// Of one update. `status` lists the rest.
const CONFLICTS_LOGGED: usize = 10;

#[derive(Default)]
pub struct Planner {
    /// Whether `externalIPs` are left out. Such an address is never claimed, so it takes nothing from another Service.
    ignores_external_ips: bool,
    node: Node,
    /// No Service may take these as external addresses: we would cut off our own watch, and could never undo it.
    api_servers: Vec<SocketAddr>,
    /// The frontends on which this daemon answers DNS.
    own_dns: Vec<Address>,
    /// The Services that we proxy, as they were when they made their claims.
    specs: HashMap<ServiceKey, Arc<ServiceSpec>>,
    /// Sorted, so the first one wins.
    claims: HashMap<Address, SmallVec<[Claim; 1]>>,
    plans: Plans,
    candidates: Candidates,
    /// How many this update has found.
    new_conflicts: usize,
    judge: Judge,
}

/// A ClusterIP beats an external address, which anyone who can write a Service may name. Then the older Service wins.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    external: bool,
    created: i64,
    service: ServiceKey,
}

impl Planner {
    pub(crate) fn new(config: &ProxyConfig) -> Self {
        Self { ignores_external_ips: !config.external_ips, ..Self::default() }
    }

    /// Whether the configuration lets Services have this kind of frontend.
    pub(crate) fn allows(&self, kind: FrontendKind) -> bool {
        kind != FrontendKind::ExternalIp || !self.ignores_external_ips
    }

    pub fn plans(&self) -> &Plans {
        &self.plans
    }

    /// The Service that gets a packet which the node has taken for one, and which may be for a NodePort.
    pub(crate) fn service_at(&self, address: Address) -> Option<&ServiceKey> {
        self.winner(address).or_else(|| self.winner(Address { ip: address.family().unspecified(), ..address }))
    }

    /// Each Service that claims an address in vain, and why.
    pub(crate) fn conflicts(&self) -> impl Iterator<Item = (&ServiceKey, String)> {
        self.claims.iter().flat_map(move |(&address, claims)| {
            let losers = claims.iter().filter(move |claim| self.winner(address) != Some(&claim.service));
            losers.map(move |claim| {
                (&claim.service, format!("{address} is left out, because {} has it", self.holder(address)))
            })
        })
    }

    /// Gives the Services that must be planned again.
    pub(crate) fn set_own_dns(&mut self, frontends: &[Address]) -> Vec<ServiceKey> {
        if self.own_dns == frontends {
            return Vec::new();
        }
        let old = std::mem::replace(&mut self.own_dns, frontends.into());
        old.iter().chain(frontends).filter_map(|address| self.winner(*address).cloned()).collect()
    }

    /// Takes in what connections have met, and gives the Services that must be planned again.
    pub(crate) fn weigh(&mut self, now: Instant, evidence: &Evidence, config: &FailoverConfig) -> Vec<ServiceKey> {
        self.judge.weigh(now, evidence, &self.plans, config)
    }

    pub(crate) fn judge(&self) -> &Judge {
        &self.judge
    }

    /// Plans the `changed` Services again, and any that they take an address from or leave one to.
    pub fn update(&mut self, view: &View, changed: impl IntoIterator<Item = ServiceKey>) -> Vec<Change> {
        let mut stale: HashSet<_> = changed.into_iter().collect();
        let node = view.node().cloned().unwrap_or_default();
        if (&node.zone, &node.addresses) != (&self.node.zone, &self.node.addresses) {
            stale.extend(self.specs.keys().cloned());
        }
        self.node = node;
        let api_servers = view.api_servers();
        if api_servers != self.api_servers {
            for &server in api_servers.iter().chain(&self.api_servers) {
                let claims =
                    self.claims.get(&Address { ip: server.ip(), protocol: Protocol::Tcp, port: server.port() });
                stale.extend(claims.into_iter().flatten().map(|claim| claim.service.clone()));
            }
            self.api_servers = api_servers;
        }

        let mut abandoned = HashSet::default();
        let mut rivals = Vec::new();
        for key in &stale {
            let spec = view.service(key).map(|service| &service.spec).filter(|spec| is_proxied(spec));
            if self.specs.get(key) == spec {
                continue;
            }
            if let Some(old) = self.specs.remove(key) {
                abandoned.extend(self.owned_by(&old));
                self.claim(&old, false, &mut rivals);
            }
            if let Some(new) = spec {
                self.claim(new, true, &mut rivals);
                self.specs.insert(key.clone(), new.clone());
            }
        }
        stale.extend(rivals);
        if let more @ 1.. = std::mem::take(&mut self.new_conflicts).saturating_sub(CONFLICTS_LOGGED) {
            tracing::warn!("{more} more addresses are left out for another Service: see `portolan status`");
        }

        let mut changes = Vec::new();
        for service in stale.iter().filter_map(|key| view.service(key)).filter(|service| is_proxied(&service.spec)) {
            for (port, address) in cluster_addresses(&service.spec) {
                if self.winner(address) == Some(&service.spec.key) {
                    abandoned.remove(&address);
                    let plan = self.plan(service, port, address);
                    if self.plans.get(&address).is_none_or(|old| **old != plan) {
                        let new = Arc::new(plan);
                        changes.push(Change { old: self.plans.insert(address, new.clone()), new: Some(new) });
                    }
                }
            }
        }
        abandoned.iter().for_each(|address| self.candidates.forget(*address));
        let gone = abandoned.into_iter().filter_map(|address| self.plans.remove(&address));
        changes.extend(gone.map(|old| Change { old: Some(old), new: None }));
        changes
    }

    fn owned_by<'a>(&'a self, spec: &'a ServiceSpec) -> impl Iterator<Item = Address> {
        let addresses = cluster_addresses(spec).map(|(_, address)| address);
        addresses.filter(|address| self.plans.get(address).is_some_and(|plan| plan.service == spec.key))
    }

    fn winner(&self, address: Address) -> Option<&ServiceKey> {
        let claim = self.claims.get(&address)?.first()?;
        (!claim.external || !self.is_api_server(address)).then_some(&claim.service)
    }

    fn is_api_server(&self, address: Address) -> bool {
        address.protocol == Protocol::Tcp && self.api_servers.contains(&address.socket())
    }

    /// Who has an address, in words.
    pub(crate) fn holder(&self, address: Address) -> String {
        self.winner(address).map_or("an API server".into(), |service| format!("Service {service}"))
    }

    /// Makes or withdraws all claims of a Service, and notes whom that may affect.
    fn claim(&mut self, spec: &ServiceSpec, make: bool, rivals: &mut Vec<ServiceKey>) {
        for frontend in cluster_addresses(spec).flat_map(|(port, address)| frontends(spec, port, address)) {
            if !self.allows(frontend.kind) {
                continue;
            }
            let external = frontend.kind != FrontendKind::ClusterIp;
            let claim = Claim { external, created: spec.created, service: spec.key.clone() };
            let claims = self.claims.entry(frontend.address).or_default();
            rivals.extend(claims.first().map(|winner| winner.service.clone()));
            if make {
                claims.insert(claims.partition_point(|other| *other < claim), claim);
                if let Some(loser) = claims.iter().rev().find(|claim| claim.service != claims[0].service) {
                    let loser = if claims[0].service == spec.key { &loser.service } else { &spec.key };
                    let (address, winner) = (frontend.address, &claims[0].service);
                    self.new_conflicts += 1;
                    if self.new_conflicts <= CONFLICTS_LOGGED {
                        tracing::warn!("Service {loser}: {address} is left out, because Service {winner} has it");
                    }
                }
            } else {
                claims.retain(|other| other.service != spec.key);
                match claims.first() {
                    Some(winner) => rivals.push(winner.service.clone()),
                    None => drop(self.claims.remove(&frontend.address)),
                }
            }
        }
    }

    fn plan(&mut self, service: &Service, port: &ServicePort, address: Address) -> Plan {
        let spec = &service.spec;
        let mut frontends: SmallVec<[Frontend; 1]> = frontends(spec, port, address)
            .filter(|frontend| self.allows(frontend.kind) && self.winner(frontend.address) == Some(&spec.key))
            .collect();
        let mut seen = HashSet::default();
        if frontends.len() > 1 {
            frontends.retain(|frontend| seen.insert(frontend.address));
        }
        let wants_local = frontends.iter().any(|frontend| frontend.policy == TrafficPolicy::Local);
        let own_dns = self.own_dns.contains(&address);
        // Queries for our own DNS do not follow these backends, so what they meet says nothing about them.
        let fails_over = spec.failover && address.protocol != Protocol::Udp && !own_dns;
        let verdicts = self.judge.verdicts(address).filter(|_| fails_over);
        let sticky = verdicts.filter(|_| spec.affinity.is_some());
        let selection = Selection { port: port.clone(), family: address.family(), zone: self.node.zone.clone() };
        let candidates = self.candidates.of(address, service, selection);
        let choice = topology::choose(&candidates, &self.node, wants_local, own_dns, verdicts);
        let balanced = frontends.iter().any(|frontend| frontend.kind == FrontendKind::LoadBalancer);
        let exposure = spec.exposure.as_deref().filter(|_| balanced);
        Plan {
            service: spec.key.clone(),
            address,
            frontends,
            cluster: choice.cluster,
            local: choice.local,
            draining: choice.draining,
            source_ranges: exposure.and_then(|exposure| source_ranges(exposure, address.family(), &self.node)),
            affinity: spec.affinity,
            scheduler: spec.scheduler.clone(),
            failover: Failover {
                is_on: fails_over,
                ejected: choice.ejected,
                doubted: sticky.into_iter().flat_map(Verdicts::failing_known_clients).collect(),
                has_spares: choice.has_spares,
                is_suspected: verdicts.is_some_and(|it| it.is_suspected),
                refusals: verdicts.map(|it| it.refusals).unwrap_or_default(),
            },
        }
    }
}

fn is_proxied(spec: &ServiceSpec) -> bool {
    !spec.other_proxy && !spec.cluster_ips().is_empty()
}

pub(crate) fn cluster_addresses(spec: &ServiceSpec) -> impl Iterator<Item = (&ServicePort, Address)> {
    spec.ports.iter().flat_map(|port| {
        spec.cluster_ips().iter().map(move |&ip| (port, Address { ip, protocol: port.protocol, port: port.port }))
    })
}

/// Every frontend that a port asks for in the family of its `cluster` address, in the order of their kinds.
pub(crate) fn frontends<'a>(
    spec: &'a ServiceSpec,
    port: &ServicePort,
    cluster: Address,
) -> impl Iterator<Item = Frontend> + 'a {
    let exposure = spec.exposure.as_deref();
    let policy = exposure.map(|exposure| exposure.policy).unwrap_or_default();
    let external = move |kind, ips: Option<&'a Vec<IpAddr>>| {
        let ips = ips.into_iter().flatten().filter(move |ip| Family::of(**ip) == cluster.family());
        ips.map(move |&ip| Frontend { kind, address: Address { ip, ..cluster }, policy })
    };
    let node_port = port.node_port.map(|port| Frontend {
        kind: FrontendKind::NodePort,
        address: Address { ip: cluster.family().unspecified(), port, ..cluster },
        policy,
    });
    std::iter::once(Frontend { kind: FrontendKind::ClusterIp, address: cluster, policy: spec.internal_policy })
        .chain(node_port)
        .chain(external(FrontendKind::LoadBalancer, exposure.map(|exposure| &exposure.load_balancer_ips)))
        .chain(external(FrontendKind::ExternalIp, exposure.map(|exposure| &exposure.external_ips)))
}

/// As in kube-proxy, a list that names only the other family leaves this one open.
fn source_ranges(exposure: &Exposure, family: Family, node: &Node) -> Option<Box<[IpNet]>> {
    let listed = exposure.source_ranges.as_ref()?;
    let mut ranges: Vec<_> = listed.iter().copied().filter(|range| Family::of(range.addr()) == family).collect();
    if ranges.is_empty() && !listed.is_empty() {
        return None;
    }
    // A node that holds the load balancer's address uses it as the source when it connects to it.
    if node.addresses.iter().any(|address| ranges.iter().any(|range| range.contains(address))) {
        let own = exposure.load_balancer_ips.iter().filter(|ip| Family::of(**ip) == family);
        ranges.extend(own.copied().map(IpNet::from));
    }
    Some(merged(&ranges).into())
}

#[cfg(test)]
mod tests;
