//! Where the program and the files under test are.

use std::path::{Path, PathBuf};

pub const BINARY: &str = env!("CARGO_BIN_EXE_portolan");

/// A file of the repository.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A file that `deploy/release` has written, if `PORTOLAN_DIST` names its folder. It then stands in for the tests' own.
pub fn released_file(ending: &str) -> Option<PathBuf> {
    let name = format!("portolan-{}{ending}", env!("CARGO_PKG_VERSION"));
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join(std::env::var_os("PORTOLAN_DIST")?).join(name);
    assert!(file.exists(), "there is no {}", file.display());
    Some(file)
}
