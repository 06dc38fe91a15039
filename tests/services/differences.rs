//! Every way in which a subject departs from the suite, with the reason. The other result is asserted in its place,
//! so an entry that stops being true fails.

use portolan_lab::Protocol;

use crate::case::Frontend::*;
use crate::case::{Case, PORT, Row, Sight, Sights, Source, reaches, reaches_port, refused};
use crate::path::Path;
use crate::scene::{Client, HOST_DAEMON_PORT, Scene, Server};
use crate::subject::Subject;

/// What the subject should show on one of a row's paths. `None` means that it promises nothing there.
pub fn expected(scene: &Scene, case: &Case, row: &Row, path: &Path) -> Option<Sights> {
    match scene.subject {
        Subject::KubeProxy => Some(kube_proxy(case, row)),
        Subject::Nftables | Subject::Ipvs => Some(kernel_mode(row, path)),
        Subject::Userspace => userspace(case, row, path),
    }
}

/// Where Portolan does better on purpose.
fn kube_proxy(case: &Case, row: &Row) -> Sights {
    match (&*case.name, row.frontend) {
        // By default it opens NodePorts on one address of each family. Conformance expects the external one too.
        (_, NodePortOnPublicAddress) => refused(),
        // It has no NodePorts on loopback in this mode, even when asked. In-cluster registries rely on them.
        (_, NodePortOnLoopback) => refused(),
        // In 1.34 a terminating entry can hide a ready one that has the same address.
        ("reused-address", _) => reaches(&[Server::Local2], Source::Kept),
        _ => row.expected.clone(),
    }
}

/// What nftables and IPVS mode cannot do.
fn kernel_mode(row: &Row, path: &Path) -> Sights {
    match (row.frontend, path.protocol) {
        // Loopback is served through sockets, as in userspace mode.
        (NodePortOnLoopback, Protocol::Sctp) => refused(),
        _ => row.expected.clone(),
    }
}

/// What sockets cannot do.
fn userspace(case: &Case, row: &Row, path: &Path) -> Option<Sights> {
    let source = if row.client == Client::Host { Source::Node } else { Source::Kept };
    let expected = match (&*case.name, row.client, row.frontend) {
        // It has no SCTP.
        _ if path.protocol == Protocol::Sctp => return None,
        // Nothing filters packets, so an address that has no route of ours is routed like any other.
        (_, _, frontend) if frontend == Unallocated || (frontend == ClusterIp && case.is_unproxied()) => {
            return Some(reaches_port(&[Server::Beyond], PORT, source));
        }
        // A ClusterIP is a local address, so a daemon on the wildcard address answers on it.
        (_, _, ClusterIpDaemonPort) => {
            let answered = reaches_port(&[Server::HostDaemon], HOST_DAEMON_PORT, source);
            return (path.protocol == Protocol::Tcp).then_some(answered);
        }
        // A socket sees a client's address but not its link, so pods that are known by their link count as outsiders.
        ("bridge-external-local" | "interface-prefix-external-local", Client::Pod, _) => {
            reaches(&[Server::Local1], Source::Kept)
        }
        _ => row.expected.clone(),
    };
    // The daemon makes a connection of its own, so backends always see the node.
    let relayed = |sight| match sight {
        Sight::Reached { server, port, .. } if server != Server::Beyond => {
            Sight::Reached { server, port, source: Source::Node }
        }
        other => other,
    };
    Some(expected.into_iter().map(relayed).collect())
}

/// What the stories need, and not every subject has.
#[derive(Clone, Copy, Debug)]
pub enum Ability {
    EndUdpFlowsWithTheLastEndpoint,
    ExpireClusterIpOnlyAffinityOnTime,
    KeepAffinityOverRestart,
}

impl Subject {
    pub fn can(self, ability: Ability) -> bool {
        match (self, ability) {
            // It cleans conntrack only for Services that still have an endpoint, so the flow stays with the old pod.
            (Subject::KubeProxy, Ability::EndUdpFlowsWithTheLastEndpoint) => false,
            // Its affinity entries are in the daemon's memory.
            (Subject::Userspace, Ability::KeepAffinityOverRestart) => false,
            // IPVS keeps an affinity entry for as long as it remembers any of its connections, which takes minutes.
            (Subject::Ipvs, Ability::ExpireClusterIpOnlyAffinityOnTime) => false,
            _ => true,
        }
    }
}
