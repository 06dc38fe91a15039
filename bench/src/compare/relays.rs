//! Userspace mode beside HAProxy. Each has one CPU, and the client and the echoes share another.

use std::fmt::Write;
use std::fs;

use portolan_lab::{Process, SERVICE_CIDRS};

use super::figures::{Figure, Subject};
use super::session::Session;
use super::turns::{self, Entrant};
use crate::proxy::{CONNECTIONS, STREAMS, Work};
use crate::stage::machine::pinned;
use crate::stage::objects::Side;
use crate::stage::site::{self, Site};

pub fn compare(session: &Session) -> anyhow::Result<()> {
    eprintln!("starting userspace mode and HAProxy on new nodes");
    let (ours, theirs) = (Site::new(session)?, Site::new(session)?);
    let portolan = pinned(session.cpus.server, || session.launch_portolan(&ours, "userspace"))?;
    let haproxy = pinned(session.cpus.server, || haproxy(session, &theirs))??;
    for site in [&ours, &theirs] {
        site.wait_for_targets(session)?;
    }
    let loads = [
        (Figure::RelayConnections, Work::Connections, CONNECTIONS, 1.0),
        (Figure::RelayThroughput, Work::Throughput, STREAMS, 8e-9),
    ];
    for (figure, work, parallel, scale) in loads {
        let relays = [(Subject::Portolan, &ours, &*portolan), (Subject::HaProxy, &theirs, &haproxy)];
        let mut entrants = relays.map(|(subject, site, process)| {
            let turn = move |duration| {
                let run = site.load(session, work, parallel, duration, session.cpus.load)?;
                if run.generator_was_the_limit {
                    session.remark(
                        "The load generator was the limit for a relay. Figures count the relay's CPU time.".into(),
                    )?;
                }
                Ok(run.done as f64 * scale)
            };
            Entrant { subject, process, turn }
        });
        (0..session.arguments.rounds).try_for_each(|_| turns::record_per_cpu_second(session, figure, &mut entrants))?;
    }
    Ok(())
}

/// It is given only the Services that the load uses.
fn haproxy(session: &Session, site: &Site) -> anyhow::Result<Process> {
    let mut config = String::new();
    for service in site::targets(session) {
        writeln!(config, "listen service-{}\n bind {}", service.0, service.frontend())?;
        for (index, backend) in service.backends(Side::First).enumerate() {
            writeln!(config, " server backend-{index} {backend}")?;
        }
    }
    haproxy_with(site, &config)
}

pub fn haproxy_with(site: &Site, sections: &str) -> anyhow::Result<Process> {
    let head = "global\n nbthread 1\n maxconn 1000\n\
        defaults\n mode tcp\n option splice-auto\n balance random\n\
         timeout connect 5s\n timeout client 1m\n timeout server 1m\n";
    let file = site.node.path("haproxy.conf");
    fs::write(&file, [head, sections].concat())?;
    // Portolan's DNS switches connection tracking on, as a network plugin would on any node.
    site.node
        .run("nft", &["add table ip tracked { chain input { type filter hook input priority 0; ct state new; }; }"]);
    site.node.ip(&format!("route add local {} dev lo", SERVICE_CIDRS[0]));
    Ok(site.node.spawn("haproxy", &["-db".as_ref(), "-f".as_ref(), file.as_os_str()]))
}
