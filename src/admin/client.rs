//! Asks the daemon.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use serde::de::DeserializeOwned;

use super::{Request, SOCKET, has_leader, short_path};

const DEADLINE: Duration = Duration::from_secs(30);

/// Connects to a socket whose path may be of any length.
pub async fn connect_to(socket: &Path) -> io::Result<tokio::net::UnixStream> {
    let (folder, name) = socket.parent().zip(socket.file_name()).ok_or(ErrorKind::InvalidInput)?;
    let folder = File::open(folder)?;
    tokio::net::UnixStream::connect(short_path(&folder, name)).await
}

/// Connects, and sends the request.
pub fn connect(state_dir: &Path, request: &Request) -> io::Result<UnixStream> {
    let mut stream = UnixStream::connect(short_path(&File::open(state_dir)?, SOCKET))?;
    stream.write_all((serde_json::to_string(request)? + "\n").as_bytes())?;
    Ok(stream)
}

pub fn ask<T: DeserializeOwned>(state_dir: &Path, request: &Request) -> anyhow::Result<T> {
    let stream = connect(state_dir, request).map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused if has_leader(state_dir) => anyhow!(
            "the daemon has no control socket in {state_dir:?}: it is starting or handing over, or it cannot write \
             to its state directory, which its log then says"
        ),
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            anyhow!("no daemon is running with the state directory {state_dir:?} (see --state-dir)")
        }
        ErrorKind::PermissionDenied => anyhow!("only the daemon's owner may ask it: {state_dir:?}: {error}"),
        _ => anyhow!("cannot reach the daemon in {state_dir:?}: {error}"),
    })?;
    stream.set_read_timeout(Some(DEADLINE))?;
    let reply: Result<T, String> =
        serde_json::from_reader(BufReader::new(stream)).context("the daemon gave no answer")?;
    reply.map_err(|error| anyhow!(error))
}
