//! The control socket in the state directory, which only the daemon's owner can open. A client sends one line of
//! JSON, and gets one JSON value back.

mod client;
pub mod descriptors;
pub mod dns_pod;
pub mod history;
pub mod report;
mod server;

use std::fs::{File, TryLockError};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use portolan_common::model::ServiceKey;
use serde::{Deserialize, Serialize};

pub use client::{ask, connect, connect_to};
pub use server::{listen, listen_for_anyone, read_request, reply};

pub const SOCKET: &str = "control.sock";
pub const LOCK: &str = "writer.lock";
/// The longest that one page of `top` may take. It is less than either end waits.
pub const MAX_SPAN: Duration = Duration::from_secs(20);

/// Daemons of different versions meet in an upgrade, so these keep their form.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "camelCase")]
pub enum Request {
    Status,
    Explain {
        service: ServiceKey,
    },
    ExplainAddress(report::Place),
    ExplainName {
        name: String,
        /// `namespace/name`.
        pod: Option<String>,
        from: Option<std::net::IpAddr>,
        r#type: Option<String>,
    },
    Config,
    /// Answered after `span`, as is the next.
    TopServices {
        span: Duration,
    },
    TopDns {
        span: Duration,
        pod: Option<String>,
    },
    /// For `doctor`.
    Facts,
    /// For `doctor`: has the DNS pod probe these.
    ProbeFromPod(report::Targets),
    /// For a successor, which resumes its watches from the state file.
    SaveState,
    /// Answered as `daemon::leader::handover` describes, not with JSON.
    TakeOver,
}

impl Request {
    /// How long its answer takes by design.
    pub fn span(&self) -> Duration {
        match self {
            Self::TopServices { span } | Self::TopDns { span, .. } => *span,
            _ => Duration::ZERO,
        }
    }
}

/// Whether a daemon holds the lock of this state directory, or, where that file is missing, of the directory itself.
pub fn has_leader(state_dir: &Path) -> bool {
    let lock = Some(state_dir.join(LOCK)).filter(|lock| lock.exists());
    let lock = File::open(lock.as_deref().unwrap_or(state_dir));
    lock.is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// A socket's path may have only 107 bytes, so it goes through the open directory, however long that one's path is.
fn short_path(directory: &File, name: impl AsRef<Path>) -> PathBuf {
    Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name)
}
