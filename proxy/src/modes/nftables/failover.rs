//! The rules that send a connection to another backend when its first one fails, and count what each backend meets.
//!
//! They see only handshakes. A flow's backend cannot be changed, but the client repeats its SYN, and if the conntrack
//! entry is gone by then, a backend is drawn afresh. A refusal ends the entry by itself, and only has to be kept from
//! the client. For silence, a timeout policy ends it.
//!
//! Counting every handshake would cost a twentieth of a node's rate of new connections. So a counted answer makes its
//! backend *fresh* for a moment, in which each packet takes a single look-up. A dead backend is soon not fresh, and the
//! daemon then has all handshakes of its port counted.

use std::time::Duration;

use portolan_common::model::{Family, Protocol};

use super::ruleset::Rules;
use crate::kernel::nftables::rule::{CT_STATE_INVALID, CT_STATUS_DNAT, Chain, Field, Handshake, Rule};
use crate::kernel::nftables::sets::Set;
use crate::kernel::nftables::tag::Tag;
use crate::plan::LocalPods;

/// How long a backend's counters outlast its last use. The daemon reads them several times a second.
const COUNTERS_LAST: Duration = Duration::from_secs(10);
/// How long an answer shows that no policy denies the client.
const KNOWN_FOR: Duration = Duration::from_secs(600);
/// How long after an answer a refusal is taken for one backend's fault.
const ANSWERING_FOR: Duration = Duration::from_secs(5);
/// Less than the least `minSilence`, so that no backend seems silent for want of counting.
const FRESH_FOR: Duration = Duration::from_millis(600);
/// A lost answer that is sent again looks late too, so this must not last long.
const SLOW_FOR: Duration = Duration::from_secs(30);
/// How long after the last attempt at a backend a stray answer of its own is taken for a late one.
const LATEST_ANSWER: Duration = Duration::from_secs(10);
/// The same, once it is known to be slow: it stays fresh for a moment, and repeats a lost answer after a second.
const LAST_HURRIED_ANSWER: Duration = Duration::from_millis(1900);
/// How long an affinity entry holds before its client has had any answer. TCP repeats a SYN after a second.
const UNANSWERED_AFFINITY: Duration = Duration::from_millis(900);
/// The most that Kubernetes allows.
const LONGEST_AFFINITY: Duration = Duration::from_secs(86_400);

/// A table has this chain exactly while its rules have failover.
pub const FIRST_PACKET: &str = "first_packet";

const STREAMS: [Protocol; 2] = [Protocol::Tcp, Protocol::Sctp];
const SENDER: &[Field] = &[Field::Source, Field::SourcePort];
const TO_BACKEND: &[Field] = &[Field::FlowDestination, Field::FlowPort, Field::Destination, Field::Port];
const FROM_BACKEND: &[Field] = &[Field::FlowDestination, Field::FlowPort, Field::Source, Field::SourcePort];

/// What the rules may use of the kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parts {
    /// The name of the policy that ends an unanswered attempt.
    pub timeout: Option<String>,
    pub counters: bool,
}

pub struct Failover<'a> {
    pub rules: &'a Rules<'a>,
    pub parts: &'a Parts,
}

