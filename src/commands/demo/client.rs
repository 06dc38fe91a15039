//! The demo's stand-ins for `dig` and `curl`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::Context;
use hickory_proto::op::{Message, Query};
use hickory_proto::rr::{Name, RecordType};
use tokio::net::UdpSocket;
use tokio::time::timeout;

const DEADLINE: Duration = Duration::from_secs(5);

/// The IPv4 addresses of `name`, sorted.
pub async fn resolve(server: SocketAddr, name: &str) -> anyhow::Result<Vec<IpAddr>> {
    let mut query = Message::query();
    query.add_query(Query::query(Name::from_ascii(format!("{name}."))?, RecordType::A));
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    socket.connect(server).await?;
    socket.send(&query.to_vec()?).await?;
    let mut reply = [0; 512];
    let length = timeout(DEADLINE, socket.recv(&mut reply)).await.context("DNS gave no answer")??;
    let reply = Message::from_vec(&reply[..length])?;
    let mut addresses: Vec<_> = reply.answers.iter().filter_map(|record| record.data.ip_addr()).collect();
    addresses.sort_unstable();
    Ok(addresses)
}

/// The body of the page at `server`.
pub async fn fetch(server: SocketAddr) -> anyhow::Result<String> {
    let (_, body) = crate::http::get(server, "/").await.with_context(|| format!("the request to {server} failed"))?;
    Ok(body.trim().to_owned())
}
