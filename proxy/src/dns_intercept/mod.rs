//! Brings the traffic for DNS addresses to this host: a local route for each, and rules that outrank any proxy's.

pub(crate) mod lease;
pub(crate) mod table;

use std::net::{IpAddr, SocketAddr};

use portolan_common::model::Family;

use self::lease::Lease;
use self::table::{Detour, Diversion, Interception, others_intercept};
use crate::error::Error;
use crate::kernel::conntrack::sweep_backends;
use crate::kernel::routes::{LinkAddresses, LocalRoutes, Owner, needs_link};

/// The routes stay when it is dropped, for a successor. The rules go with it.
#[derive(Default)]
pub struct DnsAddresses {
    interception: Option<Interception>,
    lease: Option<Lease>,
    held: Vec<IpAddr>,
    routed: Option<Routed>,
}

struct Routed {
    routes: LocalRoutes,
    addresses: Vec<IpAddr>,
    node_addresses: Vec<IpAddr>,
}

impl DnsAddresses {
    /// Its rules apply only while the lease is renewed.
    pub fn leased(lease: Lease) -> Self {
        Self { interception: None, lease: Some(lease), held: Vec::new(), routed: None }
    }

    /// From the next [`Self::divert`] on, these addresses stay diverted without the lease. It is for those that nobody
    /// else would answer, where a query had better wait for us than be refused.
    pub fn hold(&mut self, addresses: &[IpAddr]) {
        self.held = addresses.to_vec();
    }

    /// Makes exactly these addresses local. `node_addresses` are preferred as the source of the host's own queries,
    /// which a backend on another node must be able to answer while we are down.
    pub fn route(&mut self, addresses: &[IpAddr], node_addresses: &[IpAddr]) -> Result<(), Error> {
        self.routed = None;
        let own = LinkAddresses::of_host().map_err(Error::when("cannot list this host's addresses"))?.usable;
        let mut routes = remove_routes_except(addresses)?;
        for &address in addresses.iter().filter(|address| !address.is_loopback() && !own.contains(address)) {
            let mut candidates = node_addresses.iter().chain(&own).copied();
            let source = candidates.find(|source| own.contains(source) && suits(*source, address));
            routes.add(address, source).map_err(Error::when(format!("cannot add a local route for {address}")))?;
        }
        self.routed = Some(Routed { routes, addresses: addresses.to_vec(), node_addresses: node_addresses.to_vec() });
        Ok(())
    }

    /// Gives each route an address of the Node as its source, if it has none and one has become usable.
    pub fn follow_sources(&mut self) {
        let Some(Routed { routes, addresses, node_addresses }) = &mut self.routed else { return };
        for &address in &*addresses {
            let wanted: Vec<_> = node_addresses.iter().copied().filter(|source| suits(*source, address)).collect();
            if !wanted.is_empty() && routes.lacks_source(address, &wanted) {
                // The kernel refuses one that is missing or tentative, and keeps the route as it is.
                let _ = wanted.into_iter().any(|source| routes.add(address, Some(source)).is_ok());
            }
        }
    }

    /// The addresses that this or an earlier daemon has made local.
    pub fn in_kernel() -> Vec<IpAddr> {
        LocalRoutes::open(Owner::Dns).and_then(|mut routes| routes.list()).unwrap_or_default()
    }

    /// Whether another daemon, such as a predecessor that stands by, still diverts queries to this host.
    pub fn diverted_by_another(&self) -> bool {
        others_intercept(self.interception.as_ref())
    }

    /// Whether an address has lost its route since [`Self::route`].
    pub fn has_drifted(&mut self) -> bool {
        self.routed
            .as_mut()
            .is_some_and(|Routed { routes, addresses, .. }| !addresses.iter().all(|it| routes.is_local(*it)))
    }

    /// Diverts exactly these addresses. It fails on a kernel without nftables, where routes have to do alone.
    pub fn divert(&mut self, diversions: &[Diversion]) -> Result<(), Error> {
        self.divert_with(diversions, &[])
    }

    /// [`Self::divert`], but pods' queries for the addresses in `detours` go where those say.
    pub fn divert_with(&mut self, diversions: &[Diversion], detours: &[(SocketAddr, Detour)]) -> Result<(), Error> {
        let interception = match &mut self.interception {
            None if diversions.is_empty() => return Ok(()),
            None => self.interception.insert(Interception::open()?),
            Some(interception) => interception,
        };
        let Some(lease) = &self.lease else { return interception.set(diversions, detours, None, &[]) };
        interception.set(diversions, detours, Some(lease), &self.held)
    }

    /// Removes the rules, and leaves the routes.
    pub fn stop_diverting(&mut self) {
        // First, since only our rules keep a renewal from conntrack and from the listener.
        if let Some(lease) = &self.lease {
            lease.leave();
        }
        self.interception = None;
    }
}

impl Drop for DnsAddresses {
    fn drop(&mut self) {
        self.stop_diverting();
    }
}

/// Whether `source` is of a kind from which the host can ask `address`, wherever the query is then sent.
fn suits(source: IpAddr, address: IpAddr) -> bool {
    Family::of(source) == Family::of(address) && !source.is_loopback() && !needs_link(source)
}

/// Removes the conntrack entries that lead to the listeners of a DNS pod which has ended.
pub fn forget_flows_to(listeners: &[SocketAddr]) -> Result<(), Error> {
    sweep_backends(listeners).map_err(Error::when("cannot remove the flows of a DNS pod"))
}

fn remove_routes_except(kept: &[IpAddr]) -> Result<LocalRoutes, Error> {
    let remove = || {
        let mut routes = LocalRoutes::open(Owner::Dns)?;
        routes.list()?.into_iter().filter(|old| !kept.contains(old)).try_for_each(|old| routes.remove(old))?;
        std::io::Result::Ok(routes)
    };
    remove().map_err(Error::when("cannot remove the old routes of DNS addresses"))
}

pub(crate) fn clean_up() -> Result<(), Error> {
    remove_routes_except(&[]).map(drop)
}
