//! What is particular to one mode, and how the modes get on with the other programs of a node. What they all do for
//! Services is in tests/services.

// Everything here is test code, which clippy sees only inside a #[test] function.
#![allow(clippy::unwrap_used)]

mod calico;
mod connections;
mod dns_fallback;
mod drift;
mod external_ips;
mod felix;
mod host_ports;
mod ipvs_in_vm;
mod listeners;
mod masquerade;
mod scale;
mod sessions;
mod stage;
mod still_kube_proxy;
mod switching;
mod tcp_window;
mod top;
mod unserved;
