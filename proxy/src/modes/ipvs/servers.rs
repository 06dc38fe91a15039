//! The virtual servers that the kernel holds, and the fewest requests that bring one in line with its plan.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use portolan_common::model::Protocol;

use crate::error::Error;
use crate::kernel::Drift;
use crate::kernel::ipvs::{Kernel, Settings, Weight};
use crate::modes::unserved::Unserved;
use crate::plan::{Address, Backend, Plan};

/// The least time from one round of the audit to the next.
const AUDIT_PERIOD: Duration = Duration::from_millis(400);
/// For each of ten calls a second, which holds the audit to 2% of a CPU.
const AUDIT_TIME: Duration = Duration::from_millis(2);

pub(super) struct Servers {
    pub kernel: Kernel,
    pub refused: Unserved<Address, Refused>,
    held: HashMap<Address, Server>,
    /// Those with a real server that goes once its connections have.
    draining: HashSet<Address>,
    to_audit: Vec<Address>,
    audit_began: Instant,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Refused {
    #[error("{0} is left out, because IPVS refuses it: {1}")]
    Server(Address, String),
    /// The first of them.
    #[error("IPVS refuses the backend {0}: {1}")]
    Backend(SocketAddr, String),
}

#[derive(Default)]
struct Server {
    /// `None` if another program wrote them.
    settings: Option<Settings>,
    /// Sorted. The weight is `None` if another program wrote the real server.
    reals: Vec<(SocketAddr, Option<Weight>)>,
}

impl Servers {
    pub fn new(kernel: Kernel) -> Self {
        let (refused, held, draining, to_audit) = Default::default();
        Self { kernel, refused, held, draining, to_audit, audit_began: Instant::now() }
    }

    /// Forgets everything, and reads the virtual servers that are ours or that `is_claimed`.
    pub fn read(&mut self, is_claimed: impl Fn(Address) -> bool) -> Result<(), Error> {
        self.held.clear();
        self.draining.clear();
        let listed = self.kernel.servers().map_err(Error::when("cannot list the IPVS virtual servers"))?;
        for server in listed.into_iter().filter(|server| server.ours || is_claimed(server.address)) {
            let reals = self.list_reals(server.address)?;
            self.held.insert(server.address, Server { settings: server.settings, reals });
        }
        Ok(())
    }

    fn list_reals(&mut self, at: Address) -> Result<Vec<(SocketAddr, Option<Weight>)>, Error> {
        let listed = self.kernel.reals(at).map_err(failed("read", at))?;
        let mut reals: Vec<_> = listed.into_iter().map(|real| (real.address, real.weight)).collect();
        reals.sort_unstable_by_key(|(address, _)| *address);
        Ok(reals)
    }

    /// The real servers that the kernel gives new flows to. `None` if it lacks the virtual server.
    pub fn read_back(&mut self, at: Address) -> Result<Option<Vec<SocketAddr>>, Error> {
        let serving = self.list_reals(at)?.into_iter().filter(|(_, weight)| *weight != Some(Weight::Draining));
        let exists = self.kernel.has_server(at).map_err(failed("read", at))?;
        Ok(exists.then(|| serving.map(|(address, _)| address).collect()))
    }

    /// IPVS reports no changes, so each call compares a few virtual servers with what was written, in turn.
    pub fn audit(&mut self) -> Drift {
        if self.to_audit.is_empty() && self.audit_began.elapsed() >= AUDIT_PERIOD {
            self.to_audit.extend(self.held.keys());
            self.audit_began = Instant::now();
        }
        let started = Instant::now();
        while started.elapsed() < AUDIT_TIME
            && let Some(at) = self.to_audit.pop()
        {
            match (self.list_reals(at), self.held.get(&at)) {
                (Ok(reals), Some(server)) if reals != server.reals => return Drift::Seen,
                (Err(_), Some(_)) => return Drift::Possible,
                _ => {}
            }
        }
        Drift::None
    }

    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        self.held.keys().copied()
    }

