//! The standard metrics of a process.

use std::{fmt, fs};

use nix::sys::resource::{Resource, UsageWho, getrlimit, getrusage};
use nix::sys::time::TimeValLike;

use super::page::{Page, one};

pub(super) fn write(page: &mut Page<'_>) -> fmt::Result {
    let cpu =
        getrusage(UsageWho::RUSAGE_SELF).map(|usage| (usage.user_time() + usage.system_time()).num_microseconds());
    page.counter("process_cpu_seconds", "CPU time", cpu.into_iter().flat_map(|micros| one(micros as f64 / 1e6)))?;

    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let bytes = |field| {
        let kib = status.lines().find_map(|line| line.strip_prefix(field))?.split_whitespace().next()?;
        Some(kib.parse::<f64>().ok()? * 1024.0)
    };
    let open = fs::read_dir("/proc/self/fd").ok().map(|entries| entries.count() as f64);
    let most = getrlimit(Resource::RLIMIT_NOFILE).ok().map(|(soft, _)| soft as f64);
    for (name, help, value) in [
        ("process_resident_memory_bytes", "Resident memory", bytes("VmRSS:")),
        ("process_virtual_memory_bytes", "Virtual memory", bytes("VmSize:")),
        ("process_open_fds", "Open descriptors", open),
        ("process_max_fds", "The limit on open descriptors", most),
    ] {
        page.gauge(name, help, value.into_iter().flat_map(one))?;
    }
    Ok(())
}
