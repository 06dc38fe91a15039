//! Why the server cannot start, or cannot take new settings.

use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot start a DNS thread")]
    Thread(#[source] std::io::Error),
    #[error("dns.caFile: no certificate can be read from {path:?}: {cause}")]
    CaFile { path: PathBuf, cause: String },
    #[error("a tls:// upstream needs CA certificates, and this system has none: set dns.caFile")]
    NoCertificates,
    #[error("cannot use TLS with an upstream: {0}")]
    Tls(String),
    #[error("{0:?} is no DNS name: a label is empty or longer than 63 bytes, or the whole is longer than 253")]
    NoName(String),
}
