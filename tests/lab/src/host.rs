//! A network namespace, and running code and programs in it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::Arc;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};

use crate::{Addresses, Family, Process, tool};

const THIS_THREAD: &str = "/proc/thread-self/ns/net";

/// Anything with a network stack: a node, a pod, an outside client, or the lab's own gateway. Clones are handles.
#[derive(Clone, Debug)]
pub struct Host {
    name: Arc<str>,
    addresses: Addresses,
    namespace: Arc<File>,
    lab_folder: Arc<Path>,
}

/// Returns the thread to the namespace that it was in.
struct Return(File);

impl Return {
    fn here() -> Self {
        Self(File::open(THIS_THREAD).expect("open this thread's namespace"))
    }
}

impl Drop for Return {
    fn drop(&mut self) {
        setns(&self.0, CloneFlags::CLONE_NEWNET).expect("return to the thread's namespace");
    }
}

impl Host {
    pub(crate) fn create(lab_folder: &Path, name: &str, addresses: Addresses) -> Self {
        let _return = Return::here();
        unshare(CloneFlags::CLONE_NEWNET).expect("create a network namespace");
        Self::adopt(lab_folder, name, addresses)
    }

    /// Names the calling thread's namespace.
    pub(crate) fn adopt(lab_folder: &Path, name: &str, addresses: Addresses) -> Self {
        let path = Path::new("/run/netns").join(name);
        File::create_new(&path).unwrap_or_else(|error| panic!("cannot add a host named {name}: {error}"));
        mount(Some(THIS_THREAD), &path, None::<&str>, MsFlags::MS_BIND, None::<&str>).expect("name a namespace");
        let namespace = Arc::new(File::open(&path).expect("open a namespace"));
        let host = Self { name: name.into(), addresses, namespace, lab_folder: lab_folder.into() };
        for scope in ["all", "default"] {
            host.sysctl(&format!("net.ipv6.conf.{scope}.accept_dad"), "0");
            // New namespaces inherit these from the machine.
            for setting in ["rp_filter", "send_redirects", "accept_redirects", "arp_ignore", "arp_announce"] {
                host.sysctl(&format!("net.ipv4.conf.{scope}.{setting}"), "0");
            }
            host.sysctl(&format!("net.ipv6.conf.{scope}.accept_redirects"), "0");
        }
        host.sysctl("net.ipv4.ip_forward", "0");
        // A refusal that is rate limited looks like a drop.
        host.sysctl("net.ipv4.icmp_ratemask", "0");
        host.sysctl("net.ipv6.icmp.ratemask", "\n");
        host
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn addresses(&self) -> Addresses {
        self.addresses
    }

    pub fn address(&self, family: Family) -> IpAddr {
        self.addresses.get(family)
    }

    /// The file that stands for this namespace, as `ip netns` and `nsenter` use it.
    pub fn namespace_path(&self) -> PathBuf {
        Path::new("/run/netns").join(self.name())
    }

    /// A path in the lab's folder that belongs to this host.
    pub fn path(&self, name: &str) -> PathBuf {
        self.lab_folder.join(format!("{}-{name}", self.name))
    }

    /// Runs `work` on this thread, inside the namespace. Sockets and threads that it makes stay there.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        let _return = Return::here();
        setns(&*self.namespace, CloneFlags::CLONE_NEWNET).expect("enter a namespace");
        work()
    }

    /// Sets a kernel parameter, such as `net.ipv4.ip_forward`.
    #[track_caller]
    pub fn sysctl(&self, name: &str, value: &str) {
        assert!(name.starts_with("net."), "{name} is not private to a network namespace");
        if let Err(error) = self.enter(|| fs::write(Path::new("/proc/sys").join(name.replace('.', "/")), value)) {
            panic!("cannot set {name} on {}: {error}", self.name);
        }
    }

