//! Logs go to standard error, as text or JSON.

use std::io::IsTerminal;
use std::sync::OnceLock;

use portolan_common::config::{LogConfig, LogFormat, LogLevel};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

pub fn start(config: &LogConfig) {
    let (filter, handle) = reload::Layer::new(filter(config.level));
    let _ = FILTER.set(handle);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    let lines = match config.format {
        LogFormat::Text => lines.with_target(false).with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(filter).with(lines).init();
}

pub fn set_level(level: LogLevel) {
    FILTER.get().map(|handle| handle.reload(filter(level)));
}

/// `RUST_LOG`, such as `kube=debug,portolan=trace`, replaces the configured level.
fn filter(level: LogLevel) -> Targets {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
        LogLevel::Trace => Level::TRACE,
    };
    // Libraries log each query and request, and whatever fails in them comes back to us as an error.
    let configured = Targets::new().with_target("portolan", level);
    std::env::var("RUST_LOG").ok().and_then(|text| text.parse().ok()).unwrap_or(configured)
}
