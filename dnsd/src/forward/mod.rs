//! Forwarding. A route holds the upstreams of one zone, and one cache serves all routes.

mod cache;
mod connection;
mod datagram;
mod edns;
mod entry;
mod exchange;
mod key;
mod lookup;
mod pool;
mod relevant;
mod route;
mod tls;
mod upstream;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use portolan_common::config::{DnsCacheConfig, DnsConfig, UpstreamAddress, UpstreamPolicy, UpstreamTransport};

use self::cache::Cache;
pub use self::entry::Entry;
pub use self::key::Key;
use self::lookup::Flight;
pub use self::lookup::Lookup;
pub use self::route::Route;
pub use self::upstream::Fitness;
use self::upstream::Upstream;
use crate::Error;
use crate::fairness::Shares;
use crate::stats::UpstreamStats;
use crate::ttl::seconds;
use crate::wire::name;

/// All that a forwarder is built from. While this stays the same, so do its cache and what it knows of upstreams.
#[derive(PartialEq)]
pub struct Plan {
    /// The root is among the zones, unless forwarding is off.
    zones: Vec<(Box<[u8]>, Vec<UpstreamAddress>)>,
    follows_resolv_conf: bool,
    excepted: Vec<Box<[u8]>>,
    cluster_domain: Box<[u8]>,
    policy: UpstreamPolicy,
    ca_file: Option<PathBuf>,
    cache: DnsCacheConfig,
    /// The names of its `zones`.
    cache_zones: Vec<Box<[u8]>>,
    max_concurrent: usize,
}

/// How the answers for one name are cached.
struct Caching {
    is_kept: bool,
    max_ttl: u32,
    max_negative_ttl: u32,
    prefetch: bool,
    serve_stale: Duration,
}

impl Plan {
    /// `nameservers` are those of resolv.conf.
    pub fn new(config: &DnsConfig, nameservers: &[UpstreamAddress]) -> Self {
        let default = if config.upstreams.is_empty() { nameservers } else { &config.upstreams };
        let stubs = config.stub_zones.iter().map(|(zone, upstreams)| (name::of(zone), upstreams.clone()));
        Self {
            zones: stubs.chain([(name::ROOT.into(), default.to_vec())]).filter(|_| config.forward).collect(),
            follows_resolv_conf: config.upstreams.is_empty(),
            excepted: config.forward_except.iter().map(name::of).collect(),
            cluster_domain: name::of(&config.cluster_domain),
            policy: config.upstream_policy,
            ca_file: config.ca_file.clone(),
            cache: config.cache.clone(),
            cache_zones: config.cache.zones.iter().map(|own| name::of(&own.zone)).collect(),
            max_concurrent: config.max_concurrent.into(),
        }
    }

    /// `name` is in lower case.
    fn caching(&self, name: &[u8]) -> Caching {
        let holding =
            self.cache_zones.iter().zip(&self.cache.zones).filter(|(zone, _)| name::below(name, zone).is_some());
        let (all, own) = (&self.cache, holding.max_by_key(|(zone, _)| zone.len()).map(|(_, own)| own));
        Caching {
            is_kept: own.and_then(|own| own.enabled).unwrap_or(true),
            max_ttl: seconds(own.and_then(|own| own.max_ttl).unwrap_or(all.max_ttl)),
            max_negative_ttl: seconds(own.and_then(|own| own.max_denial_ttl).unwrap_or(all.max_denial_ttl)),
            prefetch: own.and_then(|own| own.prefetch).unwrap_or(all.prefetch),
            serve_stale: own.and_then(|own| own.serve_stale).unwrap_or(all.serve_stale).0,
        }
    }

    /// Whether a name in lower case is answered from the cluster, whatever an upstream says of it.
    fn is_cluster_name(&self, name: &[u8]) -> bool {
        let is_stub = |zone: &[u8]| zone.len() > self.cluster_domain.len() && name::below(name, zone).is_some();
        name::below(name, &self.cluster_domain).is_some() && !self.zones.iter().any(|(zone, _)| is_stub(zone))
    }
}

