//! Writes the model back as Kubernetes objects, with only the fields that decoding reads.

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::cache::Checkpoint;
use crate::model::{Endpoint, Kind, Locality, Node, ServiceSpec, Slice, Target, TrafficPolicy};

/// Stands for every other node, whose names the model does not keep. No Node can be called this.
const ELSEWHERE: &str = "-";

pub(super) fn of<'a>(checkpoint: &'a Checkpoint, node_name: &'a str) -> impl Iterator<Item = (Kind, Value)> + 'a {
    let Checkpoint { view, orphans, .. } = checkpoint;
    let cidrs = (Kind::ServiceCidr, json!({"metadata": {"name": "all"}, "spec": {"cidrs": view.service_cidrs()}}));
    let namespace = |name| (Kind::Namespace, json!({"metadata": {"name": String::from_utf8_lossy(name)}}));
    let services = view.services().flat_map(move |record| {
        // Slices made from Endpoints have names that are unique only within their Service.
        let prefix = if record.from_endpoints { record.spec.key.name() } else { "" };
        let slices = record.slices.iter().map(move |it| (Kind::EndpointSlice, slice(it, prefix, node_name)));
        std::iter::once((Kind::Service, service(&record.spec))).chain(slices)
    });
    (view.node().map(|it| (Kind::Node, node(it, node_name))).into_iter())
        .chain([cidrs])
        .chain(view.namespaces().map(namespace))
        .chain(services)
        .chain(orphans.iter().map(move |it| (Kind::EndpointSlice, slice(it, "", node_name))))
}

fn node(node: &Node, name: &str) -> Value {
    let addresses: Vec<_> = node.addresses.iter().map(|it| json!({"type": "InternalIP", "address": it})).collect();
    let mut metadata = json!({"name": name, "labels": node.labels});
    metadata["labels"]["topology.kubernetes.io/zone"] = json!(node.zone);
    if node.leaving {
        metadata["deletionTimestamp"] = Timestamp::UNIX_EPOCH.to_string().into();
    }
    json!({"metadata": metadata, "spec": {"podCIDRs": node.pod_cidrs}, "status": {"addresses": addresses}})
}

fn service(service: &ServiceSpec) -> Value {
    let created = Timestamp::from_second(service.created).unwrap_or_default().to_string();
    let ports = service
        .ports
        .iter()
        .map(|it| json!({"name": it.name, "protocol": it.protocol.name(), "port": it.port, "nodePort": it.node_port}));
    let mut object = json!({
        "metadata": {"namespace": service.key.namespace(), "name": service.key.name(), "creationTimestamp": created},
        "spec": {"ports": ports.collect::<Vec<_>>()},
    });
    if service.other_proxy {
        object["metadata"]["labels"]["service.kubernetes.io/service-proxy-name"] = "other".into();
    }
    if service.labelled_as_dns {
        object["metadata"]["labels"]["k8s-app"] = "kube-dns".into();
    }
    if let Some(scheduler) = &service.scheduler {
        object["metadata"]["annotations"] = json!({"portolan/ipvs-scheduler": scheduler});
    }
    if !service.failover {
        object["metadata"]["annotations"]["portolan/failover"] = "false".into();
    }
    if let Some(exposure) = &service.exposure {
        let mut ingress: Vec<_> = exposure.load_balancer_ips.iter().map(|ip| json!({"ip": ip})).collect();
        ingress.extend(exposure.proxy_ips.iter().map(|ip| json!({"ip": ip, "ipMode": "Proxy"})));
        ingress.extend(exposure.load_balancer_hostname.iter().map(|name| json!({"hostname": name})));
        object["status"] = json!({"loadBalancer": {"ingress": ingress}});
        let spec = &mut object["spec"];
        spec["type"] = "LoadBalancer".into();
        spec["externalTrafficPolicy"] = policy(exposure.policy);
        spec["externalIPs"] = json!(exposure.external_ips);
        spec["healthCheckNodePort"] = json!(exposure.health_check_port);
        spec["loadBalancerSourceRanges"] = match &exposure.source_ranges {
            // An empty list would admit everyone.
            Some(ranges) if ranges.is_empty() => json!(["unreadable"]),
            ranges => json!(ranges),
        };
    }
    let spec = &mut object["spec"];
    match &service.target {
        Target::ClusterIps(addresses) => spec["clusterIPs"] = json!(addresses.as_slice()),
        Target::Headless => spec["clusterIP"] = "None".into(),
        Target::ExternalName(name) => (spec["type"], spec["externalName"]) = ("ExternalName".into(), json!(name)),
    }
    if service.internal_policy != TrafficPolicy::default() {
        spec["internalTrafficPolicy"] = policy(service.internal_policy);
    }
    if let Some(seconds) = service.affinity {
        spec["sessionAffinity"] = "ClientIP".into();
        spec["sessionAffinityConfig"] = json!({"clientIP": {"timeoutSeconds": seconds}});
    }
    object
}

fn policy(policy: TrafficPolicy) -> Value {
    if policy == TrafficPolicy::Local { "Local" } else { "Cluster" }.into()
}

fn slice(slice: &Slice, prefix: &str, node_name: &str) -> Value {
    let ports = slice.ports.iter().map(|it| json!({"name": it.name, "protocol": it.protocol.name(), "port": it.port}));
    json!({
        "metadata": {
            "namespace": slice.service.namespace(),
            "name": format!("{prefix}{}", slice.name),
            "labels": {"kubernetes.io/service-name": slice.service.name()},
        },
        "addressType": slice.family.to_string(),
        "ports": ports.collect::<Vec<_>>(),
        "endpoints": slice.endpoints.iter().map(|it| endpoint(it, node_name)).collect::<Vec<_>>(),
    })
}

fn endpoint(endpoint: &Endpoint, node_name: &str) -> Value {
    let name = |locality| match locality {
        Locality::Here => Some(node_name),
        Locality::Elsewhere => Some(ELSEWHERE),
        Locality::Unstated => None,
    };
    let mut object = json!({"addresses": endpoint.addresses().collect::<Vec<_>>()});
    let Endpoint { ready, serving, terminating, .. } = *endpoint;
    if !ready || !serving || terminating {
        object["conditions"] = json!({"ready": ready, "serving": serving, "terminating": terminating});
    }
    for (field, value) in [("nodeName", name(endpoint.node)), ("hostname", endpoint.hostname())] {
        value.into_iter().for_each(|value| object[field] = value.into());
    }
    if let Some(name) = endpoint.pod_name() {
        object["targetRef"] = json!({"name": name});
    }
    if let Some(name) = name(endpoint.node_hint) {
        object["hints"]["forNodes"] = json!([{"name": name}]);
    }
    if !endpoint.zone_hints().is_empty() {
        object["hints"]["forZones"] = endpoint.zone_hints().iter().map(|zone| json!({"name": zone})).collect();
    }
    object
}
