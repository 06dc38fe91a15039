//! The one error of this crate.

use std::io;

/// What a mode tried, and why it failed.
#[derive(Debug, thiserror::Error)]
#[error("{action}: {cause}")]
pub struct Error {
    pub action: String,
    pub cause: io::Error,
}

impl Error {
    /// For `map_err`. `action` reads like "cannot add the route to 192.0.2.1".
    pub fn when<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Self {
        move |cause| Self { action: action.into(), cause: cause.into() }
    }
}
