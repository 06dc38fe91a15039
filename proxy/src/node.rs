//! What is done to a node while no daemon runs: preparing it, and cleaning up.

use portolan_common::cache::View;
use portolan_common::config::{Mode, ProxyConfig};

use crate::dns_intercept;
use crate::error::Error;
use crate::kernel::conntrack;
use crate::modes::nftables::Nftables;
use crate::modes::{Flows, clean_up_except, ipvs};
use crate::plan::Host;

/// Removes everything that Portolan has put in the kernel of this network namespace.
pub fn clean_up() -> Result<(), Error> {
    clean_up_except(None, Flows::Remove).and(dns_intercept::clean_up())
}

/// [`clean_up`], while another proxy runs. Flows are left to it, so that a reply under way still finds its client.
pub fn hand_back() -> Result<(), Error> {
    clean_up_except(None, Flows::Keep).and(dns_intercept::clean_up())
}

/// Sets the sysctls that `config` needs, for a daemon that may not do so itself. It writes no rule.
pub fn prepare(config: &ProxyConfig) -> Result<(), Error> {
    if matches!(config.mode, Mode::Off | Mode::Userspace) {
        return Ok(());
    }
    // The trial of our rules has the kernel load conntrack, whose settings exist only then.
    let _ = Nftables::start(&Host::new(config, &View::default(), Vec::new()));
    conntrack::tune(&config.conntrack);
    if config.mode == Mode::Ipvs { ipvs::prepare(config) } else { Ok(()) }
}
