//! Cuts a node off from the API server.

use crate::host::Host;
use crate::network::Lab;

/// Drops the node's packets to the API server until it is dropped itself.
pub struct BlackHole<'a>(&'a Host);

impl<'a> BlackHole<'a> {
    /// With `new_too`, the node cannot connect again either.
    pub fn new(lab: &'a Lab, node: &Host, new_too: bool) -> Self {
        let (gateway, address) = (lab.gateway(), node.addresses().v4.to_string());
        let connections = gateway.run("ss", &["-Htn", "sport", "=", ":6443", "dst", &address]);
        let ports = connections.lines().filter_map(|line| line.trim_end().rsplit_once(':')).map(|(_, port)| port);
        let ports = if new_too { "0-65535".into() } else { ports.chain(["1"]).collect::<Vec<_>>().join(", ") };
        let table = format!(
            "add table ip hole {{
                chain in {{ type filter hook input priority 0; ip saddr {address} tcp dport 6443 tcp sport {{ {ports} }} drop; }};
                chain out {{ type filter hook output priority 0; ip daddr {address} tcp sport 6443 tcp dport {{ {ports} }} drop; }};
            }}"
        );
        gateway.run("nft", &[&table]);
        Self(gateway)
    }
}

impl Drop for BlackHole<'_> {
    fn drop(&mut self) {
        self.0.run("nft", &["delete table ip hole"]);
    }
}
