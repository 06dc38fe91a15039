//! Makes DNS listen at its [`DnsBinding`]: first the sockets, then the routes, then the rules. It leaves an address
//! in the opposite order.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use portolan_common::config::Via;
use portolan_common::model::Family;
use portolan_dnsd::{Audience, Server, Serving, Sockets};
use portolan_proxy::{Detour, Diversion, DnsAddresses, Lease, Leftovers};

use super::controller::{Bind, Bound, Wanted};
use super::linger::Linger;
use super::renewal::Renewal;
use crate::admin::report::{DnsPath, Way};
use crate::daemon::listeners::{Entry, Listeners, Wildcard};

/// Where we listen, behind a translation, if another program holds the DNS port on the address.
const SPARE_PORT: u16 = 10253;

pub struct Frontends {
    server: Arc<Server>,
    leftovers: Leftovers,
    registry: Listeners,
    listeners: BTreeMap<SocketAddr, Listener>,
    kernel: DnsAddresses,
    lease: Lease,
    _renewal: Renewal,
    /// `None` until the kernel is read.
    routed: Option<Linger>,
    /// What the rules hold. `None` if they could not be written.
    diverted: Option<Rules>,
    told_of_no_rules: bool,
}

struct Rules {
    diversions: Vec<Diversion>,
    detours: Vec<(SocketAddr, Detour)>,
    holds: bool,
}

struct Listener {
    port: u16,
    _serving: Serving,
    _entries: [Entry; 2],
}

impl Bind for Frontends {
    fn bind(&mut self, wanted: &Wanted) -> Bound {
        let fault = self.settle(wanted).err().map(|error| format!("{error:#}"));
        let is_leaving = self.routed.as_ref().is_some_and(Linger::is_leaving);
        let has_rules = self.diverted.is_some();
        Bound { addresses: self.listeners.keys().copied().collect(), fault, is_leaving, has_rules }
    }

    fn has_drifted(&mut self) -> bool {
        self.kernel.follow_sources();
        self.kernel.has_drifted()
    }

    fn pause(&mut self) {
        // We will not hear when the pod ends, so only our successor's rules may prefer it, or the host.
        // Nor when the Service gets an endpoint, so only those may outlast the lease.
        self.kernel.hold(&[]);
        if let Some(Rules { diversions, detours, holds }) = &self.diverted {
            let left: Vec<_> = detours.iter().map(|(address, _)| (*address, Detour::Endpoints)).collect();
            if let Some(Err(error)) = (*holds || !left.is_empty()).then(|| self.kernel.divert_with(diversions, &left)) {
                tracing::warn!("cannot leave the choice of where DNS queries go to our successor: {error}");
            }
        }
        self.lease.leave();
        self.listeners.clear();
        self.routed = None;
    }

    fn release(&mut self) {
        self.kernel.stop_diverting();
        self.diverted = None;
    }
}

impl Frontends {
    pub fn new(server: Arc<Server>, registry: Listeners, leftovers: Leftovers) -> io::Result<Self> {
        let lease = Lease::default();
        Ok(Self {
            _renewal: Renewal::start(server.clone(), lease.clone())?,
            server,
            leftovers,
            registry,
            listeners: BTreeMap::new(),
            kernel: DnsAddresses::leased(lease.clone()),
            lease,
            routed: None,
            diverted: None,
            told_of_no_rules: false,
        })
    }

