//! A Service's ready endpoints, arranged so that an answer costs what it holds, however many of them there are.

use std::net::IpAddr;

use portolan_common::model::{Protocol, Service};
use smallvec::SmallVec;

use super::endpoint::Host;

pub struct Roster {
    /// What the Service's own name stands for.
    pub whole: Group,
    /// Those with a name first.
    pub members: Vec<Member>,
    /// The named ports.
    pub ports: Vec<Port>,
    /// Indices into `members`.
    by_label: Vec<u32>,
    by_address: Vec<(IpAddr, u32)>,
}

/// The endpoints that share a label.
pub struct Member {
    label: SmallVec<[u8; 16]>,
    /// In a cluster set, the labels that follow it.
    cluster: Option<Box<str>>,
    pub has_hostname: bool,
    pub group: Group,
}

impl Member {
    /// Those that come before the Service's.
    pub fn labels(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        let cluster = self.cluster.iter().flat_map(|cluster| cluster.split('.')).map(str::as_bytes);
        std::iter::once(&*self.label).chain(cluster)
    }
}

pub enum Labelled {
    Member(u32),
    /// Members have more labels in front of these.
    Parent,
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
    pub fn new(service: &Service, pod_names: bool) -> Self {
        let mut all = Vec::new();
        for slice in &service.slices {
            for endpoint in &slice.endpoints {
                let (cluster, has_hostname) = (slice.source_cluster.as_deref(), endpoint.hostname().is_some());
                let hosts = Host::all_of(endpoint, pod_names);
                all.extend(hosts.map(|(host, address)| ((host, cluster), address, &slice.ports, has_hostname)));
            }
        }
        all.sort_unstable_by_key(|&(name, address, ..)| (name, address));

        let (mut whole, mut ports, mut by_address) = (Group::default(), Vec::<Port>::new(), Vec::new());
        let mut members = Vec::new();
        for (same, member) in all.chunk_by(|a, b| a.0 == b.0).zip(0..) {
            let mut group = Group::default();
            for &(_, address, slice_ports, _) in same {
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
            let (host, cluster) = same[0].0;
            let has_hostname = host.is_named() && same.iter().any(|(.., has_hostname)| *has_hostname);
            members.push(Member { label: host.label(), cluster: cluster.map(Into::into), has_hostname, group });
        }

        whole.settle();
        ports.iter_mut().for_each(|port| port.group.settle());
        by_address.sort_unstable();
        by_address.dedup();
        let mut by_label: Vec<_> = (0..members.len() as u32).collect();
        let from_the_end = |member: &u32| members[*member as usize].labels().rev();
        by_label.sort_unstable_by(|a, b| from_the_end(a).cmp(from_the_end(b)));
        members.shrink_to_fit();
        Self { whole, members, ports, by_label, by_address }
    }

    pub fn member(&self, index: u32) -> &Member {
        &self.members[index as usize]
    }

    pub fn labelled(&self, labels: &[&[u8]]) -> Option<Labelled> {
        let (wanted, of) = (|| labels.iter().rev().copied(), |member: u32| self.member(member).labels().rev());
        let member = *self.by_label.get(self.by_label.partition_point(|member| of(*member).lt(wanted())))?;
        let mut found = of(member);
        let has_them = found.by_ref().take(labels.len()).eq(wanted());
        has_them.then(|| if found.next().is_none() { Labelled::Member(member) } else { Labelled::Parent })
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
