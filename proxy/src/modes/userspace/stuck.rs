//! Notices that a connection's backend has left the Service, and no longer acknowledges what it is sent.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::ArcSwap;
use nix::sys::socket::getsockopt;
use nix::{getsockopt_impl, sockopt_impl};
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::time::sleep;

use super::target::Target;
use super::workers::Shared;
use crate::plan::Plan;

const WHILE_LISTED: Duration = Duration::from_secs(5);
const AFTER_LEAVING: Duration = Duration::from_secs(1);
/// How many looks in a row must find the backend silent.
const LOOKS: u32 = 10;

sockopt_impl!(TcpInfo, GetOnly, libc::IPPROTO_TCP, libc::TCP_INFO, Info);

/// The start of `struct tcp_info`, which every kernel fills.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Info {
    _states: [u8; 3],
    /// Sent since the last acknowledgement.
    probes: u8,
    _options: [u32; 5],
    unacknowledged: u32,
    _losses: [u32; 4],
    /// Milliseconds ago, as is the next but two.
    last_data_sent: u32,
    _other_times: [u32; 2],
    last_acknowledgement: u32,
}

impl Info {
    /// A backend that has stopped reading still acknowledges each retransmission and each probe of its window.
    fn is_unanswered(&self) -> bool {
        let is_owed = (self.unacknowledged > 0 && self.last_acknowledgement > self.last_data_sent) || self.probes > 0;
        is_owed && u128::from(self.last_acknowledgement) >= AFTER_LEAVING.as_millis()
    }
}

/// Returns once the connection is stuck, if ever.
pub(super) async fn wait(stream: &TcpStream, backend: SocketAddr, target: &ArcSwap<Target>, shared: &Shared) {
    sleep(WHILE_LISTED).await;
    // For a backend that vanishes while it is listed. Most connections have ended by now, and are spared the call.
    let _ = SockRef::from(stream).set_keepalive(true);
    let mut silent_looks = 0;
    loop {
        let is_lost = |plan: &Plan| plan.failover.is_on && plan.has_lost(backend);
        let has_left = shared.resets_stuck.load(Relaxed) && is_lost(&target.load().plan);
        let is_silent = has_left && getsockopt(stream, TcpInfo).is_ok_and(|info| info.is_unanswered());
        silent_looks = if is_silent { silent_looks + 1 } else { 0 };
        if silent_looks == LOOKS {
            break;
        }
        sleep(if has_left { AFTER_LEAVING } else { WHILE_LISTED }).await;
    }
    shared.resets.fetch_add(1, Relaxed);
}
