//! Decodes a NetworkPolicy. Few are read, and only at start, so the full Kubernetes type will do.

use k8s_openapi::api::networking::v1 as wire;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::{identify, list};
use crate::model::{DnsEgress, Kind, NetworkPolicy};

const DNS_PORT: i32 = 53;
const NAMESPACE_NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// One that cannot be decoded still counts as a policy, with no rules.
pub(in crate::source) fn decode(json: &str) -> NetworkPolicy {
    let metadata = identify(super::Encoded::Json(json)).unwrap_or_default();
    let spec =
        serde_json::from_str::<wire::NetworkPolicy>(json).ok().and_then(|policy| policy.spec).unwrap_or_default();
    let governs_egress = spec.policy_types.as_ref().is_none_or(|types| types.iter().any(|kind| kind == "Egress"));
    let mut dns_egress = Vec::new();
    for rule in list(&spec.egress).iter().filter(|_| governs_egress) {
        if list(&rule.ports).is_empty() || list(&rule.ports).iter().any(is_dns) {
            dns_egress.extend(list(&rule.to).is_empty().then_some(DnsEgress::Anywhere));
            dns_egress.extend(list(&rule.to).iter().filter_map(|peer| destination(peer, metadata.namespace())));
        }
    }
    NetworkPolicy { name: metadata.id(Kind::Service).name.escape_debug().to_string(), dns_egress }
}

fn is_dns(port: &wire::NetworkPolicyPort) -> bool {
    port.protocol.as_deref() == Some("UDP")
        && match &port.port {
            None => true,
            Some(IntOrString::Int(first)) => (*first..=port.end_port.unwrap_or(*first)).contains(&DNS_PORT),
            Some(IntOrString::String(name)) => name.contains("dns"),
        }
}

fn destination(peer: &wire::NetworkPolicyPeer, own_namespace: &str) -> Option<DnsEgress> {
    if let Some(block) = &peer.ip_block {
        let except = list(&block.except).iter().filter_map(|range| range.parse().ok()).collect();
        return Some(DnsEgress::Range { range: block.cidr.parse().ok()?, except });
    }
    Some(DnsEgress::Pods(match &peer.namespace_selector {
        None => Some(own_namespace.to_owned()),
        Some(selector) => selector.match_labels.as_ref().and_then(|labels| labels.get(NAMESPACE_NAME_LABEL)).cloned(),
    }))
}
