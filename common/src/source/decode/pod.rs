//! Decodes a Pod.

use std::sync::Arc;

use serde::Deserialize;

use super::{Aside, Metadata, Problems, Text, from_json, list, text, text_or_boolean, timestamp};
use crate::model::{DnsPolicy, Pod, Resolver, is_dns_label};

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Wire<'a> {
    metadata: Metadata<'a>,
    spec: Option<Spec<'a>>,
    status: Option<Status<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Spec<'a> {
    node_name: Option<Text<'a>>,
    host_network: Option<bool>,
    dns_policy: Option<Text<'a>>,
    dns_config: Option<DnsConfig<'a>>,
    containers: Option<Vec<Container<'a>>>,
    init_containers: Option<Vec<Container<'a>>>,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct DnsConfig<'a> {
    searches: Option<Vec<Text<'a>>>,
    options: Option<Vec<ResolverOption<'a>>>,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct ResolverOption<'a> {
    name: Option<Text<'a>>,
    #[serde(default, deserialize_with = "text_or_boolean")]
    value: Option<Text<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Container<'a> {
    env: Option<Vec<Named<'a>>>,
    volume_mounts: Option<Vec<Mount<'a>>>,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Named<'a> {
    name: Option<Text<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Mount<'a> {
    mount_path: Option<Text<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Status<'a> {
    phase: Option<Text<'a>>,
    start_time: Option<Text<'a>>,
    #[serde(rename = "podIP")]
    pod_ip: Option<Text<'a>>,
    #[serde(rename = "podIPs")]
    pod_ips: Option<Vec<Address<'a>>>,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Address<'a> {
    ip: Option<Text<'a>>,
}

/// One that runs on another node, or has ended, is of no use.
pub(in crate::source) fn decode(json: &str, node_name: &str) -> Aside<Arc<Pod>> {
    let wire = from_json::<Wire>(json).ok();
    Aside::new(json, wire.and_then(|wire| pod(&wire, node_name)).map(Arc::new))
}

fn pod(Wire { metadata, spec, status }: &Wire, node_name: &str) -> Option<Pod> {
    let spec = spec.as_ref().filter(|spec| text(&spec.node_name) == Some(node_name))?;
    let status = status.as_ref().filter(|status| !matches!(text(&status.phase), Some("Succeeded" | "Failed")))?;
    let written = list(&status.pod_ips).iter().map(|it| &it.ip).chain([&status.pod_ip]).filter_map(text);
    let mut pod = Pod {
        namespace: Some(metadata.namespace()).filter(|namespace| is_dns_label(namespace))?.into(),
        name: metadata.name().into(),
        addresses: written.filter_map(|address| Problems::default().address("podIP", address)).collect(),
        started: timestamp(&status.start_time),
        is_on_host_network: spec.host_network == Some(true),
        is_terminating: metadata.deletion_timestamp.is_some(),
        resolver: resolver(spec),
    };
    pod.addresses.sort_unstable();
    pod.addresses.dedup();
    Some(pod)
}

fn resolver(spec: &Spec) -> Resolver {
    let has = |all: &Option<Vec<Named>>, name| list(all).iter().any(|it| text(&it.name) == Some(name));
    let has_own_resolver = |container: &Container| {
        // glibc lets these variables override the file.
        has(&container.env, "LOCALDOMAIN")
            || has(&container.env, "RES_OPTIONS")
            || list(&container.volume_mounts).iter().any(|mount| text(&mount.mount_path) == Some("/etc/resolv.conf"))
    };
    let (searches, options) =
        spec.dns_config.as_ref().map(|it| (list(&it.searches), list(&it.options))).unwrap_or_default();
    let ndots = options.iter().rfind(|option| text(&option.name) == Some("ndots"));
    Resolver {
        policy: match text(&spec.dns_policy) {
            None | Some("ClusterFirst") if spec.host_network == Some(true) => DnsPolicy::Default,
            None | Some("ClusterFirst" | "ClusterFirstWithHostNet") => DnsPolicy::ClusterFirst,
            Some("None") => DnsPolicy::None,
            Some(_) => DnsPolicy::Default,
        },
        searches: searches.iter().map(|Text(domain)| (&**domain).into()).collect(),
        // glibc takes what is no number for 0.
        ndots: ndots.map(|option| text(&option.value).and_then(|value| value.parse().ok()).unwrap_or(0)),
        is_overridden: list(&spec.containers).iter().chain(list(&spec.init_containers)).any(has_own_resolver),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn decoded(mut spec: Value, phase: &str) -> Option<Arc<Pod>> {
        spec["nodeName"] = spec.get("nodeName").cloned().unwrap_or("node1".into());
        let status = json!({"phase": phase, "podIP": "10.0.0.1", "podIPs": [{"ip": "10.0.0.1"}, {"ip": "fd00::1"}]});
        decode(&json!({"metadata": {"name": "a"}, "spec": spec, "status": status}).to_string(), "node1").item
    }

    #[test]
    fn only_this_nodes_pods_count_and_only_until_they_end() {
        assert_eq!(decoded(json!({}), "Pending").unwrap().addresses.len(), 2);
        assert_eq!(decoded(json!({"nodeName": "node2"}), "Running"), None);
        assert_eq!([decoded(json!({}), "Succeeded"), decoded(json!({}), "Failed")], [None, None]);
    }

    #[test]
    fn whatever_changes_the_search_makes_it_unusual() {
        for (spec, is_usual) in [
            (json!({"dnsPolicy": "ClusterFirst", "dnsConfig": {"options": [{"name": "single-request"}]}}), true),
            (json!({"containers": [{"env": [{"name": "A"}], "volumeMounts": [{"mountPath": "/etc/a"}]}]}), true),
            (json!({"dnsPolicy": "Default"}), false),
            (json!({"dnsPolicy": "None"}), false),
            (json!({"dnsConfig": {"searches": ["corp.test"]}}), false),
            (json!({"dnsConfig": {"options": [{"name": "ndots", "value": "2"}]}}), false),
            (json!({"containers": [{}, {"env": [{"name": "RES_OPTIONS"}]}]}), false),
            (json!({"initContainers": [{"volumeMounts": [{"mountPath": "/etc/resolv.conf"}]}]}), false),
        ] {
            assert_eq!(decoded(spec.clone(), "Running").unwrap().resolver.searches_as_usual(), is_usual, "{spec}");
        }
    }
}