    /// Makes TCP repeat a SYN after 1, 3 and 7 s, as most systems do. Since 6.5, Linux begins with five equal pauses.
    pub fn back_off_at_once(&self) {
        if self.enter(|| Path::new("/proc/sys/net/ipv4/tcp_syn_linear_timeouts").exists()) {
            self.sysctl("net.ipv4.tcp_syn_linear_timeouts", "0");
        }
    }

    /// Gives programs on this host their own /etc/resolv.conf. Those that started after the first call see later ones.
    pub fn set_resolv_conf(&self, text: &str) {
        fs::write(self.path("resolv.conf"), text).expect("write a resolv.conf");
    }

    /// A command that runs on this host. A bare name is looked up by [`tool`].
    #[track_caller]
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let program = program.as_ref();
        let mut command = Command::new(tool("nsenter"));
        command.arg(format!("--net={}", self.namespace_path().display())).stdin(Stdio::null());
        let resolv_conf = self.path("resolv.conf");
        if resolv_conf.exists() {
            let script = r#"mount --bind "$0" /etc/resolv.conf && exec "$@""#;
            command.args(["unshare", "--mount", "sh", "-c", script]).arg(resolv_conf);
        }
        match program.to_str() {
            Some(name) if !name.contains('/') => command.arg(tool(name)),
            _ => command.arg(program),
        };
        command
    }

    /// Runs a program to its end and returns what it printed. A failure fails the test.
    #[track_caller]
    pub fn run(&self, program: impl AsRef<Path>, arguments: &[&str]) -> String {
        let output = self.command(&program).args(arguments).output().expect("run nsenter");
        self.expect_success(&format!("{} {}", program.as_ref().display(), arguments.join(" ")), &output)
    }

    /// Fails unless `nft` could load its own listing of Portolan's tables for both families, as from a saved firewall.
    #[track_caller]
    pub fn expect_our_table_to_reload(&self) {
        let reload = "{ echo flush ruleset; nft list table ip portolan && nft list table ip6 portolan; } | nft -c -f -";
        self.run("bash", &["-o", "pipefail", "-c", reload]);
    }

    /// Runs lines of `ip` commands, each without the leading `ip`.
    #[track_caller]
    pub fn ip(&self, lines: &str) {
        let mut command = Command::new(tool("ip"));
        command.args(["-batch", "-"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.enter(|| command.spawn()).expect("run ip");
        // If ip stops reading, its status says why.
        let _ = writeln!(child.stdin.take().expect("a piped input"), "{lines}");
        self.expect_success(&format!("ip -batch of\n{lines}\n"), &child.wait_with_output().expect("wait for ip"));
    }

    /// Adds an address that can be used at once. Without `nodad`, an IPv6 address is tentative until a kernel worker has
    /// looked at it, even where duplicate detection is off.
    #[track_caller]
    pub fn add_address(&self, address: IpAddr, link: &str) {
        self.ip(&format!("address add {address} dev {link} {}", if address.is_ipv6() { "nodad" } else { "" }));
    }

    /// Starts a program in the background. Its log is shown if the test fails.
    #[track_caller]
    pub fn spawn(&self, program: impl AsRef<Path>, arguments: &[impl AsRef<OsStr>]) -> Process {
        let mut command = self.command(&program);
        command.args(arguments);
        self.spawn_command(&program.as_ref().file_name().unwrap_or_default().to_string_lossy(), command)
    }

    /// [`Host::spawn`], for a command from [`Host::command`] that needs more than arguments.
    pub fn spawn_command(&self, name: &str, command: Command) -> Process {
        Process::start(&self.lab_folder.join("logs"), &format!("{}-{name}", self.name), command)
    }

    #[track_caller]
    fn expect_success(&self, what: &str, output: &Output) -> String {
        let (printed, errors) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        assert!(output.status.success(), "{what} failed on {} ({}):\n{printed}{errors}", self.name, output.status);
        printed.into_owned()
    }
}
