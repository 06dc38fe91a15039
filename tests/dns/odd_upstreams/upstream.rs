//! An upstream that says whatever its script tells it to, byte for byte.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use portolan_lab::Host;
use portolan_lab::dns::{Message, Name, RecordType};

pub const NOERROR: u16 = 0;
pub const FORMERR: u16 = 1;
pub const SERVFAIL: u16 = 2;
pub const NXDOMAIN: u16 = 3;
pub const NOTIMP: u16 = 4;
pub const REFUSED: u16 = 5;
pub const AA: u16 = 0x400;
pub const TC: u16 = 0x200;
pub const RA: u16 = 0x80;

/// The messages to send back.
pub type Script = fn(&Asked) -> Vec<Vec<u8>>;

pub struct Asked {
    pub query: Message,
    pub over_tcp: bool,
}

impl Asked {
    pub fn has_edns(&self) -> bool {
        self.query.edns.is_some()
    }

    /// A reply that ends after its header.
    pub fn header(&self, flags: u16) -> Vec<u8> {
        [self.query.id, 0x8100 | flags, 0, 0, 0, 0].map(u16::to_be_bytes).concat()
    }

    /// A reply with the question, and the three sections.
    pub fn reply(&self, flags: u16, sections: [&[Vec<u8>]; 3]) -> Vec<u8> {
        let [answers, authorities, additionals] = sections.map(|records| records.len() as u16);
        let header = [self.query.id, 0x8100 | flags, 1, answers, authorities, additionals].map(u16::to_be_bytes);
        let ending = [self.query.queries[0].query_type.into(), 1].map(u16::to_be_bytes);
        [header.concat(), self.name("@"), ending.concat(), sections.concat().concat()].concat()
    }

    /// The reply of a resolver that has these answers.
    pub fn answer(&self, answers: &[Vec<u8>]) -> Vec<u8> {
        self.reply(RA, [answers, &[], &[]])
    }

    /// In which `@` stands for the name that was asked.
    pub fn name(&self, text: &str) -> Vec<u8> {
        let name = Name::from_ascii(text.replace('@', &self.query.queries[0].name.to_ascii())).unwrap();
        name.iter().flat_map(|label| [&[label.len() as u8], label].concat()).chain([0]).collect()
    }

    pub fn record(&self, owner: &str, kind: RecordType, ttl: u32, data: &[u8]) -> Vec<u8> {
        let [kind, class, len] = [kind.into(), 1, data.len() as u16].map(u16::to_be_bytes);
        [&self.name(owner), &kind[..], &class, &ttl.to_be_bytes(), &len, data].concat()
    }

    /// `192.0.2.HOST`.
    pub fn a(&self, owner: &str, host: u8) -> Vec<u8> {
        self.record(owner, RecordType::A, 60, &[192, 0, 2, host])
    }

    pub fn cname(&self, owner: &str, target: &str) -> Vec<u8> {
        self.record(owner, RecordType::CNAME, 60, &self.name(target))
    }

    pub fn ns(&self, zone: &str, server: &str) -> Vec<u8> {
        self.record(zone, RecordType::NS, 60, &self.name(server))
    }

    pub fn soa(&self, zone: &str) -> Vec<u8> {
        self.record(zone, RecordType::SOA, 60, &[vec![0, 0], [60u32; 5].map(u32::to_be_bytes).concat()].concat())
    }

    /// With these high bits of the response code.
    pub fn opt(&self, rcode_high: u8) -> Vec<u8> {
        vec![0, 0, 41, 4, 208, rcode_high, 0, 0, 0, 0, 0]
    }
}

/// Serves until the lab ends, and counts the queries that are no probes.
pub fn start(host: &Host, address: SocketAddr, with_tcp: bool, script: Script) -> Arc<AtomicUsize> {
    let count = Arc::new(AtomicUsize::new(0));
    let counted = count.clone();
    let replies = move |query: &[u8], over_tcp| {
        let query = Message::from_vec(query).unwrap();
        let is_probe = matches!(query.queries[0].query_type, RecordType::NS | RecordType::HINFO);
        counted.fetch_add(usize::from(!is_probe), SeqCst);
        script(&Asked { query, over_tcp })
    };
    let (socket, on_udp) = (host.enter(|| UdpSocket::bind(address)).unwrap(), replies.clone());
    thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok((len, client)) = socket.recv_from(&mut buffer) {
            on_udp(&buffer[..len], false).iter().for_each(|reply| drop(socket.send_to(reply, client)));
        }
    });
    if with_tcp {
        let listener = host.enter(|| TcpListener::bind(address)).unwrap();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let replies = replies.clone();
                thread::spawn(move || converse(stream, |query| replies(query, true)));
            }
        });
    }
    count
}

fn converse(mut stream: TcpStream, replies: impl Fn(&[u8]) -> Vec<Vec<u8>>) -> std::io::Result<()> {
    loop {
        let mut len = [0; 2];
        stream.read_exact(&mut len)?;
        let mut query = vec![0; u16::from_be_bytes(len).into()];
        stream.read_exact(&mut query)?;
        for reply in replies(&query) {
            stream.write_all(&[&(reply.len() as u16).to_be_bytes(), &reply[..]].concat())?;
        }
    }
}
