//! An upstream that follows a script.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};
use parking_lot::Mutex;

use crate::fixture::{bind, read, write};

/// Gives the messages to send back for a query.
type Script = Box<dyn FnMut(&Message) -> Vec<Message> + Send>;

#[derive(Clone)]
pub struct Upstream {
    pub address: SocketAddr,
    state: Arc<Mutex<(Script, Vec<Asked>)>>,
    delay: Arc<Mutex<Duration>>,
}

#[derive(Clone)]
pub struct Asked {
    pub query: Message,
    pub port: u16,
    pub over_tcp: bool,
}

impl Upstream {
    /// It closes a connection after two queries, and truncates what does not fit a datagram.
    pub fn start(script: impl FnMut(&Message) -> Vec<Message> + Send + 'static) -> Self {
        let (udp, tcp) = bind();
        let state = Arc::new(Mutex::new((Box::new(script) as Script, Vec::new())));
        let upstream = Self { address: udp.local_addr().unwrap(), state, delay: Arc::default() };
        let (on_udp, on_tcp) = (upstream.clone(), upstream.clone());
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok((len, client)) = udp.recv_from(&mut buffer) {
                let replies = on_udp.replies(Message::from_vec(&buffer[..len]).unwrap(), client, false);
                let (udp, delay) = (udp.try_clone().unwrap(), *on_udp.delay.lock());
                let send = move || {
                    thread::sleep(delay);
                    for reply in replies {
                        let reply = if reply.to_vec().unwrap().len() > 1232 { reply.truncate() } else { reply };
                        udp.send_to(&reply.to_vec().unwrap(), client).unwrap();
                    }
                };
                if delay.is_zero() { send() } else { drop(thread::spawn(send)) }
            }
        });
        thread::spawn(move || {
            while let Ok((stream, client)) = tcp.accept() {
                let upstream = on_tcp.clone();
                thread::spawn(move || {
                    for query in std::iter::from_fn(|| read(&stream)).take(2) {
                        upstream.replies(query, client, true).iter().for_each(|reply| write(&stream, reply));
                    }
                });
            }
        });
        upstream
    }

    /// Answers every name with `192.0.2.HOST`.
    pub fn answering(host: u8, ttl: u32) -> Self {
        Self::start(move |query| vec![answer(query, [host], ttl)])
    }

    /// Every reply over UDP takes this long.
    pub fn delayed(self, delay: Duration) -> Self {
        *self.delay.lock() = delay;
        self
    }

    pub fn silent() -> Self {
        Self::start(|_| Vec::new())
    }

    pub fn rewrite(&self, script: impl FnMut(&Message) -> Vec<Message> + Send + 'static) {
        self.state.lock().0 = Box::new(script);
    }

    /// The queries for addresses so far, which leaves probes out.
    pub fn asked(&self) -> Vec<Asked> {
        self.state.lock().1.iter().filter(|asked| asked.query.queries[0].query_type == RecordType::A).cloned().collect()
    }

    pub fn names(&self) -> BTreeSet<String> {
        self.asked().iter().map(|asked| asked.query.queries[0].name.to_string()).collect()
    }

    fn replies(&self, query: Message, client: SocketAddr, over_tcp: bool) -> Vec<Message> {
        let mut state = self.state.lock();
        let replies = state.0(&query);
        state.1.push(Asked { query, port: client.port(), over_tcp });
        replies
    }
}

pub fn failure(query: &Message, code: ResponseCode) -> Message {
    let mut reply = Message::error_msg(query.id, query.op_code, code);
    reply.queries = query.queries.clone();
    reply
}

pub fn answer(query: &Message, hosts: impl IntoIterator<Item = u8>, ttl: u32) -> Message {
    let mut reply = failure(query, ResponseCode::NoError);
    let data = hosts.into_iter().map(|host| RData::A(Ipv4Addr::new(192, 0, 2, host).into()));
    reply.add_answers(data.map(|data| Record::from_rdata(query.queries[0].name.clone(), ttl, data)));
    reply
}
