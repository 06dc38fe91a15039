//! Probes through a socket of one process. In an upgrade, the shared port may be answered by the other daemon.

use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::UnixListener;

use super::node::NodeHealth;
use crate::admin::report::ProbeReport;

const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Never returns.
pub async fn serve(listener: UnixListener, health: NodeHealth) -> anyhow::Result<()> {
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let report = ProbeReport { alive: health.is_alive(), waiting_for: health.readiness.waiting_for() };
        // It fits the socket's buffer, so no client can hold us up.
        let _ = stream.write_all(&serde_json::to_vec(&report).unwrap_or_default()).await;
    }
}
