//! Why sockets do not serve a Service in full.

use std::io;

use crate::plan::Address;

pub(super) const TURNED_AWAY: &str = "connections were reset within the last minute, because too many were open: \
                                      raise proxy.userspace.maxConnections, or the limit on open files";

/// What sockets cannot do for a frontend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Shortfall {
    #[error("its SCTP ports are not served, because userspace mode has no SCTP")]
    Sctp,
    #[error("its SCTP NodePorts are not served on localhost")]
    SctpOnLoopback,
    #[error("{0} is left to the backend that has that very address")]
    OwnBackend(Address),
    #[error("despite externalTrafficPolicy: Local, its backends see the node as the client in userspace mode")]
    HiddenClients,
    #[error(
        "despite externalTrafficPolicy: Local, its backends see the node as the client in userspace mode, and pods \
         count as outside clients, since sockets cannot detect them by interface"
    )]
    HiddenClientsAndPods,
}

/// What has failed for a frontend, and is tried again every second.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Trouble {
    #[error("cannot listen on {0}: the limit on open files is too low")]
    NoFiles(Address),
    #[error("cannot listen on {0}: {1}")]
    Listen(Address, String),
    #[error("cannot route {0} to this host: {1}")]
    Route(Address, String),
}

impl Trouble {
    pub fn listening(at: Address, cause: &io::Error) -> Self {
        if cause.raw_os_error() == Some(libc::EMFILE) { Self::NoFiles(at) } else { Self::Listen(at, cause.to_string()) }
    }
}
