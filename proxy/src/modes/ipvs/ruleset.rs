//! The rules of IPVS mode: those of nftables mode, with a way out to IPVS before a backend is drawn.

use std::collections::BTreeSet;
use std::time::Duration;

use netlink_packet_netfilter::nftables::InetHookNumber::{LocalIn, PostRouting};
use portolan_common::model::{Family, Protocol};

use crate::kernel::nftables::SOURCE_PRIORITY;
use crate::kernel::nftables::rule::{CT_STATE_NEW, CT_STATUS_DNAT, Chain, Field, Rule};
use crate::kernel::nftables::sets::{MAX_SIZE_CLASS, Set};
use crate::kernel::nftables::tag::Tag;
use crate::modes::nftables::failover::{Failover, Parts};
use crate::modes::nftables::ruleset::{self, Rules};
use crate::plan::Host;

/// What nftables mode calls `service`. It balances, refuses and drops without IPVS.
const WITHOUT_IPVS: &str = "without_ipvs";
/// Longer than any handshake.
const SENT_LATELY: Duration = Duration::from_secs(120);

pub(super) fn chains(host: &Host, family: Family, parts: Option<&Parts>) -> Vec<Chain> {
    let rules = Rules { host, family };
    let failover = parts.map(|parts| Failover { rules: &rules, parts });
    let mut chains = ruleset::chains(host, family, parts);
    for chain in &mut chains {
        match chain.name.as_str() {
            "service" => chain.name = WITHOUT_IPVS.into(),
            // ClusterIPs are local here, but they have no NodePorts.
            "lookup" => chain.rules.insert(1, rules.rule().found_in(Set::ClusterIps).accept()),
            ruleset::SOURCE_CHAIN => {
                // IPVS does not flag its flows as translated, so the rules before these miss them.
                let leaving = rules.leaves_the_pods(&rules.rule().first_sent_to(Set::ClusterIps));
                chain.rules.extend(leaving.into_iter().map(Rule::masquerade));
                let hairpin = rules.rule().found_in(Set::Hairpin);
                chain.rules.extend([hairpin.clone().on_this_host(Field::Source).accept(), hairpin.masquerade()]);
            }
            name if name.starts_with(ruleset::TRANSLATED) => {
                let reply = failover.iter().map(|it| it.of_reply(rules.rule()).first_sent_to(Set::SentToIpvs));
                chain.rules.extend(reply.map(|rule| rule.goto("reply")));
            }
            _ => {}
        }
    }
    // Translating to the same address keeps the rules that kube-proxy may have left from seeing the flow.
    // Each rule names its protocol, or `nft` could not load a ruleset that it has saved.
    let in_place = Protocol::ALL.map(|protocol| rules.rule().protocol(protocol).clear_tag().dnat_in_place());
    let note = parts.map(|_| rules.rule().update(Set::SentToIpvs, Set::SentToIpvs.key(), SENT_LATELY));
    chains.extend([Chain::new("to_ipvs", note.into_iter().chain(in_place)), service(&rules)]);
    chains.extend(guard(&rules));
    chains.extend(failover.iter().flat_map(count_attempts));
    chains
}

/// IPVS chooses the backend long after our translation, so attempts are counted as they leave. It keeps a connection
/// with its backend whatever becomes of the conntrack entry, until the weight is 0. So the entry need not expire.
fn count_attempts(failover: &Failover<'_>) -> [Chain; 3] {
    let rule = failover.rules.rule();
    let balanced = rule.clone().any_bit(Field::CtState, CT_STATE_NEW).bits(Field::CtStatus, CT_STATUS_DNAT, 0);
    let balanced = failover.openings(&balanced.first_sent_to(Set::SentToIpvs));
    let ours = balanced.iter().flat_map(|rule| failover.of_a_frontend(rule)).map(|rule| rule.goto("balanced"));
    let ours = [failover.to_fresh_backend().accept()].into_iter().chain(ours);
    [
        Chain::new("balanced_postrouting", ours).filter(PostRouting, SOURCE_PRIORITY - 1),
        Chain::new("balanced", [rule.clone().jump("ipvs_attempt"), rule.clear_tag()]),
        failover.attempt("ipvs_attempt", false),
    ]
}

