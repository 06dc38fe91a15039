//! The ratios that Portolan is held to. Each is between medians of one run.

use std::fmt;

use super::results::{Figure, Results, Subject};
use crate::output::figure;

/// A figure that stays flat moves by no more than this.
const FLAT: f64 = 1.25;
/// Ten times the Services may take twelve times the start and the memory.
const LINEAR: f64 = 1.2;

#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

pub struct Goal {
    pub what: String,
    pub ratio: f64,
    pub bound: Bound,
}

impl Goal {
    pub fn is_met(&self) -> bool {
        match self.bound {
            Bound::AtLeast(least) => self.ratio >= least,
            Bound::AtMost(most) => self.ratio <= most,
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::AtLeast(least) => write!(f, "at least {}", figure(least)),
            Self::AtMost(most) => write!(f, "at most {}", figure(most)),
        }
    }
}

/// The goals for which both sides were measured.
pub fn goals(results: &Results) -> Vec<Goal> {
    use Bound::{AtLeast, AtMost};
    use Figure::*;
    use Subject::*;

    let mut goals = Vec::new();
    let mut hold = |what: String, ours: (Figure, Subject, u32), theirs: (Figure, Subject, u32), bound| {
        let both = results.spread(ours.0, ours.1, ours.2).zip(results.spread(theirs.0, theirs.1, theirs.2));
        goals.extend(both.map(|(ours, theirs)| Goal { what, ratio: ours.median / theirs.median, bound }));
    };
    let size = results.services;
    for (figure, peer, bound) in [
        (ClusterDns, Knot, AtLeast(1.0)),
        (ClusterDns, CoreDns, AtLeast(6.0)),
        (ClusterDns, Echo, AtLeast(0.9)),
        (OutsideDns, Unbound, AtLeast(1.0)),
        (ColdStart, Pair, AtMost(0.25)),
        (Update, Pair, AtMost(0.01)),
        (Memory, Pair, AtMost(0.1)),
        (MemoryAfterRelist, Pair, AtMost(0.1)),
        (Connections, Pair, AtLeast(1.0)),
        (Connections, PairNftables, AtLeast(1.0)),
        (RelayConnections, HaProxy, AtLeast(0.9)),
        (RelayThroughput, HaProxy, AtLeast(0.9)),
        (DeadBackendFailures, KubeProxy, AtMost(0.0)),
        (FailoverConnections, PortolanWithoutFailover, AtLeast(0.97)),
        (FailoverThroughput, PortolanWithoutFailover, AtLeast(0.97)),
        (FailoverRelayConnections, PortolanWithoutFailover, AtLeast(0.97)),
        (FailoverRelayThroughput, PortolanWithoutFailover, AtLeast(0.97)),
        (LookingDns, Baseline, AtLeast(0.98)),
        (LookingConnections, Baseline, AtLeast(0.98)),
        (LookingRelayConnections, Baseline, AtLeast(0.98)),
    ] {
        hold(
            format!("{}, against {}", figure.title(), peer.name()),
            (figure, Portolan, size),
            (figure, peer, size),
            bound,
        );
    }
    hold(
        format!("{}, against idle", ChurnP99.title()),
        (ChurnP99, Portolan, size),
        (IdleP99, Portolan, size),
        AtMost(2.0),
    );
    let what = format!("{}, with autopath, against {}", GlibcExternal.title(), Pair.name());
    hold(what, (GlibcExternal, PortolanWithAutopath, size), (GlibcExternal, Pair, size), AtMost(0.125));

    let sizes = results.sizes();
    if let Some((&small, &large)) = sizes.first().zip(sizes.last()).filter(|(small, large)| small < large) {
        let linear = AtMost(LINEAR * f64::from(large) / f64::from(small));
        for (grown, bound) in
            [(ColdStart, linear), (Memory, linear), (Update, AtMost(FLAT)), (ClusterDns, AtLeast(1.0 / FLAT))]
        {
            let what = format!("{}, {} Services against {}", grown.title(), figure(large.into()), figure(small.into()));
            hold(what, (grown, Portolan, large), (grown, Portolan, small), bound);
        }
    }
    goals
}
