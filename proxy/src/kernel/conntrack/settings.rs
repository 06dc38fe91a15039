//! Sizes the conntrack table and sets its timeouts, as kube-proxy does.

use nix::unistd::{SysconfVar, sysconf};
use portolan_common::config::ConntrackConfig;

use crate::kernel::sysctl;

/// Beyond this, the table of a machine with very many CPUs would take gigabytes for nothing.
const MAX_SCALED_ENTRIES: u64 = 1 << 20;

/// A setting that cannot be written is a warning: in a container, the kernel or the runtime often forbids it.
pub(crate) fn tune(config: &ConntrackConfig) {
    let cpus = sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten().map_or(1, |cpus| cpus.unsigned_abs());
    let entries = entries(config, cpus);
    let sizes = [("max", entries), ("buckets", entries / 4)];
    let values = [
        ("tcp_timeout_established", config.tcp_established_timeout.0.as_secs()),
        ("tcp_timeout_close_wait", config.tcp_close_wait_timeout.0.as_secs()),
        ("tcp_be_liberal", config.tcp_be_liberal.into()),
        ("udp_timeout", config.udp_timeout.0.as_secs()),
        ("udp_timeout_stream", config.udp_stream_timeout.0.as_secs()),
    ];
    let key = |name| format!("net/netfilter/nf_conntrack_{name}");
    // A table that someone has made larger stays so.
    let too_small = sizes.into_iter().filter(|(name, size)| !sysctl::read(&key(*name)).is_ok_and(|now| now >= *size));
    for (name, value) in too_small.chain(values).filter(|(_, value)| *value > 0) {
        if let Err(error) = sysctl::ensure(&key(name), value) {
            tracing::warn!("{error}");
        }
    }
}

fn entries(config: &ConntrackConfig, cpus: u64) -> u64 {
    match u64::from(config.max_per_core) {
        0 => 0,
        per_core => (per_core * cpus).min(MAX_SCALED_ENTRIES).max(config.min.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_grows_with_the_cpus_between_a_floor_and_a_cap() {
        let config = ConntrackConfig::default();
        assert_eq!([2, 16, 256].map(|cpus| entries(&config, cpus)), [131_072, 524_288, 1_048_576]);
        assert_eq!(entries(&ConntrackConfig { max_per_core: 0, ..config }, 16), 0);
    }
}