impl Failover<'_> {
    fn rule(&self) -> Rule {
        self.rules.rule()
    }

    /// For the first packet of a translated flow, while it has its list's tag. They end in the chain `next`.
    pub fn on_first_packet(&self, next: &str) -> Vec<Rule> {
        let fresh = self.parts.timeout.iter().fold(self.to_fresh_backend(), |rule, name| rule.set_timeout(name));
        let attempts = self.openings(&self.rule()).map(|rule| rule.any_bit(Field::Tag, Tag::PORT).jump("attempt"));
        [fresh.goto(next)].into_iter().chain(attempts).chain([self.rule().goto(next)]).collect()
    }

    /// Matches an attempt that must not be counted, since its answer will not be.
    pub fn to_fresh_backend(&self) -> Rule {
        self.rule().handshake(Protocol::Tcp, Handshake::Opening).found_by(Set::Fresh, TO_BACKEND)
    }

    /// `rule`, narrowed to the packets that open a connection.
    pub fn openings(&self, rule: &Rule) -> [Rule; 2] {
        STREAMS.map(|protocol| rule.clone().handshake(protocol, Handshake::Opening))
    }

    /// An entry that has never had an answer guards no session, so its client may draw again. Any other shows that no
    /// policy denied its client, however long ago that was.
    pub fn before_following_affinity(&self) -> [Rule; 2] {
        let port = self.rule().other_than(Protocol::Udp).keep_tag(Tag::PORT);
        let returning = self.rule().other_than(Protocol::Udp).absent_from(Set::Newcomers).tag_from(Set::Affinity);
        [
            port.found_in(Set::Newcomers).absent_from(Set::JustDrawn).forget_affinity(),
            returning.keep_tag(Tag::PORT).update(Set::KnownClients, Set::KnownClients.key(), KNOWN_FOR),
        ]
    }

    /// If either set is full, the entry holds from the start.
    pub fn before_drawing_for_affinity(&self) -> Rule {
        let (client, port) = (Set::Newcomers.key(), self.rule().other_than(Protocol::Udp).absent_from(Set::NoFailover));
        port.update(Set::JustDrawn, client, UNANSWERED_AFFINITY).update(Set::Newcomers, client, LONGEST_AFFINITY)
    }

    /// For every other packet that is not of an established flow.
    pub fn on_later_packet(&self) -> Vec<Rule> {
        let translated = self.rule().any_bit(Field::CtStatus, CT_STATUS_DNAT);
        let fresh = self.rule().handshake(Protocol::Tcp, Handshake::Answer).found_by(Set::Fresh, FROM_BACKEND);
        let mut rules = vec![fresh.accept(), self.of_reply(translated.clone()).goto("reply")];
        if self.parts.timeout.is_some() {
            let invalid = self.rule().any_bit(Field::CtState, CT_STATE_INVALID);
            rules.push(invalid.handshake(Protocol::Tcp, Handshake::Answer).goto("late"));
        }
        if self.parts.timeout.is_some() && self.parts.counters {
            rules.push(translated.handshake(Protocol::Tcp, Handshake::Opening).found_in(Set::Slow).goto("repeated"));
        }
        rules
    }

    pub fn of_reply(&self, rule: Rule) -> Rule {
        rule.of_reply().other_than(Protocol::Udp)
    }

    pub fn chains(&self) -> Vec<Chain> {
        let mut chains = vec![self.attempt("attempt", true), self.reply(), self.answered(), self.refused()];
        chains.push(self.inside_client());
        chains.extend(self.parts.timeout.is_some().then(|| self.late()));
        if self.parts.timeout.is_some() && self.parts.counters {
            chains.extend(self.stay_slow());
        }
        chains
    }

    /// Counts a connection attempt. With `expires`, the next try of the same connection draws a backend afresh.
    pub fn attempt(&self, name: &str, expires: bool) -> Chain {
        let mut rules = vec![
            self.rule().keep_tag(Tag::LIST).found_in(Set::Size(0)).absent_from(Set::Spares).leave(),
            self.rule().keep_tag(Tag::PORT).found_in(Set::NoFailover).leave(),
        ];
        let timeout = self.parts.timeout.as_ref().filter(|_| expires);
        let prompt = self.rule().protocol(Protocol::Tcp).absent_from(Set::Slow);
        rules.extend(
            timeout.map(|name| prompt.update(Set::Hurried, Set::Hurried.key(), LATEST_ANSWER).set_timeout(name)),
        );
        if self.parts.counters {
            rules.push(
                self.rule().found_in(Set::KnownClients).count(Set::Tried, Set::Tried.key(), COUNTERS_LAST).leave(),
            );
            rules.push(self.rule().count(Set::TriedByOthers, Set::TriedByOthers.key(), COUNTERS_LAST));
        }
        Chain::new(name, rules)
    }

    /// `rule` for a flow to one of our frontends, with that one's tag. It must name a protocol, or `nft` could not
    /// load a ruleset that it has saved.
    pub fn of_a_frontend(&self, rule: &Rule) -> [Rule; 2] {
        let key = [Field::FlowDestination, Field::FlowProtocol, Field::FlowPort];
        [rule.clone().tag_by(Set::Frontends, &key), rule.clone().tag_by(Set::NodePorts, &key[1..])]
    }

    fn reply(&self) -> Chain {
        let mut rules = Vec::new();
        for protocol in STREAMS {
            for (step, chain) in [(Handshake::Answer, "answered"), (Handshake::Refusal, "refused")] {
                rules.extend(self.of_a_frontend(&self.rule().handshake(protocol, step)).map(|rule| rule.goto(chain)));
            }
        }
        // This leaves the entry in place, so it is of use to hide it only where a timeout ends that.
        if self.parts.timeout.is_some() {
            let unreachable = self.rule().unreachable().about(Protocol::Tcp);
            rules.extend(self.of_a_frontend(&unreachable).map(|rule| rule.goto("refused")));
        }
        Chain::new("reply", rules)
    }

    /// Sets the tag to that of the list which the client uses.
    fn to_list(&self) -> Rule {
        const POLICY: u32 = Tag::EXTERNAL | Tag::LOCAL;
        self.rules.tagged(POLICY, POLICY).jump("inside_client")
    }

    /// Pods and this host use the Cluster list of a Local frontend. A reply does not show a pod's interface.
    fn inside_client(&self) -> Chain {
        let pods = if let LocalPods::Ranges(ranges) = &self.rules.host.local_pods { &ranges[..] } else { &[] };
        let pods = self.rules.of_family(pods).map(|range| self.rule().within(Field::Destination, range));
        let clients = pods.chain([self.rule().on_this_host(Field::Destination)]);
        Chain::new("inside_client", clients.map(|rule| rule.keep_tag(!Tag::LOCAL)))
    }

    /// One statement in each rule, since a full set ends the rule.
    fn answered(&self) -> Chain {
        // A Local frontend's single backend may be one of several for its client.
        let single =
            self.rules.tagged(Tag::LOCAL, 0).keep_tag(Tag::LIST).found_in(Set::Size(0)).absent_from(Set::Spares);
        let list = self.rule().keep_tag(Tag::LIST).update(Set::Answering, &[Field::Tag], ANSWERING_FOR);
        let prompt = self.rule().handshake(Protocol::Tcp, Handshake::Answer).absent_by(Set::Slow, SENDER);
        let sound = prompt.absent_from(Set::Size(0)).keep_tag(Tag::PORT).absent_from(Set::Suspected);
        let fresh = sound.absent_from(Set::NoFailover).update(Set::Fresh, FROM_BACKEND, FRESH_FOR);
        let sticky = self.rules.tagged(Tag::AFFINITY, Tag::AFFINITY);
        let welcome = sticky.remove(Set::Newcomers, &[Field::Destination, Field::PortTag]);
        let mut rules = vec![welcome, single.clear_tag().accept(), self.to_list(), list, fresh];
        if self.parts.counters {
            let backend = [Field::Tag, Field::Source, Field::SourcePort];
            rules.push(self.rule().keep_tag(Tag::PORT).count(Set::Answered, &backend, COUNTERS_LAST));
            rules.push(self.rule().update(Set::KnownClients, &[Field::Destination, Field::Tag], KNOWN_FOR));
        }
        rules.push(self.rule().clear_tag());
        Chain::new("answered", rules)
    }

    fn refused(&self) -> Chain {
        let mut rules = vec![self.to_list(), self.rule().keep_tag(Tag::LIST)];
        if self.parts.counters {
            let backend = [Field::PortTag, Field::FlowBackend, Field::FlowBackendPort];
            let kinds = STREAMS.map(|it| self.rule().protocol(it)).into_iter().chain([self.rule().unreachable()]);
            rules.extend(kinds.map(|rule| rule.count(Set::Refused, &backend, COUNTERS_LAST)));
        }
        let several = self.rule().absent_from(Set::Size(0)).absent_from(Set::RefusalsPassedOn);
        rules.extend([
            several.clone().found_in(Set::RefusalsRetried).drop(),
            several.found_in(Set::Answering).keep_tag(Tag::PORT).absent_from(Set::NoFailover).drop(),
            self.rule().clear_tag(),
        ]);
        Chain::new("refused", rules)
    }

    /// An answer that comes after its entry has expired. Its backend gets all the time that it needs from now on.
    ///
    /// The client would not know the untranslated answer and reset it, which would also end its next try if that has
    /// gone to the same backend.
    ///
    /// The answers of a direct connection whose other half bypasses this node look the same. So they are dropped only
    /// while attempts with a timeout can be under way, and keep the backend slow, so that there are no more of those.
    fn late(&self) -> Chain {
        let hurried = self.rule().found_by(Set::Hurried, SENDER);
        let first = hurried.clone().absent_by(Set::Slow, SENDER).update(Set::Hurried, SENDER, LAST_HURRIED_ANSWER);
        let slow =
            [first, self.rule().found_by(Set::Slow, SENDER)].map(|rule| rule.update(Set::Slow, SENDER, SLOW_FOR));
        Chain::new("late", slow.into_iter().chain([hurried.drop()]))
    }

    /// A backend stays slow for as long as clients repeat their SYNs although it answers.
    fn stay_slow(&self) -> [Chain; 2] {
        let repeated = self.of_a_frontend(&self.rule().protocol(Protocol::Tcp)).map(|rule| rule.goto("still_slow"));
        // A match would add to the element's counter, and so pass for an answer.
        let silent = self.rule().keep_tag(Tag::PORT).absent_from(Set::Answered).clear_tag().accept();
        let renew = [silent, self.rule().update(Set::Slow, Set::Slow.key(), SLOW_FOR), self.rule().clear_tag()];
        [Chain::new("repeated", repeated), Chain::new("still_slow", renew)]
    }
}

impl Parts {
    /// A rule for each optional part, to find out whether the kernel takes it.
    pub(super) fn trial(&self, family: Family) -> Chain {
        let timeout = self.timeout.iter().map(|name| Rule::new(family).set_timeout(name));
        let counter = self.counters.then(|| Rule::new(family).count(Set::Tried, Set::Tried.key(), COUNTERS_LAST));
        Chain::new("trial", timeout.chain(counter))
    }
}
