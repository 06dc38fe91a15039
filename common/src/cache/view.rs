//! An immutable picture of the cluster. Cloning one is free, and a change copies only its own path.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use foldhash::fast::RandomState;
use ipnet::IpNet;
use rpds::HashTrieMapSync;

use super::dns_service::{Labelled, USUAL_NAMES};
use super::runs::Runs;
use super::table::ServiceTable;
use crate::model::{Node, Service, ServiceKey, Slice, changed_slices};
use crate::sorted::{Difference, differences};

#[derive(Clone, Debug)]
pub struct View {
    pub(super) synced: bool,
    pub(super) restored: bool,
    pub(super) serial: u32,
    pub(super) node: Option<Arc<Node>>,
    pub(super) service_cidrs: Arc<[IpNet]>,
    services: ServiceTable,
    /// How many things prove that a namespace exists: its object, and each of its Services.
    namespaces: HashTrieMapSync<Box<[u8]>, usize, RandomState>,
    /// Ordered, so that an address with many Services costs no more to change than one with a single Service.
    /// The key is `None` only as the start of a search.
    addresses: Runs<(IpAddr, Option<ServiceKey>)>,
    labelled_as_dns: Labelled,
}

impl Default for View {
    /// Empty and unsynced.
    fn default() -> Self {
        Self {
            synced: false,
            restored: false,
            serial: 0,
            node: None,
            service_cidrs: Arc::default(),
            services: ServiceTable::default(),
            namespaces: HashTrieMapSync::new_with_hasher_and_ptr_kind(RandomState::default()),
            addresses: Runs::default(),
            labelled_as_dns: Labelled::default(),
        }
    }
}

/// Views are equal when they say the same of the cluster, whenever they last changed.
impl PartialEq for View {
    fn eq(&self, other: &Self) -> bool {
        self.synced == other.synced
            && self.node == other.node
            && self.service_cidrs == other.service_cidrs
            && self.services == other.services
            && self.namespaces == other.namespaces
            && self.addresses == other.addresses
    }
}

impl View {
    /// Whether every list was complete. An unsynced view is empty, and proves the absence of nothing.
    pub fn is_synced(&self) -> bool {
        self.synced
    }

    /// Synced, and from the cluster itself, not from the state file.
    pub fn is_live(&self) -> bool {
        self.synced && !self.restored
    }

    /// The API servers' own addresses: the ready endpoints of the `kubernetes` Service. Sorted.
    pub fn api_servers(&self) -> Vec<SocketAddr> {
        let slices = self.service_named(b"default", b"kubernetes").into_iter().flat_map(|service| &service.slices);
        let addresses = slices.flat_map(|slice| {
            let ready = slice.endpoints.iter().filter(|endpoint| endpoint.ready);
            ready.filter_map(|endpoint| Some(SocketAddr::new(endpoint.address, slice.ports.first()?.port)))
        });
        addresses.collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub(crate) fn namespaces(&self) -> impl Iterator<Item = &[u8]> {
        self.namespaces.keys().map(|name| &**name)
    }

    pub(crate) fn into_restored(self) -> Self {
        Self { restored: true, ..self }
    }

    /// The Unix time of the last change.
    pub fn serial(&self) -> u32 {
        self.serial
    }

    pub fn node(&self) -> Option<&Node> {
        self.node.as_deref()
    }

    pub fn service_cidrs(&self) -> &[IpNet] {
        &self.service_cidrs
    }

    pub fn service(&self, key: &ServiceKey) -> Option<&Arc<Service>> {
        self.services.get(key.as_bytes())
    }

    /// Looks a Service up by the lower-case labels of a query, without allocating.
    pub fn service_named(&self, namespace: &[u8], name: &[u8]) -> Option<&Arc<Service>> {
        ServiceKey::with_bytes(namespace, name, |key| self.services.get(key))?
    }

    /// The DNS Service: the `configured` one, or else the one with a usual name, or else the one with the usual label.
    pub fn dns_service(&self, configured: Option<&ServiceKey>) -> Option<&Arc<Service>> {
        if let Some(key) = configured {
            return self.service(key);
        }
        let named = |(namespace, name): &(&str, &str)| self.service_named(namespace.as_bytes(), name.as_bytes());
        USUAL_NAMES.iter().find_map(named).or_else(|| self.service(self.labelled_as_dns.oldest()?))
    }

    /// In no particular order.
    pub fn services(&self) -> impl Iterator<Item = &Arc<Service>> {
        self.services.iter()
    }

    pub fn service_count(&self) -> usize {
        self.services.len()
    }

    /// A Service implies its namespace, so the two watches cannot race.
    pub fn has_namespace(&self, name: &[u8]) -> bool {
        self.namespaces.contains_key(name)
    }

    /// The Services that have `address` as a ClusterIP or as a ready endpoint, in the order of their keys.
    pub fn services_at(&self, address: IpAddr) -> impl Iterator<Item = &Arc<Service>> {
        self.addresses
            .from((address, None))
            .take_while(move |(found, _)| *found == address)
            .filter_map(|(_, key)| self.service(key.as_ref()?))
    }

    /// The lowest address from `start` on for which [`Self::services_at`] finds something.
    pub fn first_address_from(&self, start: IpAddr) -> Option<IpAddr> {
        self.addresses.from((start, None)).next().map(|(address, _)| *address)
    }

    pub(super) fn put(&mut self, key: &ServiceKey, service: Option<Arc<Service>>) {
        let old = self.service(key);
        let had = old.is_some();
        let [gone, added] = changed_slices(slices_of(old), slices_of(service.as_ref()));
        let (before, after) = (addresses_of(old, &gone), addresses_of(service.as_ref(), &added));
        for difference in differences(&before, &after) {
            match difference {
                Difference::Gone(_, &address) => self.addresses.remove(&(address, Some(key.clone()))),
                Difference::New(_, &address) => self.addresses.insert((address, Some(key.clone()))),
            }
        }
        if had != service.is_some() {
            self.count_namespace(key.namespace(), service.is_some());
        }
        self.labelled_as_dns.set(key, service.as_ref().map(|service| &*service.spec));
        self.services.set(key, service);
    }

    /// Adds or takes away one proof that the namespace exists.
    pub(super) fn count_namespace(&mut self, name: &str, add: bool) {
        let name = name.as_bytes();
        match (self.namespaces.get_mut(name), add) {
            (Some(count), true) => *count += 1,
            (None, true) => self.namespaces.insert_mut(name.into(), 1),
            (Some(count), false) if *count > 1 => *count -= 1,
            (_, false) => drop(self.namespaces.remove_mut(name)),
        }
    }
}

fn slices_of(service: Option<&Arc<Service>>) -> &[Arc<Slice>] {
    service.map_or(&[], |service| &service.slices)
}

/// Its ClusterIPs, and the ready addresses in some of its slices, each as often as it comes. Sorted.
fn addresses_of(service: Option<&Arc<Service>>, slices: &[&Slice]) -> Vec<IpAddr> {
    let cluster_ips = service.into_iter().flat_map(|service| service.spec.cluster_ips()).copied();
    let ready = slices.iter().flat_map(|slice| &slice.endpoints).filter(|endpoint| endpoint.ready);
    let mut addresses: Vec<_> = cluster_ips.chain(ready.flat_map(|endpoint| endpoint.addresses())).collect();
    addresses.sort_unstable();
    addresses
}
