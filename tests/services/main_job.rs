//! The main job from end to end: a real API server, a daemon on each of two nodes, and pods that use glibc.

use std::collections::BTreeSet;
use std::net::IpAddr;

use portolan_lab::{
    Addresses, Cluster, Lab, Outcome, Pod, Portolan, Probe, Protocol, Service, Wiring, probe_all, sealed, wait_for,
};

use crate::subject::{PORTOLAN, Settings, Subject};

#[test]
fn a_pod_resolves_and_reaches_a_service_in_nftables_mode() {
    sealed(|lab| main_job(lab, Subject::Nftables));
}

#[test]
fn a_pod_resolves_and_reaches_a_service_in_userspace_mode() {
    sealed(|lab| main_job(lab, Subject::Userspace));
}

fn main_job(lab: &Lab, mode: Subject) {
    let nodes = [lab.add_node(Wiring::Routed), lab.add_node(Wiring::Bridged)];
    let clients = [nodes[0].add_pod("client1"), nodes[1].add_pod("client2")];
    let [web1, web2, web3] = [(0, "web1"), (1, "web2"), (1, "web3")].map(|(node, name)| {
        let pod = nodes[node].add_pod(name);
        pod.serve(8080);
        pod.endpoint()
    });
    // The second client asks DNS over IPv6.
    clients[1].set_resolv_conf(&format!(
        "search default.svc.cluster.local svc.cluster.local cluster.local\nnameserver {}\noptions ndots:5\n",
        Addresses::CLUSTER_DNS.v6
    ));
    let outside = Addresses::external(1);
    outside.into_iter().for_each(|address| lab.upstream().add_address("example.test", address));

    let cluster = Cluster::api_server(lab);
    cluster.apply(Service::kube_dns());
    let config = mode.config(&Settings::default());
    let mut daemons = nodes.each_ref().map(|node| Portolan::start(PORTOLAN, node, &cluster, config.clone()));
    assert_eq!(clients[0].resolve("web.shop.svc.cluster.local"), BTreeSet::new());

    let addresses = Addresses::cluster_ip(80);
    let web = Service::new("shop", "web").cluster_ips(addresses).ports(80, 8080);
    cluster.apply_service(&web, &[web1.clone(), web2]);
    for client in &clients {
        let found = wait_for("the name to resolve", || match client.resolve("web.shop.svc.cluster.local") {
            found if found.len() < 2 => Err(found),
            found => Ok(found),
        });
        assert_eq!(found, addresses.into_iter().collect());
        assert_eq!(client.resolve("web.shop"), found);
        assert_eq!(client.resolve("example.test"), outside.into_iter().collect());
        wait_for_results(client, addresses, &["web1", "web2"]);
    }

    cluster.apply_all(web.slices(&[web1, web3]));
    clients.iter().for_each(|client| wait_for_results(client, addresses, &["web1", "web3"]));

    cluster.apply_all(web.slices(&[]));
    for client in &clients {
        wait_for_results(client, addresses, &["Refused"]);
        assert_eq!(client.resolve("web.shop"), addresses.into_iter().collect());
    }

    for daemon in &mut daemons {
        assert!(daemon.stop().success());
    }
}

/// Waits until new flows of each family and protocol give exactly these backends or outcomes.
#[track_caller]
fn wait_for_results(client: &Pod, addresses: impl IntoIterator<Item = IpAddr>, expected: &[&str]) {
    let describe = |outcome: &Outcome| outcome.backend().map_or_else(|| format!("{outcome:?}"), String::from);
    for address in addresses {
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            // Less than the second after which TCP sends its first packet again: a refusal must come at once.
            let probe = Probe::new(client, protocol, (address, 80)).timeout(std::time::Duration::from_millis(900));
            wait_for(&format!("{} to get {expected:?} from {protocol} {address}", client.name()), || {
                let seen: BTreeSet<_> = probe_all(&vec![probe.clone(); 30]).iter().map(describe).collect();
                if seen.iter().eq(expected) { Ok(()) } else { Err(seen) }
            });
        }
    }
}
