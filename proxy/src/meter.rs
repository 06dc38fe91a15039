//! Measures the traffic of Services, on a thread that exists only while somebody looks.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::time::Duration;

use foldhash::HashMap;
use netlink_sys::protocols::NETLINK_NETFILTER;
use portolan_common::config::Mode;
use portolan_common::model::Family;

use crate::kernel::conntrack::FlowEvents;
use crate::kernel::ipvs;
use crate::kernel::netlink::Netlink;
use crate::kernel::nftables::read;
use crate::modes::userspace::Relayed;
use crate::plan::Address;
use crate::plan::traffic::{Path, Tally, Traffic};

/// The longest that a reading waits for its turn.
const TURN: Duration = Duration::from_millis(20);

/// The thread ends when this is dropped.
pub struct Meter(Sender<SyncSender<Reading>>);

#[derive(Debug, Default)]
pub struct Reading {
    pub tally: Tally,
    pub has_bytes: bool,
    /// What is not counted, and why.
    pub gaps: Vec<String>,
}

impl Meter {
    pub(crate) fn start(mode: Mode, relays: Vec<Arc<Relayed>>) -> io::Result<Self> {
        let (meter, requests) = mpsc::channel();
        std::thread::Builder::new().name("meter".into()).spawn(move || run(mode, &relays, &requests))?;
        Ok(Self(meter))
    }

    /// What has happened since the last reading. The first only sets the start. It blocks.
    pub fn read(&self) -> Reading {
        let (reply, reading) = mpsc::sync_channel(1);
        let _ = self.0.send(reply);
        reading.recv().unwrap_or_default()
    }
}

fn run(mode: Mode, relays: &[Arc<Relayed>], requests: &Receiver<SyncSender<Reading>>) {
    relays.iter().for_each(|relay| relay.start_counting());
    let mut kernel = (mode != Mode::Userspace).then(|| Kernel::open(mode));
    loop {
        let patience = match &mut kernel {
            Some(Ok(kernel)) => {
                kernel.events.follow(TURN);
                Duration::ZERO
            }
            _ => Duration::MAX,
        };
        let reply = match requests.recv_timeout(patience) {
            Ok(reply) => reply,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => return relays.iter().for_each(|relay| relay.stop_counting()),
        };
        let failed =
            |error: &io::Error| Reading { gaps: vec![format!("nothing is counted: {error}")], ..Reading::default() };
        let mut reading = match &mut kernel {
            Some(Ok(kernel)) => kernel.read().unwrap_or_else(|error| failed(&error)),
            Some(Err(error)) => failed(error),
            None => {
                let gap = "in userspace mode, connections to a Service with no usable endpoint are not counted";
                Reading { has_bytes: true, gaps: vec![gap.into()], ..Reading::default() }
            }
        };
        relays.iter().for_each(|relay| reading.tally.merge(relay.take()));
        let _ = reply.send(reading);
    }
}

struct Kernel {
    events: FlowEvents,
    nftables: Netlink,
    ipvs: Option<ipvs::Kernel>,
    /// These are `None` before their first reading.
    turned_away: Option<HashMap<Address, u64>>,
    ipvs_bytes: Option<HashMap<Address, ServerBytes>>,
}

#[derive(Default)]
struct ServerBytes {
    total: [u64; 2],
    reals: HashMap<SocketAddr, [u64; 2]>,
}

impl Kernel {
    fn open(mode: Mode) -> io::Result<Self> {
        Ok(Self {
            events: FlowEvents::start()?,
            nftables: Netlink::open(NETLINK_NETFILTER)?,
            ipvs: (mode == Mode::Ipvs).then(ipvs::Kernel::open).transpose()?,
            turned_away: None,
            ipvs_bytes: None,
        })
    }

    fn read(&mut self) -> io::Result<Reading> {
        let conntrack_has_bytes = FlowEvents::kernel_counts_bytes();
        let has_bytes = conntrack_has_bytes || self.ipvs.is_some();
        let mut reading = Reading { tally: self.events.take(conntrack_has_bytes)?, has_bytes, gaps: Vec::new() };
        if !has_bytes {
            reading.gaps.push("bytes are not counted, since the sysctl net.netfilter.nf_conntrack_acct is 0".into());
        }
        let before = self.ipvs_bytes.take();
        if let Some(ipvs) = self.ipvs.as_mut().filter(|_| !conntrack_has_bytes) {
            self.ipvs_bytes = Some(count_ipvs_bytes(ipvs, before, &mut reading.tally)?);
        }
        if !self.count_turned_away(&mut reading.tally) {
            let gap = "connections to a Service with no usable endpoint are counted only with proxy.failover";
            reading.gaps.push(gap.into());
        }
        Ok(reading)
    }

    /// Says whether any table counts them.
    fn count_turned_away(&mut self, tally: &mut Tally) -> bool {
        let tables = Family::ALL.map(|family| read::turned_away(&mut self.nftables, family));
        let is_missing = |table: &io::Result<_>| table.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::NotFound);
        // What one reading could not see, the next one will.
        if tables.iter().any(|table| table.is_err() && !is_missing(table)) {
            return true;
        }
        let is_counted = !tables.iter().all(is_missing);
        let now: HashMap<_, _> = tables.into_iter().flatten().flatten().collect();
        for (before, (frontend, count)) in self.turned_away.iter().flat_map(|all| now.iter().map(move |it| (all, it))) {
            let more = growth(before.get(frontend).copied().unwrap_or(0), *count);
            let path = Path { frontend: *frontend, backend: None };
            tally.add(path, Traffic { connections: more, failures: more, ..Traffic::default() });
        }
        self.turned_away = Some(now);
        is_counted
    }
}

/// Only the virtual servers that have had traffic are asked for their real ones.
fn count_ipvs_bytes(
    ipvs: &mut ipvs::Kernel,
    mut before: Option<HashMap<Address, ServerBytes>>,
    tally: &mut Tally,
) -> io::Result<HashMap<Address, ServerBytes>> {
    let mut now = HashMap::default();
    for server in ipvs.servers()?.into_iter().filter(|server| server.ours && server.bytes != [0; 2]) {
        let mut known = before.as_mut().and_then(|all| all.remove(&server.address)).unwrap_or_default();
        if known.total != server.bytes {
            let reals: HashMap<_, _> =
                ipvs.reals(server.address)?.into_iter().map(|it| (it.address, it.bytes)).collect();
            for (real, bytes) in reals.iter().filter(|_| before.is_some()) {
                let old = known.reals.get(real).copied().unwrap_or_default();
                let path = Path { frontend: server.address, backend: Some(*real) };
                tally.add(path, Traffic::bytes([0, 1].map(|way| growth(old[way], bytes[way]))));
            }
            known = ServerBytes { total: server.bytes, reals };
        }
        now.insert(server.address, known);
    }
    Ok(now)
}

/// A counter that has gone down has begun again.
fn growth(before: u64, now: u64) -> u64 {
    now.checked_sub(before).unwrap_or(now)
}
