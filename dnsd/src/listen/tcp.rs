//! DNS over TCP, with hickory's framing, idle timeout, requests and responses.
//!
//! The loop around them is ours. hickory's has no limit on connections, and answers a connection's queries one at a
//! time, so that a slow external name would hold up the cluster names behind it.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{AsyncRead, AsyncWrite, StreamExt};
use hickory_net::runtime::iocompat::AsyncIoTokioAsStd;
use hickory_net::runtime::{DnsTcpStream, TokioTime};
use hickory_net::xfer::Protocol;
use hickory_net::{BufDnsStreamHandle, DnsStreamHandle, NetError};
use hickory_proto::op::{Message, SerialMessage};
use hickory_server::server::{Request, ResponseHandle, ResponseHandler, TimeoutStream};
use hickory_server::zone_handler::MessageResponseBuilder;
use tokio::net::{TcpListener, TcpStream};

use super::connections::{Connections, Seat};
use crate::access::Client;
use crate::answer::Waited;
use crate::engine::Engine;
use crate::wire::{HEADER_LEN, MAX_QUERY};
use crate::{Audience, Transport};

const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// Queries of one connection that may wait at once. No more are read until one is answered.
const MAX_WAITING: usize = 64;
/// Long replies that may queue up behind a full socket. One more ends the connection.
const MAX_UNREAD: usize = 2;
/// Longer replies go out as we wrote them: hickory stops compressing after 120 names, and would fit fewer records.
const SHORT_REPLY: usize = 1232;
/// Accepting fails when descriptors run out, and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Accepts until it is dropped. Its connections then go on until they end or idle out.
pub async fn serve(engine: Arc<Engine>, connections: Arc<Connections>, listener: TcpListener, audience: Audience) {
    loop {
        let Ok((stream, address)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let (settings, counters) = (engine.settings.load(), engine.slow_counters());
        if !settings.access.admits(address.ip(), audience, &engine.view.load()) {
            counters.turned_away(address.ip());
            continue;
        }
        connections.make_room(settings.max_tcp_connections, || counters.tcp_evictions.add());
        let (seat, evicted) = connections.seat();
        let conversation =
            converse(engine.clone(), stream, Client { address, transport: Transport::Tcp, audience }, seat);
        tokio::spawn(async {
            tokio::select! {
                biased;
                ended = conversation => drop(ended.inspect_err(|error| tracing::trace!("DNS over TCP: {error}"))),
                _ = evicted => {}
            }
        });
    }
}

async fn converse(engine: Arc<Engine>, stream: TcpStream, client: Client, mut seat: Seat) -> Result<(), NetError> {
    stream.set_nodelay(true)?;
    let stream = ShortQueries(AsyncIoTokioAsStd(stream));
    // Polling `queries` also writes what `replies` has queued, and reads nothing more until that is done.
    let (queries, mut replies) =
        hickory_net::tcp::TcpStream::from_stream_with_buffer_size(stream, client.address, MAX_UNREAD);
    let mut queries = TimeoutStream::new(queries, IDLE_TIMEOUT);
    let mut waiting = FuturesUnordered::new();
    // A client that has finished sending still gets its replies.
    let (mut finished, mut unflushed) = (false, 0);
    loop {
        let may_poll = waiting.len() < MAX_WAITING && (!finished || unflushed > 0);
        let (packet, reply) = tokio::select! {
            biased;
            query = queries.next(), if may_poll => {
                unflushed = 0;
                let Some(query) = query else {
                    finished = true;
                    continue;
                };
                seat.mark_active();
                let (packet, _) = query?.into_parts();
                let started = std::time::Instant::now();
                match engine.answer(&packet, client, &Waited::default()) {
                    Ok(reply) => (packet, reply.inspect(|_| engine.slow_counters().durations.observe(started.elapsed()))),
                    Err(need) => {
                        let later = engine.forwarding.spawn(engine.clone().answer_later(packet.clone(), client, need));
                        waiting.push(async { (packet, later.await.ok().flatten()) });
                        continue;
                    }
                }
            }
            Some(answered) = waiting.next() => answered,
            else => return Ok(()),
        };
        if let Some(reply) = reply {
            Box::pin(respond(packet, reply, client, &mut replies)).await?;
            unflushed += 1;
        }
    }
}

async fn respond(query: Vec<u8>, reply: Vec<u8>, client: Client, out: &mut BufDnsStreamHandle) -> Result<(), NetError> {
    let read =
        || Some((Request::from_bytes(query, client.address, Protocol::Tcp).ok()?, Message::from_vec(&reply).ok()?));
    // A reply that is all header turns down a malformed query, and must not repeat it.
    let decoded = (HEADER_LEN + 1..=SHORT_REPLY).contains(&reply.len()).then(read).flatten();
    let Some((request, message)) = decoded else { return out.send(SerialMessage::new(reply, client.address)) };
    let response = MessageResponseBuilder::new(&request.queries, message.edns.as_ref());
    let response = response.build(message.metadata, &message.answers, &message.authorities, [], &message.additionals);
    ResponseHandle::new(client.address, out.clone(), Protocol::Tcp).send_response(response).await.map(drop)
}

/// Ends a connection that announces an overlong query. hickory reads each one into a buffer of the announced size,
/// which would let every connection hold 64 KiB.
struct ShortQueries(AsyncIoTokioAsStd<TcpStream>);

impl DnsTcpStream for ShortQueries {
    type Time = TokioTime;
}

impl AsyncRead for ShortQueries {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        if buffer.len() > MAX_QUERY {
            return Poll::Ready(Err(io::Error::other("the query is too long")));
        }
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for ShortQueries {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        tokio::io::AsyncWrite::poll_write_vectored(Pin::new(&mut self.0.0), context, parts)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_close(context)
    }
}
