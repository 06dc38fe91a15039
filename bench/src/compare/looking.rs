//! What it costs while `top` looks on. With `--baseline`, another build takes the place of the daemon that is looked at.

use portolan_lab::{Portolan, Process, json};

use super::figures::{Figure, Subject};
use super::resolvers::Bench;
use super::session::Session;
use super::turns;
use crate::proxy::{CONNECTIONS, Work};
use crate::stage::machine::pinned;
use crate::stage::site::Site;

pub fn compare(session: &Session) -> anyhow::Result<()> {
    let other = if session.arguments.baseline.is_some() { Subject::Baseline } else { Subject::PortolanUnderTop };
    let subjects = [Subject::Portolan, other];
    dns(session, subjects)?;
    connections(session, subjects, "nftables", Figure::LookingConnections)?;
    connections(session, subjects, "userspace", Figure::LookingRelayConnections)
}

fn dns(session: &Session, subjects: [Subject; 2]) -> anyhow::Result<()> {
    let start = |subject| {
        let bench = Bench::with(session, |site| launch(session, site, subject, "auto"))?;
        anyhow::Ok((subject, look(session, &bench.site, subject, "dns"), bench))
    };
    let mut both = [start(subjects[0])?, start(subjects[1])?];
    for _ in 0..session.arguments.rounds {
        let entrants = both.iter().map(|(subject, _, bench)| bench.with_the_mix(*subject));
        let mut entrants = entrants.collect::<anyhow::Result<Vec<_>>>()?;
        turns::record_per_cpu_second(session, Figure::LookingDns, &mut entrants)?;
        drop(entrants);
        both.reverse();
    }
    Ok(())
}

fn connections(session: &Session, subjects: [Subject; 2], mode: &str, figure: Figure) -> anyhow::Result<()> {
    eprintln!("starting {mode} mode twice on new nodes");
    let start = |subject| {
        let site = Site::new(session)?;
        let daemon = pinned(session.cpus.server, || launch(session, &site, subject, mode))?;
        site.wait_for_targets(session)?;
        let top = look(session, &site, subject, "services");
        anyhow::Ok(((subject, site), (top, daemon)))
    };
    let ((first, _first), (second, _second)) = (start(subjects[0])?, start(subjects[1])?);
    let mut both = [(first.0, &first.1), (second.0, &second.1)];
    turns::record_rates(session, figure, &mut both, (Work::Connections, CONNECTIONS, 1.0), mode)
}

fn launch(session: &Session, site: &Site, subject: Subject, mode: &str) -> Portolan {
    let baseline = session.arguments.baseline.as_ref().filter(|_| subject == Subject::Baseline);
    session.launch_build(baseline.unwrap_or(&session.portolan), site, json!({"proxy": {"mode": mode}}))
}

/// Returns once it has shown its first page.
fn look(session: &Session, site: &Site, subject: Subject, what: &str) -> Option<Process> {
    (subject == Subject::PortolanUnderTop).then(|| {
        let state_dir = site.node.path("state").display().to_string();
        let top = site.node.spawn(&session.portolan, &["top", what, "--state-dir", &state_dir]);
        top.wait_for_log("for each second");
        top
    })
}
