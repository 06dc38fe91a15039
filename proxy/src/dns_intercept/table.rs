//! Sends the queries for a DNS address to our listener or to the DNS pod, for as long as this process lives.
//!
//! The table belongs to our socket. However the daemon ends, the kernel removes it, and queries go to the DNS
//! Service's endpoints like any other traffic. The same happens when its lease runs out, if there are any.

use std::hash::BuildHasher;
use std::net::{IpAddr, SocketAddr};

use netlink_packet_netfilter::nftables::InetHookNumber::{LocalIn, LocalOut, PostRouting, PreRouting};
use netlink_packet_netfilter::nftables::{NfTablesMessage, TableMessage};
use portolan_common::model::{Family, Protocol};

use super::lease::{self, Lease};
use crate::error::Error;
use crate::kernel::netlink::Netlink;
use crate::kernel::nftables::rule::{CT_STATE_NEW, CT_STATUS_DNAT, Chain, Field, Rule};
use crate::kernel::nftables::sets::Set;
use crate::kernel::nftables::timeout::Policy;
use crate::kernel::nftables::transaction::Transaction;
use crate::kernel::nftables::{SOURCE_PRIORITY, TRANSLATE_PRIORITY, open, read};

const TABLE_PREFIX: &str = "portolan_dns_";
/// After every proxy's rules, which are at -100 or before.
const AFTER_PROXIES: i32 = -98;
const DIVERT_PRIORITY: i32 = TRANSLATE_PRIORITY - 2;
/// The rules that outlast the lease come behind another daemon's leased ones, and still before any proxy's.
const HOLD_PRIORITY: i32 = TRANSLATE_PRIORITY - 1;
const BEFORE_CONNTRACK: i32 = -300;
/// The zones of flows to a DNS pod have this bit, and any of those below it.
const POD_ZONES: u16 = 1 << 14;

/// One address on which DNS answers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diversion {
    /// What clients ask.
    pub address: SocketAddr,
    /// The port that we listen on at that address. It differs if a daemon of the host holds the usual one.
    pub listening_port: u16,
    /// Whether it outranks proxies. If not, we get only the queries that no proxy sends elsewhere.
    pub outranks: bool,
    /// Other ports of the address that a proxy may serve. The rest refuse, or the host's daemons would answer.
    pub other_ports: Vec<(Protocol, u16)>,
}

impl Diversion {
    pub(super) fn listener(&self) -> SocketAddr {
        SocketAddr::new(self.address.ip(), self.listening_port)
    }
}

/// Where the queries of pods go. Those of the host itself always go to its listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detour {
    /// To a listener in a pod of this node. With `masquerade`, it sees the node as its client.
    Pod { listener: SocketAddr, masquerade: bool },
    /// To wherever a proxy sends them. The host's listener gets those that no proxy takes.
    Endpoints,
    /// To the host's listener, as with no detour.
    Host,
}

pub(crate) struct Interception {
    netlink: Netlink,
    families: Vec<Family>,
    /// Whether the kernel has conntrack timeout policies, once that has been tried.
    has_policies: Option<bool>,
}

impl Interception {
    pub fn open() -> Result<Self, Error> {
        Ok(Self { netlink: open()?.0, families: Vec::new(), has_policies: None })
    }

    pub fn set(
        &mut self,
        diversions: &[Diversion],
        detours: &[(SocketAddr, Detour)],
        lease: Option<&Lease>,
        held: &[IpAddr],
    ) -> Result<(), Error> {
        let leased = lease.is_some();
        // Named for the socket, since an old and a new daemon each have one while they overlap.
        let table = format!("{TABLE_PREFIX}{}", self.netlink.port());
        for family in Family::ALL {
            let wanted: Vec<_> = diversions.iter().filter(|it| Family::of(it.address.ip()) == family).collect();
            let mut transaction = Transaction::new(family, &table);
            match (self.families.contains(&family), wanted.is_empty()) {
                (false, true) => continue,
                (true, true) => transaction.delete_table(),
                (exists, false) => {
                    let has_policies =
                        *self.has_policies.get_or_insert_with(|| takes_policies(&mut self.netlink, family));
                    transaction.add_table("Portolan's DNS, while it runs", true);
                    transaction.delete_all_rules();
                    if has_policies && !exists {
                        add_policies(&mut transaction);
                    }
                    if leased {
                        transaction.add_set(Set::Lease);
                        transaction.add_chains(lease::chains(family, &wanted).into());
                    }
                    transaction.add_chains(chains(family, &wanted, detours, Options { leased, held, has_policies }));
                }
            }
            let commit = || transaction.commit(&mut self.netlink);
            match lease {
                Some(lease) => lease.cover(family, &wanted, commit)?,
                None => commit()?,
            }
            self.families.retain(|other| *other != family);
            self.families.extend((!wanted.is_empty()).then_some(family));
        }
        Ok(())
    }
}

/// Whether a daemon other than the one with `own` has such a table.
pub(crate) fn others_intercept(own: Option<&Interception>) -> bool {
    const NAME: u16 = 1;
    let Ok((mut netlink, _)) = open() else { return false };
    let own = own.map(|own| own.netlink.port().to_string());
    Family::ALL.into_iter().any(|family| {
        let request = NfTablesMessage::GetTable(TableMessage { attributes: Vec::new() });
        let found = read::dump(&mut netlink, family, request, |table, found: &mut bool| {
            let owner = table.text(NAME).and_then(|name| name.strip_prefix(TABLE_PREFIX));
            *found |= owner.is_some() && owner != own.as_deref();
        });
        found.unwrap_or(false)
    })
}

