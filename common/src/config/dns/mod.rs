//! The `dns` section.

mod clients;
mod domain;
mod forward;
mod records;
mod rules;
mod zones;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::clients::{AclAction, AclRule, Dns64Config, RateLimitConfig};
pub use self::domain::{Domain, NamePattern};
pub use self::forward::{DnsCacheConfig, UpstreamAddress, UpstreamPolicy, UpstreamTransport, ZoneCacheConfig};
pub use self::records::{RecordData, RecordKind, RecordName, StaticRecord};
pub use self::rules::{FixedAnswer, FixedResult, QueryLogConfig, QueryResult, QueryType, Rewrite};
pub use self::zones::{ExternalZone, ZoneFile};
use super::values::ranges;
use super::{Faults, Period, needs_restart, schema};
use crate::model::ServiceKey;

/// Leaves room for the longest names that Kubernetes puts in front: a Service, its namespace and `svc`.
const MAX_CLUSTER_DOMAIN: usize = 253 - 2 * 64 - 4;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct DnsConfig {
    /// Whether the daemon answers DNS at all.
    #[schemars(transform = needs_restart)]
    pub enabled: bool,
    /// The Service on whose ClusterIPs DNS answers. By default, the one with a usual name, such as
    /// `kube-system/kube-dns`, or else the oldest in kube-system with the label `k8s-app: kube-dns`.
    #[schemars(with = "Option<schema::Service>")]
    pub service: Option<ServiceKey>,
    /// The addresses to answer on in place of that Service's ClusterIPs.
    pub addresses: Vec<IpAddr>,
    /// More addresses to answer on, such as 169.254.20.10 for kubelets that were set up for NodeLocal DNSCache.
    pub extra_addresses: Vec<IpAddr>,
    /// The port to answer on. Pods ask only 53.
    pub port: u16,
    /// Whether to take the DNS Service's queries away from its pods. With `via: host`, `auto` holds back while DNS
    /// pods run and a policy allows DNS only to pods.
    pub intercept: Intercept,
    /// Where pods' queries go: to a listener on the `host`, or to this node's DNS `pod`, which network policies and
    /// firewalls treat as they treat CoreDNS. The daemon answers them either way.
    pub via: Via,
    /// Plain listeners, with no route or interception. `[::]` stands for every address of both families.
    #[schemars(with = "Vec<schema::Socket>")]
    pub listen: Vec<SocketAddr>,
    /// Also answer on this port of the Node's own addresses, so that the daemons can be the DNS Service's endpoints.
    /// With 0, they are not.
    #[schemars(transform = needs_restart)]
    pub endpoint_port: u16,
    /// The clients to answer, besides the node itself. By default, those that belong to the cluster.
    #[serde(deserialize_with = "ranges")]
    #[schemars(with = "Vec<schema::Range>")]
    pub allow: Vec<IpNet>,
    /// Rules for the queries of those clients. The first match wins, and a query that matches none is allowed.
    pub acl: Vec<AclRule>,
    pub rate_limit: RateLimitConfig,

    /// The zone of cluster names. It must be the one that the kubelets give to pods.
    pub cluster_domain: Domain,
    /// How long clients may keep a cluster answer, positive or negative.
    pub ttl: Period,
    /// Whether `1-2-3-4.NAMESPACE.pod` names resolve to the address that they spell.
    pub pod_names: bool,
    /// Whether such a name resolves only for a pod of this node, or a ready endpoint, in that namespace. It needs the
    /// right to watch Pods.
    pub verify_pod_names: bool,
    /// Whether an endpoint with no hostname is named after its pod, and not its address.
    #[schemars(transform = needs_restart)]
    pub endpoint_pod_names: bool,
    /// Whether a Service with a ClusterIP and no ready endpoint gets NXDOMAIN.
    pub ignore_empty_services: bool,
    /// Whether the daemon goes through a pod's search list for it, so that a look-up takes one round trip. It needs the
    /// right to watch Pods.
    pub autopath: bool,
    /// The search domains that the kubelet gives to pods after the cluster's, for `autopath`. By default, those in
    /// `resolvConf`.
    pub node_search: Option<Vec<Domain>>,
    /// Whether ServiceImports are served, in `clustersetDomain`.
    pub multicluster: bool,
    /// The zone of multicluster Services.
    pub clusterset_domain: Domain,
    /// Zones that give Services' addresses outside the cluster.
    pub external_zones: Vec<ExternalZone>,

    /// With `false`, no query leaves the node, for a stub zone either, and external names get NXDOMAIN.
    pub forward: bool,
    /// The resolvers of external names, 15 at most. By default, those in `resolvConf`.
    pub upstreams: Vec<UpstreamAddress>,
    /// The file that names the default upstreams. It is followed as it changes. If it goes missing or empty, its last
    /// servers stay.
    pub resolv_conf: PathBuf,
    /// Zones with resolvers of their own. The longest zone wins, even inside the cluster domain.
    pub stub_zones: BTreeMap<Domain, Vec<UpstreamAddress>>,
    /// Zones whose names are not forwarded, and get NXDOMAIN. A stub zone inside one is forwarded.
    pub forward_except: Vec<Domain>,
    /// Which of a zone's healthy upstreams is asked first.
    pub upstream_policy: UpstreamPolicy,
    /// The PEM certificates that `tls://` upstreams are checked against. By default, the system's.
    pub ca_file: Option<PathBuf>,
    pub cache: DnsCacheConfig,

    /// Names with fixed addresses. Each address also gets a PTR.
    pub hosts: BTreeMap<Domain, Vec<IpAddr>>,
    /// A file of more such names, in the format of /etc/hosts. It is followed as it changes.
    pub hosts_file: Option<PathBuf>,
    /// How long clients may keep hosts, records and fixed answers.
    pub hosts_ttl: Period,
    /// Single records of any common type, and wildcards.
    pub records: Vec<StaticRecord>,
    /// Whole zones, from zone files.
    pub zone_files: Vec<ZoneFile>,
    /// Names that are answered as other names. The first match wins.
    pub rewrites: Vec<Rewrite>,
    /// Fixed answers for whole zones. The first match wins.
    pub answers: Vec<FixedAnswer>,
    pub dns64: Dns64Config,
    pub query_log: QueryLogConfig,

    /// Threads for each UDP listener. With 0, one for every four CPUs, from 1 to 4.
    #[schemars(transform = needs_restart)]
    pub threads: u8,
    /// The largest reply over UDP, in bytes, whatever the client offers.
    pub max_udp_size: u16,
    /// Open TCP connections. One more closes the idlest one of the client that has most.
    pub max_tcp_connections: u16,
    /// Different questions that the upstreams of one zone are working on. One client gets four fifths at most. More get
    /// SERVFAIL.
    pub max_concurrent: u16,
}

