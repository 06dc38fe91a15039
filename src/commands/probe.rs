//! `portolan probe`.

use std::io::BufReader;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};

use crate::admin::report::ProbeReport;
use crate::cli::Probe;

const DEADLINE: Duration = Duration::from_secs(30);

pub fn main(probe: Probe, path: &Path) -> anyhow::Result<()> {
    let stream = UnixStream::connect(path).with_context(|| format!("no daemon answers at {path:?}"))?;
    stream.set_read_timeout(Some(DEADLINE))?;
    let report: ProbeReport = serde_json::from_reader(BufReader::new(stream)).context("the daemon gave no answer")?;
    match probe {
        Probe::Live => ensure!(report.alive, "a DNS thread or the proxy thread is stuck"),
        Probe::Ready => ensure!(report.waiting_for.is_empty(), report.waiting_for.join("\n")),
    }
    Ok(())
}
