//! The one interface that every mode has.

use std::net::SocketAddr;
use std::sync::Arc;

use portolan_common::model::ServiceKey;

use crate::error::Error;
use crate::kernel::Drift;
use crate::modes::userspace::Relayed;
use crate::plan::failover::Evidence;
use crate::plan::{Address, Change, Host, Plans};

/// A mode. One thread calls it, and never one that serves packets. Dropping it leaves the kernel as it is.
///
/// A fault of one Service is no error here, and goes to [`Self::unserved`]. An error is followed by a full sync.
pub trait Dataplane: Send {
    /// Makes the node hold exactly `plans`, reading what it holds now and leaving alone whatever is right already.
    /// It comes first, after any error, and whenever `host` changes.
    fn full_sync(&mut self, host: &Host, plans: &Plans) -> Result<(), Error>;

    /// Carries out the changes, at a cost that depends on them alone. Once it returns, new connections follow them.
    fn partial_sync(&mut self, changes: &[Change]) -> Result<(), Error>;

    /// What has happened since the last call. It is asked ten times a second, so it must cost next to nothing.
    fn drift(&mut self) -> Drift;

    /// Undoes the drift that it has reported, and carries out the `changes` that have led to `plans` meanwhile.
    fn repair(&mut self, host: &Host, plans: &Plans, _changes: &[Change]) -> Result<(), Error> {
        self.full_sync(host, plans)
    }

    /// The sorted backends that the node really holds for a frontend, or `None` if it lacks the frontend.
    fn read_back(&mut self, frontend: Address) -> Result<Option<Vec<SocketAddr>>, Error>;

    /// Each Service that is not served in full, and why.
    fn unserved(&self) -> Vec<(ServiceKey, String)>;

    /// Adds what connection attempts have met since the last call, at a cost that depends on the backends in use.
    fn gather(&mut self, evidence: &mut Evidence) -> Result<(), Error>;

    /// What failover cannot do on this node although the mode has it, and why.
    fn failover_gaps(&self) -> Vec<String> {
        Vec::new()
    }

    /// The counts of the traffic that it carries itself.
    fn relayed(&self) -> Option<Arc<Relayed>> {
        None
    }

    /// How many stuck connections it has reset by itself.
    fn stuck_resets(&self) -> u64 {
        0
    }

    /// The frontends that `full_sync` or `repair` found in the kernel and removed, whose flows are now stale.
    fn take_withdrawn(&mut self) -> Vec<Address> {
        Vec::new()
    }
}
