//! The process around the daemon: its logging, its allocator, its limits, its control thread and its signals.

pub mod allocator;
pub mod logging;

use std::io;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

pub const COMMIT: &str = env!("PORTOLAN_COMMIT");
/// The version and the commit.
pub const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), " (", env!("PORTOLAN_COMMIT"), ")");

/// Sets the process up for a daemon, and runs `work` on the control thread.
pub fn run_daemon(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    allocator::configure();
    // DNS and userspace mode need thousands of descriptors, and the usual soft limit is 1,024.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    // A daemon that has lost a thread must not limp on. Once it ends, DNS fails over and the kubelet restarts it.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    block_on(work)?
}

/// Runs `work` on this thread. Blocking calls that are still under way after it are not waited for.
pub fn block_on<T>(work: impl Future<Output = T>) -> io::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    Ok(outcome)
}

/// Catches SIGTERM and SIGINT from this call on. The future ends at the first of them.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
