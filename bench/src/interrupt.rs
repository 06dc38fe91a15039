//! Ctrl-C and SIGTERM ask a command to wrap up and report what it has. A second one ends it at once.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::signal::unix::{SignalKind, signal};

/// What a shell reports for a program that Ctrl-C has ended.
pub const EXIT_STATUS: u8 = 130;

static REQUESTED: AtomicBool = AtomicBool::new(false);

pub fn listen() -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let (mut interrupt, mut terminate) = {
        let _runtime = runtime.enter();
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
    };
    let watch = async move {
        loop {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            if REQUESTED.swap(true, Relaxed) {
                std::process::exit(EXIT_STATUS.into());
            }
        }
    };
    std::thread::spawn(move || runtime.block_on(watch));
    Ok(())
}

pub fn is_requested() -> bool {
    REQUESTED.load(Relaxed)
}

/// Sleeps, but not past an interruption.
pub fn sleep(length: Duration) {
    let started = Instant::now();
    while let (Some(left), false) = (length.checked_sub(started.elapsed()), is_requested()) {
        std::thread::sleep(left.min(Duration::from_millis(100)));
    }
}
