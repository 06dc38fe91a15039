//! Where the program and the files under test are.

use std::path::{Path, PathBuf};

pub const BINARY: &str = env!("CARGO_BIN_EXE_portolan");

/// A file of the repository.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}
