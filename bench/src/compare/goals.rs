//! The goals that Portolan is held to. Most are ratios between medians of one run.

use std::fmt;

use super::figures::{Figure, Subject};
use super::results::Results;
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
    pub unit: &'static str,
    pub ours: f64,
    /// Whose median the bound is a share of, and that median. `None` for a bound in the figure's own unit.
    pub against: Option<(String, f64)>,
    pub bound: Bound,
}

impl Goal {
    /// What the bound applies to.
    pub fn value(&self) -> f64 {
        self.against.as_ref().map_or(self.ours, |(_, theirs)| self.ours / theirs)
    }

    /// `None` if it is met.
    pub fn miss(&self) -> Option<String> {
        let (limit, is_met, side) = match self.bound {
            Bound::AtLeast(least) => (least, self.value() >= least, "under"),
            Bound::AtMost(most) => (most, self.value() <= most, "over"),
        };
        let (ours, unit) = (figure(self.ours), self.unit);
        let (limit, source) = match &self.against {
            Some((who, theirs)) => (limit * theirs, format!(", from {} for {who}", figure(*theirs))),
            None => (limit, String::new()),
        };
        let share = if limit > 0.0 { format!("{:.1}% ", 100.0 * (self.ours / limit - 1.0).abs()) } else { "".into() };
        (!is_met).then(|| format!("{ours} {unit} is {share}{side} the goal of {}{source}", figure(limit)))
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

    let (size, mut goals) = (results.services, Vec::new());
    let median = |(figure, subject, size)| results.spread(figure, subject, size).map(|spread| spread.median);
    let mut hold = |what: String, ours: (Figure, Subject, u32), theirs: Option<(String, _)>, bound| {
        let against = match theirs {
            Some((who, theirs)) => Some((who, median(theirs)?)),
            None => None,
        };
        goals.push(Goal { what, unit: ours.0.unit(), ours: median(ours)?, against, bound });
        Some(())
    };
    let mut beside = |figure: Figure, ours, peer: Subject, bound| {
        let which = if ours == Portolan { String::new() } else { format!(", for {}", Subject::name(ours)) };
        let theirs = Some((peer.name().into(), (figure, peer, size)));
        hold(format!("{}{which}, against {}", figure.title(), peer.name()), (figure, ours, size), theirs, bound);
    };
    for (figure, peer, bound) in [
        (ClusterDns, Knot, AtLeast(1.0)),
        (ClusterDns, CoreDns, AtLeast(6.0)),
        (ClusterDns, Echo, AtLeast(0.9)),
        (PodDns, Knot, AtLeast(1.0)),
        (PodDns, Echo, AtLeast(0.9)),
        (OutsideDns, Unbound, AtLeast(1.0)),
        (UncachedDns, CoreDns, AtLeast(1.0)),
        (UncachedDns, Unbound, AtLeast(1.0)),
        (UncachedP99, CoreDns, AtMost(1.0)),
        (UncachedP99, Unbound, AtMost(1.0)),
        (ColdStart, Pair, AtMost(1.0 / 8.0)),
        (Update, Pair, AtMost(1.0 / 200.0)),
        (Memory, Pair, AtMost(1.0 / 11.0)),
        (MemoryAfterRelist, Pair, AtMost(0.1)),
        (Connections, Pair, AtLeast(1.0)),
        (Connections, PairNftables, AtLeast(1.0)),
        (RelayConnections, HaProxy, AtLeast(1.0)),
        (RelayThroughput, HaProxy, AtLeast(1.0)),
        (DeadBackendFailures, KubeProxy, AtMost(0.0)),
        (FailoverConnections, PortolanWithoutFailover, AtLeast(0.97)),
        (FailoverThroughput, PortolanWithoutFailover, AtLeast(0.97)),
        (FailoverRelayConnections, PortolanWithoutFailover, AtLeast(0.97)),
        (FailoverRelayThroughput, PortolanWithoutFailover, AtLeast(0.97)),
        (LookingDns, Baseline, AtLeast(0.98)),
        (LookingConnections, Baseline, AtLeast(0.98)),
        (LookingRelayConnections, Baseline, AtLeast(0.98)),
        (IpvsColdStart, KubeProxy, AtMost(1.0)),
        (IpvsUpdate, KubeProxy, AtMost(1.0)),
        (IpvsMemory, KubeProxy, AtMost(1.0)),
        (ApiStartBytes, KubeProxy, AtMost(1.1)),
    ] {
        beside(figure, Portolan, peer, bound);
    }
    beside(GlibcExternal, PortolanWithAutopath, Pair, AtMost(0.125));
    beside(SliceCpu, InLargeService, InOneSlice, AtMost(FLAT));
    beside(UpdateBeside, InLargeService, InOneSlice, AtMost(FLAT));

    for (figure, other, name, bound) in [
        (ChurnP99, IdleP99, "an idle cluster", AtMost(2.0)),
        (ApiRestartBytes, ApiStartBytes, "a start", AtMost(0.1)),
        (ApiUpgradeBytes, ApiStartBytes, "a start", AtMost(0.1)),
    ] {
        let theirs = Some((name.into(), (other, Portolan, size)));
        hold(format!("{}, against {name}", figure.title()), (figure, Portolan, size), theirs, bound);
    }
    hold(ApiConnections.title().into(), (ApiConnections, Portolan, size), None, AtMost(2.0));

    let sizes = results.sizes();
    let services = |size: u32| format!("{} Services", figure(size.into()));
    if let Some((&small, &large)) = sizes.first().zip(sizes.last()).filter(|(small, large)| small < large) {
        let linear = AtMost(LINEAR * f64::from(large) / f64::from(small));
        for (grown, bound) in
            [(ColdStart, linear), (Memory, linear), (Update, AtMost(FLAT)), (ClusterDns, AtLeast(1.0 / FLAT))]
        {
            let what = format!("{}, {} against {}", grown.title(), services(large), figure(small.into()));
            hold(what, (grown, Portolan, large), Some((services(small), (grown, Portolan, small))), bound);
        }
    }
    if let Some(&large) = sizes.last() {
        hold(format!("{}, {} (ms)", Repair.title(), services(large)), (Repair, Portolan, large), None, AtMost(1000.0));
    }
    goals
}
