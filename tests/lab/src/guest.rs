//! A VM on the lab's link, as a node with Debian's kernel. The control plane and its clients stay outside it, where
//! nothing is emulated.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use crate::network::GATEWAY;
use crate::vm::{describe_guest, guest_folder, quote};
use crate::{Addresses, EMULATED_PATIENCE, Host, Lab, Process, tools, wait_within};

pub(crate) const ADDRESS: IpAddr = Addresses::lan(10).v4;
const SHELL_PORT: u16 = 2222;
/// The pod ranges of two node numbers that the lab never reaches.
pub(crate) const INNER_PODS: u8 = 100;
const OUTER_PODS: u8 = 101;

/// IPv4 only. It reads the machine's files and caches them, so do not reuse a name. A lab has one, and it ends when
/// dropped.
pub struct Guest {
    gateway: Host,
    pub(crate) lab_folder: PathBuf,
    next_pod: AtomicU8,
    _qemu: Process,
}

impl Guest {
    pub const NAME: &str = "guest";

    /// Whether `tests/run` has built a guest on this machine.
    pub fn is_available() -> bool {
        tools::folder().join("vm/initrd").exists()
    }

    /// It does not wait for the guest.
    pub fn boot(lab: &Lab) -> Self {
        Self::boot_with(lab, "")
    }

    /// `script` runs once the network is up, and before the shell answers.
    pub(crate) fn boot_with(lab: &Lab, script: &str) -> Self {
        let gateway = lab.gateway().clone();
        gateway.ip(&format!(
            "tuntap add guest0 mode tap
             link set guest0 master lan up
             link add outer up type bridge
             tuntap add guest1 mode tap
             link set guest1 master outer up
             route add {}/23 via {ADDRESS}",
            Addresses::pod(INNER_PODS, 0).v4
        ));
        Self { gateway, lab_folder: lab.folder().into(), next_pod: AtomicU8::new(2), _qemu: start(lab, script) }
    }

    pub fn address(&self) -> IpAddr {
        ADDRESS
    }

    /// Runs a shell script as root on the node, and returns what it printed. A failure fails the test.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.try_run(script).unwrap_or_else(|printed| panic!("`{script}` failed on the guest:\n{printed}"))
    }

    /// [`Guest::run`], where a failure gives what it printed.
    #[track_caller]
    pub fn try_run(&self, script: &str) -> Result<String, String> {
        let shell = wait_within(EMULATED_PATIENCE, "the guest's shell", || connect(Duration::from_secs(1)));
        let printed = converse(shell, script).map_err(|error| error.to_string())?;
        printed.strip_suffix("[0]").map(String::from).ok_or(printed)
    }

    /// Adds a host that is a routed pod to the guest's kernel, and unknown to any kubelet. It runs outside the guest,
    /// so steady traffic between two of them costs the guest only the forwarding.
    pub fn add_outer_pod(&self, name: &str) -> Host {
        let number = self.next_pod.fetch_add(1, Ordering::Relaxed);
        let host = Host::create(&self.lab_folder, name, Addresses::pod(OUTER_PODS, number));
        self.gateway.ip(&format!("link add outer{number} master outer up type veth peer name eth0 netns {name}"));
        host.ip(&format!(
            "link set lo up
             link set eth0 up
             address add {}/32 dev eth0
             route add default via {} dev eth0 onlink",
            host.addresses().v4,
            Addresses::pod(OUTER_PODS, 1).v4
        ));
        host
    }
}

pub(crate) fn connect(patience: Duration) -> io::Result<TcpStream> {
    TcpStream::connect_timeout(&(ADDRESS, SHELL_PORT).into(), patience)
}

/// What the script printed, and then its status in brackets.
pub(crate) fn converse(mut shell: TcpStream, script: &str) -> io::Result<String> {
    shell.set_read_timeout(Some(EMULATED_PATIENCE))?;
    shell
        .write_all(format!("(set -e; eval {}) </dev/null 2>&1; printf '[%s]' $?; exit\n", quote(script)).as_bytes())?;
    let mut printed = Vec::new();
    shell.read_to_end(&mut printed)?;
    Ok(String::from_utf8_lossy(&printed).into_owned())
}

pub(crate) fn assignments(variables: &[(&str, String)]) -> String {
    variables.iter().map(|(name, value)| format!("{name}={value}\n")).collect()
}

fn start(lab: &Lab, script: &str) -> Process {
    let variables = assignments(&[
        ("NODE_NAME", Guest::NAME.into()),
        ("NODE_ADDRESS", ADDRESS.to_string()),
        ("GATEWAY", GATEWAY.v4.to_string()),
        ("OUTER_ROUTER", Addresses::pod(OUTER_PODS, 1).v4.to_string()),
    ]);
    // It takes anyone's commands. Only the sealed lab can reach it.
    let shell = format!("/guest/busybox nc -ll -p {SHELL_PORT} -e /bin/sh\n");
    let job = lab.folder().join("guest-job");
    fs::write(&job, [&variables, include_str!("../vm/network"), script, &shell].concat())
        .expect("write the guest's job");

    // A guest that other tests slow down fails its pods' probes. Without root, `nice` warns and goes on.
    let mut qemu = lab.gateway().command("nice");
    qemu.args(["-n", "-10"]).arg(guest_folder().join("qemu"));
    describe_guest(&mut qemu, &job, &lab.folder().join("guest-status"));
    for link in ["guest0", "guest1"] {
        qemu.args(["-netdev", &format!("tap,id={link},ifname={link},script=no,downscript=no")]);
        qemu.args(["-device", &format!("virtio-net-pci,netdev={link},romfile=")]);
    }
    lab.gateway().spawn_command("qemu", qemu)
}
