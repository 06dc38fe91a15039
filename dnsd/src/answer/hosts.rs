//! Names with fixed addresses, from the configuration and from a hosts file.

use std::net::IpAddr;

use foldhash::HashMap;
use portolan_common::config::{DnsConfig, Domain};
use smallvec::SmallVec;

use super::cluster::Reverse;
use crate::ttl::seconds;
use crate::wire::{Rcode, Reply, Section, Shuffler, Type, name};

pub struct Hosts {
    /// Sorted.
    addresses: HashMap<Box<[u8]>, SmallVec<[IpAddr; 2]>>,
    /// In the order written, so that the first is the canonical one.
    names: HashMap<IpAddr, Vec<Box<[u8]>>>,
    ttl: u32,
}

impl Hosts {
    pub fn new(config: &DnsConfig, file: &[(Domain, IpAddr)]) -> Self {
        let mut hosts =
            Self { addresses: HashMap::default(), names: HashMap::default(), ttl: seconds(config.hosts_ttl) };
        let inline = config.hosts.iter().flat_map(|(domain, all)| all.iter().map(move |address| (domain, *address)));
        for (domain, address) in inline.chain(file.iter().map(|(domain, address)| (domain, *address))) {
            let (name, address) = (name::of(domain), address.to_canonical());
            let known = hosts.addresses.entry(name.clone()).or_default();
            if let Err(at) = known.binary_search(&address) {
                known.insert(at, address);
                hosts.names.entry(address).or_default().push(name);
            }
        }
        hosts
    }

    pub fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.addresses.keys().map(|name| &**name)
    }

    /// `None` if the name is neither a host nor the reverse of one.
    pub fn answer(&self, owner: &[u8], name: &[u8], reply: &mut Reply, shuffler: &mut Shuffler) -> Option<Rcode> {
        if self.addresses.is_empty() {
            return None;
        }
        if let Some(addresses) = self.addresses.get(name) {
            reply.addresses(owner, self.ttl, addresses, shuffler);
            return Some(Rcode::NOERROR);
        }
        let targets = self.names.get(&Reverse::parse(name)?.address()?)?;
        if reply.kind() == Type::PTR {
            reply.each(targets, |reply, target| reply.record(Section::Answer, owner, Type::PTR, self.ttl, target));
        }
        Some(Rcode::NOERROR)
    }
}
