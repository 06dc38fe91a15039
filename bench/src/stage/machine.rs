//! The machine and its programs: what they are, and which CPU runs what.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::str::FromStr;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, bail};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::{Pid, gettid};
use portolan_lab::tool;

const THIS_THREAD: Pid = Pid::from_raw(0);

pub struct Cpus {
    pub server: usize,
    pub load: usize,
    pub all: Vec<usize>,
}

impl Cpus {
    pub fn choose() -> anyhow::Result<Self> {
        let allowed = sched_getaffinity(THIS_THREAD)?;
        let all: Vec<_> = (0..CpuSet::count()).filter(|cpu| allowed.is_set(*cpu) == Ok(true)).collect();
        let (server, load) = all.first().zip(all.last()).context("no CPU is allowed")?;
        Ok(Self { server: *server, load: *load, all })
    }
}

fn set_of(cpus: &[usize]) -> nix::Result<CpuSet> {
    let mut set = CpuSet::new();
    cpus.iter().try_for_each(|cpu| set.set(*cpu)).map(|()| set)
}

/// Runs `work` on one CPU. The threads and programs that it starts stay there.
pub fn pinned<T>(cpu: usize, work: impl FnOnce() -> T) -> anyhow::Result<T> {
    let before = sched_getaffinity(THIS_THREAD)?;
    sched_setaffinity(THIS_THREAD, &set_of(&[cpu])?)?;
    let outcome = work();
    sched_setaffinity(THIS_THREAD, &before)?;
    Ok(outcome)
}

/// Moves every thread of a process.
pub fn pin(process: u32, cpus: &[usize]) -> anyhow::Result<()> {
    for thread in fs::read_dir(format!("/proc/{process}/task"))? {
        let thread = Pid::from_raw(thread?.file_name().to_string_lossy().parse()?);
        match sched_setaffinity(thread, &set_of(cpus)?) {
            Ok(()) | Err(nix::Error::ESRCH) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Runs `work`, and the threads that it starts, at real-time priority. Says whether that was allowed.
pub fn ahead_of_others<T>(work: impl FnOnce() -> T) -> (T, bool) {
    let schedule = |policy, priority| {
        let outcome = Command::new(tool("chrt")).args([policy, "--pid", priority, &gettid().to_string()]).output();
        outcome.is_ok_and(|outcome| outcome.status.success())
    };
    let allowed = schedule("--fifo", "1");
    let outcome = work();
    schedule("--other", "0");
    (outcome, allowed)
}

pub fn number_after<T: FromStr>(text: &str, label: &str) -> Option<T> {
    text.split_once(label)?.1.split_whitespace().next()?.parse().ok()
}

pub fn resident_mib(process: u32) -> anyhow::Result<f64> {
    mib_of(&format!("/proc/{process}/status"), "VmRSS:")
}

pub fn peak_mib(process: u32) -> anyhow::Result<f64> {
    mib_of(&format!("/proc/{process}/status"), "VmHWM:")
}

/// What the kernel has allocated for itself and cannot drop, on the whole machine.
pub fn kernel_mib() -> anyhow::Result<f64> {
    ["SUnreclaim:", "VmallocUsed:", "Percpu:"].into_iter().map(|field| mib_of("/proc/meminfo", field)).sum()
}

/// The same once it has stopped falling, since the kernel takes seconds to free an earlier node.
pub fn settled_kernel_mib() -> anyhow::Result<f64> {
    const NOISE_MIB: f64 = 0.5;
    let mut before = kernel_mib()?;
    for _ in 0..15 {
        sleep(Duration::from_secs(3));
        let now = kernel_mib()?;
        if before - now < NOISE_MIB {
            return Ok(now);
        }
        before = now;
    }
    bail!("the kernel's memory keeps falling, so its growth cannot be measured. Is the machine busy with other work?")
}

fn mib_of(file: &str, field: &str) -> anyhow::Result<f64> {
    let kib = number_after::<f64>(&fs::read_to_string(file)?, field);
    Ok(kib.with_context(|| format!("{file} has no {field}, as if its program had ended"))? / 1024.0)
}

pub fn descriptors(process: u32) -> anyhow::Result<f64> {
    Ok(fs::read_dir(format!("/proc/{process}/fd"))?.count() as f64)
}

pub fn describe() -> String {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let cpuinfo = read("/proc/cpuinfo");
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let model = model.map_or(std::env::consts::ARCH, |(_, model)| model);
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let virtual_ = if cpuinfo.contains(" hypervisor") { "virtual " } else { "" };
    let memory = number_after::<f64>(&read("/proc/meminfo"), "MemTotal:").unwrap_or_default() / f64::from(1 << 20);
    let release = read("/proc/sys/kernel/osrelease");
    let kernel = release.trim().split('-').next().unwrap_or_default();
    format!("{cpus} {virtual_}CPUs ({model}), {memory:.0} GiB, Linux {kernel}")
}

pub fn versions(portolan: &Path) -> BTreeMap<String, String> {
    let programs = [
        ("Portolan", portolan.into(), "--version"),
        ("kube-apiserver", tool("kube-apiserver"), "--version"),
        ("kube-proxy", tool("kube-proxy"), "--version"),
        ("etcd", tool("etcd"), "--version"),
        ("nft", tool("nft"), "--version"),
        ("CoreDNS", tool("coredns"), "-version"),
        ("Knot", tool("knotd"), "--version"),
        ("Unbound", tool("unbound"), "-V"),
        ("HAProxy", tool("haproxy"), "-v"),
    ];
    let version = |program, flag| {
        let printed = String::from_utf8(Command::new(program).arg(flag).output().ok()?.stdout).ok()?;
        let mut numbers = printed.split(|letter: char| !letter.is_ascii_digit() && letter != '.');
        numbers.find(|number| number.len() > 2 && number.contains('.')).map(str::to_owned)
    };
    programs.map(|(name, program, flag)| (name.into(), version(program, flag).unwrap_or("unknown".into()))).into()
}
