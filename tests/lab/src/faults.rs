//! Ways for a host to fail without anyone being told.

use std::io::Read;
use std::net::SocketAddr;
use std::time::Duration;

use etherparse::{NetHeaders, PacketHeaders, TransportHeader};
use socket2::{Domain, Socket, Type};

use crate::{Host, RUNTIME};

const UNREACHABLE: &str = "reject with icmpx host-unreachable";

/// `Silence`, `Refusal` and `Unreachable` meet only new connections. One that a backend has accepted an instant before
/// it dies is past saving, and would fail a test now and then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Like a machine without power, behind a router.
    Blackout,
    /// The same, to whoever tries to connect.
    Silence,
    /// Like a pod whose process has crashed.
    Refusal,
    /// Like a pod whose network is gone: ICMP says that the host is unreachable.
    Unreachable,
    /// Of this many packets in a hundred, in each direction.
    Loss(u8),
}

impl Host {
    /// For TCP and SCTP. It replaces an earlier fault.
    pub fn fail(&self, fault: Fault) {
        let to_openings = |tcp: &str, sctp: &str| {
            [format!("tcp flags & (syn | ack) == syn {tcp}; sctp vtag 0 {sctp}"), "accept".into()]
        };
        let [input, output] = match fault {
            Fault::Blackout => ["drop".into(), "drop".into()],
            Fault::Silence => to_openings("drop", "drop"),
            Fault::Refusal => to_openings("reject with tcp reset", "reject"),
            Fault::Unreachable => to_openings(UNREACHABLE, UNREACHABLE),
            // TCP would notice a packet that its own host drops, and give up sooner. A router drops these.
            Fault::Loss(percent) => {
                let some = format!("numgen random mod 100 < {percent}");
                [format!("{some} drop"), format!("{some} ip saddr set 0.0.0.0; {some} ip6 saddr set ::")]
            }
        };
        self.filter(&input, &output);
    }

    pub fn recover(&self) {
        self.filter("accept", "accept");
    }

    /// From now on, each TCP packet reaches this host that much later. It needs no netem.
    pub fn delay(&self, delay: Duration) {
        self.filter("iifname eth0 drop", "accept");
        let all = socket2::Protocol::from(i32::from((libc::ETH_P_ALL as u16).to_be()));
        let tap = self.enter(|| Socket::new(Domain::PACKET, Type::DGRAM, Some(all))).expect("open a packet socket");
        let (host, mut buffer) = (self.clone(), vec![0; 1 << 16]);
        std::thread::spawn(move || {
            while let Ok(length) = (&tap).read(&mut buffer) {
                let Some((to, packet)) = for_redelivery(&buffer[..length], &host) else { continue };
                let raw = || Socket::new(Domain::for_address(to), Type::RAW, Some(libc::IPPROTO_RAW.into()));
                let raw = host.enter(raw).expect("open a raw socket");
                RUNTIME.spawn(async move {
                    tokio::time::sleep(delay).await;
                    raw.send_to(&packet, &to.into()).expect("deliver a packet over loopback");
                });
            }
        });
    }

    fn filter(&self, input: &str, output: &str) {
        let chain = |hook, rules| {
            format!(
                "chain {hook} {{ type filter hook {hook} priority 0; meta l4proto != {{ tcp, sctp }} accept; {rules}; }}"
            )
        };
        let (input, output) = (chain("input", input), chain("output", output));
        self.run(
            "nft",
            &[&format!("add table inet fault; flush table inet fault; table inet fault {{ {input}; {output}; }}")],
        );
    }
}

/// A TCP packet on its way in, with the checksum that veth leaves out, and marked so that it is not delayed twice.
fn for_redelivery(packet: &[u8], host: &Host) -> Option<(SocketAddr, Vec<u8>)> {
    const DELAYED: u8 = 1;
    let PacketHeaders { net, transport: Some(TransportHeader::Tcp(mut tcp)), payload, .. } =
        PacketHeaders::from_ip_slice(packet).ok()?
    else {
        return None;
    };
    let (to, hops, header) = match net? {
        NetHeaders::Ipv4(mut ip, _) => {
            tcp.checksum = tcp.calc_checksum_ipv4(&ip, payload.slice()).ok()?;
            (ip.destination.into(), std::mem::replace(&mut ip.time_to_live, DELAYED), ip.to_bytes().to_vec())
        }
        NetHeaders::Ipv6(mut ip, _) => {
            tcp.checksum = tcp.calc_checksum_ipv6(&ip, payload.slice()).ok()?;
            (ip.destination.into(), std::mem::replace(&mut ip.hop_limit, DELAYED), ip.to_bytes().to_vec())
        }
        NetHeaders::Arp(_) => return None,
    };
    let packet = [&header, &tcp.to_bytes()[..], payload.slice()].concat();
    (hops != DELAYED && host.addresses().contains(to)).then_some((SocketAddr::new(to, 0), packet))
}
