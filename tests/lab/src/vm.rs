//! Runs a test in a virtual machine, for what the machine's own kernel may lack: IPVS, SCTP, or simply age.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::seal::{relay, test_arguments, unshare};
use crate::wait::{GUEST, is_emulated};
use crate::{Lab, sealed, tools};

/// In the machine's time. A busy guest's clock is slower, and its waits should run out first: they say what they saw.
const TIME_LIMIT_SECONDS: &str = "900";

/// [`sealed`], on Debian's kernel under QEMU. The guest has no network device, and reads the machine's files.
///
/// The test's name or module must contain `in_vm`, which is how `tests/run` tells the tiers apart. Each call boots a
/// guest, so put related checks in one test, and use [`crate::Cluster::manifests`].
pub fn in_vm(body: impl FnOnce(&Lab)) {
    if is_emulated() {
        return sealed(body);
    }
    let test = test_arguments()[0].display().to_string();
    assert!(test.contains("in_vm"), "{test} boots a VM, so its name or module must contain `in_vm`");
    let folder = tempfile::Builder::new().prefix("portolan-vm-").tempdir().expect("create the VM's folder");
    let (job, status) = (folder.path().join("job"), folder.path().join("status"));
    fs::write(&job, job_script()).expect("write the guest's job");
    let mut qemu = unshare();
    qemu.args(["timeout", "--foreground", TIME_LIMIT_SECONDS]).arg(guest_folder().join("qemu"));
    describe_guest(&mut qemu, &job, &status);
    // While the guest computes, its clock counts instructions, at 2 ns each. On the machine's clock, waiting for a CPU
    // would run out the timers of packets under way: conntrack forgets an SCTP handshake after 3 s.
    qemu.args(["-icount", "shift=1"]);
    let ended = relay(qemu);
    // QEMU exits with 0 even after a kernel panic.
    match fs::read_to_string(status).unwrap_or_default().trim() {
        "0" => {}
        "" => panic!("the guest crashed, or was stopped after {TIME_LIMIT_SECONDS} s (QEMU: {ended})"),
        _ => panic!("the test failed in the guest; its own message is above"),
    }
}

/// What `tests/lab/vm/prepare` has made.
pub(crate) fn guest_folder() -> PathBuf {
    let vm = tools::folder().join("vm");
    let vm = fs::canonicalize(&vm).unwrap_or(vm);
    assert!(vm.join("initrd").exists(), "{} holds no guest: run tests/run, which builds it", vm.display());
    vm
}

/// Adds QEMU's arguments for a guest that runs the shell script `job`, writes its exit status to `status`, and ends.
pub(crate) fn describe_guest(qemu: &mut Command, job: &Path, status: &Path) {
    let vm = guest_folder();
    let kernel_arguments = format!(
        r#"console=ttyS0 quiet panic=-1 mitigations=off PORTOLAN_VM="{}" PORTOLAN_JOB="{}""#,
        vm.display(),
        job.display()
    );
    // One CPU: emulating two costs more than it gains, and far more on a busy machine.
    qemu.args(["-accel", "tcg", "-smp", "1", "-m", "2560", "-nodefaults", "-display", "none", "-no-reboot"]);
    // Without RDRAND, a program that wants random bytes can wait minutes for the kernel to gather some.
    qemu.args(["-cpu", "qemu64,+rdrand"]);
    qemu.args(["-serial", "stdio", "-serial", &format!("file:{}", status.display())]);
    qemu.args(["-virtfs", "local,path=/,mount_tag=machine,security_model=none,readonly=on,multidevs=remap"]);
    qemu.arg("-kernel").arg(vm.join("kernel")).arg("-initrd").arg(vm.join("initrd"));
    qemu.args(["-append", &kernel_arguments]);
}

/// A shell script that runs the calling test with our directory and settings.
fn job_script() -> String {
    let mut words = vec!["env".into(), format!("{GUEST}=1"), format!("PORTOLAN_TOOLS={}", quote(tools::folder()))];
    for (name, value) in env::vars_os() {
        let name = name.to_string_lossy();
        if name == "PATH" || name == "RUST_LOG" || name.starts_with("PORTOLAN_") {
            words.push(format!("{name}={}", quote(value)));
        }
    }
    words.push(quote(env::current_exe().expect("find this program")));
    words.extend(test_arguments().iter().map(quote));
    format!("cd {} && {}\n", quote(env::current_dir().expect("find the current directory")), words.join(" "))
}

/// As one word for a shell.
pub fn quote(word: impl AsRef<OsStr>) -> String {
    format!("'{}'", word.as_ref().to_string_lossy().replace('\'', r"'\''"))
}
