//! Why each endpoint of a Service is used or not, and whether the node really holds what was planned.

use std::net::{IpAddr, SocketAddr};

use portolan_common::model::{Endpoint, Locality, Service, ServicePort, Slice, TrafficPolicy};
use serde::{Deserialize, Serialize};

use crate::modes::Dataplane;
use crate::plan::failover::{Ejection, Verdicts};
use crate::plan::planner::{Planner, cluster_addresses, frontends};
use crate::plan::{Address, Backend, FrontendKind, Plan};

/// One port of a Service, in one family.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PortReport {
    pub name: String,
    pub address: String,
    pub endpoints: Vec<EndpointReport>,
    pub frontends: Vec<FrontendReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EndpointReport {
    pub address: IpAddr,
    pub slice: String,
    pub used: bool,
    pub reason: String,
    #[serde(default)]
    pub ejection: Option<Ejection>,
    /// The name of its pod, if that is known. Unchecked text.
    #[serde(default)]
    pub pod: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FrontendReport {
    pub kind: String,
    pub address: String,
    pub planned: Vec<SocketAddr>,
    /// The backends that the kernel or listener holds, read just now. `None` if it lacks the frontend.
    pub held: Option<Vec<SocketAddr>>,
    /// What a client gets, if that is not one of the planned backends.
    pub fault: Option<String>,
}

pub(crate) fn ports(
    service: &Service,
    planner: &Planner,
    dataplane: &mut dyn Dataplane,
    dns: &[Address],
    ejected: &[Ejection],
) -> Vec<PortReport> {
    let key = &service.spec.key;
    let mut reports = Vec::new();
    for (port, address) in cluster_addresses(&service.spec).filter(|_| !service.spec.other_proxy) {
        let plan = planner.plans().get(&address).filter(|plan| plan.service == *key);
        let slices = service.slices.iter().filter(|slice| slice.family == address.family());
        let ejected: &Vec<_> =
            &ejected.iter().filter(|it| it.service == *key && it.port == address.to_string()).collect();
        let endpoints = slices.flat_map(|slice| {
            let own_dns = dns.contains(&address);
            let judged = (planner.judge().verdicts(address), &ejected[..]);
            slice.endpoints.iter().map(move |it| endpoint(it, slice, port, plan.map(|plan| &**plan), own_dns, judged))
        });
        let frontends = frontends(&service.spec, port, address).map(|frontend| {
            let plan = plan.filter(|plan| plan.frontends.iter().any(|it| it.address == frontend.address));
            let planned: Vec<_> =
                plan.iter().flat_map(|plan| plan.backends(frontend.policy)).map(|it| it.socket()).collect();
            let held = dataplane.read_back(frontend.address);
            let fault = match (plan, &held) {
                _ if dns.contains(&frontend.address) => None,
                (None, _) if !planner.allows(frontend.kind) => {
                    Some("left out, because proxy.externalIPs is false".into())
                }
                (None, _) => Some(format!("left out, because {} has this address", planner.holder(frontend.address))),
                (_, Err(error)) => Some(error.to_string()),
                (Some(plan), _) if plan.refuses() => Some("refuses connections, since no endpoint can be used".into()),
                _ if planned.is_empty() => {
                    Some("drops packets: its policy is Local, and no endpoint is on this node".into())
                }
                (_, Ok(held)) => {
                    (held.as_ref() != Some(&planned)).then(|| "the node does not hold what is planned".into())
                }
            };
            let (kind, address) = match frontend.kind {
                FrontendKind::ClusterIp => ("ClusterIP", frontend.address.to_string()),
                FrontendKind::NodePort => ("NodePort", format!("{}/{}", frontend.address.port, port.protocol)),
                FrontendKind::LoadBalancer => ("LoadBalancer", frontend.address.to_string()),
                FrontendKind::ExternalIp => ("ExternalIP", frontend.address.to_string()),
            };
            FrontendReport { kind: kind.into(), address, planned, held: held.ok().flatten(), fault }
        });
        reports.push(PortReport {
            name: port.name.to_string(),
            address: address.to_string(),
            endpoints: endpoints.collect(),
            frontends: frontends.collect(),
        });
    }
    reports
}

fn endpoint(
    endpoint: &Endpoint,
    slice: &Slice,
    port: &ServicePort,
    plan: Option<&Plan>,
    own_dns: bool,
    (verdicts, ejected): (Option<&Verdicts>, &[&Ejection]),
) -> EndpointReport {
    let target = slice.target_port(port);
    let socket = target.map(|port| SocketAddr::new(endpoint.address, port));
    let in_list = |policy| {
        let is_it = |backend: &Backend| Some(backend.socket()) == socket;
        plan.is_some_and(|plan| {
            // On an external frontend, pods and the host use the Cluster list whatever the policy.
            let mut users = plan.frontends.iter();
            let in_use = users.any(|it| {
                it.policy == policy || (policy == TrafficPolicy::Cluster && it.kind != FrontendKind::ClusterIp)
            });
            in_use && plan.backends(policy).iter().any(is_it)
        })
    };
    let usable = endpoint.is_usable();
    let used = usable && (in_list(TrafficPolicy::Cluster) || in_list(TrafficPolicy::Local));
    let only_local = plan.is_some_and(|plan| plan.frontends.iter().all(|it| it.policy == TrafficPolicy::Local));
    let ejection = ejected.iter().copied().find(|it| usable && Some(it.backend) == socket);
    let is_failing = verdicts.zip(socket).is_some_and(|(verdicts, socket)| verdicts.standings.contains_key(&socket));
    let reason = match (target, ejection) {
        (None, _) => {
            let has: Vec<_> = slice.ports.iter().map(|it| format!("{:?} ({})", it.name, it.protocol)).collect();
            let has = if has.is_empty() { "it has no ports".into() } else { format!("only {}", has.join(", ")) };
            format!("its slice has no {} port named {:?}: {has}", port.protocol, port.name)
        }
        (_, Some(ejection)) if ejection.on_trial => format!("on trial, but {ejection}"),
        (_, Some(ejection)) if used => format!("the last one of its list, but {ejection}"),
        (_, Some(ejection)) => ejection.to_string(),
        _ if used && endpoint.ready && is_failing => {
            "ready, but its last attempts failed, so hints and affinity may give way".into()
        }
        _ if used && endpoint.ready => "ready".into(),
        _ if used => "terminating, but serving, and no other is ready".into(),
        _ if !usable && endpoint.terminating => "terminating, and no longer serving".into(),
        _ if !usable => "not ready".into(),
        _ if plan.is_none() => "the port is left out".into(),
        _ if only_local && endpoint.node != Locality::Here => "not on this node, and the policy is Local".into(),
        _ if !endpoint.ready => "terminating, and others are ready".into(),
        _ if own_dns && endpoint.node == Locality::Here => {
            "on this node, and these rules are only the fallback for this node's own DNS".into()
        }
        _ => "its topology hints name another node or zone".into(),
    };
    EndpointReport {
        address: endpoint.address,
        slice: slice.name.to_string(),
        used,
        reason,
        ejection: ejection.cloned(),
        pod: endpoint.pod_name().map(Into::into),
    }
}
