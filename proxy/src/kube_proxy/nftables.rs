//! Removes what kube-proxy left in nftables: its own tables, and its chains in those of iptables-nft.

use std::collections::HashSet;

use netlink_packet_netfilter::nftables::{ChainMessage, NfTablesMessage, RuleAttribute, RuleMessage};
use portolan_common::model::Family;

use crate::error::Error;
use crate::kernel::netlink::{Attributes, Netlink};
use crate::kernel::nftables::open;
use crate::kernel::nftables::read::dump;
use crate::kernel::nftables::transaction::{Transaction, remove_table};

const OWN_TABLE: &str = "kube-proxy";
const SHARED_TABLES: [&str; 3] = ["nat", "filter", "mangle"];
/// Those that depend on Services. KUBE-FORWARD, KUBE-MARK-MASQ and KUBE-POSTROUTING stay: they cannot go stale, and a
/// FORWARD drop policy or a CNI plugin may rely on them. Other `KUBE-` chains are the kubelet's or kube-router's.
const CHAINS: [&str; 10] = [
    "KUBE-SERVICES",
    "KUBE-EXTERNAL-SERVICES",
    "KUBE-NODEPORTS",
    "KUBE-NODE-PORT",
    "KUBE-LOAD-BALANCER",
    "KUBE-PROXY-FIREWALL",
    "KUBE-PROXY-CANARY",
    "KUBE-SOURCE-RANGES-FIREWALL",
    "KUBE-IPVS-FILTER",
    "KUBE-IPVS-OUT-FILTER",
];
const CHAIN_PREFIXES: [&str; 6] = ["KUBE-SVC-", "KUBE-SVL-", "KUBE-EXT-", "KUBE-XLB-", "KUBE-FW-", "KUBE-SEP-"];
/// Fits the socket of a user namespace.
const CHAINS_PER_COMMIT: usize = 1024;

struct ListedChain {
    table: String,
    name: String,
    hooked: bool,
}

/// Says whether there was anything to remove. A kernel without nftables has nothing.
pub(super) fn remove() -> Result<bool, Error> {
    let Ok((mut netlink, _)) = open() else { return Ok(false) };
    let mut found = false;
    for family in Family::ALL {
        let chains = match list_chains(&mut netlink, family) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP)) => continue,
            listed => listed.map_err(Error::when("cannot list the chains of nftables"))?,
        };
        if chains.iter().any(|chain| chain.table == OWN_TABLE) {
            remove_table(&mut netlink, family, OWN_TABLE)?;
            found = true;
        }
        for table in SHARED_TABLES {
            let chains: Vec<_> = chains.iter().filter(|chain| chain.table == table).collect();
            found |= remove_chains(&mut netlink, family, table, &chains)?;
        }
    }
    Ok(found)
}

fn remove_chains(netlink: &mut Netlink, family: Family, table: &str, chains: &[&ListedChain]) -> Result<bool, Error> {
    let is_kube_proxys =
        |name: &&str| CHAINS.contains(name) || CHAIN_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    let doomed: Vec<_> = chains.iter().map(|chain| &*chain.name).filter(is_kube_proxys).collect();
    if doomed.is_empty() {
        return Ok(false);
    }
    // The ways in go first and together, so that no packet meets half a ruleset.
    let mut transaction = Transaction::new(family, table);
    let names = doomed.iter().copied().collect();
    for chain in chains.iter().filter(|chain| chain.hooked) {
        let jumps = jumps_into(netlink, family, chain, &names).map_err(Error::when("cannot list rules"))?;
        jumps.into_iter().for_each(|handle| transaction.delete_rules(&chain.name, Some(handle)));
    }
    transaction.commit(netlink)?;

    let empty = |transaction: &mut Transaction, name: &str| transaction.delete_rules(name, None);
    for step in [empty, Transaction::delete_chain] {
        for some in doomed.chunks(CHAINS_PER_COMMIT) {
            let mut transaction = Transaction::new(family, table);
            some.iter().for_each(|name| step(&mut transaction, name));
            transaction.commit(netlink)?;
        }
    }
    Ok(true)
}

fn list_chains(netlink: &mut Netlink, family: Family) -> std::io::Result<Vec<ListedChain>> {
    const TABLE: u16 = 1;
    const NAME: u16 = 3;
    const HOOK: u16 = 4;
    let request = NfTablesMessage::GetChain(ChainMessage { attributes: Vec::new() });
    dump(netlink, family, request, |chain, found: &mut Vec<_>| {
        let [table, name] = [TABLE, NAME].map(|kind| chain.text(kind).unwrap_or_default().to_owned());
        found.push(ListedChain { table, name, hooked: chain.bytes(HOOK).is_some() });
    })
}

/// The handles of the rules in `chain` that lead to one of `targets`.
fn jumps_into(
    netlink: &mut Netlink,
    family: Family,
    chain: &ListedChain,
    targets: &HashSet<&str>,
) -> std::io::Result<Vec<u64>> {
    const HANDLE: u16 = 3;
    const EXPRESSIONS: u16 = 4;
    let attributes = vec![RuleAttribute::Table(chain.table.clone()), RuleAttribute::Chain(chain.name.clone())];
    dump(netlink, family, NfTablesMessage::GetRule(RuleMessage { attributes }), |rule, found: &mut Vec<_>| {
        let mut leads_to = rule.nested(EXPRESSIONS).into_iter().flat_map(Attributes::items).filter_map(jump_target);
        if leads_to.any(|target| targets.contains(target)) {
            found.extend(rule.array(HANDLE).map(u64::from_be_bytes));
        }
    })
}

fn jump_target(expression: Attributes<'_>) -> Option<&str> {
    const NAME: u16 = 1;
    const DATA: u16 = 2;
    const IMMEDIATE_DATA: u16 = 2;
    const VERDICT: u16 = 2;
    const CHAIN: u16 = 2;
    expression.text(NAME).filter(|name| *name == "immediate")?;
    expression.nested(DATA)?.nested(IMMEDIATE_DATA)?.nested(VERDICT)?.text(CHAIN)
}