pub struct Forwarder {
    pub plan: Plan,
    pub cache: Cache,
    default: Option<Arc<Route>>,
    stubs: HashMap<Box<[u8]>, Arc<Route>>,
    /// The questions that upstreams are working on.
    flights: Mutex<HashMap<Key, Flight>>,
    /// Twice a route's limit: no single zone can use it up, and many zones cannot add up without bound.
    places: Arc<Shares>,
}

impl Forwarder {
    pub fn new(plan: Plan) -> Result<Self, Error> {
        let mut all = plan.zones.iter().flat_map(|(_, upstreams)| upstreams);
        let needs_tls = all.any(|upstream| matches!(upstream.transport, UpstreamTransport::Tls(_)));
        let tls = needs_tls.then(|| tls::config(plan.ca_file.as_deref())).transpose()?;
        let (mut stubs, sockets) = (HashMap::default(), Arc::default());
        for (zone, addresses) in &plan.zones {
            let upstreams = addresses
                .iter()
                .map(|address| Upstream::new(address, zone, tls.as_ref(), Arc::clone(&sockets)).map(Arc::new));
            let route =
                Route::new(zone.clone(), upstreams.collect::<Result<_, _>>()?, plan.policy, plan.max_concurrent);
            stubs.insert(zone.clone(), Arc::new(route));
        }
        let default = stubs.remove(name::ROOT);
        let (cache, places) =
            (Cache::new(usize::from(plan.cache.size_mib) << 20), Shares::new(2 * plan.max_concurrent));
        Ok(Self { cache, plan, default, stubs, flights: Mutex::default(), places })
    }

    /// `None` if forwarding is off.
    pub fn default_route(&self) -> Option<&Arc<Route>> {
        self.default.as_ref()
    }

    /// The longest stub zone that holds `name`.
    pub fn stub_for(&self, name: &[u8]) -> Option<&Arc<Route>> {
        if self.stubs.is_empty() { None } else { name::ancestry(name).find_map(|zone| self.stubs.get(zone)) }
    }

    /// Whether `name` is in a zone that is not forwarded, inside that of its route.
    pub fn excepts(&self, name: &[u8], route: &Route) -> bool {
        self.plan.excepted.iter().any(|zone| zone.len() >= route.zone.len() && name::below(name, zone).is_some())
    }

    pub fn stub_zones(&self) -> impl Iterator<Item = &[u8]> {
        self.stubs.keys().map(|zone| &**zone)
    }

    /// Whether `name` is one of our own probes, come back. Its upstream is then known to loop.
    pub fn catch_loop_probe(&self, name: &[u8]) -> bool {
        self.upstreams().any(|upstream| upstream.catch_loop_probe(name))
    }

    pub fn upstream_stats(&self) -> Vec<UpstreamStats> {
        let mut all: Vec<_> = self.upstreams().map(|upstream| upstream.stats()).collect();
        all.sort_by(|a, b| a.zone.cmp(&b.zone));
        all
    }

    /// The key that gives a route its upstreams.
    pub fn setting_of(&self, route: &Route) -> String {
        match name::Text(&route.zone).to_string().trim_end_matches('.') {
            "" if self.plan.follows_resolv_conf => "dns.resolvConf".into(),
            "" => "dns.upstreams".into(),
            zone => format!("dns.stubZones[{zone}]"),
        }
    }

    /// Whether both check `tls://` upstreams against the same certificates.
    pub fn trusts_as(&self, other: &Self) -> bool {
        self.plan.ca_file == other.plan.ca_file
    }

    pub fn routes(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.default.iter().chain(self.stubs.values())
    }

    fn upstreams(&self) -> impl Iterator<Item = &Arc<Upstream>> {
        self.routes().flat_map(|route| &route.upstreams)
    }
}