fn takes_policies(netlink: &mut Netlink, family: Family) -> bool {
    let mut trial = Transaction::new(family, "portolan_trial");
    trial.add_table("never committed", false);
    add_policies(&mut trial);
    let rules = Policy::DNS.map(|policy| Rule::new(family).set_timeout(policy_name(policy.protocol)));
    trial.add_chains(vec![Chain::new("trial", rules)]);
    let cause = "the kernel lacks conntrack timeout policies (CONFIG_NF_CONNTRACK_TIMEOUT)";
    let outcome = trial.check(netlink);
    outcome
        .inspect_err(|error| tracing::warn!("DNS flows stay for the usual time, since {cause}: {}", error.cause))
        .is_ok()
}

fn add_policies(transaction: &mut Transaction) {
    Policy::DNS.into_iter().for_each(|policy| transaction.add_timeout(policy_name(policy.protocol), policy));
}

fn policy_name(protocol: Protocol) -> &'static str {
    if protocol == Protocol::Udp { "brief_udp" } else { "brief_tcp" }
}

struct Options<'a> {
    leased: bool,
    held: &'a [IpAddr],
    has_policies: bool,
}

fn chains(
    family: Family,
    diversions: &[&Diversion],
    detours: &[(SocketAddr, Detour)],
    Options { leased, held, has_policies }: Options,
) -> Vec<Chain> {
    let to = |address: SocketAddr| Rule::new(family).within(Field::Destination, address.ip().into());
    let while_leased = |rule: Rule| if leased { rule.found_in(Set::Lease) } else { rule };
    let guards = diversions.iter().flat_map(|it| guard(while_leased(to(it.address)), it));
    let mut chains = vec![Chain::new("guard", guards).filter(LocalIn, 0)];
    for (name, hook, detours) in [("prerouting", PreRouting, detours), ("output", LocalOut, &[])] {
        let [mut zone, mut divert, mut hold_zone, mut hold, mut catch] = std::array::from_fn(|_| Vec::new());
        for diversion in diversions {
            let Diversion { address, listening_port, outranks, .. } = **diversion;
            let query = |protocol| to(address).port(protocol, address.port());
            // Even to the same port: the first chain that translates a flow is the last to see it.
            let send = |target, conditions: &dyn Fn(Rule) -> Rule| {
                [Protocol::Udp, Protocol::Tcp].map(|protocol| {
                    let rule = conditions(query(protocol));
                    if has_policies { rule.set_timeout(policy_name(protocol)) } else { rule }.dnat_to(target)
                })
            };
            let on_host = diversion.listener();
            // A zone keeps a client with a fixed source port off the conntrack entry that it had before, and has again
            // after. It is numbered for the target, so that an entry which leads to another one is not used either.
            let (target, number) = match detours.iter().find(|(it, _)| *it == address).map(|(_, detour)| *detour) {
                None | Some(Detour::Host) if outranks => (on_host, listening_port),
                Some(Detour::Pod { listener, .. }) => (listener, pod_zone(listener)),
                _ => {
                    catch.extend(send(on_host, &while_leased));
                    continue;
                }
            };
            zone.push(while_leased(query(Protocol::Udp)).zone(number));
            divert.extend(send(target, &while_leased));
            if held.contains(&address.ip()) {
                hold_zone.push(query(Protocol::Udp).zone(number));
                hold.extend(send(target, &|rule| rule));
            }
        }
        chains.push(Chain::new(format!("zone_{name}"), zone).filter(hook, BEFORE_CONNTRACK));
        chains.push(Chain::new(format!("divert_{name}"), divert).nat(hook, DIVERT_PRIORITY));
        if !hold.is_empty() {
            chains.push(Chain::new(format!("hold_zone_{name}"), hold_zone).filter(hook, BEFORE_CONNTRACK + 1));
            chains.push(Chain::new(format!("hold_{name}"), hold).nat(hook, HOLD_PRIORITY));
        }
        chains.extend((!catch.is_empty()).then(|| Chain::new(format!("catch_{name}"), catch).nat(hook, AFTER_PROXIES)));
    }
    let source: Vec<_> = detours.iter().flat_map(|(_, detour)| masquerade(family, *detour)).collect();
    // A kernel may lack masquerade and still divert to the host.
    chains.extend((!source.is_empty()).then(|| Chain::new("source", source).nat(PostRouting, SOURCE_PRIORITY)));
    chains
}

fn guard(to_address: Rule, Diversion { listening_port, other_ports, .. }: &Diversion) -> Vec<Rule> {
    let own = [Protocol::Udp, Protocol::Tcp].map(|protocol| (protocol, *listening_port));
    let open = own.iter().chain(other_ports).map(|(protocol, port)| to_address.clone().port(*protocol, *port).accept());
    open.chain(to_address.clone().any_bit(Field::CtState, CT_STATE_NEW).refuse()).collect()
}

/// The pod's own queries are always masqueraded, or its replies would never leave it to be translated back.
fn masquerade(family: Family, detour: Detour) -> Vec<Rule> {
    let Detour::Pod { listener, masquerade } = detour else { return Vec::new() };
    if Family::of(listener.ip()) != family {
        return Vec::new();
    }
    let pod = listener.ip().into();
    let to_pod = Rule::new(family).any_bit(Field::CtStatus, CT_STATUS_DNAT).within(Field::Destination, pod);
    let chosen = if masquerade { to_pod } else { to_pod.within(Field::Source, pod) };
    [Protocol::Udp, Protocol::Tcp].map(|protocol| chosen.clone().port(protocol, listener.port()).masquerade()).into()
}

/// The same in each daemon of a build, so that a restart leaves flows where they are.
fn pod_zone(listener: SocketAddr) -> u16 {
    POD_ZONES | (foldhash::quality::FixedState::default().hash_one(listener) as u16 % POD_ZONES)
}
