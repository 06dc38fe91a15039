//! A seeded random cluster, and the names to ask about it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use portolan_lab::dns::Name;
use portolan_lab::{Addresses, Cluster, Endpoint, EndpointSlice, Family, Protocol, Service, namespace};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::scene::EXTERNAL;

pub const ZONE: &str = "cluster.local";
const SERVICES: u16 = 12;
const PORTS: [(&str, Protocol, u16); 3] =
    [("http", Protocol::Tcp, 80), ("dns", Protocol::Udp, 53), ("dns-tcp", Protocol::Tcp, 53)];

/// What kind of name is asked, whether it exists or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// The zone and its fixed names, namespaces and pod names.
    Frame,
    Service,
    Alias,
    BelowAlias,
    Endpoint,
    /// `_tcp.service`
    Protocol,
    /// `_http._tcp.service`
    Port,
    /// `http.tcp.service`
    BarePort,
    Reverse,
    Wildcard,
}

pub type Names = BTreeMap<String, Shape>;

pub struct RandomCluster {
    rng: StdRng,
    /// Keeps its namespaces and addresses apart from those of the other clusters in the API server.
    number: u8,
    pub names: Names,
}

impl RandomCluster {
    pub fn create(cluster: &Cluster, seed: u64, number: u8) -> Names {
        let mut this = Self { rng: StdRng::seed_from_u64(seed), number, names: Names::new() };
        let [a, b, empty, missing] = ["a", "b", "empty", "missing"].map(|name| format!("{name}{number}"));
        cluster.apply(namespace(&empty));
        for name in ["", "svc.", "pod.", "dns.", "ns.dns.", "dns-version.", "x.", "x.dns-version."] {
            this.note(format!("{name}{ZONE}"), Shape::Frame);
        }
        for namespace in [&a, &empty, &missing] {
            for front in ["", "10-1-2-3.", "fd00--1.", "10-1-2.", "10-1-2-256."] {
                this.note(format!("{front}{namespace}.pod.{ZONE}"), Shape::Frame);
            }
            this.note(format!("{namespace}.svc.{ZONE}"), Shape::Frame);
            this.note(format!("x.{namespace}.svc.{ZONE}"), Shape::Service);
        }
        this.note(format!("s0.*.svc.{ZONE}"), Shape::Wildcard);
        for index in 0..SERVICES {
            this.add_service(cluster, [&a, &b], index);
        }
        this.names
    }

    fn add_service(&mut self, cluster: &Cluster, namespaces: [&str; 2], index: u16) {
        let name_of = |index: u16| format!("s{index}.{}.svc.{ZONE}", namespaces[usize::from(index % 2)]);
        let name = name_of(index);
        let mut service = Service::new(namespaces[usize::from(index % 2)], &format!("s{index}"));
        self.note(format!("x.{name}"), Shape::Endpoint);
        self.note(format!("x.y.z.{name}"), Shape::Endpoint);
        if self.rng.random_ratio(1, 4) {
            let inside = name_of(self.rng.random_range(0..=SERVICES));
            let target = [EXTERNAL, "missing.test", &inside, &inside, &inside].choose(&mut self.rng).copied().unwrap();
            cluster.apply(service.external_name(target));
            self.note(format!("x.{name}"), Shape::BelowAlias);
            return self.note(name, Shape::Alias);
        }

        let families = *[&[Family::V4][..], &[Family::V6], &Family::BOTH].choose(&mut self.rng).unwrap();
        let is_headless = self.rng.random();
        let cluster_ips = Addresses::cluster_ip(256 * u16::from(self.number) + index);
        cluster_ips.into_iter().for_each(|address| self.note_reverse(address));
        service = match is_headless {
            true => service.headless().families(families),
            false => service.cluster_ips(families.iter().map(|family| cluster_ips.get(*family))),
        };
        let ports = match self.rng.random_range(0..5) {
            0 if is_headless => &[][..],
            0 | 1 => &[("", Protocol::Tcp, 80)],
            count => &PORTS[..count - 1],
        };
        for &(port_name, protocol, port) in ports {
            service = service.port(port_name, protocol, port, port + 8000);
        }
        for (front, shape) in [("_http._tcp", Shape::Port), ("_dns._udp", Shape::Port), ("_dns._tcp", Shape::Port)] {
            self.note(format!("{front}.{name}"), shape);
        }
        for (front, shape) in [("_tcp", Shape::Protocol), ("_udp", Shape::Protocol), ("http.tcp", Shape::BarePort)] {
            self.note(format!("{front}.{name}"), shape);
        }
        for slice in 0..self.rng.random_range(0..3) {
            let endpoints: Vec<_> = (0..self.rng.random_range(0..4)).map(|_| self.endpoint(&name)).collect();
            for &family in families {
                cluster.apply(EndpointSlice::new(&service, family).suffix(&slice.to_string()).endpoints(&endpoints));
            }
        }
        cluster.apply(service);
        self.note(name, Shape::Service);
    }

    /// From a small pool, so that addresses repeat within a Service and between Services.
    fn endpoint(&mut self, service: &str) -> Endpoint {
        let addresses = Addresses::pod(100 + self.number, self.rng.random_range(1..14));
        let mut endpoint = Endpoint::new(addresses);
        for address in addresses {
            self.note_reverse(address);
            self.note(format!("{}.{service}", address.to_string().replace(['.', ':'], "-")), Shape::Endpoint);
        }
        if self.rng.random() {
            let hostname = format!("h{}", self.rng.random_range(0..3));
            self.note(format!("{hostname}.{service}"), Shape::Endpoint);
            endpoint = endpoint.hostname(&hostname);
        }
        match self.rng.random_range(0..8) {
            0 => endpoint.not_ready(),
            1 => endpoint.terminating(),
            _ => endpoint,
        }
    }

    fn note_reverse(&mut self, address: IpAddr) {
        let name = Name::from(address);
        self.note(name.base_name().to_string(), Shape::Reverse);
        self.note(name.to_string(), Shape::Reverse);
    }

    fn note(&mut self, name: String, shape: Shape) {
        self.names.insert(name, shape);
    }
}
