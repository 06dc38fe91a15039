//! A Service's ready endpoints, arranged so that an answer costs what it holds, however many of them there are.

use std::net::IpAddr;

use portolan_common::model::{Protocol, Service};
use smallvec::SmallVec;

use super::endpoint::Host;

pub struct Roster {
    /// What the Service's own name stands for.
    pub whole: Group,
    /// Those with a hostname first.
    pub members: Vec<Member>,
    /// The named ports.
    pub ports: Vec<Port>,
    /// Indices into `members`.
    by_label: Vec<u32>,
    by_address: Vec<(IpAddr, u32)>,
}

/// The endpoints that share a label.
pub struct Member {
    pub label: SmallVec<[u8; 16]>,
    pub has_hostname: bool,
    pub group: Group,
}

pub struct Port {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub group: Group,
}

/// What one name stands for. The lists are sorted, and hold nothing twice.
#[derive(Default)]
pub struct Group {
    pub addresses: SmallVec<[IpAddr; 1]>,
    pub destinations: SmallVec<[Destination; 2]>,
    /// The pairs of an address and a port, counted with their repetitions, as CoreDNS does for an SRV record's weight.
    pub pairs: u32,
}

/// Where one SRV record leads.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Destination {
    pub member: u32,
    pub port: u16,
}

impl Roster {
    pub fn new(service: &Service) -> Self {
        let mut all = Vec::new();
        for slice in &service.slices {
            all.extend(
                slice.endpoints.iter().flat_map(Host::all_of).map(|(host, address)| (host, address, &slice.ports)),
            );
        }
        all.sort_unstable_by_key(|&(host, address, _)| (host, address));

        let (mut whole, mut ports, mut by_address) = (Group::default(), Vec::<Port>::new(), Vec::new());
        let mut members = Vec::new();
        for (same, member) in all.chunk_by(|a, b| a.0 == b.0).zip(0..) {
            let mut group = Group::default();
            for &(_, address, slice_ports) in same {
                group.addresses.push(address);
                whole.addresses.push(address);
                by_address.push((address, member));
                for port in slice_ports {
                    let destination = Destination { member, port: port.port };
                    group.add(destination);
                    whole.add(destination);
                    if !port.name.is_empty() {
                        Port::find_or_add(&mut ports, &port.name, port.protocol).group.add(destination);
                    }
                }
            }
            group.settle();
            members.push(Member { label: same[0].0.label(), has_hostname: same[0].0.is_named(), group });
        }

        whole.settle();
        ports.iter_mut().for_each(|port| port.group.settle());
        by_address.sort_unstable();
        by_address.dedup();
        let mut by_label: Vec<_> = (0..members.len() as u32).collect();
        by_label.sort_unstable_by_key(|member| &members[*member as usize].label);
        members.shrink_to_fit();
        Self { whole, members, ports, by_label, by_address }
    }

    pub fn member(&self, index: u32) -> &Member {
        &self.members[index as usize]
    }

    pub fn labelled(&self, label: &[u8]) -> Option<u32> {
        let at = self.by_label.binary_search_by_key(&label, |index| &self.member(*index).label).ok()?;
        Some(self.by_label[at])
    }

    pub fn members_at(&self, address: IpAddr) -> impl Iterator<Item = u32> {
        let from = &self.by_address[self.by_address.partition_point(|(other, _)| *other < address)..];
        from.iter().take_while(move |(other, _)| *other == address).map(|(_, member)| *member)
    }
}

impl Port {
    fn find_or_add<'a>(ports: &'a mut Vec<Self>, name: &str, protocol: Protocol) -> &'a mut Self {
        let found = ports.binary_search_by_key(&(name, protocol.name()), |port| (&port.name, port.protocol.name()));
        let at = found.unwrap_or_else(|at| {
            ports.insert(at, Self { name: name.into(), protocol, group: Group::default() });
            at
        });
        &mut ports[at]
    }
}

impl Group {
    fn add(&mut self, destination: Destination) {
        self.destinations.push(destination);
        self.pairs = self.pairs.saturating_add(1);
    }

    fn settle(&mut self) {
        self.addresses.sort_unstable();
        self.addresses.dedup();
        self.addresses.shrink_to_fit();
        self.destinations.sort_unstable();
        self.destinations.dedup();
        self.destinations.shrink_to_fit();
    }
}
