//! A node serves load balancer and external addresses without claiming them. MetalLB and its like decide who does.

use portolan_lab::{Addresses, Probe, Protocol, probe_all, wait_until};

use crate::case::{Case, PORT};
use crate::observe::catch_up;
use crate::path::silence;
use crate::scene::{Client, Scene, Server, TARGET_PORT, on_port};

pub fn service_addresses_are_not_announced(scene: &Scene) {
    // On the nodes' own link, where a client asks for them by ARP and by neighbour discovery.
    let (external, balancer) = (Addresses::lan(220), Addresses::lan(221));
    let targets: Vec<_> = on_port(external.into_iter().chain(balancer), PORT).collect();
    Case::new(scene, "on-link").exposed_at(external, balancer).backends(&[Server::Local1]).apply();
    catch_up(scene);
    let client = scene.lab.add_outsider("neighbour", &scene.node);
    let probes: Vec<_> = targets.iter().map(|&target| Probe::new(&client, Protocol::Udp, target)).collect();
    let ask = || probe_all(&probes.iter().map(|probe| probe.clone().timeout(silence())).collect::<Vec<_>>());
    let claimed = || {
        let table = client.run("ip", &["neighbour", "show"]);
        let known = |address: &_| table.lines().any(|line| line.starts_with(address) && line.contains("lladdr"));
        targets.iter().map(|target| format!("{} ", target.ip())).filter(known).collect::<Vec<_>>()
    };
    let routes = |action| {
        let route = |(address, via)| format!("route {action} {address} via {via}\n");
        [external, balancer]
            .into_iter()
            .flat_map(|a| a.into_iter().zip(scene.node.addresses()))
            .map(route)
            .collect::<String>()
    };

    ask();
    assert_eq!(claimed(), [""; 0], "the node answered for a Service's address");

    // The node serves them once they are sent to it. To reply it must ask for the client, and not in their name.
    client.ip(&routes("add"));
    client.ip(&format!("neighbour flush all\n{}", pin_node(scene)));
    for outcome in probe_all(&probes) {
        assert_eq!(outcome.backend(), Some("Local1"), "{outcome:?}");
    }
    assert_eq!(claimed(), [""; 0], "the node asked in the name of a Service's address");

    // This test would have noticed: here is a machine that does claim them.
    client.ip(&routes("delete"));
    let speaker = scene.lab.add_outsider("speaker", &scene.node);
    targets.iter().for_each(|target| speaker.add_address(target.ip(), "eth0"));
    wait_until("the speaker to be heard", || !ask().is_empty() && claimed().len() == targets.len());
}

/// Commands that spare a client from asking for the node, which would tell the node where the client is.
fn pin_node(scene: &Scene) -> String {
    let link = scene.node.run("ip", &["-brief", "link", "show", "eth0"]);
    let hardware = link.split_whitespace().nth(2).unwrap();
    scene.node.ip("neighbour flush dev eth0");
    let pin = |address| format!("neighbour replace {address} lladdr {hardware} dev eth0\n");
    scene.node.addresses().into_iter().map(pin).collect()
}

/// k3s and bare-metal clusters list nodes' addresses as a Service's. Making one local would cut that node off.
pub fn another_nodes_address_stays_with_that_node(scene: &Scene) {
    let addresses = scene.other_node.addresses();
    let case = Case::new(scene, "on-a-node").exposed_at(addresses, addresses).backends(&[Server::Local1]);
    case.apply();
    catch_up(scene);
    for target in on_port(addresses, TARGET_PORT) {
        for client in [Client::Pod, Client::Host] {
            let outcome = scene.probe(client, Protocol::Tcp, target).send();
            assert_eq!(outcome.backend(), Some("OtherNode"), "{client:?} to {target}: {outcome:?}");
        }
    }
    case.delete();
}
