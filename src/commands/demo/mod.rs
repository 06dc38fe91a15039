//! `portolan demo`: the real daemon on loopback addresses, with sample backends and manifests.

mod client;
mod shop;
mod tour;

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Context;
use portolan_common::config::{Config, Intercept, LogLevel, Mode};
use portolan_common::source::{ManifestFolder, Source};
use portolan_proxy::Leftovers;

use self::shop::Shop;
use crate::daemon::config_reload::Start;
use crate::daemon::state_dir::StateDir;
use crate::daemon::{Daemon, Setup};
use crate::process;
use crate::process::logging;

const NODE: &str = "demo";
const DNS_PORT: u16 = 10053;

pub fn main(once: bool) -> anyhow::Result<()> {
    let folder =
        tempfile::Builder::new().prefix("portolan-demo-").tempdir().context("cannot make a temporary folder")?;
    let dns = SocketAddr::from((Ipv4Addr::LOCALHOST, shop::free_port(Ipv4Addr::LOCALHOST, DNS_PORT)?));
    let config = config(dns);
    logging::start(&config.log);
    process::run_daemon(async {
        let stop = process::stop_signal()?;
        let (mut shop, state_dir) = (Shop::open(folder.path()).await?, folder.path().join(".state"));
        let setup = Setup {
            settings: Start { config, ..Start::default() },
            probes: None,
            node_name: NODE.into(),
            source: Source::Manifests(ManifestFolder::open(folder.path(), NODE)?),
            state_dir: StateDir::open(&state_dir)?,
            // Whatever the kernel holds is not the demo's, even when root runs it.
            leftovers: Leftovers::Keep,
        };
        let daemon = Daemon::start(setup)?;
        let readiness = daemon.readiness();
        let visit = async {
            tour::give(&mut shop, dns, &readiness, &state_dir).await?;
            if !once {
                tour::invite(&shop, dns, &state_dir)?;
                tour::keep_visiting(&shop, dns).await;
            }
            Ok(())
        };
        let visit_or_signal = async {
            tokio::select! {
                () = stop => Ok(()),
                outcome = visit => outcome,
            }
        };
        daemon.run_until(visit_or_signal).await
    })
}

fn config(dns: SocketAddr) -> Config {
    let mut config = Config::default();
    config.log.level = LogLevel::Warn;
    config.health.address = (Ipv4Addr::LOCALHOST, 0).into();
    config.metrics.address = config.health.address;
    config.proxy.mode = Mode::Userspace;
    config.proxy.node_port_addresses = vec![portolan_common::config::NodePortAddress::Localhost];
    config.dns.intercept = Intercept::Never;
    config.dns.listen = vec![dns];
    config.dns.forward = false;
    config
}