    /// New backends come before old ones go, so that no connection finds the list empty.
    pub fn put(&mut self, at: Address, settings: Settings, backends: &[Backend], plan: &Plan) -> Result<(), Error> {
        let held = self.held.get(&at);
        if held.is_none_or(|server| server.settings != Some(settings)) {
            match self.kernel.put_server(at, settings, held.is_some()) {
                Err(cause) if is_unsupported(&cause) => {
                    self.refused.set(at, &plan.service, Some(Refused::Server(at, cause.to_string())));
                    return Ok(());
                }
                outcome => outcome.map_err(failed("write", at))?,
            }
        }
        let server = self.held.entry(at).or_default();
        server.settings = Some(settings);

        let (mut reals, mut refused) = (Vec::with_capacity(backends.len()), None);
        for real in backends.iter().map(|backend| backend.socket()) {
            let found = server.reals.binary_search_by_key(&real, |(address, _)| *address).ok();
            if found.is_none_or(|index| server.reals[index].1 != Some(Weight::Serving)) {
                match self.kernel.put_real(at, real, Weight::Serving, found.is_some()) {
                    Err(cause) if is_unsupported(&cause) => {
                        refused.get_or_insert_with(|| Refused::Backend(real, cause.to_string()));
                        continue;
                    }
                    outcome => outcome.map_err(failed("add a backend to", at))?,
                }
            }
            reals.push((real, Some(Weight::Serving)));
        }
        self.refused.set(at, &plan.service, refused);

        let serving = reals.len();
        for &(real, weight) in &server.reals {
            if reals[..serving].binary_search_by_key(&real, |(address, _)| *address).is_ok() {
                continue;
            }
            // A UDP flow never says that it is over, so it must move as soon as its backend has gone.
            if at.protocol == Protocol::Udp && !plan.keeps(real) {
                self.kernel.delete_real(at, real).map_err(failed("remove a backend from", at))?;
                continue;
            }
            if weight != Some(Weight::Draining) {
                self.kernel.put_real(at, real, Weight::Draining, true).map_err(failed("drain a backend of", at))?;
            }
            reals.push((real, Some(Weight::Draining)));
        }
        if at.protocol != Protocol::Udp && reals.len() > serving {
            self.draining.insert(at);
        }
        reals.sort_by_key(|(address, _)| *address);
        server.reals = reals;
        Ok(())
    }

    pub fn delete(&mut self, at: Address) -> Result<(), Error> {
        self.draining.remove(&at);
        self.refused.remove(at);
        match self.held.remove(&at) {
            Some(_) => self.kernel.delete_server(at).map_err(failed("delete", at)),
            None => Ok(()),
        }
    }

    pub fn draining(&self) -> impl Iterator<Item = Address> {
        self.draining.iter().copied()
    }

    /// Deletes the draining real servers that have no connection left.
    pub fn reap(&mut self, at: Address) -> Result<(), Error> {
        let Some(server) = self.held.get_mut(&at) else { return Ok(()) };
        let listed = self.kernel.reals(at).map_err(failed("read", at))?;
        let busy: HashSet<_> = listed.iter().filter(|real| real.has_connections).map(|real| real.address).collect();
        let (mut outcome, mut waiting) = (Ok(()), false);
        server.reals.retain(|(real, weight)| {
            if *weight != Some(Weight::Draining) {
                return true;
            }
            let deleted = !busy.contains(real)
                && self.kernel.delete_real(at, *real).map_err(|error| outcome = Err(error)).is_ok();
            waiting |= !deleted;
            !deleted
        });
        if !waiting {
            self.draining.remove(&at);
        }
        outcome.map_err(failed("remove a backend from", at))
    }
}

/// The kernel was built without the family or protocol, or the address is no host's.
fn is_unsupported(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EAFNOSUPPORT | libc::EINVAL | libc::EFAULT))
}

fn failed(action: &str, at: Address) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error { action: format!("cannot {action} the IPVS virtual server {at}"), cause }
}
