//! Draws the packets for frontends into this host, for the modes that serve them from there.

use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::io;
use std::net::IpAddr;

use foldhash::{HashMap, HashSet};
use portolan_common::model::Family;

use super::monitor::Monitor;
use super::rules::PortRule;
use super::{LOCAL_TABLE, LinkAddresses, LocalRoutes, Owner, needs_link};
use crate::error::Error;
use crate::kernel::Drift;
use crate::plan::{Address, Frontend, FrontendKind, Host};

/// How much of a frontend's address is drawn in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// A ClusterIP belongs to its Service alone.
    Address,
    /// An external address may be another machine's. It does not become local: the host answers no ARP request for it,
    /// and its other ports are routed as before.
    Port,
}

/// What this host's own addresses mean for frontends.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct HostAddresses {
    /// Sorted.
    pub own: Vec<IpAddr>,
    /// Those on which NodePorts answer.
    node_ports: Vec<IpAddr>,
    dns: Vec<Address>,
    /// The best first.
    sources: Vec<IpAddr>,
}

impl HostAddresses {
    pub fn read(host: &Host) -> Result<Self, Error> {
        let LinkAddresses { all: own, usable } =
            LinkAddresses::of_host().map_err(Error::when("cannot list this host's addresses"))?;
        let eligible = own.iter().copied().filter(|ip| {
            // NodeLocal DNSCache puts a ClusterIP on a link.
            !needs_link(*ip) && !host.service_cidrs.iter().any(|range| range.contains(ip))
        });
        let node_ports = eligible.clone().filter(|ip| host.serves_node_ports_on(*ip)).collect();
        let candidates = host.node_addresses.iter().copied().chain(eligible.filter(|ip| !ip.is_loopback()));
        let sources = candidates.filter(|ip| usable.binary_search(ip).is_ok()).collect();
        Ok(Self { own, node_ports, dns: host.dns.clone(), sources })
    }

    /// Where a frontend is to be served: at its address, or a NodePort at several. Never where our DNS listens.
    pub fn places(&self, frontend: Frontend) -> impl Iterator<Item = Address> {
        let Frontend { kind, address, .. } = frontend;
        let (exact, shared) =
            if kind == FrontendKind::NodePort { (None, &self.node_ports[..]) } else { (Some(address), &[][..]) };
        let shared = shared.iter().map(move |&ip| Address { ip, ..address });
        exact.into_iter().chain(shared).filter(move |at| at.family() == address.family() && !self.dns.contains(at))
    }

    /// `None` if the frontend's packets come to this host anyway.
    pub fn reach(&self, frontend: &Frontend) -> Option<Reach> {
        match frontend.kind {
            _ if frontend.address.ip.is_loopback() => None,
            FrontendKind::ClusterIp => Some(Reach::Address),
            FrontendKind::NodePort => None,
            FrontendKind::LoadBalancer | FrontendKind::ExternalIp => {
                self.own.binary_search(&frontend.address.ip).is_err().then_some(Reach::Port)
            }
        }
    }

    /// The address from which clients on this host reach frontends.
    fn source(&self, family: Family) -> Option<IpAddr> {
        self.sources.iter().copied().find(|ip| Family::of(*ip) == family)
    }
}

/// Counts the frontends that need each route and rule.
pub(crate) struct FrontendRoutes {
    kernel: LocalRoutes,
    monitor: Monitor,
    drawn: HashMap<Address, Reach>,
    addresses: HashMap<IpAddr, usize>,
    rules: HashMap<PortRule, usize>,
}

impl FrontendRoutes {
    /// Knows of no route yet. Draw every frontend, then [`Self::sweep`].
    pub fn open(owner: Owner) -> io::Result<Self> {
        let kernel = LocalRoutes::open(owner)?;
        let (drawn, addresses, rules) = Default::default();
        Ok(Self { monitor: Monitor::start(&kernel)?, kernel, drawn, addresses, rules })
    }

    /// Whether another program has deleted a route or rule since the last call.
    pub fn drift(&mut self) -> Drift {
        self.monitor.drift()
    }

    /// Puts the routes on the link with this index, those that an earlier daemon left on another one too.
    pub fn move_to(&mut self, link: u32) -> io::Result<()> {
        self.monitor.watch_link(link)?;
        self.kernel.move_to(link)
    }

    /// As if newly opened. The kernel is not touched.
    pub fn forget(&mut self) {
        self.drawn.clear();
        self.addresses.clear();
        self.rules.clear();
    }

    /// Does nothing if the frontend is drawn in already.
    pub fn draw(&mut self, frontend: Address, reach: Reach, host: &HostAddresses) -> io::Result<()> {
        if self.drawn.get(&frontend) == Some(&reach) {
            return Ok(());
        }
        self.release(frontend)?;
        let source = host.source(frontend.family());
        match reach {
            Reach::Address => {
                if !self.addresses.contains_key(&frontend.ip) {
                    self.kernel.add(frontend.ip, source)?;
                }
                *self.addresses.entry(frontend.ip).or_default() += 1;
            }
            Reach::Port => {
                let rule = PortRule::of(frontend);
                self.kernel.add_to(rule.table(self.kernel.owner), frontend.ip, source)?;
                if !self.rules.contains_key(&rule) {
                    self.kernel.add_rule(rule)?;
                }
                *self.rules.entry(rule).or_default() += 1;
            }
        }
        self.drawn.insert(frontend, reach);
        Ok(())
    }

    /// Does nothing if the frontend is not drawn in.
    pub fn release(&mut self, frontend: Address) -> io::Result<()> {
        match self.drawn.remove(&frontend) {
            Some(Reach::Address) if was_last(&mut self.addresses, frontend.ip) => self.kernel.remove(frontend.ip),
            Some(Reach::Port) => {
                let rule = PortRule::of(frontend);
                if was_last(&mut self.rules, rule) {
                    self.kernel.remove_rule(rule)?;
                }
                self.kernel.remove_from(rule.table(self.kernel.owner), frontend.ip)
            }
            Some(Reach::Address) | None => Ok(()),
        }
    }

    /// Removes the owner's routes and rules that no frontend needs.
    pub fn sweep(&mut self) -> io::Result<()> {
        for rule in self.kernel.list_rules()? {
            if !self.rules.contains_key(&rule) {
                self.kernel.remove_rule(rule)?;
            }
        }
        let needed: HashSet<_> = (self.drawn.iter())
            .map(|(frontend, reach)| match reach {
                Reach::Address => (LOCAL_TABLE, frontend.ip),
                Reach::Port => (PortRule::of(*frontend).table(self.kernel.owner), frontend.ip),
            })
            .collect();
        let routes = self.kernel.list_all()?.into_iter().map(|route| (route.table, route.address));
        routes
            .filter(|route| !needed.contains(route))
            .try_for_each(|(table, address)| self.kernel.remove_from(table, address))
    }
}

fn was_last<K: Eq + Hash>(users: &mut HashMap<K, usize>, key: K) -> bool {
    let Entry::Occupied(mut count) = users.entry(key) else { return false };
    *count.get_mut() -= 1;
    *count.get() == 0 && count.remove() == 0
}
