//! A background program and its log.

use std::fmt::Debug;
use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::wait::patience;
use crate::{wait_for, wait_until, wait_within};

/// Dropping it kills the program.
///
/// If the program is Portolan, the test fails when it is seen to have panicked, or to have ended with a failure. Only
/// [`Process::wait_for_failure`] and the test's own SIGKILL excuse the latter, and nothing the former.
#[must_use = "dropping a process kills it"]
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Child,
    log: PathBuf,
    is_portolan: bool,
    killed: bool,
    meant_to_fail: bool,
}

impl Process {
    pub(crate) fn start(logs: &Path, name: &str, mut command: Command) -> Self {
        static STARTED: AtomicU32 = AtomicU32::new(0);
        let log = logs.join(format!("{:03}-{name}.log", STARTED.fetch_add(1, Ordering::Relaxed)));
        let file = File::create(&log).expect("create a log");
        command.stdout(file.try_clone().expect("copy a descriptor")).stderr(file);
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        // It may stand behind nsenter, setpriv and the like, each of which becomes the next.
        let is_portolan = command.get_args().map(Path::new).any(is_portolan);
        Self { name: name.into(), child, log, is_portolan, killed: false, meant_to_fail: false }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// A field of its /proc/PID/status, such as `RssAnon`.
    pub fn kibibytes(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).expect("a process that runs");
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1)?.parse().ok());
        value.expect("a field with a number")
    }

    /// All that it has printed, on either stream.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).expect("read a log")).into_owned()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("{} to log {text:?}", self.name), || self.log().contains(text));
    }

    pub fn is_running(&mut self) -> bool {
        self.status().is_none()
    }

    /// Sends a signal, unless the program has ended.
    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            self.killed |= signal == Signal::SIGKILL;
            kill(Pid::from_raw(self.id().cast_signed()), signal).expect("signal a child");
        }
    }

    /// Sends SIGTERM and waits for the end.
    #[track_caller]
    pub fn stop(&mut self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        self.wait()
    }

    /// Sends SIGKILL and waits for the end.
    pub fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        let status = self.child.wait().expect("wait for a child");
        self.judge(status);
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for(&format!("{} to exit", self.name), || self.status().ok_or("it running"))
    }

    /// For a test whose subject is that the program fails. Gives its exit code.
    #[track_caller]
    pub fn wait_for_failure(&mut self) -> i32 {
        self.meant_to_fail = true;
        let status = self.wait();
        status.code().filter(|code| *code != 0).unwrap_or_else(|| panic!("{} was to fail ({status})", self.name))
    }

    /// Like [`wait_for`], but fails at once if the program ends first.
    #[track_caller]
    pub fn wait_ready<E: Debug>(&mut self, check: impl FnMut() -> Result<(), E>) {
        self.wait_ready_within(patience(), check);
    }

    #[track_caller]
    pub(crate) fn wait_ready_within<E: Debug>(&mut self, limit: Duration, mut check: impl FnMut() -> Result<(), E>) {
        let ended = wait_within(limit, &format!("{} to be ready", self.name), || match self.status() {
            Some(status) => Ok(Some(status)),
            None => check().map(|()| None),
        });
        if let Some(status) = ended {
            panic!("{} ended before it was ready ({status})", self.name);
        }
    }

    fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("look at a child").inspect(|status| self.judge(*status))
    }

    fn judge(&self, status: ExitStatus) {
        if !self.is_portolan || std::thread::panicking() {
            return;
        }
        assert!(!self.log().contains(" panicked at "), "{} panicked: see its log", self.name);
        let excused = self.meant_to_fail || (self.killed && status.signal() == Some(Signal::SIGKILL as i32));
        assert!(status.success() || excused, "{} ended abnormally ({status})", self.name);
    }
}

/// The program under test, or an earlier release of it.
fn is_portolan(argument: &Path) -> bool {
    let name = argument.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("portolan") && argument.is_absolute() && argument.is_file()
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The first process that `thread` has started. `None` too if the kernel does not list children.
pub fn first_child(thread: Pid) -> Option<Pid> {
    let children = fs::read_to_string(format!("/proc/{thread}/task/{thread}/children")).ok()?;
    children.split_whitespace().next()?.parse().ok().map(Pid::from_raw)
}
