//! Where DNS should answer, as the configuration and the cluster say. The reconciler publishes it.

use std::net::IpAddr;
use std::sync::Arc;

use portolan_common::cache::{Index, View};
use portolan_common::config::{Config, DnsConfig, Intercept};
use portolan_common::model::{
    Endpoint, Family, Locality, Protocol, Service, ServiceKey, ServiceSpec, Slice, TrafficPolicy,
};
use portolan_proxy::plan::Address;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DnsBinding {
    pub synced: bool,
    pub live: bool,
    pub service: Option<ServiceKey>,
    /// The addresses that we take over from the DNS Service.
    pub addresses: Vec<IpAddr>,
    /// The Service's ports, which a proxy may serve on those addresses.
    pub service_ports: Vec<(Protocol, u16)>,
    /// The Service with its endpoints, which could answer in our place.
    pub record: Option<Arc<Service>>,
    pub node_addresses: Vec<IpAddr>,
}

impl DnsBinding {
    pub fn find(config: &DnsConfig, view: &View) -> Self {
        Self::with_spec(config, view, view.dns_service(config.service.as_ref()).map(|service| &service.spec))
    }

    /// Before the first view, when the DNS Service may be known to the index alone.
    pub fn find_unsynced(config: &DnsConfig, index: &Index) -> Self {
        Self::with_spec(config, index.view(), index.dns_service(config.service.as_ref()))
    }

    fn with_spec(config: &DnsConfig, view: &View, spec: Option<&Arc<ServiceSpec>>) -> Self {
        let addresses = match spec {
            _ if !config.enabled || config.intercept == Intercept::Never => &[][..],
            Some(spec) if config.addresses.is_empty() => spec.cluster_ips(),
            _ => &config.addresses,
        };
        Self {
            synced: view.is_synced(),
            live: view.is_live(),
            service: spec.map(|spec| spec.key.clone()),
            addresses: addresses.to_vec(),
            service_ports: spec.iter().flat_map(|spec| &spec.ports).map(|port| (port.protocol, port.port)).collect(),
            record: spec.and_then(|spec| view.service(&spec.key)).cloned(),
            node_addresses: view.node().map(|node| node.addresses.clone()).unwrap_or_default(),
        }
    }

    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.record.iter().flat_map(|service| service.endpoints())
    }

    /// The endpoints, ready or not, that this node's rules for the Service can send a query for `port` to.
    pub fn backends(&self, port: u16) -> impl Iterator<Item = &Endpoint> {
        self.record.iter().flat_map(move |service| {
            let asked = move || service.spec.ports.iter().filter(move |it| it.port == port);
            let has_all = move |slice: &&Arc<Slice>| {
                asked().any(|it| it.protocol == Protocol::Udp) && asked().all(|it| slice.target_port(it).is_some())
            };
            let endpoints = service.slices.iter().filter(has_all).flat_map(|slice| &slice.endpoints);
            endpoints.filter(|it| service.spec.internal_policy == TrafficPolicy::Cluster || it.node == Locality::Here)
        })
    }

    /// The ClusterIPs at which the Service's own rules refuse no query.
    pub fn addresses_with_backends(&self, port: u16) -> Vec<IpAddr> {
        let has_backend =
            |ip: &IpAddr| self.backends(port).any(|it| it.is_usable() && Family::of(it.address) == Family::of(*ip));
        self.record.iter().flat_map(|service| service.spec.cluster_ips()).copied().filter(has_backend).collect()
    }

    /// Whether the Service has a ready endpoint on the pod network. Daemons on their nodes' addresses do not count:
    /// whatever keeps a query from this host keeps it from them too.
    pub fn has_pods(&self, config: &Config) -> bool {
        let ranges = &config.proxy.cluster_cidrs;
        let is_this_node = |it: &Endpoint| self.node_addresses.contains(&it.address);
        let is_surely_pod = |it: &Endpoint| {
            !is_this_node(it) && (it.node == Locality::Here || ranges.iter().any(|range| range.contains(&it.address)))
        };
        // We know no other node's address, so the rest are taken for what this node's endpoint or settings suggest.
        let are_daemons = self.endpoints().any(is_this_node) || (config.dns.endpoint_port != 0 && !ranges.is_empty());
        self.endpoints().any(|it| it.ready && (!are_daemons || is_surely_pod(it)))
    }

    /// The frontends of the DNS Service that we answer on.
    pub fn frontends(&self, port: u16) -> Vec<Address> {
        let both = |&ip| [Protocol::Udp, Protocol::Tcp].map(|protocol| Address { ip, protocol, port });
        self.addresses.iter().flat_map(both).collect()
    }
}

