//! Socket filters. They drop a packet before the kernel answers it, which a listener cannot do for itself.

use std::net::{IpAddr, SocketAddrV4};

use ipnet::IpNet;
use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_H, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET};
use portolan_common::model::{Family, Protocol};
use socket2::SockFilter;

const KEEP: SockFilter = op(BPF_RET, u32::MAX);
const DROP: SockFilter = op(BPF_RET, 0);

/// Keeps the packets that come from `ranges`.
pub(super) fn from_sources(ranges: &[IpNet], family: Family) -> Vec<SockFilter> {
    let source = libc::SKF_NET_OFF.cast_unsigned() + if family == Family::V4 { 12 } else { 8 };
    let mut program = Vec::new();
    for range in ranges.iter().filter(|range| Family::of(range.addr()) == family) {
        let mut parts: Vec<_> = words(range.network()).into_iter().zip(words(range.netmask())).collect();
        parts.retain(|(_, mask)| *mask != 0);
        for (index, (network, mask)) in parts.iter().enumerate() {
            let rest_of_range = 3 * (parts.len() - 1 - index) + 1;
            program.push(op(BPF_LD | BPF_ABS, source + 4 * index as u32));
            program.push(op(BPF_ALU | BPF_AND, *mask));
            program.push(unless_equal(*network, rest_of_range as u8));
        }
        program.push(KEEP);
    }
    program.push(DROP);
    program
}

/// For a raw socket, whose packets start with their IPv4 header: keeps those that would open a flow to `frontend`.
pub(super) fn opening(frontend: SocketAddrV4, protocol: Protocol) -> Vec<SockFilter> {
    const SYN: u32 = 0x02;
    const SYN_RST_ACK: u32 = 0x16;
    let only = |value| [SockFilter::new((BPF_JMP | BPF_JEQ) as u16, 1, 0, value), DROP];
    let mut program = vec![op(BPF_LD | BPF_ABS, 16)];
    program.extend(only(frontend.ip().to_bits()));
    program.extend([op(BPF_LDX | BPF_B | BPF_MSH, 0), op(BPF_LD | BPF_H | BPF_IND, 2)]);
    program.extend(only(frontend.port().into()));
    if protocol == Protocol::Tcp {
        program.extend([op(BPF_LD | BPF_B | BPF_IND, 13), op(BPF_ALU | BPF_AND, SYN_RST_ACK)]);
        program.extend(only(SYN));
    }
    program.push(KEEP);
    program
}

const fn op(code: u32, operand: u32) -> SockFilter {
    SockFilter::new(code as u16, 0, 0, operand)
}

fn unless_equal(value: u32, skip: u8) -> SockFilter {
    SockFilter::new((BPF_JMP | BPF_JEQ) as u16, 0, skip, value)
}

fn words(address: IpAddr) -> Vec<u32> {
    match address {
        IpAddr::V4(address) => vec![address.to_bits()],
        IpAddr::V6(address) => address.octets().as_chunks().0.iter().copied().map(u32::from_be_bytes).collect(),
    }
}
