//! Steady DNS and Service traffic, for the tests in which daemons come and go.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use portolan_lab::dns::{self, Message, RecordType, ResponseCode};
use portolan_lab::{Addresses, Protocol, is_emulated, reply_timeout, wait_until};

use crate::scene::{Scene, WEB};

const NAME: &str = "web.shop.svc.cluster.local";
pub const CLIENTS: usize = 6;

/// Clients that each keep one request under way, and never send it twice.
#[derive(Default)]
pub struct Traffic {
    stop: AtomicBool,
    rounds: [AtomicUsize; CLIENTS],
    failures: Mutex<Vec<String>>,
}

impl Traffic {
    /// Runs `steps` while the clients use `shop/web` and DNS.
    pub fn during(scene: &Scene, steps: impl FnOnce(&Self) + Send) {
        let traffic = &Self::default();
        std::thread::scope(|scope| {
            let steps = scope.spawn(|| steps(traffic));
            for client in 0..CLIENTS {
                scope.spawn(move || traffic.run(scene, client));
            }
            let outcome = steps.join();
            traffic.stop.store(true, Relaxed);
            outcome.unwrap();
        });
        println!("requests by client: {:?}", traffic.rounds);
    }

    fn run(&self, scene: &Scene, client: usize) {
        let server = (Addresses::CLUSTER_DNS.v4, 53);
        let fixed = scene.client.enter(|| std::net::UdpSocket::bind("0.0.0.0:0")).unwrap();
        fixed.set_read_timeout(Some(reply_timeout())).unwrap();
        let query = dns::query(NAME, RecordType::A);
        let right = |reply: std::io::Result<Message>| match reply {
            Ok(reply) if dns::addresses(&reply).contains(&WEB.v4) => Ok(()),
            other => Err(format!("{other:?}")),
        };
        for round in (0..1_000_000).take_while(|_| !self.stop.load(Relaxed)) {
            // TCP retransmits, so only UDP shows a short outage: it has to cover both families.
            let in_turn = |addresses: Addresses| [addresses.v4, addresses.v6][round % 2];
            let outcome = match client {
                0 => right(scene.client.dns_exchange(Protocol::Udp, (in_turn(Addresses::CLUSTER_DNS), 53), &query)),
                1 => right(scene.client.dns_exchange(Protocol::Tcp, (Addresses::CLUSTER_DNS.v6, 53), &query)),
                2 => {
                    let mut reply = [0; 512];
                    let received = fixed.send_to(&query.to_vec().unwrap(), server).and_then(|_| fixed.recv(&mut reply));
                    right(received.map(|length| Message::from_vec(&reply[..length]).unwrap()))
                }
                3 => match scene.client.dns_query(server.0, &format!("n{round}.outside.test"), RecordType::A) {
                    Ok(reply) if reply.metadata.response_code == ResponseCode::NXDomain => Ok(()),
                    other => Err(format!("{other:?}")),
                },
                _ => {
                    let outcome = scene.client.probe([Protocol::Tcp, Protocol::Udp][client % 2], (in_turn(WEB), 80));
                    outcome.answer().map(drop).map_err(|it| format!("{it:?}"))
                }
            };
            self.failures.lock().unwrap().extend(outcome.err().map(|failure| format!("client {client}: {failure}")));
            self.rounds[client].fetch_add(1, Relaxed);
            std::thread::sleep(Duration::from_millis(if is_emulated() { 75 } else { 1 }));
        }
    }

    /// What has failed since the last call, once every client has got further.
    pub fn failures(&self) -> Vec<String> {
        let so_far = self.rounds.each_ref().map(|rounds| rounds.load(Relaxed));
        for (rounds, before) in self.rounds.iter().zip(so_far) {
            wait_until("each client to go on", || rounds.load(Relaxed) > before + 10);
        }
        std::mem::take(&mut self.failures.lock().unwrap())
    }
}