#[cfg(test)]
mod tests {
    use portolan_common::cache::Event;
    use portolan_common::model::{Kind, Object};
    use portolan_common::source::Manifest;

    use super::*;

    fn services(names: &[(&str, &str)]) -> Vec<Object> {
        let service = |(name, address): &(&str, &str)| {
            let metadata = format!("{{namespace: kube-system, name: {name}}}");
            let yaml = format!("{{kind: Service, metadata: {metadata}, spec: {{clusterIP: {address}}}}}");
            Manifest::parse(&yaml, "node1").unwrap().objects
        };
        names.iter().flat_map(service).collect()
    }

    #[test]
    fn the_addresses_come_from_the_settings_or_else_from_the_dns_service() {
        let all = [("kube-dns", "10.96.0.10"), ("coredns", "10.96.0.3"), ("own", "10.96.0.53")];
        for (settings, cluster, expected) in [
            ("", &all[..], "[10.96.0.10]"),
            ("", &all[1..], "[10.96.0.3]"),
            ("", &all[2..], "[]"),
            ("service: kube-system/own", &all, "[10.96.0.53]"),
            ("service: kube-system/own", &all[..2], "[]"),
            ("addresses: [192.0.2.53]", &all, "[192.0.2.53]"),
            ("addresses: [192.0.2.53]", &[], "[192.0.2.53]"),
            ("intercept: never", &all, "[]"),
            ("enabled: false", &all, "[]"),
        ] {
            let config = Config::parse(&format!("dns: {{{settings}}}")).unwrap();
            let binding = DnsBinding::find(&config.dns, &services(cluster).into_iter().collect());
            assert_eq!(format!("{:?}", binding.addresses), expected, "{settings:?} with {cluster:?}");
        }
    }

    #[test]
    fn the_service_is_found_by_an_installers_name_or_else_by_its_label() {
        let service = |key: &str, last: u8, label: &str, port: &str| {
            let (namespace, name) = key.split_once('/').unwrap();
            let yaml = format!(
                "{{kind: Service, spec: {{clusterIP: 10.96.0.{last}, ports: [{port}]}}, metadata: {{name: {name}, \
                 namespace: {namespace}, labels: {{k8s-app: {label}}}, creationTimestamp: '2026-01-01T00:00:{last}Z'}}}}"
            );
            Manifest::parse(&yaml, "node1").unwrap().objects.remove(0)
        };
        let dns = "{port: 53, protocol: UDP}";
        let mut cluster = vec![
            service("tenant/mine", 10, "kube-dns", dns),
            service("kube-system/metrics", 11, "kube-dns", "{port: 9153}"),
            service("kube-system/other", 12, "other", dns),
            service("kube-system/a-newer", 14, "kube-dns", dns),
            service("kube-system/z-older", 13, "kube-dns", dns),
            service("openshift-dns/dns-default", 15, "none", dns),
            service("kube-system/rke2-coredns-rke2-coredns", 16, "kube-dns", dns),
        ];
        let mut index = Index::default();
        index.handle(Event::Listed(cluster.clone()));
        Kind::ALL.into_iter().for_each(|kind| index.handle(Event::ListFinished(kind)));
        for expected in ["[10.96.0.16]", "[10.96.0.15]", "[10.96.0.13]", "[10.96.0.14]", "[]"] {
            index.commit(0);
            assert_eq!(format!("{:?}", DnsBinding::find(&DnsConfig::default(), index.view()).addresses), expected);
            index.handle(Event::Delete(cluster.pop().unwrap().id));
        }
    }

    #[test]
    fn the_address_is_known_as_soon_as_services_are_listed() {
        let mut index = Index::default();
        index.handle(Event::Listed(services(&[("kube-dns", "10.96.0.10")])));
        index.handle(Event::ListFinished(Kind::Service));
        let binding = DnsBinding::find_unsynced(&DnsConfig::default(), &index);
        assert_eq!((binding.synced, format!("{:?}", binding.addresses).as_str()), (false, "[10.96.0.10]"));
    }
}
