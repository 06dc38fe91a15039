//! The rules of nftables mode. They depend on the [`Host`] alone: Services are elements of the sets.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use ipnet::IpNet;
use netlink_packet_netfilter::nftables::InetHookNumber::{Forward, LocalOut, PostRouting, PreRouting};
use portolan_common::model::Family;

use super::failover::{FIRST_PACKET, Failover, Parts};
use crate::kernel::nftables::element::affinity_chain_name;
use crate::kernel::nftables::rule::{
    CT_STATE_NEW, CT_STATUS_ASSURED, CT_STATUS_CONFIRMED, CT_STATUS_DNAT, Chain, Field, Rule,
};
use crate::kernel::nftables::sets::{MAX_SIZE_CLASS, Set};
use crate::kernel::nftables::tag::Tag;
use crate::kernel::nftables::{SOURCE_PRIORITY, TRANSLATE_PRIORITY};
use crate::plan::{Host, LocalPods};

/// How the names of the chains start that see every packet, after translation.
pub const TRANSLATED: &str = "translated_";
const TRANSLATED_PRIORITY: i32 = -99;
/// A chain's priority cannot be changed, so a new one needs a new name. Other releases have `source`, at 100.
pub const SOURCE_CHAIN: &str = "source_nat";
/// More than half of a size class's slots are filled, so all draws miss less than once in 65,536 times.
const DRAWS: usize = 16;
/// How long a frontend's count of packets with no backend outlasts the last of them.
const TURNED_AWAY_FOR: Duration = Duration::from_secs(60);

/// Without `parts`, there is no failover.
pub fn chains(host: &Host, family: Family, parts: Option<&Parts>) -> Vec<Chain> {
    let rules = Rules { host, family };
    let failover = parts.map(|parts| Failover { rules: &rules, parts });
    let mut chains: Vec<_> = (1..=MAX_SIZE_CLASS).flat_map(|class| rules.pick(class)).collect();
    chains.extend([
        rules.follow_affinity(false, failover.as_ref()),
        rules.follow_affinity(true, failover.as_ref()),
        rules.service(parts.is_some_and(|parts| parts.counters)),
        rules.lookup(),
        rules.remember(),
    ]);
    chains.extend(failover.iter().flat_map(Failover::chains));
    chains.extend(failover.iter().map(|failover| Chain::new(FIRST_PACKET, failover.on_first_packet("remember"))));
    for (name, hook) in [("prerouting", PreRouting), ("output", LocalOut)] {
        let translate = Chain::new(format!("translate_{name}"), [rules.rule().jump("lookup")]);
        let translated = Chain::new(format!("{TRANSLATED}{name}"), rules.translated(failover.as_ref()));
        chains.extend([translate.nat(hook, TRANSLATE_PRIORITY), translated.filter(hook, TRANSLATED_PRIORITY)]);
    }
    chains.extend(rules.unserved());
    for (name, hook) in [("forward", Forward), ("output", LocalOut)] {
        let new = rules.rule().any_bit(Field::CtState, CT_STATE_NEW);
        chains.push(Chain::new(format!("guard_{name}"), [new.jump("unserved")]).filter(hook, 0));
    }
    chains.push(rules.source());
    chains
}

/// Writes an affinity entry for the member that a new flow was translated to.
pub fn affinity_chain(family: Family, seconds: u32) -> Chain {
    Chain::new(affinity_chain_name(seconds), [Rule::new(family).tag_from(Set::MemberNumbers).keep_affinity(seconds)])
}

pub struct Rules<'a> {
    pub host: &'a Host,
    pub family: Family,
}