    /// One address that fails holds up no other.
    fn settle(&mut self, Wanted { config, binding, paths, yields, with_fallback }: &Wanted) -> anyhow::Result<()> {
        let (config, masquerade) = (&config.dns, config.proxy.masquerade_all);
        let port = config.port;
        let drawn: Vec<IpAddr> = binding.addresses.iter().chain(&config.extra_addresses).copied().collect();
        let leaving = if binding.synced { self.leaving(&drawn) } else { Vec::new() };
        let as_endpoint = Family::ALL.into_iter().filter(|_| config.endpoint_port != 0).filter_map(|family| {
            let ip = binding.node_addresses.iter().find(|ip| Family::of(**ip) == family)?;
            Some(SocketAddr::new(*ip, config.endpoint_port))
        });
        let mut outcome = Ok(());
        if binding.synced && config.endpoint_port != 0 && binding.node_addresses.is_empty() {
            outcome = Err(anyhow::anyhow!("dns.endpointPort is set, but the Node has no address to listen on"));
        }
        let plain = config.listen.iter().copied().chain(as_endpoint).map(|address| (address, Audience::Node));
        let local = drawn.iter().chain(&leaving).map(|ip| (SocketAddr::new(*ip, port), Audience::Cluster));
        let wanted: BTreeMap<_, _> = plain.chain(local).collect();
        for (&address, &audience) in &wanted {
            if !self.listeners.contains_key(&address) {
                let listened =
                    self.listen(address, audience).with_context(|| format!("DNS cannot listen on {address}"));
                outcome = outcome.and(listened);
            }
        }

        let diversion = |ip: &IpAddr| {
            let address = SocketAddr::new(*ip, port);
            Some(Diversion {
                address,
                listening_port: self.listeners.get(&address)?.port,
                // Until we know the cluster, DNS pods give better answers.
                outranks: binding.synced && !yields,
                other_ports: binding.service_ports.clone(),
            })
        };
        let diversions: Vec<_> = drawn.iter().filter_map(diversion).collect();
        let routed: Vec<_> = diversions.iter().map(|diversion| diversion.address.ip()).chain(leaving).collect();
        // Before the first list, a route that we find may well be one that we will want.
        if !routed.is_empty() || (binding.synced && self.leftovers == Leftovers::Remove) {
            outcome = outcome.and(self.kernel.route(&routed, &binding.node_addresses).map_err(Into::into));
        }
        let detour = |&DnsPath { address, way, .. }: &DnsPath| match way {
            Way::Pod { listener } => (address, Detour::Pod { listener, masquerade }),
            Way::Endpoints => (address, Detour::Endpoints),
            Way::Host => (address, Detour::Host),
        };
        let detours: Vec<_> = paths.iter().filter(|_| config.via == Via::Pod && !yields).map(detour).collect();
        let held: Vec<_> = drawn.iter().copied().filter(|ip| !with_fallback.contains(ip)).collect();
        self.kernel.hold(&held);
        match self.kernel.divert_with(&diversions, &detours) {
            Ok(()) => self.diverted = Some(Rules { diversions, detours, holds: !held.is_empty() }),
            Err(error) => {
                self.diverted = None;
                outcome = outcome.and(self.do_without_rules(error, &diversions));
            }
        }
        self.listeners.retain(|address, _| wanted.contains_key(address));
        if binding.synced && binding.service.is_none() && wanted.is_empty() {
            tracing::warn!("DNS has no address: create the Service kube-system/kube-dns, or set dns.addresses");
        }
        outcome
    }

    /// The addresses that we no longer want, but that queries may still be on their way to.
    fn leaving(&mut self, wanted: &[IpAddr]) -> Vec<IpAddr> {
        let found = || if self.leftovers == Leftovers::Remove { DnsAddresses::in_kernel() } else { Vec::new() };
        let routed = self.routed.get_or_insert_with(|| Linger::new(found()));
        routed.leaving(wanted, || self.kernel.diverted_by_another(), Instant::now())
    }

    /// Routes do alone if we have the DNS port itself, and no rule of our own proxy would take the queries first.
    fn do_without_rules(&mut self, error: portolan_proxy::Error, diversions: &[Diversion]) -> anyhow::Result<()> {
        let moved: Vec<_> = diversions.iter().filter(|it| it.listening_port != it.address.port()).collect();
        if let Some(first) = moved.first() {
            let context = format!("another program holds {}, and queries cannot be diverted", first.address);
            self.listeners.retain(|address, _| !moved.iter().any(|it| it.address == *address));
            return Err(anyhow::Error::new(error).context(context));
        }
        if portolan_proxy::has_rules() {
            return Err(anyhow::Error::new(error).context("DNS queries cannot be diverted"));
        }
        if !std::mem::replace(&mut self.told_of_no_rules, true) {
            tracing::warn!("DNS has no rules, so it cannot outrank another proxy, or guard its other ports: {error}");
        }
        Ok(())
    }

    fn listen(&mut self, address: SocketAddr, audience: Audience) -> io::Result<()> {
        let bind = |port| {
            let address = SocketAddr::new(address.ip(), port);
            // TCP first: UDP alone would join the port of another server that shares it as we do.
            let (tcp, tcp_entry) = self.registry.tcp(address, Wildcard::BothFamilies)?;
            let (udp, udp_entry) = self.registry.udp(address, self.server.udp_threads())?;
            let _serving = self.server.serve(Sockets { udp, tcp, audience })?;
            Ok(Listener { port, _serving, _entries: [tcp_entry, udp_entry] })
        };
        let listener = bind(address.port()).or_else(|error: io::Error| match (error.kind(), audience) {
            (io::ErrorKind::AddrInUse, Audience::Cluster) => bind(SPARE_PORT),
            _ => Err(error),
        })?;
        if listener.port == address.port() {
            tracing::info!("DNS listens on {address}");
        } else {
            tracing::info!("DNS answers on {address} from port {}, since another program holds it", listener.port);
        }
        self.listeners.insert(address, listener);
        Ok(())
    }
}
