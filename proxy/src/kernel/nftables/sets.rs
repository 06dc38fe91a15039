//! The sets and maps of our table: their names, and what their keys and values are made of.

use std::fmt;

use super::rule::Field::{self, Destination, Port, Protocol, Random, Source, Tag};

/// Lists of up to 2^16 backends, which is as many as a slot number of `u16` can count.
pub const MAX_SIZE_CLASS: u8 = 16;
/// With the map full, new clients are balanced, and get no affinity entry.
pub const MAX_AFFINITY_ENTRIES: u32 = 262_144;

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
}

pub enum Values {
    None,
    Fields(&'static [Field]),
    Verdict,
}

impl Set {
    pub fn all() -> impl Iterator<Item = Self> {
        [Self::Frontends, Self::NodePorts, Self::ClusterIps, Self::Backends, Self::Elsewhere, Self::Ranges]
            .into_iter()
            .chain([Self::Hairpin, Self::Members, Self::MemberNumbers, Self::Timeouts, Self::Affinity])
            .chain((0..=MAX_SIZE_CLASS).map(Self::Size))
    }

    pub fn key(self) -> &'static [Field] {
        match self {
            Self::Frontends => &[Destination, Protocol, Port],
            Self::NodePorts => &[Protocol, Port],
            Self::ClusterIps | Self::Lease => &[Destination],
            Self::Backends => &[Tag, Protocol, Random(2)],
            Self::Size(_) | Self::Elsewhere | Self::Timeouts => &[Tag],
            Self::Ranges => &[Tag, Source],
            Self::Hairpin => &[Source, Destination],
            Self::Members => &[Tag, Protocol],
            Self::MemberNumbers => &[Tag, Destination, Port],
            Self::Affinity => &[Source, Tag],
        }
    }

    pub fn values(self) -> Values {
        match self {
            Self::Frontends | Self::NodePorts | Self::MemberNumbers | Self::Affinity => Values::Fields(&[Tag]),
            Self::Backends | Self::Members => Values::Fields(&[Destination, Port]),
            Self::Timeouts => Values::Verdict,
            Self::ClusterIps | Self::Size(_) | Self::Elsewhere | Self::Ranges | Self::Hairpin | Self::Lease => {
                Values::None
            }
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
        })
    }
}