impl Default for DnsConfig {
    fn default() -> Self {
        Self {
            enabled: true,
            service: None,
            addresses: Vec::new(),
            extra_addresses: Vec::new(),
            port: 53,
            intercept: Intercept::Auto,
            via: Via::Host,
            listen: Vec::new(),
            endpoint_port: 0,
            allow: Vec::new(),
            acl: Vec::new(),
            rate_limit: RateLimitConfig::default(),
            cluster_domain: Domain::known("cluster.local"),
            ttl: Period::seconds(5),
            pod_names: true,
            verify_pod_names: false,
            endpoint_pod_names: false,
            ignore_empty_services: false,
            autopath: false,
            node_search: None,
            multicluster: false,
            clusterset_domain: Domain::known("clusterset.local"),
            external_zones: Vec::new(),
            forward: true,
            upstreams: Vec::new(),
            resolv_conf: "/etc/resolv.conf".into(),
            stub_zones: BTreeMap::new(),
            forward_except: Vec::new(),
            upstream_policy: UpstreamPolicy::Random,
            ca_file: None,
            cache: DnsCacheConfig::default(),
            hosts: BTreeMap::new(),
            hosts_file: None,
            hosts_ttl: Period::seconds(30),
            records: Vec::new(),
            zone_files: Vec::new(),
            rewrites: Vec::new(),
            answers: Vec::new(),
            dns64: Dns64Config::default(),
            query_log: QueryLogConfig::default(),
            threads: 0,
            max_udp_size: 1232,
            max_tcp_connections: 1000,
            max_concurrent: 1000,
        }
    }
}

impl DnsConfig {
    /// Whether answers depend on the node's Pods.
    pub fn needs_pods(&self) -> bool {
        self.autopath || self.verify_pod_names
    }

    pub(super) fn validate(&self, faults: &mut Faults) {
        if self.port == 0 {
            faults.add("dns.port", "expected a port from 1 to 65535");
        }
        if !(1..=MAX_CLUSTER_DOMAIN).contains(&self.cluster_domain.canonical().len()) {
            faults.add("dns.clusterDomain", format!("expected a name of 1 to {MAX_CLUSTER_DOMAIN} characters"));
        }
        if self.threads > 64 {
            faults.add("dns.threads", "expected 1 to 64, or 0 to follow the number of CPUs");
        }
        if !(512..=4096).contains(&self.max_udp_size) {
            faults.add("dns.maxUdpSize", "expected 512 to 4096");
        }
        for (key, limit) in [("maxTcpConnections", self.max_tcp_connections), ("maxConcurrent", self.max_concurrent)] {
            if limit == 0 {
                faults.add(format!("dns.{key}"), "expected 1 to 65535");
            }
        }
        check_ttl("dns.ttl", self.ttl, faults);
        check_ttl("dns.hostsTtl", self.hosts_ttl, faults);
        for (name, _) in self.hosts.iter().filter(|(_, addresses)| addresses.is_empty()) {
            faults.add(format!("dns.hosts.{name}"), "expected at least one address");
        }
        if self.verify_pod_names && !self.pod_names {
            faults.add("dns.verifyPodNames", "there are no such names to verify, since dns.podNames is false");
        }
        self.validate_forwarding(faults);
        self.validate_records(faults);
        self.validate_zones(faults);
        self.rate_limit.validate(faults);
        self.dns64.validate(faults);
        for (index, rewrite) in self.rewrites.iter().enumerate() {
            rewrite.validate(&format!("dns.rewrites[{index}]"), faults);
        }
        for (index, answer) in self.answers.iter().enumerate() {
            answer.validate(&format!("dns.answers[{index}]"), faults);
        }
    }
}

fn check_ttl(key: &str, Period(ttl): Period, faults: &mut Faults) {
    if ttl.subsec_nanos() != 0 || ttl > Duration::from_secs(7 * 86_400) {
        faults.add(key, "a TTL is a whole number of seconds, and a week at most");
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Intercept {
    /// Unless DNS pods still run and a NetworkPolicy allows DNS only to pods.
    Auto,
    Always,
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Via {
    Host,
    /// The pod that runs `portolan dns-pod`. Without one, the Service's other endpoints, and then the host.
    Pod,
}

#[cfg(test)]
mod tests;
