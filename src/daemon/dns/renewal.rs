//! Renews the lease on the DNS addresses, for as long as the DNS threads answer.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use portolan_dnsd::Server;
use portolan_proxy::Lease;

const INTERVAL: Duration = Duration::from_millis(500);

/// The thread ends when this is dropped. It is a thread so that a busy control thread costs DNS nothing.
pub struct Renewal {
    _stop: mpsc::Sender<()>,
}

impl Renewal {
    pub fn start(server: Arc<Server>, lease: Lease) -> io::Result<Self> {
        let (_stop, stopped) = mpsc::channel();
        std::thread::Builder::new().name("dns-lease".into()).spawn(move || {
            let mut renewed = Instant::now();
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if server.is_responsive() {
                    lease.renew();
                    let gap = std::mem::replace(&mut renewed, Instant::now()).elapsed();
                    if gap > Lease::TERM {
                        let seconds = gap.as_secs();
                        tracing::warn!(
                            "DNS was stuck for {seconds} s, and its queries went to the Service's endpoints, if it has any"
                        );
                    }
                }
            }
        })?;
        Ok(Self { _stop })
    }
}
