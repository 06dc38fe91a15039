//! Servers take short turns, so that a machine whose speed drifts is the same for all of them.

use std::time::Duration;

use portolan_lab::Process;

use super::figures::{Figure, Subject};
use super::results::Spread;
use super::session::Session;
use crate::proxy::Work;
use crate::stage::site::Site;
use crate::sys::clock::process_cpu;

const TURN: Duration = Duration::from_millis(300);

/// Gives each the whole time of a load, in turns, and adds up the work that it did.
pub fn take<T>(
    session: &Session,
    all: &mut [T],
    turn: impl Fn(&mut T, Duration) -> anyhow::Result<f64>,
) -> anyhow::Result<Vec<f64>> {
    let duration = session.arguments.duration;
    let turns = (duration.div_duration_f64(TURN) as u32).max(1);
    let mut done = vec![0.0; all.len()];
    for _ in 0..turns {
        for (one, done) in all.iter_mut().zip(&mut done) {
            *done += turn(one, duration / turns)?;
        }
    }
    Ok(done)
}

/// [`take`], for a figure that each turn gives anew. It has the median of each one's turns.
pub fn medians<T>(
    session: &Session,
    all: &[T],
    turn: impl Fn(&T, Duration) -> anyhow::Result<f64>,
) -> anyhow::Result<Vec<f64>> {
    let mut figures: Vec<_> = all.iter().map(|one| (one, Vec::new())).collect();
    take(session, &mut figures, |(one, own), duration| turn(one, duration).inspect(|figure| own.push(*figure)))?;
    Ok(figures.into_iter().filter_map(|(_, own)| Some(Spread::of(own)?.median)).collect())
}

/// All rounds of one load through two proxies of one `mode`: its work, how many at a time, and the unit's scale.
pub fn record_rates(
    session: &Session,
    figure: Figure,
    both: &mut [(Subject, &Site); 2],
    (work, parallel, scale): (Work, u16, f64),
    mode: &str,
) -> anyhow::Result<()> {
    // In userspace mode the relay has that CPU.
    let echo_cpu = if mode == "nftables" { session.cpus.server } else { session.cpus.load };
    // Whoever goes first would otherwise pay for the backends' first packets alone.
    for (_, site) in &*both {
        site.load(session, work, parallel, session.arguments.duration / 3, echo_cpu)?;
    }
    for _ in 0..session.arguments.rounds {
        let done = take(session, both, |(_, site), duration| {
            Ok(site.load(session, work, parallel, duration, echo_cpu)?.per_second * duration.as_secs_f64())
        })?;
        for ((subject, _), done) in both.iter().zip(done) {
            session.record(figure, *subject, done * scale / session.arguments.duration.as_secs_f64())?;
        }
        both.reverse();
    }
    Ok(())
}

pub struct Entrant<'a, Turn> {
    pub subject: Subject,
    pub process: &'a Process,
    /// Loads it for so long, and says how much work it did.
    pub turn: Turn,
}

/// CPU time counts between a server's turns too, since some put work off.
pub fn record_per_cpu_second(
    session: &Session,
    figure: Figure,
    entrants: &mut [Entrant<impl FnMut(Duration) -> anyhow::Result<f64>>],
) -> anyhow::Result<()> {
    let before = entrants.iter().map(|entrant| process_cpu(entrant.process.id())).collect::<Result<Vec<_>, _>>()?;
    let done = take(session, entrants, |entrant, duration| (entrant.turn)(duration))?;
    for ((entrant, before), done) in entrants.iter().zip(before).zip(done) {
        let spent = process_cpu(entrant.process.id())? - before;
        session.record(figure, entrant.subject, done / spent.as_secs_f64())?;
    }
    Ok(())
}
