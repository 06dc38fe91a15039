//! The state directory, and the lock in it that makes one daemon the kernel's only writer.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::admin::{self, LOCK};

const PRIVATE: u32 = 0o600;

#[derive(Clone)]
pub struct StateDir(PathBuf);

/// A decision that needed the API server, kept for a start without one. Its file exists if the answer was yes.
#[derive(Clone, Copy)]
pub enum Decision {
    InterceptDns,
    UseUserspace,
}

impl StateDir {
    /// Creates the directory if it is missing.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let state_dir = Self(path.to_owned());
        state_dir.prepare().with_context(|| format!("cannot use the state directory {path:?} (see --state-dir)"))?;
        Ok(state_dir)
    }

    /// [`Self::open`] for a daemon, which must serve the node even if its disk has failed or is full.
    pub fn open_or_do_without(path: &Path) -> anyhow::Result<Self> {
        let state_dir = Self(path.to_owned());
        // Opening the lock shows nothing if it is there already.
        match state_dir.prepare().and_then(|()| tempfile::NamedTempFile::new_in(path)) {
            Err(error) if is_the_disks_fault(&error) => tracing::error!(
                "cannot write to the state directory {path:?} ({}): serving without it. Until that is mended, no \
                 state file is saved, `status`, `explain` and `doctor` get no answer, the DNS pod gets no queries, \
                 and a new daemon takes over only once this one has stopped",
                error.kind()
            ),
            _ => return Self::open(path),
        }
        Ok(state_dir)
    }

    fn prepare(&self) -> io::Result<()> {
        self.create_directory()?;
        if self.has_stand_in_lock() {
            return Ok(());
        }
        // Whoever can read the lock can hold it, and earlier releases let everyone read it.
        create(&self.0.join(LOCK))?.set_permissions(Permissions::from_mode(PRIVATE))
    }

    fn create_directory(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Lets a DNS pod that is not root reach its socket. It can neither list the directory nor read a file in it.
    pub fn let_others_pass(&self) -> io::Result<()> {
        const SEARCH: u32 = 0o011;
        let mode = fs::metadata(&self.0)?.permissions().mode();
        if mode & SEARCH == SEARCH {
            Ok(())
        } else {
            fs::set_permissions(&self.0, Permissions::from_mode(mode | SEARCH))
        }
    }

    /// `None` if another daemon has the lock. It goes with the last copy of its descriptor, however a process ends.
    pub fn try_lock(&self) -> anyhow::Result<Option<File>> {
        let attempt = || {
            let lock = self.lock_file()?;
            match lock.try_lock() {
                Ok(()) => Ok(Some(lock)),
                Err(TryLockError::WouldBlock) => Ok(None),
                Err(TryLockError::Error(error)) => Err(error),
            }
        };
        attempt().with_context(|| format!("cannot lock {:?}", self.0))
    }

    pub fn is_in_use(path: &Path) -> bool {
        admin::has_leader(path)
    }

    /// A failure to keep it only makes the next start more cautious.
    pub fn record(&self, decision: Decision, yes: bool) {
        let path = self.path_of(decision);
        let _ = if yes { create(&path).map(drop) } else { fs::remove_file(path) };
    }

    pub fn recalls(&self, decision: Decision) -> bool {
        self.path_of(decision).exists()
    }

    fn path_of(&self, decision: Decision) -> PathBuf {
        self.0.join(match decision {
            Decision::InterceptDns => "dns-intercepted",
            Decision::UseUserspace => "userspace-accepted",
        })
    }

    /// A daemon that could not create the lock's file leads, and creating it now would give the node a second leader.
    fn has_stand_in_lock(&self) -> bool {
        !self.0.join(LOCK).exists() && admin::has_leader(&self.0)
    }

    /// Locking needs no right to write. Where the file is missing and cannot be made, the directory stands in for it,
    /// and where that is missing too, a file that nobody shares.
    fn lock_file(&self) -> io::Result<File> {
        let path = self.0.join(LOCK);
        if self.has_stand_in_lock() {
            return File::open(&self.0);
        }
        match self.create_directory().and_then(|()| create(&path)) {
            Err(error) if is_the_disks_fault(&error) => (File::open(path).or_else(|_| File::open(&self.0)))
                .or_else(|_| Ok(memfd_create(LOCK, MFdFlags::MFD_CLOEXEC)?.into())),
            outcome => outcome,
        }
    }
}

fn is_the_disks_fault(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ReadOnlyFilesystem | ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
        || error.raw_os_error() == Some(libc::EIO)
}

fn create(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).mode(PRIVATE).open(path)
}
