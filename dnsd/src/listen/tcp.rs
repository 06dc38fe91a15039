//! DNS over TCP. Each query is answered when its answer is there, so a slow external name holds up no other.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use socket2::SockRef;
use tokio::io::AsyncWriteExt;
use tokio::net::tcp::WriteHalf;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use super::connections::{Connections, Seat};
use crate::access::Client;
use crate::answer::Waited;
use crate::engine::{Engine, Unfinished};
use crate::fairness::Limit;
use crate::wire::{MAX_QUERY, framing};
use crate::{Audience, Transport};

const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a client may take none of its replies.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// What the kernel holds for a client that does not read. It is low so that a slow reader's progress shows.
const MAX_UNSENT: u32 = 16 << 10;
/// Queries of one connection that may wait at once. No more are read until one is answered.
const MAX_WAITING: usize = 64;
/// Accepting fails when descriptors run out, and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Accepts until it is dropped. Its connections then go on until they end or idle out.
pub async fn serve(engine: Arc<Engine>, connections: Arc<Connections>, listener: TcpListener, audience: Audience) {
    loop {
        let Ok((stream, address)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let first_query = engine.unfinished();
        let (settings, counters) = (engine.settings.load(), engine.slow_counters());
        if !settings.access.admits(address.ip(), audience, &engine.view.load()) {
            counters.turned_away(address.ip());
            continue;
        }
        connections.make_room(settings.max_tcp_connections, |client| {
            counters.tcp_evictions.add();
            engine.held_back.note(client, Limit::Connections, Instant::now());
        });
        let (seat, evicted) = connections.seat(address.ip().to_canonical());
        let conversation = converse(
            engine.clone(),
            stream,
            Client { address, transport: Transport::Tcp, audience },
            seat,
            first_query,
        );
        tokio::spawn(async {
            tokio::select! {
                biased;
                ended = conversation => drop(ended.inspect_err(|error| tracing::trace!("DNS over TCP: {error}"))),
                _ = evicted => {}
            }
        });
    }
}

/// A client connects in order to ask, so its first query counts as unfinished before it has arrived.
async fn converse(
    engine: Arc<Engine>,
    mut stream: TcpStream,
    client: Client,
    mut seat: Seat,
    first_query: Unfinished,
) -> io::Result<()> {
    let mut first_query = Some(first_query);
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_notsent_lowat(MAX_UNSENT)?;
    let (reader, mut writer) = stream.split();
    let mut queries = framing::messages(reader, MAX_QUERY);
    let mut waiting = FuturesUnordered::new();
    // A client that has finished sending, or has sent nonsense, still gets the replies that it is owed.
    let mut finished = false;
    loop {
        let is_idle = waiting.is_empty();
        let (reply, _unfinished) = tokio::select! {
            biased;
            Some(answered) = waiting.next() => answered,
            query = timeout(IDLE_TIMEOUT, queries.next()), if !finished && waiting.len() < MAX_WAITING => {
                let Ok(Some(Ok(packet))) = query else {
                    finished = query.is_ok() || is_idle;
                    continue;
                };
                seat.mark_active();
                let started = Instant::now();
                match engine.answer(&packet, client, &Waited::default()) {
                    Ok(reply) => (reply.inspect(|_| engine.slow_counters().durations.observe(started.elapsed())), first_query.take()),
                    Err(need) => {
                        let unfinished = first_query.take().unwrap_or_else(|| engine.unfinished());
                        let later = engine.forwarding.spawn(engine.clone().answer_later(packet.to_vec(), client, need));
                        waiting.push(async { (later.await.ok().flatten(), Some(unfinished)) });
                        continue;
                    }
                }
            }
            else => return Ok(()),
        };
        if let Some(reply) = reply {
            send(&mut writer, &reply, &mut seat).await?;
        }
    }
}

/// No query is read meanwhile, so a client that does not read holds one reply here.
async fn send(writer: &mut WriteHalf<'_>, reply: &[u8], seat: &mut Seat) -> io::Result<()> {
    let framed = framing::frame(reply);
    let mut rest = &framed[..];
    while !rest.is_empty() {
        rest = &rest[timeout(STALL_TIMEOUT, writer.write(rest)).await??..];
        if !rest.is_empty() {
            seat.mark_active();
        }
    }
    Ok(())
}
