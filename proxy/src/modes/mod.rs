//! The three modes, behind one trait. This starts the one that the configuration names, or the next one that the
//! kernel has, and cleans up after the others.

mod dataplane;
pub mod ipvs;
pub mod nftables;
mod periodic;
mod unserved;
pub mod userspace;

use portolan_common::config::{Mode, ProxyConfig};

pub use self::dataplane::Dataplane;
use self::ipvs::Ipvs;
use self::nftables::Nftables;
use self::userspace::Userspace;
use crate::error::Error;
use crate::kernel::conntrack;
use crate::plan::Host;

/// The modes that can leave something behind, in the order in which they give way to each other.
const MODES: [Mode; 3] = [Mode::Ipvs, Mode::Nftables, Mode::Userspace];

pub(crate) struct Started {
    pub mode: Mode,
    pub dataplane: Box<dyn Dataplane>,
    /// Why it is not the first choice.
    pub fell_back: Option<String>,
}

/// Nothing is written to the kernel yet.
pub(crate) fn start(config: &ProxyConfig, host: &Host) -> Result<Started, Error> {
    let first = if config.mode == Mode::Auto { Mode::Nftables } else { config.mode };
    let mut reasons = Vec::new();
    for mode in MODES.into_iter().skip_while(|mode| *mode != first).take_while(|mode| *mode != Mode::Userspace) {
        match start_one(mode, config, host) {
            Ok(dataplane) => return Ok(Started { mode, dataplane, fell_back: joined(&reasons) }),
            Err(error) if config.fallback || config.mode == Mode::Auto => {
                reasons.push(format!("{mode} mode does not work here: {error}"));
            }
            Err(Error { action, cause }) => {
                let action = format!("{mode} mode does not work here, and proxy.fallback is off: {action}");
                return Err(Error { action, cause });
            }
        }
    }
    let dataplane = start_one(Mode::Userspace, config, host)?;
    Ok(Started { mode: Mode::Userspace, dataplane, fell_back: joined(&reasons) })
}

fn start_one(mode: Mode, config: &ProxyConfig, host: &Host) -> Result<Box<dyn Dataplane>, Error> {
    Ok(match mode {
        Mode::Ipvs => Box::new(Ipvs::start(config, host)?),
        Mode::Nftables => Box::new(Nftables::start(host)?),
        _ => Box::new(Userspace::start(config)?),
    })
}

fn joined(reasons: &[String]) -> Option<String> {
    (!reasons.is_empty()).then(|| reasons.join("; "))
}

/// What becomes of the UDP flows that removed rules have translated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flows {
    Keep,
    Remove,
}

/// Removes what every mode but `keep` left. One that fails does not stop the others.
pub(crate) fn clean_up_except(keep: Option<Mode>, flows: Flows) -> Result<(), Error> {
    let clean_up = |mode| match mode {
        _ if Some(mode) == keep => Ok(()),
        // IPVS mode shares the table.
        Mode::Nftables if keep == Some(Mode::Ipvs) => Ok(()),
        Mode::Nftables => match nftables::clean_up()? {
            gone if gone.is_empty() || flows == Flows::Keep => Ok(()),
            gone => conntrack::sweep_now(&gone).map_err(Error::when("cannot remove the flows of the old rules")),
        },
        Mode::Ipvs => ipvs::clean_up(),
        Mode::Userspace => userspace::clean_up(),
        _ => Ok(()),
    };
    MODES.map(clean_up).into_iter().collect()
}
