//! The far end of a measurement: an echo over TCP and UDP, or a DNS upstream that does next to no work.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::Context;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::dns::after_name;
use crate::sys::batch::Batch;
use crate::{interrupt, output};

/// A connection that opens with this is told the address at which it arrived, and closed.
pub const WHERE: &[u8] = b"?";
const BACKLOG: i32 = 4096;
const SOCKET_BUFFER: usize = 1 << 20;
const SMALL_READ: usize = 1 << 10;
const LARGE_READ: usize = 128 << 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// Where to listen, such as 0.0.0.0:8080
    address: SocketAddr,
    /// In place of the echo, answer DNS over UDP: every name has the address 192.0.2.1
    #[arg(long)]
    dns: bool,
    /// When to end
    #[arg(long, default_value = "1h", value_parser = output::duration)]
    duration: Duration,
}

pub fn main(arguments: &Arguments) -> anyhow::Result<()> {
    let cannot = || format!("cannot listen on {}", arguments.address);
    if arguments.dns {
        serve_datagrams(arguments.address, answer).with_context(cannot)?;
        eprintln!("answering DNS on {}", arguments.address);
    } else {
        let address = echo_streams(arguments.address).with_context(cannot)?;
        serve_datagrams(address, |_, length| length).with_context(cannot)?;
        eprintln!("echoing TCP and UDP on {address}");
    }
    interrupt::sleep(arguments.duration);
    Ok(())
}

/// Serves on a thread of its own until the program ends, and gives the address that it got.
pub fn echo_streams(address: SocketAddr) -> io::Result<SocketAddr> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(async { TcpListener::from_std(socket.into()) })?;
    let address = listener.local_addr()?;
    let accept = async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(echo(stream))),
                // The limit on open files is the limit on connections.
                Err(_) => tokio::time::sleep(Duration::from_millis(1)).await,
            }
        }
    };
    std::thread::spawn(move || runtime.block_on(accept));
    Ok(address)
}

async fn echo(mut stream: TcpStream) -> io::Result<()> {
    let mut buffer = vec![0; SMALL_READ];
    let mut length = stream.read(&mut buffer).await?;
    if &buffer[..length] == WHERE {
        return stream.write_all(stream.local_addr()?.to_string().as_bytes()).await;
    }
    while length > 0 {
        stream.write_all(&buffer[..length]).await?;
        if length == SMALL_READ {
            buffer.resize(LARGE_READ, 0);
        }
        length = stream.read(&mut buffer).await?;
    }
    Ok(())
}

/// Turns a query into its answer, where it lies. Anything else becomes an empty datagram.
fn answer(room: &mut [u8], length: usize) -> usize {
    const HEADER: usize = 12;
    const A_IN: [u8; 4] = [0, 1, 0, 1];
    /// The question's name, for 300 s.
    const RECORD: &[u8] = b"\xc0\x0c\0\x01\0\x01\0\0\x01\x2c\0\x04\xc0\0\x02\x01";
    /// EDNS, with room for 1,232 bytes.
    const OPT: &[u8] = b"\0\0\x29\x04\xd0\0\0\0\0\0\0";
    let end = after_name(&room[..length], HEADER).map(|at| at + A_IN.len());
    let Some(end) = end.filter(|end| *end <= length.min(room.len() - RECORD.len() - OPT.len())) else { return 0 };
    let (has_record, has_edns) = (room[..end].ends_with(&A_IN), length > end);
    room[2..HEADER].copy_from_slice(&[0x81, 0x80, 0, 1, 0, has_record.into(), 0, 0, 0, has_edns.into()]);
    [(has_record, RECORD), (has_edns, OPT)].into_iter().filter(|(is_there, _)| *is_there).fold(end, |at, (_, part)| {
        room[at..at + part.len()].copy_from_slice(part);
        at + part.len()
    })
}

/// `reply` is lent each datagram with the room behind it, and its length. It gives the length of the reply.
fn serve_datagrams(address: SocketAddr, reply: impl Fn(&mut [u8], usize) -> usize + Send + 'static) -> io::Result<()> {
    let socket = UdpSocket::bind(address)?;
    SockRef::from(&socket).set_recv_buffer_size(SOCKET_BUFFER)?;
    SockRef::from(&socket).set_send_buffer_size(SOCKET_BUFFER)?;
    std::thread::spawn(move || {
        let mut batch = Batch::new();
        loop {
            // The client counts what could not be read or sent as lost.
            let _ = batch.receive(&socket).and_then(|_| batch.edit(&reply).send_back(&socket));
        }
    });
    Ok(())
}