fn service(rules: &Rules<'_>) -> Chain {
    const POLICY: u32 = Tag::EXTERNAL | Tag::LOCAL;
    let external_local = rules.tagged(POLICY, POLICY);
    let beyond_ipvs = (rules.sent_by_pod(&external_local).into_iter())
        .chain([external_local.clone().on_this_host(Field::Source), rules.rule().any_bit(Field::Tag, Tag::AFFINITY)])
        .chain(to_dns_addresses(rules));
    let mut chain: Vec<_> = beyond_ipvs.map(|rule| rule.goto(WITHOUT_IPVS)).collect();

    let mark = rules.host.masquerade_mark;
    chain.push(rules.rule().any_bit(Field::Tag, Tag::SOURCE_RANGES).absent_from(Set::Ranges).drop());
    chain.push(rules.tagged(POLICY, Tag::EXTERNAL).add_mark(mark));
    chain.extend(rules.needs_masquerade(rules.tagged(Tag::EXTERNAL, 0)).map(|rule| rule.add_mark(mark)));

    // A list is in a size class unless it is empty.
    chain.push(rules.rule().keep_tag(Tag::LIST));
    chain.extend((0..=MAX_SIZE_CLASS).map(|class| rules.rule().found_in(Set::Size(class)).goto("to_ipvs")));
    chain.push(rules.rule().goto(WITHOUT_IPVS));
    Chain::new("service", chain)
}

/// Keeps the host's daemons from answering on the unused ports of ClusterIPs.
fn guard(rules: &Rules<'_>) -> [Chain; 2] {
    let new = rules.rule().any_bit(Field::CtState, CT_STATE_NEW).found_in(Set::ClusterIps);
    let served =
        [rules.rule().tag_from(Set::Frontends).clear_tag(), rules.rule().any_bit(Field::CtStatus, CT_STATUS_DNAT)];
    let unused = served.into_iter().chain(to_dns(rules)).map(Rule::accept).chain(rules.rule().refuse());
    [Chain::new("unused_port", unused), Chain::new("guard_input", [new.jump("unused_port")]).filter(LocalIn, 0)]
}

/// Every port of our DNS's addresses. Their routes are on loopback, so Calico takes them for the host's own, and would
/// not police what IPVS forwards from there. It does police what the table translates.
fn to_dns_addresses<'a>(rules: &'a Rules<'_>) -> impl Iterator<Item = Rule> + 'a {
    let of_family = rules.host.dns.iter().filter(|address| address.family() == rules.family);
    let addresses: BTreeSet<_> = of_family.map(|address| address.ip).collect();
    addresses.into_iter().map(|ip| rules.rule().within(Field::Destination, ip.into()))
}

/// Our DNS has no virtual server, which would take its queries.
fn to_dns<'a>(rules: &'a Rules<'_>) -> impl Iterator<Item = Rule> + 'a {
    let addresses = rules.host.dns.iter().filter(|address| address.family() == rules.family);
    addresses
        .map(|address| rules.rule().within(Field::Destination, address.ip.into()).port(address.protocol, address.port))
}

#[cfg(test)]
mod tests {
    use portolan_common::cache::View;
    use portolan_common::config::ProxyConfig;
    use portolan_lab::sealed;

    use super::*;
    use crate::modes::Dataplane;
    use crate::modes::nftables::Nftables;
    use crate::plan::Plans;

    /// The rules need no IPVS in the kernel.
    #[test]
    fn nft_loads_what_it_lists_of_both_families_in_lab() {
        sealed(|lab| {
            let ranges = vec!["10.0.0.0/8".parse().expect("a range"), "fd00::/16".parse().expect("a range")];
            let host = Host::new(&ProxyConfig::default(), &View::default(), Vec::new());
            let host = Host { service_cidrs: ranges.clone(), masquerade_outside: ranges, ..host };
            let load = || Nftables::with_ruleset(&host, chains)?.full_sync(&host, &Plans::default());
            lab.gateway().enter(load).expect("the rules");
            lab.gateway().expect_our_table_to_reload();
        });
    }
}