impl Rules<'_> {
    pub fn rule(&self) -> Rule {
        Rule::new(self.family)
    }

    pub fn tagged(&self, mask: u32, value: u32) -> Rule {
        self.rule().bits(Field::Tag, mask, value)
    }

    /// Tags a packet for a frontend, and sends it to the `service` chain.
    pub fn lookup(&self) -> Chain {
        let loopback = match self.family {
            Family::V4 => IpNet::new_assert(Ipv4Addr::new(127, 0, 0, 0).into(), 8),
            Family::V6 => IpNet::new_assert(Ipv6Addr::LOCALHOST.into(), 128),
        };
        let node_ports = self.of_family(&self.host.node_port_ranges).map(|range| {
            let own = self.rule().within(Field::Destination, range).outside(Field::Destination, loopback);
            own.on_this_host(Field::Destination).tag_from(Set::NodePorts).goto("service")
        });
        Chain::new("lookup", [self.rule().tag_from(Set::Frontends).goto("service")].into_iter().chain(node_ports))
    }

    fn service(&self, has_counters: bool) -> Chain {
        const POLICY: u32 = Tag::EXTERNAL | Tag::LOCAL;
        const STICKY: u32 = Tag::AFFINITY | Tag::LOCAL;
        let mark = self.host.masquerade_mark;
        let mut rules = vec![
            self.rule().any_bit(Field::Tag, Tag::SOURCE_RANGES).absent_from(Set::Ranges).drop(),
            self.tagged(POLICY, Tag::EXTERNAL).add_mark(mark),
        ];
        rules.extend(self.needs_masquerade(self.tagged(Tag::EXTERNAL, 0)).map(|rule| rule.add_mark(mark)));

        // No load balancer stands between pods or this host and a Local frontend, so they may use any backend.
        rules.extend(self.sent_by_pod(&self.tagged(POLICY, POLICY)).into_iter().map(|rule| rule.keep_tag(!POLICY)));
        rules.extend([
            self.tagged(POLICY, POLICY).on_this_host(Field::Source).add_mark(mark).keep_tag(!POLICY),
            self.tagged(STICKY, Tag::AFFINITY).jump("pinned_cluster"),
            self.tagged(STICKY, STICKY).jump("pinned_local"),
            self.rule().keep_tag(Tag::LIST),
            self.draw(0, self.rule().found_in(Set::Size(0))),
        ]);
        rules.extend(
            (1..=MAX_SIZE_CLASS).map(|class| self.rule().found_in(Set::Size(class)).jump(&format!("pick{class}"))),
        );

        // A packet's look-ups can straddle a commit, and so miss every size class. Slot 0 is never empty, but one
        // look-up can miss it too at the instant that it is replaced.
        rules.extend([self.draw(0, self.rule()), self.draw(0, self.rule())]);
        // Such a packet never gets a conntrack entry, from which all other traffic is counted.
        rules.extend(has_counters.then(|| self.rule().count(Set::TurnedAway, Set::TurnedAway.key(), TURNED_AWAY_FOR)));
        rules.push(self.rule().found_in(Set::Elsewhere).drop());
        rules.extend(self.rule().refuse());
        Chain::new("service", rules)
    }

    /// Draws again when it hits an empty slot, which keeps the spread even at any number of backends.
    ///
    /// The draws share one rule, since the kernel walks all backends, without a pause, for each new rule that reads them.
    fn pick(&self, class: u8) -> [Chain; 2] {
        let draw = Chain::new(format!("draw{class}"), [self.draw(class, self.rule())]);
        let pick = Chain::new(format!("pick{class}"), vec![self.rule().jump(&draw.name); DRAWS]);
        [draw, pick]
    }

    fn draw(&self, class: u8, rule: Rule) -> Rule {
        rule.dnat_from(Set::Backends, &[Field::Tag, Field::Protocol, Field::Random(1 << class)])
    }

    /// Follows an affinity entry if its member is in the list in use, or else deletes it. So the daemon never has to.
    fn follow_affinity(&self, local: bool, failover: Option<&Failover<'_>>) -> Chain {
        let in_list = |rule: Rule| if local { rule.add_to_tag(Tag::LOCAL) } else { rule };
        let port = self.rule().keep_tag(Tag::PORT);
        let follow = in_list(port.clone().tag_from(Set::Affinity)).dnat_from(Set::Members, Set::Members.key());
        let mut rules = Vec::from_iter(failover.into_iter().flat_map(Failover::before_following_affinity));
        // The entry stays as it is, since writing one that exists only renews it.
        let doubted = failover.map(|_| port.clone().tag_from(Set::Affinity).found_in(Set::Doubted));
        rules.extend(doubted.map(|rule| in_list(rule.keep_tag(Tag::PORT)).leave()));
        rules.extend([follow, port.forget_affinity()]);
        rules.extend(failover.map(Failover::before_drawing_for_affinity));
        rules.extend(local.then(|| in_list(self.rule())));
        Chain::new(if local { "pinned_local" } else { "pinned_cluster" }, rules)
    }

    /// A packet of an established flow meets one rule, with or without failover.
    fn translated(&self, failover: Option<&Failover<'_>>) -> Vec<Rule> {
        let first = self.rule().bits(Field::CtStatus, CT_STATUS_DNAT | CT_STATUS_CONFIRMED, CT_STATUS_DNAT);
        let Some(failover) = failover else { return vec![first.jump("remember")] };
        let established = self.rule().any_bit(Field::CtStatus, CT_STATUS_ASSURED);
        [established.accept(), first.goto(FIRST_PACKET)].into_iter().chain(failover.on_later_packet()).collect()
    }

    fn remember(&self) -> Chain {
        Chain::new("remember", [self.rule().keep_tag(Tag::PORT).follow(Set::Timeouts), self.rule().clear_tag()])
    }

    /// It runs after all translation, so that another proxy can serve addresses in the same ranges.
    fn unserved(&self) -> [Chain; 2] {
        // An address that is local has a listener of its own, such as our DNS.
        let local = |rule: Rule| rule.on_this_host(Field::Destination).accept();
        let port = Chain::new("unserved_port", [local(self.rule())].into_iter().chain(self.rule().refuse()));
        let ranges = self.of_family(&self.host.service_cidrs).map(|it| self.rule().within(Field::Destination, it));
        // Every new flow comes by, so the large set is looked up only once.
        let cluster_ip = self.rule().found_in(Set::ClusterIps).goto(&port.name);
        let rules = [cluster_ip].into_iter().chain(ranges.flat_map(|rule| [local(rule.clone()), rule.drop()]));
        [port, Chain::new("unserved", rules)]
    }

    /// The mark is cleared first. An outer VXLAN packet inherits it, and would be masqueraded as well.
    pub fn source(&self) -> Chain {
        let mark = self.host.masquerade_mark;
        let translated = self.rule().any_bit(Field::CtStatus, CT_STATUS_DNAT);
        let mut rules: Vec<_> = self.leaves_the_pods(&translated).into_iter().map(|rule| rule.add_mark(mark)).collect();
        rules.extend([
            translated.found_in(Set::Hairpin).add_mark(mark),
            self.rule().any_bit(Field::Mark, mark).clear_mark(mark).masquerade(),
        ]);
        Chain::new(SOURCE_CHAIN, rules).nat(PostRouting, SOURCE_PRIORITY)
    }

    /// `rule`, narrowed to the clients of a ClusterIP that are masqueraded. `None` if there are none.
    pub fn needs_masquerade(&self, rule: Rule) -> Option<Rule> {
        match &self.host.local_pods {
            _ if self.host.masquerade_all => Some(rule),
            LocalPods::Interface(name) => Some(rule.arrives_on(name, true, false)),
            LocalPods::InterfacePrefix(name) => Some(rule.arrives_on(name, false, false)),
            LocalPods::Ranges(ranges) => {
                self.of_family(ranges).next()?;
                Some(self.of_family(ranges).fold(rule, |rule, range| rule.outside(Field::Source, range)))
            }
        }
    }

    /// `rule`, narrowed to a pod's packets for a backend outside the pod network, if those are to be masqueraded.
    pub fn leaves_the_pods(&self, rule: &Rule) -> Vec<Rule> {
        let pods = || self.of_family(&self.host.masquerade_outside);
        let outside = pods().fold(rule.clone(), |rule, range| rule.outside(Field::Destination, range));
        pods().map(|range| outside.clone().within(Field::Source, range)).collect()
    }

    /// `rule`, narrowed to pods: once for each way of being one.
    pub fn sent_by_pod(&self, rule: &Rule) -> Vec<Rule> {
        match &self.host.local_pods {
            LocalPods::Interface(name) => vec![rule.clone().arrives_on(name, true, true)],
            LocalPods::InterfacePrefix(name) => vec![rule.clone().arrives_on(name, false, true)],
            LocalPods::Ranges(ranges) => {
                self.of_family(ranges).map(|range| rule.clone().within(Field::Source, range)).collect()
            }
        }
    }

    pub fn of_family<'r>(&self, ranges: &'r [IpNet]) -> impl Iterator<Item = IpNet> + use<'r> {
        let family = self.family;
        ranges.iter().copied().filter(move |range| Family::of(range.addr()) == family)
    }
}
