//! What the settings are made from besides the configuration, and the thread that follows it.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use ipnet::IpNet;
use parking_lot::Mutex;
use portolan_common::config::{Config, Domain, UpstreamAddress, ZoneFile};

use crate::answer::{NodeFacts, NodeSearch, Settings, ZoneData};
use crate::engine::Engine;
use crate::files::Followed;
use crate::{Error, access};

/// How often files are looked at.
const TICK: Duration = Duration::from_secs(1);
/// How often the node's addresses are read, and a client that was turned away is logged.
const SLOW_TICK: Duration = Duration::from_secs(60);
/// The least time between readings of the node's addresses, when clients are being turned away.
const STRANGER_TICK: Duration = Duration::from_secs(5);
/// How many clients that are held back get a line in the log, of those that come up together.
const MAX_LOGGED: usize = 3;

#[derive(Clone)]
pub struct Inputs {
    config: Config,
    nameservers: Followed<Vec<UpstreamAddress>>,
    search: Followed<Vec<Domain>>,
    search_changed: Option<i64>,
    hosts: Followed<Vec<(Domain, IpAddr)>>,
    /// One for each of `dns.zoneFiles`.
    zones: Vec<Followed<Arc<ZoneData>>>,
    interfaces: Vec<IpNet>,
}

impl Inputs {
    pub fn read(config: &Config) -> Self {
        let unread = Self {
            config: Config::default(),
            nameservers: Followed::nameservers(),
            search: Followed::search(),
            search_changed: None,
            hosts: Followed::hosts(),
            zones: Vec::new(),
            interfaces: Vec::new(),
        };
        unread.with(config)
    }

    /// A file that both configurations name keeps its last good contents.
    pub fn with(&self, config: &Config) -> Self {
        let (dns, mut new) = (&config.dns, Self { config: config.clone(), ..self.clone() });
        new.nameservers.follow((dns.forward && dns.upstreams.is_empty()).then_some(&dns.resolv_conf));
        new.search.follow((dns.autopath && dns.node_search.is_none()).then_some(&dns.resolv_conf));
        new.hosts.follow(dns.hosts_file.as_deref());
        let follow = |file: &ZoneFile| {
            let known = self.config.dns.zone_files.iter().zip(&self.zones).find(|(old, _)| old.zone == file.zone);
            let mut followed = known.map_or_else(|| Followed::zone(&file.zone), |(_, followed)| followed.clone());
            followed.follow(file.path.as_deref());
            followed
        };
        new.zones = dns.zone_files.iter().map(follow).collect();
        new.poll_files();
        new.read_interfaces();
        new
    }

    pub fn settings(&self, previous: Option<&Settings>) -> Result<Settings, Error> {
        let node = NodeFacts {
            nameservers: self.nameservers.contents.as_deref().unwrap_or_default(),
            search: self.search.contents.as_deref().map(|domains| NodeSearch { domains, changed: self.search_changed }),
            hosts: self.hosts.contents.as_deref().unwrap_or_default(),
            zones: self.zones.iter().map(|zone| zone.contents.clone()).collect(),
            interfaces: &self.interfaces,
            faults: self.zones.iter().filter_map(Followed::fault).chain(self.search.fault()).collect(),
        };
        Settings::new(&self.config, &node, previous)
    }

    pub fn apply(&self, engine: &Engine) -> Result<(), Error> {
        engine.settings.store(self.settings(Some(&engine.settings.load_full()))?.into());
        Ok(())
    }

    /// These say whether anything has changed.
    fn poll_files(&mut self) -> bool {
        let search = self.search.contents.clone();
        let changed = self.nameservers.poll() | self.search.poll() | self.hosts.poll();
        if search.is_some() && search != self.search.contents {
            self.search_changed = SystemTime::UNIX_EPOCH.elapsed().ok().map(|time| time.as_secs().cast_signed());
        }
        self.zones.iter_mut().fold(changed, |changed, zone| zone.poll() | changed)
    }

    fn read_interfaces(&mut self) -> bool {
        let read =
            access::interfaces().inspect_err(|error| tracing::warn!("cannot list the node's addresses: {error}"));
        read.is_ok_and(|interfaces| std::mem::replace(&mut self.interfaces, interfaces) != self.interfaces)
    }
}

pub fn follow_the_node(engine: &Engine, inputs: &Mutex<Inputs>, stopped: &Receiver<()>) {
    let (mut last_read, mut last_warning) = (Instant::now(), None::<Instant>);
    let mut stranger = None;
    while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
        let held_back = engine.held_back.news(engine.beside.load().pods.known.as_ref(), Instant::now());
        held_back.iter().take(MAX_LOGGED).for_each(|client| tracing::warn!("DNS holds a client back: {client}"));

        let mut inputs = inputs.lock();
        stranger = engine.counters.iter().filter_map(|counters| counters.stranger.lock().take()).last().or(stranger);
        if let Some(client) = stranger.filter(|_| last_warning.is_none_or(|last| last.elapsed() >= SLOW_TICK)) {
            tracing::warn!("DNS turned {client} away. If it belongs here, list it in proxy.clusterCIDRs or dns.allow");
            last_warning = Some(Instant::now());
        }
        let mut changed = inputs.poll_files();
        // A stranger may be on a subnet that the node has only just joined.
        if last_read.elapsed() >= if stranger.is_some() { STRANGER_TICK } else { SLOW_TICK } {
            changed |= inputs.read_interfaces();
            (last_read, stranger) = (Instant::now(), None);
        }
        if changed && let Err(error) = inputs.apply(engine) {
            tracing::warn!("DNS keeps its previous settings: {error}");
        }
    }
}
