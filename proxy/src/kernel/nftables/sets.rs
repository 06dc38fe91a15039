//! The sets and maps of our table: their names, and what their keys and values are made of.

use std::fmt;

use super::rule::Field::{self, Destination, Port, Protocol, Random, Source, SourcePort, Tag};

/// Lists of up to 2^16 backends, which is as many as a slot number of `u16` can count.
pub const MAX_SIZE_CLASS: u8 = 16;
/// With the map full, new clients are balanced, and get no affinity entry.
pub const MAX_AFFINITY_ENTRIES: u32 = 262_144;
/// For each set that handshakes write. The kernel sizes a new set by the low 16 bits of this, so it starts small.
pub const MAX_EVIDENCE: u32 = 65_536;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Set {
    Frontends,
    NodePorts,
    ClusterIps,
    /// A list's backends, in slots 0 to n-1.
    Backends,
    /// The lists of more than 2^(N-1) and at most 2^N backends.
    Size(u8),
    /// The empty Local lists of Services that have backends on other nodes.
    Elsewhere,
    Ranges,
    Hairpin,
    /// With affinity, each backend has a number that outlasts moves between slots.
    Members,
    MemberNumbers,
    /// The chain that writes affinity entries with the port's timeout.
    Timeouts,
    /// The affinity entries: each client's member. Only packets write it.
    Affinity,
    /// Of the DNS table: the addresses on which a daemon has lately shown that it answers. Only packets write it.
    Lease,

    /// The ports whose dead backends are left alone.
    NoFailover,
    /// The lists of one backend that ejection or hints keep others out of.
    Spares,
    /// The lists with [`Refusals::Retried`](crate::plan::Refusals::Retried).
    RefusalsRetried,
    /// Those with [`Refusals::PassedOn`](crate::plan::Refusals::PassedOn).
    RefusalsPassedOn,
    /// The ports all of whose handshakes are counted: those with a backend in doubt, and those with affinity.
    Suspected,
    /// The members whose affinity entries are not followed for now.
    Doubted,

    /// Counts the connection attempts of known clients at each backend of a port. Only packets write it and the rest.
    Tried,
    TriedByOthers,
    Answered,
    Refused,
    /// The clients that a port has answered lately.
    KnownClients,
    /// The clients that have drawn a backend of a port with affinity, and have had no answer since.
    Newcomers,
    /// Those that drew it too recently for an answer.
    JustDrawn,
    /// Each frontend and backend whose answer has just been counted. For a moment, its further handshakes are not.
    Fresh,
    /// The lists that have answered a moment ago.
    Answering,
    /// The backends that have lately been given only a second to answer.
    Hurried,
    /// Those that have answered later than that.
    Slow,
    /// The addresses whose flows IPVS has balanced lately.
    SentToIpvs,
    /// Counts the first packets that each frontend had no backend for.
    TurnedAway,
    /// Of the table that resets connections: their clients' packets.
    Stuck,
}

pub enum Values {
    None,
    Fields(&'static [Field]),
    Verdict,
}

impl Set {
    pub const OF_HANDSHAKES: [Self; 13] = [
        Self::Tried,
        Self::TriedByOthers,
        Self::Answered,
        Self::Refused,
        Self::KnownClients,
        Self::Newcomers,
        Self::JustDrawn,
        Self::Fresh,
        Self::Answering,
        Self::Hurried,
        Self::Slow,
        Self::SentToIpvs,
        Self::TurnedAway,
    ];

    /// Those that every table of Services has.
    pub fn all() -> impl Iterator<Item = Self> {
        [Self::Frontends, Self::NodePorts, Self::ClusterIps, Self::Backends, Self::Elsewhere, Self::Ranges]
            .into_iter()
            .chain([Self::Hairpin, Self::Members, Self::MemberNumbers, Self::Timeouts, Self::Affinity])
            .chain((0..=MAX_SIZE_CLASS).map(Self::Size))
            .chain([Self::NoFailover, Self::Spares, Self::RefusalsRetried, Self::RefusalsPassedOn])
            .chain([Self::Suspected, Self::Doubted])
    }

    /// How many elements packets may add.
    pub fn limit(self) -> Option<u32> {
        match self {
            Self::Affinity => Some(MAX_AFFINITY_ENTRIES),
            _ => Self::OF_HANDSHAKES.contains(&self).then_some(MAX_EVIDENCE),
        }
    }

    pub fn key(self) -> &'static [Field] {
        match self {
            Self::Frontends | Self::TurnedAway => &[Destination, Protocol, Port],
            Self::NodePorts => &[Protocol, Port],
            Self::ClusterIps | Self::Lease | Self::SentToIpvs => &[Destination],
            Self::Backends => &[Tag, Protocol, Random(2)],
            Self::Size(_) | Self::Elsewhere | Self::Timeouts => &[Tag],
            Self::Ranges => &[Tag, Source],
            Self::Hairpin => &[Source, Destination],
            Self::Members => &[Tag, Protocol],
            Self::MemberNumbers | Self::Tried | Self::TriedByOthers | Self::Answered | Self::Refused => {
                &[Tag, Destination, Port]
            }
            Self::Affinity | Self::KnownClients | Self::Newcomers | Self::JustDrawn => &[Source, Tag],
            Self::NoFailover | Self::Spares | Self::RefusalsRetried | Self::RefusalsPassedOn => &[Tag],
            Self::Suspected | Self::Doubted | Self::Answering => &[Tag],
            Self::Fresh => &[Destination, Port, Destination, Port],
            Self::Hurried | Self::Slow => &[Destination, Port],
            Self::Stuck => &[Source, SourcePort, Destination, Port],
        }
    }

    pub fn values(self) -> Values {
        match self {
            Self::Frontends | Self::NodePorts | Self::MemberNumbers | Self::Affinity => Values::Fields(&[Tag]),
            Self::Backends | Self::Members => Values::Fields(&[Destination, Port]),
            Self::Timeouts => Values::Verdict,
            _ => Values::None,
        }
    }
}

impl fmt::Display for Set {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Frontends => "frontends",
            Self::NodePorts => "nodeports",
            Self::ClusterIps => "clusterips",
            Self::Backends => "backends",
            Self::Size(class) => return write!(f, "size{class}"),
            Self::Elsewhere => "elsewhere",
            Self::Ranges => "ranges",
            Self::Hairpin => "hairpin",
            Self::Members => "members",
            Self::MemberNumbers => "member_numbers",
            Self::Timeouts => "timeouts",
            // Layout 1 fixes this name.
            Self::Affinity => "pins",
            Self::Lease => "lease",
            Self::NoFailover => "no_failover",
            Self::Spares => "spares",
            Self::RefusalsRetried => "refusals_retried",
            Self::RefusalsPassedOn => "refusals_passed_on",
            Self::Suspected => "suspected",
            Self::Doubted => "doubted",
            Self::Fresh => "fresh",
            Self::Tried => "tried",
            Self::TriedByOthers => "tried_by_others",
            Self::Answered => "answered",
            Self::Refused => "refused",
            Self::KnownClients => "known_clients",
            Self::Newcomers => "newcomers",
            Self::JustDrawn => "just_drawn",
            Self::Answering => "answering",
            Self::Hurried => "hurried",
            Self::Slow => "slow",
            Self::SentToIpvs => "sent_to_ipvs",
            Self::TurnedAway => "turned_away",
            Self::Stuck => "stuck",
        })
    }
}
