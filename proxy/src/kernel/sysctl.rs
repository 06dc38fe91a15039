//! Kernel settings, by their path under /proc/sys.

use std::{fs, io};

use crate::error::Error;

pub(crate) fn read(key: &str) -> io::Result<u64> {
    fs::read_to_string(format!("/proc/sys/{key}"))?.trim().parse().map_err(io::Error::other)
}

/// Writes only a value that differs, so that a read-only /proc/sys is no fault when it is right already.
pub(crate) fn ensure(key: &str, value: u64) -> Result<(), Error> {
    if read(key).is_ok_and(|now| now == value) {
        return Ok(());
    }
    fs::write(format!("/proc/sys/{key}"), value.to_string())
        .map_err(Error::when(format!("cannot set {} to {value}", key.replace('/', "."))))
}
